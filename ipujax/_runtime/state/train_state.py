"""Everything that an update reads and changes."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, Self, TypeVar

import optax

from ipujax._adapters.protocol import ModelArrays
from ipujax.optim._ema import EmaState
from ipujax.optim._loss_scale import ScaleState

Leaf = TypeVar("Leaf")


class RandomState(NamedTuple, Generic[Leaf]):
    """The trainer's own source of keys, for `loss_fn`'s `key` and for stochastic rounding."""

    seed: Leaf
    draws: Leaf


class TrainState(NamedTuple, Generic[Leaf]):
    """`TrainState[jax.Array]` is the state on its devices. With other leaves it gives one fact about each array.

    Attributes:
        weights: The trainable ones.
        frozen: The other weights.
        model_state: The model's other variables, such as running statistics and random counters.
        ema_rate: One less the average's decay, unless that is a schedule.
    """

    weights: list[Leaf]
    frozen: list[Leaf]
    model_state: list[Leaf]
    random: RandomState[Leaf]
    optimizer: optax.OptState
    ema: EmaState | None
    scale: ScaleState | None
    updates: Leaf
    ema_rate: Leaf | None

    @property
    def model(self) -> ModelArrays[Leaf]:
        return ModelArrays(self.weights, self.frozen, self.model_state)

    @property
    def variables(self) -> list[Leaf]:
        """What a micro-batch may change, and the count of updates."""
        return [*self.model_state, *self.random, self.updates]

    @property
    def program_inputs(self) -> ModelArrays[Leaf]:
        """What a staged program takes beside the batch. Its state is all the variables, not only the model's."""
        return ModelArrays(self.weights, self.frozen, self.variables)

    def with_variables(self, variables: Sequence[Leaf]) -> Self:
        model_state, random, updates = split_variables(variables)
        return self._replace(model_state=model_state, random=random, updates=updates)


def split_variables(variables: Sequence[Leaf]) -> tuple[list[Leaf], RandomState[Leaf], Leaf]:
    *model_state, seed, draws, updates = variables
    return model_state, RandomState(seed, draws), updates
