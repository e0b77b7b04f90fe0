"""The two LSTM models."""

import jax
import numpy as np
from flax import nnx

from ipujax._compiler.marks import stage
from ipujax._util.checks import one_of, whole_number
from ipujax.nn import LSTM


def _keras_dense(in_features: int, rngs: nnx.Rngs) -> nnx.Linear:
    return nnx.Linear(in_features, 1, kernel_init=nnx.initializers.glorot_uniform(), rngs=rngs)


class SplitLSTM(nnx.Module):
    """An LSTM with checkpointed state in stage 0, and one output unit in stage 1.

    Args:
        readout: "steps" gives [batch, time], one output for each step, whatever `checkpoints` is.
            "slices" is Graphcore's wiring: one output, [batch, 1], from the last state of each of the
            `checkpoints + 1` slices, so that `checkpoints` changes the model.

    Example:
        >>> ipujax.models.SplitLSTM(4, 8, checkpoints=1, rngs=nnx.Rngs(0))(jnp.ones((2, 6, 4))).shape
        (2, 6)
    """

    def __init__(
        self,
        in_features: int = 512,
        hidden_features: int = 256,
        *,
        checkpoints: int = 7,
        readout: str = "steps",
        rngs: nnx.Rngs,
    ) -> None:
        self.readout = one_of("readout", readout, ("steps", "slices"))
        self.slices = whole_number("checkpoints", checkpoints, minimum=0) + 1
        self.lstm = LSTM(in_features, hidden_features, checkpoints=checkpoints, return_sequences=True, rngs=rngs)
        self.dense = _keras_dense(hidden_features * (self.slices if readout == "slices" else 1), rngs)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        with stage(0):
            states = self.lstm(inputs)
            rows, steps, _ = states.shape
            if self.readout == "slices":
                if steps < self.slices:
                    raise ValueError(f"{steps} steps cannot make {self.slices} slices. Use fewer checkpoints.")
                states = states[:, np.arange(1, self.slices + 1) * steps // self.slices - 1].reshape(rows, 1, -1)
        with stage(1):
            return self.dense(states)[..., 0]


class SentimentLSTM(nnx.Module):
    """An embedding in stage 0, and an LSTM and one logit in stage 1. Maps ids [batch, time] to [batch].

    Example:
        >>> ipujax.models.SentimentLSTM(100, 8, rngs=nnx.Rngs(0))(jnp.zeros((2, 5), int)).shape
        (2,)
    """

    def __init__(
        self, vocabulary_size: int = 20_000, features: int = 128, *, dropout: float = 0.2, rngs: nnx.Rngs
    ) -> None:
        def keras_uniform(key: jax.Array, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
            return jax.random.uniform(key, shape, dtype, -0.05, 0.05)

        self.embed = nnx.Embed(vocabulary_size, features, embedding_init=keras_uniform, rngs=rngs)
        self.lstm = LSTM(features, features, dropout=dropout, rngs=rngs)
        self.dense = _keras_dense(features, rngs)

    def __call__(self, ids: jax.Array) -> jax.Array:
        with stage(0):
            words = self.embed(ids)
        with stage(1):
            return self.dense(self.lstm(words))[:, 0]
