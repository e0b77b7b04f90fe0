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
    """The total over the micro-batches. Integers and booleans are counted exactly.

    Example:
        >>> def counting_loss(model, x):
        ...     return model(x).mean(), {"large": ipujax.metrics.Sum((x > 0).sum())}
        >>> int(ipujax.Trainer(model, counting_loss, micro_batches=2).evaluate([np.arange(4.0)[:, None]])["large"])
        3
    """

    value: ArrayLike


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Max:
    """The largest value of any micro-batch.

    Example:
        >>> def watched_loss(model, x):
        ...     return model(x).mean(), {"most": ipujax.metrics.Max(x.max())}
        >>> float(ipujax.Trainer(model, watched_loss, micro_batches=2).evaluate([np.arange(4.0)[:, None]])["most"])
        3.0
    """

    value: ArrayLike


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Min:
    """The smallest value of any micro-batch.

    Example:
        >>> def watched_loss(model, x):
        ...     return model(x).mean(), {"least": ipujax.metrics.Min(x.min())}
        >>> float(ipujax.Trainer(model, watched_loss, micro_batches=2).evaluate([np.arange(4.0)[:, None]])["least"])
        0.0
    """

    value: ArrayLike


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """A value for each row. `step` and `evaluate` join them in the batch's order, and `fit` leaves them out.

    Example:
        >>> def watched_loss(model, x):
        ...     return model(x).mean(), {"each": ipujax.metrics.Rows(model(x)[:, 0])}
        >>> ipujax.Trainer(model, watched_loss, micro_batches=2).evaluate([np.arange(4.0)[:, None]])["each"].tolist()
        [0.0, 1.0, 2.0, 3.0]
    """

    value: ArrayLike
