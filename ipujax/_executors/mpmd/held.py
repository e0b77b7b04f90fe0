"""The arrays that stay on a device throughout a batch."""

from enum import StrEnum
from typing import NamedTuple

import jax

from ipujax._executors.accumulation import Accumulation
from ipujax._graph.phases import PhaseCode
from ipujax._graph.traced import Role


class Tally(StrEnum):
    """What jobs add to, beside running state."""

    TOTAL = "total"  # of a weight's gradients
    SEEN = "seen"  # the weight of the gradients in a group of totals
    RESULT = "result"  # a leaf of the results and the weighting, stacked by micro-batch


class Held(NamedTuple):
    """Names one such array."""

    device: int
    use: Role | Tally
    position: int


def held_by(device: int, code: PhaseCode, accumulation: Accumulation) -> tuple[list[Held], list[Held]]:
    """What a phase changes, and what it only reads."""
    changes = [Held(device, Tally.TOTAL, position) for position in code.gradients]
    changes += [Held(device, Tally.SEEN, accumulation.group_of[device, position]) for position in code.gradients]
    changes += [Held(device, Role.RUNNING, position) for position in code.writes]
    changes += [Held(device, Tally.RESULT, i) for i in range(len(jax.tree.leaves((code.results, code.weighting))))]
    reads = [Held(device, *source) for source in code.inputs.values() if source.role is not Role.BATCH]
    return changes, [held for held in reads if held not in changes]
