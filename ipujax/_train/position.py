"""How far training has come through its epochs and its data."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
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
    """Where training stands. Checkpoints hold the fields down to `fits`.

    Attributes:
        epochs, updates_in_epoch, means: Finished epochs, and what the unfinished one has done.
        cursor: After the last batch that was trained on.
        fits: An entry for each call of `fit` so far; `next_fit` is the one that the next call takes up.
        source: The data that the cursor is about. With `restored`, it is whatever comes next.
        directory, directories: The last `fit`'s checkpoint folder, and all that hold this run.
        chosen_from: The folder of a checkpoint that the user restored by name.
    """

    epochs: int = 0
    updates_in_epoch: int = 0
    updates_per_epoch: int | None = None
    means: Means = field(default_factory=Means)
    cursor: Cursor = field(default_factory=Cursor)
    fits: list[dict[str, Any]] = field(default_factory=list)
    next_fit: int = 0
    source: Any = None
    restored: bool = False
    directory: Path | None = None
    directories: frozenset[Path] = frozenset()
    chosen_from: Path | None = None

    def copy(self) -> "Position":
        return replace(self, means=Means(self.means.as_json()), fits=deepcopy(self.fits))

    def begin_epoch(self) -> None:
        self.updates_in_epoch, self.means = 0, Means()
