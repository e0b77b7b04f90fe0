"""Rounds the operands and results of matmuls and convolutions to `Precision.compute`."""

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._graph.equations import PRODUCTS, Atom, FlatJaxpr, bind, shape_of
from ipujax._precision import Precision
from ipujax._rewrites.partials import convolve_in_half, multiply_in_half
from ipujax._rewrites.walk import replace_operations
from ipujax.optim._rounding import keep_rounding


def apply_precision(flat: FlatJaxpr, precision: Precision) -> FlatJaxpr:
    if precision.compute == "float32":
        return flat
    return replace_operations(flat, _multiplies_floats, lambda: _RoundedProducts(precision))


def _multiplies_floats(equation: JaxprEqn) -> bool:
    return equation.primitive in PRODUCTS and all(
        jnp.issubdtype(shape_of(atom).dtype, jnp.floating) for atom in equation.invars
    )


class _RoundedProducts:
    def __init__(self, precision: Precision) -> None:
        self._dtype, self._half_partials = jnp.dtype(precision.compute), precision.partials == "float16"
        self._casts: dict[Var, jax.Array] = {}  # shared by both passes, so that the narrow copy is the one stashed

    def __call__(self, equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array:
        lhs, rhs = map(self._narrow, equation.invars, operands)
        if self._half_partials:
            is_dot = equation.primitive is primitives.dot_general_p
            product = (multiply_in_half if is_dot else convolve_in_half)(lhs, rhs, equation.params)
        else:
            (product,) = bind(equation, [lhs, rhs], preferred_element_type=self._dtype, precision=None)
        return keep_rounding(product.astype(shape_of(equation.outvars[0]).dtype), self._dtype)

    def _narrow(self, atom: Atom, value: jax.Array) -> jax.Array:
        if isinstance(atom, Var) and atom in self._casts:
            return self._casts[atom]
        narrow = keep_rounding(jnp.asarray(value), self._dtype).astype(self._dtype)
        if isinstance(atom, Var):
            self._casts[atom] = narrow
        return narrow
