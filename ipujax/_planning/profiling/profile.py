"""Gathers a `Profile`."""

import jax

from ipujax._planning.layout import Layout
from ipujax._planning.memory import TiedPaths, summarise_stages
from ipujax._planning.plan import predicted_costs
from ipujax._planning.planner import Planner
from ipujax._planning.profiling.advice import finding
from ipujax._planning.profiling.alone import bars_from_parts
from ipujax._planning.profiling.recomputation import repeated_shares, with_recomputation
from ipujax._planning.profiling.updates import observed_bars, time_update
from ipujax._planning.reports.profile import Measured, Profile
from ipujax._planning.reports.timeline import PREDICTED_UNIT, Timeline
from ipujax._runtime.protocol import BatchLeaves, Executor
from ipujax._runtime.state.store import StateStore

_OBSERVED = "Each task was timed as it ran."
_FUSED = " The last stage's two passes run as one program, whose time is divided as predicted."
_RECOMPUTED = " Recomputation is the predicted share of a backward pass."
_SEARCHED = " The line search's further passes through the stages are in the overhead too."
_ALONE = (
    "{cause} a task's time, so each phase was measured alone and laid out by the schedule. The total is a real "
    "update's. Overhead is what it takes beyond its parts: moving weights, adding up replicas, and sharing cores."
)


def make_profile(
    store: StateStore, executor: Executor, batch: BatchLeaves, layout: Layout, planner: Planner, tied: TiedPaths
) -> Profile:
    """The state must be where the executor needs it."""
    timed, predicted, pacing = time_update(store, executor, batch), predicted_costs(executor), executor.pacing
    if not pacing.is_one_program and jax.process_count() == 1:
        bars, method = observed_bars(timed, pacing.schedule, predicted), _OBSERVED + _FUSED * bool(pacing.fused)
    else:
        cause = "Lock-step hides" if pacing.is_one_program else "Other processes hide"
        bars, method = bars_from_parts(store, planner.outline.rule, executor, batch, timed), _ALONE.format(cause=cause)
    if any(map(sum, (repeated := repeated_shares(executor)).values())):
        bars, method = list(with_recomputation(bars, repeated)), method + _RECOMPUTED
    method += _SEARCHED * planner.outline.searches_line
    measured = Measured(bars, timed.seconds, pacing.schedule.mapping, method)
    stages = summarise_stages(executor.program, pacing.schedule.mapping, tied)
    words = finding(measured, stages, executor, layout, planner)
    return Profile(
        measured, Timeline(pacing, predicted, PREDICTED_UNIT, layout.stage_mesh), stages, words, executor.transfers()
    )
