"""Bad input names its cause and the way out, before anything is compiled."""

import functools
import os
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import assert_same
from zoo import Noisy, chain, column, just_w, mse, pairs, run_python, scalar_trainer

import ipujax
from ipujax import Layout, Precision, Trainer, Weighted, stage
from ipujax._runtime.executable import Executable
from ipujax._runtime.spmd.executor import SpmdExecutor

SGD = optax.sgd(0.1)


@pytest.fixture
def no_compiling(monkeypatch):
    monkeypatch.setattr(Executable, "compile", lambda *_: pytest.fail("compiled"))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Layout(schedule="Grouped"), "Unknown schedule 'Grouped'.*'grouped'"),
        (lambda: Layout(replicas=0), "replicas must be at least 1"),
        (lambda: Layout(replicas=1.5), "whole number"),
        (lambda: Layout(recompute="no"), "True or False"),
        (lambda: Layout(device_mapping=[0, -1]), "at least 0"),
        (lambda: Layout(device_mapping="0,1"), r"such as \[0, 1, 1, 0\]"),
        (lambda: Layout(device_mapping=[0, 1], split=3), "2 entries.*3 stage"),
        (lambda: Layout(split=[1, 2]), "weight paths"),
        (lambda: Layout(offload=["gradients"]), "'optimizer', 'ema', 'weights', 'stash'"),
        (lambda: Layout(budget="GC3"), "number of bytes.*'GC200'"),
        (lambda: Layout().timeline(micro_batches=2), "pass stages="),
        (lambda: Layout(split=2).timeline(stages=3, micro_batches=2), "makes 2"),
        (lambda: Layout().timeline(stages=2, micro_batches=2, costs=[1]), "each of the 2 stages"),
        (lambda: Precision(compute="half"), "'float16'"),
        (lambda: Precision(traps=["nan"]), "'invalid'"),
        (lambda: Precision(loss_scale=0), "positive number"),
        (lambda: Precision(partials="float16"), "needs compute='float16'"),
        (lambda: stage(-1).__enter__(), "stage number must be at least 0"),
        (lambda: Trainer(chain(1), mse, SGD, reduction="avg"), "'running_mean'"),
        (lambda: Trainer(chain(1), mse, SGD, micro_batches=3, layout=Layout(replicas=2)), "multiple of 2"),
        (lambda: Trainer(chain(1), mse, SGD, micro_batches=9, layout=Layout(replicas=9)), r"9 devices.*has 8.*ipus=9"),
        (lambda: Trainer(chain(3)).load({"stages.2.0.weight": np.ones(1)}), "example, stages/2/0/.*, stages/2/0/"),
        (lambda: Trainer(chain(1), mse, optax.sgd), r"optax\.adam\(1e-3\)"),
        (lambda: Trainer(chain(1), SGD, mse), "loss_fn must be a function"),
        (lambda: Trainer(chain(1), mse, SGD, layout="1f1b"), "ipujax.Layout"),
        (lambda: Trainer(chain(1), mse, SGD, precision="float16"), "ipujax.Precision"),
        (lambda: Trainer(chain(1), mse, SGD, ema=1.5), "from 0 to 1"),
        (lambda: Trainer(chain(1), mse, SGD).ema_model, "ema=0.999"),
        (lambda: Trainer(chain(1), mse, SGD, layout=Layout(offload="ema")), "there is none"),
        (lambda: Trainer(chain(1), mse, SGD, trainable=nnx.LoRAParam), "nothing to train"),
        (lambda: Trainer(chain(1), mse, SGD, trainable="stages"), r"like stages/0/0/.*PathContains\('stages'\)"),
        (lambda: Trainer(chain(1)).load(chain(1), only="stages"), r"nothing to load.*PathContains\('stages'\)"),
        (lambda: Trainer(chain(1)).export("unused", only="stages"), r"nothing to export.*PathContains\('stages'\)"),
        (lambda: Trainer({"up": {"w": np.ones((2, 3))}}).load({"up.0.w": np.ones(3)}), "up/w is a stack.*np.stack"),
        (lambda: Trainer(Noisy(norm=True), mse, SGD, trainable=nnx.PathContains("norm")), "selects norm/mean"),
        (lambda: Trainer(chain(1), mse, ipujax.optim.loss_scaled(SGD, 8)), r"Precision\(loss_scale"),
        (lambda: Trainer(chain(1), mse, SGD, precision=Precision(stochastic_rounding=True)), "nothing to round"),
        (lambda: Trainer(nnx.eval_shape(lambda: chain(1)), mse, SGD).step(pairs(2)), "shapes but no values"),
        (lambda: Trainer(chain(5), mse, SGD, micro_batches=2, layout=Layout(replicas=2)).step(pairs(2)), "needs 10"),
        (lambda: Trainer(chain(2), mse, SGD, layout=Layout(device_mapping=[0])).step(pairs(2)), "1 entries.*2 stage"),
        (lambda: Trainer(chain(2), mse, SGD, layout=Layout(split=["head"])).step(pairs(2)), "layers are stages/0/0"),
        (lambda: Trainer(chain(3), mse, SGD, layout=Layout(split=["stages/2", "stages/1"])).step(pairs(2)), "order"),
        (lambda: Trainer(chain(2), mse, SGD, layout=Layout(split=3)).step(pairs(2)), "passes through 2"),
    ],
)
def test_bad_options(make, message, no_compiling):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (np.zeros(6), "6 rows does not divide into 4.*4 or 8 rows"),
        ({"x": np.zeros(8), "y": np.zeros(4)}, r"batch\['x'\] has 8 rows and batch\['y'\] has 4"),
        ({"x": np.zeros(4), "id": "abcd"}, r"batch\['id'\] is no numeric array \(str\)"),
        ((np.zeros(4), np.array(list("abcd"))), r"batch\[1\] is no numeric array"),
        ((np.float32(0), np.float32(1)), "no arrays with rows"),
        (np.full(4, 2**40), "do not fit int32"),
        (np.zeros(0), "no rows"),
        (None, "no arrays"),
    ],
)
def test_bad_batches(batch, message, no_compiling):
    with pytest.raises((ValueError, TypeError), match=message):
        scalar_trainer(just_w, micro_batches=4).step(batch)


