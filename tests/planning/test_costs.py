"""What the cost model sees, and the cuts that follow from it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from zoo import executor_of

from experiments import imdb, transformer
from ipujax import Layout, Trainer, models
from ipujax._planning.cost import flops, traffic
from ipujax._planning.plan import predicted_costs
from ipujax._planning.reports.timeline import Timeline

SGD = optax.sgd(0.1)
A, B = jnp.ones((6, 4)), jnp.ones((4, 5))


def timeline_of(trainer, batch):
    """The plan's, without compiling."""
    executor = executor_of(trainer, batch)
    return Timeline(executor.pacing, predicted_costs(executor))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda: jnp.einsum("ab,bc->ca", A, B), 2 * 6 * 4 * 5),
        (lambda: jax.lax.ragged_dot(A, jnp.stack([B] * 3), jnp.array([1, 2, 3])), 2 * 6 * 4 * 5),
        (lambda: jax.lax.conv(jnp.ones((1, 2, 8)), jnp.ones((5, 2, 3)), (1,), "VALID"), 2 * 5 * 6 * 2 * 3),
        (lambda: jax.nn.dot_product_attention(*[jnp.ones((1, 6, 2, 4))] * 3), 2 * (2 * 2 * 6 * 6 * 4)),
        (lambda: jax.scipy.linalg.solve_triangular(jnp.eye(4), B), 4 * 4 * 5),
        (lambda: jax.lax.cond(A[0, 0] > 0, lambda: A @ B @ B.T, lambda: A), 2 * 2 * 6 * 4 * 5),
        (lambda: jnp.fft.fft(jnp.ones(8, "complex64")), 5 * 8 * 3),
    ],
)
def test_every_kind_of_product_is_counted(function, expected):
    assert flops(jax.make_jaxpr(function)().eqns) == expected


def test_a_lookup_costs_its_rows_and_not_its_table():
    def cost(words, rows):
        return traffic(jax.make_jaxpr(lambda table, ids: table[ids])(jnp.ones((words, 256)), jnp.ones(rows, int)).eqns)

    assert cost(10, 8) == cost(1000, 8) == pytest.approx(2 * 8 * 256 * 4, rel=0.01)


def test_an_embeddings_device_does_not_look_idle():
    trainer = Trainer(models.SentimentLSTM(rngs=nnx.Rngs(0)), imdb.loss_fn, SGD, micro_batches=2)
    timeline = timeline_of(trainer, (np.ones((64, 80), "i4"), np.ones(64, "i4")))
    assert all(span.end > span.start for span in timeline._real if span.device == 0)
    row = next(line for line in str(timeline).splitlines() if "device 0" in line)
    assert {"F", "B"} <= set(row)


@pytest.mark.thorough
@pytest.mark.parametrize(("schedule", "executor"), [("grouped", "spmd"), ("1f1b", "mpmd")])
def test_gpt2s_shape_is_cut_no_worse_than_by_hand(schedule, executor):
    model = nnx.eval_shape(lambda: models.Transformer(50_257, 48, features=768, heads=12, layers=6, rngs=nnx.Rngs(0)))
    found, by_hand = (
        timeline_of(
            Trainer(model, transformer.loss_fn, SGD, micro_batches=4, layout=layout), np.ones((8, 49), "i4")
        ).time
        for split in (4, ("blocks/2", "blocks/4", "norm"))
        for layout in [Layout(split=split, schedule=schedule, executor=executor)]
    )
    assert found <= by_hand


@pytest.mark.thorough
@pytest.mark.parametrize("stages", [2, 3, 4])
def test_a_convolution_keeps_its_norm(stages):
    rngs, layers = nnx.Rngs(0), []
    for inputs in (3, *[32] * 5):
        layers += [nnx.Conv(inputs, 32, (3, 3), rngs=rngs), nnx.BatchNorm(32, rngs=rngs), nnx.relu]
    trainer = Trainer(
        nnx.Sequential(*layers), lambda m, x: m(x).sum(), SGD, micro_batches=8, layout=Layout(split=stages)
    )
    found = trainer.plan(np.ones((8, 8, 8, 3))).stages
    assert all(len(stage.layers) % 2 == 0 for stage in found)
