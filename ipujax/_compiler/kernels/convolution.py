"""Hands 2-D convolutions, and those that compute their gradients, to the kernels."""

from math import gcd, prod
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, primitives

from ipujax._compiler.kernels.images import channels_last
from ipujax._compiler.kernels.library import Kernels, Shape
from ipujax._compiler.tracing.equations import shape_of

_MOST_PHASES = 16
_FEW_CHANNELS = 16  # as in winograd.h


class _Axis(NamedTuple):
    """As in convolution.h."""

    input: int
    window: int
    output: int
    stride: int
    padding: int
    window_dilation: int

    def swapped(self) -> "_Axis":
        return _Axis(self.input, self.output, self.window, self.window_dilation, self.padding, self.stride)


class _Sizes(NamedTuple):
    """As in convolution.h."""

    images: int
    channels: int
    features: int
    down: _Axis
    across: _Axis

    @property
    def suits_winograd(self) -> bool:
        """It needs enough tiles to pay for transforming the kernel, and they must not lie mostly past the edge."""
        axes, widths = (self.down, self.across), (self.channels, self.features)
        is_plain = all((axis.window, axis.stride, axis.window_dilation) == (3, 1, 1) for axis in axes)
        tiles, pixels = prod(-(-axis.output // 4) for axis in axes), prod(axis.output for axis in axes)
        pays = 9 * tiles <= pixels and self.images * tiles >= 2 * min(widths)
        return is_plain and pays and all(width % _FEW_CHANNELS == 0 for width in widths)

    def call(
        self, kernels: Kernels, name: str, operands: list[jax.Array], result: Shape, sums_directly: bool
    ) -> jax.Array:
        name = f"winograd_{name}" if self.suits_winograd and not sums_directly else name
        return kernels.call(name, [kernels.threads, *jax.tree.leaves(self)], operands, [result])[0]


class _Phase(NamedTuple):
    """Some of the outputs along an axis, as a convolution with some of the window."""

    axis: _Axis
    taps: slice


def fits_convolution_kernel(equation: JaxprEqn) -> bool:
    """XLA too computes 16-bit convolutions in float32, and rounds the result."""
    if equation.primitive is not primitives.conv_general_dilated_p:
        return False
    arrays = [shape_of(atom) for atom in (*equation.invars, *equation.outvars)]
    ungrouped = equation.params["feature_group_count"] == equation.params["batch_group_count"] == 1
    types = (jnp.float32, jnp.float16, jnp.bfloat16)
    plain = all(array.ndim == 4 and array.size and array.dtype in types for array in arrays)
    return ungrouped and plain and _is_worthwhile(equation)


def _is_worthwhile(equation: JaxprEqn) -> bool:
    """The kernels write out the images' padding, and pad the features to whole vectors. Neither may dominate."""
    (lhs, rhs), parameters = map(shape_of, equation.invars), equation.params
    numbers, holes = parameters["dimension_numbers"], parameters["lhs_dilation"]
    sizes = [lhs.shape[axis] for axis in numbers.lhs_spec[2:]]
    padded = prod(n + sum(edges) // gap for n, edges, gap in zip(sizes, parameters["padding"], holes, strict=True))
    is_thin = rhs.shape[numbers.rhs_spec[0]] < 8 and rhs.size > 2**16 and not _is_kernel_gradient(equation)
    return padded <= 4 * prod(sizes) + 64 and prod(holes) <= _MOST_PHASES and not is_thin


def _is_kernel_gradient(equation: JaxprEqn) -> bool:
    """That sums over the batch, which is the images' first axis."""
    return bool(equation.params["dimension_numbers"].lhs_spec[1] == 0)


def run_convolution_kernel(kernels: Kernels, equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array:
    parameters, result = equation.params, shape_of(equation.outvars[0])
    numbers = parameters["dimension_numbers"]
    lhs, rhs = (jnp.asarray(operand, jnp.float32) for operand in operands)
    images, kernel, back = channels_last(lhs, rhs, numbers)
    height, width = outputs = [result.shape[axis] for axis in numbers.out_spec[2:]]
    padding, strides = [before for before, _ in parameters["padding"]], parameters["window_strides"]
    axes = map(_Axis, images.shape[1:3], kernel.shape[:2], outputs, strides, padding, parameters["rhs_dilation"])
    downwards, sideways = map(_phases, axes, parameters["lhs_dilation"])
    compute = _kernel_gradient if _is_kernel_gradient(equation) else _convolution
    asked = parameters["precision"]
    sums_directly = jax.lax.Precision.HIGHEST in (asked if isinstance(asked, tuple) else [asked])

    def part(down: _Phase, across: _Phase) -> jax.Array:
        if not down.axis.window or not across.axis.window:
            return jnp.zeros((len(images), down.axis.output, across.axis.output, kernel.shape[-1]), jnp.float32)
        return compute(kernels, images, kernel[down.taps, across.taps], down.axis, across.axis, sums_directly)

    rows = [_interleaved([part(down, across) for across in sideways], axis=2) for down in downwards]
    return _interleaved(rows, axis=1)[:, :height, :width].astype(result.dtype).transpose(back)


def _phases(axis: _Axis, input_dilation: int) -> list[_Phase]:
    """Takes a convolution of dilated images apart into plain ones, which never multiply by the holes.

    Outputs that are `input_dilation` apart find real inputs under the same taps of their windows.
    """
    phases, common = [], gcd(axis.window_dilation, input_dilation)
    for output in range(input_dilation):
        places = [output * axis.stride + tap * axis.window_dilation - axis.padding for tap in range(axis.window)]
        taps = [tap for tap, place in enumerate(places) if place % input_dilation == 0]
        plain = axis._replace(
            window=len(taps),
            output=-(-axis.output // input_dilation),
            padding=-places[taps[0]] // input_dilation if taps else 0,
            window_dilation=axis.window_dilation // common,
        )
        phases.append(_Phase(plain, slice(min(taps, default=0), None, input_dilation // common)))
    return phases


def _interleaved(parts: list[jax.Array], axis: int) -> jax.Array:
    return parts[0] if len(parts) == 1 else jax.lax.collapse(jnp.stack(parts, axis + 1), axis, axis + 2)


def _convolution(
    kernels: Kernels, images: jax.Array, kernel: jax.Array, down: _Axis, across: _Axis, sums_directly: bool
) -> jax.Array:
    count, (channels, features) = len(images), kernel.shape[2:]
    sizes, result = _Sizes(count, channels, features, down, across), (count, down.output, across.output, features)
    return sizes.call(kernels, "convolution", [images, kernel], result, sums_directly)


def _kernel_gradient(
    kernels: Kernels, images: jax.Array, kernel: jax.Array, down: _Axis, across: _Axis, sums_directly: bool
) -> jax.Array:
    """Any convolution is another one's kernel gradient, with images and channels, and window and output, swapped.

    For one that autodiff wrote, these transposes undo those of `channels_last`, so that nothing is copied.
    """
    channels, (count, features) = len(images), kernel.shape[2:]
    sizes = _Sizes(count, channels, features, down.swapped(), across.swapped())
    operands = [images.transpose(3, 1, 2, 0), kernel.transpose(2, 0, 1, 3)]
    result = (down.output, across.output, channels, features)
    return sizes.call(kernels, "kernel_gradient", operands, result, sums_directly).transpose(2, 0, 1, 3)
