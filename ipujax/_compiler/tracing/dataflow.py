"""Spreads a computation, such as an optimizer's update, over the devices that have its arrays."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive, Var, primitives

from ipujax._compiler.tracing.equations import FlatJaxpr, bind, is_product, needed_for, nested, shape_of, variables
from ipujax._compiler.tracing.flattening import flatten, trace

_DECOMPOSITIONS = [value for value in vars(jax.lax.linalg).values() if isinstance(value, Primitive)]
_COSTLY = {*_DECOMPOSITIONS, primitives.sort_p}


def place_beside_operands(equations: list[JaxprEqn], inputs: Mapping[Var, int]) -> list[int | None]:
    """For each equation, the place of its largest operand, given the places of some inputs.

    Work on nothing but scalars and constants has no place: it can be repeated wherever its result is needed.
    """
    known, places = dict(inputs), []
    for equation in equations:
        placed = [var for var in variables(equation.invars) if var in known and shape_of(var).size > 1]
        place = known[max(placed, key=lambda var: shape_of(var).size)] if placed else None
        if place is not None:
            known |= dict.fromkeys(equation.outvars, place)
        places.append(place)
    return places


def without_branches(flat: FlatJaxpr) -> FlatJaxpr:
    """Turns each `cond` into all its branches and a choice for each result, so that it ties no arrays together.

    Each costly operation in a branch gets a `cond` of its own, so it still runs only when its branch is chosen.
    """
    flat = replace(flat, equations=needed_for(flat.equations, flat.outputs, effects=True))
    if not any(map(_is_harmless_cond, flat.equations)):
        return flat

    def apply(chosen: jax.Array | None, equation: JaxprEqn, arguments: list[jax.Array]) -> list[jax.Array]:
        if _is_harmless_cond(equation):
            index, *operands = arguments
            results = [
                replay(flatten(branch, final=True), operands, (index == number) & (True if chosen is None else chosen))
                for number, branch in enumerate(equation.params["branches"])
            ]
            return [jax.lax.select_n(index, *choices) for choices in zip(*results, strict=True)]
        if chosen is None or not (is_product(equation) or equation.primitive in _COSTLY or any(nested(equation))):
            return bind(equation, arguments)
        shapes = list(map(shape_of, equation.outvars))
        return jax.lax.cond(chosen, lambda: list(bind(equation, arguments)), lambda: list(map(jnp.zeros_like, shapes)))

    def replay(body: FlatJaxpr, arguments: list[jax.Array], chosen: jax.Array | None = None) -> list[jax.Array]:
        return body(*arguments, apply=partial(apply, chosen))

    return trace(lambda *arguments: replay(flat, list(arguments)), list(map(shape_of, flat.inputs)), final=True)


def _is_harmless_cond(equation: JaxprEqn) -> bool:
    """A branch that was not chosen must not call Python, nor enter a loop that might never end."""
    if equation.primitive is not primitives.cond_p or equation.effects:
        return False
    return not any(e.primitive is primitives.while_p or "callback" in e.primitive.name for e in nested(equation))
