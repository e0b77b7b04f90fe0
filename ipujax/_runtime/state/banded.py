"""A stacked array whose bands live in different places. It is stored as a tuple of arrays, one for each band."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import chex
import jax
import numpy as np
from numpy.typing import ArrayLike

from ipujax._compiler.stacks.axes import with_entry
from ipujax._compiler.stacks.bands import Bands, Window
from ipujax._runtime.state.arrays import Part, Placement, Readable, Region, Shape, StateArray


class BandedArray(StateArray):
    def __init__(self, bands: Bands, members: Sequence[StateArray]) -> None:
        self.bands, self.members, self.dtype = bands, members, members[0].dtype
        self.shape = with_entry(members[0].shape, bands.axis, bands.edges[-1])
        blocks = tuple(gcd(*lengths) for lengths in zip(*(member.part_shape for member in members), strict=True))
        self.part_shape = with_entry(blocks, bands.axis, gcd(blocks[bands.axis], *bands.edges))

    def parts(self) -> Iterator[Part]:
        for window, member in zip(self.bands.windows, self.members, strict=True):
            for region, values in member.parts():
                yield Part(_shifted(region, window.axis, window.start), values)


def band_of(array: StateArray, window: Window | None) -> StateArray:
    """It copies nothing."""
    if isinstance(array, BandedArray) and window in array.bands.windows:
        return array.members[array.bands.windows.index(window)]
    return array if window is None else _BandOfArray(array, window)


@dataclass(frozen=True)
class BandedPlacement:
    """Like a `Placement`, with one for each band."""

    bands: Bands
    members: tuple[Placement, ...]

    @property
    def shape(self) -> Shape:
        return with_entry(self.members[0].shape, self.bands.axis, self.bands.edges[-1])

    @property
    def true_shape(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.members[0].stored.dtype)

    def holding(self, stored: chex.ArrayTree) -> BandedArray:
        return BandedArray(self.bands, list(map(Placement.holding, self.members, jax.tree.leaves(stored))))

    def fill(self, source: StateArray | Readable) -> BandedArray:
        bands = (
            band_of(source, w) if isinstance(source, StateArray) else _ReadBand(source, w) for w in self.bands.windows
        )
        return BandedArray(self.bands, list(map(Placement.fill, self.members, bands)))


AnyPlacement = Placement | BandedPlacement


def members_of(placements: object) -> list[Placement]:
    """For a pytree of placements, the placement of each JAX array that they store."""
    return [
        each
        for placement in jax.tree.leaves(placements)
        for each in (placement.members if isinstance(placement, BandedPlacement) else [placement])
    ]


def regrouped(placements: Iterable[AnyPlacement], members: Iterable[jax.Array]) -> list[chex.ArrayTree]:
    """What each placement stores, from arrays in the order of `members_of`."""
    each = iter(members)
    return [
        tuple(next(each) for _ in placement.members) if isinstance(placement, BandedPlacement) else next(each)
        for placement in placements
    ]


class Placed(NamedTuple):
    array: StateArray
    stored: chex.ArrayTree  # the JAX array that holds it, or one for each band


def stored_at(placement: AnyPlacement, array: StateArray) -> Placed:
    """Moves the array to that placement, unless it is there."""
    if isinstance(placement, Placement):
        return Placed(moved := placement.adopt(array), moved.stored)
    pairs = zip(placement.members, placement.bands.windows, strict=True)
    members = [member.adopt(band_of(array, window)) for member, window in pairs]
    return Placed(BandedArray(placement.bands, members), tuple(member.stored for member in members))


class _BandOfArray(StateArray):
    def __init__(self, array: StateArray, window: Window) -> None:
        self._array, self._window, self.dtype = array, window, array.dtype
        self.shape = with_entry(array.shape, window.axis, window.stop - window.start)
        self.part_shape = with_entry(array.part_shape, window.axis, 1)

    def parts(self) -> Iterator[Part]:
        axis, start, stop = self._window
        for region, values in self._array.parts():
            if (first := max(start, region[axis].start)) < (last := min(stop, region[axis].stop)):
                inner = slice(first - region[axis].start, last - region[axis].start)
                own = (*region[:axis], slice(first - start, last - start), *region[axis + 1 :])
                yield Part(own, values[(*[slice(None)] * axis, inner)])

    def completed(self, own: np.ndarray) -> np.ndarray:
        return self._array.completed(own)


@dataclass(frozen=True)
class _ReadBand:
    source: Readable
    window: Window

    def __getitem__(self, region: Region, /) -> ArrayLike:
        return self.source[_shifted(region, self.window.axis, self.window.start)]


def _shifted(region: Region, axis: int, offset: int) -> Region:
    return (*region[:axis], slice(region[axis].start + offset, region[axis].stop + offset), *region[axis + 1 :])
