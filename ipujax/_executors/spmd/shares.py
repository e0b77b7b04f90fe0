"""A device's share of an array that is split over the stage axis, and that share as a flat row."""

from dataclasses import dataclass
from math import prod

import jax
from jax.sharding import PartitionSpec

from ipujax._executors.homes import STAGE, axis_to_split
from ipujax._state.arrays import Array, pad_to, trim_to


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
