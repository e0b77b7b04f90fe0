"""Writing by index or by mask. An index that is out of range, which PyTorch refuses, makes the whole result NaN."""

import math

import jax.numpy as jnp
from jax import Array, lax

from ipujax._adapters.aten.calls import Call, Rule, UnsupportedArguments
from ipujax._adapters.aten.indexing import Indices, is_mask, subscript
from ipujax._adapters.aten.operands import Operand, cast, is_inexact, nan_unless, with_gradient_of

Places = tuple[Array | slice, ...]


def _overwrite(x: Array, places: Places, values: Array) -> Array:
    """Of several values for one place, one is kept, but in PyTorch each of them gets that place's gradient."""
    if not is_inexact(x.dtype):
        return x.at[places].set(values)
    written = lax.stop_gradient(x).at[places].set(lax.stop_gradient(values))
    untouched = jnp.ones(x.shape, bool).at[places].set(False)
    return with_gradient_of(written, jnp.where(untouched, x, 0).at[places].add(values))


def _add(x: Array, places: Places, values: Array) -> Array:
    return x.at[places].max(values) if x.dtype == bool else x.at[places].add(values)


def _multiply(x: Array, places: Places, values: Array) -> Array:
    """JAX cannot differentiate this where places repeat. A factor's gradient is the product of the others."""
    if not is_inexact(x.dtype):
        return x.at[places].multiply(values)
    start, factors = lax.stop_gradient((x, values))
    zeros = (start == 0).astype(int).at[places].add((factors == 0).astype(int))
    start_or_one, factors_or_one = (jnp.where(each == 0, 1, each) for each in (start, factors))
    rest = start_or_one.at[places].multiply(factors_or_one)
    of_start = jnp.where(zeros == (start == 0), rest / start_or_one, 0)
    of_factors = jnp.where(zeros[places] == (factors == 0), rest[places] / factors_or_one, 0)
    return with_gradient_of(start.at[places].multiply(factors), (x * of_start).at[places].add(values * of_factors))


def _extreme(x: Array, start: Array, places: Places, values: Array, largest: bool) -> Array:
    """Equal extremes share the gradient. PyTorch counts an equal element of `x` even if `start` leaves it out."""
    target, fixed = lax.stop_gradient(start).at[places], lax.stop_gradient(values)
    result = target.max(fixed) if largest else target.min(fixed)
    if not is_inexact(x.dtype):
        return result
    winners = values == result[places]
    count = cast(x == result, x.dtype).at[places].add(cast(winners, x.dtype))
    total = jnp.where(x == result, start, 0).at[places].add(jnp.where(winners, values, 0))
    return with_gradient_of(result, total / count)


def _reduce(x: Array, places: Places, values: Array, reduce: str, include_self: bool) -> Array:
    counts = jnp.zeros(x.shape, int).at[places].add(1)
    start = x
    if not include_self:
        neutral = {"prod": 1, "amax": -math.inf, "amin": math.inf}.get(reduce, 0)
        if math.isinf(neutral) and not is_inexact(x.dtype):
            neutral = jnp.max(values) if neutral > 0 else jnp.min(values)  # type: ignore[assignment]
        start = jnp.where(counts > 0, cast(neutral, x.dtype), x)
    if reduce in ("amax", "amin"):
        return _extreme(x, start, places, values, reduce == "amax")
    if reduce == "prod":
        return _multiply(start, places, values)
    total = _add(start, places, values)
    if reduce == "sum":
        return total
    counts = jnp.maximum(counts + include_self, 1)
    return total / counts if is_inexact(x.dtype) else total // counts


def _in_range(index: Array, size: int, lowest: int = 0) -> Array:
    return jnp.all((index >= lowest) & (index < size))


def _scatter(self: Array, dim: int, index: Array, src: Operand, reduce: str | None, include_self: bool = True) -> Array:
    if not index.size:
        return self
    x, index = jnp.atleast_1d(self, index)
    places = list(jnp.indices(index.shape, index.dtype, sparse=True))
    places[dim] = index
    values = cast(src, x.dtype)
    values = values[tuple(map(slice, index.shape))] if values.ndim else jnp.broadcast_to(values, index.shape)
    if reduce is None:
        result = _overwrite(x, tuple(places), values)
    else:
        result = _reduce(x, tuple(places), values, reduce, include_self)
    return nan_unless(_in_range(index, x.shape[dim]), result).reshape(self.shape)


