"""The models of the convolution, gradient normalisation and EMA programs."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from ipujax._compiler.marks import stage


class FashionCNN(nnx.Module):
    """Two 3x3 convolutions of 32 features, with one ReLU and no biases, and a dense layer of 10 logits.

    It takes pixels from 0 to 255, [batch, 28, 28]. Every weight starts Glorot uniform, the bias too.

    Args:
        dtype: Of the activations and logits. The weights are float32.

    Example:
        >>> ipujax.models.FashionCNN(rngs=nnx.Rngs(0))(jnp.zeros((2, 28, 28))).shape
        (2, 10)
    """

    def __init__(self, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        glorot = nnx.initializers.glorot_uniform()

        def column(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
            return glorot(key, (*shape, 1), dtype)[:, 0]

        self.dtype = dtype
        self.conv1 = nnx.Conv(1, 32, (3, 3), use_bias=False, kernel_init=glorot, dtype=dtype, rngs=rngs)
        self.conv2 = nnx.Conv(32, 32, (3, 3), use_bias=False, kernel_init=glorot, dtype=dtype, rngs=rngs)
        self.dense = nnx.Linear(28 * 28 * 32, 10, kernel_init=glorot, bias_init=column, dtype=dtype, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        features = self.conv2(jax.nn.relu(self.conv1(images[..., None].astype(self.dtype) / 255)))
        return self.dense(features.reshape(len(features), -1))


class TwoDense(nnx.Module):
    """Two layers of one weight each, both 1, in stages 0 and 1. Maps [batch, 1] to [batch, 1].

    Example:
        >>> ipujax.models.TwoDense()(jnp.array([[3.0]])).tolist()
        [[3.0]]
    """

    def __init__(self) -> None:
        self.first, self.second = (
            nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0)) for _ in range(2)
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        with stage(0):
            x = self.first(x)
        with stage(1):
            return self.second(x)


class TwinLinear(nnx.Module):
    """`x @ weights1 + x @ weights2`, with both matrices starting as ones.

    Example:
        >>> ipujax.models.TwinLinear(3, 2)(jnp.ones((1, 3))).tolist()
        [[6.0, 6.0]]
    """

    def __init__(self, in_features: int = 512, out_features: int = 512) -> None:
        self.weights1 = nnx.Param(jnp.ones((in_features, out_features)))
        self.weights2 = nnx.Param(jnp.ones((in_features, out_features)))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x @ self.weights1[...] + x @ self.weights2[...]
