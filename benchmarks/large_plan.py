"""The time and memory that it takes to plan the training of a Llama of seven billion weights, from shapes alone."""

import argparse
import time

import jax
import numpy as np
import optax
from flax import nnx

import ipujax
from benchmarks.state_memory import peak_mib
from experiments._llama import Llama
from experiments._llama_config import parse_config
from experiments.finetune import loss_fn

LLAMA_2_7B = {
    "model_type": "llama",
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 4096,
}
MICRO_BATCHES, TOKENS = 16, 2048


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.large_plan", description=__doc__)
    parser.add_argument("--stages", type=int, default=8)
    parser.add_argument("--shards", type=int, default=1, help="the size of the stage mesh")
    parser.add_argument("--executor", default="auto")
    args, start = parser.parse_args(), time.perf_counter()
    ipujax.configure(ipus=args.stages * args.shards)
    model = nnx.eval_shape(lambda: Llama(parse_config(LLAMA_2_7B), rngs=nnx.Rngs(0)))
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