_LEGACY_NAMES = {None: None, "add": "sum", "multiply": "prod"}


def scatter(call: Call, self: Array, dim: int, index: Array, src: Operand, *, reduce: str | None = None) -> Array:
    return _scatter(self, dim, index, src, _LEGACY_NAMES[reduce])


def scatter_value(call: Call, self: Array, dim: int, index: Array, value: Operand, reduce: str | None = None) -> Array:
    return _scatter(self, dim, index, value, _LEGACY_NAMES[reduce])


def scatter_reduce(
    call: Call, self: Array, dim: int, index: Array, src: Array, reduce: str = "sum", *, include_self: bool = True
) -> Array:
    return _scatter(self, dim, index, src, reduce, include_self)


def index_reduce(
    call: Call, self: Array, dim: int, index: Array, source: Array, reduce: str, *, include_self: bool = True
) -> Array:
    x, index, source = jnp.atleast_1d(self, index, source)
    result = _reduce(x, (*[slice(None)] * (dim % x.ndim), index), source, reduce, include_self)
    return nan_unless(_in_range(index, x.shape[dim]), result).reshape(self.shape)


def index_add(call: Call, self: Array, dim: int, index: Array, source: Array, *, alpha: float = 1) -> Array:
    return index_reduce(call, self, dim, index, source if alpha == 1 else source * cast(alpha, source.dtype), "sum")


def _put_by_mask(x: Array, axis: int, mask: Array, values: Array, accumulate: bool) -> Array:
    """`x[:, ..., mask] = values`, where the mask starts at `axis`. The values are one for all, or one for each."""
    before, after = x.shape[:axis], x.shape[axis + mask.ndim :]
    rank = len(before) + 1 + len(after)
    values = values.reshape(((1,) * rank + values.shape)[-rank:])
    flat, chosen, count = x.reshape(*before, mask.size, *after), mask.ravel().astype(bool), values.shape[axis]
    if not count:
        return nan_unless(~jnp.any(chosen), x)
    if count > 1:
        values = jnp.take(values, jnp.cumsum(chosen) - 1, axis, mode="clip")
    chosen = chosen.reshape(-1, *[1] * len(after))
    result = jnp.where(chosen, flat + values if accumulate else values, flat).reshape(x.shape)
    return result if count == 1 else nan_unless(jnp.sum(chosen) == count, result)


def index_put(call: Call, self: Array, indices: Indices, values: Array, accumulate: bool = False) -> Array:
    values = cast(values, self.dtype)
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(map(is_mask, indices)):
        if len(given) > 1:
            raise UnsupportedArguments(
                "A mask cannot be combined with another index tensor in an assignment. Make one mask of them."
            )
        [(axis, mask)] = given.items()
        return _put_by_mask(self, axis, mask, values, accumulate)
    result = (_add if accumulate else _overwrite)(self, subscript(indices), values)
    valid = [_in_range(index, self.shape[axis], -self.shape[axis]) for axis, index in given.items()]
    return nan_unless(jnp.all(jnp.stack(valid)), result)


def masked_scatter(call: Call, self: Array, mask: Array, source: Array) -> Array:
    chosen = jnp.broadcast_to(mask, call.shape)
    if not source.size:
        return nan_unless(~jnp.any(chosen), jnp.broadcast_to(self, call.shape))
    return jnp.where(chosen, jnp.take(source.ravel(), jnp.cumsum(chosen).reshape(call.shape) - 1, mode="fill"), self)


RULES: dict[str, Rule] = {
    "aten.index_add.default": index_add,
    "aten.index_put.default": index_put,
    "aten.index_reduce.default": index_reduce,
    "aten.masked_scatter.default": masked_scatter,
    "aten.scatter.reduce": scatter,
    "aten.scatter.src": scatter,
    "aten.scatter.value": scatter_value,
    "aten.scatter.value_reduce": scatter_value,
    "aten.scatter_add.default": scatter_reduce,
    "aten.scatter_reduce.two": scatter_reduce,
}
