"""What the ipujax and the plain Flax rivals share."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks._work import Arrays

Batch = tuple[jax.Array, jax.Array]  # inputs and targets
Model = TypeVar("Model", bound=nnx.Module)


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, features: int, hidden: int) -> None:
        self.up, self.down = nnx.Linear(features, hidden, rngs=rngs), nnx.Linear(hidden, features, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.down(jax.nn.relu(self.up(x)))


def residual_blocks(count: int, features: int = 256, hidden: int = 1024) -> nnx.Sequential:
    rngs = nnx.Rngs(0)
    return nnx.Sequential(*(Block(rngs, features, hidden) for _ in range(count)))


def squared_error(model: nnx.Sequential, batch: Batch) -> jax.Array:
    return ((model(batch[0]) - batch[1]) ** 2).mean()


def load(model: Model, weights: Arrays) -> Model:
    for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        variable.set_value(jnp.asarray(weights["/".join(map(str, path))]))
    return model
