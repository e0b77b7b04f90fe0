"""Turns stages into the code of their forward, backward and weight-gradient phases.

Each stage's forward and backward passes are traced together, once. Its phases are slices of that one
program, so stashing, recomputing and splitting the backward pass only move the lines between them.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from ipujax._graph.cut import Stage, carrying_gradient, cut
from ipujax._graph.placement import Placement
from ipujax._graph.program import (
    PRODUCTS,
    VIEWS,
    Atom,
    Program,
    Values,
    at_any_depth,
    free_variables,
    is_named,
    needed_for,
    nested,
    read,
    run,
    shape_of,
    trace,
    variables,
)
from ipujax._graph.streaming import rearrangements, runs_in_segments
from ipujax._graph.traced import Input, Role, Traced
from ipujax._schedule.tasks import Kind, Link, Phase

_TURN = "ipujax_turn"
_SCALAR = jax.ShapeDtypeStruct((), jnp.float32)


@dataclass(frozen=True)
class PhaseCode:
    """What one phase reads, computes and hands on.

    Attributes:
        inputs: What it reads from the weights, the batch and the state.
        loads, stores: What it takes from, and leaves for, other phases of the same micro-batch.
        gradients: Its share of each weight's gradient, and `gradient_weight` how much that counts.
        results: The traced function's results and weighting, in the last stage's forward phase.
    """

    equations: list[JaxprEqn]
    constants: Values
    inputs: dict[Var, Input]
    loads: dict[Link, Sequence[Var]]
    stores: dict[Link, Sequence[Atom]]
    writes: dict[int, Atom] = field(default_factory=dict)
    results: Sequence[Atom] = ()
    gradients: dict[int, Atom] = field(default_factory=dict)
    gradient_weight: Atom | None = None

    @property
    def outputs(self) -> list[Atom]:
        stored = [atom for atoms in self.stores.values() for atom in atoms]
        weight = [] if self.gradient_weight is None else [self.gradient_weight]
        return [*stored, *self.writes.values(), *self.results, *self.gradients.values(), *weight]

    def execute(
        self,
        fetch: Callable[[Input], Any],
        load: Callable[[Link], Sequence[Any]],
        runner: Callable[[list[JaxprEqn], Values], None] = run,
    ) -> Callable[[Any], Any]:
        """Runs the phase. Returns a function from any pytree of its atoms to their values."""
        values = self.constants | {var: fetch(source) for var, source in self.inputs.items()}
        for link, loaded in self.loads.items():
            values.update(zip(loaded, load(link), strict=True))
        runner(self.equations, values)
        return lambda atoms: jax.tree.map(lambda atom: read(values, [atom])[0], atoms)

    @property
    def stash_only(self) -> set[int]:
        """The ids of the equations that only prepare derivatives for a later phase."""
        sent = replace(self, stores={link: atoms for link, atoms in self.stores.items() if not link.is_stash})
        return set(map(id, self.equations)) - set(map(id, needed_for(self.equations, sent.outputs, effects=True)))

    @property
    def convolves(self) -> bool:
        return any(e.primitive is primitives.conv_general_dilated_p for e in at_any_depth(self.equations))

    @property
    def uses_float16(self) -> bool:
        everything = at_any_depth(self.equations)
        return any(getattr(var.aval, "dtype", None) == jnp.float16 for e in everything for var in e.outvars)

    def positions(self, role: Role) -> list[int]:
        return [source.position for source in self.inputs.values() if source.role is role]


@dataclass(frozen=True)
class Differentiated:
    """One stage's forward and backward passes, before they are sliced into phases."""

    forward: PhaseCode
    backward: PhaseCode | None
    checkpointed: bool = False


def differentiate(traced: Traced, placement: Placement, rewrite: Callable[[Program], Program]) -> list[Differentiated]:
    """Every stage's passes. `rewrite` sees both together, so it needs no derivative rules."""
    smooth = carrying_gradient(traced, placement) if traced.training else set()
    results = len(jax.tree.leaves(traced.results))
    seeded = [results] if traced.training else []  # the outputs that a gradient comes back for
    passes = []
    for index, stage in reversed(list(enumerate(cut(traced, placement)))):
        both, seeded = _trace_stage(traced, stage, index, placement.count, smooth, seeded, rewrite)
        passes.append(both)
    return passes[::-1]


