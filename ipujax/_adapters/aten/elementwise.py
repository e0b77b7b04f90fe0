"""Arithmetic, comparisons and mathematical functions, element by element."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from ipujax._adapters.aten.calls import Call, Rule
from ipujax._adapters.aten.operands import (
    Operand,
    Scalar,
    cast,
    cast_exactly,
    common_type,
    constant_where,
    is_inexact,
    wide,
)

Unary = Callable[[Array], Array]
Binary = Callable[[Array, Array], Array]


def _function(function: Unary) -> Rule:
    """A rule that works in the result's type, so that integers become floats first."""

    def rule(call: Call, self: Array) -> Array:
        return function(cast(self, wide(call.dtype)))

    return rule


def _as_given(function: Unary) -> Rule:
    return lambda call, self: function(self)


def _rounding(function: Unary) -> Rule:
    return lambda call, self: function(self) if is_inexact(self.dtype) else self


def _arithmetic(function: Binary) -> Rule:
    return lambda call, self, other: function(cast_exactly(self, call.dtype), cast_exactly(other, call.dtype))


def _comparison(function: Binary) -> Rule:
    def rule(call: Call, self: Array, other: Operand) -> Array:
        dtype = common_type(self, other)
        return function(cast(self, dtype), cast(other, dtype))

    return rule


def _logical(function: Binary) -> Rule:
    return lambda call, self, other: function(self, other)


def _scaled(call: Call, x: Operand, alpha: Scalar) -> Array:
    x = cast_exactly(x, call.dtype)
    return x if alpha == 1 else jnp.multiply(x, cast_exactly(alpha, call.dtype))


def add(call: Call, self: Operand, other: Operand, alpha: Scalar = 1) -> Array:
    return jnp.add(cast_exactly(self, call.dtype), _scaled(call, other, alpha))


def sub(call: Call, self: Operand, other: Operand, alpha: Scalar = 1) -> Array:
    return jnp.subtract(cast_exactly(self, call.dtype), _scaled(call, other, alpha))


def _factors(call: Call, self: Operand, other: Operand) -> tuple[Array, Array]:
    """A single number is not rounded to 16 bits before it multiplies or divides a 16-bit tensor."""
    dtype = call.dtype if getattr(other, "ndim", 0) else wide(call.dtype)
    return cast_exactly(self, dtype), cast_exactly(other, dtype)


def mul(call: Call, self: Operand, other: Operand) -> Array:
    return jnp.multiply(*_factors(call, self, other))


def div(call: Call, self: Operand, other: Operand, *, rounding_mode: str | None = None) -> Array:
    x, y = _factors(call, self, other)
    if rounding_mode is None:
        return jnp.true_divide(x, y)
    if not is_inexact(call.dtype):
        return jnp.floor_divide(x, y) if rounding_mode == "floor" else lax.div(*jnp.broadcast_arrays(x, y))
    x, y = lax.stop_gradient((x, y))
    quotient = jnp.true_divide(x, y)
    return jnp.where(y == 0, quotient, jnp.floor_divide(x, y)) if rounding_mode == "floor" else jnp.trunc(quotient)


def power(call: Call, self: Operand, exponent: Operand) -> Array:
    dtype = wide(call.dtype)
    base = cast_exactly(self, dtype)
    if isinstance(exponent, int | float):
        if float(exponent).is_integer() and abs(exponent) <= 64:
            return lax.integer_pow(base, int(exponent))
        if abs(exponent) == 0.5:
            return lax.sqrt(base) if exponent > 0 else lax.rsqrt(base)
        return jnp.power(base, cast(exponent, dtype))
    exponent = cast(exponent, dtype)
    if is_inexact(dtype):
        return jnp.power(jnp.where((base == 0) & (exponent == 0), 1, base), exponent)  # 0 ** 0 has no gradient
    whole = jnp.power(base, jnp.abs(exponent))
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, whole)


def absolute(x: Array) -> Array:
    """With no gradient at zero, where JAX's is one."""
    return x * lax.sign(x) if jnp.issubdtype(x.dtype, jnp.floating) else jnp.abs(x)


