"""Searches layouts in the order of their predicted time, and takes the first that fits."""

import heapq
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise, product
from typing import NamedTuple

import jax
import numpy as np

from ipujax._executors.homes import REPLICA, STAGE
from ipujax._graph.equations import bytes_of
from ipujax._layout import Layout, budget_bytes, executor_of, spread_of
from ipujax._planning.memory import fullest_count, measure_memory
from ipujax._planning.planner import Cuts, Layers, Planner
from ipujax._reports.display import Table, in_bytes
from ipujax.schedules._simulation import duration, phase_costs


class Machine(NamedTuple):
    """Round figures for one device. Only their ratios matter, since times are only compared."""

    flops_per_second: float
    bytes_per_second: float
    seconds_per_collective: float
    seconds_per_dispatch: float


_CPU, _ACCELERATOR = Machine(5e10, 2e9, 5e-5, 2e-4), Machine(1e14, 1e11, 1e-5, 2e-4)
_RUNNERS_UP = 5


@dataclass(order=True)
class Candidate:
    seconds: float
    order: int  # breaks ties in favour of the simpler layout
    layout: Layout = field(compare=False)
    layers: Layers = field(compare=False)
    smaller: Iterator[Layers] = field(compare=False)
    exchange_seconds: float = field(compare=False)
    bubble: float = field(compare=False)
    executor: str = field(compare=False)


class Refusal(NamedTuple):
    candidate: Candidate
    need: int
    exact: bool  # or else `need` is a lower bound


def search(planner: Planner, base: Layout, devices: int, platform: str) -> tuple[Layout, Table]:
    """The layout, and a table of it and its rivals. `base` gives the options that are not searched."""
    refused: list[Refusal] = []
    for start in _with_last_resorts(planner, base, devices):
        if found := _first_that_fits(planner, start, devices, platform, refused):
            return found
    if not refused:
        raise ValueError(
            f"No layout of at most {devices} device(s) fills its stage mesh and gives every process one. Allow more."
        )
    smallest, need, exact = min(refused, key=lambda refusal: (not refusal.exact, refusal.need))
    raise ValueError(
        f"No layout on {devices} device(s) fits the budget of {in_bytes(budget_bytes(base) or 0)}. The nearest "
        f"({_describe(smallest.layout)}) needs {'' if exact else 'at least '}{in_bytes(need)}. Use more devices, "
        "smaller micro-batches, checkpoints in the model, or Layout(offload=('optimizer',))."
    )


def _with_last_resorts(planner: Planner, base: Layout, devices: int) -> Iterator[Layout]:
    """The base, then the executor that needs less memory, and then ever larger stage meshes."""
    yield base
    if base.executor == "spmd" or planner.outline.searches_line:
        return
    if executor_of(base) == "auto":
        yield replace(base, executor="mpmd")
    if base.stage_mesh is None:
        [axis, *_] = [name for name in planner.outline.annotated_axes if name not in (REPLICA, STAGE)] or ["model"]
        yield from (replace(base, stage_mesh={axis: 2**power}) for power in range(1, devices.bit_length()))


def _first_that_fits(
    planner: Planner, base: Layout, devices: int, platform: str, refused: list[Refusal]
) -> tuple[Layout, Table] | None:
    budget, queue = budget_bytes(base), []
    tried = [replace(candidate.layout, executor=candidate.executor) for candidate, _, _ in refused]
    for order, layout in enumerate(each for each in _layouts(planner, base, devices) if each not in tried):
        choices = planner.choices(layout, len(layout.device_mapping or ()))
        queue.append(_predict(planner, layout, next(choices), choices, order, platform))
    heapq.heapify(queue)
    while queue:
        candidate = heapq.heappop(queue)
        layout, cuts = candidate.layout, tuple(planner.starts[layer] for layer in candidate.layers)
        if budget is not None and (need := _even_share(planner, layout)) > budget:  # then no other cuts can help
            refused.append(Refusal(candidate, need, exact=False))
            continue
        executor = planner.build_at(layout, cuts, len(cuts) + 1)
        need, exact = sum(fullest_count(executor).values()), False
        if budget is None or need <= budget:
            memory = measure_memory(executor, layout)
            need, exact = memory.device_bytes, memory.refusal is None
            if memory.fits:
                return _named(planner, layout, cuts), _table(candidate, need, refused, sorted(queue))
        refused.append(Refusal(candidate, need, exact))
        if (layers := next(candidate.smaller, None)) is not None:
            heapq.heappush(queue, _predict(planner, layout, layers, candidate.smaller, candidate.order, platform))
    return None


def _even_share(planner: Planner, layout: Layout) -> int:
    """A device's bytes of state if that were spread perfectly. It is known without building anything."""
    shapes = planner.outline.shapes
    kept = [getattr(shapes, name) for name in ("optimizer", "ema") if name not in layout.offload]
    extra = bytes_of(jax.tree.leaves(kept)) // (layout.replicas if layout.shard_optimizer_state else 1)
    return (bytes_of(shapes.model.flat) + extra) // (_devices_used(layout) // layout.replicas)


def _devices_used(layout: Layout) -> int:
    return layout.replicas * (max(layout.device_mapping or [0]) + 1) * spread_of(layout).mesh_size


