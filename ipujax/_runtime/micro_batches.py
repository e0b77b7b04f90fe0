"""What a micro-batch means. Both executors, the replay of a trap and the profiler all take it from here.

A *resident* is an array that stays on a device throughout a batch: a weight, say, or a counter's value for each
micro-batch. The residents that jobs change are the *tallies*: the gradient totals, the running state and the results.
`MicroBatching` gives the residents their first values, a `Workspace` runs a micro-batch's phases on them, and
`MicroBatching` then combines the tallies. An executor decides only where these arrays lie, and when each job runs.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ipujax._adapters.protocol import ModelArrays
from ipujax._compiler.program import StagedProgram
from ipujax._compiler.stacks.bands import Origin
from ipujax._compiler.traced import Input, Role, of_role
from ipujax._compiler.tracing.equations import shape_of
from ipujax._runtime.state.figures import counted_once
from ipujax._runtime.state.update_rule import Arrays, BatchOutcome
from ipujax.optim._accumulate import add_gradient, final_factor
from ipujax.optim._trees import wide_type
from ipujax.schedules._schedule import Schedule
from ipujax.schedules._tasks import Phase


class Tally(StrEnum):
    """What jobs add to, beside running state."""

    TOTAL = "total"  # of a weight's gradients
    SEEN = "seen"  # how much the gradients that some totals have had so far count in all
    RESULT = "result"  # a leaf of the results and the weighting, stacked by micro-batch


class Resident(NamedTuple):
    """Names one array on one device of the pipeline."""

    device: int
    use: Role | Tally
    position: int

    @property
    def is_shared(self) -> bool:
        """Whether all replicas have the same. Otherwise each has its own, along a first axis."""
        return self.use in (Role.WEIGHT, Role.FROZEN, Role.FIXED, Role.LOSS_SCALE, Role.GATHERED)

    @property
    def role_in_model(self) -> Role | None:
        """That of the model's array which it is stored like, if any. A gradient total is stored like its weight."""
        if isinstance(self.use, Tally):
            return Role.WEIGHT if self.use is Tally.TOTAL else None
        return self.use if self.use in (Role.WEIGHT, Role.FROZEN, Role.FIXED, Role.RUNNING) else None

    @property
    def is_stacked(self) -> bool:
        """Whether it has an entry for each of a replica's micro-batches."""
        return self.use in (Role.COUNTER, Role.SEED, Tally.RESULT)


Residents = dict[Resident, jax.Array]


