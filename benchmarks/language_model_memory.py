"""The peak size of a process that trains a model of distilgpt2's shape for three updates on four stages."""

import argparse

import jax
import numpy as np
import optax
from flax import nnx

import ipujax
from benchmarks.state_memory import peak_mib

WORDS, MICRO_BATCHES, ROWS, TOKENS = 50_257, 4, 2, 48


def loss_fn(model: ipujax.models.Transformer, ids: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(ids[:, :-1]), ids[:, 1:]).mean()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.language_model_memory", description=__doc__)
    parser.add_argument("--executor", default="auto")
    layout = ipujax.Layout(split=4, executor=parser.parse_args().executor)
    ipujax.configure(ipus=4)
    model = ipujax.models.Transformer(WORDS, 1024, features=768, heads=12, layers=6, rngs=nnx.Rngs(0))
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4))
    trainer = ipujax.Trainer(model, loss_fn, optimizer, micro_batches=MICRO_BATCHES, layout=layout)
    ids = np.random.default_rng(0).integers(WORDS, size=(MICRO_BATCHES * ROWS, TOKENS + 1))
    losses = [float(trainer.step(ids)["loss"]) for _ in range(3)]
    plan = trainer.plan(ids)
    print(f"{plan.executor}: losses {np.round(losses, 4)}; planned {sum(plan.memory.device_peaks) / 2**20:.0f} MiB")
    print(f"peak MiB {peak_mib():.0f}")


if __name__ == "__main__":
    main()
