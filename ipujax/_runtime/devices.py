"""Which of JAX's devices a layout gets, and how one array is spread over them."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from math import prod
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from ipujax._runtime.state.arrays import HOST_MEMORY, Placement, Shape
from ipujax._runtime.state.banded import members_of
from ipujax._runtime.state.store import Storage
from ipujax._util.arrays import MeshAxes
from ipujax._util.checks import MOST_DEVICES
from ipujax._util.devices import cpu_devices

REPLICA, STAGE = "replica", "stage"


class Spread(NamedTuple):
    """The options of a `Layout` that say which devices an executor gets, and how it spreads the state over them.

    Attributes:
        sharded, offload: The names of what is split over the replicas, and of what is kept in host memory.
        stage_mesh: The name and size of each axis that is longer than 1.
    """

    replicas: int = 1
    sharded: Sequence[str] = ()
    offload: Sequence[str] = ()
    stage_mesh: tuple[tuple[str, int], ...] = ()
    devices: Sequence[jax.Device] | None = None

    @property
    def mesh_size(self) -> int:
        return prod(size for _, size in self.stage_mesh)

    @property
    def streams(self) -> bool:
        """Whether arrays are fetched for a stage's tasks."""
        return "weights" in (*self.sharded, *self.offload) or "stash" in self.offload

    @property
    def moves_weights(self) -> bool:
        """Whether a stage's weights are whole only around its tasks. One replica's shards are whole anyway."""
        return "weights" in self.offload or ("weights" in self.sharded and self.replicas > 1)


def available_devices(spread: Spread, depth: int) -> Sequence[jax.Device]:
    """Those to choose from for a pipeline of `depth` devices: the given ones, JAX's default ones, or else CPU ones."""
    wanted = spread.replicas * depth * spread.mesh_size
    if spread.devices is not None:
        pool, remedy = spread.devices, f"Layout(devices=...) has {len(spread.devices)}. Give more"
    else:
        pool = jax.devices() if len(jax.devices()) >= wanted else max(jax.devices(), cpu_devices(), key=len)
        remedy = f"JAX has {len(pool)}. Call ipujax.configure(ipus={wanted}) before JAX starts"
        if wanted > MOST_DEVICES:
            remedy = f"JAX has {len(pool)}, and ipujax.configure makes at most {MOST_DEVICES:,}. Use fewer stages"
    if wanted > len(pool):
        each = f"{depth} stage mesh(es) of {spread.mesh_size}" if spread.stage_mesh else depth
        raise ValueError(
            f"This layout needs {wanted} devices ({spread.replicas} replica(s) of {each}), but {remedy}, use fewer "
            "replicas, or let stages share devices by repeating them in Layout(device_mapping=...)."
        )
    return pool


def choose_devices(spread: Spread, depth: int) -> np.ndarray:
    """By replica, device of the pipeline, and the axes of the stage mesh.

    Unless they are given, it takes equally many from each process, and keeps a replica's devices together.
    """
    pool, shape = available_devices(spread, depth), (spread.replicas, depth, *dict(spread.stage_mesh).values())
    wanted, processes = int(np.prod(shape)), jax.process_count()
    chosen = pool[:wanted]
    if spread.devices is None:
        by_process = [[device for device in pool if device.process_index == p] for p in range(processes)]
        in_turn = [device for devices in zip_longest(*by_process) for device in devices if device is not None]
        chosen = sorted(in_turn[:wanted], key=lambda device: (device.process_index, device.id))
    if len({device.process_index for device in chosen}) < processes and not only_compiles(chosen[0]):
        raise ValueError(
            f"This layout uses {wanted} device(s), which leaves some of the {processes} processes with none. "
            "Use more replicas or stages, or fewer processes."
        )
    return np.array(chosen).reshape(shape)


def only_compiles(device: jax.Device) -> bool:
    """Whether it belongs to the description of a topology, rather than to this job."""
    with suppress(RuntimeError):  # JAX has not started that platform
        return device not in jax.devices() and device not in jax.devices(device.platform)
    return True


def axis_to_split(shape: Shape, parts: int, spared: int | None = None) -> int | None:
    """The first axis that divides, or else the longest, which is padded. None if no axis is long enough.

    The `spared` axis is never taken, so that all bands along it are split alike.
    """
    lengths = {axis: length for axis, length in enumerate(shape) if axis != spared}
    if parts == 1 or max(lengths.values(), default=0) < parts or 0 in shape:
        return None
    dividing = [axis for axis, length in lengths.items() if length % parts == 0]
    return dividing[0] if dividing else max(lengths, key=lengths.__getitem__)


def placement_on(
    mesh: Mesh,
    leaf: jax.ShapeDtypeStruct,
    axes: Sequence[str] = (),
    offloaded: bool = False,
    split: MeshAxes = (),
    spared: int | None = None,
) -> Placement:
    """Splits it as `split` says, and then over each of `axes` within the parts so far. The other axes repeat it."""
    splits = list(split) or [() for _ in leaf.shape]
    part = [-(-n // prod(mesh.shape[name] for name in names)) for n, names in zip(leaf.shape, splits, strict=True)]
    for name in axes:
        if (axis := axis_to_split(tuple(part), mesh.shape[name], spared)) is not None:
            part[axis] = -(-part[axis] // mesh.shape[name])
            splits[axis] += (name,)
    stored = tuple(n * prod(mesh.shape[name] for name in names) for n, names in zip(part, splits, strict=True))
    spec = jax.P(*(names or None for names in splits))
    sharding = NamedSharding(mesh, spec, memory_kind=HOST_MEMORY if offloaded else None)
    return Placement(tuple(leaf.shape), jax.ShapeDtypeStruct(stored, leaf.dtype, sharding=sharding), offloaded)


def bytes_in(placements: object, offloaded: bool = False) -> int:
    """On one device, for a pytree of placements: what is in its own memory, or what it has in the host's."""
    return sum(placement.bytes_per_device for placement in members_of(placements) if placement.offloaded == offloaded)


def false_and_true(storage: Storage) -> list[jax.Array]:
    """Both on every device, so that a flag is not sent anew with each update."""
    placement = storage.everywhere(jax.ShapeDtypeStruct((), bool))
    return [placement.fill(np.array(flag)).stored for flag in (False, True)]
