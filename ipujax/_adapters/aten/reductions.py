"""Sums, extremes, spreads and norms over some axes, and running ones along an axis."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from ipujax._adapters.aten.calls import Call, Rule
from ipujax._adapters.aten.elementwise import absolute
from ipujax._adapters.aten.operands import Dims, Scalar, axes_of, cast, wide, widen


def _accumulation(function: Callable[..., Array]) -> Rule:
    """A reduction in the result's type, or in float32 if that has 16 bits."""

    def rule(call: Call, self: Array, dim: Dims = None, keepdim: bool = False) -> Array:
        return function(widen(cast(self, call.dtype)), axes_of(self, dim), keepdims=keepdim)

    return rule


def _truth(function: Callable[..., Array]) -> Rule:
    def rule(call: Call, self: Array, dim: Dims = None, keepdim: bool = False) -> Array:
        axes = () if isinstance(dim, list | tuple) and not dim else axes_of(self, dim)  # here alone, [] is no axis
        return function(self, axes, keepdims=keepdim)

    return rule


def _running(function: Callable[[Array, int], Array]) -> Rule:
    def rule(call: Call, self: Array, dim: int) -> Array:
        x = widen(cast(self, call.dtype))
        return function(x, dim % x.ndim) if x.ndim else x

    return rule


def root(x: Array, degree: float = 2) -> Array:
    """A root with no gradient at zero, as PyTorch's norms and deviations have."""
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, lax.sqrt(safe) if degree == 2 else safe ** (1 / degree))


def norm(x: Array, order: Scalar, axes: tuple[int, ...], keepdims: bool = False) -> Array:
    """The vector norm of any order."""
    if order == 2 and x.dtype.kind != "c":
        return root(jnp.sum(lax.square(x), axes, keepdims=keepdims))
    sizes = absolute(x)
    if math.isinf(order):
        return (jnp.max if order > 0 else jnp.min)(sizes, axes, keepdims=keepdims)
    if order in (0, 1):
        return jnp.sum(sizes if order else cast(sizes != 0, sizes.dtype), axes, keepdims=keepdims)
    powers = jnp.where(sizes == 0, 0 if order > 0 else math.inf, jnp.where(sizes == 0, 1, sizes) ** order)
    return root(jnp.sum(powers, axes, keepdims=keepdims), order)


def vector_norm(call: Call, self: Array, ord: Scalar = 2, dim: Dims = None, keepdim: bool = False) -> Array:
    x = self if self.dtype.kind == "c" else cast(self, wide(call.dtype))
    return norm(x, ord, axes_of(self, dim), keepdim)


def var(call: Call, self: Array, dim: Dims = None, *, correction: Scalar | None = None, keepdim: bool = False) -> Array:
    x, axes = widen(self), axes_of(self, dim)
    count = math.prod(x.shape[axis] for axis in axes)
    # Measured from one of the elements, equal ones have a variance of exactly zero, however their mean rounds.
    first = tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))
    x = x - lax.stop_gradient(x[first])
    centred = x - jnp.mean(x, axes, keepdims=True)
    squares = jnp.sum((centred * jnp.conj(centred)).real, axes, keepdims=keepdim)
    return squares / max(count - (1 if correction is None else correction), 0)


def var_by_bias(call: Call, self: Array, dim: Dims, unbiased: bool = True, keepdim: bool = False) -> Array:
    return var(call, self, dim, correction=int(unbiased), keepdim=keepdim)


def std(call: Call, self: Array, dim: Dims = None, *, correction: Scalar | None = None, keepdim: bool = False) -> Array:
    return root(var(call, self, dim, correction=correction, keepdim=keepdim))


def _with_mean(spread: Callable[..., Array]) -> Rule:
    def rule(
        call: Call, self: Array, dim: Dims = None, *, correction: Scalar | None = None, keepdim: bool = False
    ) -> tuple[Array, Array]:
        mean = jnp.mean(widen(self), axes_of(self, dim), keepdims=keepdim)
        return spread(call, self, dim, correction=correction, keepdim=keepdim), mean

    return rule


def _logsumexp(x: Array, axes: tuple[int, ...], keepdims: bool) -> Array:
    largest = jnp.max(lax.stop_gradient(x), axes, keepdims=True, initial=-math.inf)
    largest = jnp.where(jnp.isinf(largest), 0, largest)
    result = lax.log(jnp.sum(lax.exp(x - largest), axes, keepdims=True)) + largest
    return result if keepdims else jnp.squeeze(result, axes)


RULES: dict[str, Rule] = {
    "aten._is_all_true.default": _truth(jnp.all),
    "aten._is_any_true.default": _truth(jnp.any),
    "aten.all.default": _truth(jnp.all),
    "aten.all.dim": _truth(jnp.all),
    "aten.all.dims": _truth(jnp.all),
    "aten.amax.default": _accumulation(jnp.max),
    "aten.amin.default": _accumulation(jnp.min),
    "aten.any.default": _truth(jnp.any),
    "aten.any.dim": _truth(jnp.any),
    "aten.any.dims": _truth(jnp.any),
    "aten.cumprod.default": _running(lax.cumprod),
    "aten.cumsum.default": _running(lax.cumsum),
    "aten.linalg_vector_norm.default": vector_norm,
    "aten.logcumsumexp.default": _running(lax.cumlogsumexp),
    "aten.logsumexp.default": _accumulation(_logsumexp),
    "aten.max.default": _accumulation(jnp.max),
    "aten.mean.default": _accumulation(jnp.mean),
    "aten.mean.dim": _accumulation(jnp.mean),
    "aten.min.default": _accumulation(jnp.min),
    "aten.prod.default": _accumulation(jnp.prod),
    "aten.prod.dim_int": _accumulation(jnp.prod),
    "aten.std.correction": std,
    "aten.std_mean.correction": _with_mean(std),
    "aten.sum.default": _accumulation(partial(jnp.sum, promote_integers=False)),
    "aten.sum.dim_IntList": _accumulation(partial(jnp.sum, promote_integers=False)),
    "aten.var.correction": var,
    "aten.var.dim": var_by_bias,
    "aten.var_mean.correction": _with_mean(var),
}
