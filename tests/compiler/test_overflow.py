"""What a float16 result past 65,504 becomes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from zoo import EXECUTORS, column, scalar_trainer

from ipujax import Layout, Precision, Trainer, stage
from ipujax.optim import DynamicScale

MOST = 65504
RESULTS = {"inf": np.inf, "saturate": MOST, "nan": np.nan}
modes = pytest.mark.parametrize("overflow", RESULTS)


def half(x):
    return x.astype(jnp.float16)


@pytest.mark.promotes
@modes
def test_every_kind_of_operation_and_no_deliberate_infinity(overflow):
    def results(model, x):
        h, ones = half(x), jnp.ones(2, jnp.float16)
        large = {
            "cast": half(x * 1000),
            "mul": h * h,
            "exp": jnp.exp(h),
            "div": h / half(x * 0 + 1e-3),
            "sum": jnp.sum(h[:, None] * 200 * ones, 1),
            "cumsum": jnp.cumsum(h[:, None] * 200 * ones, 1)[:, 1],
            "scatter": (h * 200).at[jnp.array([0, 0])].add(h[0] * 100),
            "matmul": (x[:, None] @ x[None])[:, 0],
            "conv": jax.lax.conv(x.reshape(1, 1, 1), x.reshape(1, 1, 1), (1,), "VALID")[:, 0, 0],
            "in a loop": jax.lax.fori_loop(0, 3, lambda _, y: y * h, h),
            "negated": -(h * -h),
        }
        return large, {"mask": half(x - jnp.inf) + h, "pole": -h / (h * 0), "small": h + h, "float32": x * x}

    trainer = Trainer({"w": jnp.zeros(1)}, precision=Precision(compute="float16", overflow=overflow))
    large, others = jax.tree.map(lambda each: float(each[0]), trainer.predict(column(300), results))
    np.testing.assert_equal(large, dict.fromkeys(large, RESULTS[overflow]))
    assert others == {"mask": -np.inf, "pole": -np.inf, "small": 600, "float32": 90_000}


@modes
@pytest.mark.parametrize("executor", EXECUTORS)
def test_gradients_in_an_earlier_stage(overflow, executor):
    def loss_fn(model, x):
        with stage(0):
            hidden = x @ model["w"]
        with stage(1):
            return hidden.sum()

    precision = Precision(compute="float16", overflow=overflow, loss_scale=1024)
    model, layout = {"w": jnp.ones((2, 1))}, Layout(executor=executor)
    trainer = Trainer(model, loss_fn, optax.sgd(1.0), precision=precision, layout=layout)
    np.testing.assert_equal(np.ravel(trainer.gradients(column(300, 2)[None])["w"]), [RESULTS[overflow] / 1024, 2])


@modes
@pytest.mark.parametrize("stochastic", [False, True])
def test_a_stored_weight(overflow, stochastic):
    precision = Precision(weights="float16", overflow=overflow, stochastic_rounding=stochastic)
    trainer = scalar_trainer(lambda m, x: -m["w"], optax.sgd(1e4), w=6e4, precision=precision)
    trainer.step(column(0))
    np.testing.assert_equal(float(trainer.model["w"]), RESULTS[overflow])


def test_a_running_sum_of_half_partials_saturates_and_comes_back():
    x = np.repeat(column(4000, 4000, -1000), 16)[None]
    trainer = Trainer(
        {"w": jnp.ones(48)}, precision=Precision(compute="float16", partials="float16", overflow="saturate")
    )
    assert trainer.predict(x, lambda m, x: x @ m["w"]) == np.float16(MOST - 16_000)


@modes
def test_the_trap_names_the_overflow(overflow):
    precision = Precision(overflow=overflow, traps=("invalid", "overflow", "divide"))
    trainer = scalar_trainer(lambda m, x: (half(x * m["w"]) * 300).astype(float).sum(), w=1, precision=precision)
    with pytest.raises(FloatingPointError, match=r"overflow in update 1.*mul \(float16\) at .*test_overflow"):
        trainer.step(column(300))


def test_choices_that_cannot_work():
    with pytest.raises(ValueError, match="Unknown overflow"):
        Precision(overflow="wrap")
    with pytest.warns(UserWarning, match="float16 alone"):
        Precision(compute="bfloat16", overflow="nan")
    with pytest.warns(UserWarning, match="only rise"):
        Precision(compute="float16", overflow="saturate", loss_scale=DynamicScale())
