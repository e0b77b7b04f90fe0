"""PyTorch's conventions for types, Python numbers and dimensions, and two ways to give a value its gradient."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipujax._adapters.aten.calls import UnsupportedArguments

Scalar = bool | int | float
Operand = Array | Scalar  # a schema's Tensor may arrive as a Python number
Dims = int | Sequence[int] | None

_FLOAT32 = np.dtype(np.float32)
_SIXTEEN_BIT = (np.dtype(np.float16), np.dtype(jnp.bfloat16))
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_NUMBERS = (bool, int, float, complex)


def is_inexact(dtype: np.dtype) -> bool:
    return dtype.kind not in "biu"


def wide(dtype: np.dtype) -> np.dtype:
    """The type that PyTorch computes in, for a result of this type."""
    return _FLOAT32 if dtype in _SIXTEEN_BIT else dtype


def widen(x: Array) -> Array:
    return cast(x, wide(x.dtype))


def cast(x: Operand, dtype: np.dtype) -> Array:
    """An array of that type. A number too large for 32 bits, such as `iinfo(int64).max`, becomes the largest that fits.

    Such numbers stand for "no limit" in fills, bounds and comparisons, and are there because JAX has narrowed the type.
    """
    if not isinstance(x, _NUMBERS):
        if x.dtype == dtype:
            return x
        return (x.real if x.dtype.kind == "c" and dtype.kind not in "bc" else x).astype(dtype)
    if dtype == np.int32:
        x = min(max(x, -(2**31)), 2**31 - 1)
    elif dtype == _FLOAT32 and math.isfinite(x):
        x = min(max(x, -_LARGEST_FLOAT32), _LARGEST_FLOAT32)
    with np.errstate(over="ignore"):
        # A NumPy scalar becomes a literal of the trace, where a JAX array would be a constant on a device.
        return np.asarray(x).astype(dtype)  # type: ignore[return-value]


def cast_exactly(x: Operand, dtype: np.dtype) -> Array:
    """`cast` for arithmetic, where another integer would give another answer."""
    if isinstance(x, int) and dtype == np.int32 and not -(2**31) <= x < 2**31:
        raise UnsupportedArguments(f"{x} does not fit JAX's 32-bit integers. Set JAX_ENABLE_X64=1 for 64-bit ones.")
    return cast(x, dtype)


def common_type(*operands: Operand) -> np.dtype:
    """`torch.result_type`: within the highest kind, a tensor outranks a 0-d tensor, which outranks a number."""

    def rank(x: Operand) -> tuple[int, int]:
        kind = {"b": 0, "i": 1, "u": 1, "c": 3}.get(jnp.result_type(x).kind, 2)
        return kind, 0 if isinstance(x, _NUMBERS) else 1 + (x.ndim > 0)

    highest = max(map(rank, operands))
    return jnp.result_type(*(x for x in operands if rank(x) == highest))


def axes_of(x: Array, dim: Dims) -> tuple[int, ...]:
    """The axes that a reduction's `dim` names. None or an empty list is all of them, and a 0-d tensor has none."""
    dims = [dim] if isinstance(dim, int) else dim
    return tuple(each % x.ndim for each in dims) if dims and x.ndim else tuple(range(x.ndim))


def per_axis(values: int | Sequence[int], count: int) -> tuple[int, ...]:
    """A size, stride or padding for each of `count` axes, where one may have been given for all."""
    values = (values,) if isinstance(values, int) else tuple(values)
    return values * count if len(values) == 1 else values


def along(vector: Array | np.ndarray, axis: int, ndim: int) -> Array:
    """The vector, shaped to broadcast along one axis of an array."""
    return lax.broadcast_in_dim(vector, [len(vector) if each == axis else 1 for each in range(ndim)], [axis])


def nan_unless(valid: Array, x: Array) -> Array:
    """Marks what PyTorch would have refused, since compiled code cannot raise. Integers get their lowest value."""
    if is_inexact(x.dtype):
        return x * jnp.where(
            valid, cast(1, x.dtype), cast(math.nan, x.dtype)
        )  # a product, so the gradient shows it too
    return jnp.where(valid, x, False if x.dtype == bool else cast(jnp.iinfo(x.dtype).min, x.dtype))


def constant_where(condition: Array, x: Array) -> Array:
    """`x`, with no gradient where the condition holds."""
    return jnp.where(condition, lax.stop_gradient(x), x)


@jax.custom_jvp
def with_gradient_of(value: Array, stand_in: Array) -> Array:
    """`value`, differentiated as if it were `stand_in`, whose own value is never used."""
    return value


@with_gradient_of.defjvp
def _stand_in_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return with_gradient_of(*primals), tangents[1]
