"""What the program needs of a language model. `own_model.py` and `torch_model.py` provide it."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.nnx.filterlib import Filter

import ipujax
from experiments._finetune.rows import Tokens

LONG_ROW = 256  # tokens. Beyond that, the logits would take much of the memory


class Lora(NamedTuple):
    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Tuning(NamedTuple):
    """The options that shape the model.

    Attributes:
        keeps_16_bits: Whether frozen matrices that are stored in 16 bits stay so.
        blockwise: Whether the loss takes a block of the vocabulary at a time.
        has_weights: False if there is only a configuration, which is enough for a plan.
    """

    lora: Lora | None
    keeps_16_bits: bool
    blockwise: bool
    has_weights: bool
    seed: int


class LanguageModel(Protocol):
    """A pretrained model, on its way into a trainer and out again.

    Attributes:
        packs: Whether records that share a row can be kept from seeing each other.
        trainable: For the `Trainer`.
    """

    packs: bool
    trainable: Filter

    def hand_over(self) -> object:
        """What the `Trainer` is built from. It is called once, and no copy is kept."""

    def load(self, trainer: ipujax.Trainer) -> None:
        """Fills in the weights that `hand_over` left without values."""

    def losses(self, model: Callable[..., object], tokens: Tokens, dropout_key: jax.Array | None) -> jax.Array:
        """For each token, and 0 where it is not trained. `model` is the one that `loss_fn` is given."""

    def is_matrix(self, path: str, weight: jax.Array) -> bool:
        """As against a bias or a norm's scale."""

    def description(self) -> str:
        """Differs between models that have the same weights but another configuration."""

    def continuation(self, trainer: ipujax.Trainer, prompt: np.ndarray, count: int) -> Iterator[int]:
        """The likeliest token, time after time."""

    def write_model(self, exported: Path, folder: Path) -> None:
        """The weights and the configuration, in float32, from a file with the trainable weights alone."""

    def write_adapter(self, exported: Path, folder: Path, base: str) -> None:
        """From the same file, what peft loads onto the model named `base`."""


def cross_entropy(logits: jax.Array, labels: jax.Array | np.ndarray) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), jnp.maximum(labels, 0))
    return jnp.where(labels < 0, 0, losses)
