"""Slices each stage's two passes into phases, and chooses what is stashed between them."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._compiler.marks import runs_in_segments
from ipujax._compiler.phases.derivatives import Differentiated
from ipujax._compiler.phases.streaming import rearrangements
from ipujax._compiler.program import PhaseCode
from ipujax._compiler.traced import Role
from ipujax._compiler.tracing.equations import (
    ARITHMETIC,
    VIEWS,
    Atom,
    computable_from,
    descendants,
    free_variables,
    is_product,
    needed_for,
    nested,
    shape_of,
    variables,
)
from ipujax.schedules._tasks import Kind, Link, Phase

_OF_THE_DATA = (Role.BATCH, Role.COUNTER, Role.GATHERED, Role.SEED)


def slice_phases(
    passes: Sequence[Differentiated], recomputed: Collection[int], split_backward: bool
) -> dict[Phase, PhaseCode]:
    codes = {}
    for index, both in enumerate(passes):
        forward, backward, late = (Phase(kind, index) for kind in Kind)
        codes[forward] = both.forward
        if both.backward is not None:
            recompute = index in recomputed and not both.checkpointed
            codes[forward], codes[backward] = _join(both.forward, both.backward, Link(forward, backward), recompute)
            if split_backward:
                codes[backward], codes[late] = _join(*_split(codes[backward]), Link(backward, late), recompute=False)
    return {phase: _tidy(code) for phase, code in codes.items()}


def _join(early: PhaseCode, late: PhaseCode, link: Link, recompute: bool) -> tuple[PhaseCode, PhaseCode]:
    """Chooses what `early` stashes for `late`.

    `late` computes cheap values again: work on weights alone, views and simple arithmetic. With `recompute` it repeats
    all but effects and checkpointed scans. Whatever else it reads is stashed.
    """
    # Running state will have moved on by then; every other input can be read again.
    inputs = {var: source for var, source in late.inputs.items() if source.role is not Role.RUNNING}
    steady = {*early.constants, *(var for var, source in inputs.items() if source.role not in _OF_THE_DATA)}
    of_batch = set(map(id, rearrangements(early.equations, (v for v, s in inputs.items() if s.role is Role.BATCH))))
    repeatable = []
    for equation in early.equations:
        if equation.effects or runs_in_segments(equation):  # such a scan rebuilds itself already
            continue
        if steady.issuperset(variables(equation.invars)) and (
            link.source.kind is Kind.FORWARD or not _is_heavy(equation)
        ):
            steady.update(equation.outvars)
        elif not (recompute or _is_view(equation) or id(equation) in of_batch):
            continue
        repeatable.append(equation)
    own = needed_for(late.equations, late.outputs, effects=True)
    wanted = free_variables(own, late.outputs)
    known = {*inputs, *late.constants, *(var for loaded in late.loads.values() for var in loaded)}
    at_hand = {*known, *steady, *free_variables(needed_for(repeatable, wanted) + own, late.outputs)}
    equations = needed_for(_with_arithmetic(early.equations, repeatable, at_hand), wanted) + own
    stash = [var for var in free_variables(equations, late.outputs) if var not in known]
    return (
        replace(early, stores={**early.stores, link: stash}),
        replace(late, equations=equations, inputs=inputs, loads={**late.loads, link: stash}),
    )


def _with_arithmetic(equations: list[JaxprEqn], repeated: list[JaxprEqn], at_hand: set[Var]) -> list[JaxprEqn]:
    """Adds the arithmetic whose operands are at hand anyway, so the stash can only shrink. A GELU's goes by half."""
    chosen = set(map(id, repeated))
    cheap = (equation for equation in equations if id(equation) in chosen or equation.primitive.name in ARITHMETIC)
    chosen.update(map(id, computable_from(cheap, at_hand)))
    return [equation for equation in equations if id(equation) in chosen]


def _is_view(equation: JaxprEqn) -> bool:
    """Whether to stash the operand instead of the result, as for a reshape or a widening cast. It is never larger."""
    if equation.primitive is primitives.convert_element_type_p:
        return shape_of(equation.invars[0]).dtype.itemsize <= shape_of(equation.outvars[0]).dtype.itemsize
    return equation.primitive in VIEWS


def _is_heavy(equation: JaxprEqn) -> bool:
    return is_product(equation) or any(nested(equation))


def _split(backward: PhaseCode) -> tuple[PhaseCode, PhaseCode]:
    """Holds back the products that feed nothing but a weight's gradient. Loops and remats stay whole."""
    urgent = [atom for atoms in backward.stores.values() for atom in atoms]
    for equation in backward.equations:
        if _is_heavy(equation):
            urgent += equation.invars if is_product(equation) else equation.outvars
    now = set(map(id, needed_for(backward.equations, urgent, effects=True)))
    waiting = [equation for equation in backward.equations if id(equation) not in now]
    deferred = descendants(waiting, [var for equation in waiting if is_product(equation) for var in equation.outvars])
    late: dict[int, Atom] = {
        i: atom for i, atom in backward.gradients.items() if isinstance(atom, Var) and atom in deferred
    }
    return (
        replace(
            backward,
            equations=[e for e in backward.equations if deferred.isdisjoint(e.outvars)],
            gradients={i: atom for i, atom in backward.gradients.items() if i not in late},
        ),
        replace(
            backward,
            equations=[e for e in waiting if not deferred.isdisjoint(e.outvars)],
            loads={},
            stores={},
            gradients=late,
        ),
    )


def _tidy(code: PhaseCode) -> PhaseCode:
    equations = needed_for(code.equations, code.outputs, effects=True)
    used = set(free_variables(equations, code.outputs))
    return replace(
        code,
        equations=equations,
        constants={var: value for var, value in code.constants.items() if var in used},
        inputs={var: source for var, source in code.inputs.items() if var in used},
    )
