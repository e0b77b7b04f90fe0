"""How long orders of tasks take, given what each phase costs. Messages are free."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ipujax.schedules._tasks import Kind, Phase, Task, prerequisites

Costs = dict[Phase, float]


class Span(NamedTuple):
    task: Task
    device: int
    start: float
    end: float


def phase_costs(stages: Sequence[Sequence[float]], phases: Collection[Phase], recomputed: Collection[int]) -> Costs:
    """From each stage's (forward, input gradient, weight gradient). An unsplit backward does the last two."""
    costs = {Phase(kind, s): cost for s, three in enumerate(stages) for kind, cost in zip(Kind, three, strict=True)}
    phases = set(phases)
    for stage in range(len(stages)):
        if stage in recomputed:
            costs[Phase(Kind.BACKWARD, stage)] += costs[Phase(Kind.FORWARD, stage)]
        if (late := Phase(Kind.WEIGHT_GRADIENT, stage)) not in phases:
            costs[Phase(Kind.BACKWARD, stage)] += costs.pop(late)
    return costs


def start_times(orders: Sequence[Sequence[Task]], stages: int, cost: Callable[[Task], float]) -> dict[Task, float]:
    """When each task starts if every device works through its order and waits only for inputs."""
    starts: dict[Task, float] = {}
    ends: dict[Task, float] = {}
    free = [0.0] * len(orders)
    done = [0] * len(orders)
    ready = list(range(len(orders)))
    waiting_for: dict[Task, list[int]] = {}
    while ready:
        device = ready.pop()
        while done[device] < len(orders[device]):
            task = orders[device][done[device]]
            needs = prerequisites(task, stages)
            if unmet := [need for need in needs if need not in ends]:
                waiting_for.setdefault(unmet[0], []).append(device)
                break
            starts[task] = max([free[device], *(ends[need] for need in needs)])
            free[device] = ends[task] = starts[task] + cost(task)
            done[device] += 1
            ready += waiting_for.pop(task, [])
    for need, (device, *_) in waiting_for.items():
        raise ValueError(
            f"The schedule deadlocks: device {device} cannot run {orders[device][done[device]]} before {need}, "
            "which is never reached. Put each task after those that it needs."
        )
    return starts


def without_barriers(orders: Sequence[Sequence[Task]], stages: int, costs: Costs) -> list[Span]:
    """The orders as they would run if each device waited for nothing but its inputs."""
    starts = start_times(orders, stages, lambda task: costs[task.phase])
    return [
        Span(task, device, starts[task], starts[task] + costs[task.phase])
        for device, order in enumerate(orders)
        for task in order
    ]


def duration(spans: Sequence[Span]) -> float:
    return max(span.end for span in spans)
