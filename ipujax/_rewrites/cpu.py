"""Puts matmuls and convolutions in the forms that run quickly on a CPU. Results stay the same, to rounding."""

import jax
from jax.extend.core import JaxprEqn, primitives

from ipujax._graph.equations import FlatJaxpr
from ipujax._graph.walk import replace_operations
from ipujax._rewrites.convolution import convolve
from ipujax._rewrites.matmul import contracts_rows, multiply_rows
from ipujax._rewrites.partials import PARTIAL_SUM_SCOPE


def speed_up_for_cpu(flat: FlatJaxpr) -> FlatJaxpr:
    return replace_operations(flat, _is_slow, lambda: _quick_form)


def _is_slow(equation: JaxprEqn) -> bool:
    return equation.primitive is primitives.conv_general_dilated_p or contracts_rows(equation)


def _quick_form(equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array:
    lhs, rhs = operands
    if equation.primitive is primitives.dot_general_p:
        return multiply_rows(lhs, rhs, equation.params)
    is_partial_sum = PARTIAL_SUM_SCOPE in str(equation.source_info.name_stack)
    return convolve(lhs, rhs, equation.params, matmul_allowed=not is_partial_sum)
