"""Puts the matmuls that make dense layers' weight gradients in quick forms for a CPU."""

from math import prod

import jax
from jax.extend.core import JaxprEqn, primitives

from ipujax._compiler.tracing.equations import Atom, FlatJaxpr, at_any_depth, bind, shape_of
from ipujax._compiler.tracing.row_products import as_matrices, contracts_rows, row_axes, sides_of
from ipujax._compiler.tracing.walk import Replacement, replace_operations

_LEAST_SIDE = 128  # below it, transposing an operand is too large a share of the work


def orient_gradients(flat: FlatJaxpr) -> FlatJaxpr:
    """Autodiff may make a weight's gradient as a product and then transpose it. This makes it by one product."""
    equations = list(at_any_depth(flat.equations))
    products: dict[Atom, JaxprEqn] = {equation.outvars[0]: equation for equation in filter(contracts_rows, equations)}
    swaps = [equation for equation in equations if _swaps_sides(equation, products)]
    targets = {var for swap in swaps for var in (*swap.invars, *swap.outvars)}

    def make_replacement() -> Replacement:
        swapped: dict[Atom, jax.Array] = {}

        def replacement(equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array:
            if equation.primitive is primitives.transpose_p:
                return swapped[equation.invars[0]]
            [product] = bind(equation, operands[::-1], out_sharding=None)
            swapped[equation.outvars[0]] = product
            return product.transpose(_swap(operands[1].ndim - row_axes(equation), product.ndim))

        return replacement

    return replace_operations(flat, lambda equation: not targets.isdisjoint(equation.outvars), make_replacement)


def is_quicker_transposed(equation: JaxprEqn) -> bool:
    """jaxlib 0.10 sends `x.T @ y` to a slower library. Transposing x costs less, if x is no larger than the result."""
    if jax.__version_info__ >= (0, 11) or not contracts_rows(equation):
        return False
    return min(sides_of(equation)) >= _LEAST_SIDE and shape_of(equation.invars[0]).size <= prod(sides_of(equation))


def multiply_transposed(equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array:
    # Else XLA transposes every layer's input long before its gradient arrives, and holds them all.
    left, right = jax.lax.optimization_barrier(as_matrices(equation, operands))
    options = {name: equation.params[name] for name in ("precision", "preferred_element_type")}
    product = jax.lax.dot(jax.lax.optimization_barrier(left.T), right, **options)
    return product.reshape(shape_of(equation.outvars[0]).shape)


def _swap(first: int, axes: int) -> tuple[int, ...]:
    """The permutation that moves so many first axes to the end."""
    return (*range(first, axes), *range(first))


def _swaps_sides(equation: JaxprEqn, products: dict[Atom, JaxprEqn]) -> bool:
    if equation.primitive is not primitives.transpose_p or (product := products.get(equation.invars[0])) is None:
        return False
    left_axes = shape_of(product.invars[0]).ndim - row_axes(product)
    return tuple(equation.params["permutation"]) == _swap(left_axes, shape_of(equation.outvars[0]).ndim)
