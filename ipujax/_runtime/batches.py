"""Hands a batch's rows to the devices that read them. Rows that are on a device never pass through the host."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from ipujax._runtime.protocol import BatchLeaves, Executor
from ipujax._runtime.state.arrays import Region, Shape, empty_at, whole_on_host
from ipujax._runtime.state.update_rule import Arrays
from ipujax._util.hosts import merged

_LEAST_BYTES = 32 * 2**20  # the allocator reuses smaller blocks itself
_FEW_BYTES = 2**16  # aligning a copy of so few takes longer than the second copy that it would save
_slice = jax.jit(jax.lax.slice, static_argnums=(1, 2))  # outside `jit` the bounds would be uploaded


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
    """For a compiled program. It shares no memory with a user's NumPy array, which may then be refilled."""
    if isinstance(array, np.ndarray) and sharding.num_devices == 1:
        return _private(array)  # the call itself takes it in far less time than device_put
    return on_devices(array, sharding)


def on_devices(array: jax.Array | np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """As `as_argument`, but the transfer starts now. Each process sends only its own devices' rows."""
    if isinstance(array, np.ndarray):
        return jax.make_array_from_callback(array.shape, sharding, lambda index: _private(array[index]))
    if array.sharding.is_equivalent_to(sharding, array.ndim):
        return jax.device_put(array, sharding)
    # Asked to split an array in another way, device_put would take it through the host.
    whole, regions = _on_one_device(array), sharding.addressable_devices_indices_map(array.shape)
    shards = [jax.device_put(_part(whole, region or ()), device) for device, region in regions.items()]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def _private(array: np.ndarray) -> np.ndarray:
    if isinstance(array, OwnRows) and array.flags.c_contiguous:
        return np.asarray(array)
    return np.array(array, order="C") if array.nbytes <= _FEW_BYTES else np.asarray(OwnRows.of(array))


def _part(array: jax.Array, region: Region) -> jax.Array:
    starts, stops, _ = zip(*(axis.indices(n) for axis, n in zip(region, array.shape, strict=True)), strict=True)
    return array if (any(starts), stops) == (False, array.shape) else _slice(array, starts, stops)


def _on_one_device(array: jax.Array) -> jax.Array:
    """A device of this process. If several hold parts of the array, they gather it, so every process must call this."""
    if not array.is_fully_replicated and isinstance(array.sharding, NamedSharding):
        array = jax.jit(_unchanged, out_shardings=NamedSharding(array.sharding.mesh, jax.P()))(array)
    return array.addressable_data(0) if array.is_fully_replicated else array


def _unchanged(array: jax.Array) -> jax.Array:
    return array


def by_micro_batch(leaf: jax.Array | np.ndarray, count: int, replicas: int) -> Sequence[jax.Array] | np.ndarray:
    """Each of so many micro-batches, with a first axis for the replicas if there are several."""
    shape = (count, *[replicas] * (replicas > 1), len(leaf) // (count * replicas), *leaf.shape[1:])
    return leaf.reshape(shape) if isinstance(leaf, np.ndarray) else _unstacked(_on_one_device(leaf), shape)


@partial(jax.jit, static_argnums=1)
def _unstacked(leaf: jax.Array, shape: Shape) -> Sequence[jax.Array]:
    return jnp.unstack(leaf.reshape(shape))


def gathered_batch(batch: BatchLeaves, devices: np.ndarray, micro_batches: int) -> list[np.ndarray]:
    """The rows as training sees them, although each process may have been given only its own replicas'."""
    foreign = np.array(
        [device.process_index != jax.process_index() for device in devices.reshape(len(devices), -1)[:, 0]]
    )
    copies = [np.array(whole_on_host(leaf), order="C") for leaf in batch]
    for copy in copies:
        copy[np.repeat(np.resize(foreign, micro_batches), len(copy) // micro_batches)] = 0
    return list(map(merged, copies))


class NextUpload:
    """The rows for the next device call, which are sent while the present one runs."""

    def __init__(self) -> None:
        self._rows: Arrays | None = None
        self._meant_for: list[object] = []

    def start(self, executor: Executor, batches: Sequence[BatchLeaves], spare_bytes: int | None) -> None:
        """Does nothing unless the rows are on the host and a device has room, beside its plan, for all of them.

        With no budget the devices are CPUs, where a large batch would only make the process grow.
        """
        if executor.devices.size == 1 and executor.devices.flat[0].platform == "cpu":
            return  # its calls read the rows where they lie, in less time than an upload takes
        leaves, room = list(chain(*batches)), _LEAST_BYTES if spare_bytes is None else spare_bytes
        if all(isinstance(leaf, np.ndarray) for leaf in leaves) and sum(leaf.nbytes for leaf in leaves) <= room:
            with suppress(jax.errors.JaxRuntimeError, MemoryError):  # the call that needs them will try again
                self._rows, self._meant_for = executor.upload(batches), [executor, *batches]

    def take(self, executor: Executor, batches: Sequence[BatchLeaves]) -> Arrays | None:
        """None if it has other rows, or none. Either way it has none afterwards."""
        if self._rows is None:
            return None
        rows = self._rows if list(map(id, self._meant_for)) == list(map(id, [executor, *batches])) else None
        self.drop()
        return rows

    def drop(self) -> None:
        self._rows, self._meant_for = None, []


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
