"""One layer of a stacked array, as a place rather than a copy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Layer(NamedTuple):
    stack: jax.Array
    number: jax.Array  # an int32

    @staticmethod
    def only(array: jax.Array) -> "Layer":
        """Any array is the one layer of a stack."""
        return Layer(array[None], jnp.int32(0))

    def inner(self, number: jax.Array) -> "Layer":
        """If this layer is itself a stack, one of its layers."""
        return Layer(jax.lax.collapse(self.stack, 0, 2), self.number * self.stack.shape[1] + number)

    def read(self) -> jax.Array:
        if len(self.stack) == 1:
            return self.stack[0]
        return jax.lax.dynamic_index_in_dim(self.stack, self.number, 0, False, allow_negative_indices=False)

    def written(self, array: jax.Array) -> "Layer":
        if len(self.stack) == 1:
            return Layer.only(array)
        stack = jax.lax.dynamic_update_index_in_dim(self.stack, array, self.number, 0, allow_negative_indices=False)
        return self._replace(stack=stack)
