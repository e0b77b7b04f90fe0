"""The arrays that code closes over. The compiler keeps them inside the program, and leaves them out of its figures."""

from collections.abc import Iterable

from jax.extend.core import ClosedJaxpr, Literal

from ipujax._graph.equations import at_any_depth, bytes_of, shape_of
from ipujax._graph.phases import PhaseCode

_LEAST_BYTES = 1024  # smaller ones are as much code as data


def constant_bytes(codes: Iterable[PhaseCode]) -> int:
    """In one program that is made of these phases."""
    sizes: dict[int, int] = {}
    for code in codes:
        pairs = [(value, shape_of(var)) for var, value in code.constants.items()]
        for equation in at_any_depth(code.equations):
            pairs += [(atom.val, shape_of(atom)) for atom in equation.invars if isinstance(atom, Literal)]
            inner = (each for own in equation.params.values() for each in (own if type(own) is tuple else [own]))
            for closed in (each for each in inner if isinstance(each, ClosedJaxpr)):
                pairs += zip(closed.consts, map(shape_of, closed.jaxpr.constvars), strict=False)
        sizes |= {id(value): bytes_of([shape]) for value, shape in pairs}
    return sum(size for size in sizes.values() if size >= _LEAST_BYTES)
