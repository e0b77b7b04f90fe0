"""Convolutions in any number of dimensions, and cutting images into columns.

`conv1d`, `conv2d` and their kin need no rules: each decomposes into one `convolution`.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipujax._adapters.aten.calls import Call, Rule
from ipujax._adapters.aten.operands import along, cast, per_axis

Sizes = Sequence[int]


def convolution(
    call: Call,
    input: Array,
    weight: Array,
    bias: Array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Array:
    rank = weight.ndim - 2
    stride, padding, dilation = (per_axis(each, rank) for each in (stride, padding, dilation))
    x, weight = cast(input, call.dtype), cast(weight, call.dtype)
    if transposed:
        # An ordinary convolution, with the kernel mirrored, of the input with zeros between its elements.
        sizes = weight.shape[2:]
        by_group = weight.reshape(groups, -1, *weight.shape[1:])
        kernel = jnp.flip(by_group.swapaxes(1, 2).reshape(-1, by_group.shape[1], *sizes), range(2, 2 + rank))
        before = np.multiply(dilation, np.subtract(sizes, 1)) - padding
        margins = list(zip(before.tolist(), (before + per_axis(output_padding, rank)).tolist(), strict=True))
        y = lax.conv_general_dilated(x, kernel, (1,) * rank, margins, stride, dilation, feature_group_count=groups)
    else:
        margins = [(each, each) for each in padding]
        y = lax.conv_general_dilated(x, weight, stride, margins, None, dilation, feature_group_count=groups)
    return y if bias is None else y + along(cast(bias, y.dtype), 1, y.ndim)


def convolution_backward(
    call: Call,
    grad_output: Array,
    input: Array,
    weight: Array,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Array, ...]:
    forward_call = call._replace(results=[jax.ShapeDtypeStruct(grad_output.shape, grad_output.dtype)])

    def forward(x: Array, weight: Array, bias: Array) -> Array:
        return convolution(forward_call, x, weight, bias, stride, padding, dilation, transposed, output_padding, groups)

    return jax.vjp(forward, input, weight, jnp.zeros(grad_output.shape[1], grad_output.dtype))[1](grad_output)


def _patch_places(
    image: Sizes, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> tuple[np.ndarray, np.ndarray]:
    """Rows and columns that broadcast to [kernel rows, kernel columns, patch rows, patch columns].

    A place in the padding is out of range.
    """
    places = []
    settings = (per_axis(each, 2) for each in (kernel_size, dilation, padding, stride))
    for size, kernel, spacing, margin, step in zip(image, *settings, strict=True):
        starts = np.arange(-margin, size + margin - spacing * (kernel - 1), step)
        each = np.arange(kernel)[:, None] * spacing + starts
        places.append(np.where(each < 0, size, each))
    return places[0][:, None, :, None], places[1][None, :, None, :]


def im2col(call: Call, self: Array, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Array:
    rows, columns = _patch_places(self.shape[-2:], kernel_size, dilation, padding, stride)
    return self.at[..., rows, columns].get(mode="fill", fill_value=0).reshape(call.shape)


def col2im(
    call: Call, self: Array, output_size: Sizes, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> Array:
    rows, columns = _patch_places(call.shape[-2:], kernel_size, dilation, padding, stride)
    patches = self.reshape(math.prod(call.shape[:-2]), *np.broadcast_shapes(rows.shape, columns.shape))
    images = jnp.zeros((len(patches), *call.shape[-2:]), call.dtype)
    return images.at[:, rows, columns].add(patches, mode="drop").reshape(call.shape)


RULES: dict[str, Rule] = {
    "aten.col2im.default": col2im,
    "aten.convolution.default": convolution,
    "aten.convolution_backward.default": convolution_backward,
    "aten.im2col.default": im2col,
}
