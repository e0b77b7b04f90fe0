"""The built-in schedules.

Graphcore's three and GPipe are formulas for the step at which each task runs. The others are orders of tasks:
1F1B with Megatron's virtual stages (arXiv 2104.04473), and ZB-H1 and ZBV (arXiv 2401.10241).
"""

from collections.abc import Sequence
from itertools import count

from ipujax._limits import MOST_TASKS
from ipujax.schedules._schedule import Schedule
from ipujax.schedules._simulation import start_times
from ipujax.schedules._tasks import Kind, Task

F, B, W = Kind.FORWARD, Kind.BACKWARD, Kind.WEIGHT_GRADIENT

SCHEDULES = ("grouped", "interleaved", "sequential", "gpipe", "1f1b", "zero_bubble")


def built_in(name: str, mapping: Sequence[int], micro_batches: int, training: bool = True) -> Schedule:
    """The schedule of that name or, without `training`, its forward tasks alone."""
    mapping = tuple(mapping)
    stages, devices = len(mapping), max(mapping) + 1
    if max(stages, devices) * micro_batches > MOST_TASKS:
        raise ValueError(
            f"{micro_batches:,} micro-batches for a replica of {stages:,} stage(s) on {devices:,} device(s) are too "
            f"many: micro-batches times stages, or times devices, may be at most {MOST_TASKS:,}. Use fewer."
        )
    orders: list[list[Task]] = [[] for _ in range(devices)]
    if training and name in ("1f1b", "zero_bubble"):
        for order in _orders(mapping, micro_batches, split=name == "zero_bubble"):
            orders[mapping[order[0].stage]] = order
        return Schedule(name, mapping, micro_batches, orders)
    steps = _steps(name, stages, micro_batches) if training else _forward_steps(name, stages, micro_batches)
    for task in sorted(steps, key=lambda task: (steps[task], task.kind is F, task.stage)):
        orders[mapping[task.stage]].append(task)
    return Schedule(name, mapping, micro_batches, orders, steps)


def _steps(name: str, stages: int, micro_batches: int) -> dict[Task, int]:
    gap = {"grouped": 1, "interleaved": 2, "sequential": 2 * stages, "gpipe": 1}[name]
    wait = micro_batches - 1 if name == "gpipe" else 0
    steps = {}
    for m in range(micro_batches):
        for s in range(stages):
            steps[Task(F, s, m)] = gap * m + s
            steps[Task(B, s, m)] = gap * m + 2 * stages - 1 - s + wait
    return steps


def _forward_steps(name: str, stages: int, micro_batches: int) -> dict[Task, int]:
    gap = stages if name == "sequential" else 1
    return {Task(F, s, m): gap * m + s for s in range(stages) for m in range(micro_batches)}


def _orders(mapping: Sequence[int], micro_batches: int, split: bool) -> list[list[Task]]:
    stages = len(mapping)
    used = list(dict.fromkeys(mapping))
    devices = len(used)
    ranks = [used.index(device) for device in mapping]
    line = list(range(devices))
    if split and devices > 1 and ranks == line + line[::-1]:
        orders = [_v_shape(rank, devices, max(micro_batches, 2 * devices - 1)) for rank in line]
    elif not split and 1 < devices < stages and ranks == line * (stages // devices):
        whole_rounds = -(-micro_batches // devices) * devices
        orders = [_virtual_stages(rank, devices, stages // devices, whole_rounds) for rank in line]
    else:
        # Stages that share a device take turns in the order they would have on devices of their own.
        alone = [_one_stage(s, stages, micro_batches, split) for s in range(stages)]
        starts = start_times(alone, stages, lambda _: 1)
        tasks = sorted(starts, key=lambda task: (starts[task], -task.stage))
        orders = [[task for task in tasks if ranks[task.stage] == rank] for rank in line]
    # The published orders need round numbers. Leaving out the extra micro-batches keeps them valid.
    return [[task for task in order if task.micro_batch < micro_batches] for order in orders]


def _alternate(forwards: list[Task], backwards: list[list[Task]], warm_up: int) -> list[Task]:
    order = forwards[:warm_up]
    for index, backward in enumerate(backwards):
        order += forwards[warm_up + index : warm_up + index + 1] + backward
    return order


def _one_stage(stage: int, stages: int, micro_batches: int, split: bool) -> list[Task]:
    forwards = [Task(F, stage, m) for m in range(micro_batches)]
    backwards = [[Task(B, stage, m)] for m in range(micro_batches)]
    if split:
        for m in range(micro_batches):
            backwards[min(m + stage, micro_batches - 1)].append(Task(W, stage, m))
    return _alternate(forwards, backwards, stages - 1 - stage)


def _virtual_stages(rank: int, devices: int, chunks: int, micro_batches: int) -> list[Task]:
    visits = [
        (chunk, first + m)
        for first in range(0, micro_batches, devices)
        for chunk in range(chunks)
        for m in range(devices)
    ]
    forwards = [Task(F, chunk * devices + rank, m) for chunk, m in visits]
    backwards = [[Task(B, (chunks - 1 - chunk) * devices + rank, m)] for chunk, m in visits]
    return _alternate(forwards, backwards, 2 * (devices - 1 - rank) + (chunks - 1) * devices)


def _v_shape(rank: int, devices: int, micro_batches: int) -> list[Task]:
    down, up = rank, 2 * devices - 1 - rank
    below = devices - rank
    phases = (
        [(F, down)] * (2 * below - 1)
        + [(F, up), (F, down)] * rank
        + [(F, up), (B, up), (W, up)] * below
        + [(F, down), (B, down), (W, down), (F, up), (B, up), (W, up)] * (micro_batches - devices)
        + [(B, down), (B, up)] * rank
        + [(B, down), (W, down)] * below
        + [(W, up)] * rank
        + [(W, down)] * rank
    )
    numbers = {phase: count() for phase in phases}
    return [Task(*phase, next(numbers[phase])) for phase in phases]
