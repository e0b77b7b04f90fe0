"""A schedule in lock-step.

Time passes in *ticks*. In a tick each device runs its jobs, and then all exchange their messages. A value
that a later job needs waits in a *slot* of a buffer.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from heapq import heappop, heappush
from itertools import groupby, pairwise
from typing import NamedTuple

from ipujax._runtime.protocol import Pacing, Recompute
from ipujax.schedules._orders import one_f_one_b
from ipujax.schedules._schedule import Schedule
from ipujax.schedules._simulation import Costs, Span
from ipujax.schedules._tasks import Kind, Link, Phase, Task, links_into

Time = tuple[int, int]  # a tick, and a job's place among its device's jobs in that tick


class Channel(NamedTuple):
    """Messages that share one permutation: no device sends or receives two of them."""

    links: tuple[Link, ...]
    slots: int


class LockStep(Pacing):
    """The `Pacing` of this executor: what every device does at every tick of one update, for one replica.

    Attributes:
        ticks: `ticks[t][d]` lists the jobs of device d in round t. An idle device has no entry.
    """

    executor = "spmd"
    is_one_program = True
    dispatches = 1

    def __init__(self, schedule: Schedule, recompute: Recompute = False) -> None:
        tick_of = _tick_of_each_task(schedule)
        super().__init__(schedule, tick_of, _fusable(schedule, tick_of, bool(recompute)), recompute)
        by_device = (groupby(jobs, lambda job: schedule.mapping[job.phases[0].stage]) for jobs in self.rounds)
        self.ticks = [{device: list(jobs) for device, jobs in own} for own in by_device]
        self.description = f"in {len(self.ticks)} lock-step ticks"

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
    def exchanges(self) -> int:
        return len(self.ticks) * len(self.channels) * (self.schedule.devices > 1)

    def as_run(self, costs: Costs) -> list[Span]:
        """Every tick waits for its slowest device."""
        spans, now = [], 0.0
        for devices in self.ticks:
            tick_start = now
            for device, jobs in devices.items():
                time = tick_start
                for task in (task for job in jobs for task in job.tasks):
                    spans.append(Span(task, device, time, time := time + costs[task.phase]))
                now = max(now, time)
        return spans


def _tick_of_each_task(schedule: Schedule) -> Mapping[Task, int]:
    """Two stages can keep 1F1B's orders with a forward and a backward task in each tick, so that neither waits."""
    is_pair = schedule.formula is None and schedule.stages == len(set(schedule.mapping)) == 2
    if not (is_pair and schedule.orders == one_f_one_b(schedule.mapping, schedule.micro_batches)):
        return schedule.steps
    forward, backward = Kind.FORWARD, Kind.BACKWARD
    first = {Phase(forward, 0): 0, Phase(forward, 1): 1, Phase(backward, 1): 1, Phase(backward, 0): 2}
    return {Task(*phase, m): tick + m for phase, tick in first.items() for m in range(schedule.micro_batches)}


def _fusable(schedule: Schedule, tick_of: Mapping[Task, int], recompute: bool) -> tuple[Phase, ...]:
    """The phases that run as one job: the last stage's two passes, if they follow each other and delay no device.

    If micro-batches go through one at a time, without recomputation, the stages just before it on its device join in.
    """
    mapping, last, micro_batches = schedule.mapping, schedule.stages - 1, range(schedule.micro_batches)
    if not schedule.training or schedule.splits_backward:
        return ()

    def tick(kind: Kind, stage: int, micro_batch: int) -> int:
        return tick_of[Task(kind, stage, micro_batch)]

    follow = all(tick(Kind.BACKWARD, last, m) <= tick(Kind.FORWARD, last, m) + 1 for m in micro_batches)
    one_at_a_time = all(
        tick(Kind.BACKWARD, 0, m) < tick(Kind.FORWARD, 0, later) for m, later in pairwise(micro_batches)
    )
    # A tick that has both passes of a stage is as long as the fused job anyway.
    ticks_are_double = len({(own, task.stage) for task, own in tick_of.items()}) < len(tick_of)
    if not (follow and (one_at_a_time or ticks_are_double or len(set(mapping)) == 1)):
        return ()
    first = last
    while one_at_a_time and not recompute and first and mapping[first - 1] == mapping[-1]:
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
