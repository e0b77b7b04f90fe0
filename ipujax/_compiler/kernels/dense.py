"""Hands a dense layer's products to the kernels. For a wide layer, all that they save is passes over memory."""

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ipujax._compiler.kernels.library import Kernels
from ipujax._compiler.tracing.equations import has_algorithm, shape_of
from ipujax._compiler.tracing.layer import Layer
from ipujax._compiler.tracing.row_products import as_matrices, as_row_product, contracts_rows

_MOST_ROWS = 1024  # with more, copying a layer out of its stack takes next to nothing of the time
_THIN = 16


def fits_product_kernel(equation: JaxprEqn) -> bool:
    product = as_row_product(equation)
    return product is not None and product.rows <= _MOST_ROWS and _is_plain_float32(equation)


def is_thin_product(equation: JaxprEqn) -> bool:
    """As that of a classifier's last layer is. XLA is slow at it, wherever the weight lies."""
    product = as_row_product(equation)
    return product is not None and product.width < _THIN and fits_product_kernel(equation)


def fits_gradient_kernel(equation: JaxprEqn) -> bool:
    return contracts_rows(equation) and _is_plain_float32(equation)


def _is_plain_float32(equation: JaxprEqn) -> bool:
    arrays = map(shape_of, (*equation.invars, *equation.outvars))
    return all(array.dtype == jnp.float32 and array.size for array in arrays) and not has_algorithm(equation)


def multiply_by_kernel(kernels: Kernels, equation: JaxprEqn, x: jax.Array, weight: Layer) -> jax.Array:
    product = as_row_product(equation)
    assert product is not None
    sizes = [kernels.threads, product.rows, product.depth, product.width, product.is_transposed]
    shape = shape_of(equation.outvars[0]).shape
    return kernels.call("dense_product", sizes, [x, weight.stack, weight.place], [shape])[0]


def add_by_kernel(
    kernels: Kernels, equation: JaxprEqn, operands: list[jax.Array], total: Layer, kept: jax.Array, added: jax.Array
) -> Layer:
    """`kept * total + added * product`, in the total's memory."""
    left, right = as_matrices(equation, operands)
    sizes = [kernels.threads, left.shape[1], *right.shape]
    arrays = [total.stack, left, right, total.place, kept, added]
    return total._replace(stack=kernels.call("dense_gradient", sizes, arrays, [total.stack.shape], in_place=True)[0])
