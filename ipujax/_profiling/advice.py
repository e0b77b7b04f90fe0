"""Puts a measured update into words, and simulates changes of layout with its measured costs."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ipujax._executors import pacing_for
from ipujax._executors.protocol import Executor, Pacing
from ipujax._graph.equations import is_product
from ipujax._graph.traced import Role
from ipujax._layout import Layout
from ipujax._planning.balance import Chain, Layers
from ipujax._planning.cost import Machine, flops
from ipujax._planning.planner import Planner
from ipujax._reports.bars import Activity
from ipujax._reports.display import in_seconds
from ipujax._reports.profile import Measured
from ipujax._reports.stages import StageSummary, few
from ipujax.schedules._lookup import make_schedule
from ipujax.schedules._tasks import Kind, Phase

_LEAST_GAIN = 0.05


class Change(NamedTuple):
    gain: float  # the share of the update's time that it should save
    words: str


def finding(
    measured: Measured, stages: Sequence[StageSummary], executor: Executor, layout: Layout, planner: Planner
) -> str:
    slowest, seconds = int(np.argmax(measured.stage_seconds)), measured.stage_seconds
    layers = f" ({few(stages[slowest].layers)})" if stages[slowest].layers else ""
    sentences = [
        f"The slowest stage is stage {slowest}{layers}, with {in_seconds(seconds[slowest])}: "
        f"{seconds[slowest] / (sum(seconds) or 1):.0%} of all the stages' work.",
        f"The devices are idle for {measured.idle_share:.0%} of the time.",
    ]
    best = max(_Adviser(measured, executor, layout, planner).changes(), default=Change(0, ""))
    if best.gain >= _LEAST_GAIN:
        sentences.append(f"The change most likely to help is {best.words}, which may save {best.gain:.0%} of the time.")
    elif measured.devices > 1 and measured.idle_share > 0.2:
        sentences.append(
            "No other cut or schedule promises much. If the model fits on fewer devices, the change of layout most "
            "likely to help is replicas in place of stages. Otherwise try more micro-batches."
        )
    else:
        sentences.append("The change of layout most likely to help is more replicas, if there are devices to spare.")
    cores = os.cpu_count() or 1
    if executor.devices.flat[0].platform == "cpu" and executor.devices.size > cores:
        sentences.append(
            f"Its {executor.devices.size} devices share {cores} cores, so "
            "work takes longer beside other work, and waiting costs less than it seems."
        )
    return " ".join(sentences)


class _Adviser:
    def __init__(self, measured: Measured, executor: Executor, layout: Layout, planner: Planner) -> None:
        self._measured, self._executor, self._layout, self._planner = measured, executor, layout, planner
        self._pacing, self._machine = executor.pacing, Machine.of(executor.devices.flat[0].platform)
        count = self._pacing.schedule.stages
        self._stages, self._each = (
            Chain(np.array([self._work(s) for s in range(count)]), np.zeros(count)),
            tuple(range(1, count)),
        )
        self._now = self._stages.time(self._each, self._pacing) or 1

    def changes(self) -> Iterator[Change]:
        measured, layout, pacing, schedule = self._measured, self._layout, self._pacing, self._pacing.schedule
        if pacing.recomputed:
            yield self._paced(pacing_for(pacing.executor, schedule, False), "recompute=False, if the stash fits")
        if layout.offload:
            yield Change(measured.share(Activity.UPDATE) / 2, "offload=(), if the state fits")
        if layout.replicas > 1 and not layout.shard_optimizer_state:
            yield Change(measured.share(Activity.UPDATE) * (1 - 1 / layout.replicas) / 2, "shard_optimizer_state=True")
        if pacing.executor == "mpmd" and not layout.stage_mesh:
            lock_step = self._paced(pacing_for("spmd", schedule, layout.recompute), "")
            task_seconds = sum(measured.stage_seconds) / sum(map(len, schedule.orders))
            is_short = task_seconds < 10 * self._machine.seconds_per_dispatch
            if is_short and (host := measured.share(Activity.HOST, Activity.TRANSFER)) > 0.2:
                yield Change(host + lock_step.gain, "executor='spmd', as the tasks are too short to hide the host")
        if measured.devices == 1:
            return
        if (
            pacing.executor == "spmd"
            and self._planner.pacing(replace(layout, executor="auto"), schedule.stages).executor == "mpmd"
        ):
            yield self._paced(pacing_for("mpmd", schedule, layout.recompute), "executor='mpmd'")
        for name in ("1f1b", "grouped", "zero_bubble"):
            other = make_schedule(name, schedule.mapping, schedule.micro_batches)
            change = self._paced(pacing_for(pacing.executor, other, layout.recompute), f"schedule={name!r}")
            yield change._replace(
                gain=change.gain - 0.1 * other.splits_backward
            )  # more tasks, and a stash between them
        yield self._other_cuts()

    def _work(self, stage: int) -> list[float]:
        """One micro-batch's seconds. About half of an unsplit backward pass's matmuls could be put off."""
        count, phases = self._pacing.schedule.micro_batches, self._executor.program.phases
        forward, backward, late = (self._measured.total(Activity[kind.name], stage=stage) / count for kind in Kind)
        if not self._pacing.schedule.splits_backward:
            code = phases[Phase(Kind.BACKWARD, stage)]
            late = backward * flops(filter(is_product, code.equations)) / 2 / (self._machine.effort_of(code) or 1)
            backward -= late
        return [forward, backward, late]

    def _gain(self, time: float) -> float:
        return (1 - time / self._now) * (1 - self._measured.share(Activity.UPDATE, Activity.HOST))

    def _paced(self, pacing: Pacing, words: str) -> Change:
        return Change(self._gain(self._stages.time(self._each, pacing)), words)

    def _other_cuts(self) -> Change:
        """Each stage's measured time is shared among its layers as predicted."""
        work, slowest = self._stages.work, int(np.argmax(self._measured.stage_seconds))
        if (present := self._present_cuts()) is None:
            even = Chain(np.broadcast_to(work.mean(0), work.shape), self._stages.sending)
            return Change(self._gain(even.time(self._each, self._pacing)), f"moving work out of stage {slowest}")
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
