"""Gathers what can be said about an executor before it runs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._compiler.program import StagedProgram
from ipujax._compiler.tracing.equations import body_of, bytes_of, is_product, shape_of, variables
from ipujax._compiler.tracing.refusals import source_line
from ipujax._planning.cost import Machine
from ipujax._planning.layout import Layout
from ipujax._planning.memory import TiedPaths, measure_memory, summarise_stages, weight_names
from ipujax._planning.reports.memory import Activation, Details
from ipujax._planning.reports.plan import Plan, Stages, layer_of
from ipujax._planning.reports.timeline import PREDICTED_UNIT, Timeline
from ipujax._runtime.protocol import Executor
from ipujax.schedules._simulation import Costs
from ipujax.schedules._tasks import Kind, Phase

_LISTED = 8


def make_plan(executor: Executor, layout: Layout, tied: TiedPaths) -> Plan:
    program, pacing = executor.program, executor.pacing
    timeline = Timeline(pacing, predicted_costs(executor), PREDICTED_UNIT, layout.stage_mesh)
    details = Details(timeline, executor.link_bytes(), largest_activations(program, tied), bool(layout.stage_mesh))
    memory = measure_memory(executor, layout, details=details)
    summaries = [
        replace(stage, activation_bytes=needs["activations"])
        for stage, needs in zip(summarise_stages(program, pacing.schedule.mapping, tied), memory.per_stage, strict=True)
    ]
    stages = Stages(summaries, program.traced.shapes.batch[0].shape[0], layout.replicas)
    return Plan(stages, memory, timeline, pacing.executor)


def predicted_costs(executor: Executor) -> Costs:
    machine = Machine.of(executor.devices.flat[0])
    return {phase: machine.effort_of(code) for phase, code in executor.program.phases.items()}


class _Source(NamedTuple):
    """Of a value: the last layer whose weights went into it, and the equation that makes it, inside any loop."""

    order: int
    layer: str = "-"
    maker: JaxprEqn | None = None


def largest_activations(program: StagedProgram, tied: TiedPaths) -> dict[Activation, int]:
    """With how many alike there are. They are those that are stashed, and any products that are larger still."""
    found = Counter[Activation]()
    for stage, names in enumerate(weight_names(program, tied)):
        code = program.phases[Phase(Kind.FORWARD, stage)]
        sources = dict.fromkeys((*code.inputs, *(var for own in code.loads.values() for var in own)), _Source(-1))
        of_weights = {var: layer_of(name) for var, name in names.items()}
        _follow(code.equations, of_weights, sources, count())
        makers = {var: own.maker for var, own in sources.items() if own.maker}
        stashes = (atoms for link, atoms in code.stores.items() if link.is_stash)
        kept = [var for atoms in stashes for var in variables(atoms) if var in makers]
        largest = max(map(_size, kept), default=0)
        passing = [
            var for var, maker in makers.items() if is_product(maker) and var in maker.outvars and _size(var) > largest
        ]
        for var in sorted([*kept, *passing], key=_size, reverse=True)[: 8 * _LISTED]:
            shape, line = shape_of(var), source_line(makers[var])
            found[Activation(_size(var), f"{shape.dtype}{list(shape.shape)}", stage, sources[var].layer, line)] += 1
    return dict(sorted(found.items(), key=lambda item: -item[0].size * item[1])[:_LISTED])


def _size(var: Var) -> int:
    return bytes_of([shape_of(var)])


def _follow(
    equations: Sequence[JaxprEqn], of_weights: dict[Var, str], sources: dict[Var, _Source], order: Iterator[int]
) -> None:
    """Adds each result to `sources`, and to `of_weights` too if it comes from weights alone."""
    for equation in equations:
        operands = variables(equation.invars)
        own = [of_weights[var] for var in operands if var in of_weights]
        earlier = [sources[var] for var in operands if var in sources and var not in of_weights]
        if own and not earlier:
            of_weights |= dict.fromkeys(equation.outvars, own[0])
        latest = _Source(next(order), own[0]) if own else max(earlier, key=lambda each: each.order, default=_Source(-1))
        sources |= dict.fromkeys(equation.outvars, latest._replace(maker=equation))
        if equation.primitive in (primitives.scan_p, primitives.remat_p):
            body = body_of(equation.params["jaxpr"])
            pairs = [(a, b) for a, b in zip(equation.invars, body.invars, strict=True) if isinstance(a, Var)]
            of_weights |= {inner: of_weights[outer] for outer, inner in pairs if outer in of_weights}
            sources |= {inner: sources[outer]._replace(maker=None) for outer, inner in pairs if outer in sources}
            _follow(body.eqns, of_weights, sources, order)
            for outer, result in zip(equation.outvars, body.outvars, strict=True):
                if isinstance(result, Var) and result in sources and sources[result].maker:
                    sources[outer] = sources[result]
