"""A profile's total against the time of a plain update, taken in turn."""

import statistics
from functools import partial

import jax

import ipujax
from benchmarks._planned import MODELS, models_asked_for
from benchmarks._timing import median_seconds

LAYOUTS = ("one device", "grouped, spmd", "grouped, mpmd")
ROUNDS = 3


def total_over_plain(trainer: ipujax.Trainer, batch: object) -> float:
    plain = median_seconds({"step": partial(trainer.step, batch)}, rounds=7, calls=1)["step"]
    return trainer.profile(batch).seconds / plain


def main() -> None:
    ipujax.configure(ipus=2)
    print(f"jax {jax.__version__}; the median and the range of {ROUNDS} ratios")
    for name in models_asked_for("profiles", __doc__):
        model = MODELS[name]()
        for layout in LAYOUTS:
            trainer = model.trainer.with_layout(model.by_hand[layout])
            ratios = [total_over_plain(trainer, model.batch) for _ in range(ROUNDS)]
            print(f"{name:12} {layout:14} {statistics.median(ratios):.2f}  {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
