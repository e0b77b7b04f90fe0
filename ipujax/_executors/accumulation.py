"""How a device adds up its micro-batches' gradients, in whatever order they come."""

from collections import defaultdict

import jax
import jax.numpy as jnp

from ipujax._graph.staged import StagedProgram
from ipujax._graph.traced import Weighting
from ipujax.optim._accumulate import add_gradient, final_factor
from ipujax.optim._trees import wide_type
from ipujax.schedules._schedule import Schedule
from ipujax.schedules._tasks import Phase


class Accumulation:
    """A device has one total for each weight, to which all its phases that use the weight add.

    Attributes:
        groups: The sets of phases that share a total. Totals of one group have *seen* the same weight of gradients.
        group_of: By device and weight.
    """

    def __init__(self, program: StagedProgram, schedule: Schedule, replicas: int, reduction: str) -> None:
        self._count, self._replicas, self._reduction = schedule.micro_batches, replicas, reduction
        self._weighted = program.traced.weighted
        adders: dict[tuple[int, int], list[Phase]] = defaultdict(list)
        for phase, code in program.phases.items():
            for position in code.gradients:
                adders[schedule.mapping[phase.stage], position].append(phase)
        self.groups = list(dict.fromkeys(map(tuple, adders.values())))
        self.group_of = {key: self.groups.index(tuple(phases)) for key, phases in adders.items()}

    def add(
        self, group: int, total: jax.Array, gradient: jax.Array, seen: jax.Array, weight: jax.Array | float
    ) -> jax.Array:
        if self._count == 1 and len(self.groups[group]) == 1 and not self._weighted:
            return gradient.astype(total.dtype)
        return add_gradient(self._reduction, total, gradient, seen=seen, weight=weight, count=self._count)

    def replica_factor(
        self, own: Weighting[jax.Array] | None, everyones: Weighting[jax.Array] | None
    ) -> jax.Array | float:
        """What makes a replica's totals its share of the batch's gradient. Micro-batches are the last axis of `own`."""
        seen: jax.Array | int = self._count
        denominator: jax.Array | int = self._count * self._replicas
        if own is not None and everyones is not None:
            counted = everyones.amount.astype(float).sum()
            seen, denominator = own.divisor.astype(float).sum(-1), jnp.where(counted > 0, counted, 1)
        return final_factor(self._reduction, seen=seen, denominator=denominator, count=self._count)

    def sharing_factor(self, device: int, position: int) -> int:
        """A running mean over several phases' gradients has divided by their number too."""
        return len(self.groups[self.group_of[device, position]]) if self._reduction == "running_mean" else 1


def mean_of_replicas(each: jax.Array) -> jax.Array:
    """Running state, from a stack of each replica's."""
    return each[0] if len(each) == 1 else each.astype(wide_type(each.dtype)).mean(0).astype(each.dtype)
