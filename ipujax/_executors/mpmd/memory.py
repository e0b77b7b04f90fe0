"""Counts each device's bytes by going through an update in the order in which it is handed out."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from ipujax._executors.homes import bytes_in
from ipujax._executors.mpmd.columns import IN_FLIGHT
from ipujax._executors.mpmd.flow import Flow
from ipujax._executors.mpmd.held import Held, Tally
from ipujax._executors.mpmd.jobs import JobProgram
from ipujax._executors.mpmd.pipeline import Pipeline
from ipujax._executors.protocol import CompiledMemory, WaitingBytes
from ipujax._graph.traced import Role
from ipujax._state.arrays import Home
from ipujax._state.banded import AnyHome, members_of
from ipujax._state.train_state import TrainState
from ipujax.schedules._tasks import Link


class Moment(NamedTuple):
    """While a job runs: the bytes of stashes and messages on its device, its own inputs and outputs included."""

    job: JobProgram
    stash: int
    messages: int


class Ledger:
    def __init__(self, pipeline: Pipeline, homes: TrainState[AnyHome]) -> None:
        self._pipeline, self._homes, self._columns = pipeline, homes, pipeline.columns
        self._devices = range(pipeline.columns.count)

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
        return {link: bytes_in(homes) for job in self._pipeline.jobs.values() for link, homes in job.stores.items()}

    def compiled_memory(self, ending: Flow) -> list[CompiledMemory]:
        """`ending` is what follows the last job. All programs must have been compiled."""
        memories, growth = [], ending.growth()
        scratch = {job: job.program.scratch_bytes for job in self._pipeline.jobs.values()}
        for device in self._devices:
            state, offloaded = (bytes_in(self._on(device, self._homes), away) for away in (False, True))
            state += self._steady(device).get("constants", 0)
            tallies = self._held(device, self._pipeline.tallies)
            results = self._held(device, [held for held in self._pipeline.tallies if held.use is Tally.RESULT])
            busiest = max(
                (m.stash + m.messages + scratch[m.job] for m in self._moments if m.job.device == device), default=0
            )
            in_pipeline = sum(self._steady(device).values()) + results + self._rows(device) + busiest
            after = state + tallies + growth[device]
            on_device = max(in_pipeline, after)
            temporary = max(in_pipeline - self._rows(device), after) - state
            memories.append(CompiledMemory(on_device + offloaded, temporary, offloaded, on_device))
        return memories

    def _on(self, device: int, homes: object) -> list[Home]:
        return [home for home in members_of(homes) if self._columns.device_of(home) in (device, None)]

    def _held(self, device: int, keys: list[Held]) -> int:
        return bytes_in([self._pipeline.home_of(held) for held in keys if held.device == device])

    def _steady(self, device: int) -> dict[str, int]:
        """What stays throughout a batch."""
        pipeline, homes = self._pipeline, self._homes
        copies = [h for h, loan in pipeline.borrowed.items() if loan.owner not in (device, None)]

        def added(*uses: Role | Tally) -> int:
            return self._held(device, [held for held in (*copies, *pipeline.prepared) if held.use in uses])

        state = bytes_in(self._on(device, (homes.variables, homes.scale, homes.ema_rate)))
        uses = {
            "weights": bytes_in(self._on(device, (homes.weights, homes.frozen))) + added(Role.WEIGHT, Role.FROZEN),
            "gradients": added(Tally.TOTAL),
            "optimizer": bytes_in(self._on(device, homes.optimizer)),
            "ema": bytes_in(self._on(device, homes.ema)),
            "state": state + added(Role.FIXED, Role.RUNNING, Role.CLOCK, Role.LOSS_SCALE, Tally.SEEN),
        }
        if any(job.constant_bytes for job in pipeline.jobs.values()):  # each program has copies of its own
            uses["constants"] = sum(job.constant_bytes for job in pipeline.jobs.values() if job.device == device)
        return uses

    def _rows(self, device: int) -> int:
        """A job's rows are copied when it is handed out, so those of the jobs in flight count too."""
        sizes = [bytes_in(job.rows) for job in self._pipeline.jobs.values() if job.device == device]
        return sum(sorted(sizes * min(IN_FLIGHT, self._pipeline.schedule.micro_batches))[-IN_FLIGHT:])

    @cached_property
    def _moments(self) -> set[Moment]:
        return {
            Moment(job, stash[job.device], messages[job.device]) for job, stash, messages in self._play(by_device=True)
        }

    @cached_property
    def _most_by_stage(self) -> list[WaitingBytes]:
        most = [WaitingBytes(0, 0)] * self._pipeline.schedule.stages
        for job, stash, messages in self._play(by_device=False):
            old = most[job.stage]
            most[job.stage] = WaitingBytes(max(old.stash, stash[job.stage]), max(old.messages, messages[job.stage]))
        return most

    def _play(self, by_device: bool) -> Iterator[tuple[JobProgram, Counter[int], Counter[int]]]:
        """Each job, and the bytes of stashes and of messages while it runs, by device or else by stage."""
        pipeline, stash, messages = self._pipeline, Counter[int](), Counter[int]()
        place = pipeline.schedule.mapping if by_device else range(pipeline.schedule.stages)
        sizes = self.link_bytes()
        for wave in pipeline.order.waves:
            jobs = [pipeline.jobs[phases] for phases, _ in wave]
            for job in jobs:
                for link in job.stores:
                    (stash if link.is_stash else messages)[place[job.stage]] += sizes[link]
                yield job, stash, messages
                for link in job.loads:
                    (stash if link.is_stash else messages)[place[job.stage]] -= sizes[link]
            for link in (link for job in jobs for link in job.stores if not link.is_stash):
                messages[place[link.source.stage]] -= sizes[link]
                messages[place[link.target.stage]] += sizes[link]
