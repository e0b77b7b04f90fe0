"""Maximum and average pools over the last one, two or three axes."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipujax._adapters.aten.calls import Call, Rule
from ipujax._adapters.aten.indexing import take
from ipujax._adapters.aten.operands import along, cast, is_inexact, per_axis, widen

Sizes = int | Sequence[int]


class _Sweep(NamedTuple):
    """How a window moves along one axis of `size` elements, to `count` places. The count accounts for `ceil_mode`."""

    size: int
    count: int  # type: ignore[assignment]
    kernel: int
    stride: int
    padding: int
    dilation: int

    def places(self) -> np.ndarray:
        """[count, kernel], some of them in the padding."""
        return np.arange(self.count)[:, None] * self.stride - self.padding + np.arange(self.kernel) * self.dilation

    def inside(self, margin: int = 0) -> np.ndarray:
        return (self.places() >= -margin) & (self.places() < self.size + margin)

    def margins(self) -> tuple[int, int]:
        reach = int(self.places()[-1, -1]) + 1 - self.size
        return self.padding, max(reach, 0)


def _sweeps(rank: int, x: Array, shape: Sequence[int], kernel: Sizes, stride: Sizes, *others: Sizes) -> list[_Sweep]:
    settings = (per_axis(each, rank) for each in (kernel, stride or kernel, *others))
    return [_Sweep(*each) for each in zip(x.shape[-rank:], shape[-rank:], *settings, strict=True)]


def _window(x: Array, sweeps: Sequence[_Sweep]) -> tuple[list[int], list[int], list[tuple[int, int]]]:
    """The sizes, strides and padding for `lax.reduce_window`."""
    sweeps = [*[_Sweep(1, 1, 1, 1, 0, 1)] * (x.ndim - len(sweeps)), *sweeps]
    return [each.kernel for each in sweeps], [each.stride for each in sweeps], [each.margins() for each in sweeps]


def _largest(x: Array, windows: Sequence[np.ndarray]) -> tuple[Array, Array]:
    """Each window's first largest element and its flat index. An axis's windows are a table of places, one to a row.

    It takes one axis at a time, from the last, which finds the first in row-major order.
    """
    sizes = x.shape[-len(windows) :]
    indices = jnp.broadcast_to(jnp.arange(math.prod(sizes)).reshape(sizes), x.shape)
    for axis, places in zip(range(x.ndim - 1, -1, -1), reversed(windows), strict=False):
        x, indices = (take(each, jnp.asarray(places), axis) for each in (x, indices))
        best = jnp.argmax(x, axis + 1, keepdims=True)
        x, indices = (jnp.take_along_axis(each, best, axis + 1).squeeze(axis + 1) for each in (x, indices))
    return x, indices


def max_pool_with_indices(
    rank: int,
    call: Call,
    self: Array,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    windows = []
    for sweep in _sweeps(rank, self, call.shape, kernel_size, stride, padding, dilation):
        # A place in the padding repeats the window's first real one.
        places, inside = sweep.places(), sweep.inside()
        windows.append(np.where(inside, places, np.take_along_axis(places, inside.argmax(1)[:, None], 1)))
    return _largest(self, windows)


def max_pool(
    rank: int,
    call: Call,
    self: Array,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Array:
    if max(per_axis(dilation, rank)) > 1 or not is_inexact(self.dtype):  # JAX cannot differentiate a dilated window
        return max_pool_with_indices(rank, call, self, kernel_size, stride, padding, dilation)[0]
    sweeps = _sweeps(rank, self, call.shape, kernel_size, stride, padding, dilation)
    return lax.reduce_window(self, -math.inf, lax.max, *_window(self, sweeps))


def max_pool_backward(
    call: Call,
    grad_output: Array,
    self: Array,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    indices: Array,
) -> Array:
    """The indices say all that the window's settings could."""
    planes = math.prod(self.shape[:-2])
    places = jnp.zeros_like(self).reshape(planes, -1).at[jnp.arange(planes)[:, None], indices.reshape(planes, -1)]
    return places.add(grad_output.reshape(planes, -1)).reshape(self.shape)


