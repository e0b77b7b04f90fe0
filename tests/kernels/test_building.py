"""When kernels are used, and what happens when they cannot be."""

import logging
import os
import re
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import PlainLoop, assert_close
from zoo import EXECUTORS, start_python

from ipujax import Layout, Precision, Trainer
from ipujax._rewrites.kernels import library
from ipujax._running.batch import as_batch
from ipujax.nn import LSTM

BATCH = np.random.default_rng(0).normal(size=(4, 6, 5, 3)).astype("f4")


class Reader(nnx.Module):
    """A stock convolution, then an LSTM down its rows."""

    def __init__(self):
        self.conv = nnx.Conv(3, 4, (3, 3), rngs=nnx.Rngs(0))
        self.lstm = LSTM(20, 6, checkpoints=1, return_sequences=True, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.lstm(self.conv(x).reshape(len(x), 6, 20))


def loss_fn(model, x):
    return jnp.sin(model(x)).mean()


def make_trainer(precision=None, **layout):
    precision = precision or Precision()
    return Trainer(Reader(), loss_fn, optax.sgd(0.1), micro_batches=2, layout=Layout(**layout), precision=precision)


@pytest.fixture
def called(monkeypatch):
    """The names of the kernels that go into programs."""
    names, call = set(), library.Kernels.call
    monkeypatch.setattr(library.Kernels, "call", lambda self, name, *rest: names.add(name) or call(self, name, *rest))
    return names


@pytest.fixture(scope="module")
def expected():
    return jax.jit(jax.grad(loss_fn))(Reader(), BATCH)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_pipeline_uses_every_kernel_and_gives_the_plain_loops_weights(executor, called):
    trainer = make_trainer(split=2, replicas=2, schedule="zero_bubble", executor=executor)
    loop = PlainLoop(Reader(), loss_fn, optax.sgd(0.1), micro_batches=2)
    for each in (trainer, loop):
        each.step(BATCH)
    assert called == {"convolution", "kernel_gradient", "lstm_forward", "lstm_rebuild", "lstm_backward"}
    assert_close(nnx.state(trainer.model), nnx.state(loop.model))


def test_a_stage_mesh_uses_none(called, expected):
    assert_close(jax.tree.leaves(make_trainer(stage_mesh={"model": 2}).gradients(BATCH)), jax.tree.leaves(expected))
    assert not called


@pytest.mark.parametrize(("partials", "used"), [("float32", {"convolution", "kernel_gradient"}), ("float16", set())])
def test_no_kernel_skips_a_rounding(partials, used, called):
    trainer = make_trainer(Precision(compute="float16", partials=partials))
    trainer._runner.training_executor(as_batch(BATCH)).trace_update()
    assert called == used


def test_a_trap_names_the_operation_inside_the_lstm():
    lstm, x = LSTM(3, 4, rngs=nnx.Rngs(0)), np.ones((2, 3, 3), "f4")
    x[1, 1, :2] = np.inf, -np.inf
    lstm.kernel[...] = jnp.ones_like(lstm.kernel[...])
    trainer = Trainer(lstm, loss_fn, optax.sgd(0.1), precision=Precision(traps=("invalid",)))
    with pytest.raises(FloatingPointError, match=r"forward pass of micro-batch 0: dot_general \(float32\)"):
        trainer.step(x)


def test_a_plan_counts_the_workspace():
    def temporaries():
        model = LSTM(512, 256, rngs=nnx.Rngs(0))
        return Trainer(model, loss_fn).plan(np.ones((1, 1, 512), "f4")).memory.temporary_bytes

    # The kernel copies the weights into panels.
    assert (512 + 256) * 1024 * 4 < temporaries() < 1.1 * (512 + 256) * 1024 * 4


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("IPUJAX_KERNELS", "0", "IPUJAX_KERNELS is 0"),
        ("CXX", "no-such-compiler", "there is no compiler 'no-such-compiler'. Install"),
        ("CXXFLAGS", "-DLstmSizes=1", "failed with: .*error"),
        ("CXX", os.devnull, "could not be built or loaded"),
    ],
)
def test_without_kernels_jax_runs_and_one_line_says_why(variable, value, reason, monkeypatch, caplog, called, expected):
    monkeypatch.setattr(library, "_load", cache(library._load.__wrapped__))
    monkeypatch.setenv(variable, value)
    with caplog.at_level(logging.WARNING, "ipujax"):
        assert_close(jax.tree.leaves(make_trainer().gradients(BATCH)), jax.tree.leaves(expected))
    [line] = caplog.text.splitlines()
    assert re.search(f"without its fused CPU kernels.*{reason}", line)
    assert not called


def test_a_model_that_needs_no_kernel_builds_none(monkeypatch):
    monkeypatch.setattr(library, "_load", lambda *_: pytest.fail("it looked for the kernels"))
    trainer = Trainer(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), loss_fn, optax.sgd(0.1))
    assert np.isfinite(trainer.step(BATCH)["loss"])


def test_an_unknown_setting_is_refused(monkeypatch):
    monkeypatch.setenv("IPUJAX_KERNELS", "off")
    with pytest.raises(ValueError, match="IPUJAX_KERNELS must be 0, to run without the CPU kernels, or 1; got 'off'"):
        make_trainer().step(BATCH)


@pytest.mark.slow
def test_processes_that_start_together_share_one_build(tmp_path):
    program = "from ipujax._rewrites.kernels.library import load_kernels; assert load_kernels()"
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "a cache, é")}

    def load(count):
        processes = [start_python("-c", program, env=home) for _ in range(count)]
        assert [process.wait(300) for process in processes] == [0] * count
        [built] = next(tmp_path.rglob("kernels")).iterdir()
        return built.name, built.stat().st_mtime_ns

    assert load(2) == load(1)
