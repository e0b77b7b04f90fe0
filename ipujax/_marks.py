"""Marks that a model leaves in its traced program. They compute nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

from ipujax._checks import whole_number
from ipujax._limits import MOST_DEVICES

Tree = TypeVar("Tree")

STAGE_SCOPE = "ipujax_stage_"
STAGE_ENTRY = "ipujax_stage_entry"
CHECKPOINT = "ipujax_checkpoint"
SEGMENTS_SCOPE = "ipujax_segments"


@contextmanager
def stage(index: int) -> Iterator[None]:
    """Puts the operations inside the `with` block in pipeline stage `index`.

    Unmarked operations stay in the stage before them. Outside a `Trainer` the mark does nothing.

    Example:
        >>> def staged_loss(model, x):
        ...     with ipujax.stage(0):
        ...         hidden = model.first(x)
        ...     with ipujax.stage(1):
        ...         return model.second(hidden).mean()
        >>> len(ipujax.Trainer(model, staged_loss, optax.sgd(0.1)).plan(batch).stages)
        2
    """
    with jax.named_scope(f"{STAGE_SCOPE}{whole_number('A stage number', index, 0, MOST_DEVICES - 1)}"):
        checkpoint_name(0, STAGE_ENTRY)  # so that a stage without operations still exists
        yield


def checkpoint(values: Tree) -> Tree:
    """Returns `values`, any pytree, marked as kept for the backward pass.

    A stage with marks keeps its inputs and the marked values, and rebuilds everything else one
    stretch at a time. Outside a `Trainer` the mark does nothing.

    Example:
        >>> def thrifty_loss(model, x):
        ...     return model.second(ipujax.checkpoint(model.first(x))).mean()
        >>> float(ipujax.Trainer(model, thrifty_loss, optax.sgd(0.1)).step(batch)["loss"])
        1.0
    """
    return jax.tree.map(lambda leaf: checkpoint_name(leaf, CHECKPOINT) if isinstance(leaf, jax.Array) else leaf, values)
