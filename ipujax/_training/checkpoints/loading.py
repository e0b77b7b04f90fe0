"""Matches the arrays of a model, a mapping, a safetensors file or a checkpoint with a trainer's, by path."""

import os
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.filterlib import Filter

from ipujax._adapters.choice import arrays_in
from ipujax._adapters.protocol import ModelAdapter
from ipujax._runtime.state.arrays import Readable, StateArray, as_source
from ipujax._runtime.state.store import StateStore
from ipujax._training.checkpoints.folders import reading
from ipujax._training.checkpoints.manifest import MODEL, is_checkpoint
from ipujax._training.checkpoints.reader import CheckpointReader, require_same_source
from ipujax._training.checkpoints.safetensors_file import SafetensorsReader
from ipujax._util.arrays import is_array, is_numeric, plain_array, shape_of_leaf
from ipujax._util.checks import local_path
from ipujax._util.hosts import failing_together
from ipujax._util.names import advice_on_filters, join, keys_in, leaf_names, parent_of, require_distinct

_MISFIT = "Cannot load {name}: the trainer has {ours}, but {source} has {theirs}. "


class Offered(NamedTuple):
    """One array of a source, not read yet."""

    shape: jax.ShapeDtypeStruct | None  # None if it has no values
    read: Callable[[], StateArray | Readable]
    variable: nnx.Variable | None = None  # only a model says what kind it is
    has_checksum: bool = False  # which `read` checks

    def values(self) -> np.ndarray:
        read = self.read()
        return read.whole() if isinstance(read, StateArray) else np.asarray(read)


def load(adapter: ModelAdapter, store: StateStore, source: object, only: Filter) -> list[str]:
    """Checks every path, shape, type and checksum, and then copies the arrays in. It returns their paths."""
    with ExitStack() as opened:
        if isinstance(source, str | os.PathLike):
            offered = opened.enter_context(_on_disk(local_path("source", source), adapter.names.flat))
        else:
            offered = _in_memory(source, adapter.other_leaves)
        ours = adapter.renamed(offered)
        offered = {ours.get(name, name): array for name, array in offered.items()}
        matched = _match(adapter, store.shapes.model.flat, offered, only)
        if checked := [array for array in matched.values() if array.has_checksum]:
            with failing_together(ValueError, f"Could not load {source}"):
                for array in checked:
                    array.read()
        positions = store.positions.model.flat
        store.load_model({positions[index]: array.read for index, array in matched.items()})
    return [adapter.names.flat[index] for index in matched]


def assign(adapter: ModelAdapter, store: StateStore, model: object, casts_weights: bool) -> None:
    """Takes all the arrays of a model like the trainer's own. The average starts again from them."""
    sources, arrays, positions = {}, adapter.arrays(model).flat, store.positions.model.flat
    for name, new, own, position in zip(adapter.names.flat, arrays, store.shapes.model.flat, positions, strict=True):
        array = Offered(None if isinstance(new, jax.ShapeDtypeStruct) else shape_of_leaf(new), partial(_read, new))
        casts = casts_weights and position in store.positions.weights
        require_loadable(name, array, own, "this model", _MISFIT + "Make a new Trainer for it.", casts=casts)
        sources[position] = array.read()
    _warn_of_other_settings(adapter.settings, adapter.settings_in(model))
    store.replace_model({position: store.placement(position).fill(source) for position, source in sources.items()})


def require_loadable(
    name: str, array: Offered | None, own: jax.ShapeDtypeStruct | None, source: str, misfit: str, *, casts: bool
) -> None:
    """The one check of an array that comes into a trainer. None stands for an array that one side lacks.

    The shapes must be equal. So must the types or, with `casts`, the trainer's type must have room for the values.
    `misfit` is the message for a difference, with the fields name, source, theirs and ours.
    """
    given = array.shape if array else None
    if array and given is None:
        raise ValueError(f"Cannot load {name}: it has a shape but no values. Use a real model.")
    if (
        array is None
        or given is None
        or own is None
        or given.shape != own.shape
        or not _suits(given.dtype, own.dtype, casts)
    ):
        raise ValueError(misfit.format(name=name, source=source, theirs=_describe(given), ours=_describe(own)))
    if np.can_cast(given.dtype, own.dtype):
        return
    with np.errstate(over="ignore"):
        cast = (values := array.values()).astype(own.dtype)
    if (np.isfinite(values) & ~np.isfinite(cast) if jnp.issubdtype(own.dtype, jnp.inexact) else cast != values).any():
        raise ValueError(f"Cannot load {name}: it has values that do not fit {own.dtype}. Give the model a wider type.")


def _suits(given: np.dtype, own: np.dtype, casts: bool) -> bool:
    """No cast may drop an imaginary part or a fraction."""
    kinds = (jnp.complexfloating, jnp.inexact)
    return all(jnp.issubdtype(own, kind) for kind in kinds if jnp.issubdtype(given, kind)) if casts else given == own


def _describe(shape: jax.ShapeDtypeStruct | None) -> str:
    return "nothing" if shape is None else f"{shape.dtype}{list(shape.shape)}"


def _warn_of_other_settings(kept: Mapping[str, str], offered: Mapping[str, str]) -> None:
    if left := [f"{name}={own}, not {offered[name]}" for name, own in kept.items() if offered.get(name, own) != own]:
        warnings.warn(
            f"Assigning a model loads only its arrays, so the trainer keeps {'; '.join(left[:3])}"
            f"{' and more' * (len(left) > 3)}. To change a setting, build a new Trainer.",
            stacklevel=6,
        )


