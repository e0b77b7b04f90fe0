"""Graphcore's three schedules and GPipe, which are formulas for the step at which each task runs.

Each picture has a row for each device. It shows a task as its kind and its micro-batch.
"""

from collections.abc import Sequence

from ipujax.schedules._tasks import Kind, Orders, ScheduleFunction, Task

F, B = Kind.FORWARD, Kind.BACKWARD


def grouped(mapping: Sequence[int], micro_batches: int) -> Orders:
    """Starts a micro-batch at every step, so that a busy device runs a backward and a forward task in each.

    For the mapping [0, 1, 2] and 6 micro-batches:

        F0 F1 F2 F3 F4 B0 F5 B1 .  B2 .  B3 .  B4 .  B5
        .  F0 F1 F2 B0 F3 B1 F4 B2 F5 B3 .  B4 .  B5 .
        .  .  F0 B0 F1 B1 F2 B2 F3 B3 F4 B4 F5 B5 .  .

    Example:
        >>> [task.kind.value for task in ipujax.schedules.grouped([0, 1], 3)[0]]
        ['F', 'F', 'F', 'B', 'B', 'B']
    """
    return in_order_of(training_steps(grouped, len(mapping), micro_batches), mapping)


def interleaved(mapping: Sequence[int], micro_batches: int) -> Orders:
    """Starts a micro-batch at every other step, which halves the stash. This is Graphcore's, not Megatron's.

    For the mapping [0, 1, 2] and 5 micro-batches:

        F0 F1 F2 .  .  B0 F3 B1 F4 B2 .  B3 .  B4
        .  F0 F1 .  B0 F2 B1 F3 B2 F4 B3 .  B4 .
        .  .  F0 B0 F1 B1 F2 B2 F3 B3 F4 B4 .  .

    Example:
        >>> [task.kind.value for task in ipujax.schedules.interleaved([0, 1], 3)[0]]
        ['F', 'F', 'B', 'F', 'B', 'B']
    """
    return in_order_of(training_steps(interleaved, len(mapping), micro_batches), mapping)


def sequential(mapping: Sequence[int], micro_batches: int) -> Orders:
    """Takes one micro-batch all the way there and back before it starts the next.

    For the mapping [0, 1, 2] and 3 micro-batches:

        F0 .  .  .  .  B0 F1 .  .  .  .  B1 F2 .  .  .  .  B2
        .  F0 .  .  B0 .  .  F1 .  .  B1 .  .  F2 .  .  B2 .
        .  .  F0 B0 .  .  .  .  F1 B1 .  .  .  .  F2 B2 .  .

    Example:
        >>> [task.kind.value for task in ipujax.schedules.sequential([0, 1], 3)[0]]
        ['F', 'B', 'F', 'B', 'F', 'B']
    """
    return in_order_of(training_steps(sequential, len(mapping), micro_batches), mapping)


def gpipe(mapping: Sequence[int], micro_batches: int) -> Orders:
    """Runs all of a stage's forward tasks before any of its backward ones.

    For the mapping [0, 1, 2] and 5 micro-batches:

        F0 F1 F2 F3 F4 .  .  .  .  B0 B1 B2 B3 B4
        .  F0 F1 F2 F3 F4 .  .  B0 B1 B2 B3 B4 .
        .  .  F0 F1 F2 F3 F4 B0 B1 B2 B3 B4 .  .

    Example:
        >>> [task.kind.value for task in ipujax.schedules.gpipe([0, 1], 3)[1]]
        ['F', 'F', 'F', 'B', 'B', 'B']
    """
    return in_order_of(training_steps(gpipe, len(mapping), micro_batches), mapping)


FORMULAS: tuple[ScheduleFunction, ...] = grouped, interleaved, sequential, gpipe


def training_steps(formula: ScheduleFunction, stages: int, micro_batches: int) -> dict[Task, int]:
    gap = 2 if formula is interleaved else 2 * stages if formula is sequential else 1
    wait = micro_batches - 1 if formula is gpipe else 0
    steps = {}
    for m in range(micro_batches):
        for s in range(stages):
            steps[Task(F, s, m)] = gap * m + s
            steps[Task(B, s, m)] = gap * m + 2 * stages - 1 - s + wait
    return steps


def forward_steps(schedule: ScheduleFunction, stages: int, micro_batches: int) -> dict[Task, int]:
    gap = stages if schedule is sequential else 1
    return {Task(F, s, m): gap * m + s for s in range(stages) for m in range(micro_batches)}


def in_order_of(steps: dict[Task, int], mapping: Sequence[int]) -> Orders:
    """Within a step, backward tasks go first, since they free a stash."""
    orders: Orders = [[] for _ in range(max(mapping) + 1)]
    for task in sorted(steps, key=lambda task: (steps[task], task.kind == F, task.stage)):
        orders[mapping[task.stage]].append(task)
    return orders
