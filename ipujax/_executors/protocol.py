"""What the rest of ipujax may ask of an executor."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import chex
import jax
import numpy as np

from ipujax._executors.stopwatch import Stopwatch
from ipujax._graph.staged import StagedProgram
from ipujax._state.arrays import HeldArray
from ipujax._state.figures import Report
from ipujax._state.store import Storage
from ipujax._state.train_state import TrainState
from ipujax.schedules._schedule import Schedule
from ipujax.schedules._simulation import Costs, Span
from ipujax.schedules._tasks import Link, Phase

Rows = Sequence[np.ndarray | jax.Array]  # the leaves of one batch
State = TrainState[jax.Array]


class CompiledMemory(NamedTuple):
    """One device's bytes at its fullest, from the compiler's figures."""

    peak: int
    temporary: int  # what only a running update needs
    offloaded: int  # kept in host memory
    on_device: int


class WaitingBytes(NamedTuple):
    """The most that waits for one stage's tasks."""

    stash: int
    messages: int


class Pacing(Protocol):
    """How an executor would work through a schedule. It needs no model and no devices."""

    @property
    def executor(self) -> str:
        """Its name in a `Layout`."""

    @property
    def schedule(self) -> Schedule: ...

    @property
    def fused(self) -> Sequence[Phase]:
        """The phases that run as one job, so that nothing waits between them."""

    @property
    def recomputed(self) -> Collection[int]:
        """The stages that run their forward pass a second time."""

    @property
    def stash_depths(self) -> list[int]:
        """For each stage, the most micro-batches that wait for their backward pass."""

    @property
    def rounds(self) -> int:
        """How often in an update messages are exchanged."""

    @property
    def exchanges(self) -> int:
        """How many messages a device sends in an update."""

    @property
    def dispatches(self) -> int:
        """How many programs the host starts for an update's tasks."""

    @property
    def gathers_weights(self) -> bool:
        """Whether every update moves the weights to their stages, and the gradients back."""

    @property
    def description(self) -> str:
        """Completes the caption "As run, ..."."""

    def as_run(self, costs: Costs) -> list[Span]:
        """When each task runs."""

    def ideally(self, costs: Costs) -> list[Span]:
        """The same order on each device, waiting for nothing but inputs."""


class Executor(Protocol):
    """Runs one `StagedProgram` under one `Schedule`, for batches of one shape.

    A program with backward phases has `update` and `gradients`; one without has `forward`. Each takes the
    state that `storage` assembles, and compiles when it is first called.
    """

    @property
    def program(self) -> StagedProgram: ...

    @property
    def pacing(self) -> Pacing: ...

    @property
    def storage(self) -> Storage: ...

    @property
    def devices(self) -> np.ndarray:
        """The JAX devices, by replica, by their number within it, and by the axes of any stage mesh."""

    @property
    def fuses_updates(self) -> bool:
        """Whether one call can make several updates. If not, `updates` below is always 1."""

    def compile(self, updates: int = 1) -> None:
        """Compiles ahead of the first call, from shapes alone."""

    def update(
        self, state: State, batches: Sequence[Rows], armed: bool, stopwatch: Stopwatch | None = None
    ) -> tuple[State, Report]:
        """Applies `UpdateRule.apply` for each batch. It may use up `state`, and need not wait for the result.

        The report of several batches has them along a new first axis. A `stopwatch` is told of every program.
        """

    def gradients(self, state: State, batch: Rows) -> list[HeldArray]:
        """What the optimizer would be handed."""

    def forward(self, state: State, batch: Rows, used: int) -> tuple[chex.ArrayTree, list[jax.Array]]:
        """The results stacked by micro-batch, and the variables with their counters `used` micro-batches further."""

    def count_buffers(self, updates: int = 1) -> list[dict[str, int]]:
        """Each device's bytes by use. It compiles nothing, and is a lower bound on the total."""

    def waiting_bytes(self, stage: int) -> WaitingBytes: ...

    def link_bytes(self) -> dict[Link, int]:
        """What one micro-batch leaves on one device between two jobs."""

    def compiled_memory(self, updates: int = 1) -> list[CompiledMemory]:
        """For each device of a replica."""
