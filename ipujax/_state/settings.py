"""A model's settings: the values in it that are no arrays, such as a dropout rate."""

import warnings
from collections.abc import Iterator, Mapping

import jax
import numpy as np
from flax import nnx

from ipujax._state.names import join, keys_of

_PLAIN = (bool, int, float, str, np.dtype, type(None))


def settings_of(model: object) -> dict[str, str]:
    """Those that can be compared between two models, as text by their path."""
    found = {}
    for path, node in jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, nnx.Module)):
        for inner, value in _attributes(node) if isinstance(node, nnx.Module) else [((), node)]:
            if (text := _as_text(value)) is not None:
                found[join((*keys_of(path), *inner))] = text
    return found


def warn_of_other_settings(kept: Mapping[str, str], offered: Mapping[str, str]) -> None:
    if left := [f"{name}={own}, not {offered[name]}" for name, own in kept.items() if offered.get(name, own) != own]:
        warnings.warn(
            f"Assigning a model loads only its arrays, so the trainer keeps {'; '.join(left[:3])}"
            f"{' and more' * (len(left) > 3)}. To change a setting, build a new Trainer.",
            stacklevel=5,
        )


def _attributes(model: nnx.Module) -> Iterator[tuple[tuple[object, ...], object]]:
    for path, module in nnx.iter_modules(model):
        yield from (((*path, name), value) for name, value in vars(module).items() if not name.startswith("_pytree"))


def _as_text(value: object) -> str | None:
    if isinstance(value, _PLAIN):
        return repr(value)
    if isinstance(value, tuple | list):
        return repr(value) if all(isinstance(each, _PLAIN) for each in value) else None
    is_function = callable(value) and not isinstance(value, nnx.Module | nnx.Variable | nnx.Rngs)
    return getattr(value, "__name__", None) if is_function else None
