"""Turns stages into the code of their forward, backward and weight-gradient phases.

Each stage's forward and backward passes are traced together, once. Its phases are slices of that one
program, so stashing, recomputing and splitting the backward pass only move the lines between them.
"""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from ipujax._graph.cut import Stage, carrying_gradient, cut
from ipujax._graph.equations import (
    PRODUCTS,
    VIEWS,
    Atom,
    FlatJaxpr,
    Values,
    form_of,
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
from ipujax._graph.placement import Placement
from ipujax._graph.streaming import rearrangements, runs_in_segments
from ipujax._graph.traced import Input, Role, Traced, Weighting
from ipujax.schedules._tasks import Kind, Link, Phase

Leaf = TypeVar("Leaf")

_TURN = "ipujax_turn"
_SCALAR = jax.ShapeDtypeStruct((), jnp.float32)
# Elementwise work that takes less time to repeat than its result takes to store and load. Comparisons are left out:
# a rebuilt value may be rounded differently, and then no longer equals the maximum that was stashed.
_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "integer_pow", "square", "max", "min", "select_n"}


class PhaseOutputs(NamedTuple, Generic[Leaf]):
    """What a phase hands on. `PhaseCode` explains the fields."""

    stores: Mapping[Link, Sequence[Leaf]]
    writes: dict[int, Leaf]
    results: Sequence[Leaf]
    weighting: Weighting[Leaf] | None
    gradients: dict[int, Leaf]
    gradient_weight: Leaf | None


@dataclass(frozen=True)
class PhaseCode:
    """What one phase reads, computes and hands on.

    Attributes:
        inputs: What it reads from the weights, the batch and the state.
        loads, stores: What it takes from, and leaves for, other phases of the same micro-batch.
        gradients: Its share of each weight's gradient, and `gradient_weight` how much that counts.
        results: The traced function's results, in the last stage's forward phase.
        weighting: Beside them, for a `Weighted` loss: how much the micro-batch counts.
    """

    equations: list[JaxprEqn]
    constants: Values
    inputs: dict[Var, Input]
    loads: dict[Link, Sequence[Var]]
    stores: dict[Link, Sequence[Atom]]
    writes: dict[int, Atom] = field(default_factory=dict)
    results: Sequence[Atom] = ()
    weighting: Weighting[Atom] | None = None
    gradients: dict[int, Atom] = field(default_factory=dict)
    gradient_weight: Atom | None = None

    @property
    def _outputs(self) -> PhaseOutputs[Atom]:
        return PhaseOutputs(
            self.stores, self.writes, self.results, self.weighting, self.gradients, self.gradient_weight
        )

    @property
    def outputs(self) -> list[Atom]:
        return jax.tree.leaves(self._outputs)

    def execute(
        self,
        fetch: Callable[[Input], jax.Array],
        load: Callable[[Link], Sequence[jax.Array]],
        runner: Callable[[list[JaxprEqn], Values], None] = run,
    ) -> PhaseOutputs[jax.Array]:
        values = self.constants | {var: fetch(source) for var, source in self.inputs.items()}
        for link, loaded in self.loads.items():
            values.update(zip(loaded, load(link), strict=True))
        runner(self.equations, values)
        return jax.tree.map(lambda atom: read(values, [atom])[0], self._outputs)

    @property
    def stash_only(self) -> set[int]:
        """The ids of the equations that only prepare derivatives for a later phase."""
        sent = replace(self, stores={link: atoms for link, atoms in self.stores.items() if not link.is_stash})
        return set(map(id, self.equations)) - set(map(id, needed_for(self.equations, sent.outputs, effects=True)))

    @property
    def sparse_gradients(self) -> dict[int, JaxprEqn]:
        """The gradients that are some rows added to zeros, as an embedding's is, with the equation that adds them."""
        zeros = _constant_zeros(self.equations)
        scatters = (e for e in self.equations if e.primitive is primitives.scatter_add_p)
        makers = {equation.outvars[0]: equation for equation in scatters if _is_zero(equation.invars[0], zeros)}
        return {i: makers[atom] for i, atom in self.gradients.items() if isinstance(atom, Var) and atom in makers}

    def positions(self, role: Role) -> list[int]:
        return [source.position for source in self.inputs.values() if source.role is role]


@dataclass(frozen=True)
class Differentiated:
    """One stage's forward and backward passes, before they are sliced into phases."""

    forward: PhaseCode
    backward: PhaseCode | None
    checkpointed: bool = False


def differentiate(
    traced: Traced, placement: Placement, rewrite: Callable[[FlatJaxpr], FlatJaxpr] | None
) -> list[Differentiated]:
    """Every stage's passes. `rewrite` sees both together, so it needs no derivative rules.

    With no `rewrite` the passes are only to be measured. Stages that are alike then share one trace, and so its
    constants and source lines.
    """
    traces: dict[Hashable, FlatJaxpr] = {}
    smooth = carrying_gradient(traced, placement) if traced.training else set()
    seeded = [traced.result_count] if traced.training else []  # the outputs that a gradient comes back for
    passes = []
    for index, stage in reversed(list(enumerate(cut(traced, placement)))):
        both, seeded = _trace_stage(traced, stage, index, placement.count, smooth, seeded, rewrite, traces)
        passes.append(both)
    return passes[::-1]


