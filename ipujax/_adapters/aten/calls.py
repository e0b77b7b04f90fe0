"""What a rule is.

A rule is a function of a `Call` and then of the operation's own arguments, which are named as in its ATen schema.
PyTorch has already checked the arguments and worked out each result's shape and type, so a rule repeats neither.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

Like = jax.ShapeDtypeStruct | Sequence[jax.ShapeDtypeStruct | None]
Results = jax.Array | Sequence[jax.Array | None]
Rule = Callable[..., Results]


class UnsupportedArguments(Exception):
    """An operation has a rule, but not for these arguments."""


class Call(NamedTuple):
    """One use of an operation: the shapes and types of its results, and a source of random keys."""

    results: Sequence[jax.ShapeDtypeStruct | None]
    next_key: Callable[[], jax.Array]

    def result(self, position: int) -> jax.ShapeDtypeStruct:
        result = self.results[position]
        assert result is not None
        return result

    @property
    def shape(self) -> tuple[int, ...]:
        """The first result's."""
        return self.result(0).shape

    @property
    def dtype(self) -> np.dtype:
        """The first result's."""
        return self.result(0).dtype
