"""Convolutions in the one form that XLA's CPU backend runs quickly inside a loop.

Outside loops XLA transposes other forms itself. Inside them it falls back to code that is many times
slower, and gradients always come in other forms.
"""

from typing import Any

import jax
import numpy as np
from jax import lax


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
    # Without the barriers XLA folds the transposes back into the convolution.
    return lax.optimization_barrier(lax.conv_general_dilated(*lax.optimization_barrier((lhs, rhs)), **parameters))


def convolve(lhs: jax.Array, rhs: jax.Array, parameters: dict[str, Any]) -> jax.Array:
    lhs, rhs, back = channels_last(lhs, rhs, parameters["dimension_numbers"])
    return convolve_channels_last(lhs, rhs, **parameters).transpose(back)
