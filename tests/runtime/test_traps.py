import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import assert_same
from zoo import Noisy, column, mse, pairs, scalar_trainer

import ipujax
from ipujax import Layout, Precision, Trainer, stage

ALL = ("invalid", "overflow", "divide")


def in_stage_one(function):
    def loss_fn(model, x):
        with stage(0):
            h = model["w"] * x
            mask = jnp.log(jnp.array([1.0, 0.0]) + 0 * x)  # a deliberate infinity, by division by zero
            h = h * jax.nn.softmax(h + mask)[0]
        with stage(1):
            return function(h[0])

    return loss_fn


def inverse(h):
    return 1 / h


def logarithm(h):
    return jnp.log(h)


def root(h):
    return jnp.sqrt(h)


def exponential(h):
    return jax.lax.scan(lambda c, _: (jnp.exp(c), c), h, length=3)[0]


def segmented(h):
    return ipujax.scan(lambda c, x: (c, jnp.log(c + x)), h, jnp.arange(5.0), checkpoints=1, reverse=True)[1].sum()


def branch(h):
    return jax.lax.cond(h > 9, lambda: jax.checkpoint(jnp.exp)(h), lambda: h)


def narrow(h):
    return (h.astype(jnp.float16) * 300).astype(jnp.float32)


@pytest.mark.parametrize(
    ("function", "bad", "kind", "operation", "direction"),
    [
        (inverse, 0, "divide by zero", "div", "forward"),
        (logarithm, -1, "invalid operation", "log", "forward"),
        (root, 0, "divide by zero", "div", "backward"),
        (exponential, 2, "overflow", "exp", "forward"),
        (segmented, -1.5, "invalid operation", "log", "forward"),
        (branch, 100, "overflow", "exp", "forward"),
        (narrow, 300, "overflow", "mul", "forward"),
    ],
)
def test_a_trap_names_the_fault_and_keeps_the_weights(function, bad, kind, operation, direction):
    options = {"w": 1.0, "micro_batches": 2, "layout": Layout(replicas=2), "precision": Precision(traps=ALL)}
    trainer = scalar_trainer(in_stage_one(function), optax.adam(1e-3), **options)
    trainer.step(column(0.5, 0.5))
    before = trainer.model, trainer.optimizer_state
    line = inspect.getsourcelines(function)[1] + 1
    where = rf"stage 1, {direction} pass of micro-batch 1: {operation} .*test_traps.py:{line} "
    with pytest.raises(FloatingPointError, match=f"{kind} in update 2, {where}"):
        trainer.step(column(0.5, bad))
    assert_same((trainer.model, trainer.optimizer_state), before)
    trainer.step(column(0.5, 0.5))
    assert trainer.updates == 2


@pytest.mark.parametrize("traps", [(), ("overflow", "divide")])
def test_a_fault_that_is_not_trapped_is_applied(traps):
    trainer = scalar_trainer(in_stage_one(root), w=1.0, precision=Precision(traps=traps))
    assert np.isnan(trainer.step(column(-1))["loss"])
    assert np.isnan(trainer.model["w"])
    assert trainer.updates == 1


def test_faults_in_the_optimizer_and_in_a_float16_matmul():
    trainer = scalar_trainer(lambda m, x: m["w"] * x[0], optax.adam(1.0), precision=Precision(traps=ALL))
    with pytest.raises(FloatingPointError, match="overflow in update 1, after the last stage"):
        trainer.step(column(1e30))
    trainer = scalar_trainer(lambda m, x: x @ m["w"][None], w=300.0, precision=Precision(compute="float16", traps=ALL))
    with pytest.raises(FloatingPointError, match=r"overflow.*dot_general \(float16\)"):
        trainer.step(column(300))


@pytest.mark.thorough
def test_a_trap_inside_an_execution_keeps_the_updates_before_it():
    batches = [pairs(4, seed=seed) for seed in range(4)]
    batches[2][0][3] = np.nan
    trainer, twin = (Trainer(Noisy(norm=True), mse, optax.sgd(0.1), precision=Precision(traps=ALL)) for _ in range(2))
    with pytest.raises(FloatingPointError, match=r"update 3, stage 0.*already NaN at .*zoo.py"):
        trainer.fit(batches, updates_per_execution=4)
    twin.fit(batches[:2])
    assert_same(trainer.model, twin.model)
