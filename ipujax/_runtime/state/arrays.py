"""One array of the state: where it lives, and how it is read or moved without its neighbours."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from types import EllipsisType
from typing import NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from numpy.typing import ArrayLike

from ipujax._util.hosts import merged

Shape = tuple[int, ...]
Region = tuple[slice, ...]
Array = TypeVar("Array", jax.Array, np.ndarray)

HOST_MEMORY = "pinned_host"
ALIGNMENT = 64  # a CPU device uses a NumPy array at such an address where it lies, and copies any other


class Readable(Protocol):
    """An array outside JAX that can be read a region at a time, in memory or on disk."""

    def __getitem__(self, region: Region, /) -> ArrayLike: ...


class Part(NamedTuple):
    region: Region
    values: np.ndarray


class StateArray(ABC):
    """An array in its true shape, however its devices keep it.

    Attributes:
        part_shape: Blocks of this shape tile the array, and each part is made of whole ones. The last may be shorter.
    """

    shape: Shape
    dtype: np.dtype
    part_shape: Shape

    @abstractmethod
    def parts(self) -> Iterator[Part]:
        """The parts that this process answers for. Every element is in just one part, of one process."""

    def whole(self) -> np.ndarray:
        """A new NumPy array. Every process must call this."""
        array = np.zeros(self.shape, self.dtype)
        for region, values in self.parts():
            array[region] = values
        return self.completed(array)

    def completed(self, own: np.ndarray) -> np.ndarray:
        """Adds the other processes' elements to this one's."""
        return merged(own)


class ShardedArray(StateArray):
    """A JAX array, which may be padded beyond `shape` so that it divides over its devices."""

    def __init__(self, stored: jax.Array, shape: Shape) -> None:
        self.stored, self.shape, self.dtype = stored, shape, stored.dtype
        self.part_shape = stored.sharding.shard_shape(stored.shape)

    def parts(self) -> Iterator[Part]:
        for shard in self.stored.addressable_shards:
            region = _within(shard.index, self.shape)
            if shard.replica_id == 0 and 0 not in (lengths := _lengths(region)):
                yield Part(region, on_host(shard)[_corner(lengths)])

    def whole(self) -> np.ndarray:
        holders = {device.process_index for device in self.stored.devices()}
        if self.stored.is_fully_replicated and len(holders) == jax.process_count():
            return on_host(self.stored.addressable_shards[0])[_corner(self.shape)].copy()
        return super().whole()


class _OwnArray(ShardedArray):
    """A user's array on this process's devices. Every other process has one of its own."""

    def completed(self, own: np.ndarray) -> np.ndarray:
        return own


@dataclass(frozen=True)
class Placement:
    """Where one array lives: split over some devices, and padded with zeros where it does not divide."""

    shape: Shape
    stored: jax.ShapeDtypeStruct
    offloaded: bool

    @property
    def sharding(self) -> NamedSharding:
        return self.stored.sharding

    @property
    def true_shape(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.stored.dtype)

    @property
    def bytes_per_device(self) -> int:
        return prod(self.sharding.shard_shape(self.stored.shape)) * self.stored.dtype.itemsize

    def moved(self, to_host: bool) -> "Placement":
        """The same, in the host's memory or else the device's."""
        sharding = NamedSharding(self.sharding.mesh, self.sharding.spec, memory_kind=HOST_MEMORY if to_host else None)
        return Placement(self.shape, self.stored.update(sharding=sharding), to_host)

    def holding(self, stored: jax.Array) -> ShardedArray:
        return ShardedArray(stored, self.shape)

    def adopt(self, array: StateArray) -> ShardedArray:
        """The array itself if it lives here already, and otherwise a copy."""
        if isinstance(array, ShardedArray) and self._suits(array.stored) and array.stored.sharding == self.sharding:
            return array
        return self.fill(array)

    def fill(self, source: StateArray | Readable) -> ShardedArray:
        """A copy of `source` in the stored type, in buffers of its own. Each process reads only its own regions."""
        # JAX 0.12 cannot copy an array that a program has left in host memory.
        if isinstance(source, ShardedArray) and self._suits(source.stored) and not self.offloaded:
            return self.holding(jax.device_put(source.stored, self.sharding, may_alias=False).block_until_ready())
        readable = source.whole() if isinstance(source, StateArray) else source

        def shard(index: Region | None) -> np.ndarray:
            values = empty_at(ALIGNMENT // 2, self.sharding.shard_shape(self.stored.shape), self.stored.dtype)
            if (lengths := _lengths(region := _within(index or (), self.shape))) != values.shape:
                values[...] = 0
            if 0 not in lengths:
                values[_corner(lengths)] = np.asarray(readable[region])
            return values  # unaligned, so that the device makes a buffer of its own, which it can donate

        stored = jax.make_array_from_callback(self.stored.shape, self.sharding, shard, dtype=self.stored.dtype)
        return self.holding(stored.block_until_ready())

    def _suits(self, array: jax.Array) -> bool:
        alike = (array.shape, array.dtype, array.weak_type) == (self.stored.shape, self.stored.dtype, False)
        return alike and array.sharding.is_equivalent_to(self.sharding, array.ndim)

    def read(self, stored: jax.Array) -> jax.Array:
        """Inside a program: the array in its true shape, in device memory."""
        return trim_to(jax.device_put(stored, jax.memory.Space.Device) if self.offloaded else stored, self.shape)

    def write(self, array: jax.Array) -> jax.Array:
        """Inside a program: the reverse of `read`."""
        stored = pad_to(jnp.asarray(array, self.stored.dtype), self.stored.shape)
        return jax.device_put(stored, jax.memory.Space.Host) if self.offloaded else stored


def as_source(array: jax.Array | np.ndarray) -> StateArray | np.ndarray:
    """A user's array, as `Placement.fill` takes it."""
    if not isinstance(array, jax.Array):
        return array
    return (_OwnArray if array.is_fully_addressable else ShardedArray)(array, array.shape)


def whole_on_host(array: jax.Array | np.ndarray) -> np.ndarray:
    """All of a user's array, even if other processes hold parts of it."""
    source = as_source(array)
    return source.whole() if isinstance(source, StateArray) else source


def on_host(shard: jax.Shard) -> np.ndarray:
    """From a CPU device, a view. It reads an alias, since an array keeps any host copy that is made of it."""
    data = shard.data
    return np.asarray(jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data]))


def empty_at(offset: int, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An array that starts `offset` bytes past a multiple of `ALIGNMENT`."""
    room = np.empty(prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, (offset - room.__array_interface__["data"][0]) % ALIGNMENT)


def pad_to(array: Array, shape: Shape) -> Array:
    if array.shape == shape:
        return array
    widths = [(0, wanted - n) for wanted, n in zip(shape, array.shape, strict=True)]
    return array.__array_namespace__().pad(array, widths)


def trim_to(array: Array, shape: Shape) -> Array:
    return array if array.shape == shape else array[_corner(shape)]


def _within(index: Region, shape: Shape) -> Region:
    """A shard's index without the padding."""
    return tuple(slice(*axis.indices(length)[:2]) for axis, length in zip(index, shape, strict=True))


def _lengths(region: Region) -> Shape:
    return tuple(axis.stop - axis.start for axis in region)


def _corner(lengths: Shape) -> tuple[slice | EllipsisType, ...]:
    return (*map(slice, lengths), ...)  # the ellipsis keeps a scalar an array
