"""Finds the *terms* of gradients: the values that are made only to be added to a weight's total."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._compiler.tracing.equations import Atom, needed_for, shape_of, variables
from ipujax._compiler.tracing.row_products import LARGE_WEIGHT


class Terms(NamedTuple):
    equations: list[JaxprEqn]  # without the sums that were taken apart
    gradient_of: dict[Var, int]  # for each term, its gradient's key


def find_terms(equations: Sequence[JaxprEqn], outputs: Sequence[Atom], gradients: Mapping[int, Atom]) -> Terms:
    """A gradient that also serves something else has none. That of a large weight has one for each use.

    Args:
        outputs: All that the code gives, with the gradients.
    """
    equations = needed_for(equations, outputs, effects=True)
    uses = Counter(variables([*(atom for equation in equations for atom in equation.invars), *outputs]))
    used_once = {var for equation in equations for var in equation.outvars if uses[var] == 1}
    keys = {atom: key for key, atom in gradients.items() if isinstance(atom, Var) and atom in used_once}
    kept = []
    for equation in reversed(equations):
        terms = [var for var in variables(equation.invars) if var in used_once]
        if _is_large_sum(equation) and equation.outvars[0] in keys and len(terms) == 2:
            keys |= dict.fromkeys(terms, keys.pop(equation.outvars[0]))
        else:
            kept.append(equation)
    return Terms(kept[::-1], keys)


def _is_large_sum(equation: JaxprEqn) -> bool:
    """Not a 16-bit one, which is rounded, and may overflow, before it reaches its total."""
    if equation.primitive is not primitives.add_jaxvals_p:
        return False
    result = shape_of(equation.outvars[0])
    return result.size >= LARGE_WEIGHT and result.dtype in (jnp.float32, jnp.float64)
