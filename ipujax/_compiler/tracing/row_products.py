"""Recognises the matmuls that make dense layers' weight gradients."""

from math import prod

import jax
from jax.extend.core import JaxprEqn, primitives

from ipujax._compiler.tracing.equations import shape_of

_LEAST_SIDE = 128  # below it, transposing an operand is too large a share of the work


def contracts_rows(equation: JaxprEqn) -> bool:
    """Whether it is a wide `x.T @ y`, over any leading axes."""
    if equation.primitive is not primitives.dot_general_p:
        return False
    contracted, batched = equation.params["dimension_numbers"]
    rows = tuple(range(len(contracted[0])))
    return bool(rows) and contracted == (rows, rows) and not batched[0] and min(sides_of(equation)) >= _LEAST_SIDE


def as_matrices(equation: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
    return [x.reshape(x.size // side, side) for x, side in zip(operands, sides_of(equation), strict=True)]


def row_axes(product: JaxprEqn) -> int:
    return len(product.params["dimension_numbers"][0][0])


def sides_of(product: JaxprEqn) -> list[int]:
    return [prod(shape_of(atom).shape[row_axes(product) :]) for atom in product.invars]
