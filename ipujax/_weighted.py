"""Losses and metrics whose micro-batches count unequally."""

from typing import NamedTuple

from jax.typing import ArrayLike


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