class MicroBatching:
    """How a batch begins and ends, so that it equals the plain loop whatever the order of the tasks between.

    The replicas take the micro-batches in turn. A device has one total for each weight, to which all its phases that
    use the weight add. Totals that the same phases add to share one `Tally.SEEN`.
    """

    def __init__(self, program: StagedProgram, schedule: Schedule, replicas: int, reduction: str) -> None:
        self.program, self.mapping, self.replicas = program, schedule.mapping, replicas
        self._count, self._reduction, self._traced = schedule.micro_batches, reduction, program.traced
        self._schedule = schedule
        adders: dict[Resident, list[Phase]] = defaultdict(list)
        for phase in program.phases:
            for total in self.totals_of(phase):
                adders[total].append(phase)
        self._adders = list(dict.fromkeys(map(tuple, adders.values())))
        self.seen_by = {t: Resident(t.device, Tally.SEEN, self._adders.index(tuple(own))) for t, own in adders.items()}
        last = program.last_forward
        self._results, self._result_tree = jax.tree.flatten((last.results, last.weighting))
        self.results = [Resident(self.mapping[-1], Tally.RESULT, index) for index in range(len(self._results))]

    def for_program(self, program: StagedProgram) -> "MicroBatching":
        """For another program with the same stages."""
        return MicroBatching(program, self._schedule, self.replicas, self._reduction)

    def totals_of(self, phase: Phase) -> list[Resident]:
        return [Resident(self.mapping[phase.stage], Tally.TOTAL, i) for i in self.program.phases[phase].gradients]

    def changed_by(self, phases: Iterable[Phase]) -> list[Resident]:
        changed = []
        for phase in phases:
            code, totals = self.program.phases[phase], self.totals_of(phase)
            changed += [*totals, *(self.seen_by[total] for total in totals)]
            changed += [Resident(self.mapping[phase.stage], Role.RUNNING, position) for position in code.writes]
            changed += self.results if code.results else []
        return list(dict.fromkeys(changed))

    def only_read_by(self, phases: Collection[Phase]) -> list[Resident]:
        inputs = ((self.mapping[p.stage], own) for p in phases for own in self.program.phases[p].inputs.values())
        reads = dict.fromkeys(Resident(device, *own) for device, own in inputs if own.role is not Role.BATCH)
        changed = set(self.changed_by(phases))
        return [resident for resident in reads if resident not in changed]

    def shape_of(self, resident: Resident) -> jax.ShapeDtypeStruct:
        """In one replica."""
        (_, use, position), shapes = resident, self._traced.shapes
        if role := resident.role_in_model:
            leaf = of_role(shapes, role)[position]
            return jax.ShapeDtypeStruct(leaf.shape, wide_type(leaf.dtype)) if use is Tally.TOTAL else leaf
        if use in (Role.LOSS_SCALE, Tally.SEEN):
            return jax.ShapeDtypeStruct((), jnp.float32 if use is Role.LOSS_SCALE else jnp.result_type(float))
        if use is Role.GATHERED or use is Role.SEED:
            [one] = [shape_of(var) for var, own in self._traced.with_role(use).items() if own == position]
        else:
            one = shapes.state[position] if use is Role.COUNTER else shape_of(self._results[position])
        count = 1 if use is Tally.RESULT and position in self._traced.steady_results else self._count
        return jax.ShapeDtypeStruct((count, *one.shape), one.dtype) if resident.is_stacked else one

    def origin_of(self, resident: Resident) -> tuple[Role, Origin]:
        """Which of the state's arrays it is, or is a band of."""
        assert resident.role_in_model is not None
        return resident.role_in_model, of_role(self._traced.banding, resident.role_in_model).origins[resident.position]

    def first_values(
        self,
        residents: Iterable[Resident],
        inputs: ModelArrays[jax.Array],
        loss_scale: jax.Array,
        exchanged: Mapping[Input, jax.Array],
    ) -> Residents:
        """Those residents as the batch begins, from `TrainState.program_inputs` and what a rehearsal has `exchanged`.

        Without the latter they are zeros, which is enough to time a phase.
        """
        counters = self.program.advance_counters(inputs.state, self._count * self.replicas).counters
        given: dict[tuple[Role | Tally, int], jax.Array] = {(Role.COUNTER, i): each for i, each in counters.items()}
        given.update(exchanged.items())

        def first(resident: Resident) -> jax.Array:
            if (each := given.get((resident.use, resident.position))) is not None:
                return (
                    each
                    if resident.is_shared
                    else each.reshape(self._count, self.replicas, *each.shape[1:]).swapaxes(0, 1)
                )
            if isinstance(resident.use, Tally) or resident.use in (Role.GATHERED, Role.SEED):
                value = jnp.zeros_like(self.shape_of(resident))
            elif resident.use is Role.LOSS_SCALE:
                value = loss_scale
            else:
                role, (position, window) = self.origin_of(resident)
                value = window.of(of_role(inputs, role)[position]) if window else of_role(inputs, role)[position]
            return value if resident.is_shared else jnp.broadcast_to(value, (self.replicas, *value.shape))

        return {resident: first(resident) for resident in residents}

    def add(
        self, seen_by: Resident, total: jax.Array, gradient: jax.Array, seen: jax.Array, weight: jax.Array | float
    ) -> jax.Array:
        """One gradient into its total, element by element, so it also serves for any part of them."""
        gradient, phases = gradient.astype(total.dtype), len(self._adders[seen_by.position])
        if self._count == phases == 1 and not self._traced.weighted:
            return gradient
        if phases > 1 and self._reduction == "running_mean":  # which will divide by the number of phases too
            gradient *= phases
        return add_gradient(self._reduction, total, gradient, seen=seen, weight=weight, count=self._count)

    def replica_factors(self, tallies: Residents) -> jax.Array:
        """For each replica, the factor by which the sum of all totals becomes the batch's gradient."""
        seen: jax.Array | int = self._count
        denominator: jax.Array | int = self._count * self.replicas
        if self._traced.weighted:
            _, weighting = jax.tree.unflatten(self._result_tree, [tallies[result] for result in self.results])
            counted = weighting.amount.astype(float).sum()
            seen, denominator = weighting.divisor.astype(float).sum(-1), jnp.where(counted > 0, counted, 1)
        factor = final_factor(self._reduction, seen=seen, denominator=denominator, count=self._count)
        return jnp.broadcast_to(jnp.asarray(factor, float), self.replicas)

    def gradients(self, tallies: Residents) -> Arrays:
        """Adds up the totals of all devices and replicas, in the order of `tallies`.

        Unless they are running means, the replicas' totals may have been added already, to a first axis of one.
        """
        factors, sums = self.replica_factors(tallies), dict[int, jax.Array]()
        for (_, use, position), totals in tallies.items():
            if use is Tally.TOTAL:
                each = totals * factors[: len(totals)].astype(totals.dtype).reshape(-1, *[1] * (totals.ndim - 1))
                share = each.sum(0) if len(each) > 1 else each[0]  # XLA would keep even that sum
                sums[position] = sums[position] + share if position in sums else share
        shapes = enumerate(self._traced.gradient_shapes)
        return self._traced.banding.weights.join([sums[i] if i in sums else jnp.zeros_like(own) for i, own in shapes])

    def outcome(self, variables: Arrays, tallies: Residents, gradients: Arrays) -> BatchOutcome:
        """Puts the results in the batch's order, and averages the replicas' running state."""
        in_order = [jax.lax.collapse(tallies[result].swapaxes(0, 1), 0, 2) for result in self.results]
        results = self._traced.result_tree.unflatten(jax.tree.unflatten(self._result_tree, in_order)[0])
        if repeated := self._traced.repeated_results:
            marks = self._traced.result_tree.unflatten([i in repeated for i in range(self._traced.result_count)])
            results = counted_once(results, marks, self._traced.gathered_micro_batches)
        if not self._traced.training:
            return BatchOutcome(results, variables, gradients)
        banding = self._traced.banding.state
        parts = banding.cut(self.program.advance_counters(variables, self._count * self.replicas).state)
        for (_, use, position), each in tallies.items():
            if use is Role.RUNNING:
                mean = each[0] if len(each) == 1 else each.astype(wide_type(each.dtype)).mean(0)
                parts[position] = mean.astype(each.dtype)
        return BatchOutcome(results, banding.join(parts), gradients)


def of_replica(residents: Residents, replica: int) -> Residents:
    return {resident: array if resident.is_shared else array[replica] for resident, array in residents.items()}