def clamp(call: Call, self: Array, min: Operand | None = None, max: Operand | None = None) -> Array:
    """An element that equals a bound keeps its whole gradient, where `jnp.clip` would halve it."""
    x = cast(self, call.dtype)
    if min is not None:
        low = cast(min, call.dtype)
        if isinstance(low, Array) and max is not None:
            low = constant_where(low == max, low)  # PyTorch gives equal bounds no gradient
        x = jnp.where((x < low) | (low != low), low, x)
    if max is not None:
        high = cast(max, call.dtype)
        x = jnp.where((x > high) | (high != high), high, x)
    return x


def where(call: Call, condition: Array, self: Operand, other: Operand) -> Array:
    return jnp.where(condition, cast(self, call.dtype), cast(other, call.dtype))


def masked_fill(call: Call, self: Array, mask: Array, value: Operand) -> Array:
    return jnp.where(mask, cast(value, call.dtype), self)


def round_to(call: Call, self: Array, *, decimals: int) -> Array:
    return jnp.round(lax.stop_gradient(self), decimals)


def polar(call: Call, abs: Array, angle: Array) -> Array:
    return lax.complex(abs * jnp.cos(angle), abs * jnp.sin(angle))


def _sign(x: Array) -> Array:
    return x if x.dtype == bool else jnp.where(x != x, 0, jnp.sign(x))


def _away_from_origin(function: Binary) -> Binary:
    """The function, with no gradient at (0, 0)."""

    def guarded(x: Array, y: Array) -> Array:
        origin = (x == 0) & (y == 0)
        return jnp.where(origin, lax.stop_gradient(function(x, y)), function(jnp.where(origin, 1, x), y))

    return guarded


def _angle(x: Array) -> Array:
    return _away_from_origin(jnp.arctan2)(x.imag, x.real) if x.dtype.kind == "c" else (x < 0) * math.pi


def _copysign(x: Array, y: Array) -> Array:
    return jnp.where(jnp.signbit(y), -absolute(x), absolute(x))


def _xlogy(x: Array, y: Array) -> Array:
    return jnp.where((x == 0) & (y <= 0), 0 * y, x * jnp.log(jnp.where((x == 0) & (y <= 0), 1, y)))


