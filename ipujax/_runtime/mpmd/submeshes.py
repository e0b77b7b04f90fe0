"""The devices of a layout, and how arrays and work reach them.

A *submesh* is one device of the pipeline in every replica. It is a mesh, so one program serves all replicas, and
under a stage mesh it has those axes too. Every process goes through the same calls. For a submesh in which it has no
device it holds arrays without any shard.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from ipujax._compiler.tracing.equations import shape_of, variables
from ipujax._runtime.devices import REPLICA, STAGE, only_compiles, placement_on
from ipujax._runtime.state.arrays import HOST_MEMORY, Placement, Shape
from ipujax._runtime.state.update_rule import Arrays
from ipujax._runtime.stopwatch import Stopwatch
from ipujax._util.arrays import MeshAxes, split_of
from ipujax._util.hosts import meet
from ipujax.schedules._tasks import Task

# Programs and transfers handed to a device and not yet finished. With fewer it would wait for Python, and JAX 0.10
# deadlocks past 32.
IN_FLIGHT = 3
_LEAST_ELEMENTS = 4096  # splitting fewer saves nothing worth a collective


class Submeshes:
    """All the submeshes of a layout. It places arrays on them, sends arrays between them, and limits their queues.

    A submesh goes by the number of its device within a replica. None stands for all of them.
    """

    def __init__(self, devices: np.ndarray, stage_mesh: Mapping[str, int]) -> None:
        self.devices, self.stage_mesh = devices, stage_mesh
        self.replicas, self.count = devices.shape[:2]
        self.are_described = only_compiles(devices.flat[0])
        self._meshes: dict[int | None, Mesh] = {
            d: Mesh(devices[:, d], (REPLICA, *stage_mesh)) for d in range(self.count)
        }
        self._meshes[None] = Mesh(devices, (REPLICA, STAGE, *stage_mesh))
        self._numbers: dict[Mesh | AbstractMesh, int | None] = {mesh: device for device, mesh in self._meshes.items()}
        self._processes = [[device.process_index for device in devices[:, d].flat] for d in range(self.count)]
        self._unfinished: list[deque[jax.Array]] = [deque() for _ in range(self.count)]
        self._connected: set[tuple[int, int]] = set()  # senders and receivers in different processes
        self.stopwatch: Stopwatch | None = None  # while an update is being timed

    def mesh(self, device: int) -> Mesh:
        return self._meshes[device]

    def is_local(self, device: int) -> bool:
        return jax.process_index() in self._processes[device]

    def device_of(self, placement: Placement) -> int | None:
        return self._numbers[placement.sharding.mesh]

    def devices_of(self, placement: Placement) -> Sequence[int]:
        return range(self.count) if (device := self.device_of(placement)) is None else [device]

    def placement(
        self,
        device: int | None,
        leaf: jax.ShapeDtypeStruct,
        split: MeshAxes = (),
        sharded: bool = False,
        offloaded: bool = False,
        spared: int | None = None,
    ) -> Placement:
        """For an array that is the same in every replica. If it is `sharded`, each holds only a part."""
        return placement_on(self._meshes[device], leaf, [REPLICA] * sharded, offloaded, split, spared)

    def placement_for_each(self, device: int, leaf: jax.ShapeDtypeStruct, split: MeshAxes = ()) -> Placement:
        """For an array of which each replica has its own. Several replicas' are stacked along a new first axis."""
        if self.replicas == 1:
            return self.placement(device, leaf, split)
        stacked = jax.ShapeDtypeStruct((self.replicas, *leaf.shape), leaf.dtype)
        return self.placement(device, stacked, ((REPLICA,), *(split or ((),) * leaf.ndim)))

    def split_by_rule(self, leaf: jax.ShapeDtypeStruct) -> MeshAxes:
        return split_by_rule(leaf.shape, self.stage_mesh)

    def split_in(self, placement: Placement) -> MeshAxes:
        """How it is split over the stage mesh."""
        return without_replicas(split_of(placement.sharding.spec))

    def differs_by_replica(self, placement: Placement) -> bool:
        return any(REPLICA in names for names in split_of(placement.sharding.spec))

    def view(self, everywhere: jax.Array, device: int) -> jax.Array:
        """One submesh's copy of an array that all have. It shares the buffers."""
        return _regroup([everywhere], NamedSharding(self._meshes[device], jax.P()))

    def join(self, copies: Sequence[jax.Array], placement: Placement) -> jax.Array:
        """The reverse of `view`, from every submesh's copy."""
        return _regroup(copies, placement.sharding)

    def send(self, arrays: Arrays, sender: int, receiver: int) -> Arrays:
        """Copies, each going to the same replica. It does not wait for them."""
        if sender == receiver or not arrays:
            return arrays
        shardings = [NamedSharding(self._meshes[receiver], _spec(array)) for array in arrays]
        between_processes = self._processes[sender] != self._processes[receiver]
        if between_processes and (sender, receiver) not in self._connected:
            self.finish()  # a busy device would be late to connect
            meet()
            self._connected.add((sender, receiver))
        if not (self.is_local(sender) or self.is_local(receiver)):
            return [absent(array, sharding) for array, sharding in zip(arrays, shardings, strict=True)]
        if between_processes:
            return self._send_between_processes(arrays, sender, receiver, shardings)
        if shardings[0].is_fully_addressable:
            return jax.device_put(arrays, shardings)
        beside = dict(zip(self.devices[:, sender].flat, self.devices[:, receiver].flat, strict=True))
        moved = [[jax.device_put(s.data, beside[s.device]) for s in array.addressable_shards] for array in arrays]
        return [
            jax.make_array_from_single_device_arrays(array.shape, sharding, shards)
            for array, sharding, shards in zip(arrays, shardings, moved, strict=True)
        ]

    def _send_between_processes(
        self, arrays: Arrays, sender: int, receiver: int, shardings: list[NamedSharding]
    ) -> Arrays:
        """A `ppermute` on a mesh of the two submeshes, since a `device_put` to another process can hang on a CPU."""
        mesh = Mesh(self.devices[:, [sender, receiver]], (REPLICA, STAGE, *self.stage_mesh))
        shapes = tuple(
            jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
            for array, sharding in zip(arrays, shardings, strict=True)
        )
        blanks = _zeros(shapes)() if self.is_local(receiver) else list(map(absent, shapes, shardings))
        both = [
            _regroup([array, blank], NamedSharding(mesh, sharding.spec))
            for array, blank, sharding in zip(arrays, blanks, shardings, strict=True)
        ]
        moved, finished = _shift(mesh, tuple(sharding.spec for sharding in shardings))(both)
        self.started(sender, finished)
        self.started(receiver, finished)
        return [_regroup([array], sharding) for array, sharding in zip(moved, shardings, strict=True)]

    def fetch(self, arrays: Arrays, device: int, task: Task | None = None) -> Arrays:
        """Copies from host memory, which arrive while the submesh's latest work runs.

        It waits for the work before that, whose arrays would otherwise still take the room.
        """
        self._catch_up(device, 1)
        handed, fetched = self.stopwatch.now() if self.stopwatch else 0, _in_memory(arrays, "device")
        if self.stopwatch and task:
            self.stopwatch.watch(device, task, handed, fetched)
        return fetched

    def evict(self, arrays: Arrays) -> Arrays:
        """Copies in host memory. It does not wait for them."""
        return _in_memory(arrays, HOST_MEMORY)

    def arrive(self, evicted: Arrays) -> Arrays:
        """Waits for those copies, after which the originals' memory can be used again. It makes nothing."""
        for array in evicted:
            self._wait_for(array)
        return []

    def publish(self, arrays: Arrays, device: int) -> Arrays:
        """Arrays that one submesh has whole, in a form that every process can read."""
        readable, reached = arrays, set(self._processes[device])
        for other, processes in enumerate(self._processes):
            if waiting := set(processes) - reached:
                copies = self.send(arrays, device, other)
                readable, reached = copies if jax.process_index() in waiting else readable, reached | waiting
        return readable

    def started(self, device: int, finished: jax.Array) -> None:
        """Notes work that a submesh was given, and waits until there is room for more. It raises what work raised."""
        self._unfinished[device].append(finished)
        self._catch_up(device, IN_FLIGHT - 1)

    def finish(self) -> None:
        """Waits for all the work. It raises what work raised."""
        for device in range(self.count):
            self._catch_up(device, 0)

    def _catch_up(self, device: int, left: int) -> None:
        while len(self._unfinished[device]) > left:
            self._wait_for(self._unfinished[device].popleft())

    def _wait_for(self, finished: jax.Array) -> None:
        if self.stopwatch is None:
            finished.block_until_ready()
        else:
            self.stopwatch.wait_for(finished)

    def abandon(self) -> None:
        """After an error: waits for the rest of the work, which mostly repeats that error."""
        while any(self._unfinished):
            with suppress(jax.errors.JaxRuntimeError):
                self.finish()


