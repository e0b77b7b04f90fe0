"""A small CNN on Fashion-MNIST, in float32 or mixed precision, with floating-point traps on."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import ipujax
from experiments._common import (
    LOCK_STEP,
    at_least,
    choose_layout,
    duration,
    figures,
    make_parser,
    run,
    show_plan,
    show_profile,
    user_path,
)

UPDATES_PER_EXECUTION = 25

parser = make_parser("fashion_cnn", __doc__, micro_batches=1, epochs=5)
parser.add_argument("precision", choices=["mixed", "float32"], help="mixed has float16 activations")
parser.add_argument("--batch-size", type=at_least(1), default=32, help="rows in a micro-batch; default: %(default)s")
parser.add_argument("--loss-scaling-factor", type=float, default=256, help="default: %(default)s")
parser.add_argument("--learning-rate", type=float, default=0.01, help="default: %(default)s")
parser.add_argument("--use-float16-partials", action="store_true", help="float16 running sums; needs mixed")
parser.add_argument("--data", type=user_path, metavar="DIR", help="the four IDX files; by default found or downloaded")


def loss_fn(
    model: ipujax.models.FashionCNN, batch: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, dict[str, jax.Array]]:
    images, labels = batch
    logits = model(images)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels).mean()
    return loss, {"accuracy": (logits.argmax(-1) == labels).mean()}


def make_trainer(args: argparse.Namespace) -> ipujax.Trainer:
    layout = choose_layout(args, LOCK_STEP, stages=1)
    compute = "float16" if args.precision == "mixed" else "float32"
    if args.use_float16_partials and compute != "float16":
        raise ValueError("--use-float16-partials needs float16 operands. Use it with `mixed`.")
    precision = ipujax.Precision(
        compute=compute,
        partials="float16" if args.use_float16_partials else "float32",
        loss_scale=args.loss_scaling_factor,
        traps=("invalid", "overflow", "divide"),
        overflow="nan",
    )
    model = ipujax.models.FashionCNN(dtype=jnp.dtype(compute), rngs=nnx.Rngs(args.seed))
    optimizer = ipujax.optim.adamw(args.learning_rate, eps=1e-4, eps_style="keras")
    return ipujax.Trainer(
        model, loss_fn, optimizer, micro_batches=args.micro_batches, layout=layout, precision=precision
    )


def main(args: argparse.Namespace) -> dict[str, object]:
    trainer, rows = make_trainer(args), args.batch_size * args.micro_batches
    shapes = jax.ShapeDtypeStruct((rows, 28, 28), np.uint8), jax.ShapeDtypeStruct((rows,), np.int32)
    if args.plan:
        return show_plan(args, trainer.plan(shapes))
    train, test = ipujax.data.fashion_mnist(args.data)
    batches = ipujax.data.Batches(train, rows, shuffle=True, seed=args.seed, repeat=True)
    if args.profile and (results := show_profile(args, trainer, next(batches.epoch(0)))):
        return results
    per_epoch = max(len(train[1]) // rows, 1)
    history = trainer.fit(
        batches, updates_per_epoch=per_epoch, updates_per_execution=UPDATES_PER_EXECUTION, **duration(args, per_epoch)
    )
    scores = trainer.evaluate(ipujax.data.Batches(test, 250))
    print(f"Test loss {scores['loss']:.4f}, test accuracy {scores['accuracy']:.2%}")
    return figures(trainer.plan(shapes), history, accuracy=scores["accuracy"], epoch_losses=history["loss"])


if __name__ == "__main__":
    run(parser, main)
