"""Metrics that are no means. `loss_fn` returns them in its dict, as in `{"errors": Sum(wrong.sum())}`.

`Sum`, `Max` and `Min` take one micro-batch's figure. They combine it element by element over the micro-batches of an
update, an epoch or an evaluation, so an array such as a confusion matrix keeps its shape.
"""

from dataclasses import dataclass

import jax
from jax.typing import ArrayLike

__all__ = ["Max", "Min", "Rows", "Sum"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sum:
    """The total over the micro-batches. Integers and booleans are counted exactly."""

    value: ArrayLike


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Max:
    """The largest value of any micro-batch."""

    value: ArrayLike


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Min:
    """The smallest value of any micro-batch."""

    value: ArrayLike


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """A value for each row. `step` and `evaluate` join them in the batch's order, and `fit` leaves them out."""

    value: ArrayLike
