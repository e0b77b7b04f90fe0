"""Hands a dense layer's weight gradient to the kernel that adds it to its total."""

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ipujax._compiler.kernels.library import Kernels
from ipujax._compiler.tracing.equations import shape_of
from ipujax._compiler.tracing.row_products import as_matrices, contracts_rows


def fits_dense_kernel(equation: JaxprEqn, total: jax.ShapeDtypeStruct) -> bool:
    arrays = [total, *map(shape_of, (*equation.invars, *equation.outvars))]
    return (
        contracts_rows(equation)
        and all(array.dtype == jnp.float32 and array.size for array in arrays)
        and isinstance(equation.params["precision"], tuple | None)
    )


def add_by_dense_kernel(
    kernels: Kernels, equation: JaxprEqn, operands: list[jax.Array], total: jax.Array, kept: jax.Array, added: jax.Array
) -> jax.Array:
    """`kept * total + added * product`, in the total's memory."""
    left, right = as_matrices(equation, operands)
    sizes = [*left.shape, right.shape[1], kernels.threads]
    [new] = kernels.call("dense_gradient", sizes, [total, left, right, kept, added], [total.shape], in_place=True)
    return new
