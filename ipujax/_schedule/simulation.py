"""How long a schedule takes, given what each phase costs. Messages are free."""

from collections.abc import Sequence
from typing import NamedTuple

from ipujax._schedule.schedule import Schedule
from ipujax._schedule.tables import start_times
from ipujax._schedule.tasks import Kind, Phase, Task

Costs = dict[Phase, float]


class Span(NamedTuple):
    task: Task
    device: int
    start: float
    end: float


def phase_costs(schedule: Schedule, stages: Sequence[Sequence[float]]) -> Costs:
    """From each stage's (forward, input gradient, weight gradient). An unsplit backward does the last two."""
    costs = {Phase(kind, s): cost for s, three in enumerate(stages) for kind, cost in zip(Kind, three, strict=True)}
    for stage in range(schedule.stages):
        if stage in schedule.recomputed:
            costs[Phase(Kind.BACKWARD, stage)] += costs[Phase(Kind.FORWARD, stage)]
        if (late := Phase(Kind.WEIGHT_GRADIENT, stage)) not in schedule.phases:
            costs[Phase(Kind.BACKWARD, stage)] += costs.pop(late)
    return costs


def in_lock_step(schedule: Schedule, costs: Costs) -> list[Span]:
    """As the engine runs it: every tick waits for its slowest device."""
    spans, now = [], 0.0
    for devices in schedule.ticks:
        tick_start = now
        for device, jobs in enumerate(devices):
            time = tick_start
            for task in (task for job in jobs for task in job.tasks):
                spans.append(Span(task, device, time, time := time + costs[task.phase]))
            now = max(now, time)
    return spans


def ideally(schedule: Schedule, costs: Costs) -> list[Span]:
    """The same order on each device, waiting for nothing but inputs."""
    orders = [
        [task for tick in schedule.ticks for job in tick[d] for task in job.tasks] for d in range(schedule.devices)
    ]
    starts = start_times(orders, schedule.stages, lambda task: costs[task.phase])
    return [
        Span(task, schedule.mapping[task.stage], start, start + costs[task.phase]) for task, start in starts.items()
    ]


def duration(spans: Sequence[Span]) -> float:
    return max(span.end for span in spans)
