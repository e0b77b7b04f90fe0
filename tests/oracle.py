"""The plain loop that every layout must equal. It uses Flax and Optax, and nothing of the engine."""

from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from ipujax import Weighted


@contextmanager
def promoting():
    """JAX's usual rules, which conftest.py turns off."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def micro_batches_of(batch, count):
    return [jax.tree.map(lambda x: jnp.asarray(np.split(np.asarray(x), count)[i]), batch) for i in range(count)]  # noqa: B023


class PlainLoop:
    def __init__(self, model, loss_fn, optimizer, micro_batches=1, reduction="running_mean", trainable=nnx.Param):
        self.graph, self.params, self.rest = nnx.split(nnx.clone(model), trainable, ...)
        self.optimizer = optax.with_extra_args_support(optimizer)
        self.state = self.optimizer.init(self.params)
        self.count, self.reduction = micro_batches, reduction

        def total(params, rest, micro):
            model = nnx.merge(self.graph, params, rest, copy=True)
            loss = loss_fn(model, micro)
            loss = loss[0] if type(loss) is tuple else loss
            value, count = loss if isinstance(loss, Weighted) else (loss, 1)
            return value, (count, nnx.split(model, trainable, ...)[2])

        self._grad = jax.jit(jax.value_and_grad(total, has_aux=True))
        self._compiled_apply = jax.jit(self._apply)

    @property
    def model(self):
        return nnx.merge(self.graph, self.params, self.rest, copy=True)

    def gradients(self, batch):
        rest, losses, counts, grads = self.rest, [], [], []
        for micro in micro_batches_of(batch, self.count):
            (loss, (count, rest)), grad = self._grad(self.params, rest, micro)
            losses.append(float(loss))
            counts.append(float(count))
            grads.append(jax.device_get(grad))
        divisor = 1 if self.reduction == "sum" else sum(counts)
        return jax.tree.map(lambda *each: sum(each) / divisor, *grads), sum(losses) / sum(counts), rest

    def step(self, batch):
        grads, loss, self.rest = self.gradients(batch)
        self.params, self.state = self._compiled_apply(grads, self.state, self.params, loss)
        return loss

    @promoting()
    def _apply(self, grads, state, params, loss):
        updates, state = self.optimizer.update(grads, state, params, value=loss)
        return optax.apply_updates(params, updates), state


def _leaves(tree):
    tree = nnx.state(tree) if isinstance(tree, nnx.Module) else tree
    is_key = lambda x: isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)  # noqa: E731
    return {
        jax.tree_util.keystr(path): np.asarray(jax.random.key_data(x) if is_key(x) else x)
        for path, x in jax.tree.leaves_with_path(tree)
    }


def assert_close(actual, expected, rtol=1e-4, atol=2e-6):
    """Every leaf of two models or pytrees. Integers and keys must be equal."""
    actual, expected = _leaves(actual), _leaves(expected)
    assert list(actual) == list(expected)
    assert actual
    for name, leaf in actual.items():
        assert leaf.shape == expected[name].shape, name
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            assert np.isfinite(leaf.astype(float)).all(), name
            np.testing.assert_allclose(leaf.astype(float), expected[name].astype(float), rtol, atol, err_msg=name)
        else:
            np.testing.assert_array_equal(leaf, expected[name], err_msg=name)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)
