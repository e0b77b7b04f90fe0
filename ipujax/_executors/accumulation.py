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
        groups: Weights whose gradients come from the same phases form a group, which is listed by those phases. Each
            group has one `seen`, which says how much the gradients that it has added so far count in all.
        group_of: The number of the group, for each device and position of a weight.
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
        """The factor for a replica's totals, so that their sum over the replicas is the batch's gradient.

        `own` has this replica's counts, with the micro-batches on its last axis, and `everyones` has those of all
        replicas. Both are None unless the loss is `Weighted`.
        """
        seen: jax.Array | int = self._count
        denominator: jax.Array | int = self._count * self._replicas
        if own is not None and everyones is not None:
            counted = everyones.amount.astype(float).sum()
            seen, denominator = own.divisor.astype(float).sum(-1), jnp.where(counted > 0, counted, 1)
        return final_factor(self._reduction, seen=seen, denominator=denominator, count=self._count)

    def sharing_factor(self, device: int, position: int) -> int:
        """A running mean over several phases' gradients has divided by their number too."""
        return len(self.groups[self.group_of[device, position]]) if self._reduction == "running_mean" else 1


def dealt_to_replicas(each: jax.Array, replicas: int) -> jax.Array:
    """From a value for each micro-batch of the batch to [micro-batch of a replica, replica, ...]."""
    return each.reshape(len(each) // replicas, replicas, *each.shape[1:])


def in_batch_order(each: jax.Array) -> jax.Array:
    """From [replica, micro-batch of a replica, ...] to a value for each micro-batch of the batch."""
    return jax.lax.collapse(each.swapaxes(0, 1), 0, 2)


def mean_of_replicas(each: jax.Array) -> jax.Array:
    """Running state, from a stack of each replica's."""
    return each[0] if len(each) == 1 else each.astype(wide_type(each.dtype)).mean(0).astype(each.dtype)
