"""Mends two things that autodiff leaves in a program, and that XLA handles badly."""

from dataclasses import replace

import jax
from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._compiler.tracing.equations import Atom, FlatJaxpr, at_any_depth, bind, opened, scan_operands, variables
from ipujax._compiler.tracing.walk import replace_operations


def pin_compared_values(flat: FlatJaxpr) -> FlatJaxpr:
    """Keeps the gradient of a maximum or a minimum right.

    The gradient goes to the elements that equal the result. XLA may compute those elements a second time for that
    comparison, and round them differently, so that it finds the wrong ones. A barrier makes it compute them once.
    """
    equations = list(at_any_depth(flat.equations))

    def operands(*kinds: object) -> set[Var]:
        return {var for equation in equations if equation.primitive in kinds for var in variables(equation.invars)}

    compared = operands(primitives.reduce_max_p, primitives.reduce_min_p) & operands(primitives.eq_p)
    return replace_operations(flat, lambda e: len(e.outvars) == 1 and e.outvars[0] in compared, lambda: _pinned)


def _pinned(equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array:
    return jax.lax.optimization_barrier(bind(equation, operands)[0])


def merge_repeated_outputs(flat: FlatJaxpr) -> FlatJaxpr:
    """Stacks a scan's output once, when autodiff has made it a residual as well.

    Every reader takes the first of equal outputs. The compiler then drops the others.
    """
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
