"""Counts each device's bytes by going through an update in the order in which it is handed out."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from ipujax._compiler.traced import Role
from ipujax._runtime.devices import bytes_in
from ipujax._runtime.micro_batches import Resident, Tally
from ipujax._runtime.mpmd.dispatcher import Dispatcher
from ipujax._runtime.mpmd.distributed import DistributedFunction
from ipujax._runtime.mpmd.jobs import JobProgram
from ipujax._runtime.mpmd.submeshes import IN_FLIGHT
from ipujax._runtime.protocol import CompiledMemory, WaitingBytes
from ipujax._runtime.state.arrays import Placement
from ipujax._runtime.state.banded import AnyPlacement, members_of
from ipujax._runtime.state.train_state import TrainState
from ipujax.schedules._tasks import Link


class Moment(NamedTuple):
    """While a job runs: the bytes of stashes and messages on its device, its own inputs and outputs included."""

    job: JobProgram
    stash: int
    messages: int


class Ledger:
    """Each device's bytes during an update. No one program holds them all, so the compiler cannot say.

    It adds what stays throughout a batch to what waits between jobs, and to the scratch of the job that is running.
    """

    def __init__(self, dispatcher: Dispatcher, placements: TrainState[AnyPlacement]) -> None:
        self._dispatcher, self._placements, self._submeshes = dispatcher, placements, dispatcher.submeshes
        self._devices = range(dispatcher.submeshes.count)

    def count_buffers(self) -> list[dict[str, int]]:
        """For each device, at the job during which most waits on it."""
        counts = []
        for device in self._devices:
            own = [moment for moment in self._moments if moment.job.device == device]
            _, stash, messages = max(own, key=lambda m: (m.stash + m.messages, m.stash)) if own else (None, 0, 0)
            counts.append(self._steady(device) | {"stash": stash, "messages": messages, "batch": self._rows(device)})
        return counts

    def waiting_bytes(self, stage: int) -> WaitingBytes:
        return self._most_by_stage[stage]

    def link_bytes(self) -> dict[Link, int]:
        return {link: bytes_in(own) for job in self._dispatcher.jobs.values() for link, own in job.stores.items()}

    def compiled_memory(self, ending: DistributedFunction) -> list[CompiledMemory]:
        """`ending` is what follows the last job. All programs must have been compiled."""
        memories, growth = [], ending.growth()
        scratch = {job: job.program.scratch_bytes for job in self._dispatcher.jobs.values()}
        for device in self._devices:
            state, offloaded = (bytes_in(self._on(device, self._placements), away) for away in (False, True))
            state += self._steady(device).get("constants", 0)
            tallies = self._bytes_of(device, self._dispatcher.tallies)
            results = self._bytes_of(device, [own for own in self._dispatcher.tallies if own.use is Tally.RESULT])
            busiest = max(
                (m.stash + m.messages + scratch[m.job] for m in self._moments if m.job.device == device), default=0
            )
            in_pipeline = sum(self._steady(device).values()) + results + self._rows(device) + busiest
            after = state + tallies + growth[device]
            on_device = max(in_pipeline, after)
            temporary = max(in_pipeline - self._rows(device), after) - state
            memories.append(CompiledMemory(on_device + offloaded, temporary, offloaded, on_device))
        return memories

    def _on(self, device: int, placements: object) -> list[Placement]:
        return [own for own in members_of(placements) if self._submeshes.device_of(own) in (device, None)]

    def _bytes_of(self, device: int, keys: list[Resident]) -> int:
        return bytes_in([self._dispatcher.placement_of(own) for own in keys if own.device == device])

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
        if any(job.constant_bytes for job in dispatcher.jobs.values()):  # each program has copies of its own
            uses["constants"] = sum(job.constant_bytes for job in dispatcher.jobs.values() if job.device == device)
        return uses

    def _rows(self, device: int) -> int:
        """A job's rows are copied when it is handed out, so those of the jobs in flight count too."""
        sizes = [bytes_in(job.rows) for job in self._dispatcher.jobs.values() if job.device == device]
        return sum(sorted(sizes * min(IN_FLIGHT, self._dispatcher.schedule.micro_batches))[-IN_FLIGHT:])

    @cached_property
    def _moments(self) -> set[Moment]:
        return {
            Moment(job, stash[job.device], messages[job.device]) for job, stash, messages in self._play(by_device=True)
        }

    @cached_property
    def _most_by_stage(self) -> list[WaitingBytes]:
        most = [WaitingBytes(0, 0)] * self._dispatcher.schedule.stages
        for job, stash, messages in self._play(by_device=False):
            old = most[job.stage]
            most[job.stage] = WaitingBytes(max(old.stash, stash[job.stage]), max(old.messages, messages[job.stage]))
        return most

    def _play(self, by_device: bool) -> Iterator[tuple[JobProgram, Counter[int], Counter[int]]]:
        """Each job, and the bytes of stashes and of messages while it runs, by device or else by stage."""
        dispatcher, stash, messages = self._dispatcher, Counter[int](), Counter[int]()
        place = dispatcher.schedule.mapping if by_device else range(dispatcher.schedule.stages)
        sizes = self.link_bytes()
        for together in dispatcher.order.rounds:
            jobs = [dispatcher.jobs[phases] for phases, _ in together]
            for job in jobs:
                for link in job.stores:
                    (stash if link.is_stash else messages)[place[job.stage]] += sizes[link]
                yield job, stash, messages
                for link in job.loads:
                    (stash if link.is_stash else messages)[place[job.stage]] -= sizes[link]
            for link in (link for job in jobs for link in job.stores if not link.is_stash):
                messages[place[link.source.stage]] -= sizes[link]
                messages[place[link.target.stage]] += sizes[link]