def through(*numbers):
    def loss_fn(model, x):
        for number in numbers:
            with stage(number):
                x = x * model["w"]
        return x.mean()

    return loss_fn


def checkpointed_scan(model, x):
    return jax.lax.scan(lambda c, x: (ipujax.checkpoint(c * x), None), model["w"], x)[0]


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (through(0, 1, 0), r"earlier stage: stage 1 makes it at .*test_errors.py:\d+.*stage 0 uses it.*device_mapping"),
        (through(0, 2), r"gap.*\[0, 2\] but no stage 1"),
        (through(1, 2), "no stage 0"),
        (jax.checkpoint(through(0, 1)), "test_errors.py.*inside a remat"),
        (lambda m, x: jax.lax.cond(x[0] > 0, through(0, 1), just_w, m, x), "inside a cond"),
        (lambda m, x: jax.lax.map(lambda x: through(0, 1)(m, x), x).sum(), "inside a scan"),
        (checkpointed_scan, r"ipujax\.scan\(\.\.\., checkpoints=k\)"),
        (lambda m, x: m["w"] * x, r"must be a scalar.*shape \(2,\)"),
        (lambda m, x: None, "must be a scalar.*NoneType"),
        (lambda m, x: Weighted(m["w"], x), "must be a scalar"),
        (lambda m, x: (x > m["w"]).sum(), "floating-point"),
        (lambda m, x: (m["w"], x), "dict of metrics.*with the loss first"),
        (lambda m, x, y: m["w"], r"cannot be called as \(model, batch\).*'y'.*`x, y = batch`"),
        (lambda m, x: (m["w"], {"loss": 1}), "cannot be named 'loss'"),
        (lambda m, x: (m["w"], {"nested": {"a": 1}}), "'nested' must be an array"),
        (lambda m, x: Weighted(m["w"], 1), "reduction='sum'"),
    ],
)
def test_bad_losses(loss_fn, message, no_compiling):
    with pytest.raises((ValueError, TypeError), match=message):
        scalar_trainer(loss_fn, reduction="sum").step(np.ones(2))


def test_a_decorator_may_change_the_signature_of_the_loss():
    def loss_fn(model, x, y):
        return (model["w"] * x * y).mean()

    unpacking = functools.wraps(loss_fn)(lambda model, batch: loss_fn(model, *batch))
    assert scalar_trainer(unpacking).gradients((column(2), column(3))) == {"w": 6}


def test_a_split_that_names_the_first_layer_warns():
    trainer = Trainer(chain(2), mse, SGD, layout=Layout(split=["stages/0", "stages/1"]))
    with pytest.warns(UserWarning, match="'stages/0', the first layer, so stage 0 has no weights"):
        assert [stage.flops > 0 for stage in trainer.plan(pairs(2)).stages] == [False, True, True]


def test_a_fixed_loss_scale_changes_by_the_way_that_the_error_gives(tmp_path):
    old, new = (Trainer(chain(1), mse, optax.adam(0.1), precision=Precision(loss_scale=scale)) for scale in (8, 32))
    old.step(pairs(2))
    with pytest.raises(KeyError, match="save this trainer and restore into one with another Precision"):
        old.hyperparameters["loss_scale"] = 32
    old.save(tmp_path / "saved")
    new.restore(tmp_path / "saved")
    assert_same(new.optimizer_state, old.optimizer_state)
    assert new.step(pairs(2))["loss_scale"] == 32


