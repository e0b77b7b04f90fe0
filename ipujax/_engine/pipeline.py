"""One batch through the pipeline: a `shard_map` around a scan over ticks around a switch over jobs.

Each kind of job appears once in the program, so its size does not grow with the micro-batches.
Collectives stay outside the switch, since devices take different branches.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from ipujax._engine.links import Links, Waiting
from ipujax._engine.mesh import REPLICA, STAGE
from ipujax._engine.packing import Packing
from ipujax._engine.records import Record
from ipujax._graph.phases import PhaseCode
from ipujax._graph.program import shape_of
from ipujax._graph.streaming import run_streaming
from ipujax._graph.traced import Input, Role, Traced
from ipujax._schedule.schedule import Schedule
from ipujax._schedule.tasks import Link, Phase
from ipujax.optim._accumulate import add_gradient, final_factor
from ipujax.optim._trees import wide_type

BATCH_SPEC = P(None, REPLICA)  # leaves are [micro-batch of a replica, replica, rows, ...]


class Carry(NamedTuple):
    waiting: Waiting
    gradients: list[jax.Array]
    seen: list[jax.Array]  # the weight of what each group of accumulators holds
    running: dict[int, jax.Array]
    results: list[jax.Array]


class Output(NamedTuple):
    results: Any  # the traced function's results, stacked in the order of the micro-batches
    state: list[jax.Array]
    gradients: list[jax.Array]  # still times the loss scale, and stored like the weights


class Pipeline:
    """Runs the phases in `codes` on the schedule's devices."""

    def __init__(
        self, traced: Traced, codes: dict[Phase, PhaseCode], schedule: Schedule, replicas: int, reduction: str
    ) -> None:
        self.traced, self.codes, self.schedule = traced, codes, schedule
        self.replicas, self.reduction = replicas, reduction
        shapes = traced.shapes
        self.weights = Packing(shapes.weights, self._held(lambda code: code.positions(Role.WEIGHT)))
        self.frozen = Packing(shapes.frozen, self._held(lambda code: code.positions(Role.FROZEN)))
        wide = [jax.ShapeDtypeStruct(w.shape, wide_type(w.dtype)) for w in shapes.weights]
        self.gradients = Packing(wide, self._held(lambda code: code.gradients))
        loads = {link: list(map(shape_of, v)) for code in codes.values() for link, v in code.loads.items()}
        self.links = Links(schedule, loads)
        # Phases on one device that share a weight share its accumulator, and so its running count.
        adders: dict[tuple[int, int], list[Phase]] = defaultdict(list)
        for phase, code in codes.items():
            for position in code.gradients:
                adders[schedule.mapping[phase.stage], position].append(phase)
        self.groups = list(dict.fromkeys(map(tuple, adders.values())))
        self.group_of = {key: self.groups.index(tuple(phases)) for key, phases in adders.items()}
        self.owners = {i: schedule.mapping[phase.stage] for phase, code in codes.items() for i in code.writes}

    def _held(self, positions: Any) -> list[set[int]]:
        held: list[set[int]] = [set() for _ in range(self.schedule.devices)]
        for phase, code in self.codes.items():
            held[self.schedule.mapping[phase.stage]].update(positions(code))
        return held

    def clocks(self, state: Sequence[Any], micro_batches: int) -> tuple[list[Any], dict[int, jax.Array]]:
        """The state after so many micro-batches, and each clock's value at the start of each."""
        positions = self.traced.clocks
        if not positions:
            return list(state), {}

        def with_clocks(values: Sequence[Any]) -> list[Any]:
            changed = dict(zip(positions, values, strict=True))
            return [changed.get(i, old) for i, old in enumerate(state)]

        def tick(values: list[Any], _: None) -> tuple[list[Any], list[Any]]:
            return [jnp.asarray(new) for new in self.traced.advance(*with_clocks(values))], values

        last, each = jax.lax.scan(tick, [state[i] for i in positions], length=micro_batches)
        return with_clocks(last), dict(zip(positions, each, strict=True))

    def __call__(self, mesh: Mesh, weights: Any, frozen: Any, state: Any, batch: Any, loss_scale: Any = 1.0) -> Output:
        """`frozen` is already packed, as [device, ...]; `weights` are stored in shares."""
        count = self.schedule.micro_batches
        state, clocks = self.clocks(state, count * self.replicas)
        clocks = {i: each.reshape(count, self.replicas, *each.shape[1:]) for i, each in clocks.items()}
        shares = [share.spec for share in self.weights.shares]
        results, running, gradients = jax.shard_map(
            self._on_device,
            mesh=mesh,
            in_specs=(shares, P(STAGE), P(), BATCH_SPEC, BATCH_SPEC, P()),
            out_specs=(P(), P(), shares if self.traced.training else []),
            check_vma=False,  # stock Flax loops do not type-check with it
        )(list(weights), list(frozen), state, clocks, list(batch), jnp.asarray(loss_scale, jnp.float32))
        results = jax.tree.unflatten(jax.tree.structure(self.traced.results), results)
        return Output(results, [running.get(i, old) for i, old in enumerate(state)], gradients)

    def empty_carry(self, state: Sequence[Any]) -> Carry:
        count = self.schedule.micro_batches
        results = [shape_of(atom) for code in self.codes.values() for atom in code.results]
        return Carry(
            self.links.empty(),
            [jnp.zeros_like(buffer) for buffer in self.gradients.buffers],
            [jnp.zeros((), jnp.float32) for _ in self.groups],
            {position: state[position] for position in self.owners},
            [jnp.zeros((count, *r.shape), r.dtype) for r in results],
        )

    def _on_device(self, weights: Any, frozen: Any, state: Any, clocks: Any, batch: Any, loss_scale: Any) -> Any:
        weights = self.weights.gather(weights)
        frozen = [buffer[0] for buffer in frozen]

        def fetch(carry: Carry, device: int, micro_batch: jax.Array, source: Input) -> Any:
            role, position = source
            if role in (Role.BATCH, Role.CLOCK):
                each = (batch if role is Role.BATCH else clocks)[position]
                return jax.lax.dynamic_index_in_dim(each, micro_batch, 0, False, allow_negative_indices=False)[0]
            if role is Role.WEIGHT:
                return self.weights.read(weights, device, position)
            if role is Role.FROZEN:
                return self.frozen.read(frozen, device, position)
            return loss_scale if role is Role.LOSS_SCALE else carry.running.get(position, state[position])

        kinds, table = self._job_table()
        branches = [partial(self._run_job, phases, fetch) for phases in kinds]

        def lane(carry: Carry, job: jax.Array) -> tuple[Carry, None]:
            return jax.lax.switch(job[0], branches, carry, job[1]), None

        def tick(carry: Carry, row: tuple[jax.Array, ...]) -> tuple[Carry, None]:
            jobs, arrivals = row
            carry, _ = lane(carry, jobs[0]) if len(jobs) == 1 else jax.lax.scan(lane, carry, jobs)
            return carry._replace(waiting=self.links.deliver(carry.waiting, arrivals)), None

        device = jax.lax.axis_index(STAGE) if self.schedule.devices > 1 else 0
        rows = tuple(jnp.asarray(each)[:, device] for each in (table, self.links.arrivals()))
        carry, _ = jax.lax.scan(tick, self.empty_carry(state), rows)
        return self._collect(carry)

    def _job_table(self) -> tuple[list[tuple[Phase, ...]], np.ndarray]:
        """The kinds of job, idling included, and by tick, device and lane: (kind, micro-batch)."""
        ticks = self.schedule.ticks
        lanes = max(len(jobs) for devices in ticks for jobs in devices)
        kinds: dict[tuple[Phase, ...], int] = {}
        table = np.zeros((len(ticks), self.schedule.devices, lanes, 2), np.int32)
        for tick, device, lane in np.ndindex(table.shape[:3]):
            jobs = ticks[tick][device]
            phases, micro_batch = jobs[lane] if lane < len(jobs) else ((), 0)
            table[tick, device, lane] = kinds.setdefault(phases, len(kinds)), micro_batch
        return list(kinds), table

    def _run_job(self, phases: tuple[Phase, ...], fetch: Any, carry: Carry, micro_batch: jax.Array) -> Carry:
        handed: dict[Link, list[Any]] = {}

        def load(link: Link) -> list[Any]:
            return handed[link] if link in handed else self.links.load(carry.waiting, link, micro_batch)

        for phase in phases:
            code, device = self.codes[phase], self.schedule.mapping[phase.stage]
            select = partial(fetch, carry, device)
            batch = {var: partial(select, source=own) for var, own in code.inputs.items() if own.role is Role.BATCH}
            runner = partial(run_streaming, batch, micro_batch)
            value = code.execute(partial(select, micro_batch), load, runner)
            for link, atoms in code.stores.items():
                if link.target in phases:
                    handed[link] = value(atoms)
                else:
                    carry = carry._replace(waiting=self.links.store(carry.waiting, link, micro_batch, value(atoms)))
            carry = carry._replace(running=carry.running | jax.tree.map(jnp.asarray, value(code.writes)))
            if code.results:
                pairs = zip(carry.results, value(code.results), strict=True)
                results = [jax.lax.dynamic_update_index_in_dim(old, new, micro_batch, 0) for old, new in pairs]
                carry = carry._replace(results=results)
            if code.gradients:
                weight = 1.0 if code.gradient_weight is None else jnp.float32(value(code.gradient_weight))
                carry = self._accumulate(carry, device, value(code.gradients), weight)
        return carry

    def _accumulate(self, carry: Carry, device: int, gradients: dict[int, Any], weight: Any) -> Carry:
        def add(position: int, total: jax.Array, gradient: jax.Array) -> jax.Array:
            seen = carry.seen[self.group_of[device, position]]
            count = self.schedule.micro_batches
            if count == 1 and len(self.groups[self.group_of[device, position]]) == 1 and not self.traced.weighted:
                return gradient.astype(total.dtype)
            return add_gradient(self.reduction, total, gradient, seen=seen, weight=weight, count=count)

        totals = self.gradients.combine(carry.gradients, device, jax.tree.map(jnp.asarray, gradients), add)
        touched = {self.group_of[device, position] for position in gradients}
        seen = [old + weight if group in touched else old for group, old in enumerate(carry.seen)]
        return carry._replace(gradients=totals, seen=seen)

    def _collect(self, carry: Carry) -> Any:
        own = self._from_owners(carry.results, [self.schedule.mapping[-1]] * len(carry.results))
        results = [jax.lax.collapse(each.swapaxes(0, 1), 0, 2) for each in self._from_replicas(own)]
        if not self.traced.training:
            return results, {}, []
        statistics = self._from_owners([carry.running[i] for i in self.owners], list(self.owners.values()))
        running = dict(zip(self.owners, map(_average, self._from_replicas(statistics)), strict=True))

        count = self.schedule.micro_batches
        seen: Any = count
        denominator: Any = count * self.replicas
        if self.traced.weighted:
            counted = jnp.float32(results[-2].sum())
            results, seen, denominator = results[:-2], jnp.float32(own[-1].sum()), jnp.where(counted > 0, counted, 1)
        factor = final_factor(self.reduction, seen=seen, denominator=denominator, count=count)
        totals = [total * factor for total in carry.gradients]
        if self.replicas > 1:
            totals = jax.lax.psum(totals, REPLICA)
        # A running mean over several phases' gradients has divided by their number too.
        shared = self.reduction == "running_mean"
        factors = {key: len(self.groups[group]) if shared else 1 for key, group in self.group_of.items()}
        return results, running, self.gradients.scatter(totals, factors)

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


def _average(each: jax.Array) -> jax.Array:
    return each[0] if len(each) == 1 else each.astype(wide_type(each.dtype)).mean(0).astype(each.dtype)
