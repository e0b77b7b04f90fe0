"""Differentiates each stage.

A stage's forward and backward passes are traced together, once. Its phases are slices of that one program, so
stashing, recomputing and splitting the backward pass only move the lines between them.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Var

from ipujax._compiler.fusible import keeping_fusibles
from ipujax._compiler.partitioning.cut import Stage, carrying_gradient, cut
from ipujax._compiler.partitioning.partition import Partition
from ipujax._compiler.phases.scan_stash import shrink_scan_stashes
from ipujax._compiler.program import PhaseCode, constant_zeros, is_zero
from ipujax._compiler.traced import Input, Role, Traced
from ipujax._compiler.tracing.equations import FlatJaxpr, form_of, free_variables, is_named, read, shape_of
from ipujax._compiler.tracing.flattening import trace
from ipujax._compiler.tracing.meshes import trace_on_its_mesh, without_meshes
from ipujax._compiler.tracing.refusals import refuse_unsupported
from ipujax.schedules._tasks import Kind, Link, Phase

_TURN = "ipujax_turn"
_SCALAR = jax.ShapeDtypeStruct((), jnp.float32)


@dataclass(frozen=True)
class Differentiated:
    """One stage's forward and backward passes, before they are sliced into phases."""

    forward: PhaseCode
    backward: PhaseCode | None
    checkpointed: bool = False


def differentiate(
    partition: Partition, rewrite: Callable[[FlatJaxpr], FlatJaxpr] | None, by_layer: bool = False
) -> list[Differentiated]:
    """Every stage's passes. `rewrite` sees both together, so it needs no derivative rules.

    With no `rewrite` the passes are only to be measured. Stages that are alike then share one trace, and so its
    constants and source lines. With `by_layer`, the backward pass rebuilds one layer at a time.
    """
    traces: dict[Hashable, FlatJaxpr] = {}
    traced = partition.traced
    smooth = carrying_gradient(traced, partition) if traced.training else set()
    seeded = [traced.result_count] if traced.training else []  # the outputs that a gradient comes back for
    passes = []
    for index, stage in reversed(list(enumerate(cut(traced, partition, by_layer)))):
        both, seeded = _trace_stage(traced, stage, index, partition.count, smooth, seeded, rewrite, traces)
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
    counted = traced.name_outputs(traced.jaxpr.outputs).weighting
    incoming = [_SCALAR] if last else [shape_of(stage.sent[i]) for i in seeded]
    incoming += [shape_of(counted.divisor)] if counted and not last else []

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

    def trace_both() -> FlatJaxpr:  # only now are the rules of custom derivatives run
        with keeping_fusibles(True):
            both = trace_on_its_mesh(lambda: trace(both_passes, shapes, final=True))
        refuse_unsupported(both.equations)
        return both

    shapes = [*map(shape_of, primals), *(incoming if traced.training else ())]
    if rewrite is None:
        form = form_of(primals, stage.equations, [*stage.outputs, *varied]), len(varied), tuple(seeded), tuple(shapes)
        flat = traces[form] = traces.get(form) or trace_both()
    else:
        flat = shrink_scan_stashes(rewrite(without_meshes(trace_both())), slice(len(stage.received), len(primals)))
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
    zeros = constant_zeros(flat.equations)
    found = zip(varied, rest[len(stage.writes) :], strict=True)
    gradients = {var: atom for var, atom in found if not is_zero(atom, zeros)}
    returned = [i for i, var in enumerate(stage.received) if var in gradients]
    seeds = flat.inputs[len(primals) :]  # the loss scale in the last stage, and elsewhere the next stage's message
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
    return Differentiated(forward, backward, bool(stage.stretches)), returned


def _message(kind: Kind, sender: int, receiver: int) -> Link:
    return Link(Phase(kind, sender), Phase(kind, receiver))
