"""The checks that `check_device.py` runs. Each raises, or returns a line for the report."""

import resource
import sys
import tempfile
import warnings

import jax
import numpy as np
import optax
from drawn import check_random_layout
from flax import nnx
from job import everything, make_data, make_trainer
from oracle import PlainLoop, assert_close
from zoo import EXECUTORS, Scanned, chain, mse, pairs

import ipujax
from experiments import lstm_split
from ipujax import Layout, Precision, Trainer

MIB, ADAM = 2**20, optax.adam(0.01, eps=1e-3)


def start(device):
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
        ipujax.configure(ipus=4)
    if jax.default_backend() != device:
        sys.exit(
            f"JAX found no {device}, only {jax.devices()}, and the checks do not fall back. For an NVIDIA GPU, run: "
            f"{sys.executable} -m pip install 'jax[cuda13]=={jax.__version__}'"
        )
    warnings.filterwarnings("error", "This layout needs more devices")
    jax.config.update("jax_default_matmul_precision", "highest")


def devices():
    first = jax.devices()[0]
    limit = f", with {stats['bytes_limit'] / MIB:,.0f} MiB for JAX" if (stats := first.memory_stats()) else ""
    return f"{jax.device_count()} x {first.device_kind}{limit}; {' '.join(first.client.platform_version.split())}"


def equals_the_plain_loop(layout, batch_of=lambda batch: batch):
    model = Scanned(4, 64, hidden=128, dropout=0.1, axis="model")
    trainer, loop = Trainer(model, mse, ADAM, micro_batches=4, layout=layout), PlainLoop(model, mse, ADAM, 4)
    for seed in range(3):
        trainer.step(batch_of(pairs(16, seed=seed)))
        loop.step(pairs(16, seed=seed))
    assert_close(trainer.model, loop.model, atol=1e-5)
    return trainer


def one_device():
    for executor in EXECUTORS:
        equals_the_plain_loop(Layout(split=4, device_mapping=[0] * 4, schedule="1f1b", executor=executor))
    stages = [len(check_random_layout(seed, devices=1).device_mapping) for seed in (0, 1)]
    return f"the plain loop's weights on 4 stages, and random models on {stages[0]} and {stages[1]}, in both executors"


