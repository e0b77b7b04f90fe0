"""The one order in which the host hands out all devices' jobs."""

from collections import Counter, defaultdict
from functools import cached_property
from itertools import pairwise

from ipujax.schedules._schedule import Schedule
from ipujax.schedules._simulation import Costs, Span, without_barriers
from ipujax.schedules._tasks import Job, Kind, Phase, Task, job_begun_by, recomputable


class DispatchOrder:
    """This executor's `Pacing`.

    Attributes:
        waves: Jobs that do not depend on each other. Their messages are sent once all of them have been handed out,
            or a receiver in another process would wait for a message before it began its own job.
        fused: The phases that make up one job, or none.
    """

    executor = "mpmd"
    description = "with each device waiting only for its inputs"
    gathers_weights = False

    def __init__(self, schedule: Schedule, recompute: bool) -> None:
        self.schedule, self.fused = schedule, _fusable(schedule)
        self.recomputed = recomputable(schedule.stages, self.fused) if recompute else set()
        steps = schedule.steps or schedule.earliest_steps
        by_step: dict[int, list[Job]] = defaultdict(list)
        for task in (task for order in schedule.orders for task in order):
            if job := job_begun_by(task, self.fused):
                by_step[steps[task]].append(job)
        self.waves = [by_step[step] for step in sorted(by_step)]

    @property
    def rounds(self) -> int:
        return len(self.waves)

    @cached_property
    def dispatches(self) -> int:
        return sum(map(len, self.waves))

    @property
    def exchanges(self) -> int:
        mapping = self.schedule.mapping
        crossings = sum(sender != receiver for sender, receiver in pairwise(mapping))
        return crossings * self.schedule.micro_batches * (1 + self.schedule.training) // self.schedule.devices

    @cached_property
    def stash_depths(self) -> list[int]:
        depths, held = [0] * self.schedule.stages, Counter[int]()
        for task in (task for order in self.schedule.orders for task in order):
            if self.schedule.training and task.kind != Kind.WEIGHT_GRADIENT and task.phase not in self.fused:
                held[task.stage] += 1 if task.kind == Kind.FORWARD else -1
                depths[task.stage] = max(depths[task.stage], held[task.stage])
        return depths

    def as_run(self, costs: Costs) -> list[Span]:
        return self.ideally(costs)

    def ideally(self, costs: Costs) -> list[Span]:
        return without_barriers(self.schedule.orders, self.schedule.stages, costs)


def _fusable(schedule: Schedule) -> tuple[Phase, ...]:
    """The last stage's two passes, if its device always runs one straight after the other."""
    forward, backward = Phase(Kind.FORWARD, schedule.stages - 1), Phase(Kind.BACKWARD, schedule.stages - 1)
    order = schedule.orders[schedule.mapping[-1]]
    followers = dict(pairwise(order))
    turns = all(followers.get(Task(*forward, m)) == Task(*backward, m) for m in range(schedule.micro_batches))
    return (forward, backward) if turns else ()
