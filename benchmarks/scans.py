"""Layers in a scan over stacked weights, against the same layers written out: the time and the bytes of an update."""

import argparse
from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
import optax

import ipujax
from benchmarks._timing import median_seconds

LAYERS, WIDTH, INNER, TOKENS, MICRO_BATCHES = 12, 576, 1536, 256, 4
LAYOUTS = {
    "one device": ipujax.Layout(),
    "two stages, mpmd": ipujax.Layout(split=2, schedule="1f1b", executor="mpmd"),
    "two stages, lock-step": ipujax.Layout(split=2, schedule="1f1b", executor="spmd"),
}
Layer = Sequence[jax.Array]


def block(x: jax.Array, layer: Layer) -> jax.Array:
    return x + jax.nn.relu(x @ layer[0]) @ layer[1]


def scanned(stacks: Layer, x: jax.Array) -> jax.Array:
    return (jax.lax.scan(lambda x, layer: (block(x, layer), None), x, stacks)[0] ** 2).mean()


def written_out(layers: Sequence[Layer], x: jax.Array) -> jax.Array:
    for layer in layers:
        x = block(x, layer)
    return (x**2).mean()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scans", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    ipujax.configure(ipus=2)
    random = np.random.default_rng(0)
    stacks = [random.standard_normal((LAYERS, *shape), "f4") / 50 for shape in ((WIDTH, INNER), (INNER, WIDTH))]
    x = random.standard_normal((MICRO_BATCHES * TOKENS, WIDTH), "f4")
    print(f"jax {jax.__version__}\n{'':22}  written out: ms    MiB  scanned: time  bytes")
    for name, layout in LAYOUTS.items():
        make = partial(ipujax.Trainer, optimizer=optax.adam(1e-5), micro_batches=MICRO_BATCHES, layout=layout)
        trainers = {"plain": make(list(zip(*stacks, strict=True)), written_out), "scan": make(stacks, scanned)}
        np.testing.assert_allclose(trainers["scan"].step(x)["loss"], trainers["plain"].step(x)["loss"], rtol=1e-4)
        seconds = median_seconds({key: partial(own.step, x) for key, own in trainers.items()}, rounds, calls=1)
        peaks = {key: own.plan(x).peak_bytes for key, own in trainers.items()}
        print(
            f"{name:22}  {seconds['plain'] * 1e3:15.0f}  {peaks['plain'] / 2**20:5.0f}"
            f"  {seconds['scan'] / seconds['plain']:13.2f}  {peaks['scan'] / peaks['plain']:5.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
