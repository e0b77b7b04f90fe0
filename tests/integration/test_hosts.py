"""Real processes, over gloo on loopback."""

import json
import signal
import socket
import sys
from contextlib import ExitStack
from functools import cache
from unittest.mock import Mock

import jax
import optax
import pytest
from flax import nnx
from job import everything, make_data, make_trainer
from oracle import PlainLoop, assert_close
from zoo import EXECUTORS, ROOT, Noisy, mse, pairs, run_python, start_python

from ipujax import Layout, Trainer, launch

JOB = ROOT / "tests/job.py"
LAUNCH = ["-m", "ipujax.launch", "-n", 2, "--ipus", 2]


def restored(path, norm=False):
    trainer = make_trainer(norm)
    trainer.restore(path)
    return everything(trainer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "foreign"),
    [({"split": 4}, 0), ({"split": 2, "replicas": 2, "shard_optimizer_state": True, "offload": "ema"}, 8)],
    ids=["stages across processes", "replicas across processes"],
)
@pytest.mark.parametrize("executor", EXECUTORS)
def test_two_processes_of_two_devices_equal_one_of_four(tmp_path, layout, foreign, executor):
    check_against_one_process(tmp_path, LAUNCH, layout | {"executor": executor}, foreign)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"split": 4, "device_mapping": [0, 2, 3, 0], "schedule": "dualpipe_v"},
        {"split": 3, "replicas": 2, "schedule": "1f1b", "shard_optimizer_state": True},
    ],
    ids=["with an idle device", "replicas that end within a process"],
)
def test_three_processes_with_their_own_programs_equal_one(tmp_path, layout):
    command = ["-m", "ipujax.launch", "-n", 3, "--ipus", 2]
    check_against_one_process(tmp_path, command, layout | {"executor": "mpmd"}, 8 * ("replicas" in layout))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [{"replicas": 2, "device_mapping": [0, 1, 0, 1]}, {"device_mapping": [0, 2, 3, 0]}],
    ids=["replicas across processes", "stages across processes"],
)
def test_two_processes_that_stream_their_weights_equal_one(tmp_path, layout):
    streamed = {"shard_weights": True, "offload": ["weights", "stash", "optimizer"], "schedule": "phased", "split": 4}
    check_against_one_process(tmp_path, LAUNCH, layout | streamed, 8 * ("replicas" in layout))


