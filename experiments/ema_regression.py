"""Two weight matrices trained by SGD, with a moving average kept in host memory.

The loss is 2 * mean|x W1 + x W2| on uniform random x. One update sums 16 micro-batches.
"""

import argparse
import statistics
import time
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax

import ipujax
from experiments._common import LOCK_STEP, at_least, choose_layout, figures, make_parser, run, show_plan, show_profile

parser = make_parser("ema_regression", __doc__, micro_batches=16)
for _name, _default in (("batch_size", 4), ("input_dim", 512), ("output_dim", 512)):
    _help = "rows in a micro-batch; " * (_name == "batch_size") + "default: %(default)s"
    parser.add_argument(f"--{_name}", f"--{_name.replace('_', '-')}", type=at_least(1), default=_default, help=_help)
parser.add_argument("--ema-factor", "--ema_factor", type=float, default=0.9, help="the decay; default: %(default)s")


def loss_fn(model: ipujax.models.TwinLinear, x: jax.Array) -> jax.Array:
    y = model(x)
    return 2 * (y * jnp.sign(y)).mean()  # |y|, but with PopART's gradient of 0 at 0


def main(args: argparse.Namespace) -> dict[str, object]:
    default = replace(LOCK_STEP, offload=("optimizer", "ema"), shard_optimizer_state=(args.replicas or 1) > 1)
    layout = choose_layout(args, default, stages=1)
    model = ipujax.models.TwinLinear(args.input_dim, args.output_dim)
    trainer = ipujax.Trainer(
        model,
        loss_fn,
        optax.sgd(1.0),
        micro_batches=args.micro_batches,
        reduction="sum",
        ema=args.ema_factor,
        layout=layout,
    )
    shape = (args.micro_batches * args.batch_size, args.input_dim)
    plan = trainer.plan(jax.ShapeDtypeStruct(shape, np.float32))
    if args.plan:
        return show_plan(args, plan)
    if args.profile and (
        results := show_profile(args, trainer, np.random.default_rng(args.seed).random(shape, np.float32))
    ):
        return results

    random = np.random.default_rng(args.seed)
    losses, seconds = [], []
    for update in range(1, (args.updates or 1) + 1):
        x, start = random.random(shape, np.float32), time.perf_counter()
        trainer.hyperparameters["ema"] = args.ema_factor  # an input of each update, as in the original
        logs = jax.device_get(trainer.step(x))
        seconds.append(time.perf_counter() - start)
        losses.append(float(logs["loss"]))
        print(f"Losses of update {update}:", " ".join(f"{loss:.2f}" for loss in logs["micro_losses"]))
    summary = {}
    for prefix, trained in (("", trainer.model), ("ema_", trainer.ema_model)):
        for name in ("weights1", "weights2"):
            values = np.asarray(getattr(trained, name)[...], float)
            summary[prefix + name] = {"mean": values.mean(), "min": values.min(), "max": values.max()}
            print(f"{prefix + name:13}", "  ".join(f"{k} {v:.6f}" for k, v in summary[prefix + name].items()))
    steady = statistics.median(seconds[1:] or seconds)
    return figures(
        plan, losses=losses, seconds_per_update=steady, micro_losses=logs["micro_losses"].tolist(), **summary
    )


if __name__ == "__main__":
    run(parser, main)