@contextmanager
def _on_disk(path: Path, names: list[str]) -> Iterator[dict[str, Offered]]:
    with failing_together(ValueError, f"Could not load {path}"), reading(path) as found:
        file = SafetensorsReader(path) if path.is_file() else None
        if found == path and not path.exists():
            raise FileNotFoundError(f"There is nothing at {path}. Give a safetensors file, or a checkpoint's folder.")
        if not is_checkpoint(found) and (shard := next(path.glob("*.safetensors"), None)):
            raise ValueError(f"{path} is a folder of safetensors files. Load each by its own path, such as {shard}.")
    if file is not None:
        require_same_source(path, file.checksums)
        yield {
            name: Offered(shape, partial(file.whole, name), has_checksum=name in file.checksums)
            for name, shape in file.shapes.items()
        }
        return
    with closing(CheckpointReader(path, {MODEL + name for name in names})) as reader:
        yield {
            name.removeprefix(MODEL): Offered(shape, partial(reader.whole, name), has_checksum=True)
            for name, shape in reader.shapes.items()
            if name.startswith(MODEL)
        }


def _in_memory(source: object, settings: Collection[str]) -> dict[str, Offered]:
    """`settings` are the paths at which the trainer's own model has something other than an array."""
    if (arrays := arrays_in(source)) is None:
        mapping = cast(Mapping, source)
        offered = [pair for key in mapping for pair in _in_mapping(mapping, key, settings)]
    else:
        offered = [(name, Offered(_shape(name, leaf), partial(_read, leaf), kind)) for name, leaf, kind in arrays]
    if not offered:
        raise TypeError(
            f"There are no arrays in this {type(source).__name__}. Give a model, a mapping from path to array, "
            "or the path of a safetensors file or a checkpoint."
        )
    require_distinct([name for name, _ in offered])
    return dict(offered)


def _in_mapping(source: Mapping, key: Hashable, settings: Collection[str]) -> list[tuple[str, Offered]]:
    """No value is kept, as the mapping may read each from disk when it is asked for."""

    def read(index: int) -> StateArray | Readable:
        return _read(jax.tree.leaves(source[key])[index])

    value, start = source[key], join(key if isinstance(key, tuple) else [key])
    if value is None and start not in settings:
        raise TypeError(f"Cannot load {start}: it is None, and no array of numbers.")
    names = [f"{start}/{name}" if name else start for name in leaf_names(value)]
    if (
        isinstance(value, list)
        and names
        and names[0] not in settings
        and not any(map(is_array, jax.tree.leaves(value)))
    ):
        return [(start, Offered(_shape(start, value), partial(_read, value)))]  # an array written as a list
    leaves = enumerate(zip(names, jax.tree.leaves(value), strict=True))
    return [(name, Offered(_shape(name, leaf), partial(read, i))) for i, (name, leaf) in leaves if name not in settings]


def _shape(name: str, leaf: object) -> jax.ShapeDtypeStruct | None:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return None
    array = plain_array(leaf)
    if isinstance(array, np.ndarray) and not is_numeric(array):
        raise TypeError(f"Cannot load {name}: it is a {type(leaf).__name__}, and no array of numbers.")
    return jax.ShapeDtypeStruct(array.shape, array.dtype.newbyteorder("="))


def _read(leaf: object) -> StateArray | Readable:
    return as_source(plain_array(leaf))


def _match(
    adapter: ModelAdapter, shapes: list[jax.ShapeDtypeStruct], offered: Mapping[str, Offered], only: Filter
) -> dict[int, Offered]:
    """The arrays to load, by their place in `adapter.names.flat`."""
    names, selected, takes = adapter.names.flat, adapter.selects(only), nnx.filterlib.to_predicate(only)
    require_distinct(names)
    places = {alias: index for index, name in enumerate(names) for alias in adapter.aliases.get(name, [name])}
    matched: dict[int, Offered] = {}
    for name, array in offered.items():
        keys = keys_in(name, adapter.separator)
        if (index := places.get(name)) is None:
            # It may be passed over only if the filter leaves it out whatever kind of variable it is.
            kinds = [entry.variable for entry in adapter.entries] if array.variable is None else [array.variable]
            if any(takes(keys, kind) for kind in kinds):
                remedy = _remedy(name, names, adapter.separator)
                raise ValueError(f"Cannot load {name}: the model has no array with that path. {remedy}")
        elif selected[index] if name == names[index] else takes(keys, adapter.entries[index].variable):
            misfit = _MISFIT + "Convert it, or leave it out with only=."
            require_loadable(name, array, shapes[index], "the source", misfit, casts=True)
            if index in matched and not np.array_equal(array.values(), matched[index].values(), equal_nan=True):
                raise ValueError(
                    f"Cannot load {name}: it is tied to {', '.join(sorted(adapter.aliases[names[index]] - {name}))}, "
                    "and the source has different values for them. Leave one out."
                )
            matched[index] = array
    if not matched:
        raise ValueError(
            f"There is nothing to load: only={only!r} selects none of the source's {len(offered)} arrays."
            + advice_on_filters(list(offered), adapter.separator)
        )
    return dict(sorted(matched.items()))


def _remedy(name: str, names: list[str], separator: str) -> str:
    """Other libraries join a path in another way, keep each layer apart, and have other names within a layer."""
    path = name.replace(".", separator).replace("/", separator)
    stack = join(key for key in keys_in(path) if not isinstance(key, int))
    if stack != path and stack in names:
        return f"If {stack} is a stack of layers, join the source's arrays with np.stack, and give them that path."
    siblings = [other for other in names if parent_of(other) == parent_of(path)]
    like = get_close_matches(path, siblings, cutoff=0) or get_close_matches(path, names) or names[:3]
    return (
        f"It has, for example, {', '.join(like)}. Rename it in the source, or leave it out, as with "
        "only=nnx.Not(nnx.PathContains(...))."
    )
