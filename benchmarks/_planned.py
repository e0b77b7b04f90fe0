"""Three of the experiments' models, each with a batch and ten layouts by hand for two devices."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import optax
from flax import nnx

from experiments import fashion_cnn, imdb, transformer
from ipujax import Layout, Trainer, models


class Model(NamedTuple):
    trainer: Trainer
    batch: object
    by_hand: dict[str, Layout]


def _by_hand(cut: str, other_cut: str) -> dict[str, Layout]:
    return {
        "one device": Layout(split=1),
        "two replicas": Layout(split=1, replicas=2),
        "two replicas, sharded optimizer": Layout(split=1, replicas=2, shard_optimizer_state=True),
        "grouped, spmd": Layout(split=(cut,), executor="spmd"),
        "grouped, mpmd": Layout(split=(cut,), executor="mpmd"),
        "grouped, another cut": Layout(split=(other_cut,)),
        "grouped, recompute": Layout(split=(cut,), recompute=True),
        "gpipe": Layout(split=(cut,), schedule="gpipe"),
        "1f1b": Layout(split=(cut,), schedule="1f1b"),
        "zero_bubble": Layout(split=(cut,), schedule="zero_bubble"),
    }


def _transformer() -> Model:
    args = transformer.parser.parse_args([])
    shape = transformer.ROWS * args.micro_batches, args.seq_len + 1
    ids = np.random.default_rng(0).integers(1, transformer.WORDS, shape)
    return Model(transformer.make_trainer(args, Layout()), ids, _by_hand("blocks/2", "blocks/3"))


def _cnn() -> Model:
    random, model = np.random.default_rng(0), models.FashionCNN(rngs=nnx.Rngs(0))
    batch = random.integers(0, 256, (8 * 32, 28, 28), np.uint8), random.integers(0, 10, 8 * 32)
    trainer = Trainer(model, fashion_cnn.loss_fn, optax.adam(1e-3), micro_batches=8)
    return Model(trainer, batch, _by_hand("conv2", "dense"))


def _imdb() -> Model:
    random, model, rows = np.random.default_rng(0), models.SentimentLSTM(imdb.WORDS, rngs=nnx.Rngs(0)), 16 * imdb.ROWS
    batch = random.integers(0, imdb.WORDS, (rows, imdb.TOKENS)), random.integers(0, 2, rows)
    trainer = Trainer(model, imdb.loss_fn, optax.adam(1e-3), micro_batches=16, reduction="sum")
    return Model(trainer, batch, _by_hand("lstm", "dense"))


MODELS: dict[str, Callable[[], Model]] = {"transformer": _transformer, "cnn": _cnn, "imdb": _imdb}


def models_asked_for(name: str, summary: str | None) -> list[str]:
    parser = argparse.ArgumentParser(f"python -m benchmarks.{name}", description=summary)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    return parser.parse_args().models
