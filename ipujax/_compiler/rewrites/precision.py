"""Applies the options of `Precision`. These are the only rewrites that change results."""

import warnings
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._compiler.precision import Precision
from ipujax._compiler.rewrites.partials import convolve_in_half, multiply_in_half
from ipujax._compiler.tracing.equations import Atom, FlatJaxpr, at_any_depth, bind, is_product, nested, shape_of
from ipujax._compiler.tracing.refusals import source_line
from ipujax._compiler.tracing.walk import is_kernel, replace_operations
from ipujax.optim._rounding import keep_rounding, on_overflow

_ELEMENTWISE = {"add", "add_any", "sub", "mul", "square", "exp", "exp2", "expm1", "sinh", "cosh", "tan"}
_ELEMENTWISE |= {"convert_element_type", "lgamma", "digamma", "polygamma", "zeta"}
_WITH_POLE_AT_ZERO = {"div", "pow", "integer_pow"}
_SUMS = {"reduce_sum", "reduce_prod", "cumsum", "cumprod", "reduce_window_sum", "select_and_scatter_add"}
_SUMS |= {"scatter-add", "scatter-sub", "scatter-mul"}


def apply_precision(flat: FlatJaxpr, precision: Precision, platform: str) -> FlatJaxpr:
    if precision.compute == "float32":
        return flat
    for equation in at_any_depth(flat.equations):
        _refuse_if_out_of_reach(equation, precision)
    return replace_operations(flat, _is_rounded, lambda: _RoundedProducts(precision, platform))


def warn_if_nothing_is_rounded(equations: Sequence[JaxprEqn], precision: Precision) -> None:
    products = list(filter(_multiplies_floats, at_any_depth(equations)))
    if precision.compute != "float32" and products and not any(map(_is_rounded, products)):
        warnings.warn(
            f"compute={precision.compute!r} has nothing to act on, as every matmul and convolution asks for the "
            "highest precision, and keeps it. Drop precision= from the layers, or jax_default_matmul_precision.",
            stacklevel=2,
        )


def _multiplies_floats(equation: JaxprEqn) -> bool:
    return is_product(equation) and all(jnp.issubdtype(shape_of(x).dtype, jnp.floating) for x in equation.invars[:2])


def _is_rounded(equation: JaxprEqn) -> bool:
    if not _multiplies_floats(equation):
        return False
    asked = equation.params["precision"]
    highest = (jax.lax.Precision.HIGHEST, jax.lax.DotAlgorithmPreset.F32_F32_F32)
    return not any(each in highest for each in (asked if type(asked) is tuple else [asked]))


def _refuse_if_out_of_reach(equation: JaxprEqn, precision: Precision) -> None:
    name = equation.primitive.name
    if is_kernel(equation):
        for inner in filter(_is_rounded, nested(equation)):
            if any(shape_of(atom).dtype != precision.compute for atom in inner.invars[:2]):
                raise ValueError(
                    f"compute={precision.compute!r} cannot round the product inside the {name} at "
                    f"{source_line(equation)}. Cast its operands yourself, or keep it as it is with "
                    "precision=jax.lax.Precision.HIGHEST."
                )
    elif name == "ragged_dot_general" and precision.partials == "float16" and _is_rounded(equation):
        raise ValueError(
            f"partials='float16' is not available for the ragged_dot at {source_line(equation)}. Use "
            "partials='float32', or keep that product as it is with precision=jax.lax.Precision.HIGHEST."
        )


class _RoundedProducts:
    def __init__(self, precision: Precision, platform: str) -> None:
        self._dtype, self._half_partials = jnp.dtype(precision.compute), precision.partials == "float16"
        # A GPU's compiler removes a round trip through float16.
        self._pins = self._dtype == jnp.float16 and platform != "cpu"
        self._casts: dict[Var, jax.Array] = {}  # shared by both passes, so that the narrow copy is the one stashed

    def __call__(self, equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array:
        lhs, rhs = map(self._narrow, equation.invars[:2], operands)
        if self._half_partials:
            is_dot = equation.primitive is primitives.dot_general_p
            product = (multiply_in_half if is_dot else convolve_in_half)(lhs, rhs, equation.params)
        else:
            (product,) = bind(equation, [lhs, rhs, *operands[2:]], preferred_element_type=self._dtype, precision=None)
        return keep_rounding(self._pinned(product).astype(shape_of(equation.outvars[0]).dtype), self._dtype)

    def _narrow(self, atom: Atom, value: jax.Array) -> jax.Array:
        if isinstance(atom, Var) and atom in self._casts:
            return self._casts[atom]
        narrow = self._pinned(keep_rounding(jnp.asarray(value), self._dtype).astype(self._dtype))
        if isinstance(atom, Var):
            self._casts[atom] = narrow
        return narrow

    def _pinned(self, narrow: jax.Array) -> jax.Array:
        return jax.lax.optimization_barrier(narrow) if self._pins else narrow


def apply_overflow(flat: FlatJaxpr, overflow: str, platform: str) -> FlatJaxpr:
    def limited(equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array:
        (result,) = bind(equation, operands)
        if platform != "cpu":  # a GPU's compiler would keep the value in float32, where it is still finite
            result = jax.lax.optimization_barrier(result)
        return on_overflow(overflow, result, _is_exact(equation.primitive.name, operands))

    return flat if overflow == "inf" else replace_operations(flat, _may_overflow, lambda: limited)


def _may_overflow(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    can_grow = name in _ELEMENTWISE or name in _WITH_POLE_AT_ZERO or name in _SUMS or is_product(equation)
    return can_grow and shape_of(equation.outvars[0]).dtype == jnp.float16


def _is_exact(name: str, operands: Sequence[jax.Array]) -> jax.Array:
    """Where an infinite result is no overflow: it comes from an infinity, such as a softmax mask, or from a zero."""
    exact = jnp.asarray(False)
    if name in _ELEMENTWISE or name in _WITH_POLE_AT_ZERO:
        for operand in operands:
            exact |= jnp.isinf(operand)
            if name in _WITH_POLE_AT_ZERO:
                exact |= operand == 0
    return exact
