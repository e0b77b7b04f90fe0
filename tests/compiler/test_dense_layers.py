"""Dense layers that are wide enough for a CPU's rewrites and kernel still train as the plain loop does."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import PlainLoop, assert_close
from zoo import EXECUTORS

from ipujax import Layout, Trainer
from ipujax._compiler.kernels.library import Kernels
from ipujax._compiler.rewrites import blocks, cpu
from ipujax.metrics import Weighted

SGD = optax.sgd(0.5)
BATCH = np.random.default_rng(0).normal(size=(8, 3, 130)).astype("f4")


class Wide(nnx.Module):
    """Weights in Flax's order, with three axes and in PyTorch's order, and then one that is used twice."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = nnx.Linear(130, 140, rngs=rngs)
        self.heads = nnx.LinearGeneral(140, (3, 100), use_bias=False, rngs=rngs)
        self.turned = nnx.Param(rngs.normal((290, 300)) / 17)
        self.twice = nnx.Linear(290, 290, use_bias=False, rngs=rngs)

    def __call__(self, x):
        x = jnp.tanh(self.heads(jnp.tanh(self.first(x)))).reshape(*x.shape[:2], -1)
        x = jax.lax.dot_general(x, self.turned[...], (((2,), (1,)), ((), ())))
        return self.twice(jnp.tanh(self.twice(x)))


def mean_loss(model, x):
    return jnp.sin(model(x)).mean()


def weighted_loss(model, x):
    counted = (x[..., 0] > 0).astype("f4")
    return Weighted((jnp.sin(model(x)).mean(-1) * counted).sum(), counted.sum())


def check(loss_fn, count, reduction, **layout):
    layout = Layout(split=["heads"], **layout)
    trainer = Trainer(Wide(), loss_fn, SGD, micro_batches=count, reduction=reduction, layout=layout)
    loop = PlainLoop(Wide(), loss_fn, SGD, count, reduction)
    for _ in range(2):
        trainer.step(BATCH), loop.step(BATCH)
    assert_close(trainer.model, loop.model)


@pytest.mark.promotes
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("loss_fn", "count", "reduction", "layout"),
    [
        (mean_loss, 4, "running_mean", {}),
        (mean_loss, 1, "mean", {}),
        (mean_loss, 4, "sum", {"replicas": 2, "recompute": True}),
        (weighted_loss, 8, "running_mean", {"schedule": "zero_bubble"}),
        (weighted_loss, 8, "mean", {"schedule": "1f1b"}),
        (weighted_loss, 4, "running_mean", {"executor": "spmd", "device_mapping": [0, 0]}),
    ],
)
def test_a_kernel_adds_each_use_of_a_weight_to_its_total(loss_fn, count, reduction, layout, monkeypatch):
    shapes, call = [], Kernels.call
    monkeypatch.setattr(Kernels, "call", lambda *args, **options: shapes.extend(args[4]) or call(*args, **options))
    check(loss_fn, count, reduction, **{"executor": "mpmd"} | layout)
    assert sorted(shapes) == [(130, 140), (140, 3, 100), (290, 290), (290, 290), (290, 300)]


@pytest.mark.promotes
@pytest.mark.thorough
@pytest.mark.parametrize("executor", EXECUTORS)
def test_without_kernels_and_with_a_weight_taken_in_uneven_blocks(executor, monkeypatch):
    taken = []
    monkeypatch.setenv("IPUJAX_KERNELS", "0")
    monkeypatch.setattr(blocks, "_MUCH_BYTES", 4 * 290 * 290)
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 1)
    monkeypatch.setattr(cpu, "multiply_in_blocks", lambda *args: taken.append(1) or blocks.multiply_in_blocks(*args))
    check(mean_loss, 2, "running_mean", executor=executor)
    assert taken


@pytest.mark.parametrize("collects", [True, False])
def test_tracing_leaves_the_collector_as_it_was_also_after_an_error(collects):
    (gc.enable if collects else gc.disable)()
    try:
        with pytest.raises(ZeroDivisionError):
            Trainer(jnp.ones(2), lambda w, x: 1 / 0, SGD).step(np.ones(2))
        assert gc.isenabled() == collects
    finally:
        gc.enable()
