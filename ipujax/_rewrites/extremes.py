"""Keeps the gradient of a maximum or a minimum right.

The gradient goes to the elements that equal the result. XLA may compute those elements a second time for that
comparison, and round them differently, so that it finds the wrong ones. A barrier makes it compute them once.
"""

import jax
from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._graph.equations import FlatJaxpr, at_any_depth, bind, variables
from ipujax._graph.walk import replace_operations


def pin_compared_values(flat: FlatJaxpr) -> FlatJaxpr:
    equations = list(at_any_depth(flat.equations))

    def operands(*kinds: object) -> set[Var]:
        return {var for equation in equations if equation.primitive in kinds for var in variables(equation.invars)}

    compared = operands(primitives.reduce_max_p, primitives.reduce_min_p) & operands(primitives.eq_p)
    return replace_operations(flat, lambda e: len(e.outvars) == 1 and e.outvars[0] in compared, lambda: _pinned)


def _pinned(equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array:
    return jax.lax.optimization_barrier(bind(equation, operands)[0])
