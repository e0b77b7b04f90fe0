"""The units of work that a schedule orders, and how they depend on each other."""

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from itertools import groupby
from typing import NamedTuple


class Kind(StrEnum):
    FORWARD = "F"
    BACKWARD = "B"
    WEIGHT_GRADIENT = "W"  # only in schedules that split the backward pass


class Phase(NamedTuple):
    """One pass through one stage."""

    kind: Kind
    stage: int


def label_of(phases: Sequence[Phase]) -> str:
    """The name of a job's passes in a profiler's trace, as in "stage_1_forward_backward"."""
    by_stage = groupby(phases, lambda phase: phase.stage)
    return "_".join(
        "_".join([f"stage_{stage}", *(phase.kind.name.lower() for phase in own)]) for stage, own in by_stage
    )


class Task(NamedTuple):
    """One pass through one stage for one micro-batch.

    Attributes:
        kind: "F" is the forward pass and "B" the backward pass. In a schedule with "W" tasks, "B" computes only
            what the stage before needs, and "W" the weights' gradients.

    Example:
        >>> print(ipujax.schedules.Task("B", stage=1, micro_batch=0))
        the B task of stage 1 for micro-batch 0
    """

    kind: str
    stage: int
    micro_batch: int

    @property
    def phase(self) -> Phase:
        return Phase(Kind(self.kind), self.stage)

    def __str__(self) -> str:
        return f"the {self.kind} task of stage {self.stage} for micro-batch {self.micro_batch}"


Orders = list[list[Task]]  # for each device, its tasks in the order that it runs them
ScheduleFunction = Callable[[Sequence[int], int], Iterable[Iterable[Task]]]


class Job(NamedTuple):
    """Phases of one micro-batch that run as one piece of code, with nothing stashed between them."""

    phases: tuple[Phase, ...]
    micro_batch: int

    @property
    def tasks(self) -> list[Task]:
        return [Task(*phase, self.micro_batch) for phase in self.phases]


class Link(NamedTuple):
    """Values that one phase makes for another: a stash within a stage, a message between two."""

    source: Phase
    target: Phase

    @property
    def is_stash(self) -> bool:
        return self.source.stage == self.target.stage


def links_into(phase: Phase, stages: int) -> list[Link]:
    kind, stage = phase
    if kind is Kind.FORWARD:
        sources = [Phase(Kind.FORWARD, stage - 1)] if stage else []
    elif kind is Kind.BACKWARD:
        sources = [Phase(Kind.FORWARD, stage)]
        if stage + 1 < stages:
            sources.append(Phase(Kind.BACKWARD, stage + 1))
    else:
        sources = [Phase(Kind.BACKWARD, stage)]
    return [Link(source, phase) for source in sources]


def prerequisites(task: Task, stages: int) -> list[Task]:
    return [Task(*link.source, task.micro_batch) for link in links_into(task.phase, stages)]