SHARDED_JOB = """
import sys, jax, numpy as np, optax, ipujax, zoo
from benchmarks.state_memory import peak_mib

def loss_fn(model, x):
    return ipujax.whole_batch(model(x)).var()

x, before = np.linspace(-1, 1, 4 * 2048, dtype="f4").reshape(4, -1), peak_mib()
in_phases = {"device_mapping": [0] * 12, "schedule": "phased", "executor": "mpmd"}
layout, adam = ipujax.Layout(replicas=2, shard_weights=sys.argv[1] == "True", **in_phases), optax.adam(1e-4, eps=1e-3)
trainer = ipujax.Trainer(lambda: zoo.chain(12, 2048), loss_fn, adam, micro_batches=4, layout=layout)
losses = [float(trainer.step(x)["loss"]) for _ in range(2)]
print("figures", peak_mib() - before, *losses, file=sys.stderr)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_sharding_shows_in_the_resident_size_of_each_of_two_processes(tmp_path):
    (script := tmp_path / "sharded.py").write_text(SHARDED_JOB)
    plain, sharded = (
        [list(map(float, out.partition("figures")[2].split()[:3])) for out in run_by_hand(script, [1, 1], flag)]
        for flag in (False, True)
    )
    print(plain, sharded)
    for (whole, *losses), (share, *same) in zip(plain, sharded, strict=True):
        assert share < whole - 192  # MiB, which is the size of the weights
        assert same == pytest.approx(losses, rel=1e-4)


@cache
def in_one_process(layout_json):
    """The state and the answers that a job with this layout must reach, under either executor."""
    alone = make_trainer(layout=Layout(**json.loads(layout_json)))
    alone.fit(list(make_data()), epochs=2)
    return everything(alone), [alone.evaluate(pairs(7))["loss"], alone.predict(pairs(7)[0], ema=True).tolist()]


def check_against_one_process(tmp_path, command, layout, foreign):
    lines = run_python(*command, JOB, tmp_path, "--layout", json.dumps(layout), "--own-rows").splitlines()
    state, answers = in_one_process(json.dumps(layout | {"executor": "spmd", "shard_weights": False, "offload": []}))
    assert_close(restored(tmp_path, norm=True), state)
    assert lines.count(f"foreign rows {foreign}") == lines.count("update 1") == 1
    assert_close(json.loads(lines[-1]), answers)


@cache
def uninterrupted():
    whole = make_trainer(False)
    whole.fit(make_data(), epochs=2)
    return everything(whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("process", "number", "restart", "layout"),
    [
        (1, signal.SIGKILL, LAUNCH, {"split": 2, "replicas": 2}),
        (0, signal.SIGKILL, [], {"split": 2, "replicas": 2}),
        (1, signal.SIGTERM, [], {"split": 2, "replicas": 2}),
        (1, signal.SIGKILL, LAUNCH, {"split": 4, "executor": "mpmd"}),
        (0, signal.SIGTERM, [], {"split": 4, "executor": "mpmd"}),
    ],
)
def test_a_killed_process_ends_the_job_and_a_restart_resumes(tmp_path, process, number, restart, layout):
    job = [JOB, tmp_path, "--no-norm", "--layout", json.dumps(layout)]
    error = run_python(*LAUNCH, *job, "--signal", process, 7, number.value, status=1, timeout=120)
    # Processes agree on a SIGTERM, save, and all end by it, so either may be seen to end first.
    named = (0, 1) if number == signal.SIGTERM else (process,)
    assert any(f"process {index} was killed by {number.name}" in error for index in named), error
    assert f"at update {7 if number == signal.SIGTERM else 5};" in run_python(*restart, *job)
    assert_close(restored(tmp_path), uninterrupted())


def run_by_hand(script, devices, *arguments):
    """Each process's output. `devices` has the number in each."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        joining = ["-m", "ipujax.launch", "--supervised", "--coordinator", f"127.0.0.1:{free.getsockname()[1]}"]
    with ExitStack() as running:
        jobs = []
        for index, count in enumerate(devices):
            own = ["-n", len(devices), "--process-id", index, "--ipus", count, script, *arguments]
            jobs.append(running.enter_context(start_python(*joining, *own, stdin=-1)))
            running.callback(jobs[-1].kill)
        statuses, outputs = [job.wait(300) for job in jobs], [job.stderr.read() for job in jobs]
    assert statuses == [0] * len(jobs), outputs
    return outputs


OWN_LOADERS = """
import sys, time, jax, numpy as np, optax, ipujax, oracle, zoo
from flax import nnx

class Loader:
    def __init__(self):
        self.next = 100 * jax.process_index()
    def __iter__(self):
        return self
    def __next__(self):
        self.next += 1
        return zoo.pairs(3)
    def get_state(self):
        return self.next
    def set_state(self, state):
        self.next = state

loader, layout = Loader(), ipujax.Layout(split=3, executor=sys.argv[3])
trainable = nnx.All(nnx.Param, nnx.PathContains("bias"))
trainer = ipujax.Trainer(zoo.Noisy, zoo.mse, optax.adam(0.01), micro_batches=3, layout=layout, trainable=trainable)
trainer.fit(loader, updates_per_epoch=2, epochs=int(sys.argv[2]), checkpoint_dir=sys.argv[1], prefetch=0)
twins = trainer.with_layout(layout), trainer.with_layout(ipujax.Layout(replicas=3))
trainer.step(zoo.pairs(3))
oracle.assert_same(twins[0].model, twins[1].model)
time.sleep(jax.process_index())  # the first process may begin to write before the other arrives
twins[1].export(sys.argv[1] + "/model.safetensors")
print("loader at", loader.next, file=sys.stderr)
"""


