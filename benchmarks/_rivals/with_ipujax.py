"""The work through ipujax's public interface."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, SupportsFloat, TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import ipujax
from benchmarks._rivals.jax_parts import Batch, load, residual_blocks, squared_error
from benchmarks._work import LOSS_SCALE, Step, Work
from experiments import fashion_cnn as fashion_program
from experiments import imdb as imdb_program
from experiments import lstm_split as lstm_program
from experiments._finetune.llama import Llama
from experiments._finetune.llama_config import LlamaConfig, rotary_frequencies

AnyModel = TypeVar("AnyModel")


class Training:
    """A `Step` that can also tell its compiled temporaries."""

    def __init__(
        self,
        model: AnyModel,
        loss_fn: Callable[[AnyModel, Batch], object],
        work: Work,
        layout: dict[str, Any],
        **options: Any,
    ) -> None:
        optimizer = (
            optax.sgd(work.learning_rate)
            if work.eps is None
            else ipujax.optim.adamw(work.learning_rate, eps=work.eps, eps_style="keras")
        )
        self.batch = work.inputs, work.targets
        self.trainer = ipujax.Trainer(
            load(model, work.weights) if isinstance(model, nnx.Module) and work.weights else model,
            loss_fn,
            optimizer,
            micro_batches=work.micro_batches,
            reduction=work.reduction,
            layout=ipujax.Layout(**layout),
            **options,
        )

    def __call__(self) -> SupportsFloat:
        return self.trainer.step(self.batch)["loss"]

    def temporary_bytes(self) -> int:
        return self.trainer.plan(self.batch).memory.temporary_bytes


def start(**devices: Any) -> None:
    ipujax.configure(**devices)


def lstm_split(work: Work, **layout: Any) -> Step:
    model = ipujax.models.SplitLSTM(checkpoints=work.checkpoints, rngs=nnx.Rngs(0))
    return Training(model, lstm_program.loss_fn, work, layout)


def imdb(work: Work, **layout: Any) -> Step:
    model = ipujax.models.SentimentLSTM(dropout=work.dropout, rngs=nnx.Rngs(0))
    return Training(model, imdb_program.loss_fn, work, layout)


def fashion_cnn(work: Work, **layout: Any) -> Step:
    compute = "float16" if work.half else "float32"
    precision = ipujax.Precision(compute=compute, loss_scale=LOSS_SCALE, traps=("invalid", "overflow", "divide"))
    model = ipujax.models.FashionCNN(dtype=jnp.dtype(compute), rngs=nnx.Rngs(0))
    return Training(model, fashion_program.loss_fn, work, layout, precision=precision)


def blocks(work: Work, **layout: Any) -> Step:
    model = residual_blocks(len(work.weights) // 4, *work.weights["layers/0/up/kernel"].shape)
    return Training(model, squared_error, work, layout)


def _next_token_loss(model: ipujax.models.Transformer | Llama, batch: Batch) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1]).mean()


def transformer(work: Work, **layout: Any) -> Step:
    model = ipujax.models.Transformer(2000, 64, layers=16, features=256, rngs=nnx.Rngs(0))
    return Training(model, _next_token_loss, work, layout)


def finetune(work: Work, **layout: object) -> Step:
    given = SimpleNamespace(**work.config)  # importing transformers to read it would count as our time and memory
    head_dim = given.hidden_size // given.num_attention_heads
    config = LlamaConfig(
        vocabulary=given.vocab_size,
        width=given.hidden_size,
        mlp_width=given.intermediate_size,
        layers=given.num_hidden_layers,
        heads=given.num_attention_heads,
        key_value_heads=given.num_key_value_heads,
        head_dim=head_dim,
        positions=2048,
        rotary_frequencies=rotary_frequencies(head_dim, given.rope_theta),
        norm_epsilon=given.rms_norm_eps,
        tied=given.tie_word_embeddings,
    )
    model = nnx.eval_shape(lambda: Llama(config, rngs=nnx.Rngs(0)))
    return Training(model, _next_token_loss, work, layout)
