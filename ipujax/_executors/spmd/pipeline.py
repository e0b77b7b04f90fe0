"""One batch through the pipeline: a `shard_map` around a scan over ticks around a switch over jobs.

Each kind of job appears once in the program, so its size does not grow with the micro-batches.
Collectives stay outside the switch, since devices take different branches.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from ipujax._executors.accumulation import Accumulation, dealt_to_replicas, in_batch_order, mean_of_replicas
from ipujax._executors.homes import REPLICA, STAGE
from ipujax._executors.records import Record
from ipujax._executors.spmd.events import announce
from ipujax._executors.spmd.frozen import buffer_spec, pack_frozen
from ipujax._executors.spmd.links import Links, Waiting
from ipujax._executors.spmd.packing import Packing
from ipujax._executors.spmd.ticks import LockStep
from ipujax._graph.equations import Atom, run, shape_of
from ipujax._graph.phases import PhaseCode
from ipujax._graph.staged import StagedProgram
from ipujax._graph.streaming import streaming
from ipujax._graph.traced import Input, Role, Weighting
from ipujax._rewrites.cpu import running_on
from ipujax._state.train_state import TrainState
from ipujax._state.update_rule import BatchOutcome
from ipujax.schedules._tasks import Link, Phase, label_of

BATCH_SPEC = P(None, REPLICA)  # leaves are [micro-batch of a replica, replica, rows, ...]


Arrays = list[jax.Array]
Fetch = Callable[["Carry", int, jax.Array, Input], jax.Array]


class Carry(NamedTuple):
    waiting: Waiting
    gradients: Arrays
    seen: Arrays  # the weight of what each group of accumulators holds
    running: dict[int, jax.Array]
    results: Arrays  # stacked by micro-batch, as is the weighting
    weighting: Weighting[jax.Array] | None


class Collected(NamedTuple):
    """What leaves the mesh."""

    results: Arrays
    running: dict[int, jax.Array]
    gradients: Arrays


class Pipeline:
    """Runs a program's phases on the schedule's devices.

    Attributes:
        weights, frozen, gradients: Where each device keeps those that its stages use.
    """

    def __init__(self, program: StagedProgram, lock_step: LockStep, replicas: int, reduction: str) -> None:
        self.program, self.traced, self.codes = program, program.traced, program.phases
        self.lock_step, self.schedule = lock_step, lock_step.schedule
        self.replicas = replicas
        shapes, banding, mapping = self.traced.shapes, self.traced.banding, self.schedule.mapping
        self.weights = Packing(shapes.weights, banding.weights, self._held(lambda code: code.positions(Role.WEIGHT)))
        self.frozen = pack_frozen(shapes.frozen, banding.frozen, self._held(lambda code: code.positions(Role.FROZEN)))
        self.gradients = Packing(self.traced.gradient_shapes, banding.weights, self._held(lambda code: code.gradients))
        loads = {link: list(map(shape_of, v)) for code in self.codes.values() for link, v in code.loads.items()}
        self.links = Links(lock_step, loads)
        self.accumulation = Accumulation(program, self.schedule, replicas, reduction)
        self.owners = {i: mapping[phase.stage] for phase, code in self.codes.items() for i in code.writes}

    def _held(self, positions: Callable[[PhaseCode], Iterable[int]]) -> list[set[int]]:
        held: list[set[int]] = [set() for _ in range(self.schedule.devices)]
        for phase, code in self.codes.items():
            held[self.schedule.mapping[phase.stage]].update(positions(code))
        return held

    def __call__(self, mesh: Mesh, state: TrainState[jax.Array], batch: Arrays, loss_scale: jax.Array) -> BatchOutcome:
        """`state` is as it is stored, and so are the gradients that this returns."""
        count = self.schedule.micro_batches
        variables, clocks = self.program.advance_clocks(state.variables, count * self.replicas)
        clocks = {i: dealt_to_replicas(each, self.replicas) for i, each in clocks.items()}
        shares = [share.spec for share in self.weights.shares[: len(state.weights)]]
        parts = self.traced.banding.state.cut(variables)
        results, running, gradients = jax.shard_map(
            partial(self._on_device, mesh.devices.flat[0].platform),
            mesh=mesh,
            in_specs=(shares, buffer_spec(self.frozen), P(), BATCH_SPEC, BATCH_SPEC, P()),
            out_specs=Collected(P(), P(), shares if self.traced.training else []),  # type: ignore[arg-type]
            check_vma=False,  # stock Flax loops do not type-check with it
        )(state.weights, state.frozen, parts, clocks, batch, loss_scale)
        variables = self.traced.banding.state.join([running.get(i, old) for i, old in enumerate(parts)])
        return BatchOutcome(self.traced.result_tree.unflatten(results), variables, gradients)

    def _empty_carry(self, variables: Arrays) -> Carry:
        def stacked(atom: Atom) -> jax.Array:
            return jnp.zeros((self.schedule.micro_batches, *shape_of(atom).shape), shape_of(atom).dtype)

        last = self.program.last_forward
        return Carry(
            waiting=self.links.empty(),
            gradients=[jnp.zeros_like(buffer) for buffer in self.gradients.buffers],
            seen=[jnp.zeros((), float) for _ in self.accumulation.groups],
            running={position: variables[position] for position in self.owners},
            results=list(map(stacked, last.results)),
            weighting=jax.tree.map(stacked, last.weighting),
        )

    def _on_device(
        self,
        platform: str,
        shares: Arrays,
        frozen: Arrays,
        variables: Arrays,
        clocks: dict[int, jax.Array],
        batch: Arrays,
        loss_scale: jax.Array,
    ) -> Collected:
        weights = self.weights.gather(self.weights.banding.cut(shares))
        if self.schedule.devices == 1:
            frozen = self.frozen.banding.cut(frozen)

        def fetch(carry: Carry, device: int, micro_batch: jax.Array, source: Input) -> jax.Array:
            role, position = source
            if role in (Role.BATCH, Role.CLOCK):
                each = batch[position] if role is Role.BATCH else clocks[position]
                return jax.lax.dynamic_index_in_dim(each, micro_batch, 0, False, allow_negative_indices=False)[0]
            if role is Role.WEIGHT:
                return self.weights.read(weights, device, position)
            if role is Role.FROZEN:
                return self.frozen.read(frozen, device, position)
            return loss_scale if role is Role.LOSS_SCALE else carry.running.get(position, variables[position])

        kinds, table = self._job_table()
        # With one tick, XLA gains from seeing that the micro-batch's number is a constant. `announce` would hide that.
        is_named = platform == "cpu" and len(table) > 1

        def run_job(phases: tuple[Phase, ...], carry: Carry, micro_batch: jax.Array) -> Carry:
            micro_batch = announce(label_of(phases), micro_batch) if phases and is_named else micro_batch
            return self._run_job(platform, phases, fetch, carry, micro_batch)

        branches = [partial(run_job, phases) for phases in kinds]

        def lane(carry: Carry, job: jax.Array) -> tuple[Carry, None]:
            kind, micro_batch = job
            return jax.lax.switch(kind, branches, carry, micro_batch), None

        def tick(carry: Carry, row: tuple[jax.Array, ...]) -> tuple[Carry, None]:
            jobs, arrivals = row
            carry, _ = lane(carry, jobs[0]) if len(jobs) == 1 else jax.lax.scan(lane, carry, jobs)
            return carry._replace(waiting=self.links.deliver(carry.waiting, arrivals)), None

        device = jax.lax.axis_index(STAGE) if self.schedule.devices > 1 else 0
        rows = tuple(jnp.asarray(each)[:, device] for each in (table, self.links.arrivals()))
        carry, _ = jax.lax.scan(tick, self._empty_carry(variables), rows)
        return self._collect(carry)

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

    def _run_job(
        self, platform: str, phases: tuple[Phase, ...], fetch: Fetch, carry: Carry, micro_batch: jax.Array
    ) -> Carry:
        handed: dict[Link, Sequence[jax.Array]] = {}

        def load(link: Link) -> Sequence[jax.Array]:
            return handed[link] if link in handed else self.links.load(carry.waiting, link, micro_batch)

        def record(stacked: jax.Array, new: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_index_in_dim(stacked, new, micro_batch, 0)

        for phase in phases:
            code, device = self.codes[phase], self.schedule.mapping[phase.stage]
            select = partial(fetch, carry, device)
            batch = {var: partial(select, source=own) for var, own in code.inputs.items() if own.role is Role.BATCH}
            runner = partial(run, apply=running_on(platform, streaming(batch, micro_batch, code.equations)))
            with jax.named_scope(label_of([phase])):
                made = code.execute(partial(select, micro_batch), load, runner)
            for link in code.stores:
                if link.target in phases:
                    handed[link] = made.stores[link]
                else:
                    waiting = self.links.store(carry.waiting, link, micro_batch, made.stores[link])
                    carry = carry._replace(waiting=waiting)
            carry = carry._replace(running=carry.running | jax.tree.map(jnp.asarray, made.writes))
            if made.results:
                results = list(map(record, carry.results, made.results))
                carry = carry._replace(results=results, weighting=jax.tree.map(record, carry.weighting, made.weighting))
            if made.gradients:
                weight = 1.0 if made.gradient_weight is None else jnp.asarray(made.gradient_weight, float)
                carry = self._accumulate(carry, device, made.gradients, weight)
        return carry

    def _accumulate(
        self, carry: Carry, device: int, gradients: dict[int, jax.Array], weight: jax.Array | float
    ) -> Carry:
        group_of = self.accumulation.group_of

        def add(position: int, total: jax.Array, gradient: jax.Array) -> jax.Array:
            group = group_of[device, position]
            return self.accumulation.add(group, total, gradient, carry.seen[group], weight)

        totals = self.gradients.combine(carry.gradients, device, jax.tree.map(jnp.asarray, gradients), add)
        touched = {group_of[device, position] for position in gradients}
        seen = [old + weight if group in touched else old for group, old in enumerate(carry.seen)]
        return carry._replace(gradients=totals, seen=seen)

    def _collect(self, carry: Carry) -> Collected:
        stacked, tree = jax.tree.flatten((carry.results, carry.weighting))
        own = self._from_owners(stacked, [self.schedule.mapping[-1]] * len(stacked))
        everyones = list(map(in_batch_order, self._from_replicas(own)))
        (_, own_weighting), (results, weighting) = jax.tree.unflatten(tree, own), jax.tree.unflatten(tree, everyones)
        if not self.traced.training:
            return Collected(results, {}, [])
        statistics = self._from_owners([carry.running[i] for i in self.owners], list(self.owners.values()))
        running = dict(zip(self.owners, map(mean_of_replicas, self._from_replicas(statistics)), strict=True))

        factor = self.accumulation.replica_factor(own_weighting, weighting)
        totals = [total * jnp.asarray(factor, total.dtype) for total in carry.gradients]
        if self.replicas > 1:
            totals = jax.lax.psum(totals, REPLICA)
        factors = {key: self.accumulation.sharing_factor(*key) for key in self.accumulation.group_of}
        return Collected(results, running, self.gradients.banding.join(self.gradients.scatter(totals, factors)))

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


def _record_of(values: list[jax.Array]) -> Record:
    """For one collective for each element type, rather than for each array."""
    return Record(jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values)
