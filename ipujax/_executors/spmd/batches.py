"""Hands batches to the mesh."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ipujax._executors.protocol import Rows
from ipujax._state.arrays import empty_at


def to_devices(batches: Sequence[Rows], shapes: Sequence[jax.ShapeDtypeStruct]) -> list[jax.Array | np.ndarray]:
    """Arguments for a compiled program. They share no memory with the batches, which may then be refilled."""
    leaves = batches[0] if len(batches) == 1 else map(_stack, *batches)
    return [_place(leaf.reshape(shape.shape), shape.sharding) for leaf, shape in zip(leaves, shapes, strict=True)]


def _stack(*leaves: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    return np.stack(leaves) if all(isinstance(leaf, np.ndarray) for leaf in leaves) else jnp.stack(leaves)


def _place(array: jax.Array | np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array | np.ndarray:
    if not isinstance(array, np.ndarray) and sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    if sharding.num_devices == 1:  # the call itself takes it in far less time than device_put
        return _aligned_copy(array)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: _aligned_copy(array[index]))


def _aligned_copy(array: jax.Array | np.ndarray) -> np.ndarray:
    """A CPU device uses such an array where it lies, rather than copying it again."""
    copy = empty_at(0, array.shape, array.dtype)
    copy[...] = array
    return copy
