"""Stock convolutions under accumulation and pipelining, against a plain jitted step on the whole batch."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import optax
from flax import nnx

import ipujax
from benchmarks._timing import median_seconds

IMAGE, SIGNAL = (64, 28, 28, 32), (64, 784, 32)
LAYERS: dict[str, tuple[Callable[..., nnx.Module], tuple[int, ...]]] = {
    "plain": (partial(nnx.Conv, kernel_size=(3, 3)), IMAGE),
    "strided": (partial(nnx.Conv, kernel_size=(3, 3), strides=2), IMAGE),
    "dilated": (partial(nnx.Conv, kernel_size=(3, 3), kernel_dilation=2), IMAGE),
    "grouped": (partial(nnx.Conv, kernel_size=(3, 3), feature_group_count=4), IMAGE),
    "transposed": (partial(nnx.ConvTranspose, kernel_size=(3, 3), strides=(2, 2)), (64, 7, 7, 32)),
    "1-d": (partial(nnx.Conv, kernel_size=(5,)), SIGNAL),
}
OPTIMIZER = optax.sgd(1e-3)


def loss_fn(model: nnx.Sequential, x: jax.Array) -> jax.Array:
    return (model(x) ** 2).mean()


def plain_step(model: nnx.Sequential, x: np.ndarray) -> Callable[[], object]:
    graph, params = nnx.split(model)

    @jax.jit
    def step(params: nnx.State, x: jax.Array) -> nnx.State:
        grads = jax.grad(lambda params: loss_fn(nnx.merge(graph, params), x))(params)
        return optax.apply_updates(params, OPTIMIZER.update(grads, OPTIMIZER.init(params))[0])

    return partial(step, params, x)


def main() -> None:
    ipujax.configure(ipus=2)
    print(f"jax {jax.__version__}; time against the plain step, with 4 micro-batches")
    print("convolution  plain ms  accumulated  two stages")
    for name, (layer, shape) in LAYERS.items():
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(layer(32, 32, rngs=rngs), jax.nn.relu, layer(32, 32, rngs=rngs))
        x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
        steps = {"plain": plain_step(model, x)}
        for stages in (1, 2):
            layout = ipujax.Layout(split=stages, executor="spmd")
            trainer = ipujax.Trainer(model, loss_fn, OPTIMIZER, micro_batches=4, layout=layout)
            steps[str(stages)] = partial(trainer.step, x)
        plain, one, two = median_seconds(steps, rounds=5, calls=2).values()
        print(f"{name:11}  {plain * 1e3:8.0f}  {one / plain:10.2f}x  {two / plain:9.2f}x")


if __name__ == "__main__":
    main()
