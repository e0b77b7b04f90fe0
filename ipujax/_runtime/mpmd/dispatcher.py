"""One batch through the pipeline. The host hands out the jobs in order, a few ahead of the devices."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import chain, filterfalse, pairwise

import jax
import numpy as np
from jax.sharding import NamedSharding

from ipujax._compiler.phases.shortcuts import with_shortcuts
from ipujax._compiler.program import StagedProgram
from ipujax._compiler.traced import of_role
from ipujax._compiler.tracing.flattening import flatten
from ipujax._runtime.batches import as_argument, by_micro_batch, on_devices
from ipujax._runtime.executable import Options
from ipujax._runtime.micro_batches import MicroBatching, Resident, of_replica
from ipujax._runtime.mpmd.distributed import DistributedFunction
from ipujax._runtime.mpmd.itinerary import Itinerary
from ipujax._runtime.mpmd.jobs import JobProgram
from ipujax._runtime.mpmd.moves import Held, Slot, Stored
from ipujax._runtime.mpmd.programs import Program
from ipujax._runtime.mpmd.residents import ResidentPlacements
from ipujax._runtime.mpmd.storage import MpmdStorage
from ipujax._runtime.protocol import BatchLeaves, Pacing, Recompute
from ipujax._runtime.state.arrays import Placement
from ipujax._runtime.state.train_state import Leaf, TrainState
from ipujax._runtime.state.update_rule import Arrays, BatchOutcome, State, UpdateRule
from ipujax._runtime.stopwatch import Chore
from ipujax.schedules._lookup import forward_only
from ipujax.schedules._schedule import Schedule
from ipujax.schedules._simulation import Costs, Span
from ipujax.schedules._tasks import Job, Kind, Link, Phase, Task


class DispatchOrder(Pacing):
    """The `Pacing` of this executor: the one order in which the host hands out all devices' jobs.

    A round's jobs do not depend on each other. Their messages are sent once all of them have been handed out, or a
    receiver in another process would wait for a message before it began its own job. The last stage's two passes are
    fused if its device always runs one straight after the other.
    """

    executor = "mpmd"
    is_one_program = False
    description = "with each device waiting only for its inputs"

    def __init__(self, schedule: Schedule, recompute: Recompute) -> None:
        forward, backward = Phase(Kind.FORWARD, schedule.stages - 1), Phase(Kind.BACKWARD, schedule.stages - 1)
        followers = dict(pairwise(schedule.orders[schedule.mapping[-1]]))
        turns = all(followers.get(Task(*forward, m)) == Task(*backward, m) for m in range(schedule.micro_batches))
        super().__init__(schedule, schedule.steps, (forward, backward) if turns else (), recompute)
        self.dispatches = sum(map(len, self.rounds))

    @property
    def exchanges(self) -> int:
        crossings = sum(sender != receiver for sender, receiver in pairwise(self.schedule.mapping))
        return crossings * self.schedule.micro_batches * (1 + self.schedule.training) // self.schedule.devices

    def as_run(self, costs: Costs) -> list[Span]:
        return self.ideally(costs)


class Dispatcher:
    """Takes a batch through the jobs: it puts the residents on their devices, and then hands out each job in turn.

    Attributes:
        rehearsal: What runs first, if the loss uses `whole_batch`.
        jobs: The program for each kind of job.
        itinerary: The moves of streamed arrays between them.
        tallies: What the jobs change, and `run` returns.
        prepared: What is made for them before the batch: the tallies that are not streamed, the counters' values, the
            loss scale, and the arrays that the state cannot lend.
        borrowed: The rest of what they read from the state. Another device's array is copied for the batch.
    """

    def __init__(
        self,
        program: StagedProgram,
        order: DispatchOrder,
        rule: UpdateRule,
        storage: MpmdStorage,
        options: Options,
        chore: Chore | None = None,
    ) -> None:
        """A stopwatch is told of its jobs as the `chore`, if there is one."""
        self.rehearsal, self._chore = None, chore
        if program.rehearsal:
            first, forward = (
                with_shortcuts(program.rehearsal.program),
                DispatchOrder(forward_only(order.schedule), False),
            )
            self.rehearsal = Dispatcher(first, forward, rule, storage, options, Chore.REHEARSAL)
        self.order, self.schedule, self.submeshes = order, order.schedule, storage.submeshes
        self._program, self._rule, self._storage, self._options = program, rule, storage, options
        # A streamed total is made of several visits' or replicas' totals, and running means cannot be added.
        reduction = "mean" if storage.streams_weights and rule.reduction == "running_mean" else rule.reduction
        self.batching = batching = MicroBatching(program, self.schedule, self.submeshes.replicas, reduction)
        self.placements = placements = ResidentPlacements(batching, storage)
        kinds = dict.fromkeys(job.phases for job in chain(*order.rounds))
        self.jobs = {own: JobProgram(self.submeshes, batching, own, placements.working, options) for own in kinds}
        self.itinerary = Itinerary(list(chain(*order.rounds)), self.jobs, placements, storage, options)
        phases = list(chain(*kinds))
        self.tallies, reads = batching.changed_by(phases), batching.only_read_by(phases)
        self.borrowed = {own: loan for own in reads if own.is_shared and (loan := placements.loan(own))}
        self.prepared = [*filterfalse(placements.is_streamed, self.tallies)]
        self.prepared += [own for own in reads if own not in self.borrowed]
        self._slots: dict[Resident, Slot] = {
            own: Stored(own, placements.stored(own).offloaded) if placements.is_streamed(own) else own
            for own in (*self.tallies, *reads)
        }
        self._numbers: dict[tuple[int, int], jax.Array] = {}

    @property
    def programs(self) -> list[Program]:
        """The longest to compile come first, so that the threads finish together."""
        jobs = sorted(self.jobs.items(), key=lambda item: -sum(len(self._program.phases[p].equations) for p in item[0]))
        earlier = self.rehearsal.programs if self.rehearsal else []
        return [*(job.program for _, job in jobs), *earlier, *self.itinerary.programs, *self.preparation.programs]

    @property
    def tally_placements(self) -> list[Placement]:
        return list(map(self.placements.stored, self.tallies))

    @cached_property
    def preparation(self) -> DistributedFunction:
        """From the model's arrays, the loss scale's state and a rehearsal's tallies, to what is `prepared`."""

        def prepare(state: State, rehearsed: Arrays) -> Arrays:
            scale, exchanged = self._rule.scale_of(state), {}
            if self.rehearsal and self._program.rehearsal:
                heard = self.rehearsal.outcome(state.variables, rehearsed).results
                exchanged = self._program.rehearsal.exchange(jax.tree.leaves(heard), scale)
            first = self.batching.first_values(self.prepared, state.program_inputs, scale, exchanged)
            return list((of_replica(first, 0) if self.submeshes.replicas == 1 else first).values())

        inputs = _for_jobs(self._storage.placements), self.rehearsal.tally_placements if self.rehearsal else []
        outputs = list(map(self.placements.stored, self.prepared))
        flat = flatten(jax.make_jaxpr(prepare)(*jax.tree.map(lambda own: own.true_shape, inputs)), final=True)
        parts = self._storage.parts if self._storage.streams_weights else 1
        return DistributedFunction(self.submeshes, flat, jax.tree.leaves(inputs), outputs, self._options, parts)

    def run(self, state: State, batch: BatchLeaves, uploaded: Arrays | None = None) -> Arrays:
        """The tallies, as stored. The last jobs may still be running. The state is as it was, also after an error."""
        held = self._first_held(state, batch)
        self._run_jobs(held, self._rows(batch, uploaded))
        return [array for own in self.tallies for array in held[self._slots[own]]]

    def _first_held(self, state: State, batch: BatchLeaves) -> Held:
        inputs = [*jax.tree.leaves(_for_jobs(state)), *(self.rehearsal.run(state, batch) if self.rehearsal else ())]
        prepared = zip(self.prepared, self.preparation(inputs), strict=True)
        return {self._slots[own]: [array] for own, array in (*prepared, *self._borrow(state).items())}

    def _borrow(self, state: State) -> dict[Resident, jax.Array]:
        borrowed, routes = {}, defaultdict[tuple[int, int], dict[Resident, jax.Array]](dict)
        arrays = state.program_inputs
        for resident, (role, position, member, owner) in self.borrowed.items():
            stored = of_role(arrays, role)[position]
            array = stored[member] if isinstance(stored, tuple) else stored
            if owner is None:
                borrowed[resident] = self.submeshes.view(array, resident.device)
            else:
                routes[owner, resident.device][resident] = array
        for (owner, device), own in routes.items():
            borrowed.update(zip(own, self.submeshes.send(list(own.values()), owner, device), strict=True))
        return borrowed

    def upload(self, batch: BatchLeaves) -> Arrays:
        """The rows of every job, last first. A device gets each micro-batch once, however many of its jobs read it."""
        parts = self._by_micro_batch(batch)
        send = cache(lambda position, micro_batch, sharding: on_devices(parts[position][micro_batch], sharding))
        return [send(*wanted) for wanted in self._wanted_rows][::-1]

    def _rows(self, batch: BatchLeaves, uploaded: Arrays | None) -> Iterator[jax.Array | np.ndarray]:
        """What the jobs read, in their order. It empties `uploaded`, or else sends each job's rows as it comes up."""
        if uploaded is not None:
            return (uploaded.pop() for _ in self._wanted_rows)
        parts = self._by_micro_batch(batch)
        return (as_argument(parts[i][micro_batch], sharding) for i, micro_batch, sharding in self._wanted_rows)

    def _by_micro_batch(self, batch: BatchLeaves) -> list[Sequence[jax.Array] | np.ndarray]:
        return [by_micro_batch(leaf, self.schedule.micro_batches, self.submeshes.replicas) for leaf in batch]

    @cached_property
    def _wanted_rows(self) -> list[tuple[int, int, NamedSharding]]:
        """The position of a leaf, a micro-batch and where it goes, each time that a local job reads one."""
        return [
            (position, micro_batch, placement.sharding)
            for phases, micro_batch in chain(*self.order.rounds)
            for position, placement in self.jobs[phases].rows.items()
            if self.jobs[phases].program.is_local
        ]

    def _number(self, job: JobProgram, micro_batch: int) -> jax.Array:
        """It is uploaded once, and then stays on the device."""
        if (key := (job.device, micro_batch)) not in self._numbers:
            self._numbers[key] = on_devices(np.array(micro_batch, np.int32), job.number.sharding)
        return self._numbers[key]

    def _run_jobs(self, held: Held, rows: Iterator[jax.Array | np.ndarray]) -> None:
        """Only `held` keeps what a job leaves, so that it is freed as soon as the job that takes it has run."""
        errands = self.itinerary.errands
        for jobs in self.order.rounds:
            for job in jobs:
                for move in errands[job].before if job in errands else ():
                    move.run(held)
                self._run_job(job, held, rows)
                for move in (*errands[job].during, *errands[job].after) if job in errands else ():
                    move.run(held)
            for phases, micro_batch in jobs:
                for link in (link for link in self.jobs[phases].stores if not link.is_stash):
                    held[link, micro_batch] = self._send(held[link, micro_batch], link, micro_batch)
        for move in self.itinerary.last:
            move.run(held)

    def _send(self, arrays: Arrays, link: Link, micro_batch: int) -> Arrays:
        (sender, receiver), stopwatch = (self.schedule.mapping[phase.stage] for phase in link), self.submeshes.stopwatch
        handed, sent = stopwatch.now() if stopwatch else 0, self.submeshes.send(arrays, sender, receiver)
        if stopwatch and sender != receiver:
            stopwatch.watch(receiver, Task(*link.target, micro_batch), handed, sent)
        return sent

    def _run_job(self, which: Job, held: Held, rows: Iterator[jax.Array | np.ndarray]) -> None:
        job, micro_batch = self.jobs[which.phases], which.micro_batch
        arguments: list[jax.Array | np.ndarray] = [held[key][0] for key in (*job.changes, *job.reads)]
        arguments += [array for link in job.loads for array in held.pop((link, micro_batch))]
        if job.program.is_local:
            arguments += [next(rows) for _ in job.rows]
            if job.numbered:
                arguments.append(self._number(job, micro_batch))
        results = iter(job.program(arguments, self._chore or which))
        held.update((key, [next(results)]) for key in job.changes)
        for link, placements in job.stores.items():
            held[link, micro_batch] = [next(results) for _ in placements]

    def outcome(self, variables: Arrays, stored: Arrays) -> BatchOutcome:
        """Combines each device's tallies into the batch's results and gradient. It is traced as part of the update."""
        # A sum is computed beside its first operand, so the total on a tied weight's own device comes first.
        pairs = sorted(zip(self.tallies, stored, strict=True), key=lambda pair: self.placements.is_away(pair[0]))
        tallies = {own: array if array.ndim > self.batching.shape_of(own).ndim else array[None] for own, array in pairs}
        gradients = self.batching.gradients(tallies) if self._program.traced.training else []
        return self.batching.outcome(variables, tallies, gradients)


def _for_jobs(state: TrainState[Leaf]) -> TrainState[Leaf]:
    return state._replace(optimizer=None, ema=None)
