"""Lets unlike stages share weight buffers.

All devices run one program, so each allocates every buffer. The device with the most weights gives the
buffers their sizes, and the others pour their arrays into the same ones, so nothing is padded beyond
the fullest device.

A buffer has a row for each device's part of its arrays, which is the shape `all_to_all` exchanges.
One that holds a like array on every device, as all do when stages are alike, takes that array's own
shape between the exchanges. Jobs then read it and add to it without a copy.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from ipujax._compiler.stacks.bands import Banding
from ipujax._runtime.devices import STAGE, axis_to_split
from ipujax._runtime.state.arrays import Array, pad_to, trim_to
from ipujax._runtime.state.update_rule import Arrays
from ipujax._runtime.workspace import Merge

_SMALL = 1 << 14  # arrays up to this size travel together, as one collective costs more than copying them


@dataclass(frozen=True)
class Share:
    """How one array is split into equal parts: along the first axis that divides, or else padded.

    An array with no axis as long as the number of parts stays whole on every device. A stacked array is
    `spared` along the axis of its bands, so that each device can cut them from its own part.
    """

    shape: tuple[int, ...]
    parts: int
    spared: int | None = None

    @property
    def axis(self) -> int | None:
        return axis_to_split(self.shape, self.parts, self.spared)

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

    def to_rows(self, array: Array) -> Array:
        """The whole array, with each part flattened into a row. This and `from_rows` take NumPy arrays too."""
        if self.axis is None:
            return pad_to(array.ravel(), (self.parts * self.row_size,)).reshape(self.parts, -1)
        split = (*self.part_shape[: self.axis], self.parts, *self.part_shape[self.axis :])
        parts = pad_to(array, self.stored_shape).reshape(split)
        return parts.__array_namespace__().moveaxis(parts, self.axis, 0).reshape(self.parts, -1)

    def from_rows(self, rows: Array) -> Array:
        if self.axis is None:
            return rows.ravel()[: prod(self.shape)].reshape(self.shape)
        parts = rows.__array_namespace__().moveaxis(rows.reshape(self.parts, *self.part_shape), 0, self.axis)
        return trim_to(parts.reshape(self.stored_shape), self.shape)

    def own_row(self, part: jax.Array) -> jax.Array:
        """Inside the mesh: this device's row, from what it stores."""
        return self.to_rows(part)[jax.lax.axis_index(STAGE)] if self.axis is None else part.ravel()

    def own_part(self, row: jax.Array) -> jax.Array:
        """Inside the mesh: what this device stores, from its row."""
        if self.axis is None:
            return self.from_rows(jax.lax.all_gather(row, STAGE))
        return row.reshape(self.part_shape)


class Extent(NamedTuple):
    buffer: int
    start: int
    stop: int


