"""The user's optimizer and its state. Typed random keys are kept as raw data, which can be stored like any array."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import chex
import jax
import optax

from ipujax._util.arrays import is_key

Updated = tuple[optax.Updates, optax.OptState]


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
    ) -> Updated:
        with _refusing_constraints():
            updates, state = inner.update(updates, unbox_keys(state), params, **extra)
        return updates, _box_keys(state)

    def init(params: optax.Params) -> optax.OptState:
        with _refusing_constraints():
            return _box_keys(inner.init(params))

    return optax.GradientTransformationExtraArgs(init, update)


def with_first_accepted(update: Callable[..., Updated], offers: Iterable[Mapping[str, object]]) -> Updated:
    """Optax cannot tell which keywords an optimizer takes, so it is called with each set of them in turn.

    "value" is left out only if the error is the same whatever that is. Any other is a fault in using it.
    """

    def attempt(keywords: Mapping[str, object]) -> Updated | Exception:
        try:
            return update(**keywords)
        except (TypeError, ValueError) as error:
            return error

    errors: dict[str, Exception] = {}
    for offer in offers:
        result = attempt(offer)
        if isinstance(result, Exception) and str(attempt({**offer, "value": None})) == str(result):
            errors.setdefault(str(result), result)
            result = attempt({name: offer[name] for name in offer if name != "value"})
        if not isinstance(result, Exception):
            return result
        errors.setdefault(str(result), result)
    first, *others = errors.values()
    for other in others:
        first.add_note(f"With other keywords, the optimizer raised: {other}")
    raise first


@contextmanager
def _refusing_constraints() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "non-empty mesh" not in str(error):
            raise
        raise ValueError(
            "The optimizer has a sharding constraint, but the layout splits gradients and optimizer state like their "
            "weights. Leave it out, and annotate the weights."
        ) from error


class Injected(NamedTuple):
    value: chex.ArrayTree
    is_scheduled: bool


def injected(state: optax.OptState, taken: Collection[str]) -> dict[str, Injected]:
    """What `optax.inject_hyperparams` holds. A name that occurs twice gets its path in front."""
    found = []
    for path, node in find_nodes(state, lambda node: hasattr(node, "hyperparams") and isinstance(node, tuple)):
        prefix = jax.tree_util.keystr(path, simple=True, separator="/") or "optimizer"
        scheduled = getattr(node, "hyperparams_states", ())
        found += [(prefix, name, Injected(value, name in scheduled)) for name, value in node.hyperparams.items()]
    names = [*taken, *(name for _, name, _ in found)]
    return {name if names.count(name) == 1 else f"{prefix}/{name}": each for prefix, name, each in found}


def find_nodes(
    tree: optax.OptState, matches: Callable[[object], bool], path: jax.tree_util.KeyPath = ()
) -> list[tuple[jax.tree_util.KeyPath, optax.OptState]]:
    """The matching nodes at any depth, also those inside each other."""
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    inner = [found for key, child in children if key for found in find_nodes(child, matches, path + key)]
    return [(path, tree), *inner] if matches(tree) else inner
