"""Weight gradients in the form that jaxlib 0.10 runs quickly on a CPU.

It sends a matmul that contracts its left operand's first axis to a slower library, which costs more
than transposing that operand. Later versions need no help.
"""

from math import prod

import jax
from jax.extend.core import JaxprEqn, primitives

from ipujax._graph.equations import Parameters, shape_of

_LEAST_SIDE = 128  # below it, the transpose is too large a share of the work


def contracts_rows(equation: JaxprEqn) -> bool:
    """Whether it is a wide `x.T @ y`, over any leading axes, with no more to transpose than its result holds."""
    if jax.__version_info__ >= (0, 11) or equation.primitive is not primitives.dot_general_p:
        return False
    contracted, batched = equation.params["dimension_numbers"]
    rows = tuple(range(len(contracted[0])))
    sides = [prod(shape_of(atom).shape[len(rows) :]) for atom in equation.invars]
    cheap = min(sides) >= _LEAST_SIDE and shape_of(equation.invars[1]).size <= prod(sides)
    return bool(rows) and contracted == (rows, rows) and not batched[0] and cheap


def multiply_rows(lhs: jax.Array, rhs: jax.Array, parameters: Parameters) -> jax.Array:
    """Autodiff goes on to transpose a weight's gradient, so this makes the transpose of the result first."""
    axes = len(parameters["dimension_numbers"][0][0])
    left, right = (x.reshape(prod(x.shape[:axes]), prod(x.shape[axes:])) for x in (lhs, rhs))
    # Else XLA transposes every layer's input long before its gradient arrives, and holds them all.
    left, right = jax.lax.optimization_barrier((left, right))
    options = {name: parameters[name] for name in ("precision", "preferred_element_type")}
    transposed = jax.lax.dot(jax.lax.optimization_barrier(right.T), left, **options)
    return transposed.T.reshape(*lhs.shape[axes:], *rhs.shape[axes:])
