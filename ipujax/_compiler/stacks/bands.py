"""Stacked arrays in *bands*: ranges of one axis, such as the layers that one stage uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ipujax._compiler.stacks.axes import with_entry

BANDS_SCOPE = "ipujax_bands"  # around a concatenation that need not be carried out if its readers take bands


class Window(NamedTuple):
    """One range of one axis."""

    axis: int
    start: int
    stop: int

    def shape_in(self, whole: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(with_entry(whole.shape, self.axis, self.stop - self.start), whole.dtype)

    def of(self, array: jax.Array) -> jax.Array:
        return jax.lax.slice_in_dim(array, self.start, self.stop, axis=self.axis)

    def __str__(self) -> str:
        return f"[{':, ' * self.axis}{self.start}:{self.stop}]"


class Bands(NamedTuple):
    """`edges` run from 0 to the length of the axis."""

    axis: int
    edges: tuple[int, ...]

    @property
    def windows(self) -> list[Window]:
        return [Window(self.axis, start, stop) for start, stop in pairwise(self.edges)]


def join_bands(bands: Sequence[jax.Array], axis: int) -> jax.Array:
    with jax.named_scope(BANDS_SCOPE):
        return jnp.concatenate(bands, axis)


class Origin(NamedTuple):
    position: int  # in the state's list
    window: Window | None  # None for the whole array


@dataclass(frozen=True)
class Banding:
    """How a staged program's list of arrays comes from the state's list of `count`.

    An array, or else its first band, keeps its position. All further bands follow at the end.
    """

    count: int
    bands: Mapping[int, Bands] = field(default_factory=dict)

    @cached_property
    def origins(self) -> list[Origin]:
        firsts = [Origin(i, self.bands[i].windows[0] if i in self.bands else None) for i in range(self.count)]
        return firsts + [Origin(i, window) for i, own in self.bands.items() for window in own.windows[1:]]

    @cached_property
    def members(self) -> list[list[int]]:
        """For each of the state's arrays, the program's positions of its bands, in order."""
        members: list[list[int]] = [[] for _ in range(self.count)]
        for index, origin in enumerate(self.origins):
            members[origin.position].append(index)
        return members

    @property
    def axes(self) -> list[int | None]:
        """For each of the program's arrays, the axis along which it was cut."""
        return [None if window is None else window.axis for _, window in self.origins]

    def cut(self, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        return [arrays[i] if window is None else window.of(arrays[i]) for i, window in self.origins]

    def join(self, parts: Sequence[jax.Array]) -> list[jax.Array]:
        return [
            join_bands([parts[i] for i in own], self.bands[position].axis) if len(own) > 1 else parts[position]
            for position, own in enumerate(self.members)
        ]
