"""autoplan's choice on two devices, predicted and timed, against ten layouts written by hand."""

import time
from functools import partial

import jax

import ipujax
from benchmarks._planned import MODELS, Model, models_asked_for
from benchmarks._timing import median_seconds


def compare(model: Model) -> None:
    (trainer, batch, by_hand), chosen = model, {}
    for name, timed in (("autoplan", 0), ("autoplan, timed=3", 3)):
        start = time.perf_counter()
        chosen[name] = trainer.autoplan(batch, devices=2, show=False, timed=timed)
        print(f"{name} took {time.perf_counter() - start:.0f} s and chose {chosen[name]}")
    steps = {name: partial(trainer.with_layout(own).step, batch) for name, own in (chosen | by_hand).items()}
    seconds = median_seconds(steps, rounds=9, calls=2)
    best = min(seconds[name] for name in by_hand)
    for name, own in seconds.items():
        print(f"{name:32} {own * 1e3:6.0f} ms  {own / best:.2f}x the best by hand", flush=True)


def main() -> None:
    ipujax.configure(ipus=2)
    for name in models_asked_for("autoplan", __doc__):
        print(f"\n{name}, jax {jax.__version__}")
        compare(MODELS[name]())


if __name__ == "__main__":
    main()
