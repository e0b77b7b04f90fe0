"""Any Optax optimizer, and the keywords that it is offered."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from agreement import check
from flax import nnx
from oracle import assert_close
from zoo import chain, mse, pairs, scalar_trainer

from ipujax import Trainer


def test_the_optimizer_is_offered_the_loss():
    check(chain(2), mse, pairs(4), optimizer=optax.polyak_sgd(0.5))


def test_per_tensor_learning_rates():
    def labels(params):
        return jax.tree.map(lambda w: "bias" if w.ndim == 1 else "kernel", params)

    rated = optax.inject_hyperparams(optax.sgd)
    trainer = check(
        chain(2), mse, pairs(4), optimizer=optax.partition({"bias": rated(0.0), "kernel": rated(0.5)}, labels)
    )
    assert not trainer.model.stages[0][0].bias[...].any()
    assert sorted(float(v) for k, v in trainer.step(pairs(4)).items() if k.endswith("learning_rate")) == [0, 0.5]


def test_a_line_search_runs_the_pipeline_again():
    batch, optimizer = pairs(8), optax.lbfgs()
    graph, params = nnx.split(chain(2))
    trainer = Trainer(chain(2), mse, optimizer, micro_batches=2)
    trainer.step(batch)

    def value_fn(params):
        return mse(nnx.merge(graph, params), batch)

    @jax.jit
    def plain(params):
        value, grad = jax.value_and_grad(value_fn)(params)
        updates, _ = optimizer.update(grad, optimizer.init(params), params, value=value, grad=grad, value_fn=value_fn)
        return optax.apply_updates(params, updates)

    assert_close(nnx.state(trainer.model), plain(params))


def test_an_optimizer_with_a_random_key():
    trainer = check(chain(2), mse, pairs(4), optimizer=optax.noisy_sgd(0.1, key=0))
    assert jnp.issubdtype(trainer.optimizer_state[0].rng_key.dtype, jax.dtypes.prng_key)


def test_an_optimizers_keywords_are_found_whatever_its_errors_say():
    def update(grads, state, params=None, **extra):
        if set(extra) != {"grad_fn"}:
            raise ValueError("no")
        return jax.tree.map(jnp.negative, extra["grad_fn"](params, 0)), state

    optimizer = optax.GradientTransformationExtraArgs(lambda _: (), update)
    trainer = scalar_trainer(lambda model, _: 3 * model["w"], optimizer)
    trainer.step(np.ones(1))
    assert trainer.model["w"] == -3


@pytest.mark.parametrize(
    "update",
    [
        lambda grads, state, params, *, value=None: (grads if value is None or value > 1 else None, state),
        lambda grads, state, params, **extra: (grads if "value" not in extra or extra["value"] > 1 else None, state),
        lambda grads, state, params, *, grad_fn, value=None: (grads if value is None or value > 1 else None, state),
    ],
)
def test_an_optimizer_that_fails_in_using_the_loss_is_not_run_without_it(update):
    trainer = scalar_trainer(lambda model, _: model["w"], optax.GradientTransformationExtraArgs(lambda _: (), update))
    with pytest.raises(TypeError, match="boolean conversion of traced array"):
        trainer.step(np.ones(1))


def test_an_optimizer_that_takes_none_of_our_keywords_raises_its_own_errors():
    def update(grads, state, params=None, *, value, hessian):
        return grads, state

    with pytest.raises(TypeError, match="hessian") as raised:
        scalar_trainer(lambda model, _: model["w"], optax.GradientTransformationExtraArgs(lambda _: (), update)).step(
            np.ones(1)
        )
    assert "With other keywords" in raised.value.__notes__[0]
