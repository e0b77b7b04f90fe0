"""One batch through the pipeline. The host hands out the jobs in order, a few ahead of the devices."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipujax._executors.accumulation import Accumulation, dealt_to_replicas, in_batch_order, mean_of_replicas
from ipujax._executors.batches import as_argument
from ipujax._executors.mpmd.columns import Arrays
from ipujax._executors.mpmd.flow import Flow
from ipujax._executors.mpmd.held import Held, Tally
from ipujax._executors.mpmd.jobs import JobProgram
from ipujax._executors.mpmd.order import DispatchOrder
from ipujax._executors.mpmd.programs import Program
from ipujax._executors.mpmd.storage import MpmdStorage
from ipujax._executors.options import Options
from ipujax._executors.protocol import Rows, State
from ipujax._graph.bands import Origin, Window
from ipujax._graph.equations import shape_of
from ipujax._graph.flattening import flatten
from ipujax._graph.staged import StagedProgram
from ipujax._graph.traced import Role, Weighting, of_role
from ipujax._state.arrays import Home, whole_on_host
from ipujax._state.banded import AnyHome, BandedHome, members_of
from ipujax._state.train_state import Leaf, TrainState
from ipujax._state.update_rule import BatchOutcome, UpdateRule
from ipujax.optim._trees import wide_type
from ipujax.schedules._tasks import Job, Link, Phase, Task

_FROM_STATE = (Role.WEIGHT, Role.FROZEN, Role.FIXED)


class Loan(NamedTuple):
    """An array of the state that a job can use as it is stored. It is copied if `owner` is another device."""

    position: int  # in the state's list
    member: int  # among the JAX arrays that are stored there
    owner: int | None


class Pipeline:
    """The jobs of one replica, and the arrays that they share.

    Attributes:
        jobs: The program for each kind of job.
        tallies: What the jobs change, and `run` returns.
        prepared: What is made for them before the batch: the tallies, the clocks' values, the loss scale, and
            whatever the state keeps in other bands than they want.
        borrowed: The rest of what they read from the state. Another device's array is copied for the batch.
    """

    def __init__(
        self, program: StagedProgram, order: DispatchOrder, rule: UpdateRule, storage: MpmdStorage, options: Options
    ) -> None:
        self.order, self.schedule, self.columns = order, order.schedule, storage.columns
        self._program, self._rule, self._homes, self._options = program, rule, storage.homes, options
        self._accumulation = Accumulation(program, self.schedule, self.columns.replicas, rule.reduction)
        last = program.last_forward
        self._results, self._result_tree = jax.tree.flatten((last.results, last.weighting))
        self.jobs: dict[tuple[Phase, ...], JobProgram] = {}
        for phases in dict.fromkeys(job.phases for wave in order.waves for job in wave):
            device, codes = self.schedule.mapping[phases[0].stage], {phase: program.phases[phase] for phase in phases}
            self.jobs[phases] = JobProgram(self.columns, device, codes, self._accumulation, self.home_of, options)
        reads = list(dict.fromkeys(held for job in self.jobs.values() for held in job.reads))
        self.tallies = list(dict.fromkeys(held for job in self.jobs.values() for held in job.changes))
        self.borrowed = {held: loan for held in reads if held.use in _FROM_STATE and (loan := self._loan(held))}
        self.prepared = [*self.tallies, *(held for held in reads if held not in self.borrowed)]

    @property
    def programs(self) -> list[Program]:
        """The longest to compile come first, so that the threads finish together."""
        jobs = sorted(self.jobs.items(), key=lambda item: -sum(len(self._program.phases[p].equations) for p in item[0]))
        return [*(job.program for _, job in jobs), *self.preparation.programs]

    def _origin(self, use: Role | Tally, position: int) -> tuple[AnyHome, Origin]:
        """Where the state keeps the array from which one of the program's comes."""
        traced = self._program.traced
        origin = of_role(traced.banding, _role_of(use)).origins[position]
        return of_role(self._homes.program_inputs, _role_of(use))[origin.position], origin

    def _loan(self, held: Held) -> Loan | None:
        home, (position, window) = self._origin(held.use, held.position)
        windows: Sequence[Window | None] = home.bands.windows if isinstance(home, BandedHome) else [None]
        if window not in windows:
            return None
        member = windows.index(window)
        return Loan(position, member, self.columns.device_of(members_of(home)[member]))

    def home_of(self, held: Held) -> Home:
        device, use, position = held
        shapes, columns, count = self._program.traced.shapes, self.columns, self.schedule.micro_batches
        if use in (*_FROM_STATE, Role.RUNNING, Tally.TOTAL):
            leaf = of_role(shapes, _role_of(use))[position]
            split = columns.split_in(members_of(self._origin(use, position)[0])[0])
            if use is Tally.TOTAL:
                leaf = jax.ShapeDtypeStruct(leaf.shape, wide_type(leaf.dtype))
            return (columns.home if use in _FROM_STATE else columns.home_for_each)(device, leaf, split)
        if use is Role.LOSS_SCALE:
            return columns.home(device, jax.ShapeDtypeStruct((), jnp.float32))
        if use is Tally.SEEN:
            leaf = jax.ShapeDtypeStruct((), jnp.result_type(float))
        else:
            one = shapes.state[position] if use is Role.CLOCK else shape_of(self._results[position])
            leaf = jax.ShapeDtypeStruct((count, *one.shape), one.dtype)
        return columns.home_for_each(device, leaf)

    @cached_property
    def preparation(self) -> Flow:
        """From the model's arrays and the loss scale's state to what is `prepared`."""
        count, replicas = self.schedule.micro_batches, self.columns.replicas
        homes = list(map(self.home_of, self.prepared))

        def prepare(state: State) -> Arrays:
            clocks = self._program.advance_clocks(state.variables, count * replicas).clocks

            def first_value(held: Held, home: Home) -> jax.Array:
                if held.use is Role.CLOCK:
                    return self.columns.unstack(dealt_to_replicas(clocks[held.position], replicas).swapaxes(0, 1))
                if held.use in (*_FROM_STATE, Role.RUNNING):
                    _, (position, window) = self._origin(held.use, held.position)
                    array = of_role(state.program_inputs, _role_of(held.use))[position]
                    return jnp.broadcast_to(window.of(array) if window else array, home.shape)
                return self._rule.scale_of(state) if held.use is Role.LOSS_SCALE else jnp.zeros_like(home.true_shape)

            return list(map(first_value, self.prepared, homes))

        inputs = _for_jobs(self._homes)
        jaxpr = jax.make_jaxpr(prepare)(jax.tree.map(lambda home: home.true_shape, inputs))
        return Flow(self.columns, flatten(jaxpr, final=True), jax.tree.leaves(inputs), homes, self._options)

    def run(self, state: State, batch: Rows) -> Arrays:
        """The tallies, once every job has finished. The state is as it was, also after an error."""
        held = dict(zip(self.prepared, self.preparation(jax.tree.leaves(_for_jobs(state))), strict=True))
        held |= self._borrow(state)
        self._run_jobs(held, [self._by_micro_batch(leaf) for leaf in batch])
        self.columns.finish()
        return [held[key] for key in self.tallies]

    def _borrow(self, state: State) -> dict[Held, jax.Array]:
        borrowed, routes = {}, defaultdict[tuple[int, int], dict[Held, jax.Array]](dict)
        arrays = state.program_inputs
        for held, (position, member, owner) in self.borrowed.items():
            stored = of_role(arrays, _role_of(held.use))[position]
            array = stored[member] if isinstance(stored, tuple) else stored
            if owner is None:
                borrowed[held] = self.columns.view(array, held.device)
            else:
                routes[owner, held.device][held] = array
        for (owner, device), own in routes.items():
            borrowed.update(zip(own, self.columns.send(list(own.values()), owner, device), strict=True))
        return borrowed

    def _by_micro_batch(self, leaf: jax.Array | np.ndarray) -> np.ndarray:
        rows = whole_on_host(leaf)
        count, replicas = self.schedule.micro_batches, self.columns.replicas
        return rows.reshape(count, *[replicas] * (replicas > 1), len(rows) // (count * replicas), *rows.shape[1:])

    def _run_jobs(self, held: dict[Held, jax.Array], batch: list[np.ndarray]) -> None:
        """Only `waiting` keeps what a job leaves, so that it is freed as soon as the job that takes it has run."""
        waiting: dict[tuple[Link, int], Arrays] = {}
        for wave in self.order.waves:
            for job in wave:
                self._run_job(job, held, batch, waiting)
            for phases, micro_batch in wave:
                for link in self.jobs[phases].stores:
                    waiting[link, micro_batch] = self._send(waiting[link, micro_batch], link, micro_batch)

    def _send(self, arrays: Arrays, link: Link, micro_batch: int) -> Arrays:
        (sender, receiver), stopwatch = (self.schedule.mapping[phase.stage] for phase in link), self.columns.stopwatch
        handed, sent = stopwatch.now() if stopwatch else 0, self.columns.send(arrays, sender, receiver)
        if stopwatch and sender != receiver:
            stopwatch.watch(receiver, Task(*link.target, micro_batch), handed, sent)
        return sent

    def _run_job(
        self,
        which: Job,
        held: dict[Held, jax.Array],
        batch: list[np.ndarray],
        waiting: dict[tuple[Link, int], Arrays],
    ) -> None:
        job, micro_batch = self.jobs[which.phases], which.micro_batch
        arguments: list[jax.Array | np.ndarray] = [held[key] for key in (*job.changes, *job.reads)]
        arguments += [array for link in job.loads for array in waiting.pop((link, micro_batch))]
        if job.program.is_local:
            arguments += [as_argument(batch[i][micro_batch], home.sharding) for i, home in job.rows.items()]
            if job.numbered:
                arguments.append(as_argument(np.array(micro_batch, np.int32), job.number.sharding))
        results = iter(job.program(arguments, which))
        held.update((key, next(results)) for key in job.changes)
        for link, homes in job.stores.items():
            waiting[link, micro_batch] = [next(results) for _ in homes]

    def outcome(self, variables: Arrays, tallies: Arrays) -> BatchOutcome:
        """To be traced: what the tallies amount to over all devices and replicas."""
        stacked = {held: self.columns.stack(array) for held, array in zip(self.tallies, tallies, strict=True)}
        each_replicas, own_weighting = self._results_in(stacked)
        results, weighting = jax.tree.map(in_batch_order, (each_replicas, own_weighting))
        results = self._program.traced.result_tree.unflatten(results)
        if not self._program.traced.training:
            return BatchOutcome(results, variables, [])
        variables = self._program.advance_clocks(variables, self.schedule.micro_batches * self.columns.replicas).state
        banding = self._program.traced.banding
        parts = banding.state.cut(variables)
        for held, each in stacked.items():
            if held.use is Role.RUNNING:
                parts[held.position] = mean_of_replicas(each)
        factor = self._accumulation.replica_factor(own_weighting, weighting)
        gradients = self._gradients(stacked, jnp.asarray(factor, float))
        return BatchOutcome(results, banding.state.join(parts), banding.weights.join(gradients))

    def _results_in(self, stacked: Mapping[Held, jax.Array]) -> tuple[Arrays, Weighting[jax.Array] | None]:
        last = self.schedule.mapping[-1]
        leaves = [stacked[Held(last, Tally.RESULT, index)] for index in range(len(self._results))]
        return jax.tree.unflatten(self._result_tree, leaves)

    def _gradients(self, stacked: Mapping[Held, jax.Array], factor: jax.Array) -> Arrays:
        shares: dict[int, dict[int, jax.Array]] = defaultdict(dict)
        for (device, use, position), totals in stacked.items():
            if use is Tally.TOTAL:
                own = (factor * self._accumulation.sharing_factor(device, position)).astype(totals.dtype)
                each = totals * own.reshape(-1, *[1] * (totals.ndim - 1))
                shares[position][device] = each.sum(0) if len(each) > 1 else each[0]  # XLA would keep even that sum
        gradients = []
        for position, leaf in enumerate(self._program.traced.gradient_shapes):
            # A sum is placed beside its first operand, so a tied weight's owner comes first.
            owner = loan.owner if (loan := self._loan(Held(0, Role.WEIGHT, position))) else None
            terms = [share for _, share in sorted(shares[position].items(), key=lambda item: item[0] != owner)]
            gradients.append(sum(terms[1:], terms[0]) if terms else jnp.zeros_like(leaf))
        return gradients


def _role_of(use: Role | Tally) -> Role:
    """A total of gradients goes with its weight."""
    return use if isinstance(use, Role) else Role.WEIGHT


def _for_jobs(state: TrainState[Leaf]) -> TrainState[Leaf]:
    return state._replace(optimizer=None, ema=None)
