"""Convolutions as NHWC images and HWIO kernels, the one form that the rewrites work on."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ipujax._compiler.tracing.equations import Parameters


def channels_last(
    lhs: jax.Array, rhs: jax.Array, numbers: lax.ConvDimensionNumbers
) -> tuple[jax.Array, jax.Array, tuple[int, ...]]:
    """The operands as NHWC and HWIO, and the axis order that takes an NHWC result back."""
    (batch, features, *space), (outputs, inputs, *window) = numbers.lhs_spec, numbers.rhs_spec
    back = np.argsort([numbers.out_spec[0], *numbers.out_spec[2:], numbers.out_spec[1]])
    return (lhs.transpose(batch, *space, features), rhs.transpose(*window, inputs, outputs), tuple(back.tolist()))


def convolve_channels_last(images: jax.Array, kernel: jax.Array, parameters: Parameters) -> jax.Array:
    last = images.ndim - 1
    image_axes, kernel_axes = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    numbers = lax.ConvDimensionNumbers(image_axes, kernel_axes, image_axes)
    parameters = {**parameters, "dimension_numbers": numbers}
    return lax.conv_general_dilated(images, kernel, **parameters)


def pad_images(images: jax.Array, window: tuple[int, ...], parameters: Parameters) -> tuple[jax.Array, list[int]]:
    """NHWC images with their padding and dilation written out, and the span of the window's corner in them."""
    padding = [(*edges, gap - 1) for edges, gap in zip(parameters["padding"], parameters["lhs_dilation"], strict=True)]
    images = lax.pad(images, jnp.zeros((), images.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
    sizes = zip(images.shape[1:-1], window, parameters["rhs_dilation"], strict=True)
    return images, [max(n - (width - 1) * gap, 0) for n, width, gap in sizes]
