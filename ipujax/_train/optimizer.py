"""The user's optimizer, with state that NumPy can hold."""

from dataclasses import dataclass, field
from typing import Any

import jax
import optax

from ipujax._engine.records import is_key


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Key:
    data: jax.Array
    dtype: Any = field(metadata={"static": True})


def _box_keys(state: Any) -> Any:
    return jax.tree.map(lambda leaf: _Key(jax.random.key_data(leaf), leaf.dtype) if is_key(leaf) else leaf, state)


def unbox_keys(state: Any) -> Any:
    def unbox(leaf: Any) -> Any:
        return jax.random.wrap_key_data(leaf.data, dtype=leaf.dtype) if isinstance(leaf, _Key) else leaf

    return jax.tree.map(unbox, state, is_leaf=lambda node: isinstance(node, _Key))


def as_optimizer(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    if not (callable(getattr(optimizer, "init", None)) and callable(getattr(optimizer, "update", None))):
        raise TypeError(f"optimizer must be an Optax transformation, such as optax.adam(1e-3); got {optimizer!r}.")
    inner = optax.with_extra_args_support(optimizer)

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        updates, state = inner.update(updates, unbox_keys(state), params, **extra)
        return updates, _box_keys(state)

    return optax.GradientTransformationExtraArgs(lambda params: _box_keys(inner.init(params)), update)
