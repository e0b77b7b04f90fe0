"""Lets unlike stages share weight buffers.

All devices run one program, so each allocates every buffer. The device with the most weights gives the
buffers their sizes, and the others pour their arrays into the same ones, so nothing is padded beyond
the fullest device. An array that has a buffer to itself, as all do when stages are alike, is read
without a copy.

A buffer has a row for each device's part of its arrays, which is the shape `all_to_all` exchanges.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipujax._executors.homes import STAGE
from ipujax._executors.spmd.shares import Share
from ipujax._graph.bands import Banding

_SMALL = 1 << 14  # arrays up to this size travel together, as one collective costs more than copying them


class Piece(NamedTuple):
    buffer: int
    start: int
    stop: int


class Packing:
    """Where each device keeps the arrays it uses. On one device the buffers are the arrays themselves.

    Args:
        shapes: All arrays, or their bands.
        banding: Which of them are bands.
        held: For each device, the positions of the arrays it uses.
    """

    def __init__(
        self, shapes: Sequence[jax.ShapeDtypeStruct], banding: Banding, held: Sequence[Collection[int]]
    ) -> None:
        self.shapes, self.banding, self.devices = shapes, banding, len(held)
        self.shares = [Share(shape.shape, self.devices, axis) for shape, axis in zip(shapes, banding.axes, strict=True)]
        self.buffers: list[jax.ShapeDtypeStruct] = []
        self.pieces: list[dict[int, list[Piece]]] = [{} for _ in held]
        if self.devices == 1:
            for buffer, position in enumerate(sorted(held[0])):
                self.buffers.append(shapes[position])
                self.pieces[0][position] = [Piece(buffer, 0, shapes[position].size)]
            return
        for dtype in dict.fromkeys(shape.dtype for shape in shapes):
            self._pack(dtype, [sorted(i for i in own if shapes[i].dtype == dtype) for own in held])

    def _pack(self, dtype: np.dtype, held: list[list[int]]) -> None:
        sizes = [share.row_size for share in self.shares]
        fullest = max(held, key=lambda own: sum(sizes[i] for i in own))
        widths = [sizes[i] for i in fullest if sizes[i] * self.devices > _SMALL]
        widths.append(sum(sizes[i] for i in fullest) - sum(widths))
        free = [Piece(len(self.buffers) + k, 0, width) for k, width in enumerate(filter(None, widths))]
        self.buffers += [jax.ShapeDtypeStruct((self.devices, piece.stop), dtype) for piece in free]
        for pieces, own in zip(self.pieces, held, strict=True):
            unused: dict[int, list[Piece]] = defaultdict(list)
            for piece in reversed(free):
                unused[piece.stop].append(piece)
            pieces |= {i: [unused[sizes[i]].pop()] for i in own if unused[sizes[i]]}
            room = sorted((piece for same in unused.values() for piece in same), key=lambda p: -p.stop)
            for i in sorted((i for i in own if i not in pieces), key=sizes.__getitem__):
                pieces[i] = _pour(sizes[i], room)

    def read(self, buffers: Sequence[jax.Array], device: int, position: int) -> jax.Array:
        pieces = self.pieces[device][position]
        if self.devices == 1:
            return buffers[pieces[0].buffer]
        if not pieces:
            return jnp.zeros_like(self.shapes[position])
        rows = jnp.concatenate([buffers[buffer][:, start:stop] for buffer, start, stop in pieces], axis=1)
        return self.shares[position].from_rows(rows)

    def combine(
        self,
        buffers: Sequence[jax.Array],
        device: int,
        arrays: dict[int, jax.Array],
        merge: Callable[[int, jax.Array, jax.Array], jax.Array],
    ) -> list[jax.Array]:
        """Replaces what is held for each array by `merge(position, held, array)`, elementwise."""
        buffers = list(buffers)
        if self.devices == 1:
            for position, array in arrays.items():
                buffer = self.pieces[0][position][0].buffer
                buffers[buffer] = merge(position, buffers[buffer], array)
            return buffers
        for position, array in arrays.items():
            rows, done = self.shares[position].to_rows(array), 0
            for buffer, start, stop in self.pieces[device][position]:
                held = jax.lax.dynamic_slice_in_dim(buffers[buffer], start, stop - start, axis=1)
                new = merge(position, held, rows[:, done : done + stop - start])
                if new.shape != buffers[buffer].shape:
                    # Fused with the read of its own buffer, the write would copy all of that.
                    new = jax.lax.optimization_barrier(new)
                    new = jax.lax.dynamic_update_slice_in_dim(buffers[buffer], new, start, 1)
                buffers[buffer] = new
                done += stop - start
        return buffers

    def gather(self, parts: Sequence[jax.Array]) -> list[jax.Array]:
        """Inside the mesh: from each device's part of every array to the whole of those it uses."""
        if self.devices == 1:
            return [parts[position] for position in self.pieces[0]]
        contents: list[list[list[tuple[int, jax.Array]]]] = [[[] for _ in self.pieces] for _ in self.buffers]
        for device, own in enumerate(self.pieces):
            for position, pieces in own.items():
                row, done = self.shares[position].own_row(parts[position]), 0
                for buffer, start, stop in pieces:
                    contents[buffer][device].append((start, row[done : done + stop - start]))
                    done += stop - start
        buffers = []
        for shape, rows in zip(self.buffers, contents, strict=True):
            flat = []
            for row_parts in rows:
                flat += [part for _, part in sorted(row_parts, key=lambda item: item[0])]
                if spare := shape.shape[1] - sum(part.size for _, part in row_parts):
                    flat.append(jnp.zeros(spare, shape.dtype))
            buffers.append(_exchange(jnp.concatenate(flat).reshape(shape.shape)))
        return buffers

    def scatter(self, buffers: Sequence[jax.Array], factors: dict[tuple[int, int], int]) -> list[jax.Array]:
        """The reverse of `gather`: each array is the sum over devices of `factors[device, position]` copies."""
        if self.devices == 1:
            held = {i: buffer * factors[0, i] for i, buffer in zip(self.pieces[0], buffers, strict=True)}
            return [held[i] if i in held else jnp.zeros_like(shape) for i, shape in enumerate(self.shapes)]
        buffers = [_exchange(buffer) for buffer in buffers]
        parts = []
        for position, share in enumerate(self.shares):
            rows = [
                jnp.concatenate([buffers[buffer][device, start:stop] for buffer, start, stop in own[position]])
                * factors[device, position]
                for device, own in enumerate(self.pieces)
                if own.get(position)
            ]
            empty = jnp.zeros(share.part_shape, self.shapes[position].dtype)
            parts.append(share.own_part(sum(rows[1:], rows[0])) if rows else empty)
        return parts


def _exchange(buffer: jax.Array) -> jax.Array:
    return jax.lax.all_to_all(buffer, STAGE, 0, 0, tiled=True)


def _pour(size: int, room: list[Piece]) -> list[Piece]:
    """Takes `size` columns from the end of the list `room`."""
    pieces = []
    while size:
        buffer, start, stop = room.pop()
        end = min(stop, start + size)
        pieces.append(Piece(buffer, start, end))
        if end < stop:
            room.append(Piece(buffer, end, stop))
        size -= end - start
    return pieces