@pytest.mark.slow
def test_two_processes_of_one_and_two_devices_save_and_each_resumes_its_own_data(tmp_path):
    (script := tmp_path / "job.py").write_text(OWN_LOADERS)
    run_by_hand(script, [1, 2], tmp_path / "run", 2, "spmd")
    first, second = run_by_hand(script, [2, 1], tmp_path / "run", 3, "mpmd")
    assert ("loader at 6" in first, "loader at 106" in second) == (True, True)
    trainable = nnx.All(nnx.Param, nnx.PathContains("bias"))
    loop, loaded = PlainLoop(Noisy(), mse, optax.adam(0.01), 3, trainable=trainable), Trainer(nnx.eval_shape(Noisy))
    for _ in range(6):
        loop.step(pairs(3))
    loaded.load(tmp_path / "run/model.safetensors")
    assert_close(loaded.model, loop.model)
    with pytest.warns(UserWarning, match="2 processes were at different places"):
        Trainer(Noisy(), mse, optax.adam(0.01), micro_batches=3, trainable=trainable).restore(tmp_path / "run")


STAGE_MESHES = """
import json, sys, optax, ipujax, oracle, zoo

def make():
    return zoo.Scanned(4, dropout=0.2, axis="model")

optimizer, layout = optax.lamb(0.01, eps=1e-3), ipujax.Layout(**json.loads(sys.argv[2]))
trainer = ipujax.Trainer(make, zoo.mse, optimizer, micro_batches=2, layout=layout)
trainer.fit([zoo.pairs(8)], checkpoint_dir=sys.argv[1])
trainer = ipujax.Trainer(make, zoo.mse, optimizer, micro_batches=2, layout=layout)
trainer.fit([zoo.pairs(8)], epochs=2, checkpoint_dir=sys.argv[1])
loop = oracle.PlainLoop(make(), zoo.mse, optimizer, 2)
assert min(trainer.profile(zoo.pairs(8)).stage_seconds) > 0
for _ in range(2):
    loop.step(zoo.pairs(8))
oracle.assert_close((trainer.model, trainer.optimizer_state), (loop.model, loop.state))
(expected := loop.model).eval()
oracle.assert_close(trainer.predict(zoo.pairs(3)[0]), expected(zoo.pairs(3)[0]), atol=1e-5)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "layout"),
    [
        (2, {"split": 2, "stage_mesh": {"model": 2}}),
        (3, {"split": 2, "stage_mesh": {"model": 3}, "schedule": "zero_bubble"}),
        (2, {"split": 4, "executor": "spmd"}),
    ],
    ids=["a mesh in each", "meshes across them", "lock-step"],
)
def test_processes_share_scanned_layers_and_stage_meshes(tmp_path, processes, layout):
    (script := tmp_path / "job.py").write_text(STAGE_MESHES)
    command = ["-m", "ipujax.launch", "-n", processes, "--ipus", 2]
    assert "at update 1;" in run_python(*command, script, tmp_path / "run", json.dumps(layout))


SLOW_FIRST_STAGE = """
import functools, time, jax, optax, ipujax, oracle, zoo

pause_once = functools.cache(lambda: time.sleep(33))

def slowly(x):
    pause_once()
    return x

def loss_fn(model, batch):
    return zoo.mse(model, (jax.pure_callback(slowly, batch[0], batch[0]), batch[1]))

