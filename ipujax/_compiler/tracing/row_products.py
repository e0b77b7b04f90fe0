"""Recognises a dense layer's matmuls: that of some rows with a weight, and the one that makes the weight's gradient."""

from math import prod
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn, primitives

from ipujax._compiler.tracing.equations import shape_of

LARGE_WEIGHT = 128 * 128  # elements, from which on special care pays


class RowProduct(NamedTuple):
    """[rows, depth] times a weight of [depth, width], or the transpose of one of [width, depth]."""

    rows: int
    depth: int
    width: int
    is_transposed: bool


def as_row_product(equation: JaxprEqn) -> RowProduct | None:
    """If it is `x @ w` or `x @ w.T` with a large w. Each of the three sizes may stand for several axes."""
    if equation.primitive is not primitives.dot_general_p:
        return None
    (left, right), (batched, _) = equation.params["dimension_numbers"]
    x, weight = map(shape_of, equation.invars)
    if batched or not x.size or not left or tuple(left) != tuple(range(x.ndim)[-len(left) :]):
        return None
    is_transposed, depth = right[0] != 0, prod(x.shape[-len(left) :])
    axes = range(weight.ndim)[-len(right) :] if is_transposed else range(len(right))
    if tuple(right) != tuple(axes) or not _is_large(depth, weight.size // depth):
        return None
    return RowProduct(x.size // depth, depth, weight.size // depth, is_transposed)


def contracts_rows(equation: JaxprEqn) -> bool:
    """Whether it is `x.T @ y`, over any leading axes, with a large result."""
    if equation.primitive is not primitives.dot_general_p:
        return False
    contracted, batched = equation.params["dimension_numbers"]
    rows = tuple(range(len(contracted[0])))
    return bool(rows) and contracted == (rows, rows) and not batched[0] and _is_large(*sides_of(equation))


def _is_large(height: int, width: int) -> bool:
    return height * width >= LARGE_WEIGHT and min(height, width) > 1


def as_matrices(equation: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
    return [x.reshape(x.size // side, side) for x, side in zip(operands, sides_of(equation), strict=True)]


def row_axes(product: JaxprEqn) -> int:
    return len(product.params["dimension_numbers"][0][0])


def sides_of(product: JaxprEqn) -> list[int]:
    return [prod(shape_of(atom).shape[row_axes(product) :]) for atom in product.invars]
