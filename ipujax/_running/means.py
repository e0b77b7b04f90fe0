"""Means over an epoch or an evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ipujax._state.figures import nonzero

Logs = dict[str, Any]  # Python numbers, or NumPy arrays for metrics with axes


class Means:
    """Means over rows or, for `Weighted` figures, over their counts."""

    def __init__(self, sums: Mapping[str, Sequence[ArrayLike]] | None = None) -> None:
        self.sums = {name: [np.asarray(part, float) for part in pair] for name, pair in (sums or {}).items()}

    def add(self, name: str, mean: ArrayLike, count: ArrayLike) -> None:
        total, seen = self.sums.get(name, (0.0, 0.0))
        if name in self.sums and np.shape(total) != np.shape(mean):
            raise ValueError(
                f"The metric {name!r} has shape {np.shape(mean)} for one batch and {np.shape(total)} for another. "
                "Reduce it over the rows, as in `correct.mean()`."
            )
        self.sums[name] = [total + np.asarray(mean, float) * np.asarray(count), seen + np.asarray(count, float)]

    def result(self) -> Logs:
        return {name: as_logged(total / nonzero(count)) for name, (total, count) in self.sums.items()}

    def as_json(self) -> dict[str, list[ArrayLike]]:
        return {name: [np.asarray(part).tolist() for part in pair] for name, pair in self.sums.items()}


def as_logged(value: ArrayLike) -> float | np.ndarray:
    array = np.asarray(value)
    return array.item() if array.ndim == 0 else array
