"""Sorting, searching, and picking elements by their order. NaN counts as the largest, and the first of equals wins."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipujax._adapters.aten.calls import Call, Rule
from ipujax._adapters.aten.operands import Operand, Scalar, cast, common_type, is_inexact, widen, with_gradient_of

Picked = tuple[Array, Array]  # values, and their indices


def _pick(call: Call, self: Array, dim: int, choose: Callable[[Array, int], Array]) -> Picked:
    """The elements at the indices that `choose` gives for the tensor and an axis. Only those get a gradient."""
    x = jnp.atleast_1d(self)
    indices = choose(lax.stop_gradient(x), dim % x.ndim)
    return jnp.take_along_axis(x, indices, dim, mode="clip").reshape(call.shape), indices.reshape(call.shape)


def _extreme(function: Callable[..., Array]) -> Rule:
    def rule(call: Call, self: Array, dim: int, keepdim: bool = False) -> Picked:
        return _pick(call, self, dim, lambda x, axis: function(x, axis, keepdims=True))

    return rule


def _position(function: Callable[..., Array]) -> Rule:
    def rule(call: Call, self: Array, dim: int | None = None, keepdim: bool = False) -> Array:
        return function(jnp.atleast_1d(self), dim).reshape(call.shape)

    return rule


def _running_extreme(function: Callable[[Array, int], Array]) -> Rule:
    def latest(x: Array, axis: int) -> Array:
        """Here it is the last of equals that wins."""
        x = x.astype(int) if x.dtype == bool else x
        leads = (x == function(x, axis)) | (x != x)
        return lax.cummax(jnp.where(leads, lax.broadcasted_iota(jnp.int32, x.shape, axis), 0), axis)

    return lambda call, self, dim: _pick(call, self, dim, latest)


def sort(call: Call, self: Array, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Picked:
    return _pick(call, self, dim, lambda x, axis: jnp.argsort(x, axis, stable=True, descending=descending))


def topk(call: Call, self: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Picked:
    def choose(x: Array, axis: int) -> Array:
        if not largest:
            return lax.slice_in_dim(jnp.argsort(x, axis), 0, k, axis=axis)
        if is_inexact(x.dtype):
            x = jnp.where(x != x, math.nan, x)  # XLA would put a NaN with its sign bit set last
        return jnp.moveaxis(lax.top_k(jnp.moveaxis(x, axis, -1), k)[1], -1, axis)

    return _pick(call, self, dim, choose)


def kthvalue(call: Call, self: Array, k: int, dim: int = -1, keepdim: bool = False) -> Picked:
    return _pick(call, self, dim, lambda x, axis: lax.index_in_dim(jnp.argsort(x, axis), k - 1, axis))


def _middle(x: Array, axis: int) -> Array:
    """The lower of two middle elements, or else the first NaN."""
    middle = lax.index_in_dim(jnp.argsort(x, axis), (x.shape[axis] - 1) // 2, axis)
    return jnp.where(jnp.any(x != x, axis, keepdims=True), jnp.argmax(x != x, axis, keepdims=True), middle)


def _middle_number(x: Array, axis: int) -> Array:
    count = jnp.sum(x == x, axis, keepdims=True)
    return jnp.take_along_axis(jnp.argsort(x, axis), jnp.maximum(count - 1, 0) // 2, axis)


def median_of_all(middle: Callable[[Array, int], Array], call: Call, self: Array) -> Array:
    """The elements that equal the median share its gradient."""
    median, _ = _pick(call, self.ravel(), 0, middle)
    return with_gradient_of(median, jnp.mean(self, where=self == median)) if is_inexact(self.dtype) else median


def searchsorted(
    call: Call,
    sorted_sequence: Array,
    self: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    if 0 in call.shape:
        return jnp.zeros(call.shape, call.dtype)
    dtype = jnp.result_type(sorted_sequence, self) if jnp.ndim(self) else common_type(sorted_sequence, self)
    rows = sorted_sequence if sorter is None else jnp.take_along_axis(sorted_sequence, sorter, -1)
    rows = cast(rows, dtype).reshape(math.prod(rows.shape[:-1]), rows.shape[-1])
    search = jax.vmap(lambda row, values: jnp.searchsorted(row, values, side or ("right" if right else "left")))
    return search(rows, cast(self, dtype).reshape(len(rows), -1)).reshape(call.shape)


def bucketize(call: Call, self: Array, boundaries: Array, *, out_int32: bool = False, right: bool = False) -> Array:
    return searchsorted(call, boundaries, self, right=right)


def histc(call: Call, self: Array, bins: int = 100, min: Scalar = 0, max: Scalar = 0) -> Array:
    x = widen(lax.stop_gradient(self)).ravel()
    low, high = (jnp.min(x), jnp.max(x)) if min == max and x.size else (jnp.asarray(min), jnp.asarray(max))
    low, high = jnp.where(low == high, low - 1, low), jnp.where(low == high, high + 1, high)
    # Multiplying before dividing puts whole numbers in exactly their bins.
    bin_of = jnp.minimum(((x - low) * bins // (high - low)).astype(int), bins - 1)
    return jnp.zeros(bins, int).at[jnp.where((x >= low) & (x <= high), bin_of, bins)].add(1, mode="drop")


RULES: dict[str, Rule] = {
    "aten.argmax.default": _position(jnp.argmax),
    "aten.argmin.default": _position(jnp.argmin),
    "aten.bucketize.Tensor": bucketize,
    "aten.cummax.default": _running_extreme(lax.cummax),
    "aten.cummin.default": _running_extreme(lax.cummin),
    "aten.histc.default": histc,
    "aten.kthvalue.default": kthvalue,
    "aten.max.dim": _extreme(jnp.argmax),
    "aten.median.default": partial(median_of_all, _middle),
    "aten.median.dim": lambda call, self, dim, keepdim=False: _pick(call, self, dim, _middle),
    "aten.min.dim": _extreme(jnp.argmin),
    "aten.nanmedian.default": partial(median_of_all, _middle_number),
    "aten.nanmedian.dim": lambda call, self, dim, keepdim=False: _pick(call, self, dim, _middle_number),
    "aten.searchsorted.Scalar": searchsorted,
    "aten.searchsorted.Tensor": searchsorted,
    "aten.sort.default": sort,
    "aten.sort.stable": sort,
    "aten.topk.default": topk,
}
