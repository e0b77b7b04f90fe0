"""The time and memory that it takes to plan the training of a Llama of seven billion weights, from shapes alone."""

import argparse
import time

import jax
import numpy as np
import optax
from flax import nnx

import ipujax
from benchmarks.state_memory import peak_mib
from experiments._finetune.llama import Llama
from experiments._finetune.llama_config import LlamaConfig, rotary_frequencies

LLAMA_2_7B = LlamaConfig(
    vocabulary=32_000,
    width=4096,
    mlp_width=11_008,
    layers=32,
    heads=32,
    key_value_heads=32,
    head_dim=128,
    positions=4096,
    rotary_frequencies=rotary_frequencies(128),
)
MICRO_BATCHES, TOKENS = 16, 2048


def loss_fn(model: Llama, ids: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(ids[:, :-1]), ids[:, 1:]).mean()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.large_plan", description=__doc__)
    parser.add_argument("--stages", type=int, default=8)
    parser.add_argument("--shards", type=int, default=1, help="the size of the stage mesh")
    parser.add_argument("--executor", default="auto")
    args, start = parser.parse_args(), time.perf_counter()
    ipujax.configure(ipus=args.stages * args.shards)
    model = nnx.eval_shape(lambda: Llama(LLAMA_2_7B, rngs=nnx.Rngs(0)))
    layout = ipujax.Layout(
        split=args.stages, schedule="1f1b", recompute=True, stage_mesh={"model": args.shards}, executor=args.executor
    )
    trainer = ipujax.Trainer(model, loss_fn, optax.adamw(1e-4), micro_batches=MICRO_BATCHES, layout=layout)
    plan = trainer.plan(jax.ShapeDtypeStruct((MICRO_BATCHES, TOKENS + 1), np.int32))
    print(plan.stages, plan.memory, sep="\n\n")
    print(f"weights {sum(stage.parameters for stage in plan.stages)}")
    print(f"seconds {time.perf_counter() - start:.0f}")
    print(f"peak MiB {peak_mib():.0f}")


if __name__ == "__main__":
    main()
