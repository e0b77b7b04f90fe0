"""A stacked array whose bands live in different places. It is stored as a tuple of arrays, one for each band."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import chex
import jax
import numpy as np
from numpy.typing import ArrayLike

from ipujax._graph.axes import with_entry
from ipujax._graph.bands import Bands, Window
from ipujax._state.arrays import HeldArray, Home, Part, Readable, Region, Shape


class BandedArray(HeldArray):
    def __init__(self, bands: Bands, members: Sequence[HeldArray]) -> None:
        self.bands, self.members, self.dtype = bands, members, members[0].dtype
        self.shape = with_entry(members[0].shape, bands.axis, bands.edges[-1])
        blocks = tuple(gcd(*lengths) for lengths in zip(*(member.part_shape for member in members), strict=True))
        self.part_shape = with_entry(blocks, bands.axis, gcd(blocks[bands.axis], *bands.edges))

    def parts(self) -> Iterator[Part]:
        for window, member in zip(self.bands.windows, self.members, strict=True):
            for region, values in member.parts():
                yield Part(_shifted(region, window.axis, window.start), values)


def band_of(array: HeldArray, window: Window | None) -> HeldArray:
    """It copies nothing."""
    if isinstance(array, BandedArray) and window in array.bands.windows:
        return array.members[array.bands.windows.index(window)]
    return array if window is None else _HeldBand(array, window)


@dataclass(frozen=True)
class BandedHome:
    """Like a `Home`, with one for each band."""

    bands: Bands
    members: tuple[Home, ...]

    @property
    def shape(self) -> Shape:
        return with_entry(self.members[0].shape, self.bands.axis, self.bands.edges[-1])

    @property
    def true_shape(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.members[0].stored.dtype)

    def holding(self, stored: chex.ArrayTree) -> BandedArray:
        return BandedArray(self.bands, list(map(Home.holding, self.members, jax.tree.leaves(stored))))

    def fill(self, source: HeldArray | Readable) -> BandedArray:
        bands = (
            band_of(source, w) if isinstance(source, HeldArray) else _ReadBand(source, w) for w in self.bands.windows
        )
        return BandedArray(self.bands, list(map(Home.fill, self.members, bands)))


AnyHome = Home | BandedHome


def members_of(homes: object) -> list[Home]:
    """For a pytree of homes, the home of each JAX array that they store."""
    return [
        each for home in jax.tree.leaves(homes) for each in (home.members if isinstance(home, BandedHome) else [home])
    ]


def regrouped(homes: Iterable[AnyHome], members: Iterable[jax.Array]) -> list[chex.ArrayTree]:
    """What each home stores, from arrays in the order of `members_of`."""
    each = iter(members)
    return [tuple(next(each) for _ in home.members) if isinstance(home, BandedHome) else next(each) for home in homes]


class Placed(NamedTuple):
    array: HeldArray
    stored: chex.ArrayTree  # the JAX array that holds it, or one for each band


def stored_at(home: AnyHome, array: HeldArray) -> Placed:
    """Moves the array to that home, unless it is there."""
    if isinstance(home, Home):
        return Placed(moved := home.adopt(array), moved.stored)
    pairs = zip(home.members, home.bands.windows, strict=True)
    members = [member.adopt(band_of(array, window)) for member, window in pairs]
    return Placed(BandedArray(home.bands, members), tuple(member.stored for member in members))


class _HeldBand(HeldArray):
    def __init__(self, array: HeldArray, window: Window) -> None:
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
