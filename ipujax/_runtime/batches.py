"""Hands rows from the host to devices."""

import jax
import numpy as np

from ipujax._runtime.protocol import BatchLeaves
from ipujax._runtime.state.arrays import empty_at
from ipujax._util.hosts import merged

_LEAST_BYTES = 32 * 2**20  # the allocator reuses smaller blocks itself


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


def gathered_batch(batch: BatchLeaves, devices: np.ndarray, micro_batches: int) -> list[np.ndarray]:
    """The rows as training sees them, although each process may have been given only its own replicas'."""
    foreign = np.array(
        [device.process_index != jax.process_index() for device in devices.reshape(len(devices), -1)[:, 0]]
    )
    copies = [np.array(leaf, order="C") for leaf in batch]
    for copy in copies:
        copy[np.repeat(np.resize(foreign, micro_batches), len(copy) // micro_batches)] = 0
    return list(map(merged, copies))


class Staging:
    """Memory that large batches are copied into, one after another.

    The system hands out so much memory afresh each time, and its first use can take many times as long as the copy.
    The batch before would also still be held while the new one is made.
    """

    def __init__(self) -> None:
        self._copies: dict[int, OwnRows] = {}  # by the leaf's position
        self._last_result: jax.Array | None = None

    def fill(self, leaves: BatchLeaves) -> BatchLeaves:
        """The leaves, with a copy in place of each large one. For that it waits until the last update has ended."""
        large = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray) and _needs_room(leaf)}
        if not large:
            return leaves
        jax.block_until_ready(self._last_result)
        for i, leaf in large.items():
            if i in self._copies and (self._copies[i].shape, self._copies[i].dtype) == (leaf.shape, leaf.dtype):
                self._copies[i][...] = leaf
            else:
                self._copies[i] = OwnRows.of(leaf)
        return [self._copies[i] if i in large else leaf for i, leaf in enumerate(leaves)]

    def is_read_until(self, result: jax.Array) -> None:
        self._last_result = result


def _needs_room(leaf: np.ndarray) -> bool:
    return leaf.nbytes >= _LEAST_BYTES and not isinstance(leaf, OwnRows)