def _trace_stage(
    traced: Traced,
    stage: Stage,
    index: int,
    count: int,
    smooth: set[Var],
    seeded: list[int],
    rewrite: Callable[[FlatJaxpr], FlatJaxpr] | None,
    traces: dict[Hashable, FlatJaxpr],
) -> tuple[Differentiated, list[int]]:
    last = index == count - 1
    free = free_variables(stage.equations, stage.outputs)
    received = set(stage.received)
    direct = [var for var in free if var in traced.inputs and var not in received]
    primals = [*stage.received, *direct]
    varied = [var for var in primals if var in smooth] if seeded else []
    incoming = [_SCALAR] if last else [shape_of(stage.sent[i]) for i in seeded] + [_SCALAR] * traced.weighted

    def both_passes(*arguments: jax.Array) -> list[jax.Array]:
        values = traced.jaxpr.constants | dict(zip(primals, arguments, strict=False))
        if not traced.training:
            return stage.compute(values)

        def forward(*varying: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
            outputs = stage.compute(values | dict(zip(varied, varying, strict=True)))
            return [outputs[i] for i in seeded], outputs

        ends, pullback, outputs = jax.vjp(forward, *read(values, varied), has_aux=True)
        checkpoint_name(0, _TURN)
        seeds = [seed.astype(end.dtype) for seed, end in zip(arguments[len(primals) :], ends, strict=False)]
        return [*outputs, *pullback(seeds)]

    shapes = [*map(shape_of, primals), *(incoming if traced.training else ())]
    if rewrite is None:
        form = form_of(primals, stage.equations, [*stage.outputs, *varied]), len(varied), tuple(seeded), tuple(shapes)
        flat = traces[form] = traces.get(form) or trace(both_passes, shapes, final=True)
    else:
        flat = rewrite(trace(both_passes, shapes, final=True))
    renamed = dict(zip(primals, flat.inputs, strict=False))
    inputs = {renamed[var]: traced.inputs[var] for var in direct}
    sent, rest = flat.outputs[: len(stage.sent)], flat.outputs[len(stage.sent) :]
    turn = next((i for i, e in enumerate(flat.equations) if is_named(e, _TURN)), len(flat.equations))
    results, _, weighting = traced.name_outputs(sent) if last else ((), None, None)
    forward = PhaseCode(
        flat.equations[:turn],
        flat.constants,
        inputs,
        loads={_message(Kind.FORWARD, index - 1, index): flat.inputs[: len(stage.received)]} if index else {},
        stores={} if last else {_message(Kind.FORWARD, index, index + 1): sent},
        writes=dict(zip(stage.writes, rest, strict=False)),
        results=results,
        weighting=weighting,
    )
    if not traced.training:
        return Differentiated(forward, None), []

    # A gradient that is always zero is not sent: 0 * inf in the stage before would make it NaN.
    zeros = _constant_zeros(flat.equations)
    found = zip(varied, rest[len(stage.writes) :], strict=True)
    gradients = {var: atom for var, atom in found if not _is_zero(atom, zeros)}
    returned = [i for i, var in enumerate(stage.received) if var in gradients]
    seeds = flat.inputs[len(primals) :]
    # A micro-batch's weight starts in the last stage, and travels back at the end of each message.
    weight = [weighting.divisor if weighting else seeds[-1]] if traced.weighted else []
    message = [*(gradients[stage.received[i]] for i in returned), *weight]
    backward = PhaseCode(
        flat.equations[turn + 1 :],
        flat.constants,
        inputs | {seeds[0]: Input(Role.LOSS_SCALE, 0)} if last else inputs,
        loads={} if last else {_message(Kind.BACKWARD, index + 1, index): seeds},
        stores={_message(Kind.BACKWARD, index, index - 1): message} if index else {},
        gradients={traced.inputs[var].position: gradients[var] for var in direct if var in gradients},
        gradient_weight=weight[0] if weight else None,
    )
    return Differentiated(forward, backward, stage.has_checkpoints), returned


def _message(kind: Kind, sender: int, receiver: int) -> Link:
    return Link(Phase(kind, sender), Phase(kind, receiver))


def _constant_zeros(equations: list[JaxprEqn]) -> set[Var]:
    zeros: set[Var] = set()
    for equation in equations:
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
        forward, backward, late = (Phase(kind, index) for kind in Kind)
        codes[forward] = both.forward
        if both.backward is not None:
            recompute = index in recomputed and not both.checkpointed
            codes[forward], codes[backward] = _join(both.forward, both.backward, Link(forward, backward), recompute)
            if split_backward:
                codes[backward], codes[late] = _join(*_split(codes[backward]), Link(backward, late), recompute=False)
    return {phase: _tidy(code) for phase, code in codes.items()}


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
    chosen, at_hand = set(map(id, repeated)), set(at_hand)
    for equation in equations:
        cheap = id(equation) in chosen or equation.primitive.name in _ARITHMETIC
        if cheap and at_hand.issuperset(variables(equation.invars)):
            chosen.add(id(equation))
            at_hand.update(equation.outvars)
    return [equation for equation in equations if id(equation) in chosen]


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
