"""What can be known of a training state before it has any values."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from ipujax._graph.branches import without_branches
from ipujax._graph.dataflow import place_beside_operands
from ipujax._graph.equations import FlatJaxpr, variables
from ipujax._graph.flattening import flatten
from ipujax._graph.meshes import Split
from ipujax._state.train_state import ModelArrays, TrainState
from ipujax._state.update_rule import Arrays, State, UpdateRule
from ipujax.optim._trees import widen


class _LineSearchError(Exception):
    pass


@dataclass(frozen=True)
class StateOutline:
    rule: UpdateRule
    shapes: TrainState[jax.ShapeDtypeStruct]
    annotations: ModelArrays[Split]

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
        return self._optimizer_step is None

    @cached_property
    def followed_weights(self) -> list[int | None]:
        """For each array of the optimizer's state, the weight that it is computed from or used with, if any."""
        step, count = self._optimizer_step, len(self.shapes.weights)
        assert step is not None
        gradients, weights, old = step.inputs[:count], step.inputs[count : 2 * count], step.inputs[2 * count :]
        follows = {var: position for own in (gradients, weights) for position, var in enumerate(own)}
        used_with: dict[Var, int] = {}
        for equation, weight in zip(step.equations, place_beside_operands(step.equations, follows), strict=True):
            if weight is not None:
                follows |= dict.fromkeys(equation.outvars, weight)
                for var in variables(equation.invars):
                    used_with.setdefault(var, weight)
        return [
            follows[new] if isinstance(new, Var) and new in follows else used_with.get(before)
            for before, new in zip(old, step.outputs, strict=False)
        ]

    @cached_property
    def _optimizer_step(self) -> FlatJaxpr | None:
        """Its inputs begin with the gradients, the weights and the optimizer's state. Its outputs are that state."""

        def objective(_: Arrays) -> jax.Array:
            raise _LineSearchError

        def step(gradients: Arrays, weights: Arrays, optimizer: object, rest: State, loss: jax.Array) -> Arrays:
            state = rest._replace(weights=weights, optimizer=optimizer)
            return jax.tree.leaves(self.rule.descend(state, gradients, loss, objective).optimizer)

        shapes, loss = self.shapes, jax.ShapeDtypeStruct((), jnp.float32)
        rest = shapes._replace(weights=[], frozen=[], optimizer=None, ema=None)
        try:
            jaxpr = jax.make_jaxpr(step)(
                jax.eval_shape(widen, shapes.weights), shapes.weights, shapes.optimizer, rest, loss
            )
        except _LineSearchError:
            return None
        return without_branches(flatten(jaxpr, final=True))
