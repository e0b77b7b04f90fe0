"""Hands 2-D convolutions, and those that compute their gradients, to the kernels."""

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, primitives

from ipujax._graph.equations import Parameters, shape_of
from ipujax._rewrites.images import channels_last
from ipujax._rewrites.kernels.library import Kernels


def fits_convolution_kernel(equation: JaxprEqn) -> bool:
    """XLA too computes 16-bit convolutions in float32, and rounds the result."""
    if equation.primitive is not primitives.conv_general_dilated_p:
        return False
    arrays = [shape_of(atom) for atom in (*equation.invars, *equation.outvars)]
    ungrouped = equation.params["feature_group_count"] == equation.params["batch_group_count"] == 1
    types = (jnp.float32, jnp.float16, jnp.bfloat16)
    return ungrouped and all(array.ndim == 4 and array.size and array.dtype in types for array in arrays)


def run_convolution_kernel(kernels: Kernels, equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array:
    parameters, result = equation.params, shape_of(equation.outvars[0])
    numbers = parameters["dimension_numbers"]
    lhs, rhs = (jnp.asarray(operand, jnp.float32) for operand in operands)
    images, kernel, back = channels_last(lhs, rhs, numbers)
    outputs = [result.shape[axis] for axis in numbers.out_spec[2:]]
    sums_over_first_axis = numbers.lhs_spec[1] == 0  # as a kernel's gradient sums over the batch
    compute = _kernel_gradient if sums_over_first_axis else _convolution
    return compute(kernels, images, kernel, outputs, parameters).astype(result.dtype).transpose(back)


def _convolution(
    kernels: Kernels, images: jax.Array, kernel: jax.Array, outputs: list[int], parameters: Parameters
) -> jax.Array:
    strides, gaps, features = parameters["window_strides"], parameters["rhs_dilation"], kernel.shape[-1]
    sizes = _sizes(kernels, images, features, kernel.shape[:2], tuple(outputs), strides, gaps, parameters)
    [output] = kernels.call("convolution", sizes, [images, kernel], [(len(images), *outputs, features)])
    return output


def _kernel_gradient(
    kernels: Kernels, images: jax.Array, kernel: jax.Array, outputs: list[int], parameters: Parameters
) -> jax.Array:
    """Any convolution is another one's kernel gradient, with images and channels, and window and output, swapped.

    For one that autodiff wrote, these transposes undo those of `channels_last`, so that nothing is copied.
    """
    images, d_output = images.transpose(3, 1, 2, 0), kernel.transpose(2, 0, 1, 3)
    strides, gaps, features = parameters["rhs_dilation"], parameters["window_strides"], kernel.shape[-1]
    sizes = _sizes(kernels, images, features, tuple(outputs), kernel.shape[:2], strides, gaps, parameters)
    [d_kernel] = kernels.call("kernel_gradient", sizes, [images, d_output], [(*outputs, images.shape[-1], features)])
    return d_kernel.transpose(2, 0, 1, 3)


def _sizes(
    kernels: Kernels,
    images: jax.Array,
    features: int,
    window: tuple[int, ...],
    outputs: tuple[int, ...],
    strides: tuple[int, ...],
    gaps: tuple[int, ...],
    parameters: Parameters,
) -> list[int]:
    """`ConvolutionSizes`."""
    count, *inputs, channels = images.shape
    padding = [before for before, _ in parameters["padding"]]
    axes = zip(inputs, window, outputs, strides, padding, parameters["lhs_dilation"], gaps, strict=True)
    return [kernels.threads, count, channels, features, *(size for axis in axes for size in axis)]
