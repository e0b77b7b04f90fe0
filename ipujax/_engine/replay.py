"""Repeats a trapped update slowly, on one device, to name the operation at fault."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from ipujax._engine.pipeline import Pipeline
from ipujax._engine.storage import TrainState
from ipujax._engine.update import Rule, summarise
from ipujax._graph.faults import Fault, Watcher, first_fault
from ipujax._graph.traced import Input, Role
from ipujax._schedule.tasks import Kind, Link, Phase
from ipujax.optim._trees import widen

_KINDS = {"invalid": "invalid operation", "overflow": "overflow", "divide": "divide by zero"}


def describe(fault: Fault, update: int) -> str:
    return (
        f"Floating-point trap: {_KINDS[fault.kind]} in update {update}, {fault.place}: {fault.operation} at "
        f"{fault.line}. The trainer keeps the weights from before this update. Check the data and the "
        "learning rate; in float16, lower the loss scale or use ipujax.optim.DynamicScale()."
    )


def find_fault(pipeline: Pipeline, rule: Rule, state: TrainState, frozen: Any, batch: Sequence[Any]) -> Fault | None:
    """The first fault of a trapped kind that reaches the loss, a gradient or the new state."""
    watcher = Watcher(rule.precision.traps)
    clocks = pipeline.clocks(state.model_state, rule.micro_batches)[1]
    running = [dict(enumerate(state.model_state)) for _ in range(pipeline.replicas)]
    scale = jnp.float32(1 if state.scale is None else state.scale.loss_scale)
    phases = sorted(pipeline.codes, key=lambda p: (0, p.stage) if p.kind is Kind.FORWARD else (1, -p.stage))

    def fetch(m: int, source: Input) -> Any:
        role, position = source
        if role is Role.BATCH:
            return batch[position].reshape(rule.micro_batches, -1, *batch[position].shape[1:])[m]
        if role in (Role.CLOCK, Role.LOSS_SCALE):
            return clocks[position][m] if role is Role.CLOCK else scale
        return {Role.WEIGHT: state.weights, Role.FROZEN: frozen}.get(role, running[m % pipeline.replicas])[position]

    def watch(phase: Phase, m: int, equations: list[Any], values: Any) -> None:
        derivatives = pipeline.codes[phase].stash_only
        for equation in equations:
            forward = phase.kind is Kind.FORWARD and id(equation) not in derivatives
            watcher.place = f"stage {phase.stage}, {'forward' if forward else 'backward'} pass of micro-batch {m}"
            watcher.run([equation], values)

    terms: list[list[Any]] = [[] for _ in state.weights]
    results = []
    tree: Any = jax.tree.structure(pipeline.traced.results)
    for m in range(rule.micro_batches):
        links: dict[Link, list[Any]] = {}
        watched = []
        for phase in phases:
            code = pipeline.codes[phase]
            value = code.execute(partial(fetch, m), links.__getitem__, partial(watch, phase, m))
            links |= {link: value(list(atoms)) for link, atoms in code.stores.items()}
            running[m % pipeline.replicas] |= value(code.writes)
            watched += [*value(code.writes).values(), *value(code.gradients).values()]
            if code.results:
                results.append({"loss": tree.unflatten(value(code.results[: tree.num_leaves]))["loss"]})
                watched += results[-1]["loss"] if pipeline.traced.weighted else [results[-1]["loss"]]
            weight = 1.0 if code.gradient_weight is None else value(code.gradient_weight)
            for position, gradient in value(code.gradients).items():
                terms[position].append((gradient, weight))
        if fault := first_fault(watched):
            return fault

    def finish(state: TrainState, terms: Any, results: Any) -> Any:
        figures, counts, _ = summarise(jax.tree.map(lambda *each: jnp.stack(each), *results))
        count = (
            1
            if rule.reduction == "sum"
            else rule.micro_batches
            if counts["loss"] is None
            else counts["loss"] + (counts["loss"] == 0)
        )
        zeros = widen(jax.tree.map(jnp.zeros_like, state.weights))
        totals = [sum((widen(g) * (w / count) for g, w in own), zero) for own, zero in zip(terms, zeros, strict=True)]
        gradients = rule.true_gradients(state, totals)
        return gradients, rule.apply(state, gradients, figures["loss"])

    watcher.place = "after the last stage, in accumulation or the optimizer"
    return first_fault(watcher.call(finish, state, terms, results))
