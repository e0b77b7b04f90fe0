"""Real processes, over gloo on loopback."""

import json
import signal
import socket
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


@cache
def in_one_process(layout_json):
    """The state and the answers that a job with this layout must reach, under either executor."""
    alone = make_trainer(layout=Layout(**json.loads(layout_json)))
    alone.fit(list(make_data()), epochs=2)
    return everything(alone), [alone.evaluate(pairs(7))["loss"], alone.predict(pairs(7)[0], ema=True).tolist()]


def check_against_one_process(tmp_path, command, layout, foreign):
    lines = run_python(*command, JOB, tmp_path, "--layout", json.dumps(layout), "--own-rows").splitlines()
    state, answers = in_one_process(json.dumps(layout | {"executor": "spmd"}))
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
