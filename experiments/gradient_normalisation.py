"""Shows that replicas, accumulation, stages and loss scaling leave one AdamW step unchanged.

Two weights of 1 map inputs of 1 towards targets of 2. It prints the mean squared error, and the first weight
after one update, for 21 cases. With --updates, --micro-batches, --plan, --profile or a layout option, it runs
only the first two-stage case, so changed. Nothing in it is random.
"""

import argparse
import time
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import ipujax
from experiments._common import (
    LAYOUT_OPTIONS,
    LOCK_STEP,
    choose_layout,
    figures,
    make_parser,
    run,
    show_plan,
    show_profile,
)

parser = make_parser("gradient_normalisation", __doc__, micro_batches=None)


class Case(NamedTuple):
    rows: int
    replicas: int
    micro_batches_per_replica: int
    loss_scale: float | None
    two_stages: bool


CASES = [Case(16, *rest) for rest in product((1, 2), (4, 8), (1, 2), (True, False))]
CASES += [Case(8, 1, 2, scale, False) for scale in (None, 1, 32768, 4e38, 2e-38)]
ADAMW = ipujax.optim.adamw(1.0, b1=0.9, b2=0.999, eps=1e-6, weight_decay=0.0)


def loss_fn(
    model: ipujax.models.TwoDense, batch: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, dict[str, jax.Array]]:
    inputs, targets = batch
    error = optax.squared_error(model(inputs), targets).mean()
    return error, {"mean_squared_error": error}


def make_batch(rows: int) -> tuple[np.ndarray, np.ndarray]:
    return np.ones((rows, 1), np.float32), np.full((rows, 1), 2, np.float32)


def make_trainer(case: Case, optimizer: optax.GradientTransformation = ADAMW, **changes: Any) -> ipujax.Trainer:
    options: dict[str, Any] = {
        "micro_batches": case.replicas * case.micro_batches_per_replica,
        "layout": ipujax.Layout(replicas=case.replicas, split=None if case.two_stages else 1, executor="spmd"),
        "precision": ipujax.Precision(loss_scale=case.loss_scale),
    }
    return ipujax.Trainer(ipujax.models.TwoDense(), loss_fn, optimizer, reduction="running_mean", **options | changes)


def first_weight(trainer: ipujax.Trainer) -> float:
    return float(trainer.model.first.kernel[0, 0])


def run_one(args: argparse.Namespace) -> dict[str, object]:
    case, layout = CASES[0], choose_layout(args, LOCK_STEP, stages=2)
    micro_batches = args.micro_batches or layout.replicas * case.micro_batches_per_replica
    trainer = make_trainer(case, layout=layout, micro_batches=micro_batches, seed=args.seed)
    batch = make_batch(micro_batches * max(case.rows // micro_batches, 1))
    if args.plan:
        return show_plan(args, trainer.plan(batch))
    if args.profile and (results := show_profile(args, trainer, batch)):
        return results
    print(trainer.plan(batch).stages)
    history = trainer.fit([batch], updates_per_epoch=args.updates or 1)
    print(f"First weight after {trainer.updates} update(s): {first_weight(trainer):.7f}")
    return figures(
        trainer.plan(batch), history, weight=first_weight(trainer), mean_squared_error=history["mean_squared_error"][-1]
    )


def main(args: argparse.Namespace) -> dict[str, object]:
    changes = (*LAYOUT_OPTIONS, "updates", "micro_batches", "profile")
    if args.plan or any(getattr(args, name) is not None for name in changes):
        return run_one(args)
    ipujax.configure(ipus=4)
    print("rows  replicas  micro-batches per replica  loss scale  two stages  mean squared error     weight")
    cases, plans = [], []
    for case in CASES:
        trainer, batch = make_trainer(case, seed=args.seed), make_batch(case.rows)
        plan, start = trainer.plan(batch), time.perf_counter()
        logs = trainer.step(batch)
        losses, error = [float(logs["loss"])], float(logs["mean_squared_error"])
        seconds, weight = time.perf_counter() - start, first_weight(trainer)
        results = {"losses": losses, "seconds_per_update": seconds, "weight": weight, "mean_squared_error": error}
        cases.append(figures(plan, **results, **case._asdict()))
        plans.append(plan)
        scale = "none" if case.loss_scale is None else f"{case.loss_scale:g}"
        shown = "NaN" if np.isnan(weight) else str(np.float32(weight))
        print(
            f"{case.rows:4}  {case.replicas:8}  {case.micro_batches_per_replica:25}  {scale:>10}  "
            f"{'yes' if case.two_stages else 'no':>10}  {error:18g}  {shown:>9}"
        )
    print(f"\n{plans[0].stages}")
    return cases[0] | {"cases": cases}


if __name__ == "__main__":
    run(parser, main)
