"""Hands the passes of `ipujax.nn._passes` to their kernels."""

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ipujax._compiler.fusible import fusible_p
from ipujax._compiler.kernels.library import Kernels
from ipujax._compiler.tracing.equations import has_algorithm, is_product, nested, shape_of


def fits_lstm_kernel(equation: JaxprEqn) -> bool:
    """It must be float32 throughout, which it no longer is once `Precision.compute` has rounded its products."""
    if equation.primitive is not fusible_p or not all(shape_of(atom).size for atom in equation.invars):
        return False
    products = list(filter(is_product, nested(equation)))
    arrays = [*equation.invars, *(atom for product in products for atom in product.invars)]
    return all(shape_of(atom).dtype == jnp.float32 for atom in arrays) and not any(map(has_algorithm, products))


def run_lstm_kernel(kernels: Kernels, equation: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
    name, given = equation.params["kernel"], equation.params["operand_tree"].unflatten(operands)
    wanted = equation.params["result_tree"].unflatten([shape_of(var) for var in equation.outvars])
    first = given if name == "lstm_forward" else given[0]
    sizes = [*first.steps.shape, len(first.recurrent)]
    if name == "lstm_backward":
        sizes.append(0 if wanted.steps is None else len(first.kernel))
    arrays = jax.tree.leaves(given, is_leaf=lambda array: array is None)
    return kernels.call(name, sizes, arrays, [None if result is None else result.shape for result in wanted])
