"""The memory of an update on one long sequence, with `nn.attention` and `nn.linear_cross_entropy`."""

import argparse

import jax
import numpy as np
import optax
from flax import nnx

import ipujax
from benchmarks.state_memory import peak_mib

WORDS, WIDTH, HEADS, LAYERS = 49_152, 256, 4, 4


class Layer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attention_norm, self.mlp_norm = nnx.RMSNorm(WIDTH, rngs=rngs), nnx.RMSNorm(WIDTH, rngs=rngs)
        self.project, self.mix = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs), nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        heads = self.project(self.attention_norm(x)).reshape(*x.shape[:2], 3, HEADS, -1)
        x += self.mix(ipujax.nn.attention(*jax.numpy.unstack(heads, axis=2), is_causal=True).reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


class Model(nnx.Module):
    def __init__(self) -> None:
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(WORDS, WIDTH, rngs=rngs)
        self.layers = nnx.Sequential(*(Layer(rngs) for _ in range(LAYERS)))
        self.head = nnx.Linear(WIDTH, WORDS, use_bias=False, rngs=rngs)


def loss_fn(model: Model, ids: jax.Array) -> jax.Array:
    hidden = model.layers(model.embed(ids[:, :-1]))
    return ipujax.nn.linear_cross_entropy(hidden, model.head.kernel[...], ids[:, 1:]).mean()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.long_sequence", description=__doc__)
    parser.add_argument("--tokens", type=int, default=16_384)
    parser.add_argument("--no-recompute", action="store_true")
    args = parser.parse_args()
    layout = ipujax.Layout(recompute=False if args.no_recompute else "layers")
    trainer = ipujax.Trainer(Model, loss_fn, optax.adam(1e-4), layout=layout)
    ids = np.random.default_rng(0).integers(WORDS, size=(1, args.tokens + 1), dtype="i4")
    print(f"loss {float(trainer.step(ids)['loss']):.3f}")
    print(f"process MiB {peak_mib():.0f}")
    for tokens in (args.tokens, 4 * args.tokens):
        plan = trainer.plan(jax.ShapeDtypeStruct((1, tokens + 1), "i4"))
        print(f"planned MiB at {tokens} tokens {plan.peak_bytes / 2**20:.0f}")


if __name__ == "__main__":
    main()
