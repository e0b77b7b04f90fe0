"""Resizing images, and sampling them at given points.

A resize takes one axis at a time. Each output is a weighted sum of a few inputs, its taps, which are worked out while
tracing. Positions are rounded as PyTorch rounds them, since the last bit can choose another pixel.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipujax._adapters.aten.calls import Call, Rule, UnsupportedArguments
from ipujax._adapters.aten.indexing import take
from ipujax._adapters.aten.operands import is_inexact, wide, widen

Taps = tuple[np.ndarray, np.ndarray]  # places and weights, each [outputs, taps]
_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


class _SampledAxis(NamedTuple):
    size: int
    outputs: np.ndarray  # 0, 1, 2 and so on, in the type that positions have
    step: np.floating  # the distance between outputs, in inputs
    aligned: bool

    def centres(self) -> np.ndarray:
        return self.step * self.outputs if self.aligned else self.step * (self.outputs + 0.5) - 0.5


def _axes(call: Call, x: Array, aligned: bool, scale_factors: Sequence[float] | None) -> dict[int, _SampledAxis]:
    real = np.float64 if x.dtype == np.float64 else np.float32
    axes = {}
    for axis in range(2, x.ndim):
        size, count = x.shape[axis], call.shape[axis]
        if aligned:
            step = (size - 1) / (count - 1) if count > 1 else 0
        else:
            step = 1 / scale_factors[axis - 2] if scale_factors else size / count
        axes[axis] = _SampledAxis(size, np.arange(count, dtype=real), real(step), aligned)
    return axes


def _cubic(distance: Array | np.ndarray, outer: bool | np.ndarray, a: float = -0.75) -> Array | np.ndarray:
    """Keys's kernel, whose inner piece is for distances up to one, and whose outer piece goes on to two."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return np.where(outer, far, near) if isinstance(outer, np.ndarray) else far if outer else near


def _linear_taps(axis: _SampledAxis) -> Taps:
    centres = axis.outputs if len(axis.outputs) == axis.size else np.maximum(axis.centres(), 0)
    places = np.floor(centres)[:, None] + np.arange(2)
    return places, 1 - np.abs(places - centres[:, None])


def _cubic_taps(axis: _SampledAxis) -> Taps:
    places = np.floor(axis.centres())[:, None] + np.arange(-1, 3)
    distances = np.abs(places - axis.centres()[:, None])
    return places, np.asarray(_cubic(distances, distances > 1))


def _antialiased_taps(radius: int, axis: _SampledAxis) -> Taps:
    """When an image shrinks, the kernel widens to cover every input. Taps outside the image are left out."""
    if len(axis.outputs) == axis.size:
        return _linear_taps(axis)
    stretch = max(float(axis.step), 1)
    centres = (axis.step * (axis.outputs + 0.5))[:, None] - 0.5
    places = np.floor(centres - radius * stretch) + 1 + np.arange(math.ceil(2 * radius * stretch))
    distances = np.abs(places - centres) / stretch
    weights = 1 - distances if radius == 1 else _cubic(distances, distances > 1, -0.5)
    weights = np.where((distances < radius) & (places >= 0) & (places < axis.size), weights, 0)
    return places, weights / weights.sum(1, keepdims=True)


def interpolate(
    taps: Callable[[_SampledAxis], Taps],
    call: Call,
    input: Array,
    output_size: Sequence[int] | None,
    align_corners: bool,
    scale_factors: Sequence[float] | None,
) -> Array:
    if not is_inexact(input.dtype):
        raise UnsupportedArguments("An image of integers cannot be interpolated. Convert it with `.float()` first.")
    x = widen(input)
    for number, axis in _axes(call, x, align_corners, scale_factors).items():
        places, weights = taps(axis)
        tapped = take(x, jnp.asarray(places.clip(0, axis.size - 1).astype(np.int32)), number)
        x = jnp.sum(tapped * weights.astype(x.dtype).reshape(*weights.shape, *[1] * (x.ndim - number - 1)), number + 1)
    return x


