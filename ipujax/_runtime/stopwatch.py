"""Notes when work is handed to a device and when it has finished, without making the host wait."""

import math
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from enum import Enum, auto
from typing import NamedTuple

import chex
import jax

from ipujax.schedules._tasks import Job, Task


class Chore(Enum):
    """A program that is no task of the schedule, and no part of the optimizer's work."""

    MOVE = auto()  # gathers weights, or makes or scatters their totals
    REHEARSAL = auto()  # a forward pass for `whole_batch`


# A program, the task that a message or a fetch is for, or None for whatever else an update does.
Work = Job | Chore | Task | None


class Lap(NamedTuple):
    device: int
    work: Work
    unblocked: float  # when the host had last finished waiting for some device
    handed: float
    finished: float


class Stopwatch:
    """Times the programs and messages of one update, in seconds since it was made."""

    def __init__(self) -> None:
        self._start = time.perf_counter()
        self._waiters = defaultdict[tuple[int, bool], ThreadPoolExecutor](lambda: ThreadPoolExecutor(1))
        self._laps: list[tuple[Lap, Future[float]]] = []
        self._unblocked = 0.0

    def now(self) -> float:
        return time.perf_counter() - self._start

    def watch(self, device: int, work: Work, handed: float, results: chex.ArrayTree) -> None:
        """A thread waits for each device's programs, and another for its messages."""
        waiter = self._waiters[device, isinstance(work, Task)]
        lap = Lap(device, work, self._unblocked, handed, finished=math.nan)
        self._laps.append((lap, waiter.submit(self._when_ready, results)))

    def wait_for(self, finished: jax.Array) -> None:
        """Waits, and notes until when. A profile counts that delay as waiting for a device, not as the host's time."""
        if not finished.is_ready():  # type: ignore[attr-defined]
            self._unblocked = self._when_ready(finished)

    def stop(self) -> list[Lap]:
        """In the order in which they were handed out."""
        for waiter in self._waiters.values():
            waiter.shutdown()
        return [lap._replace(finished=finished.result()) for lap, finished in self._laps]

    def _when_ready(self, results: chex.ArrayTree) -> float:
        jax.block_until_ready(results)
        return self.now()
