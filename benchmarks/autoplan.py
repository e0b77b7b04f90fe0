"""autoplan's choice for the transformer on two devices, against ten layouts written by hand."""

import time
from functools import partial

import jax
import numpy as np

import ipujax
from benchmarks._timing import median_seconds
from experiments import transformer
from ipujax import Layout

THIRDS = ("blocks/1", "blocks/2", "blocks/3")
BY_HAND = {
    "one device": Layout(),
    "two replicas": Layout(replicas=2),
    "two replicas, sharded optimizer": Layout(replicas=2, shard_optimizer_state=True),
    "grouped": Layout(split=("blocks/2",)),
    "grouped, later cut": Layout(split=("blocks/3",)),
    "grouped, recompute": Layout(split=("blocks/2",), recompute=True),
    "gpipe": Layout(split=("blocks/2",), schedule="gpipe"),
    "1f1b": Layout(split=("blocks/2",), schedule="1f1b"),
    "zero_bubble": Layout(split=("blocks/2",), schedule="zero_bubble"),
    "zero_bubble, V": Layout(split=THIRDS, schedule="zero_bubble", device_mapping=(0, 1, 1, 0)),
}


def main() -> None:
    ipujax.configure(ipus=2)
    args = transformer.parser.parse_args([])
    trainer = transformer.make_trainer(args, Layout())
    ids = np.random.default_rng(0).integers(
        1, transformer.WORDS, (transformer.ROWS * args.micro_batches, args.seq_len + 1)
    )
    start = time.perf_counter()
    chosen = trainer.autoplan(ids, devices=2, show=False)
    print(f"jax {jax.__version__}; autoplan took {time.perf_counter() - start:.0f} s and chose {chosen}")
    layouts = {"autoplan": chosen, **BY_HAND}
    seconds = median_seconds({name: partial(trainer.with_layout(own).step, ids) for name, own in layouts.items()}, 7, 3)
    best = min(seconds[name] for name in BY_HAND)
    for name, own in seconds.items():
        print(f"{name:32} {own * 1e3:6.0f} ms  {own / best:.2f}x the best by hand")


if __name__ == "__main__":
    main()
