"""Puts the matmuls that make dense layers' weight gradients in quick forms for a CPU."""

from math import prod

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._compiler.tracing.equations import Atom, FlatJaxpr, at_any_depth, bind, shape_of
from ipujax._compiler.tracing.row_products import as_matrices, contracts_rows, row_axes, sides_of
from ipujax._compiler.tracing.walk import Replacement, replace_operations

_LEAST_SIDE = 128  # below it, transposing an operand is too large a share of the work


def orient_gradients(flat: FlatJaxpr) -> FlatJaxpr:
    """Autodiff may make a weight's gradient as a product and then transpose it. This makes it by one product.

    The gradient of a weight that the model transposes, as it does a tied embedding, is transposed twice.
    """
    equations = list(at_any_depth(flat.equations))
    products: dict[Atom, JaxprEqn] = {equation.outvars[0]: equation for equation in filter(contracts_rows, equations)}
    transposes = [e for e in equations if e.primitive is primitives.transpose_p and isinstance(e.invars[0], Var)]
    swaps: dict[Atom, JaxprEqn] = {e.outvars[0]: e for e in transposes if _swaps_sides(e, products.get(e.invars[0]))}
    swaps_back = [e for e in transposes if _undoes(e, swaps.get(e.invars[0]))]
    # For each transpose that can go, the product that makes its result.
    restored: dict[Atom, Atom] = {e.outvars[0]: swaps[e.invars[0]].invars[0] for e in swaps_back}
    swapped = {var: swap.invars[0] for var, swap in swaps.items() if swap.invars[0] not in restored.values()}
    sources = restored | swapped
    targets = {*sources, *sources.values()}

    def make_replacement() -> Replacement:
        made: dict[Atom, jax.Array] = {}

        def replacement(equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array:
            if (var := equation.outvars[0]) in sources:
                return made[sources[var]]
            if var in restored.values():
                [made[var]] = bind(equation, operands)
                return made[var]
            [made[var]] = bind(equation, operands[::-1], out_sharding=None)
            return made[var].transpose(_swap(operands[1].ndim - row_axes(equation), made[var].ndim))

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


def _undoes(second: JaxprEqn, first: JaxprEqn | None) -> bool:
    return first is not None and list(second.params["permutation"]) == np.argsort(first.params["permutation"]).tolist()


def _swaps_sides(equation: JaxprEqn, product: JaxprEqn | None) -> bool:
    if product is None:
        return False
    left_axes = shape_of(product.invars[0]).ndim - row_axes(product)
    return tuple(equation.params["permutation"]) == _swap(left_axes, shape_of(equation.outvars[0]).ndim)
