"""The schedules that are published as orders of tasks.

They are 1F1B with Megatron's virtual stages (arXiv 2104.04473), ZB-H1 and ZBV (arXiv 2401.10241), DeepSeek's
DualPipeV, and Graphcore's phased execution. Each picture has a row for each device. It shows a task as its kind and
its micro-batch, in lower case for a device's second stage.
"""

from collections import deque
from collections.abc import Sequence
from itertools import count

from ipujax.schedules._simulation import start_times
from ipujax.schedules._tasks import Kind, Orders, Task

F, B, W = Kind.FORWARD, Kind.BACKWARD, Kind.WEIGHT_GRADIENT


def one_f_one_b(mapping: Sequence[int], micro_batches: int) -> Orders:
    """Runs a forward and a backward task in turn. A mapping such as [0, 1, 0, 1] gives Megatron's virtual stages.

    For the mapping [0, 1, 2] and 5 micro-batches:

        F0 F1 F2 .  .  B0 F3 B1 F4 B2 .  B3 .  B4
        .  F0 F1 .  B0 F2 B1 F3 B2 F4 B3 .  B4 .
        .  .  F0 B0 F1 B1 F2 B2 F3 B3 F4 B4 .  .

    Example:
        >>> [task.kind.value for task in ipujax.schedules.one_f_one_b([0, 1], 3)[0]]
        ['F', 'F', 'B', 'F', 'B', 'B']
    """
    stages, used = len(mapping), list(dict.fromkeys(mapping))
    devices = len(used)
    if 1 < devices < stages and list(mapping) == used * (stages // devices):
        whole_rounds = -(-micro_batches // devices) * devices
        ranks = [_virtual_stages(rank, devices, stages // devices, whole_rounds) for rank in range(devices)]
    else:
        ranks = [_one_stage(s, stages, micro_batches, split=False) for s in range(stages)]
    return _deal(ranks, mapping, micro_batches)


def zero_bubble(mapping: Sequence[int], micro_batches: int) -> Orders:
    """ZB-H1, which is 1F1B with the weight gradients put off. A mapping such as [0, 1, 1, 0] gives ZBV.

    For the mapping [0, 1, 2] and 5 micro-batches:

        F0 F1 F2 .  .  B0 W0 F3 B1 W1 F4 B2 W2 B3 W3 B4 W4
        .  F0 F1 .  B0 F2 B1 W0 F3 B2 W1 F4 B3 W2 B4 W3 W4
        .  .  F0 B0 F1 B1 F2 B2 W0 F3 B3 W1 F4 B4 W2 W3 W4

    Example:
        >>> [task.kind.value for task in ipujax.schedules.zero_bubble([0, 1], 2)[1]]
        ['F', 'B', 'F', 'B', 'W', 'W']
    """
    stages, used = len(mapping), list(dict.fromkeys(mapping))
    devices = len(used)
    if devices > 1 and list(mapping) == used + used[::-1]:
        ranks = [_zero_bubble_v(rank, devices, max(micro_batches, 2 * devices - 1)) for rank in range(devices)]
    else:
        ranks = [_one_stage(s, stages, micro_batches, split=True) for s in range(stages)]
    return _deal(ranks, mapping, micro_batches)


def dualpipe_v(mapping: Sequence[int], micro_batches: int) -> Orders:
    """Pairs a forward task of one of a device's two stages with a backward task of the other.

    It is made for a mapping such as [0, 1, 1, 0]. Under any other, tasks keep the order that they would have there.

    For the mapping [0, 1, 1, 0] and 4 micro-batches:

        F0 F1 F2 f0 b0 w0 f1 F3 b1 w1 f2 B0 W0 b2 w2 f3 B1 W1 b3 w3 B2 W2 .  B3 W3
        .  F0 f0 F1 f1 F2 b0 w0 f2 B0 W0 F3 b1 w1 f3 B1 W1 b2 w2 B2 W2 b3 B3 w3 W3

    Example:
        >>> [task.stage for task in ipujax.schedules.dualpipe_v([0, 1, 1, 0], 4)[0][:4]]
        [0, 0, 0, 3]
    """
    devices = -(-len(mapping) // 2)
    ranks = [_dualpipe_v(rank, devices, max(micro_batches, 2 * devices)) for rank in range(devices)]
    return _deal(ranks, mapping, micro_batches)


def phased(mapping: Sequence[int], micro_batches: int) -> Orders:
    """Takes every micro-batch through one stage before the device begins its next.

    A stage's sharded or offloaded weights are then fetched just once for each pass.

    For the mapping [0, 1, 0, 1] and 3 micro-batches:

        F0 F1 F2 f0 f1 f2 .  .  b0 b1 b2 B0 B1 B2
        .  F0 F1 F2 f0 f1 f2 b0 b1 b2 B0 B1 B2 .

    Example:
        >>> [task.stage for task in ipujax.schedules.phased([0, 0], 2)[0]]
        [0, 0, 1, 1, 1, 1, 0, 0]
    """
    stages = range(len(mapping))
    orders: Orders = [[] for _ in range(max(mapping) + 1)]
    for kind, stage in [*((F, s) for s in stages), *((B, s) for s in reversed(stages))]:
        orders[mapping[stage]] += [Task(kind, stage, m) for m in range(micro_batches)]
    return orders


def _deal(ranks: Orders, mapping: Sequence[int], micro_batches: int) -> Orders:
    """Gives each device its stages' tasks, in the order in which they start when each rank has a device.

    The published orders need round numbers. Leaving out the extra stage and micro-batches keeps them valid.
    """
    ranks = [[task for task in own if task.stage < len(mapping) and task.micro_batch < micro_batches] for own in ranks]
    starts = start_times(ranks, len(mapping), lambda _: 1)
    orders: Orders = [[] for _ in range(max(mapping) + 1)]
    for task in sorted(starts, key=lambda task: (starts[task], -task.stage)):
        orders[mapping[task.stage]].append(task)
    return orders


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


def _zero_bubble_v(rank: int, devices: int, micro_batches: int) -> list[Task]:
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
    return _numbered(phases)


def _dualpipe_v(rank: int, devices: int, micro_batches: int) -> list[Task]:
    down, up = rank, 2 * devices - 1 - rank
    below = devices - 1 - rank
    phases = (
        [(F, down)] * 2 * below
        + [(F, down), (F, up)] * (rank + 1)
        + [(B, up), (W, up), (F, up)] * below
        + [(F, down), (B, up), (W, up), (F, up), (B, down), (W, down)] * (micro_batches - 2 * devices + rank + 1)
        + [(B, up), (W, up), (F, up), (B, down), (W, down)] * below
    )
    # Halfway through the backward tasks that remain, weight gradients begin to wait for the gaps.
    draining = [up, down] * (rank + 1)
    for stage in draining[: rank + 1]:
        phases += [(B, stage), (W, stage)]
    waiting = deque(draining[rank + 1 :])
    phases += [(B, stage) for stage in waiting]
    for _ in range(below):
        phases += [(W, waiting.popleft()), (B, down)]
        waiting.append(down)
    return _numbered(phases + [(W, stage) for stage in waiting])


def _numbered(phases: list[tuple[Kind, int]]) -> list[Task]:
    """Each phase takes the micro-batches in order."""
    numbers = {phase: count() for phase in phases}
    return [Task(*phase, next(numbers[phase])) for phase in phases]
