"""Stacks a scan's output once, when autodiff has made it a residual as well."""

from dataclasses import replace

from jax.extend.core import Var, primitives

from ipujax._graph.equations import Atom, FlatJaxpr, opened, scan_operands


def merge_repeated_outputs(flat: FlatJaxpr) -> FlatJaxpr:
    """Every reader takes the first of equal outputs. The compiler then drops the others."""
    first_of: dict[Var, Var] = {}
    for equation in flat.equations:
        if equation.primitive is primitives.scan_p:
            carried, stacks = len(scan_operands(equation, equation.invars).carry), dict[Var, Var]()
            pairs = list(zip(opened(equation.params["jaxpr"]).outputs, equation.outvars, strict=True))
            first_of |= {own: stacks.setdefault(step, own) for step, own in pairs[carried:] if isinstance(step, Var)}

    def merged(atoms: list[Atom]) -> list[Atom]:
        return [first_of.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]

    equations = [equation.replace(invars=merged(equation.invars)) for equation in flat.equations]
    return replace(flat, equations=equations, outputs=merged(flat.outputs))