def all_devices():
    if (count := min(jax.device_count(), 4)) == 1:
        return "not run, as there is one device"
    layouts = [Layout(split=count, schedule="1f1b", executor=executor) for executor in EXECUTORS]
    layouts += [Layout(split=count // 2, replicas=2, shard_optimizer_state=True, executor=name) for name in EXECUTORS]
    for layout in [*layouts, Layout(split=count // 2, stage_mesh={"model": 2})]:
        equals_the_plain_loop(layout)
    return f"the plain loop's weights with stages, replicas and a stage mesh, on up to {count} devices"


def precision():
    """Against the gradient of a linear layer in NumPy's float64."""
    model, (x, y) = nnx.Linear(512, 512, use_bias=False, rngs=nnx.Rngs(0)), pairs(512, 512)
    exact, errors = x.T.astype(float) @ (x @ np.asarray(model.kernel[...], float) - y) * 2 / y.size, {}
    for name, setting, compute, most in (
        ("highest", "highest", "float32", 1e-5),
        ("default", None, "float32", 2e-3),
        ("float16", None, "float16", 2e-3),
        ("bfloat16", None, "bfloat16", 2e-2),
    ):
        with jax.default_matmul_precision(setting):
            trainer = Trainer(model, mse, ADAM, precision=Precision(compute=compute, loss_scale=1024))
            gradient = np.asarray(trainer.gradients((x, y))["kernel"][...])
        errors[name] = np.linalg.norm(gradient - exact) / np.linalg.norm(exact)
        assert errors[name] < most, errors
    assert errors["bfloat16"] > errors["float16"] > 1e-4, errors
    return "a gradient's error: " + ", ".join(f"{name} {error:.0e}" for name, error in errors.items())


def transfers():
    for executor in EXECUTORS:
        mapping = [0, min(jax.device_count() - 1, 1)]
        trainer = equals_the_plain_loop(Layout(split=2, device_mapping=mapping, executor=executor), jax.device_put)
        batch = jax.device_put(pairs(16))
        with jax.transfer_guard("disallow_explicit"), jax.transfer_guard_device_to_device("allow"):
            jax.block_until_ready(trainer.step(batch))
    return "an update on a batch that is on a device moves nothing to or from the host"


def resuming():
    def trainer(executor):
        return make_trainer(layout=Layout(split=2, device_mapping=[0, 0], executor=executor, offload="ema"))

    whole, stopped, resumed = trainer("spmd"), trainer("spmd"), trainer("mpmd")
    whole.fit(make_data(), epochs=2, progress=False)
    with tempfile.TemporaryDirectory() as folder:
        stopped.fit(make_data(), epochs=2, max_updates=3, checkpoint_dir=folder, progress=False)
        history = resumed.fit(make_data(), epochs=2, checkpoint_dir=folder, progress=False)
    assert len(history.per_update["loss"]) == 7
    assert_close(everything(resumed), everything(whole))
    return "a run that stops after 3 of 10 updates goes on under the other executor, to the same state"


def peak_bytes():
    """A CPU device has no figure of its own, so the process's stands in."""
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def plan_against_peak(**layout):
    """Eight layers of 4,096 by 4,096 with Adam, as four stages on one device."""
    is_cpu, layout = jax.default_backend() == "cpu", Layout(split=4, device_mapping=[0] * 4, **layout)
    trainer = Trainer(lambda: chain(8, 4096, marked=False), mse, ADAM, micro_batches=4, layout=layout)
    memory = trainer.plan(batch := pairs(64 if is_cpu else 8192, 4096)).memory
    before = peak_bytes() if is_cpu else 0
    trainer.fit([batch], updates_per_epoch=3, progress=False)
    planned, measured = memory.peak_bytes if is_cpu else memory.device_bytes, peak_bytes() - before
    said = f"planned {planned / MIB:,.0f} MiB, measured {measured / MIB:,.0f}"
    assert 0.8 < measured / planned < 1.15, said
    return said, trainer


def memory_in_lock_step():
    return plan_against_peak(executor="spmd", schedule="1f1b")[0]


def memory_under_mpmd():
    return plan_against_peak(executor="mpmd", schedule="1f1b")[0]


def offloading():
    said, trainer = plan_against_peak(executor="mpmd", schedule="1f1b", offload="optimizer")
    moments = [array for array in jax.tree.leaves(trainer._store.assembled().optimizer) if array.ndim]
    assert {array.sharding.memory_kind for array in moments} == {"pinned_host"}
    for executor in EXECUTORS:
        equals_the_plain_loop(Layout(split=2, device_mapping=[0, 0], offload="optimizer", executor=executor))
    return f"{said}, with {sum(array.nbytes for array in moments) / MIB:,.0f} on the host; the plain loop's weights"


def streaming():
    everything = {"offload": ("weights", "stash", "optimizer"), "schedule": "phased"}
    said, _ = plan_against_peak(**everything)
    replicas = min(jax.device_count(), 2)
    equals_the_plain_loop(Layout(split=2, device_mapping=[0, 0], replicas=replicas, shard_weights=True, **everything))
    return f"{said}; the plain loop's weights on {replicas} replica(s)"


def main_job():
    """Checkpoints change no loss."""
    args, is_cpu = lstm_split.parser.parse_args([]), jax.default_backend() == "cpu"
    with jax.default_matmul_precision(None):
        options = {"updates_per_epoch": 2 if is_cpu else 6, "progress": False}
        runs = [lstm_split.measure(args, lstm_split.LAYOUT, count, **options) for count in (args.checkpoints, 0)]
    np.testing.assert_allclose(*(run["losses"] for run in runs), rtol=1e-2)
    return "lstm_split: " + "; ".join(
        f"{run['seconds_per_update']:.3f} s an update and {run['peak_bytes'] / MIB:.0f} MiB "
        f"with {run['checkpoints']} checkpoints"
        for run in runs
    )
