"""The mesh, and how ordinary arrays are spread over it."""

from dataclasses import dataclass
from itertools import zip_longest
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

REPLICA, STAGE = "replica", "stage"


def require_devices(replicas: int, devices: int) -> None:
    if (wanted := replicas * devices) > jax.device_count():
        raise ValueError(
            f"This layout needs {wanted} devices ({replicas} replica(s) of {devices}), but JAX has "
            f"{jax.device_count()}. Call ipujax.configure(ipus={wanted}) before JAX starts, use fewer "
            "replicas, or let stages share devices by repeating them in Layout(device_mapping=...)."
        )


def make_mesh(replicas: int, devices: int) -> Mesh:
    """Takes equally many devices from each process, and keeps a replica's devices together."""
    require_devices(replicas, devices)
    wanted, processes = replicas * devices, jax.process_count()
    if wanted < processes:
        raise ValueError(
            f"This layout uses {wanted} device(s), which leaves some of the {processes} processes with none. "
            "Use more replicas or stages, or fewer processes."
        )
    by_process = [[device for device in jax.devices() if device.process_index == p] for p in range(processes)]
    in_turn = [device for devices in zip_longest(*by_process) for device in devices if device is not None]
    chosen = sorted(in_turn[:wanted], key=lambda device: (device.process_index, device.id))
    return Mesh(np.array(chosen).reshape(replicas, devices), (REPLICA, STAGE))


@dataclass(frozen=True)
class Share:
    """How one array is split into equal parts: along the first axis that divides, or else padded.

    An array with no axis as long as the number of parts stays whole on every device.
    """

    shape: tuple[int, ...]
    parts: int

    @property
    def axis(self) -> int | None:
        if self.parts == 1 or max(self.shape, default=0) < self.parts or 0 in self.shape:
            return None
        dividing = [axis for axis, length in enumerate(self.shape) if length % self.parts == 0]
        return dividing[0] if dividing else self.shape.index(max(self.shape))

    @property
    def part_shape(self) -> tuple[int, ...]:
        return tuple(-(-n // self.parts) if axis == self.axis else n for axis, n in enumerate(self.shape))

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(n * self.parts if axis == self.axis else n for axis, n in enumerate(self.part_shape))

    @property
    def row_size(self) -> int:
        """Elements in one flattened part. A whole array also travels in parts."""
        return -(-prod(self.stored_shape) // self.parts)

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec() if self.axis is None else PartitionSpec(*[None] * self.axis, STAGE)

    def to_rows(self, array: jax.Array) -> jax.Array:
        """The whole array, with each part flattened into a row."""
        if self.axis is None:
            return jnp.pad(array.ravel(), (0, self.parts * self.row_size - array.size)).reshape(self.parts, -1)
        split = (*self.part_shape[: self.axis], self.parts, *self.part_shape[self.axis :])
        return jnp.moveaxis(pad_to(array, self.stored_shape).reshape(split), self.axis, 0).reshape(self.parts, -1)

    def from_rows(self, rows: jax.Array) -> jax.Array:
        if self.axis is None:
            return rows.ravel()[: prod(self.shape)].reshape(self.shape)
        parts = jnp.moveaxis(rows.reshape(self.parts, *self.part_shape), 0, self.axis)
        return trim_to(parts.reshape(self.stored_shape), self.shape)

    def own_row(self, part: jax.Array) -> jax.Array:
        """Inside the mesh: this device's row, from what it stores."""
        return self.to_rows(part)[jax.lax.axis_index(STAGE)] if self.axis is None else part.ravel()

    def own_part(self, row: jax.Array) -> jax.Array:
        """Inside the mesh: what this device stores, from its row."""
        if self.axis is None:
            return self.from_rows(jax.lax.all_gather(row, STAGE))
        return row.reshape(self.part_shape)


def pad_to(array: Any, shape: tuple[int, ...]) -> Any:
    if array.shape == shape:
        return array
    pad: Any = np.pad if isinstance(array, np.ndarray) else jnp.pad
    return pad(array, [(0, wanted - n) for wanted, n in zip(shape, array.shape, strict=True)])


def trim_to(array: Any, shape: tuple[int, ...]) -> Any:
    return array if array.shape == shape else array[tuple(map(slice, shape))]


def put(array: Any, sharding: NamedSharding) -> jax.Array:
    """A host array on the mesh, in buffers of its own. Each process fills only its own devices."""
    return jax.make_array_from_callback(array.shape, sharding, lambda index: np.array(array[index]))


def to_host(array: jax.Array | np.ndarray) -> np.ndarray:
    """The whole array. If other processes hold parts of it, they must all call this."""
    if isinstance(array, np.ndarray) or array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    sharding: Any = array.sharding
    return np.asarray(jax.jit(_in_device_memory, out_shardings=NamedSharding(sharding.mesh, jax.P()))(array))


def _in_device_memory(array: jax.Array) -> jax.Array:
    return jax.device_put(array, jax.memory.Space.Device)
