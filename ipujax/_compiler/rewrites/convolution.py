"""Convolutions in the one form that XLA's CPU backend runs quickly inside a loop.

Outside loops XLA transposes other forms itself. Inside them it falls back to code that is many times
slower, and gradients always come in other forms.
"""

from math import prod

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipujax._compiler.kernels.images import channels_last, convolve_channels_last, pad_images
from ipujax._compiler.tracing.equations import Parameters

_MOST_TAPS = 32


def _as_laid_out(x: jax.Array) -> jax.Array:
    """Stops XLA from folding a transpose into the convolution. A vector has one layout, so is copied once."""
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


def _multiply_patches(images: jax.Array, kernel: jax.Array, parameters: Parameters) -> jax.Array:
    """One matmul of every window's contents, side by side."""
    window, gaps, strides = kernel.shape[:-2], parameters["rhs_dilation"], parameters["window_strides"]
    images, extent = pad_images(images, window, parameters)
    patches = [
        images[
            :,
            *(slice(at * gap, at * gap + n, step) for at, gap, n, step in zip(tap, gaps, extent, strides, strict=True)),
        ]
        for tap in np.ndindex(window)
    ]
    rows = _as_laid_out(jnp.concatenate(patches, -1))
    options = {name: parameters[name] for name in ("precision", "preferred_element_type")}
    product = lax.dot(rows.reshape(-1, rows.shape[-1]), kernel.reshape(rows.shape[-1], -1), **options)
    return product.reshape(*rows.shape[:-1], kernel.shape[-1])


def convolve(lhs: jax.Array, rhs: jax.Array, parameters: Parameters, matmul_allowed: bool) -> jax.Array:
    lhs, rhs, back = channels_last(lhs, rhs, parameters["dimension_numbers"])
    ungrouped = parameters["feature_group_count"] == parameters["batch_group_count"] == 1
    # A first layer's few channels leave the convolution's inner loops too short. Its patches are small, though.
    if matmul_allowed and ungrouped and lhs.size and 0 < prod(rhs.shape[:-1]) <= min(rhs.shape[-1], _MOST_TAPS):
        return _multiply_patches(lhs, rhs, parameters).transpose(back)
    return _as_laid_out(convolve_channels_last(_as_laid_out(lhs), _as_laid_out(rhs), parameters)).transpose(back)
