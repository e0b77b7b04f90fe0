"""Builds one traced micro-batch's program under any layout, choosing the cuts where the layout asks."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice

import jax
import numpy as np

from ipujax._engine.executables import Executables
from ipujax._engine.mesh import make_mesh
from ipujax._engine.pipeline import Pipeline
from ipujax._engine.storage import TrainState, state_slots
from ipujax._engine.update import Rule
from ipujax._graph.phases import Differentiated, differentiate, slice_phases
from ipujax._graph.placement import Placement, place_by_marks
from ipujax._graph.rewrite import rewriter
from ipujax._graph.split import Splitter
from ipujax._graph.traced import Traced
from ipujax._layout import Layout, budget_bytes, mapping_for, per_replica
from ipujax._plan.memory import bytes_needed
from ipujax._plan.partition import summed, summed_once, trade_offs
from ipujax._plan.stages import StageSummary, summarise_stages
from ipujax._schedule.schedule import Schedule
from ipujax._schedule.tasks import Kind

Cuts = tuple[int, ...]


class Builder:
    def __init__(
        self, traced: Traced, rule: Rule, state: TrainState, aliases: dict[str, set[str]], micro_batches: int
    ) -> None:
        self.traced, self.rule, self.state, self.micro_batches = traced, rule, state, micro_batches
        self._aliases = aliases
        self._rewrite = rewriter(rule.precision, jax.default_backend() == "cpu")
        self._passes: dict[tuple[Cuts, int], list[Differentiated]] = {}

    @cached_property
    def splitter(self) -> Splitter:
        return Splitter(self.traced, self._aliases)

    @cached_property
    def starts(self) -> list[int]:
        """The cut before each layer. The first layer also has whatever comes before it."""
        return [0, *self.splitter.layer_starts()]

    @cached_property
    def layers(self) -> list[StageSummary]:
        """Each layer as a stage of its own, with its backward pass split."""
        placement = self.splitter.place(self.starts[1:], len(self.starts))
        codes = slice_phases(differentiate(self.traced, placement, lambda program: program), (), split_backward=True)
        return summarise_stages(self.traced, codes, [0] * placement.count)

    def schedule(self, layout: Layout, stages: int) -> Schedule:
        mapping, count = mapping_for(layout, stages), per_replica(layout, self.micro_batches)
        return Schedule(layout.schedule, mapping, count, recompute=layout.recompute, training=self.traced.training)

    def build(self, layout: Layout, at_least: int = 1) -> Executables:
        """A forward pass gets `at_least` so many stages, so that the weights need not move for it."""
        if self.traced.training and layout.replicas > 1:
            self._check_replicated_state(layout.replicas)
        if layout.split is None:
            placement = place_by_marks(self.traced)
            if not self.traced.training:
                placement = replace(placement, count=max(placement.count, at_least))
            return self._assemble(layout, self._differentiate(layout, placement))
        if not isinstance(layout.split, int):
            return self.build_at(layout, tuple(self.splitter.cuts_at(layout.split)), len(layout.split) + 1)
        budget = budget_bytes(layout) if self.traced.training else None
        for layers in islice(self.choices(layout, layout.split), 1 if budget is None else None):
            program = self.build_at(layout, tuple(self.starts[layer] for layer in layers), layout.split)
            if budget is None or sum(bytes_needed(program, layout).values()) <= budget:
                break
        return program  # if none fits, the smallest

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

    def build_at(self, layout: Layout, cuts: Cuts, stages: int) -> Executables:
        if (cuts, stages) not in self._passes:
            self._passes[cuts, stages] = self._differentiate(layout, self.splitter.place(cuts, stages))
        return self._assemble(layout, self._passes[cuts, stages])

    def _differentiate(self, layout: Layout, placement: Placement) -> list[Differentiated]:
        make_mesh(layout.replicas, max(mapping_for(layout, placement.count)) + 1)  # fail early
        return differentiate(self.traced, placement, self._rewrite)

    def _assemble(self, layout: Layout, passes: list[Differentiated]) -> Executables:
        schedule = self.schedule(layout, len(passes))
        codes = slice_phases(passes, schedule.recomputed, split_backward=layout.schedule == "zero_bubble")
        pipeline = Pipeline(self.traced, codes, schedule, layout.replicas, self.rule.reduction)
        mesh = make_mesh(layout.replicas, schedule.devices)
        return Executables(pipeline, self.rule, mesh, state_slots(self.state, mesh, layout))

    def choices(self, layout: Layout, stages: int) -> Iterator[Cuts]:
        """The layers that begin the later stages: the fastest choice, then ever slower and smaller ones."""
        if stages == 1:
            return iter([()])
        if stages > len(self.starts):
            if not self.traced.training:
                return iter([tuple(range(1, len(self.starts)))])
            raise ValueError(
                f"split={stages} needs {stages} layers to cut between, but the loss passes through "
                f"{len(self.starts)}. Use fewer stages.{self.splitter.stacked_remedy()}"
            )
        schedule, layers = self.schedule(layout, stages), self.layers
        weights = summed_once([layer.weights for layer in layers])
        activations = summed([layer.activation_bytes for layer in layers])
        received = [0, *(layer.sent_bytes for layer in layers[:-1])]
        stashes = {
            link.source.stage: n
            for link, n in schedule.slots.items()
            if link.target.kind is Kind.BACKWARD and link.is_stash
        }
        memory = []
        for stage in range(stages):
            stashed = np.array([*received, 0])[:, None] if stage in schedule.recomputed else activations
            memory.append(2 * weights + activations + stashes.get(stage, 0) * stashed)
        return trade_offs([summed([layer.flops for layer in layers]), weights], received, memory)