class Stateful(nnx.Module):
    def __init__(self, start):
        self.w, self.seen = nnx.Param(jnp.float32(1)), nnx.Variable(start)


def test_state_that_cannot_be_kept(no_compiling):
    def backwards(model, x):
        with stage(0):
            h = x * model.seen[...] * model.w[...]
        with stage(1):
            model.seen[...] = h.mean()
            return h.sum()

    def counting(model, x):
        model.seen[...] += (x > 0).sum()
        return model.w[...]

    def growing(model, x):
        model.seen.set_value(x)
        return model.w[...]

    for loss_fn, start, message in [
        (backwards, 1.0, "state seen flows to an earlier stage"),
        (counting, 0, "seen depends on the data.*replicas=1"),
        (growing, 0.0, r"seen changed shape from \(\) to \(1,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            Trainer(Stateful(jnp.array(start)), loss_fn, SGD, micro_batches=2, layout=Layout(replicas=2)).step(
                np.ones(2)
            )


def test_a_step_that_fails_at_run_time_leaves_the_weights_whole():
    def refuse_negatives(x):
        if x[0] < 0:
            raise RuntimeError("negative")
        return x

    trainer = scalar_trainer(lambda m, x: m["w"] * jax.pure_callback(refuse_negatives, x, x).sum())
    trainer.step(column(1))
    with pytest.raises(Exception, match="negative"):
        trainer.step(column(-1))
    with pytest.raises(ValueError, match="no rows"):
        trainer.step(column())
    trainer.step(column(2))
    assert (trainer.model["w"], trainer.updates) == (-3, 2)


def test_ctrl_c_between_dispatch_and_keeping_the_result_loses_nothing(monkeypatch):
    trainer, twin = (Trainer(chain(2), mse, SGD, layout=Layout(executor="spmd")) for _ in range(2))
    update = SpmdExecutor.update

    def interrupted(*arguments, **options):
        result = update(*arguments, **options)
        os.kill(os.getpid(), signal.SIGINT)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(SpmdExecutor, "update", interrupted)
        with pytest.raises(KeyboardInterrupt):
            trainer.step(pairs(2))
    trainer.step(pairs(2))
    twin.step(pairs(2))
    twin.step(pairs(2))
    assert_same(trainer.model, twin.model)


@pytest.mark.thorough
def test_configure_works_after_import_and_again_and_keeps_other_flags():
    script = """
import os, signal, jax
before = dict(os.environ), dict(jax.config.values), signal.getsignal(signal.SIGINT)
import ipujax
assert before[0] == os.environ and before[2] == signal.getsignal(signal.SIGINT)
assert all(jax.config.values[name] == value for name, value in before[1].items())
ipujax.configure(ipus=2)
ipujax.configure(ipus=4)
ipujax.configure(ipus=1)
assert jax.device_count() == 4
ipujax.configure(ipus=3)
print(os.environ["XLA_FLAGS"])
try:
    ipujax.configure(ipus=5)
except RuntimeError as error:
    print(error)
"""
    flags = "--xla_force_host_platform_device_count=3 --xla_cpu_collective_call_terminate_timeout_seconds=99"
    kept, message = run_python("-c", script, env={"XLA_FLAGS": flags}).splitlines()
    assert kept == f"{flags} --xla_cpu_collective_call_warn_stuck_timeout_seconds=300"
    assert "Wanted 5 devices, but JAX has already started with 4. Call ipujax.configure(ipus=5)" in message


@pytest.mark.thorough
def test_configure_keeps_a_larger_count_from_xla_flags():
    script = "import ipujax, jax; ipujax.configure(ipus=2); print(jax.device_count())"
    assert run_python("-c", script, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=6"}) == "6\n"


@pytest.mark.thorough
@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux's list of threads")
@pytest.mark.parametrize(("cores", "spare", "threads"), [(2, False, 2), (1, True, 3), (2, True, 3), (5, True, 5)])
def test_a_spare_thread_is_really_started_or_refused(cores, spare, threads):
    script = f"""
import ipujax, jax, pathlib
ipujax.configure(ipus=2, spare_thread={spare})
jax.numpy.ones(3).block_until_ready()
print(sum("XLAEigen" in path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")))
try:
    ipujax.configure(ipus=2, spare_thread=True)
except RuntimeError as error:
    print(error)
"""
    counted, *refusal = run_python("-c", script, env={"NPROC": str(cores), "PJRT_NPROC": None}).splitlines()
    assert int(counted) == threads
    assert ["started with no spare thread" in line for line in refusal] == [True] * (not spare)
