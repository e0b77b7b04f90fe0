"""Figures over an epoch or an evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ipujax._runtime.state.figures import Combine, nonzero

Logs = dict[str, Any]  # Python numbers, or NumPy arrays for metrics with axes


class MetricTotals:
    """Means over rows or over `Weighted` counts, and sums, maxima and minima."""

    def __init__(self) -> None:
        self._means: dict[str, tuple[np.ndarray, np.ndarray]] = {}  # a total and a count
        self._others: dict[str, np.ndarray] = {}

    def add_mean(self, name: str, mean: ArrayLike, count: ArrayLike) -> None:
        total, seen = self._means.get(name, (np.zeros(np.shape(mean)), np.zeros(())))
        _require_same_shape(name, total, mean)
        self._means[name] = total + np.asarray(mean, float) * np.asarray(count), seen + np.asarray(count, float)
        self._others.pop(name, None)

    def add(self, name: str, value: ArrayLike, combine: Combine) -> None:
        wide = widened(np.asarray(value))
        if name in self._others:
            _require_same_shape(name, self._others[name], wide)
            wide = combine.along_first_axis(np.stack([self._others[name], wide]))
        self._others[name] = wide
        self._means.pop(name, None)

    def result(self) -> Logs:
        means = {name: total / nonzero(count) for name, (total, count) in self._means.items()}
        return {name: as_logged(value) for name, value in (means | self._others).items()}

    def as_json(self) -> dict[str, list[ArrayLike]]:
        entries = self._means | {name: [value] for name, value in self._others.items()}
        return {name: [np.asarray(part).tolist() for part in parts] for name, parts in entries.items()}

    @classmethod
    def from_json(cls, record: Mapping[str, Sequence[ArrayLike]]) -> Self:
        totals = cls()
        for name, (value, *count) in record.items():
            if count:
                totals._means[name] = np.asarray(value, float), np.asarray(count[0], float)
            else:
                totals._others[name] = np.asarray(value)
        return totals


def widened(array: np.ndarray) -> np.ndarray:
    """In 64 bits, so that a long sum neither overflows nor stalls."""
    return array.astype(np.int64 if array.dtype.kind in "iu" else float)


def as_logged(value: ArrayLike) -> float | np.ndarray:
    array = np.asarray(value)
    return array.item() if array.ndim == 0 else array


def _require_same_shape(name: str, earlier: ArrayLike, value: ArrayLike) -> None:
    if np.shape(earlier) != np.shape(value):
        raise ValueError(
            f"The metric {name!r} has shape {np.shape(value)} for one batch and {np.shape(earlier)} for another. "
            "Reduce it over the rows, as in `correct.mean()`, or keep each row's with ipujax.metrics.Rows."
        )
