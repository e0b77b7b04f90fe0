"""A small GPT-style model of words, with no stage marks, laid out by autoplan.

Any layout option except --budget, --executor, --offload and the two for sharding replaces the search.
"""

import argparse
import math

import jax
import numpy as np
import optax
from flax import nnx

import ipujax
from experiments._common import (
    at_least,
    choose_layout,
    figures,
    make_parser,
    refuse_with,
    run,
    show_plan,
    show_profile,
)
from experiments._data.corpus import add_data_options, open_corpora
from experiments._data.records import as_words

WORDS, ROWS, UPDATES = 2000, 4, 100

parser = make_parser("transformer", __doc__, micro_batches=8)
add_data_options(parser)
parser.add_argument("--devices", type=at_least(1), help="the most for autoplan; default: 2, or two stage meshes")
parser.add_argument("--seq-len", type=at_least(2), default=64, help="default: %(default)s")
parser.add_argument("--layers", type=at_least(1), default=4, help="default: %(default)s")


def loss_fn(model: ipujax.models.Transformer, ids: jax.Array) -> ipujax.Weighted:
    targets = ids[:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(model(ids[:, :-1]), targets)
    return ipujax.Weighted(losses.sum(where=targets > 0), (targets > 0).sum())


def encode(texts: list[str], length: int) -> np.ndarray:
    """Cuts each text into rows of a start id and up to `length` words, padded at the end."""
    words = (text.replace("<br />", " ").split() for text in texts)
    pieces = [" ".join(own[i : i + length]) for own in words for i in range(0, len(own), length)]
    ids = ipujax.data.Vocabulary.build(pieces, WORDS).encode(pieces, length + 1) if pieces else np.zeros((0, 1))
    ids = np.take_along_axis(ids, np.argsort(ids == 0, axis=1, kind="stable"), axis=1)
    if not len(ids := ids[(ids > 0).sum(1) > 1]):
        raise ValueError("--data has no words to learn from. Give a file of plain text.")
    return ids


def make_trainer(args: argparse.Namespace, layout: ipujax.Layout) -> ipujax.Trainer:
    model = ipujax.models.Transformer(WORDS, args.seq_len, layers=args.layers, rngs=nnx.Rngs(args.seed))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), ipujax.optim.adamw(2e-3))
    return ipujax.Trainer(model, loss_fn, optimizer, micro_batches=args.micro_batches, layout=layout)


def main(args: argparse.Namespace) -> dict[str, object]:
    if args.split is None and args.device_mapping is not None:
        args.split = len(args.device_mapping)
    by_hand = any(getattr(args, name) is not None for name in ("replicas", "schedule", "split", "recompute"))
    devices = args.devices or 2 * math.prod((args.stage_mesh or {}).values())
    if by_hand:
        refuse_with(args, "a layout given by hand", "devices")
    elif args.plan_for is None:
        ipujax.configure(ipus=devices)
        if args.devices is None and args.stage_mesh is None:
            devices = min(devices, jax.device_count())  # one GPU is better than two CPU devices
    trainer = make_trainer(args, choose_layout(args, ipujax.Layout(), stages=1, most_devices=devices))
    shape = jax.ShapeDtypeStruct((ROWS * args.micro_batches, args.seq_len + 1), np.int32)
    ids = None if args.plan else encode(list(map(as_words, *open_corpora(args, args.data))), args.seq_len)
    if not by_hand:
        trainer = trainer.with_layout(
            trainer.autoplan(shape, devices=args.devices or max(devices, jax.process_count()))
        )
    print(trainer.layout)
    if ids is None:
        return show_plan(args, trainer.plan(shape))
    batches = ipujax.data.Batches(ids, shape.shape[0], shuffle=True, seed=args.seed, repeat=True)
    if args.profile and (results := show_profile(args, trainer, next(batches.epoch(0)))):
        return results
    history = trainer.fit(batches, updates_per_epoch=args.updates or UPDATES)
    losses = history.per_update["loss"]
    print(f"Loss per token: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")
    return figures(trainer.plan(shape), history, layout=repr(trainer.layout))


if __name__ == "__main__":
    run(parser, main)
