"""The layouts that `autoplan` considers: their predicted times, and the table that compares them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import NamedTuple

import jax

from ipujax._compiler.tracing.equations import bytes_of
from ipujax._planning.balance import Layers
from ipujax._planning.cost import Machine
from ipujax._planning.layout import Layout, spread_of
from ipujax._planning.planner import Planner
from ipujax._planning.reports.display import Table, in_bytes, in_seconds
from ipujax._runtime.protocol import Executor, Pacing
from ipujax._util.devices import usable_cores
from ipujax.schedules._simulation import duration
from ipujax.schedules._tasks import Kind

OVERLAPPING_SCHEDULES = ("grouped", "1f1b", "zero_bubble")  # those that `autoplan` and a profile's advice try
_RUNNERS_UP = 5
_LONGEST_MAPPING = 16


@dataclass(order=True)
class Candidate:
    seconds: float
    order: int  # breaks ties in favour of the simpler layout
    layout: Layout = field(compare=False)
    layers: Layers = field(compare=False)
    smaller: Iterator[Layers] | None = field(compare=False)  # None until its cuts have been tuned
    exchange_seconds: float = field(compare=False)
    bubble: float = field(compare=False)
    executor: str = field(compare=False)


class Refusal(NamedTuple):
    candidate: Candidate
    need: int
    exact: bool = False  # or else `need` is a lower bound
    culprit: str = "weights"  # the use that is too large


class Fitting(NamedTuple):
    candidate: Candidate
    need: int
    executor: Executor
    measured_seconds: float | None = None


def devices_used(layout: Layout) -> int:
    return layout.replicas * (max(layout.device_mapping or [0]) + 1) * spread_of(layout).mesh_size


def predict(
    planner: Planner, layout: Layout, layers: Layers, smaller: Iterator[Layers] | None, order: int, device: jax.Device
) -> Candidate:
    machine, pacing, replicas = Machine.of(device), planner.pacing(layout, len(layers) + 1), layout.replicas
    schedule, shapes = pacing.schedule, planner.outline.shapes
    costs = planner.chain(machine).costs(layers, pacing)
    longest, total = duration(pacing.as_run(costs)), sum(costs.values()) * schedule.micro_batches
    state = bytes_of(jax.tree.leaves((shapes.weights, shapes.optimizer, shapes.ema))) * planner.traced.training
    update = 2 * machine.flops_per_byte * state / (replicas if spread_of(layout).sharded else 1)
    own = (longest + update / schedule.devices) / spread_of(layout).mesh_size
    # CPU devices share the machine's cores.
    shared = (total + update) * replicas / _cores() if device.platform == "cpu" else 0

    stages = [planner.layers[first:last] for first, last in pairwise([0, *layers, len(planner.layers)])]
    weights = max(stage_weights(planner, layers)) * (schedule.stages // schedule.devices)
    moved: float = pacing.exchanges * max(stage[-1].sent_bytes for stage in stages)
    moved += 2 * weights * ((pacing.is_one_program and schedule.devices > 1) + (replicas - 1) / replicas)
    exchange = moved / machine.sent_bytes_per_second + pacing.exchanges * machine.seconds_per_collective
    exchange += _streaming_seconds(planner, layout, layers, pacing, machine) / schedule.devices
    dispatch = pacing.dispatches * machine.seconds_per_dispatch
    seconds = max(max(own, shared) / machine.flops_per_second, dispatch) + exchange
    bubble = 1 - total / (longest * schedule.devices) if longest else 0.0
    return Candidate(seconds, order, layout, layers, smaller, exchange, bubble, pacing.executor)


def stage_weights(planner: Planner, layers: Layers) -> list[int]:
    """Each stage's bytes."""
    stages = (planner.layers[first:last] for first, last in pairwise([0, *layers, len(planner.layers)]))
    return [sum({name: size for layer in stage for name, size in layer.weights.items()}.values()) for stage in stages]


