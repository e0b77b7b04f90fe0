"""Arrays as users give them: from other libraries, as typed random keys, or split over a mesh."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

MeshAxes = tuple[tuple[str, ...], ...]  # for each axis of an array, the mesh axes that it is split over


def to_numpy(array: Any) -> np.ndarray:
    if hasattr(array, "detach"):  # a PyTorch tensor; NumPy cannot take its bfloat16 directly
        array = array.detach().cpu()
        array = array.float().numpy().astype(jnp.bfloat16) if "bfloat16" in str(array.dtype) else array
    return np.asarray(array)


def is_numeric(array: np.ndarray) -> bool:
    return array.dtype.kind not in "OSUTMm" and not array.dtype.names


def is_key(value: object) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def plain_array(leaf: object) -> jax.Array | np.ndarray:
    """A typed random key as its raw data, and a number as an array."""
    if isinstance(leaf, jax.Array):
        return jax.random.key_data(leaf) if is_key(leaf) else leaf
    return to_numpy(leaf)


def shape_of_leaf(leaf: Any) -> jax.ShapeDtypeStruct:
    shape = jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
    shape = shape if hasattr(shape, "dtype") else np.asarray(shape)
    return jax.ShapeDtypeStruct(shape.shape, jax.dtypes.canonicalize_dtype(shape.dtype))


def split_of(spec: Iterable[object]) -> MeshAxes:
    """From a `PartitionSpec`."""
    return tuple((n,) if isinstance(n, str) else tuple(n) if isinstance(n, tuple | list) else () for n in spec)


def is_array(leaf: object) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")
