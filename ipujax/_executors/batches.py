"""Hands rows from the host to devices."""

import jax
import numpy as np

from ipujax._executors.protocol import Rows
from ipujax._hosts import merged
from ipujax._state.arrays import empty_at


class OwnRows(np.ndarray):
    """A copy that no user's code can write to, so a device may read it where it lies."""

    @staticmethod
    def empty(shape: tuple[int, ...], dtype: np.dtype) -> "OwnRows":
        return empty_at(0, shape, dtype).view(OwnRows)

    @staticmethod
    def of(array: jax.Array | np.ndarray) -> "OwnRows":
        copy = OwnRows.empty(array.shape, array.dtype)
        copy[...] = array
        return copy


def as_argument(array: jax.Array | np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array | np.ndarray:
    """For a compiled program. It shares no memory with a user's array, which may then be refilled."""
    if not isinstance(array, np.ndarray) and sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    if sharding.num_devices == 1:  # the call itself takes it in far less time than device_put
        return _private(array)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: _private(array[index]))


def _private(array: jax.Array | np.ndarray) -> np.ndarray:
    return np.asarray(array if isinstance(array, OwnRows) and array.flags.c_contiguous else OwnRows.of(array))


def whole_batch(batch: Rows, devices: np.ndarray, micro_batches: int) -> list[np.ndarray]:
    """The rows as training sees them, although each process may have been given only its own replicas'."""
    foreign = np.array(
        [device.process_index != jax.process_index() for device in devices.reshape(len(devices), -1)[:, 0]]
    )
    copies = [np.array(leaf, order="C") for leaf in batch]
    for copy in copies:
        copy[np.repeat(np.resize(foreign, micro_batches), len(copy) // micro_batches)] = 0
    return list(map(merged, copies))
