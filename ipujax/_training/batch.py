"""Batches from any source, as checked lists of arrays."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding

from ipujax._runtime.batches import OwnRows
from ipujax._util.arrays import is_key, is_numeric, to_numpy
from ipujax._util.key_orders import KeyOrders, key_orders_in

_USUAL_TYPES = frozenset(map(np.dtype, ("float32", "float16", "int32", "uint8", "bool")))


Leaf = np.ndarray | jax.Array | jax.ShapeDtypeStruct


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Scalar:
    """A leaf with no axes. It is repeated for each row, and so travels like any other."""

    repeated: Leaf


class Batch(NamedTuple):
    """A user's batch, flattened and checked. All its leaves have the same number of rows."""

    tree: jax.tree_util.PyTreeDef
    leaves: list[Any]  # arrays, or for a plan their shapes
    key_orders: KeyOrders = ()

    @property
    def rows(self) -> int:
        return self.leaves[0].shape[0]

    @property
    def signature(self) -> tuple[Hashable, ...]:
        return self.tree, *((leaf.shape, leaf.dtype) for leaf in self.leaves)

    def is_like(self, other: "Batch") -> bool:
        """Whether one program serves both, for any kind of model."""
        return (self.signature, self.key_orders) == (other.signature, other.key_orders)

    def take(self, rows: slice | np.ndarray) -> "Batch":
        return self._replace(leaves=[leaf[rows] for leaf in self.leaves])

    def copy(self) -> "Batch":
        """Safe from a source that refills its arrays while the batch waits in a queue."""
        return self._replace(leaves=[_copied(x) if isinstance(x, np.ndarray) else x for x in self.leaves])

    def micro_shapes(self, micro_batches: int) -> list[jax.ShapeDtypeStruct]:
        if self.rows % micro_batches:
            below = self.rows - self.rows % micro_batches
            sizes = f"{below} or {below + micro_batches}" if below else micro_batches
            raise ValueError(
                f"A batch of {self.rows} rows does not divide into {micro_batches} micro-batches. "
                f"Use {sizes} rows, or change micro_batches."
            )
        return [jax.ShapeDtypeStruct((self.rows // micro_batches, *x.shape[1:]), x.dtype) for x in self.leaves]


def _copied(array: np.ndarray) -> np.ndarray:
    if all(stride or size < 2 for stride, size in zip(array.strides, array.shape, strict=True)):
        return OwnRows.of(array)
    distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    return np.broadcast_to(distinct.copy(), array.shape)  # it stays as small as it was


def rebuilt(tree: jax.tree_util.PyTreeDef, leaves: Sequence[jax.Array]) -> object:
    """Some rows of a batch, in the form that the user gave it."""
    is_scalar = lambda node: isinstance(node, _Scalar)  # noqa: E731
    return jax.tree.map(lambda x: x.repeated[0] if is_scalar(x) else x, tree.unflatten(leaves), is_leaf=is_scalar)


def as_batch(batch: object, *, shapes_allowed: bool = False, empty_allowed: bool = False) -> Batch:
    return _flattened(batch, shapes_allowed, empty_allowed)._replace(key_orders=key_orders_in(batch))


def _flattened(batch: object, shapes_allowed: bool, empty_allowed: bool) -> Batch:
    leaves, tree = jax.tree.flatten(batch)
    if leaves and all(_is_ready(leaf, leaves[0]) for leaf in leaves):
        return Batch(tree, leaves)
    leaves, tree = jax.tree.flatten_with_path(batch, is_leaf=_is_list_of_numbers)
    if any(isinstance(leaf, Mapping) for _, leaf in leaves):
        plain = [dict(leaf) if isinstance(leaf, Mapping) else leaf for _, leaf in leaves]
        return _flattened(jax.tree.unflatten(tree, plain), shapes_allowed, empty_allowed)
    arrays = [_as_array(leaf, path, shapes_allowed) for path, leaf in leaves]
    rows = _count_rows({_name(path): array for (path, _), array in zip(leaves, arrays, strict=True) if array.shape})
    if not rows and not empty_allowed:
        raise ValueError("The batch has no rows. Give it at least one for each micro-batch.")
    marked = jax.tree.unflatten(tree, [array if array.shape else _Scalar(_repeated(array, rows)) for array in arrays])
    return Batch(jax.tree.structure(marked), jax.tree.leaves(marked))


def _count_rows(arrays: Mapping[str, Leaf]) -> int:
    if not arrays:
        raise ValueError("The batch has no arrays with rows. Give an array, or a tuple or dict of them, rows first.")
    (first, rows), *others = ((name, array.shape[0]) for name, array in arrays.items())
    for name, own in others:
        if own != rows:
            raise ValueError(
                f"The batch's leaves have different lengths: {first} has {rows} rows and {name} has {own}. Every leaf "
                "needs one row for each sample, or no axes at all. Repeat it for each row with np.broadcast_to."
            )
    return rows


def _repeated(scalar: Leaf, rows: int) -> Leaf:
    if isinstance(scalar, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct((rows,), scalar.dtype)
    return np.full(rows, scalar) if isinstance(scalar, np.ndarray) else jnp.broadcast_to(scalar, (rows,))


def _is_list_of_numbers(node: object) -> bool:
    """That is an array which was not converted, rather than many scalars."""
    return isinstance(node, list) and bool(node) and all(isinstance(each, Number | np.bool_) for each in node)


def _is_ready(leaf: object, first: np.ndarray) -> bool:
    """A quick test for the usual leaf, since the full checks show in the time of a short update."""
    return type(leaf) is np.ndarray and leaf.dtype in _USUAL_TYPES and leaf.ndim > 0 and len(leaf) == len(first) > 0


def _name(path: jax.tree_util.KeyPath) -> str:
    return f"batch{jax.tree_util.keystr(path)}"


def _as_array(leaf: Any, path: jax.tree_util.KeyPath, shapes_allowed: bool) -> Leaf:
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) and is_key(leaf):
        raise TypeError(
            f"{_name(path)} holds random keys, which a batch cannot. Pass jax.random.key_data of them, or give "
            "loss_fn a parameter named key, which gets a fresh one for each micro-batch."
        )
    if isinstance(leaf, jax.ShapeDtypeStruct) and shapes_allowed:
        leaf = jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
    elif isinstance(leaf, jax.Array):
        # If what computes it fails, that must raise now, and not inside an update that has used up the state.
        leaf = _with_automatic_axes(leaf.block_until_ready())
    else:
        array = to_numpy(leaf) if hasattr(leaf, "__array__") or isinstance(leaf, Number) else None
        if array is None or not is_numeric(array):
            found = type(leaf).__name__ if array is None else f"array of {array.dtype}"
            remedy = "Convert it with np.asarray, or leave it out."
            if not path and array is None and isinstance(leaf, Iterable) and not isinstance(leaf, str | bytes):
                remedy = "If it yields batches, pass one of them, such as next(iter(data))."
            raise TypeError(f"{_name(path)} is no numeric array ({found}). {remedy}")
        leaf = _narrowed(array, path)
    return leaf


def _with_automatic_axes(array: jax.Array) -> jax.Array:
    """The same buffers. JAX refuses to reshape or index an array along explicit axes, which `jax.make_mesh` makes."""
    if not (isinstance(sharding := array.sharding, NamedSharding) and sharding.mesh.explicit_axes):
        return array
    mesh = sharding.mesh.update(axis_types=(AxisType.Auto,) * len(sharding.mesh.axis_names))
    return jax.device_put(array, sharding.update(mesh=mesh))


def _narrowed(array: np.ndarray, path: jax.tree_util.KeyPath) -> np.ndarray:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    narrow = array.astype(dtype, copy=False)
    if narrow is not array and array.dtype.kind in "iu" and (narrow != array).any():
        raise ValueError(
            f"{_name(path)} has values that do not fit {dtype}, which JAX uses for {array.dtype}. Map them to a "
            "smaller range, or enable jax_enable_x64."
        )
    return narrow


def is_one_batch(data: object) -> bool:
    """A list is always taken for batches, and so is a tuple with no array directly in it."""
    parts = data if isinstance(data, tuple) else [data]
    return isinstance(data, Mapping) or any(hasattr(part, "shape") for part in parts)


def check_source(data: object, name: str) -> None:
    if is_one_batch(data) or isinstance(data, str) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise TypeError(
            f"{name} must be an iterable of batches, but is a {type(data).__name__}. Wrap arrays in "
            "ipujax.data.Batches(arrays, batch_size), or put ready batches in a list."
        )
