"""One layer of a stacked array, as a place rather than a copy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Layer(NamedTuple):
    """`stack[numbers]`. With no numbers that is a whole array, and with several it is in a stack of stacks.

    The stack is never reshaped, since XLA would then copy it for a kernel that writes to it.
    """

    stack: jax.Array
    numbers: tuple[jax.Array, ...] = ()

    def inner(self, number: jax.Array) -> "Layer":
        """If this layer is itself a stack, one of its layers."""
        return Layer(self.stack, (*self.numbers, number))

    @property
    def place(self) -> jax.Array:
        """Its number, if all the stack's layers are counted in order."""
        place = jnp.int32(0)
        for number, length in zip(self.numbers, self.stack.shape, strict=False):
            place = place * length + number
        return place

    def read(self) -> jax.Array:
        if not (axes := tuple(range(len(self.numbers)))):
            return self.stack
        sizes = [1 if axis in axes else length for axis, length in enumerate(self.stack.shape)]
        return jax.lax.dynamic_slice(self.stack, self._corner, sizes, allow_negative_indices=False).squeeze(axes)

    def written(self, array: jax.Array) -> "Layer":
        if not self.numbers:
            return Layer(array)
        array = jnp.expand_dims(array, range(len(self.numbers)))
        stack = jax.lax.dynamic_update_slice(self.stack, array, self._corner, allow_negative_indices=False)
        return Layer(stack, self.numbers)

    @property
    def _corner(self) -> list[jax.Array]:
        return [*self.numbers, *[jnp.int32(0)] * (self.stack.ndim - len(self.numbers))]
