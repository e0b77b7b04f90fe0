"""Makes a scan keep less for its backward pass.

Autodiff stacks every value that the backward scan reads, even one that is only the product of two others, or a cast of
a layer's weight. Such values are quicker to compute again than to store, as they are between a stage's phases.
"""

from collections.abc import Collection
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._compiler.tracing.equations import (
    ARITHMETIC,
    VIEWS,
    Atom,
    FlatJaxpr,
    Values,
    bind,
    computable_from,
    free_variables,
    needed_for,
    opened,
    read,
    run,
    scan_operands,
    shape_of,
    stacked_results,
    variables,
)
from ipujax._compiler.tracing.flattening import flatten, trace


class _Rebuilding(NamedTuple):
    """How a scan's steps get some of their inputs from the code of the scan that stacked them."""

    code: FlatJaxpr  # from a layer of each of `stacks` and then `constants`, to a layer of each of `replaced`
    stacks: list[Var]
    constants: list[Var]
    replaced: list[Var]


def shrink_scan_stashes(flat: FlatJaxpr, resident: slice) -> FlatJaxpr:
    """Only the reader changes. The compiler then drops the stacks that nothing reads.

    Args:
        resident: The inputs that can be read again at no cost, as weights can.
    """
    scans = [equation for equation in flat.equations if equation.primitive is primitives.scan_p]
    plans = {}
    for index, reader in enumerate(scans):
        if not _are_variables(atoms := scan_operands(reader, reader.invars).stacked):
            continue
        stacked = set(variables(atoms))
        maker = next((scan for scan in scans[:index] if not stacked.isdisjoint(stacked_results(scan))), None)
        if maker and (plan := _plan(maker, stacked, {*variables(reader.invars), *flat.inputs[resident]})).replaced:
            plans[id(reader)] = plan
    if not plans:
        return flat

    def replay(*arguments: jax.Array) -> list[jax.Array]:
        values = flat.constants | dict(zip(flat.inputs, arguments, strict=True))

        def apply(equation: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
            plan = plans.get(id(equation))
            return _rebuilding(equation, plan, values) if plan else bind(equation, operands)

        run(flat.equations, values, apply)
        return read(values, flat.outputs)

    return trace(replay, [shape_of(var, keep_weak_type=True) for var in flat.inputs], final=True)


def _are_variables(atoms: list[Atom]) -> bool:
    """Later versions of JAX write a constant array as a literal."""
    return len(variables(atoms)) == len(atoms)


def _plan(maker: JaxprEqn, wanted: Collection[Var], at_hand: Collection[Var]) -> _Rebuilding:
    """It rebuilds only from what is `at_hand` anyway, so the stash can only shrink."""
    body, results = flatten(maker.params["jaxpr"], final=True), stacked_results(maker)
    outer, inner = scan_operands(maker, maker.invars), scan_operands(maker, body.inputs)
    made = zip(body.outputs[len(inner.carry) :], results, strict=True)
    kept = {var: stack for var, stack in made if isinstance(var, Var) and stack in wanted}
    constants, stacks = (
        {var: atom for var, atom in zip(*pair, strict=True) if isinstance(atom, Var) and atom in at_hand}
        for pair in ((inner.constants, outer.constants), (inner.stacked, outer.stacked))
    )
    cheap = computable_from(filter(_is_cheap, body.equations), [*kept, *constants, *stacks])
    rebuilt = [var for equation in cheap for var in equation.outvars if var in kept]
    equations = needed_for(cheap, rebuilt)
    free, stacks = free_variables(equations), kept | stacks
    by_step, shared = [var for var in free if var in stacks], [var for var in free if var not in stacks]
    code = FlatJaxpr([*by_step, *shared], list(rebuilt), equations, {})
    return _Rebuilding(code, [stacks[v] for v in by_step], [constants[v] for v in shared], [kept[v] for v in rebuilt])


def _is_cheap(equation: JaxprEqn) -> bool:
    return equation.primitive.name in ARITHMETIC or equation.primitive in (*VIEWS, primitives.convert_element_type_p)


def _rebuilding(scan: JaxprEqn, plan: _Rebuilding, values: Values) -> list[jax.Array]:
    body, options, atoms = opened(scan.params["jaxpr"]), scan.params, scan_operands(scan, scan.invars)
    stacks = list(dict.fromkeys(var for var in (*variables(atoms.stacked), *plan.stacks) if var not in plan.replaced))

    def step(carry: list[jax.Array], xs: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        layers = dict(zip(stacks, xs, strict=True))
        layers |= zip(plan.replaced, plan.code(*read(layers, plan.stacks), *read(values, plan.constants)), strict=True)
        outputs = body(*read(values, atoms.constants), *carry, *read(layers, atoms.stacked))
        return outputs[: len(carry)], outputs[len(carry) :]

    start, xs = read(values, atoms.carry), read(values, stacks)
    last, ys = jax.lax.scan(step, start, xs, options["length"], options["reverse"], options["unroll"])
    return [*last, *ys]
