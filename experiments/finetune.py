"""Fine-tunes a causal language model from Hugging Face on your texts or chats, fully or with LoRA.

It needs the finetune extra: pip install ".[finetune]". For another architecture than Llama, use ".[finetune-torch]".
"""

import argparse
import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np

import ipujax
from experiments._common import choose_layout, figures, run, show_plan, show_profile
from experiments._data.corpus import open_corpora
from experiments._finetune import hub, options
from experiments._finetune.choice import most_positions, open_model, row_length
from experiments._finetune.data import preview, training_and_held_out
from experiments._finetune.encoder import Encoder
from experiments._finetune.options import HELD_OUT_ROWS, MODEL, UPDATES
from experiments._finetune.results import check_folders, continue_prompt, read_prompt, write_folders
from experiments._finetune.rows import Collected, Passes, Records, Rows, RunningText
from experiments._finetune.training import SameRun, advising_on_options, first_day, make_trainer

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

__all__ = ["MODEL", "main", "parser"]

UPDATES_PER_EPOCH = 100  # unless --epochs counts passes

parser = options.finetune_parser(__doc__)


def main(args: argparse.Namespace) -> dict[str, object]:
    options.check(args)
    if args.split is None and args.device_mapping is not None:
        args.split = len(args.device_mapping)
    layout = choose_layout(args, ipujax.Layout(schedule="1f1b"), stages=1)
    folder = hub.fetch(args.model, (hub.CONFIG,) if args.plan else hub.SETTINGS)
    config = hub.read_config(folder)
    if args.preview:
        corpus, *_ = open_corpora(args, args.data, args.validation)
        return preview(corpus, Encoder(folder, config), args.preview, row_length(args, config))
    if args.plan:
        trainer = make_trainer(args, open_model(args, folder, config), layout, UPDATES)
        shape = args.rows * args.micro_batches, row_length(args, config) + 1
        return show_plan(args, trainer.plan(jax.ShapeDtypeStruct(shape, np.int32)))
    return finetune(args, folder, config, layout)


def finetune(
    args: argparse.Namespace, folder: Path, config: "PreTrainedConfig", layout: ipujax.Layout
) -> dict[str, object]:
    """Every input is checked before the first update, and the data before the weights are fetched."""
    check_folders(args, folder)
    length, encoder = row_length(args, config), Encoder(folder, config, partial(first_day, args.checkpoint_dir))
    corpus, *for_validation = open_corpora(args, args.data, args.validation)
    data = Collected(encoder.encode(corpus))
    prompt = None if args.prompt is None else read_prompt(args, encoder, most_positions(config))
    validation = Collected(encoder.encode(for_validation[0].whole())) if for_validation else None
    model = open_model(args, folder, config)
    rows, held_out = training_and_held_out(args, data, validation, length, model.packs)

    per_epoch = math.ceil(len(rows) / rows.batch_size) if args.epochs else UPDATES_PER_EPOCH
    updates = args.epochs * per_epoch if args.epochs else args.updates or UPDATES
    trainer, batch = make_trainer(args, model, layout, updates), next(iter(rows))
    plan = trainer.plan(batch)  # settles the stages, so that each array is loaded straight to its own
    model.load(trainer)
    if args.profile and (results := show_profile(args, trainer, batch, "out", "adapter_out", "prompt")):
        return results

    scored, name = (held_out, "Held-out") if held_out else (rows[:HELD_OUT_ROWS], "Training")
    before = perplexity(trainer, scored)  # the base model's, since only `fit` resumes
    print(f"{name} perplexity before: {before:.3f}")
    with advising_on_options(args.checkpoint_dir):
        history = trainer.fit(
            rows.endless(args.seed) if isinstance(rows, RunningText) and not args.epochs else Passes(rows, args.seed),
            epochs=math.ceil(updates / per_epoch),
            updates_per_epoch=per_epoch,
            max_updates=updates,
            validation=held_out if held_out and (args.validation or args.epochs) else None,
            checkpoint_dir=args.checkpoint_dir,
            checkpoint_frozen=args.checkpoint_dir is None,
            callbacks=[] if args.checkpoint_dir is None else [SameRun(args, folder, model, rows)],
            throughput="tokens",
        )
    after = perplexity(trainer, scored)
    print(f"{name} perplexity after {trainer.updates} update(s): {after:.3f}")
    write_folders(args, trainer, model, encoder)
    return {
        **figures(plan, history, perplexity_before=before, perplexity=after, held_out_rows=len(held_out)),
        "learning_rates": history.per_update.get("learning_rate", []),
        **(rows.tally if isinstance(rows, Records) else {}),
        **({} if prompt is None else continue_prompt(prompt, trainer, model, encoder)),
    }


def perplexity(trainer: ipujax.Trainer, rows: Rows) -> float:
    return float(np.exp(trainer.evaluate(rows)["loss"]))


if __name__ == "__main__":
    run(parser, main)
