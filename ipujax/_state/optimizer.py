"""The user's optimizer, with its typed random keys held as raw data, which can be stored like any array."""

from dataclasses import dataclass, field
from typing import Any

import jax
import optax

from ipujax._graph.equations import is_key


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Key:
    data: jax.Array
    dtype: Any = field(metadata={"static": True})


def _box_keys(state: optax.OptState) -> optax.OptState:
    return jax.tree.map(lambda leaf: _Key(jax.random.key_data(leaf), leaf.dtype) if is_key(leaf) else leaf, state)


def unbox_keys(state: optax.OptState) -> optax.OptState:
    def unbox(leaf: _Key | jax.Array) -> jax.Array:
        return jax.random.wrap_key_data(leaf.data, dtype=leaf.dtype) if isinstance(leaf, _Key) else leaf

    return jax.tree.map(unbox, state, is_leaf=lambda node: isinstance(node, _Key))


def as_optimizer(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    if not (callable(getattr(optimizer, "init", None)) and callable(getattr(optimizer, "update", None))):
        raise TypeError(f"optimizer must be an Optax transformation, such as optax.adam(1e-3); got {optimizer!r}.")
    inner = optax.with_extra_args_support(optimizer)

    def update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None, **extra: object
    ) -> tuple[optax.Updates, optax.OptState]:
        updates, state = inner.update(updates, unbox_keys(state), params, **extra)
        return updates, _box_keys(state)

    return optax.GradientTransformationExtraArgs(lambda params: _box_keys(inner.init(params)), update)