def absent(like: jax.Array | jax.ShapeDtypeStruct, sharding: NamedSharding) -> jax.Array:
    """An array on other processes' devices."""
    return jax.make_array_from_single_device_arrays(like.shape, sharding, [], dtype=like.dtype)


def _in_memory(arrays: Arrays, kind: str) -> Arrays:
    """Shard by shard, so that it needs nothing of other processes."""
    shards = [[shard.data for shard in array.addressable_shards] for array in arrays]
    wanted = jax.tree.map(lambda shard: shard.sharding.with_memory_kind(kind), shards)
    return [
        jax.make_array_from_single_device_arrays(a.shape, a.sharding.with_memory_kind(kind), own, dtype=a.dtype)
        for a, own in zip(arrays, jax.device_put(shards, wanted, may_alias=False), strict=True)
    ]


def _spec(array: jax.Array) -> jax.P:
    assert isinstance(array.sharding, NamedSharding)
    return array.sharding.spec


@cache
def _zeros(shapes: tuple[jax.ShapeDtypeStruct, ...]) -> Callable[[], Arrays]:
    """The program that makes a receiver's operands for `_shift`, on its own devices."""
    shardings = [own.sharding for own in shapes]
    return jax.jit(lambda: [jnp.zeros(own.shape, own.dtype) for own in shapes], out_shardings=shardings)


