"""Loss scales, averages and rounding, through the Trainer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import assert_close, assert_same
from zoo import Noisy, column, just_w, mse, pairs, scalar_trainer

from experiments import gradient_normalisation as reference
from ipujax import Layout, Precision, Trainer, Weighted
from ipujax.optim import AutomaticScale, DynamicScale


@pytest.mark.parametrize("case", reference.CASES, ids=lambda case: "-".join(map(str, case)))
@pytest.mark.parametrize(
    ("optimizer", "weight"), [(reference.ADAMW, 1.9999995), (optax.sgd(1.0), 3)], ids=["adamw", "sgd"]
)
def test_gradient_normalisation(case, optimizer, weight):
    trainer = reference.make_trainer(case, optimizer)
    trainer.step(reference.make_batch(case.rows))
    expected = {4e38: np.nan, 2e-38: 1.0}.get(case.loss_scale, weight)
    np.testing.assert_allclose(reference.first_weight(trainer), expected, rtol=1e-7)


def test_a_dynamic_scale_stays_finite_and_comes_down_again():
    precision = Precision(loss_scale=DynamicScale(growth_factor=10, growth_interval=1, maximum=3e38))
    trainer = scalar_trainer(lambda m, x: m["w"] ** 2 * x[0], optax.sgd(0.1), w=1.0, precision=precision)
    scales = [float(trainer.step(column(1))["loss_scale"]) for _ in range(70)]
    assert np.isfinite(scales).all()
    assert trainer.model["w"] == pytest.approx(0.8**70, rel=1e-4)
    assert trainer.step(column(1e30))["loss_scale"] == scales[-1] / 2


@pytest.mark.thorough
def test_skipped_updates_change_nothing_but_the_scale_and_the_random_stream():
    precision = Precision(loss_scale=DynamicScale(initial=8), traps=("invalid", "overflow"))
    layout = Layout(split=2, replicas=2)
    trainer = Trainer(
        Noisy(norm=True), mse, optax.adam(0.1), micro_batches=2, precision=precision, ema=0.5, layout=layout
    )
    trainer.step(pairs(8))

    def kept():
        return (
            nnx.state(trainer.model, nnx.Not(nnx.RngState)),
            trainer.optimizer_state,
            nnx.state(trainer.ema_model, nnx.Param),
        )

    before, (x, y) = kept(), pairs(8)
    x[5] = np.nan
    with pytest.warns(UserWarning, match="skipped, and the loss scale is at its minimum of 1"):
        history = trainer.fit([(x, y)] * 4)
    assert history.per_update["loss_scale"] == [4, 2, 1, 1]
    assert history["skipped"] == [1]
    assert history.per_update["skipped_updates"] == [1, 2, 3, 4]
    assert_same(kept(), before)
    assert trainer.model.dropout.rngs.count[...] == 5 * 2 * 3


def test_a_floor_below_one_rescues_a_float16_gradient_of_65536():
    precision = Precision(compute="float16", loss_scale=DynamicScale(initial=1, minimum=0.25))
    trainer = scalar_trainer(lambda m, x: 256 * (x @ m["w"][None]), precision=precision)
    logs = [trainer.step(column(256)) for _ in range(2)]
    assert [(bool(log["skipped"]), float(log["loss_scale"])) for log in logs] == [(True, 0.5), (False, 0.5)]
    assert trainer.model["w"] == -65536


def test_loss_scaling_saves_a_gradient_from_underflow_and_the_automatic_scale_settles():
    def make(scale):
        return scalar_trainer(
            lambda m, x: x[1] * (x[:1] @ m["w"][None]), precision=Precision(compute="float16", loss_scale=scale)
        )

    assert make(None).gradients(column(1, 2**-26))["w"] == 0
    assert make(1024).gradients(column(1, 2**-26))["w"] == 2**-26
    trainer = scalar_trainer(
        lambda m, x: x @ m["w"][None],
        optax.sgd(0.0),
        precision=Precision(compute="float16", loss_scale=AutomaticScale(update_frequency=1)),
    )
    assert [trainer.step(column(1500))["loss_scale"] for _ in range(6)] == [2, 4, 8, 4, 8, 4]


def test_a_weighted_total_does_not_overflow_float16():
    trainer = scalar_trainer(
        lambda m, x: Weighted((x @ m["w"][None]).sum(), len(x)), precision=Precision(compute="float16")
    )
    assert trainer.gradients(np.full((1024, 1), 128.0))["w"] == 128


def test_the_average_advances_once_per_update_and_restarts_on_assignment():
    trainer = scalar_trainer(just_w, micro_batches=4, ema=0.5, layout=Layout(replicas=2))
    averages = []
    for _ in range(2):
        trainer.step(np.zeros(4))
        averages.append(trainer.ema_model["w"])
    assert averages == [-0.5, -1.25]
    trainer.model = {"w": jnp.float32(8)}
    trainer.step(np.zeros(4))
    assert (trainer.model["w"], trainer.ema_model["w"], trainer.updates) == (7, 7.5, 3)


def test_the_average_of_a_bfloat16_weight_is_float32():
    precision = Precision(weights="bfloat16")
    trainer = scalar_trainer(lambda m, x: (m["w"] - 2) ** 2 / 2, w=1.0, precision=precision, ema=lambda _: 0.999)
    trainer.fit([column(0)], updates_per_epoch=1000, updates_per_execution=500)
    assert trainer.model["w"].dtype == jnp.bfloat16
    assert trainer.ema_model["w"] == pytest.approx(1.632, abs=5e-4)


def add_ten_thousand_times(rounding, **layout):
    precision = Precision(weights="float16", stochastic_rounding=rounding)
    options = {"micro_batches": 2, "precision": precision, "layout": Layout(**layout)}
    trainer = Trainer(jnp.zeros(64), lambda w, _: -w.sum(), optax.sgd(1e-4), **options)
    trainer.fit([np.zeros(2)], updates_per_epoch=10_000, updates_per_execution=1000, prefetch=0)
    return trainer


@pytest.mark.thorough
def test_small_additions_stall_in_float16_unless_rounded_stochastically():
    assert (add_ten_thousand_times(False).model == 0.25).all()
    trainer = add_ten_thousand_times(True, replicas=2)
    assert np.mean(trainer.model, dtype=float) == pytest.approx(1, abs=0.01)
    first, second = (shard.data for shard in trainer._store.assembled().weights[0].addressable_shards)
    assert_same(first, second)
    assert_same(trainer.model, add_ten_thousand_times(True).model)


def test_gradients_are_unscaled_and_change_nothing():
    plain = Trainer(Noisy(), mse, optax.sgd(0.1))
    scaled = Trainer(Noisy(), mse, optax.sgd(0.1), precision=Precision(loss_scale=64))
    assert_close(scaled.gradients(pairs(4)), plain.gradients(pairs(4)))
    assert_same(scaled.model, Noisy())
    assert_close(jax.tree.leaves(scaled.step(pairs(4))["grad_norm"]), [optax.tree.norm(plain.gradients(pairs(4)))])
