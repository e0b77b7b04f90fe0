"""Turns the laps of an executor that hands out each job into what each device did when."""

from collections import defaultdict

from ipujax._profiling.updates import TimedUpdate
from ipujax._reports.bars import Activity, Bar
from ipujax.schedules._schedule import Schedule
from ipujax.schedules._simulation import Costs
from ipujax.schedules._tasks import Job, Task, prerequisites


def observed_bars(timed: TimedUpdate, schedule: Schedule, predicted: Costs) -> list[Bar]:
    """A program starts once its device is free, its inputs are there, and the host has handed it out."""
    ends = {task: lap.finished for lap in timed.laps if isinstance(lap.work, Job) for task in lap.work.tasks}
    messages = {lap.work: lap for lap in timed.laps if isinstance(lap.work, Task)}
    bars, free = [], defaultdict[int, float](float)
    for device, work, unblocked, handed, finished in (lap for lap in timed.laps if not isinstance(lap.work, Task)):
        steps: list[tuple[Activity | None, float]] = []
        if isinstance(work, Job):
            first = work.tasks[0]
            steps.append((None, max((ends[need] for need in prerequisites(first, schedule.stages)), default=0)))
            if message := messages.get(first):
                steps += [(None, message.unblocked), (Activity.HOST, message.handed)]
                steps.append((Activity.TRANSFER, message.finished))
        now, end = free[device], max(finished, free[device])
        for activity, until in [*steps, (None, unblocked), (Activity.HOST, handed)]:
            start, now = now, min(max(now, until), end)
            bars += [] if activity is None else [Bar(device, start, now, activity)]
        bars += (
            _shared_out(work, device, now, end, predicted)
            if isinstance(work, Job)
            else [Bar(device, now, end, Activity.UPDATE)]
        )
        free[device] = end
    return bars


def _shared_out(job: Job, device: int, start: float, end: float, predicted: Costs) -> list[Bar]:
    """The tasks of one program divide its time as predicted."""
    shares = [predicted[phase] or 1 for phase in job.phases]
    bars, scale = [], (end - start) / sum(shares)
    for task, share in zip(job.tasks, shares, strict=True):
        bars.append(Bar(device, start, start := start + share * scale, Activity.of(task), task))
    return bars
