"""Matches the arrays of a model, a mapping, a safetensors file or a checkpoint with a trainer's, by path."""

import os
from collections.abc import Callable, Collection, Hashable, Mapping
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.filterlib import Filter

from ipujax._checkpoints.checkpoint import MODEL
from ipujax._checkpoints.folders import locate
from ipujax._checkpoints.manifest import is_checkpoint
from ipujax._checkpoints.reader import CheckpointReader
from ipujax._checkpoints.safetensors_file import list_tensors, read_tensor
from ipujax._hosts import failing_together
from ipujax._paths import local_path
from ipujax._state.arrays import HeldArray, Readable, as_source
from ipujax._state.foreign import is_numeric, is_torch_module
from ipujax._state.model import ModelStructure, entries_of, modules_in, plain_array
from ipujax._state.names import advice_on_filters, join, keys_in, leaf_names, require_distinct
from ipujax._state.store import StateStore


class Offered(NamedTuple):
    """One array of a source, not read yet."""

    shape: jax.ShapeDtypeStruct | None  # None if it has no values
    read: Callable[[], HeldArray | Readable]
    variable: nnx.Variable | None = None  # only a model says what kind it is

    def values(self) -> np.ndarray:
        read = self.read()
        return read.whole() if isinstance(read, HeldArray) else np.asarray(read)


def load(structure: ModelStructure, store: StateStore, source: object, only: Filter) -> list[str]:
    """Checks every path, shape and type, and then copies the arrays in. It returns their paths."""
    path = local_path("source", source) if isinstance(source, str | os.PathLike) else None
    offered = _in_memory(source, structure.other_leaves) if path is None else _on_disk(path, structure.names.flat)
    matched = _match(structure, store.shapes.model.flat, offered, only)
    if path is not None and not path.is_file() and store.has_values:
        for array in matched.values():  # damage must be found before anything is overwritten
            array.read()
    positions = store.positions.model.flat
    store.load_model({positions[index]: array.read for index, array in matched.items()})
    return [structure.names.flat[index] for index in matched]


def _on_disk(path: Path, names: list[str]) -> dict[str, Offered]:
    with failing_together(ValueError, f"Could not load {path}"):
        if path.is_file():
            return {
                name: Offered(shape, partial(read_tensor, path, name)) for name, shape in list_tensors(path).items()
            }
        if not path.exists():
            raise FileNotFoundError(f"There is nothing at {path}. Give a safetensors file, or a checkpoint's folder.")
        if not is_checkpoint(locate(path)) and (file := next(path.glob("*.safetensors"), None)):
            raise ValueError(f"{path} is a folder of safetensors files. Load each by its own path, such as {file}.")
    reader = CheckpointReader(path, {MODEL + name for name in names})
    shapes = {name: shape for name, shape in reader.shapes.items() if name.startswith(MODEL)}
    return {name.removeprefix(MODEL): Offered(shape, partial(reader.whole, name)) for name, shape in shapes.items()}


def _in_memory(source: object, settings: Collection[str]) -> dict[str, Offered]:
    """`settings` are the paths at which the trainer's own model has something other than an array."""
    if is_torch_module(source):
        raise TypeError("source is a PyTorch module. Rename and transpose its state_dict, as docs/poptorch.md shows.")
    if isinstance(source, Mapping) and not isinstance(source, nnx.State) and not modules_in(source):
        offered = [pair for key in source for pair in _in_mapping(source, key, settings)]
    else:
        tree = nnx.state(source) if modules_in(source) else source
        leaves = zip(leaf_names(tree), jax.tree.leaves(tree), entries_of(tree), strict=True)
        offered = [
            (name, Offered(_shape(name, leaf), partial(_read, leaf), entry.variable))
            for name, leaf, entry in leaves
            if _is_array(leaf) or isinstance(tree, nnx.State)
        ]
    if not offered:
        raise TypeError(
            f"There are no arrays in this {type(source).__name__}. Give a model, a mapping from path to array, "
            "or the path of a safetensors file or a checkpoint."
        )
    require_distinct([name for name, _ in offered])
    return dict(offered)