class Packing:
    """Where each device keeps the arrays it uses. On one device the buffers are the arrays themselves.

    Args:
        shapes: All arrays, or their bands.
        banding: Which of them are bands.
        used: For each device, the positions of the arrays it uses.
        stays_in_rows: Whether the buffers are stored as they are, rather than filled by `gather`.
    """

    def __init__(
        self,
        shapes: Sequence[jax.ShapeDtypeStruct],
        banding: Banding,
        used: Sequence[Collection[int]],
        stays_in_rows: bool = False,
    ) -> None:
        self.shapes, self.banding, self.devices = shapes, banding, len(used)
        self.shares = [Share(shape.shape, self.devices, axis) for shape, axis in zip(shapes, banding.axes, strict=True)]
        self.buffers: list[jax.ShapeDtypeStruct] = []
        self.extents: list[dict[int, list[Extent]]] = [{} for _ in used]
        self._alike: dict[int, Share] = {}  # for the buffers that have their arrays' shape
        if self.devices == 1:
            for buffer, position in enumerate(sorted(used[0])):
                self.buffers.append(shapes[position])
                self.extents[0][position] = [Extent(buffer, 0, shapes[position].size)]
            return
        for dtype in dict.fromkeys(shape.dtype for shape in shapes):
            self._pack(dtype, [sorted(i for i in own if shapes[i].dtype == dtype) for own in used])
        if not stays_in_rows:
            self._reshape_alike()

    def _reshape_alike(self) -> None:
        held: dict[int, set[Share | None]] = defaultdict(set)
        for position, extents in (pair for own in self.extents for pair in own.items()):
            for buffer, start, stop in extents:
                is_alone = len(extents) == 1 and stop - start == self.buffers[buffer].shape[1]
                held[buffer].add(self.shares[position] if is_alone else None)
        for buffer, (share, *others) in held.items():
            if share and not others:
                self._alike[buffer] = share
                self.buffers[buffer] = self.buffers[buffer].update(shape=share.shape)

    def is_whole(self, device: int, position: int) -> bool:
        """Whether that array is a buffer of its own shape."""
        return self.devices == 1 or any(extent.buffer in self._alike for extent in self.extents[device][position])

    def _pack(self, dtype: np.dtype, used: list[list[int]]) -> None:
        sizes = [share.row_size for share in self.shares]
        fullest = max(used, key=lambda own: sum(sizes[i] for i in own))
        widths = [sizes[i] for i in fullest if sizes[i] * self.devices > _SMALL]
        widths.append(sum(sizes[i] for i in fullest) - sum(widths))
        free = [Extent(len(self.buffers) + k, 0, width) for k, width in enumerate(filter(None, widths))]
        self.buffers += [jax.ShapeDtypeStruct((self.devices, extent.stop), dtype) for extent in free]
        for extents, own in zip(self.extents, used, strict=True):
            unused: dict[int, list[Extent]] = defaultdict(list)
            for extent in reversed(free):
                unused[extent.stop].append(extent)
            extents |= {i: [unused[sizes[i]].pop()] for i in own if unused[sizes[i]]}
            room = sorted((extent for same in unused.values() for extent in same), key=lambda p: -p.stop)
            for i in sorted((i for i in own if i not in extents), key=sizes.__getitem__):
                extents[i] = _pour(sizes[i], room)

    def read(self, buffers: Sequence[jax.Array], device: int, position: int) -> jax.Array:
        extents = self.extents[device][position]
        if self.is_whole(device, position):
            return buffers[extents[0].buffer]
        if not extents:
            return jnp.zeros_like(self.shapes[position])
        rows = jnp.concatenate([buffers[buffer][:, start:stop] for buffer, start, stop in extents], axis=1)
        return self.shares[position].from_rows(rows)

    def merge(self, buffers: Arrays, device: int, position: int, array: jax.Array, how: Merge) -> Arrays:
        """The buffers with `how(old, array)`, which works element by element, in place of one old array."""
        buffers, extents = list(buffers), self.extents[device][position]
        if self.is_whole(device, position):
            buffers[extents[0].buffer] = how(buffers[extents[0].buffer], array)
            return buffers
        rows, done = self.shares[position].to_rows(array), 0
        for buffer, start, stop in extents:
            old = jax.lax.dynamic_slice_in_dim(buffers[buffer], start, stop - start, axis=1)
            new = how(old, rows[:, done : done + stop - start])
            if new.shape != buffers[buffer].shape:
                # Fused with the read of its own buffer, the write would copy all of that.
                new = jax.lax.dynamic_update_slice_in_dim(buffers[buffer], jax.lax.optimization_barrier(new), start, 1)
            buffers[buffer] = new
            done += stop - start
        return buffers

    def gather(self, parts: Sequence[jax.Array]) -> list[jax.Array]:
        """Inside the mesh: from each device's part of every array to the whole of those it uses."""
        if self.devices == 1:
            return [parts[position] for position in self.extents[0]]
        contents: list[list[list[tuple[int, jax.Array]]]] = [[[] for _ in self.extents] for _ in self.buffers]
        for device, own in enumerate(self.extents):
            for position, extents in own.items():
                row, done = self.shares[position].own_row(parts[position]), 0
                for buffer, start, stop in extents:
                    contents[buffer][device].append((start, row[done : done + stop - start]))
                    done += stop - start
        buffers = []
        for buffer, (shape, rows) in enumerate(zip(self.buffers, contents, strict=True)):
            flat, share = [], self._alike.get(buffer)
            width = share.row_size if share else shape.shape[1]
            for row_parts in rows:
                flat += [part for _, part in sorted(row_parts, key=lambda item: item[0])]
                if spare := width - sum(part.size for _, part in row_parts):
                    flat.append(jnp.zeros(spare, shape.dtype))
            exchanged = _exchange(jnp.concatenate(flat).reshape(self.devices, width))
            buffers.append(share.from_rows(exchanged) if share else exchanged)
        return buffers

    def scatter(self, buffers: Sequence[jax.Array]) -> list[jax.Array]:
        """The reverse of `gather`: each array is the sum of the devices' copies."""
        if self.devices == 1:
            used = dict(zip(self.extents[0], buffers, strict=True))
            return [used[i] if i in used else jnp.zeros_like(shape) for i, shape in enumerate(self.shapes)]
        buffers = [_exchange(self._alike[i].to_rows(own) if i in self._alike else own) for i, own in enumerate(buffers)]
        parts = []
        for position, share in enumerate(self.shares):
            rows = [
                jnp.concatenate([buffers[buffer][device, start:stop] for buffer, start, stop in own[position]])
                for device, own in enumerate(self.extents)
                if own.get(position)
            ]
            empty = jnp.zeros(share.part_shape, self.shapes[position].dtype)
            parts.append(share.own_part(sum(rows[1:], rows[0])) if rows else empty)
        return parts


def _exchange(buffer: jax.Array) -> jax.Array:
    return jax.lax.all_to_all(buffer, STAGE, 0, 0, tiled=True)


def _pour(size: int, room: list[Extent]) -> list[Extent]:
    """Takes `size` columns from the end of the list `room`."""
    extents = []
    while size:
        buffer, start, stop = room.pop()
        end = min(stop, start + size)
        extents.append(Extent(buffer, start, end))
        if end < stop:
            room.append(Extent(buffer, end, stop))
        size -= end - start
    return extents