layout = ipujax.Layout(split=2, executor="mpmd")
trainer = ipujax.Trainer(zoo.chain(2), loss_fn, optax.sgd(0.1), micro_batches=2, layout=layout)
loop = oracle.PlainLoop(zoo.chain(2), zoo.mse, optax.sgd(0.1), 2)
trainer.step(zoo.pairs(4))
loop.step(zoo.pairs(4))
oracle.assert_close(trainer.model, loop.model)
"""


@pytest.mark.slow
def test_a_first_task_may_take_longer_than_gloo_waits_to_connect(tmp_path):
    (script := tmp_path / "slow.py").write_text(SLOW_FIRST_STAGE)
    run_by_hand(script, [1, 1])


def test_each_local_process_gets_its_own_gpus(monkeypatch):
    commands, finished = [], Mock(**{"poll.return_value": 0})
    assert launch._count_gpus() == sum(device.platform == "gpu" for device in jax.local_devices())
    monkeypatch.setattr(launch, "_count_gpus", lambda: 5)
    monkeypatch.setattr(launch.subprocess, "Popen", lambda command, **_: commands.append(command) or finished)
    monkeypatch.setattr(launch.signal, "signal", Mock())
    for arguments in (["-n", "2", "job.py"], ["-n", "1", "--ipus", "2", "job.py"]):
        assert launch._supervise(launch._parse(arguments), arguments) == 0
    assert [launch._parse(command[3:]).gpus for command in commands] == [[0, 1, 2], [3, 4], None]
    with pytest.raises(SystemExit, match="6 processes cannot each have one of this machine's 5 GPU"):
        launch._supervise(launch._parse(["-n", "6", "job.py"]), [])


@pytest.mark.parametrize(
    ("environment", "arguments", "gpus"),
    [
        ({"CUDA_VISIBLE_DEVICES": "3"}, "--cluster", [0]),
        ({"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "2"}, "--cluster", [0, 1]),
        ({"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "h100:2"}, "--cluster", [0, 1]),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_PER_TASK": "1"}, "--cluster", None),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, "--cluster", None),
        ({"CUDA_VISIBLE_DEVICES": "3", "JAX_LOCAL_DEVICE_IDS": "0"}, "--cluster", None),
        ({"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "2"}, "--cluster --gpus 1", [1]),
        ({"CUDA_VISIBLE_DEVICES": ""}, "--cluster", None),
    ],
)
def test_a_task_takes_the_gpus_that_the_scheduler_shows_it_alone(environment, arguments, gpus, monkeypatch):
    monkeypatch.setattr(launch.os, "environ", environment)
    monkeypatch.setattr(jax.distributed, "initialize", initialize := Mock())
    launch._join(launch._parse([*arguments.split(), "job.py"]))
    assert initialize.call_args.kwargs["local_device_ids"] == gpus


def test_mpi_asks_mpi4py_and_an_undetected_cluster_is_told_of_it(monkeypatch):
    monkeypatch.setattr(launch, "find_spec", lambda name: name)
    monkeypatch.setattr(jax.distributed, "initialize", initialize := Mock())
    launch._join(launch._parse(["--mpi", "job.py"]))
    assert initialize.call_args.kwargs["cluster_detection_method"] == "mpi4py"
    initialize.side_effect = ValueError("coordinator_address should be defined.")
    with pytest.raises(SystemExit, match="Under MPI, use --mpi"):
        launch._join(launch._parse(["--cluster", "job.py"]))


AGREEMENT = """
import os, sys, jax, numpy as np, optax, pytest, ipujax, oracle, zoo
from ipujax import Layout, Trainer
from ipujax._runtime.mpmd.executor import MpmdExecutor

os.write(1, f"NCCL INFO of {jax.process_index()}\\n".encode())
measure, calls, optimizer = MpmdExecutor.compiled_memory, [], optax.sgd(0.1)

def as_if_autotuned(executor, *arguments):
    '''The second process alone finds that the first cuts it sees need much more, or have no room.'''
    calls.append(executor)
    extra = 2**30 * (jax.process_index() == 1 and executor is calls[0])
    if extra and refuses:
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room")
    return [own._replace(on_device=own.on_device + extra) for own in measure(executor, *arguments)]

MpmdExecutor.compiled_memory = as_if_autotuned
for refuses in (False, True):
    calls.clear()
    layout = Layout(executor="mpmd", budget="1GB")
    with pytest.raises(ValueError, match="does not fit"):
        Trainer(zoo.chain(2), zoo.mse, optimizer, layout=layout).step(zoo.pairs(4))
    assert all(own.is_local for own in calls[0].dispatcher.programs if own.compiled)
    calls.clear()
    trainer = Trainer(zoo.chain(4, marked=False), zoo.mse, optimizer, micro_batches=2, layout=layout)
    chosen = trainer.autoplan(zoo.pairs(4), show=False)
    assert len(calls) == 2
    print("chose", chosen, file=sys.stderr)
    trainer.with_layout(chosen).step(zoo.pairs(4))

