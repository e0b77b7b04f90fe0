"""Gathers a `Profile`."""

import jax

from ipujax._layout import spread_of
from ipujax._planning.memory import require_fit
from ipujax._planning.plan import predicted_costs
from ipujax._planning.stages import summarise_stages
from ipujax._profiling.advice import finding
from ipujax._profiling.alone import bars_from_parts
from ipujax._profiling.observed import observed_bars
from ipujax._profiling.recomputation import repeated_shares, with_recomputation
from ipujax._profiling.updates import time_update
from ipujax._reports.profile import Measured, Profile
from ipujax._reports.timeline import PREDICTED_UNIT, Timeline
from ipujax._running.batch import Batch
from ipujax._running.runner import Runner
from ipujax.schedules._tasks import Job

_OBSERVED = "Each task was timed as it ran."
_FUSED = " The last stage's two passes run as one program, whose time is divided as predicted."
_RECOMPUTED = " Recomputation is the predicted share of a backward pass."
_SEARCHED = " The line search's further passes through the stages are in the overhead too."
_ALONE = (
    "{cause} a task's time, so each phase was measured alone and laid out by the schedule. The total is a real "
    "update's. Overhead is what it takes beyond its parts: moving weights, adding up replicas, and sharing cores."
)


def make_profile(runner: Runner, batch: Batch) -> Profile:
    runner.require_runnable(batch, spread_of(runner.layout))
    executor, layout = runner.training_executor(batch, is_typical=False), runner.layout
    require_fit(executor, layout)
    runner.state_for(executor)
    timed, predicted, pacing = time_update(runner.store, executor, batch), predicted_costs(executor), executor.pacing
    if any(isinstance(lap.work, Job) for lap in timed.laps) and jax.process_count() == 1:
        bars, method = observed_bars(timed, pacing.schedule, predicted), _OBSERVED + _FUSED * bool(pacing.fused)
    else:
        cause = "Other processes hide" if pacing.executor == "mpmd" else "Lock-step hides"
        bars, method = bars_from_parts(runner, executor, batch, timed), _ALONE.format(cause=cause)
    if any(map(sum, (repeated := repeated_shares(executor)).values())):
        bars, method = list(with_recomputation(bars, repeated)), method + _RECOMPUTED
    method += _SEARCHED * runner.computation.outline.searches_line
    measured = Measured(bars, timed.seconds, pacing.schedule.mapping, method)
    stages = summarise_stages(executor.program, pacing.schedule.mapping)
    planner = runner.computation.planner(batch, runner.rule.micro_batches, True, layout.stage_mesh or ())
    words = finding(measured, stages, executor, layout, planner)
    return Profile(measured, Timeline(pacing, predicted, PREDICTED_UNIT), stages, words)
