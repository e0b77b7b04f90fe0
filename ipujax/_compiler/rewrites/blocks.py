"""For `x @ w.T`, a CPU first transposes all of w, in memory that no plan shows. This takes a large w in blocks."""

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, primitives

from ipujax._compiler.tracing.equations import bind, bytes_of, shape_of

_MUCH_BYTES = 32 * 2**20  # the system maps anything larger anew, page by page, for every call
_BLOCK_BYTES = 4 * 2**20


def transposes_much(equation: JaxprEqn) -> bool:
    """As a language model's head does, with a weight in PyTorch's order or one that is tied to its embedding."""
    if equation.primitive is not primitives.dot_general_p:
        return False
    ((_, contracted), (batched, _)), weight = equation.params["dimension_numbers"], shape_of(equation.invars[1])
    return weight.ndim == 2 and tuple(contracted) == (1,) and not batched and bytes_of([weight]) > _MUCH_BYTES


def multiply_in_blocks(equation: JaxprEqn, operands: list[jax.Array]) -> jax.Array:
    (x, weight), result = operands, shape_of(equation.outvars[0])
    rows = min(len(weight), max(256, _BLOCK_BYTES * len(weight) // weight.nbytes))

    def multiply_block(index: jax.Array, product: jax.Array) -> jax.Array:
        # The last block overlaps the one before, since both slices are moved back until they fit.
        [block] = bind(equation, [x, jax.lax.dynamic_slice_in_dim(weight, index * rows, rows)], out_sharding=None)
        return jax.lax.dynamic_update_slice_in_dim(product, block, index * rows, -1)

    return jax.lax.fori_loop(0, -(-len(weight) // rows), multiply_block, jnp.zeros(result.shape, result.dtype))