MpmdExecutor.compiled_memory = measure
everywhere = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("rows",)), jax.P("rows"))
on_one = jax.device_put(zoo.pairs(8), jax.local_devices()[0])
spread = [jax.make_array_from_callback(x.shape, everywhere, x.__getitem__) for x in zoo.pairs(8)]
for layout in (Layout(executor="mpmd"), Layout(executor="spmd"), Layout(executor="mpmd", split=1, replicas=2)):
    trainer = Trainer(zoo.chain(2), zoo.mse, optimizer, micro_batches=4, layout=layout)
    loop = oracle.PlainLoop(zoo.chain(2), zoo.mse, optimizer, 4)
    for batch in (on_one, tuple(spread)):
        trainer.step(batch)
        with jax.transfer_guard("disallow_explicit"), jax.transfer_guard_device_to_device("allow"):
            trainer.step(batch)
    for _ in range(4):
        loop.step(zoo.pairs(8))
    oracle.assert_close(trainer.model, loop.model)

precision, spread = ipujax.Precision(traps="invalid"), spread[0]
trainer = Trainer(zoo.chain(2), lambda model, x: model(jax.numpy.log(x)).mean(), optimizer, precision=precision)
with pytest.raises(FloatingPointError, match="log"):
    trainer.step(spread)
"""


@pytest.mark.slow
def test_processes_agree_on_memory_upload_nothing_for_a_message_and_keep_nccls_log(tmp_path, monkeypatch):
    (script := tmp_path / "job.py").write_text(AGREEMENT)
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    first, second = outputs = run_by_hand(script, [1, 1])
    choices = [[line for line in output.splitlines() if line.startswith("chose")] for output in outputs]
    assert choices[0] == choices[1] != []
    assert ("NCCL INFO of 0" in first, "NCCL INFO of 1" in second) == (False, True)


ONE_FULL_DISK = """
import resource, signal, sys, jax, ipujax, job

class FillTheDisk:
    def on_update(self, trainer, update, logs):
        if update == 10 and jax.process_index() == 1:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))

trainer = job.make_trainer(width=200, layout=ipujax.Layout(split=2))
trainer.fit(job.make_data(), checkpoint_dir=sys.argv[1])
try:
    trainer.fit(job.make_data(), epochs=100, checkpoint_dir=sys.argv[1], callbacks=[FillTheDisk()])
except OSError as error:
    print(error, file=sys.stderr)
"""


@pytest.mark.slow
def test_a_full_disk_in_one_of_two_processes_is_reported_in_both(tmp_path):
    (script := tmp_path / "full.py").write_text(ONE_FULL_DISK)
    for output in run_by_hand(script, [1, 1], tmp_path / "run"):
        assert f"Could not save the checkpoint {tmp_path / 'run/update-00000010'}" in output
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["update-00000005"]


@pytest.mark.slow
def test_an_experiment_runs_unchanged_and_speaks_once():
    out = run_python(*LAUNCH, "-m", "experiments.ema_regression", "--replicas", 4)
    assert out.count("Losses of update 1") == 1
    assert "leaves some of the 2 processes with none" in run_python(
        *LAUNCH, "-m", "experiments.ema_regression", status=1
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("job.py", "say how many processes"),
        ("--cluster -n 2 job.py", "leave out -n"),
        ("--mpi -n 2 job.py", "--mpi detects the job"),
        ("-n 2 --process-id 0 job.py", "go together"),
        ("-n 2 --coordinator 127.0.0.1:1 --process-id 2 job.py", "from 0 to 1"),
        ("-n 2 --ipus 0 job.py", "at least 1"),
        ("-n 2 --gpus 0 job.py", "-n alone shares them out"),
        ("--cluster --gpus a job.py", "such as 0,1"),
        ("-n 1000000000 job.py", "at most 4,096"),
        ("-n 2 --ipus 1000000000 job.py", "at most 4,096"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit):
        launch._parse(arguments.split())
    assert message in capsys.readouterr().err