def _in_mapping(source: Mapping, key: Hashable, settings: Collection[str]) -> list[tuple[str, Offered]]:
    """No value is kept, as the mapping may read each from disk when it is asked for."""

    def read(index: int) -> HeldArray | Readable:
        return _read(jax.tree.leaves(source[key])[index])

    value, start = source[key], join(key if isinstance(key, tuple) else [key])
    if value is None and start not in settings:
        raise TypeError(f"Cannot load {start}: it is None, and no array of numbers.")
    names = [f"{start}/{name}" if name else start for name in leaf_names(value)]
    if (
        isinstance(value, list)
        and names
        and names[0] not in settings
        and not any(map(_is_array, jax.tree.leaves(value)))
    ):
        return [(start, Offered(_shape(start, value), partial(_read, value)))]  # an array written as a list
    leaves = enumerate(zip(names, jax.tree.leaves(value), strict=True))
    return [(name, Offered(_shape(name, leaf), partial(read, i))) for i, (name, leaf) in leaves if name not in settings]


def _is_array(leaf: object) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _shape(name: str, leaf: object) -> jax.ShapeDtypeStruct | None:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return None
    array = plain_array(leaf)
    if isinstance(array, np.ndarray) and not is_numeric(array):
        raise TypeError(f"Cannot load {name}: it is a {type(leaf).__name__}, and no array of numbers.")
    return jax.ShapeDtypeStruct(array.shape, array.dtype.newbyteorder("="))


def _read(leaf: object) -> HeldArray | Readable:
    return as_source(plain_array(leaf))


def _match(
    structure: ModelStructure, shapes: list[jax.ShapeDtypeStruct], offered: Mapping[str, Offered], only: Filter
) -> dict[int, Offered]:
    """The arrays to load, by their place in `structure.names.flat`."""
    names, selected, takes = structure.names.flat, structure.selects(only), nnx.filterlib.to_predicate(only)
    require_distinct(names)
    places = {alias: index for index, name in enumerate(names) for alias in structure.aliases.get(name, [name])}
    matched: dict[int, Offered] = {}
    for name, array in offered.items():
        if (index := places.get(name)) is None:
            # It may be passed over only if the filter leaves it out whatever kind of variable it is.
            kinds = [entry.variable for entry in structure.entries] if array.variable is None else [array.variable]
            if any(takes(keys_in(name), kind) for kind in kinds):
                raise ValueError(f"Cannot load {name}: the model has no array with that path. {_remedy(name, names)}")
        elif selected[index] if name == names[index] else takes(keys_in(name), structure.entries[index].variable):
            _require_fit(name, array, shapes[index])
            if index in matched and not np.array_equal(array.values(), matched[index].values(), equal_nan=True):
                raise ValueError(
                    f"Cannot load {name}: it is tied to {', '.join(sorted(structure.aliases[names[index]] - {name}))}, "
                    "and the source has different values for them. Leave one out."
                )
            matched[index] = array
    if not matched:
        raise ValueError(
            f"There is nothing to load: only={only!r} selects none of the source's {len(offered)} arrays."
            + advice_on_filters(list(offered))
        )
    return dict(sorted(matched.items()))


def _remedy(name: str, names: list[str]) -> str:
    """Other libraries join a path with dots, keep each layer apart, and have other names within a layer."""
    path = name.replace(".", "/")
    stack = join(key for key in keys_in(path) if not isinstance(key, int))
    if stack != path and stack in names:
        return f"If {stack} is a stack of layers, join the source's arrays with np.stack, and give them that path."
    siblings = [other for other in names if other.rpartition("/")[0] == path.rpartition("/")[0]]
    like = get_close_matches(path, siblings, cutoff=0) or get_close_matches(path, names) or names[:3]
    return (
        f"It has, for example, {', '.join(like)}. Rename it in the source, or leave it out, as with "
        "only=nnx.Not(nnx.PathContains(...))."
    )


def _require_fit(name: str, array: Offered, own: jax.ShapeDtypeStruct) -> None:
    if (given := array.shape) is None:
        raise ValueError(f"Cannot load {name}: it has a shape but no values. Load a real model.")
    kinds = (jnp.complexfloating, jnp.inexact)
    loses = any(jnp.issubdtype(given.dtype, kind) and not jnp.issubdtype(own.dtype, kind) for kind in kinds)
    if given.shape != own.shape or loses:
        raise ValueError(
            f"Cannot load {name}: the trainer has {own.dtype}{list(own.shape)}, but the source has "
            f"{given.dtype}{list(given.shape)}. Convert it, or leave it out with only=."
        )
    if np.can_cast(given.dtype, own.dtype):
        return
    with np.errstate(over="ignore"):
        cast = (values := array.values()).astype(own.dtype)
    if (np.isfinite(values) & ~np.isfinite(cast) if jnp.issubdtype(own.dtype, jnp.inexact) else cast != values).any():
        raise ValueError(f"Cannot load {name}: it has values that do not fit {own.dtype}. Give the model a wider type.")
