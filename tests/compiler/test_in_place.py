"""Scans and remats that read weights, and add to their totals, where those lie."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import PlainLoop, assert_close
from zoo import EXECUTORS

from benchmarks import scans
from ipujax import Layout, Trainer, Weighted, stage
from ipujax._compiler.kernels.library import Kernels

pytestmark = pytest.mark.promotes
SGD, WIDTH, INNER = optax.sgd(0.5), 130, 140
IDS = np.random.default_rng(0).integers(150, size=(8, 3))


class Stacked(nnx.Module):
    """Its layers use one weight twice and one transposed, and all share another. The embedding is tied."""

    def __init__(self, *layers):
        random = np.random.default_rng(1)

        def weight(*shape):
            return nnx.Param(jnp.asarray(random.normal(0, 0.05, shape), "f4"))

        self.table, self.shared = weight(150, WIDTH), weight(WIDTH)
        self.up, self.down = weight(*layers, WIDTH, INNER), weight(*layers, WIDTH, INNER)
        self.bias = weight(*layers, INNER)

    def layer(self, x, own):
        up, down, bias = own
        hidden = jax.nn.silu(x @ up + bias) * (jnp.tanh(x) @ up)
        return x + jnp.einsum("rti,wi->rtw", hidden, down) + self.shared[...], None


def loss_through(scan, weighted=False):
    def loss_fn(model, ids):
        x = scan(model.layer, model.table[...][ids], (model.up[...], model.down[...], model.bias[...]))[0]
        losses = optax.softmax_cross_entropy_with_integer_labels(x @ model.table[...].T, ids[:, ::-1])
        return Weighted((losses * (ids > 50)).sum(), (ids > 50).sum()) if weighted else losses.mean()

    return loss_fn


def in_reverse(layer, x, stacks):
    return jax.lax.scan(layer, x, stacks, reverse=True, unroll=2)


def rebuilt(layer, x, stacks):
    return jax.lax.scan(jax.checkpoint(layer), x, stacks)


def nested(layer, x, stacks):
    return jax.lax.scan(lambda x, group: jax.lax.scan(layer, x, group), x, stacks)


def twice(layer, x, stacks):
    return jax.lax.scan(layer, jax.lax.scan(layer, x, stacks)[0], stacks)


def check(model, loss_fn, reduction="running_mean", **layout):
    trainer = Trainer(model, loss_fn, SGD, micro_batches=4, reduction=reduction, layout=Layout(**layout))
    loop = PlainLoop(model, loss_fn, SGD, 4, reduction)
    for _ in range(2):
        assert trainer.step(IDS)["loss"] == pytest.approx(loop.step(IDS), rel=1e-5)
    assert_close(trainer.model, loop.model)


@pytest.fixture
def kernel_calls(monkeypatch):
    """By name, and the axes of the weight or the total."""
    calls, call = Counter(), Kernels.call

    def counted(kernels, name, sizes, operands, *others, **options):
        calls[name, operands[name == "dense_product"].ndim] += 1
        return call(kernels, name, sizes, operands, *others, **options)

    monkeypatch.setattr(Kernels, "call", counted)
    return calls


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("scan", "layers", "reduction", "layout", "uses"),
    [
        (jax.lax.scan, [3], "running_mean", {"executor": "spmd"}, 1),
        (in_reverse, [3], "mean", {"executor": "mpmd", "replicas": 2}, 1),
        (rebuilt, [3], "sum", {"executor": "spmd"}, 1),
        (jax.lax.scan, [3], "running_mean", {"executor": "mpmd", "recompute": "layers"}, 1),
        (nested, [2, 2], "running_mean", {"executor": "spmd"}, 1),
        (twice, [2], "running_mean", {"executor": "mpmd"}, 2),
        (jax.lax.scan, [4], "running_mean", {"executor": "spmd", "split": ["up/2"], "schedule": "1f1b"}, 2),
        (jax.lax.scan, [4], "mean", {"executor": "spmd", "split": ["up/1"]}, 2),
        (jax.lax.scan, [4], "running_mean", {"executor": "mpmd", "split": ["up/2"], "schedule": "zero_bubble"}, 2),
    ],
)
def test_kernels_work_on_the_stacks_and_the_weights_are_the_plain_loops(
    scan, layers, reduction, layout, uses, kernel_calls
):
    check(Stacked(*layers), loss_through(scan, weighted=reduction != "sum"), reduction, **layout)
    stacked = len(layers) + 2
    assert kernel_calls["dense_gradient", stacked] == 3 * uses
    assert kernel_calls["dense_product", stacked] >= 6 * uses
    if "split" not in layout:  # where lock-step may pack it with other arrays
        assert kernel_calls["dense_gradient", 2] == 1  # the tied embedding's


@pytest.mark.thorough
@pytest.mark.parametrize("executor", EXECUTORS)
def test_without_kernels(executor, monkeypatch):
    monkeypatch.setenv("IPUJAX_KERNELS", "0")
    check(Stacked(2, 2), loss_through(nested, weighted=True), executor=executor)


@pytest.mark.thorough
def test_an_inner_scan_that_changes_its_layers_weight_as_it_goes():
    def fast_weights(_, x, stacks):
        def step(weight, chunk):
            y = jnp.tanh(chunk @ weight)
            return weight - chunk.T @ y, y[:, :WIDTH]

        return jax.lax.scan(lambda x, up: (jax.lax.scan(step, up, x)[1], None), x, stacks[0])

    check(Stacked(2), loss_through(fast_weights))


def planned(params, loss_fn, **layout):
    trainer = Trainer(params, loss_fn, SGD, micro_batches=4, layout=Layout(**layout))
    return trainer.plan(jax.ShapeDtypeStruct((4 * 64, 256), "f4"))


def weights(*layers):
    return [jax.ShapeDtypeStruct((*layers, *shape), "f4") for shape in ((256, 1024), (1024, 256))]


@pytest.mark.thorough
@pytest.mark.parametrize("kernels", ["1", "0"])
@pytest.mark.parametrize("layout", [{"executor": "spmd"}, {"executor": "mpmd", "split": 2}], ids=EXECUTORS)
def test_scanned_layers_take_hardly_more_bytes_than_written_out_ones(layout, kernels, monkeypatch):
    monkeypatch.setenv("IPUJAX_KERNELS", kernels)
    plain = planned([weights()] * 8, scans.written_out, **layout)
    copies = 0 if kernels == "1" else 2 * 256 * 1024 * 4  # of one layer's weights, out of the stack
    assert planned(weights(8), scans.scanned, **layout).peak_bytes <= 1.05 * plain.peak_bytes + copies


def test_a_scan_stashes_neither_products_of_what_it_keeps_nor_casts_of_its_weights():
    def loss_fn(stacks, x):
        def layer(x, own):
            up = x @ own[0].astype("bfloat16")
            return x + jnp.tanh(up) * up @ own[1].astype("bfloat16"), None

        return jax.lax.scan(layer, x.astype("bfloat16"), stacks)[0].astype("f4").sum()

    [first, _] = planned(weights(8), loss_fn, split=2, schedule="gpipe", executor="mpmd").stages
    needed = 4 * 64 * (256 + 2 * 1024) * 2  # for each layer and token: x, up and its tanh
    assert first.activation_bytes == needed


def test_a_scan_stashes_a_small_sum_rather_than_the_messages_that_it_came_from():
    def loss_fn(stacks, x):
        with stage(0):
            parts = [jnp.sin(x[None] * stacks[1][:, i : i + 1]) for i in range(3)]
        with stage(1):
            add_up = lambda _, own: (None, sum(own[1:]).astype("bfloat16") @ own[0].astype("bfloat16"))  # noqa: E731
            _, y = jax.lax.scan(add_up, None, (stacks[0], *parts))
        with stage(2):
            return jnp.sin(y.astype("f4")).sum()

    [_, middle, _] = planned(weights(8), loss_fn, schedule="gpipe", executor="mpmd").stages
    assert middle.activation_bytes == 8 * 64 * 256 * 2
