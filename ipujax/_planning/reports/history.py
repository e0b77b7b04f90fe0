"""What `fit` returns."""

import os
import warnings
from array import array
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ipujax._planning.reports.display import Picture, Table

if TYPE_CHECKING:
    from matplotlib.figure import FigureBase

# Progress and the picture show these for single updates, not as an epoch's mean.
OF_LAST_UPDATE = ("learning_rate", "grad_norm")


def as_text(figure: float) -> str:
    """A count is shown whole."""
    return str(figure) if isinstance(figure, int) else f"{figure:.4g}"


class History(Picture, Mapping[str, list[Any]]):
    """`history["loss"]` has a value for each epoch that this `fit` finished; validation adds "val_loss".

    It prints as a table, plots itself in a notebook, and has `figure()` and `save(path)`. The picture adds the
    learning rate, the gradient's norm and the throughput of each update.

    Attributes:
        per_update: The same for each update, with "grad_norm" and whatever else `step` reports.
        epochs: The number of each finished epoch, counted from 1 over the trainer's life.
        dropped_rows: Rows left out because their batch did not divide into the micro-batches.

    Example:
        >>> history = trainer.fit([batch, batch], progress=False)
        >>> history["loss"], history.per_update["loss"]
        ([0.53125], [1.0, 0.0625])
    """

    def __init__(self, first_update: int, _unit: str | None = None) -> None:
        self.per_update: dict[str, list[Any]] = {"loss": []}
        self.epochs: list[int] = []
        self.dropped_rows = 0
        self._per_epoch: dict[str, list[Any]] = {"loss": []}
        self._first_update = first_update
        self._epoch_ends: list[int] = []
        self._unit = _unit  # the metric that the throughput counts, in place of rows
        # For each device call: its last update, the time of one update, and the throughput.
        self._call_ends, self._seconds, self._speeds = array("d"), array("d"), array("d")

    @property
    def seconds_per_update(self) -> float | None:
        """The median time of an update, without compilation. The first device call counts only if there is no other."""
        return float(np.median(self._seconds[1:] or self._seconds)) if self._seconds else None

    def _add_update(self, logs: Mapping[str, float | np.ndarray]) -> None:
        for name, value in logs.items():
            self.per_update.setdefault(name, []).append(value)

    def _add_call(self, updates: int, amount: float, seconds: float) -> None:
        self._seconds.append(seconds / updates)
        self._call_ends.append(self._first_update + len(self.per_update["loss"]))
        self._speeds.append(amount / seconds)

    def _add_epoch(self, epoch: int, update: int, logs: Mapping[str, float | np.ndarray]) -> None:
        self.epochs.append(epoch)
        self._epoch_ends.append(update)
        for name, value in logs.items():
            self._per_epoch.setdefault(name, []).append(value)

    def __getitem__(self, name: str) -> list[Any]:
        if name not in self._per_epoch and not self.epochs:
            raise KeyError(f"No {name!r}: this fit finished no epoch.")
        if name not in self._per_epoch:
            raise KeyError(
                f"No {name!r} for each epoch: there are {list(self)}; per_update has {list(self.per_update)}."
            )
        return self._per_epoch[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._per_epoch)

    def __len__(self) -> int:
        return len(self._per_epoch)

    def _scalars(self) -> list[str]:
        return [name for name, values in self._per_epoch.items() if np.ndim(values[0]) == 0] if self.epochs else []

    def __str__(self) -> str:
        names = self._scalars()
        rows = [[str(epoch), *(as_text(self[name][i]) for name in names)] for i, epoch in enumerate(self.epochs)]
        return str(Table("History", ["epoch", *names], rows))

    def save(self, path: str | os.PathLike[str]) -> None:
        if self.per_update["loss"]:
            super().save(path)
        else:  # a finished script that is run again must not blank its picture
            warnings.warn(
                f"This fit made no updates, so there is nothing to plot and {path} is left alone.", stacklevel=2
            )

    def _title(self) -> str:
        return "Training history"

    def _plotted(self) -> list[str]:
        metrics = [name for name in self._scalars() if name not in (self._unit, *OF_LAST_UPDATE)]
        names = dict.fromkeys(["loss", *metrics, *OF_LAST_UPDATE])
        return [name for name in names if name in self.per_update and np.ndim(self.per_update[name]) == 1]

    def _size(self) -> tuple[float, float]:
        return 7, 0.6 + 1.7 * (len(self._plotted()) + 1)

    def _draw(self, figure: "FigureBase") -> None:
        names = self._plotted()
        *axes, of_speed = figure.subplots(len(names) + 1, sharex=True)
        for axis, name in zip(axes, names, strict=True):
            values = self.per_update[name]
            axis.plot(self._first_update + 1 + np.arange(len(values)), values, alpha=0.5, lw=1, label="each update")
            for key, label in ((name, "epoch mean"), (f"val_{name}", "validation")):
                if key in self._per_epoch and name not in OF_LAST_UPDATE:
                    axis.plot(self._epoch_ends, self[key], "o-", ms=4, label=label)
            axis.set_ylabel(name, parse_math=False)
            axis.legend(frameon=False)
        of_speed.plot(self._call_ends, self._speeds, ".-", ms=2, alpha=0.5, lw=1)
        of_speed.set_ylim(bottom=0)
        of_speed.set_ylabel(f"{self._unit or 'rows'}/s", parse_math=False)
        of_speed.set_xlabel("update")
