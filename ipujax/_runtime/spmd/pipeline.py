"""One batch through the pipeline: a `shard_map` around a scan over ticks around a switch over jobs.

Each kind of job appears once in the program, so its size does not grow with the micro-batches.
Collectives stay outside the switch, since devices take different branches.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple, cast

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from ipujax._compiler.phases.in_place import adds_layer_by_layer
from ipujax._compiler.program import StagedProgram
from ipujax._compiler.traced import Role
from ipujax._compiler.tracing.equations import shape_of
from ipujax._runtime.devices import REPLICA, STAGE
from ipujax._runtime.micro_batches import MicroBatching, Resident, Residents, Tally, of_replica
from ipujax._runtime.records import Record
from ipujax._runtime.spmd.events import announce
from ipujax._runtime.spmd.frozen import buffer_spec, pack_frozen
from ipujax._runtime.spmd.links import LinkBuffers, Waiting
from ipujax._runtime.spmd.packing import Packing
from ipujax._runtime.spmd.ticks import LockStep
from ipujax._runtime.state.update_rule import Arrays, BatchOutcome, State
from ipujax._runtime.workspace import Links, Merge, Workspace, at_index
from ipujax.schedules._lookup import forward_only
from ipujax.schedules._tasks import Phase, label_of

BATCH_SPEC = P(None, REPLICA)  # leaves are [micro-batch of a replica, replica, rows, ...]
_PACKED = (Role.WEIGHT, Role.FROZEN, Tally.TOTAL)
_SUMS, _LEAST_SUM_BYTES = 8, 2**20
Buffers = dict[Role | Tally, Arrays]  # for each use that is packed


class Carry(NamedTuple):
    waiting: Waiting
    totals: Arrays
    tallies: Residents  # all the others, of every device. Only those of a device's own stages mean anything there.


class JobInputs(NamedTuple):
    micro_batch: jax.Array
    weights: Arrays
    frozen: Arrays


class Pipeline:
    """Runs a program's phases on the schedule's devices, all in one traced function.

    Attributes:
        weights, frozen, gradients: Where each device keeps those that its stages use.
    """

    def __init__(self, program: StagedProgram, lock_step: LockStep, replicas: int, reduction: str) -> None:
        self.program, self.lock_step, self.schedule, self.replicas = program, lock_step, lock_step.schedule, replicas
        self.batching = MicroBatching(program, self.schedule, replicas, reduction)
        self._rehearsal = None
        if program.rehearsal:
            self._rehearsal = Pipeline(
                program.rehearsal.program, LockStep(forward_only(self.schedule)), replicas, reduction
            )
        changed, read = self.batching.changed_by(program.phases), self.batching.only_read_by(program.phases)
        self._tallies, self._inputs = ([own for own in each if own.use not in _PACKED] for each in (changed, read))

        self._residents: list[Resident] = [*changed, *read, *(self._rehearsal._residents if self._rehearsal else ())]

        def used(use: Role | Tally) -> list[set[int]]:
            devices = range(self.schedule.devices)
            return [{own.position for own in self._residents if own[:2] == (device, use)} for device in devices]

        shapes, banding = program.traced.shapes, program.traced.banding
        self.weights = Packing(shapes.weights, banding.weights, used(Role.WEIGHT))
        self.frozen = pack_frozen(shapes.frozen, banding.frozen, used(Role.FROZEN))
        if self._rehearsal:  # they are stored packed, so both must read them alike
            self._rehearsal.frozen = self.frozen
        self.gradients = Packing(program.traced.gradient_shapes, banding.weights, used(Tally.TOTAL))
        loads = {link: list(map(shape_of, v)) for code in program.phases.values() for link, v in code.loads.items()}
        self.links = LinkBuffers(lock_step, loads)

    def __call__(self, mesh: Mesh, state: State, batch: Arrays, loss_scale: jax.Array) -> BatchOutcome:
        """`state` is as it is stored, and so are the gradients that this returns."""
        exchanged = {}
        if self._rehearsal and self.program.rehearsal:
            heard = self._rehearsal(mesh, state, batch, loss_scale).results
            exchanged = self.program.rehearsal.exchange(jax.tree.leaves(heard), loss_scale)
        residents = self.batching.first_values(
            [*self._tallies, *self._inputs], state.program_inputs, loss_scale, exchanged
        )
        specs = {resident: P() if resident.is_shared else P(REPLICA) for resident in residents}
        shares = [share.spec for share in self.weights.shares[: len(state.weights)]]
        tallies, gradients = jax.shard_map(
            partial(self._on_device, mesh.devices.flat[0].platform),
            mesh=mesh,
            in_specs=(shares, buffer_spec(self.frozen), specs, BATCH_SPEC),
            out_specs=(P(), shares if self.program.traced.training else []),
            check_vma=False,  # stock Flax loops do not type-check with it
        )(state.weights, state.frozen, residents, batch)
        return self.batching.outcome(state.variables, tallies, gradients)

    def _on_device(
        self, platform: str, shares: Arrays, frozen: Arrays, residents: Residents, batch: Arrays
    ) -> tuple[Residents, Arrays]:
        weights, residents = self.weights.gather(self.weights.banding.cut(shares)), of_replica(residents, 0)
        if self.schedule.devices == 1:
            frozen = self.frozen.banding.cut(frozen)
        kinds, table = self._job_table()
        # With one tick, XLA gains from seeing that the micro-batch's number is a constant. `announce` would hide that.
        is_named = platform == "cpu" and len(table) > 1

        def run_job(phases: tuple[Phase, ...], carry: Carry, given: JobInputs) -> Carry:
            micro_batch, weights, frozen = given
            micro_batch = announce(label_of(phases), micro_batch) if phases and is_named else micro_batch
            waiting, loads = carry.waiting, (link for own in phases for link in self.program.phases[own].loads)
            links = {link: self.links.load(waiting, link, micro_batch) for link in loads if link.source not in phases}
            buffers: Buffers = {Role.WEIGHT: weights, Role.FROZEN: frozen, Tally.TOTAL: carry.totals}
            workspace = _Packed(self, buffers, batch, residents | carry.tallies, micro_batch, dict(links))
            workspace.run(phases, platform)
            for link, values in workspace.links.items():
                if link.target not in phases:
                    waiting = self.links.store(waiting, link, micro_batch, values)
            return Carry(waiting, buffers[Tally.TOTAL], {own: workspace.residents[own] for own in carry.tallies})

        branches = [partial(run_job, phases) for phases in kinds]
        has_stacked_totals = any(map(adds_layer_by_layer, self.program.phases.values()))
        choose = _switch_by_loops if has_stacked_totals and len(kinds) > 1 else jax.lax.switch

        def lane(carry: Carry, job: jax.Array) -> tuple[Carry, None]:
            kind, micro_batch = job
            return choose(kind, branches, carry, JobInputs(micro_batch, weights, frozen)), None

        def tick(carry: Carry, row: tuple[jax.Array, ...]) -> tuple[Carry, None]:
            jobs, arrivals = row
            carry, _ = lane(carry, jobs[0]) if len(jobs) == 1 else jax.lax.scan(lane, carry, jobs)
            return carry._replace(waiting=self.links.deliver(carry.waiting, arrivals)), None

        device = jax.lax.axis_index(STAGE) if self.schedule.devices > 1 else 0
        rows = tuple(jnp.asarray(each)[:, device] for each in (table, self.links.arrivals()))
        totals = [jnp.zeros_like(buffer) for buffer in self.gradients.buffers]
        start = Carry(self.links.empty(), totals, {own: residents[own] for own in self._tallies})
        return self._collect(jax.lax.scan(tick, start, rows)[0])

    def _job_table(self) -> tuple[list[tuple[Phase, ...]], np.ndarray]:
        """The kinds of job, idling included, and by tick, device and lane: (kind, micro-batch)."""
        ticks = self.lock_step.ticks
        lanes = max(len(jobs) for devices in ticks for jobs in devices.values())
        kinds: dict[tuple[Phase, ...], int] = {}
        table = np.zeros((len(ticks), self.schedule.devices, lanes, 2), np.int32)
        for tick, device, lane in np.ndindex(table.shape[:3]):
            jobs = ticks[tick].get(device, [])
            phases, micro_batch = jobs[lane] if lane < len(jobs) else ((), 0)
            table[tick, device, lane] = kinds.setdefault(phases, len(kinds)), micro_batch
        return list(kinds), table

    def _collect(self, carry: Carry) -> tuple[Residents, Arrays]:
        """Gives every device all the replicas' tallies, and its own share of the sum of all gradient totals."""
        training = self.program.traced.training
        wanted = [own for own in self._tallies if own.use is Tally.RESULT or (training and own.use is Role.RUNNING)]
        own = self._from_owners([carry.tallies[key] for key in wanted], [key.device for key in wanted])
        tallies = dict(zip(wanted, self._from_replicas(own), strict=True))
        if not training:
            return tallies, []
        factor = self.batching.replica_factors(tallies)[jax.lax.axis_index(REPLICA) if self.replicas > 1 else 0]
        if self.replicas > 1:
            totals = _sum_over_replicas(carry.totals, factor)
        else:
            totals = [total * factor.astype(total.dtype) for total in carry.totals]
        return tallies, self.gradients.banding.join(self.gradients.scatter(totals))

    def _from_owners(self, values: list[jax.Array], owners: list[int]) -> list[jax.Array]:
        """Gives every device of a replica the value that one of them holds."""
        if self.schedule.devices == 1:
            return values
        device = jax.lax.axis_index(STAGE)
        own = [jnp.where(device == owner, x, jnp.zeros_like(x)) for x, owner in zip(values, owners, strict=True)]
        record = _record_of(values)
        totals = jax.lax.psum(record.pack(own), STAGE)
        return record.read({dtype: total.astype(dtype) for dtype, total in totals.items()})

    def _from_replicas(self, values: list[jax.Array]) -> list[jax.Array]:
        if self.replicas == 1:
            return [value[None] for value in values]
        record = _record_of(values)
        return jax.vmap(record.read, axis_size=self.replicas)(jax.lax.all_gather(record.pack(values), REPLICA))