def _layouts(planner: Planner, base: Layout, devices: int) -> Iterator[Layout]:
    traced, mesh_size = planner.traced, spread_of(base).mesh_size
    alone = traced.training and (traced.unaveraged_state() or traced.steering_state())
    for depth, replicas in product(range(1, devices + 1), [1] if alone else range(1, devices + 1)):
        if not jax.process_count() <= depth * replicas * mesh_size <= devices or planner.micro_batches % replicas:
            continue
        line = tuple(range(depth))
        shapes = [("sequential", line)]
        if depth > 1:
            shapes = [(name, line) for name in ("grouped", "1f1b", "zero_bubble", "sequential")]
            shapes += [("1f1b", line * 2), ("zero_bubble", line + line[::-1])]
        else:  # on one device, stages serve only to be recomputed
            shapes += [("sequential", line * stages) for stages in (2, 4)]
        if not traced.training:  # with no backward pass, these schedules are all the same
            shapes = shapes[:1]
        for (schedule, mapping), recompute in product(shapes, (False, True) if traced.training else (False,)):
            if len(mapping) <= len(planner.starts) and (depth > 1 or recompute == (len(mapping) > 1)):
                changes = {"schedule": schedule, "device_mapping": mapping, "recompute": recompute}
                yield replace(base, replicas=replicas, split=len(mapping), **changes)  # type: ignore[arg-type]


def _predict(
    planner: Planner, layout: Layout, layers: Layers, smaller: Iterator[Layers], order: int, platform: str
) -> Candidate:
    on_cpu = platform == "cpu"
    machine = _CPU if on_cpu else _ACCELERATOR
    pacing = planner.pacing(layout, len(layers) + 1)
    schedule = pacing.schedule
    stages = [planner.layers[first:last] for first, last in pairwise([0, *layers, len(planner.layers)])]
    work = [
        [(layer.forward_flops, layer.backward_flops, layer.weight_gradient_flops) for layer in own] for own in stages
    ]
    costs = phase_costs([np.sum(parts, axis=0).tolist() for parts in work], schedule.phases, pacing.recomputed)
    longest, total = duration(pacing.as_run(costs)), sum(costs.values()) * schedule.micro_batches
    # CPU devices share the machine's cores.
    shared = total * layout.replicas / (jax.process_count() * (os.cpu_count() or 1)) if on_cpu else 0

    weights = max(sum({k: v for layer in own for k, v in layer.weights.items()}.values()) for own in stages)
    weights *= schedule.stages // schedule.devices
    moved: float = pacing.exchanges * max(own[-1].sent_bytes for own in stages)
    moved += 2 * weights * ((pacing.gathers_weights and schedule.devices > 1) + (layout.replicas - 1) / layout.replicas)
    exchange = moved / machine.bytes_per_second + pacing.exchanges * machine.seconds_per_collective
    dispatch = pacing.dispatches * machine.seconds_per_dispatch
    seconds = max(max(longest / spread_of(layout).mesh_size, shared) / machine.flops_per_second, dispatch) + exchange
    bubble = 1 - total / (longest * schedule.devices) if longest else 0.0
    return Candidate(seconds, order, layout, layers, smaller, exchange, bubble, pacing.executor)


def _named(planner: Planner, layout: Layout, cuts: Cuts) -> Layout:
    """Spells the cuts as paths. A weight used twice may have no such name; `split=n` then finds them."""
    spellings = [planner.splitter.reads[cut][0].paths for cut in cuts]
    for rank in range(max(map(len, spellings), default=0)):
        paths = [own[min(rank, len(own) - 1)] for own in spellings]
        try:
            if tuple(planner.splitter.cuts_at(paths)) == cuts:
                return replace(layout, split=paths)
        except ValueError:
            continue
    return layout


def _describe(layout: Layout) -> str:
    extra = ", recompute" if layout.recompute else ""
    extra += "".join(f", {name}={size}" for name, size in spread_of(layout).stage_mesh)
    return f"{layout.replicas} x {list(layout.device_mapping or ())}, {layout.schedule}{extra}"


def _table(best: Candidate, need: int, refused: list[Refusal], slower: list[Candidate]) -> Table:
    def row(candidate: Candidate, outcome: str) -> list[str]:
        return [
            _describe(candidate.layout),
            candidate.executor,
            f"{candidate.seconds / best.seconds if best.seconds else 1:.2f}x",
            outcome,
        ]

    def why_slower(candidate: Candidate) -> str:
        reasons = {
            "no faster, and less simple": candidate.seconds == best.seconds,
            f"uses {(used := _devices_used(candidate.layout))} device(s)": used < _devices_used(best.layout),
            "repeats forward passes": candidate.layout.recompute and not best.layout.recompute,
            f"idles {candidate.bubble:.0%} of the time": candidate.bubble > best.bubble + 0.005,
            "exchanges more": candidate.exchange_seconds > best.exchange_seconds,
        }
        return "; ".join(reason for reason, holds in reasons.items() if holds) or "more arithmetic on a device"

    rows = [row(best, f"chosen: {in_bytes(need)} on the fullest device")]
    for candidate, size, exact in refused[:_RUNNERS_UP]:
        rows.append(row(candidate, f"over budget: needs {'' if exact else 'at least '}{in_bytes(size)}"))
    rows += [row(candidate, why_slower(candidate)) for candidate in slower[:_RUNNERS_UP]]
    header = ["replicas x mapping, schedule", "executor", "predicted time", "outcome"]
    return Table("Layouts considered", header, rows, left=[header[0], header[1], header[3]])