_FUNCTIONS: dict[str, Unary] = {
    "acos": jnp.arccos,
    "acosh": jnp.arccosh,
    "asin": jnp.arcsin,
    "asinh": jnp.arcsinh,
    "atan": jnp.arctan,
    "atanh": jnp.arctanh,
    "cos": lax.cos,
    "cosh": lax.cosh,
    "digamma": lax.digamma,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "erfinv": lax.erf_inv,
    "exp": lax.exp,
    "exp2": jnp.exp2,
    "expm1": lax.expm1,
    "i0": special.i0,
    "lgamma": lax.lgamma,
    "log": lax.log,
    "log10": jnp.log10,
    "log1p": lax.log1p,
    "log2": jnp.log2,
    "reciprocal": jnp.reciprocal,
    "rsqrt": lax.rsqrt,
    "sigmoid": lax.logistic,
    "sin": lax.sin,
    "sinc": jnp.sinc,
    "sinh": lax.sinh,
    "special_i0e": special.i0e,
    "special_i1": special.i1,
    "special_i1e": special.i1e,
    "special_log_ndtr": special.log_ndtr,
    "special_ndtri": special.ndtri,
    "sqrt": lax.sqrt,
    "tan": lax.tan,
    "tanh": lax.tanh,
}
_AS_GIVEN: dict[str, Unary] = {
    "_conj": jnp.conj,
    "_conj_physical": jnp.conj,
    "_neg_view": lax.neg,
    "abs": absolute,
    "angle": _angle,
    "bitwise_not": jnp.invert,
    "isinf": jnp.isinf,
    "isnan": jnp.isnan,
    "logical_not": jnp.logical_not,
    "neg": lax.neg,
    "sign": _sign,
    "signbit": jnp.signbit,
}
_ROUNDINGS: dict[str, Unary] = {"ceil": jnp.ceil, "floor": jnp.floor, "round": jnp.round, "trunc": jnp.trunc}
_ARITHMETIC: dict[str, Binary] = {
    "atan2.default": _away_from_origin(jnp.arctan2),
    "bitwise_and.Scalar": jnp.bitwise_and,
    "bitwise_and.Tensor": jnp.bitwise_and,
    "bitwise_left_shift.Tensor": jnp.left_shift,
    "bitwise_left_shift.Tensor_Scalar": jnp.left_shift,
    "bitwise_or.Scalar": jnp.bitwise_or,
    "bitwise_or.Tensor": jnp.bitwise_or,
    "bitwise_right_shift.Tensor": jnp.right_shift,
    "bitwise_right_shift.Tensor_Scalar": jnp.right_shift,
    "bitwise_xor.Scalar": jnp.bitwise_xor,
    "bitwise_xor.Tensor": jnp.bitwise_xor,
    "__lshift__.Scalar": jnp.left_shift,
    "__lshift__.Tensor": jnp.left_shift,
    "__rshift__.Scalar": jnp.right_shift,
    "__rshift__.Tensor": jnp.right_shift,
    "copysign.Scalar": _copysign,
    "copysign.Tensor": _copysign,
    "fmax.default": lambda x, y: jnp.where((x >= y) | (y != y), x, y),
    "fmin.default": lambda x, y: jnp.where((x <= y) | (y != y), x, y),
    "fmod.Scalar": jnp.fmod,
    "fmod.Tensor": jnp.fmod,
    "gcd.default": jnp.gcd,
    "hypot.default": jnp.hypot,
    "lcm.default": jnp.lcm,
    "ldexp.Tensor": lambda x, y: x * jnp.power(2, y),
    "logaddexp.default": jnp.logaddexp,
    "maximum.default": jnp.maximum,
    "minimum.default": jnp.minimum,
    "remainder.Scalar": jnp.remainder,
    "remainder.Scalar_Tensor": jnp.remainder,
    "remainder.Tensor": jnp.remainder,
    "xlogy.Tensor": _xlogy,
}
_COMPARISONS: dict[str, Binary] = {
    "eq": jnp.equal,
    "ge": jnp.greater_equal,
    "gt": jnp.greater,
    "le": jnp.less_equal,
    "lt": jnp.less,
    "ne": jnp.not_equal,
}

RULES: dict[str, Rule] = {
    **{f"aten.{name}.default": _function(each) for name, each in _FUNCTIONS.items()},
    **{f"aten.{name}.default": _as_given(each) for name, each in _AS_GIVEN.items()},
    **{f"aten.{name}.default": _rounding(each) for name, each in _ROUNDINGS.items()},
    **{f"aten.{name}": _arithmetic(each) for name, each in _ARITHMETIC.items()},
    **{f"aten.{name}.{of}": _comparison(each) for name, each in _COMPARISONS.items() for of in ("Scalar", "Tensor")},
    "aten.add.Scalar": add,
    "aten.add.Tensor": add,
    "aten.clamp.Tensor": clamp,
    "aten.clamp.default": clamp,
    "aten.complex.default": lambda call, real, imag: lax.complex(*jnp.broadcast_arrays(real, imag)),
    "aten.div.Scalar": div,
    "aten.div.Scalar_mode": div,
    "aten.div.Tensor": div,
    "aten.div.Tensor_mode": div,
    "aten.logical_and.default": _logical(jnp.logical_and),
    "aten.logical_or.default": _logical(jnp.logical_or),
    "aten.logical_xor.default": _logical(jnp.logical_xor),
    "aten.masked_fill.Scalar": masked_fill,
    "aten.masked_fill.Tensor": masked_fill,
    "aten.mul.Scalar": mul,
    "aten.mul.Tensor": mul,
    "aten.polar.default": polar,
    "aten.pow.Scalar": power,
    "aten.pow.Tensor_Scalar": power,
    "aten.pow.Tensor_Tensor": power,
    "aten.round.decimals": round_to,
    "aten.sub.Scalar": sub,
    "aten.sub.Tensor": sub,
    "aten.where.self": where,
}
