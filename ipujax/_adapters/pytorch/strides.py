"""Reads and writes a view of a tensor, knowing only how both lie in memory."""

from dataclasses import dataclass
from math import prod
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import torch


@dataclass(frozen=True)
class Strides:
    """Where a tensor's elements are in its storage."""

    shape: tuple[int, ...]
    steps: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def order(self) -> list[int]:
        """The axes, from the outermost in memory."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.steps[axis])

    @property
    def is_dense(self) -> bool:
        """Whether its elements lie side by side, each in a place of its own."""
        sizes = [self.shape[axis] for axis in self.order]
        return all(self.shape[a] <= 1 or self.steps[a] == prod(sizes[i + 1 :]) for i, a in enumerate(self.order))

    def covers(self, other: "Strides") -> bool:
        return self.is_dense and self.offset == other.offset and prod(self.shape) == prod(other.shape)

    def flattened(self, array: jax.Array) -> jax.Array:
        return array.transpose(self.order).ravel()

    def unflattened(self, flat: jax.Array) -> jax.Array:
        return flat.reshape([self.shape[axis] for axis in self.order]).transpose(np.argsort(self.order).tolist())

    def places_in(self, whole: "Strides") -> jax.Array:
        indices = jnp.indices(self.shape, sparse=True)
        start = jnp.full(self.shape, self.offset - whole.offset)
        return sum((index * step for index, step in zip(indices, self.steps, strict=True)), start)


def read_view(array: jax.Array, whole: Strides, view: Strides) -> jax.Array:
    """`array` lies as `whole`, which is dense."""
    flat = whole.flattened(array)
    return view.unflattened(flat) if view.covers(whole) else flat[view.places_in(whole)]


def write_view(array: jax.Array, whole: Strides, view: Strides, new: jax.Array) -> jax.Array:
    if view.covers(whole):
        return whole.unflattened(view.flattened(new))
    return whole.unflattened(whole.flattened(array).at[view.places_in(whole)].set(new))
