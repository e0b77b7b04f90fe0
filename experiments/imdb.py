"""Sentiment of film reviews: an embedding on one device, and an LSTM on another.

Micro-batches are 32 reviews of 80 tokens, and an epoch is 48 updates from an endless stream.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import ipujax
from experiments._common import (
    LOCK_STEP,
    choose_layout,
    duration,
    figures,
    make_parser,
    refuse_with,
    run,
    show_plan,
    show_profile,
    user_path,
)
from ipujax.data import Batches, Vocabulary

WORDS, TOKENS, ROWS, UPDATES_PER_EPOCH, UPDATES_PER_EXECUTION = 20_000, 80, 32, 48, 24
VOCABULARY_FILE = "vocabulary.json"

parser = make_parser("imdb", __doc__, micro_batches=16, epochs=2)
parser.add_argument(
    "--data", type=user_path, help="the archive, its folder, or a CSV or TSV; by default found or downloaded"
)
parser.add_argument("--text-column", help="in a CSV, if its header does not make it plain")
parser.add_argument("--label-column", help="likewise")
parser.add_argument("--checkpoint-dir", type=user_path, metavar="DIR", help="save there, and resume from there")
parser.add_argument("--predict", nargs="+", metavar="REVIEW", help="score text with the model in --checkpoint-dir")


def loss_fn(
    model: ipujax.models.SentimentLSTM, batch: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, dict[str, jax.Array]]:
    ids, labels = batch
    logits = model(ids)
    loss = optax.sigmoid_binary_cross_entropy(logits, labels).mean()
    accuracy = ((logits > 0) == (labels > 0)).mean()
    return loss, {"accuracy": accuracy}


def make_trainer(args: argparse.Namespace) -> ipujax.Trainer:
    layout = choose_layout(args, LOCK_STEP, stages=2)
    model = ipujax.models.SentimentLSTM(WORDS, rngs=nnx.Rngs(args.seed))
    optimizer = ipujax.optim.adamw(0.005, eps=1e-7, eps_style="keras")
    return ipujax.Trainer(model, loss_fn, optimizer, micro_batches=args.micro_batches, reduction="sum", layout=layout)


def predict(args: argparse.Namespace, trainer: ipujax.Trainer) -> dict[str, object]:
    refuse_with(args, "--predict", "updates", "epochs", "plan", "profile", "text_column", "label_column", "data")
    if args.checkpoint_dir is None:
        raise ValueError("--predict needs a trained model: give the --checkpoint-dir that training saved to.")
    trainer.restore(args.checkpoint_dir, weights_only=True)
    ids = Vocabulary.load(args.checkpoint_dir / VOCABULARY_FILE).encode(args.predict, TOKENS)
    scores = jax.nn.sigmoid(trainer.predict(ids)).tolist()
    for text, score in zip(args.predict, scores, strict=True):
        print(f"{score:.3f} {'positive' if score > 0.5 else 'negative'}: {text}")
    return {"scores": scores}


class KeepVocabulary(ipujax.callbacks.Callback):
    """Saves it beside the checkpoints, once `fit` has accepted their folder."""

    def __init__(self, vocabulary: Vocabulary, directory: Path) -> None:
        self._vocabulary, self._path = vocabulary, directory / VOCABULARY_FILE
        if self._path.exists() and Vocabulary.load(self._path) != vocabulary:
            raise ValueError(f"{directory} holds a run on other reviews. Use its --data and --seed, or another folder.")

    def on_start(self, trainer: ipujax.Trainer) -> None:
        if not self._path.exists() and jax.process_index() == 0:
            self._vocabulary.save(self._path)


def main(args: argparse.Namespace) -> dict[str, object]:
    trainer, rows = make_trainer(args), ROWS * args.micro_batches
    if args.predict:
        return predict(args, trainer)
    shapes = jax.ShapeDtypeStruct((rows, TOKENS), np.int32), jax.ShapeDtypeStruct((rows,), np.int32)
    if args.plan:
        return show_plan(args, trainer.plan(shapes))
    columns = {"text_column": args.text_column, "label_column": args.label_column}
    train, test = ipujax.data.imdb_reviews(args.data, seed=args.seed, **columns)
    vocabulary = Vocabulary.build(train.texts, WORDS)
    callbacks = [] if args.checkpoint_dir is None else [KeepVocabulary(vocabulary, args.checkpoint_dir)]
    print(f"{len(train.texts):,} reviews for training, {len(test.texts):,} held out")
    batches = Batches((vocabulary.encode(train.texts, TOKENS), train.labels), rows, repeat=True)
    if args.profile and (results := show_profile(args, trainer, next(batches.epoch(0)))):
        return results
    history = trainer.fit(
        batches,
        updates_per_epoch=UPDATES_PER_EPOCH,
        updates_per_execution=UPDATES_PER_EXECUTION,
        checkpoint_dir=args.checkpoint_dir,
        callbacks=callbacks,
        **duration(args, UPDATES_PER_EPOCH),
    )
    scores = trainer.evaluate(Batches((vocabulary.encode(test.texts, TOKENS), test.labels), rows))
    print(f"Held-out loss {scores['loss']:.4f}, held-out accuracy {scores['accuracy']:.2%}")
    return figures(trainer.plan(shapes), history, accuracy=scores["accuracy"], epoch_losses=history["loss"])


if __name__ == "__main__":
    run(parser, main)
