"""A tick table as the engine runs it: fused jobs, the slots that values wait in, and channels."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from ipujax._schedule.tables import is_paired, tick_table
from ipujax._schedule.tasks import Kind, Link, Phase, Task, links_into


class Job(NamedTuple):
    """Phases of one micro-batch that run as one piece of code, with nothing stashed between them."""

    phases: tuple[Phase, ...]
    micro_batch: int

    @property
    def tasks(self) -> list[Task]:
        return [Task(*phase, self.micro_batch) for phase in self.phases]


class Channel(NamedTuple):
    """Messages that share one permutation: no device sends or receives two of them."""

    links: tuple[Link, ...]
    slots: int


class Schedule:
    """What every device does at every tick of one update, for one replica.

    Every phase sees its micro-batches in order, so micro-batch m waits in slot `m % slots`.

    Attributes:
        ticks: `ticks[t][d]` lists the jobs of device d in tick t. Messages move between ticks.
        fused: The phases that make up one job, or none.
    """

    def __init__(
        self,
        name: str,
        mapping: Sequence[int],
        micro_batches: int,
        *,
        recompute: bool = False,
        training: bool = True,
    ) -> None:
        self.name, self.mapping, self.micro_batches = name, tuple(mapping), micro_batches
        self.stages, self.devices = len(mapping), max(mapping) + 1
        table = tick_table(name, mapping, micro_batches, training)
        self.phases = sorted({task.phase for task in table})
        self.fused = self._fusable(recompute) if training else ()
        # A fused stage has nothing to stash, so nothing to recompute.
        self.recomputed = set(range(self.stages) if recompute else ()) - {phase.stage for phase in self.fused}
        by_tick: dict[int, list[list[Job]]] = defaultdict(lambda: [[] for _ in range(self.devices)])
        # Backward tasks go first within a tick, since they free a slot that a forward task can take.
        for task in sorted(table, key=lambda task: (task.kind is Kind.FORWARD, task.stage)):
            if task.phase not in self.fused[1:]:
                phases = self.fused if task.phase in self.fused else (task.phase,)
                by_tick[table[task]][mapping[task.stage]].append(Job(phases, task.micro_batch))
        self.ticks = [by_tick[tick] for tick in sorted(by_tick)]

    def _fusable(self, recompute: bool) -> tuple[Phase, ...]:
        """The turn at the end of the pipeline, where fusing it keeps no other device waiting."""
        unhindered = len(set(self.mapping)) == 1 or is_paired(self.name, self.mapping)
        if self.name in ("gpipe", "zero_bubble") or (self.name in ("interleaved", "1f1b") and not unhindered):
            return ()
        first = self.stages - 1
        if self.name == "sequential" and not recompute:
            while first and self.mapping[first - 1] == self.mapping[-1]:
                first -= 1
        turn = range(first, self.stages)
        return (*(Phase(Kind.FORWARD, s) for s in turn), *(Phase(Kind.BACKWARD, s) for s in reversed(turn)))

    @cached_property
    def times(self) -> dict[Task, tuple[int, int]]:
        """Each task's tick, and its job's place among its device's jobs in that tick."""
        return {
            task: (tick, lane)
            for tick, devices in enumerate(self.ticks)
            for jobs in devices
            for lane, job in enumerate(jobs)
            for task in job.tasks
        }

    @cached_property
    def slots(self) -> dict[Link, int]:
        """The most micro-batches that ever wait on each link. Links inside a job are left out."""
        slots = {}
        for phase in self.phases:
            for link in links_into(phase, self.stages):
                if link.source in self.fused and link.target in self.fused:
                    continue
                waits = [
                    (self.times[Task(*link.source, m)], self.times[Task(*link.target, m)])
                    for m in range(self.micro_batches)
                ]
                if not link.is_stash:  # a message arrives after the tick's jobs have read theirs
                    waits = [((start[0], 0), (end[0], 0)) for start, end in waits]
                slots[link] = _most_at_once(waits)
        return slots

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
        return self.mapping[link.source.stage], self.mapping[link.target.stage]


def _most_at_once(spans: Iterable[tuple[tuple[int, int], tuple[int, int]]]) -> int:
    changes = sorted(change for start, end in spans for change in ((start, 1), (end, -1)))
    return max(accumulate(step for _, step in changes))
