"""Batches from any source, as checked lists of arrays."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from ipujax._state.foreign import is_numeric, to_numpy

_USUAL_TYPES = frozenset(map(np.dtype, ("float32", "float16", "int32", "uint8", "bool")))


class Batch(NamedTuple):
    tree: jax.tree_util.PyTreeDef
    leaves: list[Any]  # arrays, or for a plan their shapes

    @property
    def rows(self) -> int:
        return self.leaves[0].shape[0]

    @property
    def signature(self) -> tuple[Hashable, ...]:
        return self.tree, *((leaf.shape, leaf.dtype) for leaf in self.leaves)

    def take(self, rows: slice | np.ndarray) -> "Batch":
        return Batch(self.tree, [leaf[rows] for leaf in self.leaves])

    def copy(self) -> "Batch":
        """Safe from a source that refills its arrays while the batch waits in a queue."""
        return Batch(self.tree, [np.array(x, order="C") if isinstance(x, np.ndarray) else x for x in self.leaves])

    def micro_shapes(self, micro_batches: int) -> list[jax.ShapeDtypeStruct]:
        if self.rows % micro_batches:
            below = self.rows - self.rows % micro_batches
            sizes = f"{below} or {below + micro_batches}" if below else micro_batches
            raise ValueError(
                f"A batch of {self.rows} rows does not divide into {micro_batches} micro-batches. "
                f"Use {sizes} rows, or change micro_batches."
            )
        return [jax.ShapeDtypeStruct((self.rows // micro_batches, *x.shape[1:]), x.dtype) for x in self.leaves]


def as_batch(batch: object, *, shapes_allowed: bool = False, empty_allowed: bool = False) -> Batch:
    leaves, tree = jax.tree.flatten(batch)
    if leaves and all(_is_ready(leaf, leaves[0]) for leaf in leaves):
        return Batch(tree, leaves)
    leaves, tree = jax.tree.flatten_with_path(batch)
    if any(isinstance(leaf, Mapping) for _, leaf in leaves):
        plain = [dict(leaf) if isinstance(leaf, Mapping) else leaf for _, leaf in leaves]
        return as_batch(jax.tree.unflatten(tree, plain), shapes_allowed=shapes_allowed, empty_allowed=empty_allowed)
    if not leaves:
        raise ValueError("The batch has no arrays. Give an array, or a tuple or dict of them, with rows first.")
    arrays = [_as_array(leaf, path, shapes_allowed) for path, leaf in leaves]
    for (path, _), array in zip(leaves, arrays, strict=True):
        if array.shape[0] != arrays[0].shape[0]:
            raise ValueError(
                f"The batch's leaves have different lengths: {_name(leaves[0][0])} has {arrays[0].shape[0]} rows "
                f"and {_name(path)} has {array.shape[0]}. Every leaf needs one row for each sample; let loss_fn "
                "close over anything else."
            )
    if not arrays[0].shape[0] and not empty_allowed:
        raise ValueError("The batch has no rows. Give it at least one for each micro-batch.")
    return Batch(tree, arrays)


def _is_ready(leaf: object, first: np.ndarray) -> bool:
    """A quick test for the usual leaf, since the full checks show in the time of a short update."""
    return type(leaf) is np.ndarray and leaf.dtype in _USUAL_TYPES and leaf.ndim > 0 and len(leaf) == len(first) > 0


def _name(path: jax.tree_util.KeyPath) -> str:
    return f"batch{jax.tree_util.keystr(path)}"


def _as_array(
    leaf: Any, path: jax.tree_util.KeyPath, shapes_allowed: bool
) -> np.ndarray | jax.Array | jax.ShapeDtypeStruct:
    if isinstance(leaf, jax.ShapeDtypeStruct) and shapes_allowed:
        leaf = jax.ShapeDtypeStruct(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
    elif not isinstance(leaf, jax.Array):
        array = to_numpy(leaf) if hasattr(leaf, "__array__") else None
        if array is None or not is_numeric(array):
            found = type(leaf).__name__ if array is None else f"array of {array.dtype}"
            raise TypeError(
                f"{_name(path)} is no numeric array ({found}). Convert it with np.asarray, or leave it out."
            )
        leaf = _narrowed(array, path)
    if not leaf.shape:
        raise ValueError(
            f"{_name(path)} is a scalar, but every leaf needs one row for each sample. Repeat it for each row, "
            "or let loss_fn close over it."
        )
    return leaf


def _narrowed(array: np.ndarray, path: jax.tree_util.KeyPath) -> np.ndarray:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    narrow = array.astype(dtype, copy=False)
    if narrow is not array and array.dtype.kind in "iu" and (narrow != array).any():
        raise ValueError(
            f"{_name(path)} has values that do not fit {dtype}, which JAX uses for {array.dtype}. Map them to a "
            "smaller range, or enable jax_enable_x64."
        )
    return narrow
