"""How arrays are split over a stage mesh."""

from collections.abc import Mapping, Sequence
from math import prod

from jax.extend.core import JaxprEqn, Var

from ipujax._graph.equations import shape_of, variables
from ipujax._graph.meshes import Split
from ipujax._state.arrays import Shape

_LEAST_ELEMENTS = 4096  # splitting fewer saves nothing worth a collective


def split_by_rule(shape: Shape, mesh: Mapping[str, int], spared: int | None = None) -> Split:
    """Each mesh axis in turn takes the last axis that it divides, if the array is large and has two or more."""
    part, split = list(shape), [tuple[str, ...]() for _ in shape]
    if len(shape) >= 2 and prod(shape) >= _LEAST_ELEMENTS:
        for name, parts in mesh.items():
            if dividing := [axis for axis, length in enumerate(part) if length % parts == 0 and axis != spared]:
                part[dividing[-1]] //= parts
                split[dividing[-1]] += (name,)
    return tuple(split)


def split_as_annotated(annotation: Split, mesh: Mapping[str, int]) -> Split:
    return tuple(tuple(name for name in names if name in mesh) for names in annotation)


def inherited_splits(equations: Sequence[JaxprEqn], inputs: Mapping[Var, Split]) -> dict[Var, Split]:
    """A value is split like an operand whose shape is the same, but for leading axes."""
    splits = {var: split for var, split in inputs.items() if any(split)}
    for equation in equations if splits else ():
        for result in equation.outvars:
            shape = shape_of(result).shape
            for operand in (var for var in variables(equation.invars) if var in splits):
                common = min(len(shape), len(own := shape_of(operand).shape))
                if common and shape[-common:] == own[-common:]:
                    splits[result] = ((),) * (len(shape) - common) + splits[operand][-common:]
                    break
    return splits
