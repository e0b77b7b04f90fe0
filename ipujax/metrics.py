"""Metrics that are no means. `loss_fn` returns them in its dict, as in `{"errors": Sum(wrong.sum())}`.

`Sum`, `Max` and `Min` take one micro-batch's figure. They combine it element by element over the micro-batches of an
update, an epoch or an evaluation, so an array such as a confusion matrix keeps its shape.
"""

from dataclasses import dataclass
from typing import NamedTuple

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


class Weighted(NamedTuple):
    """A loss or metric given as a sum and the number of things summed, such as unpadded tokens.

    Its value over a batch, an epoch or an evaluation is the sum of the totals over the sum of the
    counts, so it does not depend on how rows fall into micro-batches. With no count at all it is 0.
    The count gets no gradient.

    Example:
        >>> def masked_loss(model, batch):
        ...     return ipujax.Weighted(model(batch["x"]).sum(where=batch["mask"]), batch["mask"].sum())
        >>> rows = {"x": np.array([[1.0], [9.0], [2.0], [6.0]]), "mask": np.array([[True], [False], [True], [True]])}
        >>> ipujax.Trainer(model, masked_loss, micro_batches=2).evaluate(rows)["loss"]
        3.0
    """

    total: ArrayLike
    count: ArrayLike  # type: ignore[assignment]  # hides tuple.count
