"""Places the operations of a computation beside the arrays that they work on."""

from collections.abc import Mapping
from dataclasses import replace

import jax
from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._graph.equations import FlatJaxpr, bind, flatten, needed_for, nested, read, run, shape_of, trace, variables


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
    """Turns each `cond` into all its branches and a choice for each result, so that it ties no arrays together."""
    flat = replace(flat, equations=needed_for(flat.equations, flat.outputs, effects=True))
    if not any(map(_is_harmless_cond, flat.equations)):
        return flat

    def apply(equation: JaxprEqn, arguments: list[jax.Array]) -> list[jax.Array]:
        if not _is_harmless_cond(equation):
            return bind(equation, arguments)
        index, *operands = arguments
        results = [replay(flatten(branch, final=True), operands) for branch in equation.params["branches"]]
        return [jax.lax.select_n(index, *choices) for choices in zip(*results, strict=True)]

    def replay(body: FlatJaxpr, arguments: list[jax.Array]) -> list[jax.Array]:
        values = body.constants | dict(zip(body.inputs, arguments, strict=True))
        run(body.equations, values, apply)
        return read(values, body.outputs)

    return trace(lambda *arguments: replay(flat, list(arguments)), list(map(shape_of, flat.inputs)), final=True)


def _is_harmless_cond(equation: JaxprEqn) -> bool:
    """A branch that was not chosen must not call Python, nor enter a loop that might never end."""
    if equation.primitive is not primitives.cond_p or equation.effects:
        return False
    return not any(e.primitive is primitives.while_p or "callback" in e.primitive.name for e in nested(equation))
