"""Convolutions in the one form that XLA's CPU backend runs quickly inside a loop.

Outside loops XLA transposes other forms itself. Inside them it falls back to code that is many times
slower, and gradients always come in other forms.
"""

from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_MOST_TAPS = 32


def channels_last(lhs: jax.Array, rhs: jax.Array, numbers: Any) -> tuple[jax.Array, jax.Array, Any]:
    """The operands as NHWC and HWIO, and the axis order that takes an NHWC result back."""
    (batch, features, *space), (outputs, inputs, *window) = numbers.lhs_spec, numbers.rhs_spec
    back = np.argsort([numbers.out_spec[0], *numbers.out_spec[2:], numbers.out_spec[1]])
    return (
        lhs.transpose(batch, *space, features),
        rhs.transpose(*window, inputs, outputs),
        tuple(back.tolist()),
    )


def convolve_channels_last(lhs: jax.Array, rhs: jax.Array, **parameters: Any) -> jax.Array:
    last = lhs.ndim - 1
    image, kernel = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    parameters["dimension_numbers"] = lax.ConvDimensionNumbers(image, kernel, image)
    return _as_laid_out(lax.conv_general_dilated(_as_laid_out(lhs), _as_laid_out(rhs), **parameters))


def _as_laid_out(x: jax.Array) -> jax.Array:
    """Stops XLA from folding a transpose into the convolution. A vector has one layout, so is copied once."""
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)


def _multiply_patches(images: jax.Array, kernel: jax.Array, parameters: dict[str, Any]) -> jax.Array:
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


def pad_images(images: jax.Array, window: tuple[int, ...], parameters: dict[str, Any]) -> tuple[jax.Array, list[int]]:
    """NHWC images with their padding and dilation written out, and the span of the window's corner in them."""
    padding = [(*edges, gap - 1) for edges, gap in zip(parameters["padding"], parameters["lhs_dilation"], strict=True)]
    images = lax.pad(images, jnp.zeros((), images.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
    sizes = zip(images.shape[1:-1], window, parameters["rhs_dilation"], strict=True)
    return images, [max(n - (width - 1) * gap, 0) for n, width, gap in sizes]


def convolve(lhs: jax.Array, rhs: jax.Array, parameters: dict[str, Any]) -> jax.Array:
    lhs, rhs, back = channels_last(lhs, rhs, parameters["dimension_numbers"])
    ungrouped = parameters["feature_group_count"] == parameters["batch_group_count"] == 1
    # A first layer's few channels leave the convolution's inner loops too short. Its patches are small, though.
    if ungrouped and lhs.size and 0 < prod(rhs.shape[:-1]) <= min(rhs.shape[-1], _MOST_TAPS):
        return _multiply_patches(lhs, rhs, parameters).transpose(back)
    return convolve_channels_last(lhs, rhs, **parameters).transpose(back)
