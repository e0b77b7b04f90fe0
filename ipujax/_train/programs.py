"""Builds, and remembers, the programs that a trainer needs for each shape of batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from ipujax._engine.executables import Executables
from ipujax._engine.mesh import require_devices
from ipujax._engine.storage import TrainState
from ipujax._engine.update import Rule
from ipujax._graph.traced import Arguments, Outcome, trace_micro_batch
from ipujax._layout import Layout, known_stages, mapping_for
from ipujax._plan.builder import Builder
from ipujax._train.batch import Batch
from ipujax._train.functions import loss_function, prediction_function
from ipujax._train.model import Parts

_REMEMBERED_FUNCTIONS = 8


@dataclass(frozen=True)
class Problem:
    """What a trainer computes, whatever its layout."""

    parts: Parts
    loss_fn: Callable[..., Any]
    rule: Rule
    state: TrainState  # shapes
    frozen: list[jax.ShapeDtypeStruct]

    def builder(self, function: Callable[[Arguments], Outcome], batch: Batch, micro_batches: int) -> Builder:
        shapes = Arguments(self.state.weights, self.frozen, self.state.model_state, batch.micro_shapes(micro_batches))
        traced = trace_micro_batch(function, shapes, self.parts.names)
        return Builder(traced, self.rule, self.state, self.parts.aliases, micro_batches)

    def loss(self, batch: Batch, training: bool) -> Callable[[Arguments], Outcome]:
        return loss_function(self.parts, self.loss_fn, batch.tree, training, self.rule.reduction)

    def training_builder(self, batch: Batch) -> Builder:
        return self.builder(self.loss(batch, training=True), batch, self.rule.micro_batches)


class Programs:
    """Attributes:
    batch_rows: The rows of the first batch that training was built for.
    """

    def __init__(self, problem: Problem, layout: Layout) -> None:
        self.problem, self.layout = problem, layout
        self.batch_rows: int | None = None
        self._stages = known_stages(layout) or 1
        self._training: dict[Any, Executables] = {}
        self._forward: dict[Any, dict[Any, Executables]] = {}
        require_devices(layout.replicas, max(mapping_for(layout, self._stages)) + 1)

    def training(self, batch: Batch) -> Executables:
        if batch.signature not in self._training:
            program = self._training[batch.signature] = self.problem.training_builder(batch).build(self.layout)
            self._stages, self.batch_rows = program.pipeline.schedule.stages, self.batch_rows or batch.rows
        return self._training[batch.signature]

    def forward(self, batch: Batch, micro_batches: int, fn: Any = None) -> Executables:
        """The loss and metrics in eval mode or, given `fn`, its outputs."""
        problem = self.problem
        known = self._forward[fn] = self._forward.pop(fn, {})
        if len(self._forward) > _REMEMBERED_FUNCTIONS:  # a lambda written in a loop is new each time
            del self._forward[next(iter(self._forward))]
        key = (batch.signature, micro_batches)
        if key not in known:
            function = problem.loss(batch, False) if fn is None else prediction_function(problem.parts, fn, batch.tree)
            known[key] = problem.builder(function, batch, micro_batches).build(self.layout, self._stages)
        return known[key]
