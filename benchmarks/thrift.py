"""What the ways of saving memory cost in time, each against its plain form."""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import optax
from flax import nnx

import ipujax
from benchmarks._timing import median_seconds

Steps = dict[str, Callable[[], object]]
IDS = np.random.default_rng(0).integers(1, 2000, (32, 65), "i4")


def language_loss(model: ipujax.models.Transformer, ids: jax.Array, compares_rows: bool = False) -> jax.Array:
    logits = model(ids[:, :-1])
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()
    if not compares_rows:
        return loss
    rows = ipujax.whole_batch(logits.mean(1))
    return loss - jax.nn.log_softmax(rows @ rows.T).diagonal().mean()


def update(layout: ipujax.Layout, loss_fn: Callable[..., jax.Array] = language_loss) -> Callable[[], object]:
    def make_model() -> ipujax.models.Transformer:
        return ipujax.models.Transformer(2000, 64, layers=16, features=256, rngs=nnx.Rngs(0))

    trainer = ipujax.Trainer(make_model, loss_fn, optax.adam(1e-4), micro_batches=8, layout=layout)
    return partial(trainer.step, IDS)


def sharding() -> Steps:
    sharded = ipujax.Layout(replicas=2, shard_weights=True)
    in_four = replace(sharded, split=4, device_mapping=[0] * 4)
    return {
        "two plain replicas": update(ipujax.Layout(replicas=2)),
        "sharded, one stage": update(sharded),
        "sharded, four phased stages": update(replace(in_four, schedule="phased")),
        "sharded, four sequential stages": update(replace(in_four, schedule="sequential")),
    }


def whole_batch(layout: ipujax.Layout) -> Steps:
    gathering = partial(language_loss, compares_rows=True)
    return {"an ordinary update": update(layout), "with whole_batch": update(layout, gathering)}


def gradient(function: Callable[..., jax.Array], *shapes: tuple[int, ...]) -> Callable[[], object]:
    arrays = [jax.random.normal(jax.random.key(seed), shape) / 4 for seed, shape in enumerate(shapes)]
    loss = jax.value_and_grad(lambda *own: (function(*own) ** 2).mean(), range(len(shapes)))
    return partial(jax.jit(loss), *arrays)


def attention(is_causal: bool) -> Steps:
    functions: dict[str, Callable[..., jax.Array]] = {
        "JAX's attention": jax.nn.dot_product_attention,
        "nn.attention": ipujax.nn.attention,
    }
    return {
        name: gradient(partial(own, is_causal=is_causal), *[(2, 1024, 4, 64)] * 3) for name, own in functions.items()
    }


def cross_entropy() -> Steps:
    labels, shapes = np.random.default_rng(0).integers(49_152, size=1024), [(1024, 256), (256, 49_152)]
    return {
        "Optax's cross-entropy": gradient(
            lambda x, w: optax.losses.softmax_cross_entropy_with_integer_labels(x @ w, labels), *shapes
        ),
        "nn.linear_cross_entropy": gradient(partial(ipujax.nn.linear_cross_entropy, labels=labels), *shapes),
    }


RACES: dict[str, Callable[[], Steps]] = {
    "sharding": sharding,
    "whole_batch": partial(whole_batch, ipujax.Layout()),
    "whole_batch_on_stages": partial(whole_batch, ipujax.Layout(split=4, schedule="1f1b", executor="mpmd")),
    "attention": partial(attention, is_causal=False),
    "causal_attention": partial(attention, is_causal=True),
    "cross_entropy": cross_entropy,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.thrift", description=__doc__)
    parser.add_argument("races", nargs="*", metavar="RACE", help=f"of {', '.join(RACES)}; default: all")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if unknown := [name for name in args.races if name not in RACES]:
        parser.error(f"there is no race {unknown[0]!r}; choose from {', '.join(RACES)}")
    ipujax.configure(ipus=4)
    for name in args.races or RACES:
        seconds = median_seconds(RACES[name](), args.rounds, calls=2)
        plain = next(iter(seconds.values()))
        print(
            name, *(f"  {rival:32}{1e3 * own:8.0f} ms{own / plain:6.2f}x" for rival, own in seconds.items()), sep="\n"
        )


if __name__ == "__main__":
    main()
