"""What is no NNX module: pytrees, and things that are no model at all."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from zoo import column, scalar_trainer

from ipujax import Trainer


def count_up(model):
    model["count"] = model["count"] + 1


@pytest.mark.parametrize(
    ("assign", "leaf"),
    [
        (count_up, "count"),
        (lambda model: model["state"].update(mean=model["w"]), "state/mean"),
        (lambda model: model.update(state={"new": model["w"]}), "state/new"),
        (lambda model: model.update(calls=model["calls"] + 1), "calls"),
    ],
)
def test_an_assignment_to_a_leaf_is_named(assign, leaf):
    def loss_fn(model, _):
        assign(model)
        return model["w"]

    model = {"w": jnp.ones(()), "count": jnp.int32(0), "calls": 0, "state": {"mean": jnp.zeros(())}}
    with pytest.warns(UserWarning, match=f"assigns to the model's {leaf}, but a pytree keeps no state"):
        Trainer(model, loss_fn, optax.sgd(0.1)).gradients(column(0))


@pytest.mark.filterwarnings("error")
def test_reading_a_pytree_or_assigning_to_a_copy_is_silent():
    def loss_fn(model, _):
        count_up(dict(model))
        return model["w"]

    Trainer({"w": 1.0 * jnp.ones(()), "count": jnp.int32(0), "rate": 0.5}, loss_fn, optax.sgd(0.1)).gradients(column(0))


@pytest.mark.parametrize(
    "call", [lambda *x: x[0], lambda *x: (lambda y: y)(*x), lambda *x: None, lambda *x: sum(x).shape]
)
def test_an_object_that_takes_any_arguments_is_no_model(call):
    class Wrapped:
        def __call__(self, *inputs):
            return call(*inputs)

    with pytest.raises(TypeError, match=r"neither an NNX module nor a pytree.*pass the weights as a pytree"):
        Trainer(Wrapped(), lambda model, x: model(x), optax.sgd(0.1))


@pytest.mark.parametrize("call", [lambda self, x=None: 2 * x, lambda self, **inputs: inputs["x"]])
def test_an_object_whose_inputs_are_optional_is_no_model(call):
    with pytest.raises(TypeError, match="neither an NNX module nor a pytree"):
        Trainer(type("Wrapped", (), {"__call__": call})())


@pytest.mark.parametrize(
    ("make", "error"), [(lambda *_: np.load("absent.npy"), FileNotFoundError), (lambda key="w": {}[key], KeyError)]
)
def test_a_function_that_fails_to_make_the_model_raises_its_own_error(make, error):
    with pytest.raises(error):
        Trainer(make)


def test_a_function_with_any_arguments_may_still_make_the_model():
    assert Trainer(lambda *_: {"w": jnp.ones(())}).model == {"w": 1}


@pytest.mark.parametrize("collective", [jax.lax.all_gather, jax.lax.psum, lambda _, axis: jax.lax.axis_index(axis)])
@pytest.mark.parametrize("axis", ["replica", "batch"])
def test_a_collective_over_a_named_axis_gets_the_way_out(collective, axis):
    trainer = scalar_trainer(lambda model, x: model["w"] * collective(x, axis).sum())
    with pytest.raises(ValueError, match=f"uses a collective.*{axis}.*Leave the collective out"):
        trainer.step(column(1))
