"""Matmuls and convolutions whose running sums are float16.

XLA sums float16 products in float32 whatever it is asked. So the contraction is cut into chunks, as the
IPU's arithmetic units take it, and a loop adds the chunks' results in float16.
"""

from math import prod

import jax
import jax.numpy as jnp
from jax import lax

from ipujax._compiler.kernels.images import channels_last, convolve_channels_last, pad_images
from ipujax._compiler.tracing.equations import Parameters

CHUNK = 16
PARTIAL_SUM_SCOPE = "ipujax_partial_sum"  # tells later rewrites that how the result rounds is the point


def _chunked(x: jax.Array, axis: int) -> jax.Array:
    """Cuts an axis into chunks, padded with zeros, and counts them along a new first axis."""
    length = x.shape[axis]
    size = max(min(CHUNK, length), 1)
    x = jnp.pad(x, [(0, -length % size if i == axis else 0) for i in range(x.ndim)])
    return jnp.moveaxis(x.reshape(*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :]), axis, 0)


def multiply_in_half(lhs: jax.Array, rhs: jax.Array, parameters: Parameters) -> jax.Array:
    contracted, batched = parameters["dimension_numbers"]

    def arrange(x: jax.Array, side: int) -> tuple[jax.Array, list[int], list[int]]:
        free = [axis for axis in range(x.ndim) if axis not in (*contracted[side], *batched[side])]
        groups = [[x.shape[axis] for axis in axes] for axes in (batched[side], free, contracted[side])]
        arranged = x.transpose(*batched[side], *free, *contracted[side]).reshape([prod(g) for g in groups])
        return _chunked(arranged, 2), groups[0], groups[1]

    (left, batch, rows), (right, _, columns) = arrange(lhs, 0), arrange(rhs, 1)

    def add(total: jax.Array, chunks: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total + lax.dot_general(*chunks, (((2,), (2,)), ((0,), (0,)))), None

    total, _ = lax.scan(add, jnp.zeros((prod(batch), prod(rows), prod(columns)), lhs.dtype), (left, right))
    return total.reshape([*batch, *rows, *columns])


def convolve_in_half(lhs: jax.Array, rhs: jax.Array, parameters: Parameters) -> jax.Array:
    """Adds one 1x1 convolution for each position of the window and each chunk of input features."""
    images, kernel, back = channels_last(lhs, rhs, parameters["dimension_numbers"])
    window, dilation = kernel.shape[:-2], parameters["rhs_dilation"]
    images, extent = pad_images(images, window, parameters)
    images = _chunked(images.reshape(*images.shape[:-1], parameters["feature_group_count"], -1), images.ndim)
    images = images.reshape(*images.shape[:-2], -1)
    taps = _chunked(kernel, kernel.ndim - 2)
    unpadded = {"padding": "VALID", "lhs_dilation": None, "rhs_dilation": None}
    options = parameters | unpadded | {"preferred_element_type": None, "precision": None}

    def term(index: jax.Array) -> jax.Array:
        chunk, *position = jnp.unravel_index(index, (len(taps), *window))
        zero = jnp.zeros_like(chunk)
        corner = [offset * gap for offset, gap in zip(position, dilation, strict=True)]
        patch = lax.dynamic_slice(images[chunk], [zero, *corner, zero], [images.shape[1], *extent, images.shape[-1]])
        tap = lax.dynamic_slice(taps[chunk], [*position, zero, zero], [*[1] * len(window), *taps.shape[-2:]])
        with jax.named_scope(PARTIAL_SUM_SCOPE):
            return convolve_channels_last(patch, tap, options)

    start = jnp.zeros_like(jax.eval_shape(term, jnp.int32(0)))
    return lax.fori_loop(0, len(taps) * prod(window), lambda i, total: total + term(i), start).transpose(back)