class _Packed(Workspace):
    """Its weights and totals lie in packed buffers, and it picks its rows from those of all the micro-batches."""

    def __init__(
        self,
        pipeline: Pipeline,
        buffers: Buffers,
        leaves: Arrays,
        residents: Residents,
        micro_batch: jax.Array,
        links: Links,
    ) -> None:
        super().__init__(pipeline.batching, residents, micro_batch, micro_batch, links)
        self._packings = dict(zip(_PACKED, (pipeline.weights, pipeline.frozen, pipeline.gradients), strict=True))
        self._buffers, self._leaves = buffers, leaves

    def resident(self, resident: Resident) -> jax.Array:
        device, use, position = resident
        if use not in _PACKED:
            return super().resident(resident)
        return self._packings[use].read(self._buffers[use], device, position)

    def rows(self, position: int, batch: chex.ArrayTree) -> jax.Array:
        return at_index(self._leaves[position], cast(jax.Array, batch))[0]

    def is_whole(self, total: Resident) -> bool:
        return self._packings[total.use].is_whole(total.device, total.position)

    def merge(self, total: Resident, array: jax.Array, how: Merge) -> None:
        device, use, position = total
        self._buffers[use] = self._packings[use].merge(self._buffers[use], device, position, array, how)


def _switch_by_loops(
    index: jax.Array, branches: Sequence[Callable[[Carry, JobInputs], Carry]], carry: Carry, given: JobInputs
) -> Carry:
    """Each branch is a loop that runs once or never. In a real branch, XLA may copy a scan's carry at every step."""

    def once(branch: Callable[[Carry, JobInputs], Carry], state: tuple[jax.Array, Carry]) -> tuple[jax.Array, Carry]:
        is_due, carry = state
        tied, is_due = jax.lax.optimization_barrier((given, is_due))  # or XLA would move work out of the loop
        return ~is_due, branch(carry, tied)

    for number, branch in enumerate(branches):
        _, carry = jax.lax.while_loop(lambda state: state[0], partial(once, branch), (index == number, carry))
    return carry


def _record_of(values: list[jax.Array]) -> Record:
    """For one collective for each element type, rather than for each array."""
    return Record(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values)


def _sum_over_replicas(totals: Arrays, factor: jax.Array) -> Arrays:
    """A sum needs room beside its operand. So they go a few at a time, and each takes the room of the ones before."""
    sizes = [total.size * total.dtype.itemsize for total in totals]
    limit, summed, waiting = max(sum(sizes) / _SUMS, _LEAST_SUM_BYTES), list[jax.Array](), totals
    while waiting:
        count = max(bisect_right(list(accumulate(sizes[len(summed) :])), limit), 1)
        sums = jax.lax.psum([total * factor.astype(total.dtype) for total in waiting[:count]], REPLICA)
        sums, waiting = jax.lax.optimization_barrier((sums, waiting[count:])) if waiting[count:] else (sums, [])
        summed += sums
    return summed