def _trace_stage(
    traced: Traced,
    stage: Stage,
    index: int,
    count: int,
    smooth: set[Var],
    seeded: list[int],
    rewrite: Callable[[Program], Program],
) -> tuple[Differentiated, list[int]]:
    last = index == count - 1
    free = free_variables(stage.equations, stage.outputs)
    received = set(stage.received)
    direct = [var for var in free if var in traced.inputs and var not in received]
    primals = [*stage.received, *direct]
    varied = [var for var in primals if var in smooth] if seeded else []
    incoming = [_SCALAR] if last else [shape_of(stage.sent[i]) for i in seeded] + [_SCALAR] * traced.weighted

    def both_passes(*arguments: Any) -> list[Any]:
        values = traced.program.constants | dict(zip(primals, arguments, strict=False))
        if not traced.training:
            return stage.compute(values)

        def forward(*varying: Any) -> tuple[list[Any], list[Any]]:
            outputs = stage.compute(values | dict(zip(varied, varying, strict=True)))
            return [outputs[i] for i in seeded], outputs

        ends, pullback, outputs = jax.vjp(forward, *read(values, varied), has_aux=True)
        checkpoint_name(0, _TURN)
        seeds = [seed.astype(end.dtype) for seed, end in zip(arguments[len(primals) :], ends, strict=False)]
        return [*outputs, *pullback(seeds)]

    shapes = [*map(shape_of, primals), *(incoming if traced.training else ())]
    program = rewrite(trace(both_passes, shapes, final=True))
    renamed = dict(zip(primals, program.inputs, strict=False))
    inputs = {renamed[var]: traced.inputs[var] for var in direct}
    sent, rest = program.outputs[: len(stage.sent)], program.outputs[len(stage.sent) :]
    turn = next((i for i, e in enumerate(program.equations) if is_named(e, _TURN)), len(program.equations))
    results = len(jax.tree.leaves(traced.results))
    here, before, after = ([Phase(kind, index + step) for kind in Kind] for step in (0, -1, 1))
    forward = PhaseCode(
        program.equations[:turn],
        program.constants,
        inputs,
        loads={Link(before[0], here[0]): program.inputs[: len(stage.received)]} if index else {},
        stores={} if last else {Link(here[0], after[0]): sent},
        writes=dict(zip(stage.writes, rest, strict=False)),
        results=[*sent[:results], *sent[results + 1 :]] if last else (),
    )
    if not traced.training:
        return Differentiated(forward, None), []

    # A gradient that is always zero is not sent: 0 * inf in the stage before would make it NaN.
    zeros = _constant_zeros(program)
    found = zip(varied, rest[len(stage.writes) :], strict=True)
    gradients = {var: atom for var, atom in found if not _is_zero(atom, zeros)}
    returned = [i for i, var in enumerate(stage.received) if var in gradients]
    seeds = program.inputs[len(primals) :]
    weight = [sent[-1] if last else seeds[-1]] if traced.weighted else []
    message = [*(gradients[stage.received[i]] for i in returned), *weight]
    backward = PhaseCode(
        program.equations[turn + 1 :],
        program.constants,
        inputs | {seeds[0]: Input(Role.LOSS_SCALE, 0)} if last else inputs,
        loads={} if last else {Link(after[1], here[1]): seeds},
        stores={Link(here[1], before[1]): message} if index else {},
        gradients={traced.inputs[var].position: gradients[var] for var in direct if var in gradients},
        gradient_weight=weight[0] if weight else None,
    )
    return Differentiated(forward, backward, stage.has_checkpoints), returned


def _constant_zeros(program: Program) -> set[Var]:
    zeros: set[Var] = set()
    for equation in program.equations:
        copies = equation.primitive in (*VIEWS, primitives.convert_element_type_p)
        if copies and _is_zero(equation.invars[0], zeros):
            zeros.update(equation.outvars)
    return zeros


def _is_zero(atom: Atom, zeros: set[Var]) -> bool:
    return not np.any(atom.val) if isinstance(atom, Literal) else atom in zeros


def slice_phases(
    passes: Sequence[Differentiated], recomputed: Collection[int], split_backward: bool
) -> dict[Phase, PhaseCode]:
    codes = {}
    for index, both in enumerate(passes):
        phases = [Phase(kind, index) for kind in Kind]
        chain = [both.forward]
        if both.backward is not None:
            recompute = index in recomputed and not both.checkpointed
            chain = list(_join(both.forward, both.backward, Link(*phases[:2]), recompute))
            if split_backward:
                chain[1:] = _join(*_split(chain[1]), Link(*phases[1:]), recompute=False)
        for phase, code in zip(phases, chain, strict=False):
            codes[phase] = _tidy(code)
    return codes


def _join(early: PhaseCode, late: PhaseCode, link: Link, recompute: bool) -> tuple[PhaseCode, PhaseCode]:
    """Lets `late` rebuild what is cheap, or with `recompute` all it can, and stashes the rest."""
    # Running state will have moved on by then; every other input can be read again.
    inputs = {var: source for var, source in late.inputs.items() if source.role is not Role.RUNNING}
    steady = {*early.constants, *(v for v, s in inputs.items() if s.role not in (Role.BATCH, Role.CLOCK))}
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
    equations = needed_for(repeatable, free_variables(own, late.outputs)) + own
    known = {*inputs, *late.constants, *(var for loaded in late.loads.values() for var in loaded)}
    stash = [var for var in free_variables(equations, late.outputs) if var not in known]
    return (
        replace(early, stores={**early.stores, link: stash}),
        replace(late, equations=equations, inputs=inputs, loads={**late.loads, link: stash}),
    )


def _is_view(equation: JaxprEqn) -> bool:
    """Whether the result is as well kept in the form of the operand, which is never larger."""
    if equation.primitive is primitives.convert_element_type_p:
        return shape_of(equation.invars[0]).dtype.itemsize <= shape_of(equation.outvars[0]).dtype.itemsize
    return equation.primitive in VIEWS


def _is_heavy(equation: JaxprEqn) -> bool:
    return equation.primitive in PRODUCTS or any(nested(equation))


def _split(backward: PhaseCode) -> tuple[PhaseCode, PhaseCode]:
    """Holds back the products that feed nothing but a weight's gradient. Loops and remats stay whole."""
    urgent = [atom for atoms in backward.stores.values() for atom in atoms]
    for equation in backward.equations:
        if _is_heavy(equation):
            urgent += equation.invars if equation.primitive in PRODUCTS else equation.outvars
    now = set(map(id, needed_for(backward.equations, urgent, effects=True)))
    waiting = [equation for equation in backward.equations if id(equation) not in now]
    deferred = {var for equation in waiting if equation.primitive in PRODUCTS for var in equation.outvars}
    for equation in waiting:
        if not deferred.isdisjoint(variables(equation.invars)):
            deferred.update(equation.outvars)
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
