"""A schedule in lock-step.

Time passes in *ticks*. In a tick each device runs its jobs, and then all exchange their messages. A value
that a later job needs waits in a *slot* of a buffer.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from heapq import heappop, heappush
from itertools import pairwise
from typing import NamedTuple

from ipujax.schedules._schedule import Schedule
from ipujax.schedules._simulation import Costs, Span, without_barriers
from ipujax.schedules._tasks import Job, Kind, Link, Phase, Task, job_begun_by, links_into, recomputable

Time = tuple[int, int]  # a tick, and a job's place among its device's jobs in that tick


class Channel(NamedTuple):
    """Messages that share one permutation: no device sends or receives two of them."""

    links: tuple[Link, ...]
    slots: int


class LockStep:
    """What every device does at every tick of one update, for one replica. It is this executor's `Pacing`.

    Attributes:
        ticks: `ticks[t][d]` lists the jobs of device d in tick t. An idle device has no entry.
        fused: The phases that make up one job, or none.
    """

    executor = "spmd"
    gathers_weights = True
    dispatches = 1

    def __init__(self, schedule: Schedule, recompute: bool = False) -> None:
        self.schedule, self.fused = schedule, _fusable(schedule, recompute)
        self.recomputed = recomputable(schedule.stages, self.fused) if recompute else set()
        tick_of = _tick_of_each_task(schedule)
        by_tick: dict[int, dict[int, list[Job]]] = defaultdict(dict)
        # Backward tasks go first within a tick, since they free a slot that a forward task can take.
        for task in sorted(tick_of, key=lambda task: (task.kind == Kind.FORWARD, task.stage)):
            if job := job_begun_by(task, self.fused):
                by_tick[tick_of[task]].setdefault(schedule.mapping[task.stage], []).append(job)
        self.ticks = [by_tick[tick] for tick in sorted(by_tick)]

    @cached_property
    def times(self) -> dict[Task, Time]:
        return {
            task: (tick, lane)
            for tick, devices in enumerate(self.ticks)
            for jobs in devices.values()
            for lane, job in enumerate(jobs)
            for task in job.tasks
        }

    @cached_property
    def slot_tables(self) -> dict[Link, list[int]]:
        """For each link, the slot in which each micro-batch waits. Links inside a job are left out."""
        tables = {}
        for phase in self.schedule.phases:
            for link in links_into(phase, self.schedule.stages):
                if link.source in self.fused and link.target in self.fused:
                    continue
                waits = [
                    (self.times[Task(*link.source, m)], self.times[Task(*link.target, m)])
                    for m in range(self.schedule.micro_batches)
                ]
                if not link.is_stash:  # a message arrives after the tick's jobs have read theirs
                    waits = [((start[0], 0), (end[0], 0)) for start, end in waits]
                tables[link] = _assign_slots(waits)
        return tables

    @cached_property
    def slots(self) -> dict[Link, int]:
        """The most micro-batches that ever wait on each link."""
        return {link: max(table) + 1 for link, table in self.slot_tables.items()}

    @cached_property
    def channels(self) -> list[Channel]:
        groups: list[list[Link]] = []
        for link in self.slots:
            if link.is_stash:
                continue
            sender, receiver = self.ends(link)
            for group in groups:
                if all(sender != ends[0] and receiver != ends[1] for ends in map(self.ends, group)):
                    group.append(link)
                    break
            else:
                groups.append([link])
        return [Channel(tuple(group), max(self.slots[link] for link in group)) for group in groups]

    def ends(self, link: Link) -> tuple[int, int]:
        return self.schedule.mapping[link.source.stage], self.schedule.mapping[link.target.stage]

    @property
    def rounds(self) -> int:
        return len(self.ticks)

    @property
    def exchanges(self) -> int:
        return len(self.ticks) * len(self.channels) * (self.schedule.devices > 1)

    @property
    def stash_depths(self) -> list[int]:
        stages = range(self.schedule.stages)
        return [self.slots.get(Link(Phase(Kind.FORWARD, s), Phase(Kind.BACKWARD, s)), 0) for s in stages]

    @property
    def description(self) -> str:
        return f"in {len(self.ticks)} lock-step ticks"

    def as_run(self, costs: Costs) -> list[Span]:
        """Every tick waits for its slowest device."""
        spans, now = [], 0.0
        for devices in self.ticks:
            tick_start = now
            for device, jobs in sorted(devices.items()):
                time = tick_start
                for task in (task for job in jobs for task in job.tasks):
                    spans.append(Span(task, device, time, time := time + costs[task.phase]))
                now = max(now, time)
        return spans

    def ideally(self, costs: Costs) -> list[Span]:
        orders: list[list[Task]] = [[] for _ in range(self.schedule.devices)]
        for span in self.as_run(costs):
            orders[span.device].append(span.task)
        return without_barriers(orders, self.schedule.stages, costs)


def _is_paired(schedule: Schedule) -> bool:
    """Two stages can keep 1F1B's order with a forward and a backward in each tick, so that neither waits."""
    return schedule.name == "1f1b" and schedule.stages == len(set(schedule.mapping)) == 2


def _tick_of_each_task(schedule: Schedule) -> Mapping[Task, int]:
    if schedule.steps is not None:
        return schedule.steps
    if not _is_paired(schedule):
        return schedule.earliest_steps
    forward, backward = Kind.FORWARD, Kind.BACKWARD
    first = {Phase(forward, 0): 0, Phase(forward, 1): 1, Phase(backward, 1): 1, Phase(backward, 0): 2}
    return {Task(*phase, m): tick + m for phase, tick in first.items() for m in range(schedule.micro_batches)}


def _fusable(schedule: Schedule, recompute: bool) -> tuple[Phase, ...]:
    """The phases that run as one job: the last stage's two passes, in schedules where that delays no other device.

    Under "sequential" without recomputation, the stages just before it on the same device join in.
    """
    mapping = schedule.mapping
    unhindered = schedule.name in ("interleaved", "1f1b") and (len(set(mapping)) == 1 or _is_paired(schedule))
    if Phase(Kind.BACKWARD, 0) not in schedule.phases or not (unhindered or schedule.name in ("grouped", "sequential")):
        return ()
    first = schedule.stages - 1
    if schedule.name == "sequential" and not recompute:
        while first and mapping[first - 1] == mapping[-1]:
            first -= 1
    turn = range(first, schedule.stages)
    return (*(Phase(Kind.FORWARD, s) for s in turn), *(Phase(Kind.BACKWARD, s) for s in reversed(turn)))


def _assign_slots(waits: Sequence[tuple[Time, Time]]) -> list[int]:
    """A slot for each wait, out of as few as can be. If the waits begin and end in order, m gets `m % slots`."""
    table, count = [0] * len(waits), 0
    taken: list[tuple[Time, int]] = []  # a heap of slots, by the time at which each is free again
    for m in sorted(range(len(waits)), key=waits.__getitem__):
        start, end = waits[m]
        if taken and taken[0][0] <= start:
            _, table[m] = heappop(taken)
        else:
            table[m], count = count, count + 1
        heappush(taken, (end, table[m]))
    in_order = all(start < later and end < last for (start, end), (later, last) in pairwise(waits))
    return [m % count for m in range(len(waits))] if in_order else table
