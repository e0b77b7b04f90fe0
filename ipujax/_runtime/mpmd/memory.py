"""Counts each device's bytes by going through an update in the order in which it is handed out."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from ipujax._compiler.traced import Role
from ipujax._runtime.devices import bytes_in
from ipujax._runtime.micro_batches import Resident, Tally
from ipujax._runtime.mpmd.dispatcher import Dispatcher
from ipujax._runtime.mpmd.distributed import DistributedFunction
from ipujax._runtime.mpmd.itinerary import Errands
from ipujax._runtime.mpmd.jobs import JobProgram
from ipujax._runtime.mpmd.moves import Move, Slot, Stored
from ipujax._runtime.mpmd.programs import Program
from ipujax._runtime.mpmd.submeshes import IN_FLIGHT
from ipujax._runtime.protocol import CompiledMemory, Transfers, WaitingBytes
from ipujax._runtime.state.arrays import Placement
from ipujax._runtime.state.banded import AnyPlacement, members_of
from ipujax._runtime.state.train_state import TrainState
from ipujax.schedules._tasks import Link

_PASSING = ("weights", "gradients", "stash", "messages")


class Moment(NamedTuple):
    """While a program runs: the bytes that come and go on its device, its own inputs and outputs included."""

    program: Program
    weights: int
    gradients: int
    stash: int
    messages: int
    on_host: int

    @property
    def on_device(self) -> int:
        return self.weights + self.gradients + self.stash + self.messages


class Ledger:
    """Each device's bytes during an update. No one program holds them all, so the compiler cannot say.

    It adds what stays throughout a batch to what comes and goes, and to the scratch of the program that is running.
    """

    def __init__(self, dispatcher: Dispatcher, placements: TrainState[AnyPlacement]) -> None:
        self._dispatcher, self._placements, self._submeshes = dispatcher, placements, dispatcher.submeshes
        self._devices = range(dispatcher.submeshes.count)
        self._rehearsal = Ledger(dispatcher.rehearsal, placements) if dispatcher.rehearsal else None

    def count_buffers(self) -> list[dict[str, int]]:
        """For each device, at the moment at which most is on it."""
        counts = []
        for device in self._devices:
            uses = self._steady(device) | {"stash": 0, "messages": 0, "batch": self._rows(device)}
            if moments := self._dry_run.moments[device]:
                fullest = max(moments, key=lambda own: (own.on_device, own.stash, own.gradients, own.weights))
                uses |= {use: uses[use] + getattr(fullest, use) for use in _PASSING}
            counts.append(uses)
        return counts

    def waiting_bytes(self, stage: int) -> WaitingBytes:
        return self._dry_run.most_by_stage[stage]

    def link_bytes(self) -> dict[Link, int]:
        return {link: bytes_in(own) for job in self._dispatcher.jobs.values() for link, own in job.stores.items()}

    def transfers(self, ending: DistributedFunction) -> list[Transfers]:
        ledgers = [self, *filter(None, [self._rehearsal])]
        steps: list[DistributedFunction | _DryRun] = [ending]
        steps += [step for own in ledgers for step in (own._dispatcher.preparation, own._dry_run)]
        by_device = ([step.transfers(device) for step in steps] for device in self._devices)
        return [Transfers(*map(sum, zip(*own, strict=True))) for own in by_device]

    def compiled_memory(self, ending: DistributedFunction) -> list[CompiledMemory]:
        """`ending` is what follows the last job. All programs must have been compiled."""
        dispatcher, memories = self._dispatcher, []
        growth, growth_on_host, preparing = ending.growth(), ending.growth(True), dispatcher.preparation.growth()
        scratch = {program: program.scratch_bytes for program in dispatcher.programs}
        for device in self._devices:
            moments, steady = self._dry_run.moments[device], self._steady(device)
            state = bytes_in(self._on(device, self._placements)) + steady.get("constants", 0)
            results = self._bytes_of(device, [own for own in dispatcher.tallies if own.use is Tally.RESULT])
            busiest = max((own.on_device + scratch[own.program] for own in moments), default=0)
            in_pipeline = sum(steady.values()) + results + self._rows(device) + busiest
            outside = state + max(preparing[device], self._bytes_of(device, dispatcher.tallies) + growth[device])
            on_device = max(in_pipeline, outside)
            temporary = max(in_pipeline - self._rows(device), outside) - state
            offloaded = bytes_in(self._on(device, self._placements), offloaded=True) + max(
                self._bytes_of(device, dispatcher.prepared, True) + max((own.on_host for own in moments), default=0),
                self._bytes_of(device, dispatcher.tallies, True) + growth_on_host[device],
            )
            memories.append(
                CompiledMemory(on_device + offloaded, temporary, offloaded, on_device, outside > in_pipeline)
            )
        if self._rehearsal is None:
            return memories
        rehearsing = self._rehearsal.compiled_memory(dispatcher.preparation)
        return list(map(_or_in_rehearsal, memories, rehearsing))

    def _on(self, device: int, placements: object) -> list[Placement]:
        return [own for own in members_of(placements) if self._submeshes.device_of(own) in (device, None)]

    def _bytes_of(self, device: int, keys: list[Resident], offloaded: bool = False) -> int:
        return bytes_in([self._dispatcher.placements.stored(own) for own in keys if own.device == device], offloaded)

    def _steady(self, device: int) -> dict[str, int]:
        """What stays throughout a batch."""
        dispatcher, placements = self._dispatcher, self._placements
        copies = [own for own, loan in dispatcher.borrowed.items() if loan.owner not in (device, None)]

        def added(*uses: Role | Tally) -> int:
            return self._bytes_of(device, [own for own in (*copies, *dispatcher.prepared) if own.use in uses])

        state = bytes_in(self._on(device, (placements.variables, placements.scale, placements.ema_rate)))
        uses = {
            "weights": bytes_in(self._on(device, (placements.weights, placements.frozen)))
            + added(Role.WEIGHT, Role.FROZEN),
            "gradients": added(Tally.TOTAL),
            "optimizer": bytes_in(self._on(device, placements.optimizer)),
            "ema": bytes_in(self._on(device, placements.ema)),
            "state": state + added(Role.FIXED, Role.RUNNING, Role.COUNTER, Role.LOSS_SCALE, Tally.SEEN),
        }
        if self._rehearsal:
            uses["gathered"] = added(Role.GATHERED, Role.SEED)
        if any(job.constant_bytes for job in dispatcher.jobs.values()):  # each program has copies of its own
            uses["constants"] = sum(job.constant_bytes for job in dispatcher.jobs.values() if job.device == device)
        return uses

    def _rows(self, device: int) -> int:
        """A job's rows are copied when it is handed out, so those of the jobs in flight count too."""
        sizes = [bytes_in(job.rows) for job in self._dispatcher.jobs.values() if job.device == device]
        return sum(sorted(sizes * min(IN_FLIGHT, self._dispatcher.schedule.micro_batches))[-IN_FLIGHT:])

    @cached_property
    def _dry_run(self) -> "_DryRun":
        return _DryRun(self._dispatcher, self.link_bytes())


