"""Finds the *terms* of gradients: the values that are made only to be added to a weight's total."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._compiler.tracing.equations import Atom, needed_for, shape_of, variables


class Terms(NamedTuple):
    equations: list[JaxprEqn]  # without the sums that were taken apart
    gradient_of: dict[Var, int]  # for each term, its gradient's key


def find_terms(equations: Sequence[JaxprEqn], outputs: Sequence[Atom], gradients: Mapping[int, Atom]) -> Terms:
    """A gradient that also serves something else has none. One of a weight that is used several times has several.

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
        if _is_wide_sum(equation) and equation.outvars[0] in keys and len(terms) == 2:
            keys |= dict.fromkeys(terms, keys.pop(equation.outvars[0]))
        else:
            kept.append(equation)
    return Terms(kept[::-1], keys)


def _is_wide_sum(equation: JaxprEqn) -> bool:
    """A 16-bit sum is rounded, and may overflow, before it reaches its total."""
    is_sum = equation.primitive is primitives.add_jaxvals_p
    return is_sum and shape_of(equation.outvars[0]).dtype in (jnp.float32, jnp.float64)
