"""What can be known of a training state before it has any values."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from ipujax._adapters.protocol import ModelArrays
from ipujax._compiler.stacks.bands import Banding, Bands
from ipujax._compiler.tracing.dataflow import place_beside_operands, without_branches
from ipujax._compiler.tracing.equations import FlatJaxpr, variables
from ipujax._compiler.tracing.flattening import flatten
from ipujax._runtime.state.train_state import TrainState
from ipujax._runtime.state.update_rule import Arrays, State, UpdateRule
from ipujax._util.arrays import MeshAxes
from ipujax.optim._trees import widen


@dataclass(frozen=True)
class StateOutline:
    """The state's shapes, and what tracing the optimizer shows of it. Executors place the arrays by this."""

    rule: UpdateRule
    shapes: TrainState[jax.ShapeDtypeStruct]
    annotations: ModelArrays[MeshAxes]

    @cached_property
    def annotated_axes(self) -> list[str]:
        """The mesh axes that the model's annotations name, beginning with the one that splits the most.

        A first axis hardly counts, as it may be that of stacked layers.
        """
        elements = Counter[str]()
        for leaf, annotation in zip(self.shapes.model.flat, self.annotations.flat, strict=True):
            elements.update({name: leaf.size if axis else 1 for axis, names in enumerate(annotation) for name in names})
        return [name for name, _ in elements.most_common()]

    @property
    def searches_line(self) -> bool:
        """Whether the optimizer evaluates the loss itself."""
        return self._optimizer_step[1]

    @cached_property
    def followed_weights(self) -> list[int | None]:
        """For each array of the optimizer's state and then of the average, the weight that it goes with, if any.

        That is the weight which it is computed from or used with. Both executors store it like that weight.
        """
        (step, _), count = self._optimizer_step, len(self.shapes.weights)
        gradients, weights, old = step.inputs[:count], step.inputs[count : 2 * count], step.inputs[2 * count :]
        follows = {var: position for own in (gradients, weights) for position, var in enumerate(own)}
        used_with: dict[Var, int] = {}
        for equation, weight in zip(step.equations, place_beside_operands(step.equations, follows), strict=True):
            if weight is not None:
                follows |= dict.fromkeys(equation.outvars, weight)
                for var in variables(equation.invars):
                    used_with.setdefault(var, weight)
        optimizer = [
            follows[new] if isinstance(new, Var) and new in follows else used_with.get(before)
            for before, new in zip(old, step.outputs, strict=False)
        ]
        return optimizer + ([None, *range(count)] if self.shapes.ema else [])  # the average begins with its count

    def bands_like(self, leaf: jax.ShapeDtypeStruct, weight: int | None, banding: Banding) -> Bands | None:
        """The bands of that weight, for an array that goes with it and has the same axes up to the banded one."""
        if weight is None or (bands := banding.bands.get(weight)) is None:
            return None
        return bands if leaf.shape[: bands.axis + 1] == self.shapes.weights[weight].shape[: bands.axis + 1] else None

    @cached_property
    def _optimizer_step(self) -> tuple[FlatJaxpr, bool]:
        """Maps the gradients, the weights, the optimizer's state and more to that state. Beside it: `searches_line`."""
        evaluations = []

        def step(gradients: Arrays, weights: Arrays, optimizer: object, rest: State, loss: jax.Array) -> Arrays:
            def objective(_: Arrays) -> jax.Array:
                evaluations.append(True)
                return loss

            state = rest._replace(weights=weights, optimizer=optimizer)
            return jax.tree.leaves(self.rule.descend(state, gradients, loss, objective).optimizer)

        shapes, loss = self.shapes, jax.ShapeDtypeStruct((), jnp.float32)
        gradients = jax.eval_shape(widen, shapes.weights)
        rest = shapes._replace(weights=[], frozen=[], optimizer=None, ema=None)
        jaxpr = jax.make_jaxpr(step)(gradients, shapes.weights, shapes.optimizer, rest, loss)
        return without_branches(flatten(jaxpr, final=True)), bool(evaluations)
