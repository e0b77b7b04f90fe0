"""What the rest of ipujax may ask of an executor."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import ClassVar, Literal, NamedTuple, Protocol

import chex
import jax
import numpy as np

from ipujax._compiler.program import StagedProgram
from ipujax._runtime.micro_batches import MicroBatching
from ipujax._runtime.state.arrays import StateArray
from ipujax._runtime.state.figures import Report
from ipujax._runtime.state.store import Storage
from ipujax._runtime.state.update_rule import Arrays, State
from ipujax._runtime.stopwatch import Stopwatch
from ipujax.schedules._schedule import Schedule
from ipujax.schedules._simulation import Costs, Span, without_barriers
from ipujax.schedules._tasks import Job, Kind, Link, Orders, Phase, Task

BatchLeaves = Sequence[np.ndarray | jax.Array]  # the leaves of one batch
Recompute = bool | Literal["layers"]


class CompiledMemory(NamedTuple):
    """One device's bytes at its fullest, from the compiler's figures."""

    peak: int
    temporary: int  # what only a running update needs
    offloaded: int  # kept in host memory
    on_device: int
    in_optimizer: bool = False  # whether that is known to be while the optimizer runs


class Transfers(NamedTuple):
    """The bytes that one device moves in an update, because the layout offloads or shards."""

    from_host: int = 0
    to_host: int = 0
    between_replicas: int = 0  # of the weights that it gathers, and the totals that it scatters


class WaitingBytes(NamedTuple):
    """The most that waits for one stage's tasks."""

    stash: int
    messages: int


class Pacing(ABC):
    """How an executor would work through a schedule. It needs no model and no devices.

    Both executors run jobs in *rounds*, and send the messages between two rounds. A subclass says which step each task
    has and which phases are fused. The rounds, and all that follows from their order, are worked out here.

    Attributes:
        executor: Its name in a `Layout`.
        is_one_program: Whether all devices run one program for the whole update. It then moves the weights to their
            stages and the gradients back, hides each task's time, cannot have a stage mesh, and can make several
            updates in one call.
        description: Completes the caption "As run, ...".
        dispatches: How many programs the host starts for an update's tasks.
        fused: The phases that run as one job, so that nothing waits between them.
        recomputed: The stages that run their forward pass a second time. A fused one has no stash to save, so it
            does that only `by_layer`.
    """

    executor: ClassVar[str]
    is_one_program: ClassVar[bool]
    description: str
    dispatches: int

    def __init__(
        self, schedule: Schedule, steps: Mapping[Task, int], fused: tuple[Phase, ...], recompute: Recompute
    ) -> None:
        self.schedule, self.fused, self.by_layer = schedule, fused, recompute == "layers"
        self.recomputed = set(range(schedule.stages) if recompute else ())
        self.recomputed -= {phase.stage for phase in fused if not self.by_layer}
        by_step: dict[int, list[Job]] = defaultdict(list)
        for task in chain(*schedule.orders):
            phases = fused if task.phase in fused else (task.phase,)
            if task.phase == phases[0]:
                by_step[steps[task]].append(Job(phases, task.micro_batch))
        self.rounds = [by_step[step] for step in sorted(by_step)]

    @cached_property
    def orders(self) -> Orders:
        """Each device's tasks as they run. Fusing may move a backward task ahead of where the schedule has it."""
        orders: Orders = [[] for _ in range(self.schedule.devices)]
        for job in chain(*self.rounds):
            orders[self.schedule.mapping[job.phases[0].stage]] += job.tasks
        return orders

    @cached_property
    def stash_depths(self) -> list[int]:
        """For each stage, the most micro-batches that wait for their backward pass."""
        depths, waiting = [0] * self.schedule.stages, Counter[int]()
        for task in chain(*self.orders):
            if self.schedule.training and task.kind != Kind.WEIGHT_GRADIENT and task.phase not in self.fused:
                waiting[task.stage] += 1 if task.kind == Kind.FORWARD else -1
                depths[task.stage] = max(depths[task.stage], waiting[task.stage])
        return depths

    @property
    @abstractmethod
    def exchanges(self) -> int:
        """How many messages a device sends in an update."""

    @abstractmethod
    def as_run(self, costs: Costs) -> list[Span]:
        """When each task runs."""

    def ideally(self, costs: Costs) -> list[Span]:
        """The same order on each device, waiting for nothing but inputs."""
        return without_barriers(self.orders, self.schedule.stages, costs)


class Executor(Protocol):
    """Runs one `StagedProgram` under one `Schedule`, for batches of one shape.

    A program with backward phases has `update` and `gradients`; one without has `forward`. Each takes the
    state that `storage` assembles, and compiles when it is first called. `updates` is 1 unless it `is_one_program`.
    """

    @property
    def program(self) -> StagedProgram: ...

    @property
    def batching(self) -> MicroBatching: ...

    @property
    def pacing(self) -> Pacing: ...

    @property
    def storage(self) -> Storage: ...

    @property
    def devices(self) -> np.ndarray:
        """The JAX devices, by replica, by their number within it, and by the axes of any stage mesh."""

    def compile(self, updates: int = 1) -> None:
        """Compiles ahead of the first call, from shapes alone."""

    def upload(self, batches: Sequence[BatchLeaves]) -> Arrays:
        """Starts to send the rows to their devices, ahead of `update`. No device gets more than the batches' bytes."""

    def update(
        self,
        state: State,
        batches: Sequence[BatchLeaves],
        armed: bool,
        stopwatch: Stopwatch | None = None,
        uploaded: Arrays | None = None,
    ) -> tuple[State, Report]:
        """Applies `UpdateRule.apply` for each batch. It may use up `state` and `uploaded`, and need not wait.

        The report of several batches has them along a new first axis. A `stopwatch` is told of every program.
        """

    def gradients(self, state: State, batch: BatchLeaves) -> list[StateArray]:
        """What the optimizer would be handed."""

    def forward(self, state: State, batch: BatchLeaves, used: int) -> tuple[chex.ArrayTree, list[jax.Array]]:
        """The results stacked by micro-batch, and the variables with their counters `used` micro-batches further."""

    def count_buffers(self, updates: int = 1) -> list[dict[str, int]]:
        """Each device's bytes by use. It compiles nothing, and is a lower bound on the total."""

    def waiting_bytes(self, stage: int) -> WaitingBytes: ...

    def transfers(self) -> list[Transfers]:
        """For each device of a replica. It compiles nothing."""

    def link_bytes(self) -> dict[Link, int]:
        """What one micro-batch leaves on one device between two jobs."""

    def compiled_memory(self, updates: int = 1, only_local: bool = False) -> list[CompiledMemory]:
        """For each device of a replica. With `only_local`, it may leave out the scratch of other processes' devices."""