def avg_pool(
    rank: int,
    call: Call,
    self: Array,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    sweeps = _sweeps(rank, self, call.shape, kernel_size, stride, padding, 1)
    x = widen(self)
    totals = lax.reduce_window(x, cast(0, x.dtype), lax.add, *_window(x, sweeps))
    if divisor_override:
        return totals / divisor_override
    counts = math.prod(np.ix_(*(each.inside(each.padding * count_include_pad).sum(1) for each in sweeps)))
    return totals / (int(np.max(counts)) if np.ptp(counts) == 0 else np.asarray(counts, x.dtype))


def _adaptive_windows(size: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each window's places and length. A shorter window repeats its last place."""
    starts, ends = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
    return np.minimum(starts[:, None] + np.arange(max(ends - starts)), ends[:, None] - 1), ends - starts


def adaptive_avg_pool(rank: int, call: Call, self: Array, output_size: Sizes) -> Array:
    x = widen(self)
    if set(call.shape[-rank:]) == {1}:
        return jnp.mean(x, range(x.ndim - rank, x.ndim), keepdims=True)
    for axis in range(x.ndim - rank, x.ndim):
        size, count = x.shape[axis], call.shape[axis]
        if size % count == 0:
            x = x.reshape(*x.shape[:axis], count, size // count, *x.shape[axis + 1 :]).mean(axis + 1)
        else:
            places, lengths = _adaptive_windows(size, count)
            real = np.expand_dims(np.arange(places.shape[1]) < lengths[:, None], tuple(range(2, x.ndim - axis + 1)))
            totals = jnp.sum(take(x, jnp.asarray(places), axis), axis + 1, where=real)
            x = totals / along(lengths.astype(x.dtype), axis, x.ndim)
    return x


def adaptive_max_pool(rank: int, call: Call, self: Array, output_size: Sizes) -> tuple[Array, Array]:
    sizes = zip(self.shape[-rank:], call.shape[-rank:], strict=True)
    return _largest(self, [_adaptive_windows(*each)[0] for each in sizes])


def _call_giving(call: Call, result: Array) -> Call:
    return call._replace(results=[jax.ShapeDtypeStruct(result.shape, result.dtype)])


def avg_pool_backward(
    call: Call,
    grad_output: Array,
    self: Array,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Array:
    settings = kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    _, backward = jax.vjp(lambda x: avg_pool(2, _call_giving(call, grad_output), x, *settings), self)
    return backward(widen(grad_output))[0]


def adaptive_avg_pool_backward(call: Call, grad_output: Array, self: Array) -> Array:
    _, backward = jax.vjp(lambda x: adaptive_avg_pool(2, _call_giving(call, grad_output), x, ()), self)
    return backward(widen(grad_output))[0]


RULES: dict[str, Rule] = {
    "aten._adaptive_avg_pool2d.default": partial(adaptive_avg_pool, 2),
    "aten._adaptive_avg_pool2d_backward.default": adaptive_avg_pool_backward,
    "aten._adaptive_avg_pool3d.default": partial(adaptive_avg_pool, 3),
    "aten.adaptive_avg_pool1d.default": partial(adaptive_avg_pool, 1),
    "aten.adaptive_avg_pool2d.default": partial(adaptive_avg_pool, 2),
    "aten.adaptive_avg_pool3d.default": partial(adaptive_avg_pool, 3),
    "aten.adaptive_max_pool2d.default": partial(adaptive_max_pool, 2),
    "aten.adaptive_max_pool3d.default": partial(adaptive_max_pool, 3),
    "aten.avg_pool1d.default": partial(avg_pool, 1),
    "aten.avg_pool2d.default": partial(avg_pool, 2),
    "aten.avg_pool2d_backward.default": avg_pool_backward,
    "aten.avg_pool3d.default": partial(avg_pool, 3),
    "aten.max_pool1d.default": partial(max_pool, 1),
    "aten.max_pool2d.default": partial(max_pool, 2),
    "aten.max_pool2d_with_indices.default": partial(max_pool_with_indices, 2),
    "aten.max_pool2d_with_indices_backward.default": max_pool_backward,
    "aten.max_pool3d.default": partial(max_pool, 3),
    "aten.max_pool3d_with_indices.default": partial(max_pool_with_indices, 3),
}