def _streaming_seconds(planner: Planner, layout: Layout, layers: Layers, pacing: Pacing, machine: Machine) -> float:
    """Over all devices, as if no work hid any transfer."""
    spread, shapes, weights = spread_of(layout), planner.outline.shapes, stage_weights(planner, layers)
    visits = (list(visit) for order in pacing.orders for _, visit in groupby(order, lambda task: task.stage))
    # A visit with a backward pass also sends its totals away.
    visited = sum(weights[visit[0].stage] * (1 + (visit[-1].kind != Kind.FORWARD)) for visit in visits)
    waiting = [layer.sent_bytes if layout.recompute else layer.activation_bytes for layer in planner.layers]
    moved = {
        "weights": visited + 3 * bytes_of(shapes.weights) * planner.traced.training,
        "optimizer": 2 * bytes_of(jax.tree.leaves(shapes.optimizer)),
        "ema": 2 * bytes_of(jax.tree.leaves(shapes.ema)),
        "stash": 2 * sum(waiting) * pacing.schedule.micro_batches,
    }
    offloaded = sum(moved[name] / (layout.replicas if name in spread.sharded else 1) for name in spread.offload)
    # One gathering and one scattering cost no more than adding up the replicas' totals does anyway.
    gathered = max(visited - 2 * sum(weights), 0) * (1 - 1 / layout.replicas) * ("weights" in spread.sharded)
    return offloaded / machine.host_bytes_per_second + gathered / machine.sent_bytes_per_second


def _cores() -> int:
    """Several processes must rank layouts alike, so they ignore which cores each is allowed to use."""
    return usable_cores() if jax.process_count() == 1 else jax.process_count() * (os.cpu_count() or 1)


def describe(layout: Layout) -> str:
    extra = {False: "", True: ", recompute", "layers": ", recompute layers"}[layout.recompute]
    extra += ", shard weights" if layout.shard_weights else ", shard optimizer" * layout.shard_optimizer_state
    extra += f", offload {'+'.join(layout.offload)}" * bool(layout.offload)
    extra += "".join(f", {name}={size}" for name, size in spread_of(layout).stage_mesh)
    mapping = list(layout.device_mapping or ())
    stages = mapping if len(mapping) <= _LONGEST_MAPPING else f"{len(mapping)} stages on {max(mapping) + 1} device(s)"
    return f"{layout.replicas} x {stages}, {layout.schedule}{extra}"


def table_of(found: list[Fitting], refused: list[Refusal], slower: list[Candidate]) -> Table:
    best = found[0].candidate

    def row(candidate: Candidate, outcome: str) -> list[str]:
        time = candidate.seconds / best.seconds if best.seconds else 1
        return [describe(candidate.layout), candidate.executor, f"{time:.2f}x", outcome]

    def why_slower(candidate: Candidate) -> str:
        reasons = {
            "no faster, and less simple": candidate.seconds == best.seconds,
            f"uses {(used := devices_used(candidate.layout))} device(s)": used < devices_used(best.layout),
            "repeats forward passes": candidate.layout.recompute and not best.layout.recompute,
            f"idles {candidate.bubble:.0%} of the time": candidate.bubble > best.bubble + 0.005,
            "exchanges more": candidate.exchange_seconds > best.exchange_seconds,
        }
        return "; ".join(reason for reason, holds in reasons.items() if holds) or "more work on a device"

    rows = []
    for candidate, need, _, seconds in found:
        outcome = [f"chosen: {in_bytes(need)} on the fullest device"] * (candidate is best)
        outcome += [] if seconds is None else [f"measured {in_seconds(seconds)}"]
        rows.append(row(candidate, "; ".join(outcome)))
    for candidate, size, exact, _ in refused[:_RUNNERS_UP]:
        rows.append(row(candidate, f"over budget: needs {'' if exact else 'at least '}{in_bytes(size)}"))
    rows += [row(candidate, why_slower(candidate)) for candidate in slower[:_RUNNERS_UP]]
    header = ["replicas x mapping, schedule", "executor", "predicted time", "outcome"]
    return Table("Layouts considered", header, rows, left=[header[0], header[1], header[3]])
