"""Makes the executor of one traced micro-batch under any layout, choosing the cuts where the layout asks."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ipujax._compiler.partitioning.partition import Partition, partition_by_marks
from ipujax._compiler.partitioning.split import Cut, Splitter
from ipujax._compiler.phases.derivatives import Differentiated, differentiate
from ipujax._compiler.phases.rehearsal import rehearsal_for
from ipujax._compiler.phases.slicing import slice_phases
from ipujax._compiler.precision import overflow_in_training
from ipujax._compiler.program import Rehearsal, StagedProgram
from ipujax._compiler.rewrites.autodiff import merge_repeated_outputs, pin_compared_values
from ipujax._compiler.rewrites.dense_gradients import orient_gradients
from ipujax._compiler.rewrites.precision import apply_overflow, apply_precision
from ipujax._compiler.traced import Traced
from ipujax._compiler.tracing.equations import FlatJaxpr, bytes_of
from ipujax._planning.balance import Chain, Layers, summed, summed_once, trade_offs
from ipujax._planning.cost import Machine, flops
from ipujax._planning.layout import Layout, devices_for, executor_of, mapping_for, per_replica, spread_of
from ipujax._planning.memory import hold_against_budget, summarise_stages
from ipujax._planning.reports.plan import StageSummary
from ipujax._runtime.executors import choose_executor, make_executor, pacing_for
from ipujax._runtime.protocol import Executor, Pacing
from ipujax._runtime.state.outline import StateOutline
from ipujax._runtime.state.store import Storage
from ipujax.schedules._lookup import make_schedule
from ipujax.schedules._schedule import Schedule
from ipujax.schedules._tasks import Kind, Phase

Cuts = tuple[Cut, ...]


class Passes(NamedTuple):
    traced: Traced  # with its scans and stacked arrays cut
    stages: list[Differentiated]
    rehearsal: Rehearsal | None


class Planner:
    """Takes one traced micro-batch to an executor: it cuts, differentiates, rewrites and slices it as a layout asks.

    It remembers the layers' costs and each cut's derivatives, so that a search can try many layouts cheaply.

    Args:
        present: Where the state is now, if its executors should leave it there.
        as_written: As for a `Splitter`.
    """

    def __init__(
        self,
        traced: Traced,
        outline: StateOutline,
        aliases: Mapping[str, set[str]],
        micro_batches: int,
        present: Storage | None = None,
        as_written: bool = False,
    ) -> None:
        self.traced, self.outline, self.micro_batches = traced, outline, micro_batches
        self._aliases, self._present, self._as_written = aliases, present, as_written
        self._chains: dict[Machine, Chain] = {}
        self._passes: dict[tuple[Cuts, int, str, bool], Passes] = {}

    @cached_property
    def splitter(self) -> Splitter:
        return Splitter(self.traced, self._aliases, self._as_written)

    @cached_property
    def _in_turn(self) -> "Planner":
        """For a split that needs a model's calls one after the other."""
        return Planner(self.traced, self.outline, self._aliases, self.micro_batches, self._present, as_written=True)

    @cached_property
    def starts(self) -> list[Cut]:
        """The cut before each layer. The first layer also has whatever comes before it."""
        return [Cut(0), *self.splitter.layer_starts()]

    @cached_property
    def _layer_by_layer(self) -> StagedProgram:
        """Each layer as a stage of its own, with its backward pass split."""
        partition = self.splitter.partition(self.starts[1:], len(self.starts))
        codes = slice_phases(differentiate(partition, rewrite=None), (), split_backward=True)
        return StagedProgram(partition.traced, codes)

    @cached_property
    def layers(self) -> list[StageSummary]:
        return summarise_stages(self._layer_by_layer, [0] * len(self.starts))

    def chain(self, machine: Machine) -> Chain:
        """The layers' predicted costs."""
        if machine not in self._chains:
            phases, count = self._layer_by_layer.phases, len(self.starts)
            codes = [[phases.get(Phase(kind, layer)) for kind in Kind] for layer in range(count)]
            work = np.array([[machine.effort_within(code) if code else 0 for code in own] for own in codes], float)
            sending = np.array([machine.effort_to_send(layer.sent_bytes) for layer in self.layers])
            norms = {
                i
                for i in range(1, count)
                if phases[Phase(Kind.FORWARD, i - 1)].convolves and not self.layers[i].forward_flops
            }
            self._chains[machine] = Chain(work, sending, norms)
        return self._chains[machine]

    def pacing(self, layout: Layout, stages: int) -> Pacing:
        mapping, count = mapping_for(layout, stages), per_replica(layout, self.micro_batches)
        schedule = make_schedule(layout.schedule, mapping, count, self.traced.training)
        if (executor := executor_of(layout)) == "auto":
            executor = self._automatic_executor(schedule, _machine(layout, stages), layout.recompute == "layers")
        return pacing_for(executor, schedule, self.traced.training and layout.recompute)

    def _automatic_executor(self, schedule: Schedule, machine: Machine, by_layer: bool) -> str:
        passes = 3 if self.traced.training else 1  # a backward pass costs two forward ones
        work = passes * schedule.micro_batches * flops(self.traced.jaxpr.equations)
        devices, tasks = len(set(schedule.mapping)), sum(map(len, schedule.orders))
        hides_dispatch = machine.hides_dispatch(tasks, work, bytes_of(self.traced.shapes.weights))
        return choose_executor(self.outline, devices, hides_dispatch, by_layer)

    def build(self, layout: Layout, at_least: int = 1, budgeted: bool = True) -> Executor:
        """A forward pass gets `at_least` so many stages, so that the weights need not move for it.

        If it is `budgeted`, `split=n` moves on to smaller cuts until the layout's budget is met.
        """
        if self.traced.training and layout.replicas > 1:
            self._check_replicated_state(layout.replicas)
        if layout.split is None:
            partition = partition_by_marks(self.traced)
            if not self.traced.training:
                partition = replace(partition, count=max(partition.count, at_least))
            return self._assemble(layout, self._differentiate(partition, layout))
        if self.splitter.followers and not self.splitter.can_make(layout.split, self._in_turn.splitter):
            return self._in_turn.build(layout, at_least, budgeted)
        if not isinstance(layout.split, int):
            cuts = self.splitter.cuts_at(layout.split)
            if self.traced.training and cuts and self._has_no_work_before(cuts[0]):
                warnings.warn(
                    f"split names {layout.split[0]!r}, the first layer, so stage 0 has no weights and next to no work. "
                    "split lists where the later stages begin, so leave that path out.",
                    stacklevel=2,
                )
            return self.build_at(layout, tuple(cuts), len(cuts) + 1)
        for layers in self.choices(layout, layout.split):
            executor = self.build_at(layout, tuple(self.starts[layer] for layer in layers), layout.split)
            verdict = hold_against_budget(executor, layout) if budgeted else None
            if verdict is None or verdict.fits:
                break
        return executor  # if none fits, the smallest

    def _has_no_work_before(self, cut: Cut) -> bool:
        return cut == min(self.splitter.reads) and not flops(self.splitter.equations[: cut.equation])

    def _check_replicated_state(self, replicas: int) -> None:
        if names := self.traced.unaveraged_state():
            raise ValueError(
                f"The state {names[0]} depends on the data and is no float, so {replicas} replicas cannot average it. "
                "Make it floating-point, return it as a metric, or use replicas=1."
            )
        if names := self.traced.steering_state():
            warnings.warn(
                f"The loss reads the running state {names[0]}, which each replica keeps for itself during an update, "
                "so the trained weights will depend on `replicas`. Use replicas=1 for exactly the plain loop's.",
                stacklevel=2,
            )

    def build_at(self, layout: Layout, cuts: Cuts, stages: int) -> Executor:
        if (key := (cuts, stages, _platform(layout, stages), layout.recompute == "layers")) not in self._passes:
            self._passes[key] = self._differentiate(self.splitter.partition(cuts, stages), layout)
        return self._assemble(layout, self._passes[key])

    def _differentiate(self, partition: Partition, layout: Layout) -> Passes:
        rewrite = partial(self._rewrite, _platform(layout, partition.count))
        by_layer = self.traced.training and layout.recompute == "layers"
        return Passes(partition.traced, differentiate(partition, rewrite, by_layer), rehearsal_for(partition, rewrite))

    def _rewrite(self, platform: str, flat: FlatJaxpr) -> FlatJaxpr:
        precision = self.outline.rule.precision
        overflow = overflow_in_training(precision) if self.traced.training else precision.overflow
        flat = apply_overflow(apply_precision(flat, precision, platform), overflow, platform)
        flat = merge_repeated_outputs(flat)
        return pin_compared_values(orient_gradients(flat) if platform == "cpu" else flat)

    def _assemble(self, layout: Layout, passes: Passes) -> Executor:
        pacing = self.pacing(layout, len(passes.stages))
        phases = slice_phases(passes.stages, pacing.recomputed, pacing.schedule.splits_backward)
        program = StagedProgram(passes.traced, phases, passes.rehearsal)
        _check_order_of_state(program, pacing.schedule)
        return make_executor(program, pacing, self.outline, spread_of(layout), self._present)

    def choices(self, layout: Layout, stages: int) -> Iterator[Layers]:
        """The layers that begin the later stages: the fastest choice, then ever slower and smaller ones."""
        balanced = self.balanced(layout, stages)
        first = quickest = next(balanced)
        if 1 < stages < len(self.starts):
            quickest = self.chain(_machine(layout, stages)).quickest(first, self.pacing(layout, stages))
        yield from dict.fromkeys([quickest, first])
        yield from (layers for layers in balanced if layers != quickest)

    def balanced(self, layout: Layout, stages: int) -> Iterator[Layers]:
        """As `choices`, but judged by the slowest stage alone, which needs no simulation."""
        if stages == 1:
            return iter([()])
        if stages > len(self.starts):
            if not self.traced.training:
                return iter([tuple(range(1, len(self.starts)))])
            raise ValueError(
                f"split={stages} needs {stages} layers to cut between, but the loss passes through "
                f"{len(self.starts)}. Use fewer stages.{self.splitter.why_so_few_layers()}"
            )
        pacing, layers = self.pacing(layout, stages), self.layers
        weights = summed_once([layer.weights for layer in layers])
        activations = summed([layer.activation_bytes for layer in layers])
        received = [0, *(layer.sent_bytes for layer in layers[:-1])]
        memory = []
        for stage, depth in enumerate(pacing.stash_depths):
            stashed = np.array([*received, 0])[:, None] if stage in pacing.recomputed else activations
            memory.append(2 * weights + activations + depth * stashed)
        work = self.chain(_machine(layout, stages)).work.sum(1)
        return trade_offs([summed(work.tolist()), weights], received, memory)


def _machine(layout: Layout, stages: int) -> Machine:
    return Machine.of(devices_for(layout, stages).flat[0])


def _platform(layout: Layout, stages: int) -> str:
    return devices_for(layout, stages).flat[0].platform


def _check_order_of_state(program: StagedProgram, schedule: Schedule) -> None:
    for stage in range(schedule.stages):
        forward = Phase(Kind.FORWARD, stage)
        if (writes := program.phases[forward].writes) and (task := schedule.first_out_of_order(forward)):
            raise ValueError(
                f"The schedule {schedule.name} runs {task} before an earlier micro-batch's, which would change the "
                f"running state {program.traced.names.state[min(writes)]}. Keep that stage's F tasks in order."
            )
