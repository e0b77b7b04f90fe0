"""Times real updates on a copy of the state, and works out what each device did when."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from ipujax._planning.reports.bars import Activity, Bar
from ipujax._runtime.protocol import BatchLeaves, Executor
from ipujax._runtime.state.store import StateStore
from ipujax._runtime.stopwatch import Chore, Lap, Stopwatch, Work
from ipujax._util.hosts import largest
from ipujax.schedules._schedule import Schedule
from ipujax.schedules._simulation import Costs
from ipujax.schedules._tasks import Job, Task, prerequisites

Run = TypeVar("Run")

_LEAST_RUNS, _MOST_RUNS = 3, 25
_ENOUGH_SECONDS = 1.5
_OF_CHORES: dict[Work, Activity] = {
    None: Activity.UPDATE,
    Chore.MOVE: Activity.TRANSFER,
    Chore.REHEARSAL: Activity.RECOMPUTATION,
}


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


def time_update(store: StateStore, executor: Executor, batch: BatchLeaves) -> TimedUpdate:
    executor.compile()
    state = store.copy_to(executor.storage).assembled()

    def update() -> TimedUpdate:
        nonlocal state
        stopwatch = Stopwatch()
        try:
            state, _ = jax.block_until_ready(executor.update(state, [batch], False, stopwatch))
        finally:
            seconds, laps = stopwatch.now(), stopwatch.stop()
        return TimedUpdate(max([seconds, *(lap.finished for lap in laps)]), laps)

    return median_run(update, lambda timed: timed.seconds, _ENOUGH_SECONDS)


def agreed_seconds(store: StateStore, executor: Executor, batch: BatchLeaves) -> float:
    """The slowest process's, so that all make the same choice by it."""
    return largest(np.array([time_update(store, executor, batch).seconds], np.float32)).item()


def observed_bars(timed: TimedUpdate, schedule: Schedule, predicted: Costs) -> list[Bar]:
    """A program starts once its device is free, its inputs are there, and the host has handed it out."""
    ends = {task: lap.finished for lap in timed.laps if isinstance(lap.work, Job) for task in lap.work.tasks}
    messages = {lap.work: lap for lap in sorted(timed.laps, key=lambda lap: lap.finished) if isinstance(lap.work, Task)}
    bars, free = [], defaultdict[int, float](float)
    for device, work, unblocked, handed, finished in (lap for lap in timed.laps if not isinstance(lap.work, Task)):
        steps: list[tuple[Activity | None, float]] = []
        if isinstance(work, Job):
            first = work.tasks[0]
            steps.append((None, max((ends[need] for need in prerequisites(first, schedule.stages)), default=0)))
            if message := messages.get(first):
                steps += [(None, message.unblocked), (Activity.HOST, message.handed)]
                if message.finished < finished:  # otherwise it was noticed late, and tells nothing
                    steps.append((Activity.TRANSFER, message.finished))
        now, end = free[device], max(finished, free[device])
        for activity, until in [*steps, (None, unblocked), (Activity.HOST, handed)]:
            start, now = now, min(max(now, until), end)
            bars += [] if activity is None else [Bar(device, start, now, activity)]
        if isinstance(work, Job):
            bars += _shared_out(work, device, now, end, predicted)
        else:
            bars.append(Bar(device, now, end, _OF_CHORES[work]))
        free[device] = end
    return bars


def _shared_out(job: Job, device: int, start: float, end: float, predicted: Costs) -> list[Bar]:
    """The tasks of one program divide its time as predicted."""
    shares = [predicted[phase] or 1 for phase in job.phases]
    bars, scale = [], (end - start) / sum(shares)
    for task, share in zip(job.tasks, shares, strict=True):
        bars.append(Bar(device, start, start := start + share * scale, Activity.of(task), task))
    return bars
