"""Frozen weights never meet the optimizer, so their only copy is in the buffers of the devices that use them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from ipujax._compiler.stacks.bands import Banding
from ipujax._compiler.tracing.equations import bytes_of
from ipujax._runtime.devices import STAGE
from ipujax._runtime.spmd.packing import Extent, Packing
from ipujax._runtime.state.arrays import Part, Placement, StateArray, on_host
from ipujax._runtime.state.banded import BandedArray, band_of


def pack_frozen(shapes: Sequence[jax.ShapeDtypeStruct], banding: Banding, used: list[set[int]]) -> Packing:
    """A weight that no stage uses goes to the device with the most room."""
    used = [set(own) for own in used]
    for position in sorted(set(range(len(shapes))).difference(*used)):
        min(used, key=lambda own: bytes_of(shapes[i] for i in own)).add(position)
    return Packing(shapes, banding, used, stays_in_rows=True)


def buffer_spec(packing: Packing) -> jax.P:
    """Outside the mesh, the devices' buffers are joined along their first axis."""
    return jax.P(STAGE) if packing.devices > 1 else jax.P()


class PackedArray(StateArray):
    """A frozen weight or a band of one, read from the first device that has it. It keeps only its own buffers alive."""

    def __init__(self, owner: "FrozenBuffers", position: int, buffers: dict[int, jax.Array]) -> None:
        packing = owner.packing
        holders = [device for device, extents in enumerate(packing.extents) if position in extents]
        self.owner, self.buffers = owner, {index: buffers[index] for index in owner.buffers_of[position]}
        self.shape = self.part_shape = packing.shapes[position].shape
        self.dtype, self._share = packing.shapes[position].dtype, packing.shares[position]
        self._device, self._extents = owner.mesh.devices[0, holders[0]], packing.extents[holders[0]][position]

    def parts(self) -> Iterator[Part]:
        if self._extents and self._device.process_index == jax.process_index():
            rows = np.concatenate([self._local(index)[:, start:stop] for index, start, stop in self._extents], axis=1)
            yield Part(tuple(slice(0, length) for length in self.shape), self._share.from_rows(rows))

    def _local(self, index: int) -> np.ndarray:
        return on_host(next(shard for shard in self.buffers[index].addressable_shards if shard.device == self._device))


class FrozenBuffers:
    """Fills and reads the buffers of a pipeline with several devices.

    Attributes:
        placements: Where each buffer lives.
        buffers_of: For each weight, the buffers that hold an extent of it on any device.
    """

    def __init__(self, packing: Packing, mesh: Mesh) -> None:
        self.packing, self.mesh, self.placements = packing, mesh, []
        for buffer in packing.buffers:
            rows, columns = buffer.shape
            shape, sharding = (packing.devices * rows, columns), NamedSharding(mesh, buffer_spec(packing))
            stored = jax.ShapeDtypeStruct(shape, buffer.dtype, sharding=sharding)
            self.placements.append(Placement(shape, stored, offloaded=False))
        self.buffers_of: list[set[int]] = [set() for _ in packing.shapes]
        # By buffer and weight: the device, the extent, and the weight's column at which that extent begins.
        self._contents: list[dict[int, list[tuple[int, Extent, int]]]] = [defaultdict(list) for _ in self.placements]
        for device, own in enumerate(packing.extents):
            for position, extents in own.items():
                column = 0
                for extent in extents:
                    self.buffers_of[position].add(extent.buffer)
                    self._contents[extent.buffer][position].append((device, extent, column))
                    column += extent.stop - extent.start

    @property
    def _identity(self) -> object:
        return self.mesh, self.packing.extents, self.packing.banding

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, FrozenBuffers):
            return NotImplemented
        return self is other or self._identity == other._identity

    def unpack(self, buffers: Sequence[jax.Array]) -> list[StateArray]:
        by_index = dict(enumerate(buffers))
        return [self._weight(weight, by_index) for weight in range(self.packing.banding.count)]

    def _weight(self, weight: int, buffers: dict[int, jax.Array]) -> StateArray:
        banding = self.packing.banding
        members = [PackedArray(self, position, buffers) for position in banding.members[weight]]
        return BandedArray(banding.bands[weight], members) if weight in banding.bands else members[0]

    def pack(self, arrays: dict[int, StateArray], keys: Sequence[int]) -> list[jax.Array]:
        """The buffers, filled one at a time. Weight i is `arrays[keys[i]]`, which is replaced once it is packed."""
        banding, buffers = self.packing.banding, dict[int, jax.Array]()
        for index, contents in enumerate(self._contents):
            origins = {position: banding.origins[position] for position in contents}
            bands = {position: band_of(arrays[keys[weight]], window) for position, (weight, window) in origins.items()}
            kept = self._unchanged(index, list(bands.values()))
            buffers[index] = self._fill(index, bands) if kept is None else kept
            for weight, _ in origins.values():
                if all(self.buffers_of[position] <= buffers.keys() for position in banding.members[weight]):
                    arrays[keys[weight]] = self._weight(weight, buffers)
        return list(buffers.values())

    def _unchanged(self, index: int, weights: list[StateArray]) -> jax.Array | None:
        """The buffer that already holds all these weights where they belong, if there is one."""
        found = [w.buffers[index] if isinstance(w, PackedArray) and w.owner == self else None for w in weights]
        return found[0] if all(buffer is found[0] for buffer in found) else None

    def _fill(self, index: int, weights: dict[int, StateArray]) -> jax.Array:
        placement, rows = self.placements[index], self.packing.devices
        local = [any(d.process_index == jax.process_index() for d in replicas) for replicas in self.mesh.devices.T]
        joined = np.zeros(placement.shape, placement.stored.dtype)  # other processes' pages are never touched
        for position, places in self._contents[index].items():
            values = self.packing.shares[position].to_rows(weights[position].whole())
            for device, (_, start, stop), column in places:
                if local[device]:
                    joined[device * rows : (device + 1) * rows, start:stop] = values[:, column : column + stop - start]
        return placement.fill(joined).stored
