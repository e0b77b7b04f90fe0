"""Places the operations of a computation beside the arrays that they work on."""

from collections.abc import Mapping

from jax.extend.core import JaxprEqn, Var

from ipujax._graph.equations import shape_of, variables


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
