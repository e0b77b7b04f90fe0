"""Times real updates, on a copy of the state."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from ipujax._executors.protocol import Executor
from ipujax._executors.stopwatch import Lap, Stopwatch
from ipujax._hosts import largest
from ipujax._running.batch import Batch
from ipujax._state.store import StateStore

Run = TypeVar("Run")

_LEAST_RUNS, _MOST_RUNS = 3, 25
_ENOUGH_SECONDS = 1.5


class TimedUpdate(NamedTuple):
    seconds: float
    laps: list[Lap]


def median_run(run: Callable[[], Run], seconds_of: Callable[[Run], float], enough_seconds: float) -> Run:
    """After one run that warms up. Every process makes equally many."""
    run()
    runs = [run()]
    count = np.clip(enough_seconds / max(seconds_of(runs[0]), 1e-9), _LEAST_RUNS, _MOST_RUNS)
    runs += [run() for _ in range(largest(np.array([count], np.int32))[0] - 1)]
    return sorted(runs, key=seconds_of)[(len(runs) - 1) // 2]


def time_update(store: StateStore, executor: Executor, batch: Batch) -> TimedUpdate:
    executor.compile()
    state = store.copy_to(executor.storage).assembled()

    def update() -> TimedUpdate:
        nonlocal state
        stopwatch = Stopwatch()
        try:
            state, _ = jax.block_until_ready(executor.update(state, [batch.leaves], False, stopwatch))
        finally:
            seconds, laps = stopwatch.now(), stopwatch.stop()
        return TimedUpdate(max([seconds, *(lap.finished for lap in laps)]), laps)

    return median_run(update, lambda timed: timed.seconds, _ENOUGH_SECONDS)


def agreed_seconds(store: StateStore, executor: Executor, batch: Batch) -> float:
    """The slowest process's, so that all make the same choice by it."""
    return largest(np.array([time_update(store, executor, batch).seconds], np.float32)).item()
