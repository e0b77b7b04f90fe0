"""What a float16 result becomes when it is too large, under `Precision.overflow`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ipujax._graph.equations import FlatJaxpr, bind, is_product, shape_of
from ipujax._graph.walk import replace_operations
from ipujax.optim._rounding import on_overflow

_ELEMENTWISE = {"add", "add_any", "sub", "mul", "square", "exp", "exp2", "expm1", "sinh", "cosh", "tan"}
_ELEMENTWISE |= {"convert_element_type", "lgamma", "digamma", "polygamma", "zeta"}
_WITH_POLE_AT_ZERO = {"div", "pow", "integer_pow"}
_SUMS = {"reduce_sum", "reduce_prod", "cumsum", "cumprod", "reduce_window_sum", "select_and_scatter_add"}
_SUMS |= {"scatter-add", "scatter-sub", "scatter-mul"}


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
