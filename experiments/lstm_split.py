"""An LSTM over a long sequence, with its state checkpointed between slices to save memory.

Micro-batches are 16 rows of 512 ones a step, with labels of 0.2. An epoch is one update.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import ipujax
from experiments._common import (
    at_least,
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

ROWS, FEATURES, MIB = 16, 512, 2**20
LAYOUT = ipujax.Layout(schedule="sequential", device_mapping=[0, 0], executor="spmd")

parser = make_parser("lstm_split", __doc__, micro_batches=4, epochs=1)
parser.add_argument("--checkpoints", type=at_least(0), default=7, help="default: %(default)s")
parser.add_argument("--seq-len", type=at_least(1), default=2048, help="default: %(default)s")
parser.add_argument(
    "--readout",
    choices=["steps", "slices"],
    default="steps",
    help="an output for each step (default), or one from each slice's last state, as Graphcore has it",
)
parser.add_argument(
    "--sweep",
    nargs="?",
    type=user_path,
    const=Path("lstm_split_sweep.png"),
    metavar="PICTURE",
    help="tabulate and plot memory and time against checkpoints (default picture: %(const)s)",
)


def loss_fn(model: ipujax.models.SplitLSTM, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
    inputs, labels = batch
    return optax.squared_error(model(inputs) - labels).mean()


def make_trainer(args: argparse.Namespace, layout: ipujax.Layout, checkpoints: int) -> ipujax.Trainer:
    model = ipujax.models.SplitLSTM(checkpoints=args.checkpoints, readout=args.readout, rngs=nnx.Rngs(args.seed))
    model.lstm.checkpoints = checkpoints  # the readout keeps its slices, so the model stays the same
    return ipujax.Trainer(
        model, loss_fn, optax.sgd(0.001), micro_batches=args.micro_batches, reduction="sum", layout=layout
    )


def make_batch(args: argparse.Namespace, steps: int) -> tuple[np.ndarray, np.ndarray]:
    shape = (ROWS * args.micro_batches, steps)
    return np.broadcast_to(np.float32(1), (*shape, FEATURES)), np.broadcast_to(np.float32(0.2), shape)


def measure(args: argparse.Namespace, layout: ipujax.Layout, checkpoints: int, **fit: Any) -> dict[str, Any]:
    trainer, batch = make_trainer(args, layout, checkpoints), make_batch(args, args.seq_len)
    history = trainer.fit([batch], prefetch=0, **fit)
    return figures(trainer.plan(batch), history, checkpoints=checkpoints)


def print_table(args: argparse.Namespace, runs: list[dict[str, Any]]) -> None:
    if args.readout == "slices" and len(runs) > 1:
        print(
            f"Every row is the model that reads {args.checkpoints + 1} slice(s), and only the LSTM's checkpoints "
            "differ. Another --checkpoints is another model."
        )
    print("checkpoints  first loss  seconds/update  peak MiB  temporaries MiB")
    for row in runs:
        print(
            f"{row['checkpoints']:11}  {row['losses'][0]:10.6f}  {row['seconds_per_update']:14.2f}  "
            f"{row['peak_bytes'] / MIB:8.1f}  {row['temporary_bytes'] / MIB:15.1f}"
        )


def plot(runs: list[dict[str, Any]], steps: int, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.5), dpi=120, layout="constrained")
    memory, time = figure.subplots(1, 2)
    counts = [str(row["checkpoints"]) for row in runs]
    for key, label in (("peak_bytes", "peak"), ("temporary_bytes", "temporaries")):
        memory.plot(counts, [row[key] / MIB for row in runs], "o-", label=label)
    time.plot(counts, [row["seconds_per_update"] for row in runs], "o-")
    memory.set(xlabel="checkpoints", ylabel="compiled memory (MiB)", ylim=(0, None))
    time.set(xlabel="checkpoints", ylabel="seconds per update", ylim=(0, None))
    memory.legend()
    figure.suptitle(f"lstm_split, {steps} steps")
    figure.savefig(path)
    print(f"Saved the plot as {path}.")


def longest_sequence(args: argparse.Namespace, layout: ipujax.Layout, checkpoints: int) -> int:
    """The most steps, in equal slices, that fit the budget. Memory is nearly linear in them."""
    trainer, unit = make_trainer(args, layout, checkpoints), args.checkpoints + 1
    fits, fails, guess = 0, np.inf, max(args.seq_len // unit, 1)
    while fails - fits > 1:
        memory = trainer.plan(make_batch(args, guess * unit)).memory
        fits, fails = (guess, fails) if memory.fits else (fits, guess)
        guess = int(np.clip(guess * (memory.budget or 0) // memory.device_bytes, fits + 1, fails - 1))
    return fits * unit


def main(args: argparse.Namespace) -> dict[str, object]:
    layout = choose_layout(args, LAYOUT, stages=2)
    if args.seq_len % (slices := args.checkpoints + 1):
        print(f"Notice: {args.seq_len} steps do not split evenly into {slices} slices, so the slices are uneven.")
    if args.plan:
        refuse_with(args, "--plan", "sweep")
        results = show_plan(args, make_trainer(args, layout, args.checkpoints).plan(make_batch(args, args.seq_len)))
        bounded = replace(layout, budget=layout.budget or "GC200")
        longest = {count: longest_sequence(args, bounded, count) for count in sorted({0, args.checkpoints})}
        for count, steps in longest.items():
            print(f"Longest sequence that fits {bounded.budget} with {count} checkpoints: {steps} steps")
        return results | {"longest_sequence": longest}
    if args.profile:
        trainer, batch = make_trainer(args, layout, args.checkpoints), make_batch(args, args.seq_len)
        if results := show_profile(args, trainer, batch, "sweep"):
            return results

    results = measure(args, layout, args.checkpoints, **duration(args, updates_per_epoch=1))
    others = [count for count in ((0, 1, 3, 7, 15, 31, 63) if args.sweep else (0,)) if count < args.seq_len]
    unbounded = replace(layout, budget=None)  # these only show what checkpoints save
    runs = [measure(args, unbounded, count, progress=False) for count in others if count != args.checkpoints]
    runs = sorted([results, *runs], key=lambda row: row["checkpoints"])
    print_table(args, runs)
    if args.sweep and jax.process_index() == 0:
        plot(runs, args.seq_len, args.sweep)
    return results | {"runs": runs}


if __name__ == "__main__":
    run(parser, main)
