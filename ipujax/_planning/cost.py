"""Counts the floating-point operations of matmuls and convolutions, which is where the time goes."""

from collections.abc import Iterable
from math import prod

from jax.extend.core import JaxprEqn, jaxprs_in_params, primitives

from ipujax._graph.equations import shape_of


def flops(equations: Iterable[JaxprEqn]) -> int:
    """A scan counts every step, a `cond` its dearest branch, and a `while_loop` one round."""
    return sum(map(_flops, equations))


def _flops(equation: JaxprEqn) -> int:
    primitive, parameters = equation.primitive, equation.params
    if primitive is primitives.dot_general_p:
        lhs, contracted = shape_of(equation.invars[0]), parameters["dimension_numbers"][0][0]
        return 2 * shape_of(equation.outvars[0]).size * prod(lhs.shape[axis] for axis in contracted)
    if primitive.name == "ragged_dot_general":  # each element of the left operand meets one group of the right
        numbers, rhs = parameters["ragged_dot_dimension_numbers"], shape_of(equation.invars[1]).shape
        (_, contracted), (_, batched) = numbers.dot_dimension_numbers
        shared = (*contracted, *batched, *numbers.rhs_group_dimensions)
        return 2 * shape_of(equation.invars[0]).size * prod(n for axis, n in enumerate(rhs) if axis not in shared)
    if primitive is primitives.conv_general_dilated_p:
        kernel, outputs = shape_of(equation.invars[1]), parameters["dimension_numbers"].rhs_spec[0]
        taps = prod(n for axis, n in enumerate(kernel.shape) if axis != outputs)
        return 2 * shape_of(equation.outvars[0]).size * taps // prod(parameters["lhs_dilation"])
    inner = [flops(jaxpr.eqns) for jaxpr in jaxprs_in_params(parameters)]
    if primitive is primitives.cond_p:
        return max(inner)
    return sum(inner) * (parameters["length"] if primitive is primitives.scan_p else 1)
