"""How far training has come through its epochs and its data."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ipujax._engine.update import divide


class Cursor(NamedTuple):
    """A place in a source: passes finished, batches taken from this one, and the iterator's own state."""

    passes: int = 0
    taken: int = 0
    state: Any = None


class Means:
    """Means over rows or, for `Weighted` figures, over their counts."""

    def __init__(self, sums: dict[str, Any] | None = None) -> None:
        self.sums = {name: [np.asarray(part, float) for part in pair] for name, pair in (sums or {}).items()}

    def add(self, name: str, mean: Any, count: Any) -> None:
        total, seen = self.sums.get(name, (0.0, 0.0))
        if name in self.sums and np.shape(total) != np.shape(mean):
            raise ValueError(
                f"The metric {name!r} has shape {np.shape(mean)} for one batch and {np.shape(total)} for another. "
                "Reduce it over the rows, as in `correct.mean()`."
            )
        self.sums[name] = [total + np.asarray(mean, float) * count, seen + np.asarray(count, float)]

    def result(self) -> dict[str, Any]:
        return {name: as_logged(divide(total, count)) for name, (total, count) in self.sums.items()}

    def as_json(self) -> dict[str, Any]:
        return {name: [np.asarray(part).tolist() for part in pair] for name, pair in self.sums.items()}


def as_logged(value: Any) -> Any:
    array = np.asarray(value)
    return array.item() if array.ndim == 0 else array


@dataclass
class Position:
    """Attributes:
    epochs, updates_in_epoch, means: Finished epochs, and what the unfinished one has done.
    cursor: After the last batch that was trained on.
    restored: Whether the cursor comes from a checkpoint, so that a source must be moved to it.
    first_epoch: Where the `epochs=` of a `fit` with checkpoints counts from. It is not saved, so
        that a script run again aims for the same epoch.
    """

    epochs: int = 0
    updates_in_epoch: int = 0
    updates_per_epoch: int | None = None
    means: Means = field(default_factory=Means)
    cursor: Cursor = field(default_factory=Cursor)
    restored: bool = False
    first_epoch: int = 0

    def begin_epoch(self) -> None:
        self.updates_in_epoch, self.means = 0, Means()