def _or_in_rehearsal(update: CompiledMemory, rehearsal: CompiledMemory) -> CompiledMemory:
    if rehearsal.on_device <= update.on_device:
        return update
    return CompiledMemory(
        rehearsal.on_device + update.offloaded, rehearsal.temporary, update.offloaded, rehearsal.on_device
    )


class _DryRun:
    """Goes through a batch's jobs and moves with sizes in place of arrays.

    Attributes:
        moments: For each device.
    """

    def __init__(self, dispatcher: Dispatcher, link_bytes: dict[Link, int]) -> None:
        self._mapping = dispatcher.schedule.mapping
        self.moments: dict[int, set[Moment]] = defaultdict(set)
        self.most_by_stage = [WaitingBytes(0, 0)] * len(self._mapping)
        self._on_device, self._in_stage = (
            defaultdict[int, Counter[str]](Counter),
            defaultdict[int, Counter[str]](Counter),
        )
        self._moved = defaultdict[int, Counter[str]](Counter)
        self._sizes: dict[Slot, int] = {}
        for jobs in dispatcher.order.rounds:
            for which in jobs:
                job, errands = dispatcher.jobs[which.phases], dispatcher.itinerary.errands.get(which, Errands())
                self._move(errands.before, job)
                for link in job.stores:
                    self._sizes[link, which.micro_batch] = link_bytes[link]
                    self._count(job.stage, _use_of((link, which.micro_batch)), link_bytes[link])
                self._note(job.program, job.stage)
                self._move(errands.during, job, running=job.program)
                for link in job.loads:
                    self._count(job.stage, _use_of((link, which.micro_batch)), -link_bytes[link])
                self._move(errands.after, job)
            for link in (link for phases, _ in jobs for link in dispatcher.jobs[phases].stores if not link.is_stash):
                self._count(link.source.stage, "messages", -link_bytes[link])
                self._count(link.target.stage, "messages", link_bytes[link])

    def transfers(self, device: int) -> Transfers:
        return Transfers(**self._moved[device])

    def _move(self, moves: Iterable[Move], job: JobProgram, running: Program | None = None) -> None:
        for move in moves:
            program = move.action if isinstance(move.action, Program) else None
            donated = move.takes[: program.donated] if program else ()
            self._change(job, donated, -1)
            self._sizes |= {slot: sum(own.bytes_per_device for own in each) for slot, each in move.makes.items()}
            self._change(job, move.makes, 1)
            self._moved[job.device].update(dict(self._transferred(move)))
            if active := program or running:
                self._note(active, job.stage)
            self._change(job, (slot for slot in move.frees if slot not in donated), -1)

    def _transferred(self, move: Move) -> Iterator[tuple[str, int]]:
        if isinstance(move.action, Program):
            whole = [slot for slot in (*move.takes, *move.makes) if not isinstance(slot, Stored)] if move.takes else []
            yield "between_replicas", sum(self._sizes[slot] for slot in whole)
        elif move.makes:
            way = "from_host" if _use_of(move.takes[0]) == "on_host" else "to_host"
            yield way, sum(self._sizes[slot] for slot in move.makes)

    def _change(self, job: JobProgram, slots: Iterable[Slot], sign: int) -> None:
        for slot in slots:
            key = slot.key if isinstance(slot, Stored) else slot
            stage = job.stage if isinstance(key, Resident) else key[0].source.stage
            self._count(stage, _use_of(slot), sign * self._sizes[slot])

    def _count(self, stage: int, use: str, size: int) -> None:
        self._on_device[self._mapping[stage]][use] += size
        self._in_stage[stage][use] += size

    def _note(self, program: Program, stage: int) -> None:
        uses, own, most = self._on_device[program.device], self._in_stage[stage], self.most_by_stage[stage]
        self.moments[program.device].add(Moment(program, *(uses[use] for use in (*_PASSING, "on_host"))))
        self.most_by_stage[stage] = WaitingBytes(max(most.stash, own["stash"]), max(most.messages, own["messages"]))


def _use_of(slot: Slot) -> str:
    if isinstance(slot, Stored):
        return "on_host" if slot.on_host else _use_of(slot.key)
    if isinstance(slot, Resident):
        return "gradients" if slot.use is Tally.TOTAL else "weights"
    return "stash" if slot[0].is_stash else "messages"
