"""The tick at which each schedule runs each task.

Graphcore's three schedules and GPipe are formulas. The others give each device an order of tasks, and
a task then takes the first tick at which its device is free and its inputs have arrived: 1F1B with
Megatron's virtual stages (arXiv 2104.04473), and ZB-H1 and ZBV (arXiv 2401.10241).
"""

from collections.abc import Callable, Sequence
from itertools import count

from ipujax._schedule.tasks import Kind, Phase, Task, prerequisites

F, B, W = Kind.FORWARD, Kind.BACKWARD, Kind.WEIGHT_GRADIENT
Table = dict[Task, int]

SCHEDULES = ("grouped", "interleaved", "sequential", "gpipe", "1f1b", "zero_bubble")


def is_paired(name: str, mapping: Sequence[int]) -> bool:
    """Two stages can keep 1F1B's order with a forward and a backward in each tick, so that neither waits."""
    return name == "1f1b" and len(mapping) == len(set(mapping)) == 2


def tick_table(name: str, mapping: Sequence[int], micro_batches: int, training: bool = True) -> Table:
    stages = len(mapping)
    if not training:
        gap = stages if name == "sequential" else 1
        return {Task(F, s, m): gap * m + s for s in range(stages) for m in range(micro_batches)}
    if is_paired(name, mapping):
        first = {Phase(F, 0): 0, Phase(F, 1): 1, Phase(B, 1): 1, Phase(B, 0): 2}
        return {Task(*phase, m): tick + m for phase, tick in first.items() for m in range(micro_batches)}
    if name in ("1f1b", "zero_bubble"):
        orders = _orders(mapping, micro_batches, split=name == "zero_bubble")
        return {task: int(start) for task, start in start_times(orders, stages, lambda _: 1).items()}
    gap = {"grouped": 1, "interleaved": 2, "sequential": 2 * stages, "gpipe": 1}[name]
    wait = micro_batches - 1 if name == "gpipe" else 0
    table = {}
    for m in range(micro_batches):
        for s in range(stages):
            table[Task(F, s, m)] = gap * m + s
            table[Task(B, s, m)] = gap * m + 2 * stages - 1 - s + wait
    return table


def start_times(orders: Sequence[Sequence[Task]], stages: int, cost: Callable[[Task], float]) -> dict[Task, float]:
    """When each task starts if every device works through its order and waits only for inputs."""
    starts: dict[Task, float] = {}
    ends: dict[Task, float] = {}
    free = [0.0] * len(orders)
    done = [0] * len(orders)
    while len(starts) < sum(map(len, orders)):
        before = len(starts)
        for device, order in enumerate(orders):
            while done[device] < len(order):
                task = order[done[device]]
                needs = prerequisites(task, stages)
                if any(need not in ends for need in needs):
                    break
                starts[task] = max([free[device], *(ends[need] for need in needs)])
                free[device] = ends[task] = starts[task] + cost(task)
                done[device] += 1
        assert len(starts) > before, "the devices wait for each other"
    return starts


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