def nearest(
    offset: float, call: Call, input: Array, output_size: Sequence[int] | None, scale_factors: Sequence[float] | None
) -> Array:
    x = input
    for number, axis in _axes(call, x, False, scale_factors).items():
        places = np.minimum(((axis.outputs + offset) * axis.step).astype(np.int32), axis.size - 1)
        times = len(places) // axis.size
        repeats = np.array_equal(places, np.arange(axis.size).repeat(times))  # whose gradient needs no scatter
        x = jnp.repeat(x, times, number) if repeats else take(x, jnp.asarray(places), number)
    return x


def _within(position: Array, size: int, padding_mode: int, aligned: bool) -> Array:
    """Where the padding's value comes from. A position at the very edge has no gradient."""
    if padding_mode == _ZEROS:
        return position
    low, span = (0, size - 1) if aligned else (-0.5, size)
    if padding_mode == _REFLECTION and span:
        folded = jnp.abs(position - low) % (2 * span)
        position = low + jnp.where(folded < span, folded, 2 * span - folded)
    return jnp.where(position <= 0, 0, jnp.where(position >= size - 1, size - 1, position))


def _point_taps(position: Array, size: int, mode: int, padding_mode: int, aligned: bool) -> list[tuple[Array, Array]]:
    """The places and weights along one axis, for points at these positions."""
    within = partial(_within, size=size, padding_mode=padding_mode, aligned=aligned)
    if mode == _NEAREST:
        return [(jnp.round(within(position)), jnp.ones_like(position))]
    position = within(position) if mode == _BILINEAR else position
    first = jnp.floor(position)
    part = position - first
    if mode == _BILINEAR:
        return [(first, 1 - part), (first + 1, part)]
    distances = {-1: 1 + part, 0: part, 1: 1 - part, 2: 2 - part}
    return [(within(first + tap), jnp.asarray(_cubic(each, tap in (-1, 2)))) for tap, each in distances.items()]


def grid_sample(
    call: Call, input: Array, grid: Array, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Array:
    """The grid's last axis has a coordinate in [-1, 1] for each of the image's axes, the last axis first."""
    sizes, taps = input.shape[2:], []
    for size, coordinate in zip(sizes, reversed(jnp.unstack(widen(grid), axis=-1)), strict=True):
        position = (coordinate + 1) * ((size - 1) / 2) if align_corners else (coordinate + 1) * (size / 2) - 0.5
        taps.append(_point_taps(position, size, interpolation_mode, padding_mode, align_corners))
    pixels = jnp.moveaxis(widen(input), 1, -1)
    images = lax.broadcasted_iota(jnp.int32, grid.shape[:-1], 0)
    corners = list(itertools.product(*taps))
    places = [jnp.stack([corner[axis][0] for corner in corners]).astype(jnp.int32) for axis in range(len(sizes))]
    weights = jnp.stack([math.prod(weight for _, weight in corner) for corner in corners])
    values = pixels.at[images, *places].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return jnp.moveaxis(jnp.sum(values * weights[..., None], 0, wide(call.dtype)), -1, 1)


RULES: dict[str, Rule] = {
    "aten._upsample_bicubic2d_aa.vec": partial(interpolate, partial(_antialiased_taps, 2)),
    "aten._upsample_bilinear2d_aa.vec": partial(interpolate, partial(_antialiased_taps, 1)),
    "aten._upsample_nearest_exact1d.vec": partial(nearest, 0.5),
    "aten._upsample_nearest_exact2d.vec": partial(nearest, 0.5),
    "aten._upsample_nearest_exact3d.vec": partial(nearest, 0.5),
    "aten.grid_sampler_2d.default": grid_sample,
    "aten.grid_sampler_3d.default": grid_sample,
    "aten.upsample_bicubic2d.vec": partial(interpolate, _cubic_taps),
    "aten.upsample_bilinear2d.vec": partial(interpolate, _linear_taps),
    "aten.upsample_linear1d.vec": partial(interpolate, _linear_taps),
    "aten.upsample_nearest1d.vec": partial(nearest, 0),
    "aten.upsample_nearest2d.vec": partial(nearest, 0),
    "aten.upsample_nearest3d.vec": partial(nearest, 0),
    "aten.upsample_trilinear3d.vec": partial(interpolate, _linear_taps),
}
