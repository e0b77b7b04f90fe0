"""Puts a measured update into words, and simulates changes of layout with its measured costs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import jax
import numpy as np

from ipujax._compiler.traced import Role
from ipujax._compiler.tracing.equations import is_product
from ipujax._planning.balance import Chain, Layers
from ipujax._planning.candidates import OVERLAPPING_SCHEDULES
from ipujax._planning.cost import Machine, flops
from ipujax._planning.layout import Layout, spread_of
from ipujax._planning.planner import Planner
from ipujax._planning.profiling.recomputation import repeated_shares
from ipujax._planning.reports.bars import Activity
from ipujax._planning.reports.display import in_seconds
from ipujax._planning.reports.plan import StageSummary, few
from ipujax._planning.reports.profile import Measured
from ipujax._runtime.executors import executor_with, pacing_for
from ipujax._runtime.protocol import Executor, Pacing
from ipujax._util.devices import usable_cores
from ipujax.schedules._lookup import make_schedule
from ipujax.schedules._tasks import Kind, Phase

_LEAST_GAIN = 0.05
_LARGE_SHARE = 0.2  # of all the devices' time
_ALIKE = 1.1  # the most by which balanced stages differ
_UNEXPLAINED = 3  # a stage that is so much slower for its predicted work does something that the model cannot see
_SHORT_TASK = 10  # dispatches
_PRICE_OF_SPLITTING = 0.1  # of an update, for the further tasks and their stash when weight gradients are put off


class Change(NamedTuple):
    gain: float  # the share of the update's time that it may save
    words: str


def finding(
    measured: Measured, stages: Sequence[StageSummary], executor: Executor, layout: Layout, planner: Planner
) -> str:
    slowest, seconds = int(np.argmax(measured.stage_seconds)), measured.stage_seconds
    layers = f" ({few(stages[slowest].layers)})" if stages[slowest].layers else ""
    sentences = [
        f"The slowest stage is stage {slowest}{layers}, with {in_seconds(seconds[slowest])}: "
        f"{seconds[slowest] / (sum(seconds) or 1):.0%} of all the stages' work."
    ]
    if len(seconds) > 1 and max(seconds) <= _ALIKE * min(seconds):
        sentences.append("The stages are balanced.")
    sentences.append(f"The devices are idle for {measured.idle_share:.0%} of the time.")
    if (updating := measured.share(Activity.UPDATE)) > _LARGE_SHARE:
        sentences.append(f"The optimizer takes {updating:.0%} of it, which a larger batch would spread over more rows.")
    sentences.append(_Adviser(measured, executor, layout, planner).advice())
    cores = usable_cores()
    if executor.devices.flat[0].platform == "cpu" and executor.devices.size > cores:
        sentences.append(
            f"Its {executor.devices.size} devices share {cores} cores, so work takes longer beside other work, and "
            "waiting costs less than it seems."
        )
    return " ".join(sentences)


class _Adviser:
    """Finds the one change to a layout that promises most.

    `autoplan` compares whole layouts by their predicted costs. This compares the layouts that are one change away, on
    the same `Chain` and `Pacing`, but with the measured costs.
    """

    def __init__(self, measured: Measured, executor: Executor, layout: Layout, planner: Planner) -> None:
        self._measured, self._executor, self._layout, self._planner = measured, executor, layout, planner
        self._pacing, self._machine = executor.pacing, Machine.of(executor.devices.flat[0])
        count, self._slowest = self._pacing.schedule.stages, int(np.argmax(measured.stage_seconds))
        self._as_measured = Chain(np.array([self._work(stage) for stage in range(count)]), np.zeros(count))
        self._every_cut = tuple(range(1, count))  # each link of that chain is a stage
        self._now = self._as_measured.time(self._every_cut, self._pacing) or 1

    def advice(self) -> str:
        measured, opening = self._measured, "The change most likely to help is"
        if measured.devices > 1 and (excess := self._excess_of_slowest()) > _UNEXPLAINED:
            return (
                f"For its predicted work that stage takes {excess:.0f} times as long as the others, as a while_loop or "
                f"a host callback can. {opening} to speed that up, or else to move other work out of stage "
                f"{self._slowest} by hand, since split=n cannot see it."
            )
        best = max([*self._changes_of_options(), *self._changes_of_pipeline()], default=Change(0, ""))
        if best.gain >= _LEAST_GAIN:
            caveat = "" if self._layout.budget is None else " Check with a plan that it fits the budget."
            return f"{opening} {best.words}, which may save up to {best.gain:.0%} of the time.{caveat}"
        if measured.devices > 1 and measured.idle_share > _LARGE_SHARE:
            return f"No other cut or schedule promises much. {opening} more micro-batches, or fewer stages if they fit."
        if self._planner.traced.rules_out_replicas():
            return "No change of layout promises much, since the model's running state rules out more replicas."
        also = " and a micro-batch for each" if self._pacing.schedule.micro_batches == 1 else ""
        return f"{opening} more replicas, given spare devices{also}."

    def _excess_of_slowest(self) -> float:
        """Its time for each unit of predicted work, against that of the other stages together."""
        predicted, seconds = np.zeros(len(self._every_cut) + 1), self._measured.stage_seconds
        for phase, code in self._executor.program.phases.items():
            predicted[phase.stage] += self._machine.effort_of(code)
        # Even an empty task takes a dispatch.
        predicted += 2 * self._machine.seconds_per_dispatch * self._machine.flops_per_second
        rest = (sum(seconds) - seconds[self._slowest]) / (predicted.sum() - predicted[self._slowest] or 1)
        return seconds[self._slowest] / predicted[self._slowest] / rest if rest else 0

    def _changes_of_options(self) -> Iterator[Change]:
        measured, layout, pacing, schedule = self._measured, self._layout, self._pacing, self._pacing.schedule
        shares = repeated_shares(self._executor).values()
        if layout.recompute == "layers" or any(share.by_layout > share.by_checkpoints for share in shares):
            yield self._paced(pacing_for(pacing.executor, schedule, False), "recompute=False, if the stash fits")
        # A rough guess: half of the optimizer's time goes with its state, and half with the weights and gradients.
        shapes = self._planner.outline.shapes
        has_state = any(leaf.ndim for leaf in jax.tree.leaves((shapes.optimizer, shapes.ema)))
        on_state = has_state * measured.share(Activity.UPDATE) / 2
        if layout.offload:
            fetching = spread_of(layout).streams * measured.share(Activity.TRANSFER)
            yield Change(on_state + fetching, "offload=(), if the state fits")
        if not spread_of(layout).sharded:
            yield Change(on_state * (1 - 1 / layout.replicas), "shard_optimizer_state=True")
        task_seconds = sum(measured.stage_seconds) / sum(map(len, schedule.orders))
        is_short = task_seconds < _SHORT_TASK * self._machine.seconds_per_dispatch
        host = measured.share(Activity.HOST, Activity.TRANSFER)
        has_choice = not (layout.stage_mesh or spread_of(layout).streams)
        if not pacing.is_one_program and has_choice and is_short and host > _LARGE_SHARE:
            other = pacing_for(executor_with(one_program=True), schedule, layout.recompute)
            gain, words = self._paced(
                other, f"executor={other.executor!r}, as the tasks are too short to hide the host"
            )
            yield Change(host + gain, words)

    def _changes_of_pipeline(self) -> Iterator[Change]:
        layout, pacing, schedule = self._layout, self._pacing, self._pacing.schedule
        if schedule.devices == 1:
            return
        automatic = self._planner.pacing(replace(layout, executor="auto"), schedule.stages)
        if pacing.is_one_program and not automatic.is_one_program:
            yield self._paced(automatic, f"executor={automatic.executor!r}")
        # Where weights are streamed, another order would also change the transfers, which this cannot price.
        for name in () if spread_of(layout).streams else OVERLAPPING_SCHEDULES:
            other = make_schedule(name, schedule.mapping, schedule.micro_batches)
            gain, words = self._paced(pacing_for(pacing.executor, other, layout.recompute), f"schedule={name!r}")
            yield Change(gain - _PRICE_OF_SPLITTING * other.splits_backward, words)
        yield self._other_cuts()

    def _work(self, stage: int) -> list[float]:
        """One micro-batch's seconds. About half of an unsplit backward pass's matmuls could be put off."""
        count, phases = self._pacing.schedule.micro_batches, self._executor.program.phases
        forward, backward, late = (self._measured.total(Activity[kind.name], stage=stage) / count for kind in Kind)
        if stage not in self._pacing.recomputed:  # otherwise the simulation adds a forward pass itself
            backward += self._measured.total(Activity.RECOMPUTATION, stage=stage) / count
        if not self._pacing.schedule.splits_backward:
            code = phases[Phase(Kind.BACKWARD, stage)]
            late = backward * flops(filter(is_product, code.equations)) / 2 / (self._machine.effort_of(code) or 1)
            backward -= late
        return [forward, backward, late]

    def _gain(self, time: float) -> float:
        return (1 - time / self._now) * (1 - self._measured.share(Activity.UPDATE, Activity.HOST))

    def _paced(self, pacing: Pacing, words: str) -> Change:
        return Change(self._gain(self._as_measured.time(self._every_cut, pacing)), words)

    def _other_cuts(self) -> Change:
        """Each stage's measured time is shared among its layers as predicted."""
        work, slowest = self._as_measured.work, self._slowest
        if (present := self._present_cuts()) is None:
            even = Chain(np.broadcast_to(work.mean(0), work.shape), self._as_measured.sending)
            return Change(self._gain(even.time(self._every_cut, self._pacing)), f"moving work out of stage {slowest}")
        predicted = self._planner.chain(self._machine)
        scaled = predicted.work.copy()
        for own, (first, end) in zip(work, pairwise([0, *present, len(scaled)]), strict=True):
            totals = scaled[first:end].sum(1, keepdims=True) + 1
            scaled[first:end] = totals / totals.sum() * own
        chain = Chain(scaled, np.zeros(len(scaled)), predicted.attached)
        best = chain.quickest(present, self._pacing)
        paths = self._planner.splitter.paths_of([self._planner.starts[layer] for layer in best])
        words = f"split={tuple(paths)!r}" if paths else f"moving layers out of stage {slowest}"
        return Change(self._gain(chain.time(best, self._pacing)), words)

    def _present_cuts(self) -> Layers | None:
        """The layer that begins each later stage, if each begins with one."""
        planner, program = self._planner, self._executor.program
        groups = {
            Role.WEIGHT: (planner.traced.names.weights, program.traced.banding.weights),
            Role.FROZEN: (planner.traced.names.frozen, program.traced.banding.frozen),
        }

        def has(stage: int, layer: int) -> bool:
            name, number = planner.splitter.reads[planner.starts[layer]][0]
            sources = (own for own in program.phases[Phase(Kind.FORWARD, stage)].inputs.values() if own.role in groups)
            origins = ((groups[role][0], *groups[role][1].origins[position]) for role, position in sources)
            return any(
                names[origin] == name and (window is None or number is None or window.start <= number < window.stop)
                for names, origin, window in origins
            )

        cuts = [0]
        for stage in range(1, self._pacing.schedule.stages):
            later = range(cuts[-1] + 1, len(planner.starts))
            if (first := next((layer for layer in later if has(stage, layer)), None)) is None:
                return None
            cuts.append(first)
        return tuple(cuts[1:])
