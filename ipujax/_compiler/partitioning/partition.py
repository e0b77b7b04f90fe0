"""Decides in which stage each equation runs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._compiler.marks import CHECKPOINT, STAGE_ENTRY, STAGE_SCOPE
from ipujax._compiler.partitioning.layers import find_bands, with_bands
from ipujax._compiler.traced import Role, Traced
from ipujax._compiler.tracing.equations import (
    at_any_depth,
    descendants,
    is_named,
    needed_for,
    nested,
    reduces_to_scalar,
    variables,
)
from ipujax._compiler.tracing.refusals import source_line

_SCOPE = re.compile(rf"{STAGE_SCOPE}(\d+)")


@dataclass(frozen=True)
class Partition:
    """The stage of each equation, before the program is cut.

    Attributes:
        traced: The program, with its scans and stacked arrays cut.
        equations: Those that matter, in order.
        stages: Each one's stage. None floats: it runs in every stage that uses its result.
    """

    traced: Traced
    equations: list[JaxprEqn]
    stages: list[int | None]
    count: int


def live_equations(traced: Traced) -> tuple[list[JaxprEqn], list[bool]]:
    """The equations that matter, and whether each floats.

    Work on weights alone floats, or weights would turn into messages. So does work on random state
    alone, which every stage can repeat exactly.
    """
    outputs = [*traced.jaxpr.outputs, *traced.writes.values()]
    equations = needed_for(traced.jaxpr.equations, outputs, effects=True)
    for equation in equations:
        _refuse_nested(equation, CHECKPOINT, "ipujax.checkpoint", "use ipujax.scan(..., checkpoints=k)")
    effectful = [var for equation in equations if equation.effects for var in equation.outvars]
    data = descendants(equations, [*traced.with_role(Role.BATCH, Role.RUNNING, Role.GATHERED), *effectful])
    weights = descendants(equations, traced.with_role(Role.WEIGHT, Role.FROZEN))
    counters = descendants(equations, traced.with_role(Role.COUNTER))
    anchored = data | (weights & counters)
    return equations, [not e.effects and anchored.isdisjoint(e.outvars) for e in equations]


def partition_by_marks(traced: Traced) -> Partition:
    marks: dict[int, int | None] = {}
    before: dict[int, int] = {}
    current = 0
    for equation in traced.jaxpr.equations:
        if traced.training:  # a decoding loop calls the whole model, and runs in one stage
            _refuse_nested(equation, STAGE_ENTRY, "ipujax.stage", "cut a scan with Layout(split=...)")
        found = _SCOPE.findall(str(equation.source_info.name_stack))
        current = int(found[-1]) if found else current
        marks[id(equation)], before[id(equation)] = current if found else None, current
    equations, floats = live_equations(traced)
    hidden = _bookkeeping(traced, equations)
    binding = [None if index in hidden else marks[id(equation)] for index, equation in enumerate(equations)]
    stages = _resolve(equations, floats, binding, [before[id(e)] for e in equations], strict=traced.training)
    present = {stage for stage in [*marks.values(), *stages] if stage is not None} or {0}
    missing = sorted(set(range(max(present))) - present)
    if missing and traced.training:
        raise ValueError(
            f"There is a gap in the stage numbers: the model has stages {sorted(present)} but no stage "
            f"{missing[0]}. Number the stages 0, 1, 2, ... and choose devices with Layout(device_mapping=...)."
        )
    return settle(traced, equations, stages, max(present) + 1)


def settle(traced: Traced, equations: list[JaxprEqn], stages: Sequence[int | None], count: int) -> Partition:
    """Moves the operations that are better done elsewhere than where they were written."""
    if bands := find_bands(traced, equations, stages):
        before = dict(zip(map(id, equations), stages, strict=True))
        traced, sources = with_bands(traced, bands)
        equations, floats = live_equations(traced)
        stages = [
            None if own else before.get(id(sources.get(id(equation))), count - 1)
            for equation, own in zip(equations, floats, strict=True)
        ]
    stages = list(stages)
    _anchor_work_on_weights(traced, equations, stages, count)
    _delay_bookkeeping(traced, equations, stages)
    return Partition(traced, equations, stages, count)


def _refuse_nested(equation: JaxprEqn, name: str, mark: str, remedy: str) -> None:
    for inner in nested(equation):
        if is_named(inner, name):
            raise ValueError(
                f"{mark} at {source_line(inner)} is inside a {equation.primitive.name.rstrip('2')}, which "
                f"runs as one operation and cannot be cut. Move the mark outside it, or {remedy}."
            )


def _readers(equations: list[JaxprEqn]) -> list[list[int]]:
    maker = {var: index for index, equation in enumerate(equations) for var in equation.outvars}
    readers: list[list[int]] = [[] for _ in equations]
    for index, equation in enumerate(equations):
        for var in variables(equation.invars):
            if var in maker:
                readers[maker[var]].append(index)
    return readers


def _resolve(
    equations: list[JaxprEqn], floats: list[bool], marks: list[int | None], before: list[int], strict: bool
) -> list[int | None]:
    """The stage of each equation.

    A marked equation keeps its stage. An unmarked one takes that of the last mark before it, but no later than any
    marked equation that depends on it, and never earlier than its operands.

    Unless it is `strict`, a value that would flow to an earlier stage takes its readers along to its own.
    """
    readers = _readers(equations)
    latest = [max(before, default=0)] * len(equations)
    for index in reversed(range(len(equations))):
        mark = marks[index]
        bounds = [latest[reader] for reader in readers[index]] if mark is None else [mark]
        latest[index] = min(bounds, default=latest[index])
    stages: list[int | None] = []
    made_in: dict[Var, tuple[int, JaxprEqn]] = {}
    for index, equation in enumerate(equations):
        if floats[index]:
            stages.append(None)
            continue
        sources = [made_in[var] for var in variables(equation.invars) if var in made_in]
        earliest, maker = max(sources, key=lambda source: source[0], default=(0, equation))
        mark = marks[index]
        if strict and mark is not None and earliest > mark:
            raise ValueError(
                f"A value flows to an earlier stage: stage {earliest} makes it at {source_line(maker)}, and "
                f"stage {mark} uses it at {source_line(equation)}. Number the stages in the order the data "
                "passes through them; to return to a device, repeat it in Layout(device_mapping=...)."
            )
        stage = max(earliest, min(before[index], latest[index]))
        stages.append(stage)
        made_in |= dict.fromkeys(equation.outvars, (stage, equation))
    return stages


def _anchor_work_on_weights(traced: Traced, equations: list[JaxprEqn], stages: list[int | None], count: int) -> None:
    """Gives a stage to the floating work that must not be repeated, and to all that follows from it.

    A weight is reduced to a scalar where it already is, so that an L2 term does not fetch them all. A custom VJP runs
    in the first stage that needs it, since its rule may be no linear one, and so must see the sum of all gradients.
    """
    weights_of = {var: {var} for var in traced.with_role(Role.WEIGHT, Role.FROZEN)}
    trained = descendants(equations, traced.with_role(Role.WEIGHT) if traced.training else ())
    stages_of: dict[Var, set[int]] = defaultdict(set)
    penalties = {}
    for index, (equation, stage) in enumerate(zip(equations, stages, strict=True)):
        weights = set().union(*(weights_of.get(var, ()) for var in variables(equation.invars)))
        if stage is not None:
            for weight in weights:
                stages_of[weight].add(stage)
        elif weights and reduces_to_scalar(equation):
            penalties[index] = weights
        else:
            weights_of |= dict.fromkeys(equation.outvars, weights)

    readers, first_use, anchored = _readers(equations), [count - 1] * len(equations), set()
    for index in reversed(range(len(equations))):
        stage, equation = stages[index], equations[index]
        first_use[index] = min((first_use[r] for r in readers[index]), default=count - 1) if stage is None else stage
        shared = set.intersection(*(stages_of[weight] for weight in penalties[index])) if index in penalties else set()
        if shared and min(shared) <= first_use[index]:
            first_use[index] = min(shared)
            anchored.add(index)
        elif stage is None and not trained.isdisjoint(equation.outvars) and _has_custom_vjp(equation):
            anchored.add(index)
    for index in range(len(equations)):
        if index in anchored and stages[index] is None:
            stages[index] = first_use[index]
            anchored.update(readers[index])


def _has_custom_vjp(equation: JaxprEqn) -> bool:
    return any(inner.primitive is primitives.custom_vjp_call_p for inner in at_any_depth([equation]))


def unseen_equations(traced: Traced, equations: list[JaxprEqn]) -> set[int]:
    """The equations that neither the results nor an effect depend on."""
    seen = {id(equation) for equation in needed_for(equations, traced.jaxpr.outputs, effects=True)}
    return {index for index, equation in enumerate(equations) if id(equation) not in seen}


def _bookkeeping(traced: Traced, equations: list[JaxprEqn]) -> set[int]:
    """The equations that only keep running state up to date. Marks do not bind them."""
    from_state = descendants(equations, traced.with_role(Role.RUNNING))
    return {
        index for index in unseen_equations(traced, equations) if not from_state.isdisjoint(equations[index].outvars)
    }


def _delay_bookkeeping(traced: Traced, equations: list[JaxprEqn], stages: list[int | None]) -> None:
    """Gathers a running statistic's updates in one stage, so that stages can share a BatchNorm."""
    written, readers = set(variables(traced.writes.values())), _readers(equations)
    for index in sorted(_bookkeeping(traced, equations), reverse=True):
        if written.isdisjoint(equations[index].outvars):
            stages[index] = min(stages[reader] or 0 for reader in readers[index])
