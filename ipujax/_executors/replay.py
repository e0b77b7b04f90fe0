"""Repeats a trapped update slowly, on one device, to name the operation at fault."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from ipujax._executors.faults import Fault, Watcher, first_fault
from ipujax._graph.equations import Values
from ipujax._graph.staged import StagedProgram
from ipujax._graph.traced import Input, Role
from ipujax._state.figures import Results, nonzero, summarise
from ipujax._state.update_rule import Arrays, State, UpdateRule
from ipujax.optim._trees import widen
from ipujax.schedules._tasks import Kind, Link, Phase

Terms = list[list[tuple[jax.Array, jax.Array | float]]]  # for each weight: its gradients, and how much each counts

_KINDS = {"invalid": "invalid operation", "overflow": "overflow", "divide": "divide by zero"}


def describe(fault: Fault, update: int) -> str:
    return (
        f"Floating-point trap: {_KINDS[fault.kind]} in update {update}, {fault.place}: {fault.operation} at "
        f"{fault.line}. The trainer keeps the weights from before this update. Check the data and the "
        "learning rate; in float16, lower the loss scale or use ipujax.optim.DynamicScale()."
    )


def find_fault(
    program: StagedProgram, rule: UpdateRule, replicas: int, state: State, batch: Sequence[np.ndarray]
) -> Fault | None:
    """The first fault of a trapped kind that reaches the loss, a gradient or the new state."""
    watcher, traced = Watcher(rule.precision.traps), program.traced
    clocks = program.advance_clocks(state.variables, rule.micro_batches).clocks
    running = [dict(enumerate(traced.banding.state.cut(state.variables))) for _ in range(replicas)]
    weights, frozen = traced.banding.weights.cut(state.weights), traced.banding.frozen.cut(state.frozen)
    phases = program.serial_order

    def fetch(m: int, source: Input) -> jax.Array:
        role, position = source
        if role is Role.BATCH:
            return batch[position].reshape(rule.micro_batches, -1, *batch[position].shape[1:])[m]
        if role in (Role.WEIGHT, Role.FROZEN):
            return (weights if role is Role.WEIGHT else frozen)[position]
        if role is Role.LOSS_SCALE:
            return rule.scale_of(state)
        return clocks[position][m] if role is Role.CLOCK else running[m % replicas][position]

    def watch(phase: Phase, m: int, equations: list[JaxprEqn], values: Values) -> None:
        derivatives = program.phases[phase].stash_only
        for equation in equations:
            forward = phase.kind is Kind.FORWARD and id(equation) not in derivatives
            watcher.place = f"stage {phase.stage}, {'forward' if forward else 'backward'} pass of micro-batch {m}"
            watcher.run([equation], values)

    terms: Terms = [[] for _ in weights]
    losses = []
    for m in range(rule.micro_batches):
        links: dict[Link, Sequence[jax.Array]] = {}
        watched = []
        for phase in phases:
            made = program.phases[phase].execute(partial(fetch, m), links.__getitem__, partial(watch, phase, m))
            links |= made.stores
            running[m % replicas] |= made.writes
            watched += [*made.writes.values(), *made.gradients.values()]
            if made.results:
                loss = traced.result_tree.unflatten(made.results)["loss"]
                losses.append({"loss": loss})
                watched += loss if traced.weighted else [loss]
            for position, gradient in made.gradients.items():
                terms[position].append((gradient, 1.0 if made.gradient_weight is None else made.gradient_weight))
        if fault := first_fault(watched):
            return fault

    def finish(state: State, terms: Terms, losses: list[Results]) -> tuple[Arrays, State]:
        figures, counts, *_ = summarise(jax.tree.map(lambda *each: jnp.stack(each), *losses))
        count: jax.Array | int = 1 if rule.reduction == "sum" else rule.micro_batches
        if counts["loss"] is not None:
            count = nonzero(counts["loss"])
        zeros = widen(jax.tree.map(jnp.zeros_like, traced.shapes.weights))
        totals = [sum((widen(g) * (w / count) for g, w in own), zero) for own, zero in zip(terms, zeros, strict=True)]
        gradients = rule.true_gradients(state, traced.banding.weights.join(totals))
        # A replay follows a line search's direction, but does not search along it.
        return gradients, rule.descend(state, gradients, figures["loss"], objective=lambda _: figures["loss"])

    watcher.place = "after the last stage, in accumulation or the optimizer"
    return first_fault(watcher.call(finish, state._replace(frozen=[]), terms, losses))
