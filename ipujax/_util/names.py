"""Paths of arrays, as in "blocks/2/kernel" or, for PyTorch, "blocks.2.weight"."""

from collections.abc import Hashable, Iterable, Sequence

import jax
from flax import nnx
from flax.core.meta import AxisMetadata
from flax.typing import PathParts


def leaf_names(tree: object) -> list[str]:
    """The path of each leaf, without the `value` in which an NNX variable or a Linen box keeps its array."""
    names = []
    for path, node in jax.tree.leaves_with_path(
        tree, is_leaf=lambda node: isinstance(node, nnx.Variable | AxisMetadata)
    ):
        for inner, _ in jax.tree.leaves_with_path(node):
            names.append(join(keys_of(path if len(inner) == 1 else path + inner)))
    return names


def keys_of(path: jax.tree_util.KeyPath) -> PathParts:
    return tuple(next(getattr(key, a) for a in ("key", "name", "idx") if hasattr(key, a)) for key in path)


def keys_in(name: str, separator: str = "/") -> tuple[str | int, ...]:
    return tuple(int(key) if key.isdecimal() else key for key in name.split(separator))


def parent_of(name: str) -> str:
    """The path of the layer that has this array. It is empty for an array of the model itself."""
    return name.rpartition(_separator_in(name))[0]


def _separator_in(name: str) -> str:
    return "/" if "/" in name else "."


def join(keys: Iterable[Hashable]) -> str:
    return "/".join(map(str, keys))


def advice_on_filters(names: list[str], separator: str = "/") -> str:
    """For a filter that selects none of them."""
    if not names:
        return ""
    return (
        f" The paths are like {names[0]}, and nnx.PathContains({keys_in(names[0], separator)[0]!r}) selects by one of "
        "their parts. A filter takes a stack of layers whole or not at all."
    )


def require_distinct(names: list[str]) -> None:
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"Two arrays have the path {twice}, so cannot be told apart. Avoid '/' in keys.")


def is_under(name: str, path: str) -> bool:
    separator = _separator_in(name)
    return (name + separator).startswith(path.strip("/") + separator)


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
