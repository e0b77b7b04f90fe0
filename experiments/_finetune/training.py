"""The loss, the optimizer and its schedule, and the guard on resuming."""

import argparse
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

import ipujax
from experiments._finetune.hub import checksum_of_weights
from experiments._finetune.model import LanguageModel
from experiments._finetune.options import FULL_RATE, LORA_RATE
from experiments._finetune.rows import Batch, Rows, Tokens


def make_trainer(
    args: argparse.Namespace, language_model: LanguageModel, layout: ipujax.Layout, updates: int
) -> ipujax.Trainer:
    rate = learning_rate(args, updates)

    def loss_fn(
        model: Callable[..., object], batch: Batch, key: jax.Array, training: bool, update: jax.Array
    ) -> tuple[ipujax.Weighted, dict[str, object]]:
        tokens = batch if isinstance(batch, Tokens) else Tokens(batch[:, :-1], batch[:, 1:], None)
        padded = tokens._replace(inputs=jnp.maximum(tokens.inputs, 0))
        losses = language_model.losses(model, padded, key if training else None)
        # `optax.inject_hyperparams` would report the rate too, but earlier checkpoints have no place for its state.
        figures = {
            "tokens": ipujax.metrics.Sum((tokens.inputs >= 0).sum()),
            "learning_rate": rate(update) if callable(rate) else rate,
        }
        return ipujax.Weighted(losses.sum(), (tokens.labels >= 0).sum()), figures if training else {}

    def matrices(weights: optax.Params) -> optax.Params:
        return jax.tree.map_with_path(
            lambda path, weight: language_model.is_matrix(
                jax.tree_util.keystr(path, simple=True, separator="/"), weight
            ),
            weights,
        )

    adam = optax.adamw(rate, weight_decay=args.weight_decay, mask=matrices) if args.weight_decay else optax.adam(rate)
    return ipujax.Trainer(
        language_model.hand_over(),
        loss_fn,
        optax.chain(optax.clip_by_global_norm(1.0), adam),
        micro_batches=args.micro_batches,
        layout=layout,
        precision=ipujax.Precision(compute=args.compute),
        trainable=language_model.trainable,
        seed=args.seed,
    )


def learning_rate(args: argparse.Namespace, updates: int) -> optax.ScalarOrSchedule:
    """The schedules are those of `transformers`."""
    peak, given = args.learning_rate or (LORA_RATE if args.lora else FULL_RATE), args.warmup or 0
    warmup = math.ceil(given * updates if given < 1 else given)
    if args.decay in (None, "none"):
        return optax.linear_schedule(0, peak, warmup) if warmup else peak
    if warmup >= updates and not args.plan:
        raise ValueError(f"--warmup takes {warmup} of the {updates} update(s), and leaves none to --decay. Lower it.")
    rest = max(updates - warmup, 1)
    decay = optax.linear_schedule(peak, 0, rest) if args.decay == "linear" else optax.cosine_decay_schedule(peak, rest)
    return optax.join_schedules([optax.linear_schedule(0, peak, warmup), decay], [warmup]) if warmup else decay


class SameRun(ipujax.callbacks.Callback):
    """Keeps a mark of each input in the checkpoints, and refuses to go on from those of other inputs."""

    def __init__(self, args: argparse.Namespace, folder: Path, model: LanguageModel, rows: Rows) -> None:
        self._directory = args.checkpoint_dir
        self._marks = {
            "--model": hashlib.sha256(f"{model.description()}{checksum_of_weights(folder)}".encode()).hexdigest(),
            "--data, --seq-len or --held-out-rows": rows.checksum(),
            "--lora-alpha": None if args.lora_alpha in (None, args.lora) else str(args.lora_alpha),
        }

    def get_state(self) -> dict[str, str | None]:
        return self._marks

    def set_state(self, state: Mapping[str, str | None]) -> None:
        for options, mark in self._marks.items():
            if state.get(options) != mark:
                raise ValueError(f"{self._directory} holds a run with another {options}. Use that, or another folder.")


def first_day(directory: Path | None) -> datetime:
    """Some chat templates write the date. A run with checkpoints keeps its first, so that its rows stay the same."""
    if directory is None:
        return datetime.now()
    if not (file := directory / "first-day.txt").exists():
        directory.mkdir(parents=True, exist_ok=True)
        file.write_text(datetime.now().isoformat(), encoding="utf-8")
    return datetime.fromisoformat(file.read_text(encoding="utf-8"))


@contextmanager
def advising_on_options(directory: Path | None) -> Iterator[None]:
    """The library's way out of a checkpoint that does not fit is an argument that this program does not have."""
    try:
        yield
    except ValueError as error:
        if "weights_only" not in str(error):
            raise
        raise ValueError(
            f"{directory} holds a run with other options. To resume it, keep its --warmup, --decay, --weight-decay, "
            "--lora, --rows, --micro-batches and --seed, and its choice of --epochs or --updates. Or use a new folder."
        ) from error