def _regroup(arrays: Sequence[jax.Array], sharding: NamedSharding) -> jax.Array:
    """One array, from those shards of others that lie on the sharding's devices."""
    shards = [s.data for array in arrays for s in array.addressable_shards if s.device in sharding.device_set]
    return jax.make_array_from_single_device_arrays(arrays[0].shape, sharding, shards, dtype=arrays[0].dtype)


@cache
def _shift(mesh: Mesh, specs: tuple[jax.P, ...]) -> Callable[[Arrays], tuple[Arrays, jax.Array]]:
    """The program that sends arrays from the first submesh of the mesh to the second.

    The arrays are declared to be the same in both, although only the sender's copy has the data. Declaring them
    different would need a new axis, and so a copy.
    """

    def shift(arrays: Arrays) -> tuple[Arrays, bool]:
        return jax.lax.ppermute(arrays, STAGE, [(0, 1)]), True

    ends = {"in_specs": (list(specs),), "out_specs": (list(specs), jax.P())}
    return jax.jit(jax.shard_map(shift, mesh=mesh, check_vma=False, **ends))  # type: ignore[call-overload]


def split_by_rule(shape: Shape, mesh: Mapping[str, int], spared: int | None = None) -> MeshAxes:
    """Each mesh axis in turn takes the last axis that it divides, if the array is large and has two or more."""
    part, split = list(shape), [tuple[str, ...]() for _ in shape]
    if len(shape) >= 2 and prod(shape) >= _LEAST_ELEMENTS:
        for name, parts in mesh.items():
            if dividing := [axis for axis, length in enumerate(part) if length % parts == 0 and axis != spared]:
                part[dividing[-1]] //= parts
                split[dividing[-1]] += (name,)
    return tuple(split)


def without_replicas(split: MeshAxes) -> MeshAxes:
    return tuple(tuple(name for name in names if name != REPLICA) for names in split)


def split_as_annotated(annotation: MeshAxes, mesh: Mapping[str, int]) -> MeshAxes:
    return tuple(tuple(name for name in names if name in mesh) for names in annotation)


def inherited_splits(equations: Sequence[JaxprEqn], inputs: Mapping[Var, MeshAxes]) -> dict[Var, MeshAxes]:
    """A value is split like an operand whose shape is the same, but for leading axes."""
    splits = {var: split for var, split in inputs.items() if any(split)}
    for equation in equations if splits else ():
        for result in equation.outvars:
            shape = shape_of(result).shape
            for operand in (var for var in variables(equation.invars) if var in splits):
                common = min(len(shape), len(own := shape_of(operand).shape))
                if common and shape[-common:] == own[-common:] and any(splits[operand][-common:]):
                    splits[result] = ((),) * (len(shape) - common) + splits[operand][-common:]
                    break
    return splits
