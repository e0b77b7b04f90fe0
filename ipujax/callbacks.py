"""Hooks into `Trainer.fit`."""

import csv
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ipujax._checks import flag, one_of, whole_number
from ipujax._hosts import is_first
from ipujax._paths import local_path
from ipujax._trainer import Trainer

__all__ = ["CSVLogger", "Callback", "EarlyStopping", "TensorBoard"]

Logs = Mapping[str, Any]


class Callback:
    """Subclass it, or give any object some of these methods. Returning True stops the training.

    Updates and epochs count from 1 over the trainer's life. With `updates_per_execution` above 1,
    `on_update` runs for each update once the whole device call has ended, and so does a stop.

    To survive resuming, add `get_state()`, which returns JSON data, and `set_state(state)`.
    """

    def on_start(self, trainer: Trainer) -> bool | None:
        """Before the first update, and after any resuming."""

    def on_update(self, trainer: Trainer, update: int, logs: Logs) -> bool | None:
        """`logs` is what `step` returns, as Python numbers, without "micro_losses"."""

    def on_epoch(self, trainer: Trainer, epoch: int, logs: Logs) -> bool | None:
        """`logs` has the epoch's means and, with validation, "val_loss" and so on."""

    def on_end(self, trainer: Trainer) -> None:
        """When `fit` finishes or a callback stops it, before the last checkpoint."""

    def close(self) -> None:
        """Last of all, after an error or a signal too."""


class EarlyStopping(Callback):
    """Stops once `monitor` has not improved by more than `min_delta` for `patience` epochs in a row.

    Each `fit` counts afresh, but a resumed one carries on, and stays stopped if it had stopped.

    Args:
        mode: "min" or "max": which way is better.
        restore_best: Loads the best epoch's model when `fit` ends, which restarts any EMA. Until then it is
            only in memory, so a resumed run warns if the best epoch came before the interruption.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: str = "min",
        restore_best: bool = False,
    ) -> None:
        if not min_delta >= 0:
            raise ValueError(f"min_delta must be at least 0, got {min_delta}.")
        self._monitor, self._min_delta = monitor, min_delta
        self._patience = whole_number("patience", patience)
        self._sign = 1 if one_of("mode", mode, ("min", "max")) == "min" else -1
        self._restore_best = flag("restore_best", restore_best)
        self._model: object = None
        self.close()

    def get_state(self) -> list[float]:
        return [self._best, self._waited, self._at_best]

    def set_state(self, state: Sequence[float]) -> None:
        self._best, self._waited, self._at_best = state

    def close(self) -> None:
        self.set_state([math.inf, 0, True])

    def on_start(self, trainer: Trainer) -> bool:
        if self._best == math.inf:
            self._model = None
        elif self._restore_best and self._at_best:
            self._model = trainer.model
        return self._waited >= self._patience

    def on_update(self, trainer: Trainer, update: int, logs: Logs) -> None:
        self._at_best = False

    def on_epoch(self, trainer: Trainer, epoch: int, logs: Logs) -> bool:
        if self._monitor not in logs:
            raise ValueError(
                f"EarlyStopping monitors {self._monitor!r}, but the epoch has only {list(logs)}. Monitor one of "
                "those, or pass validation= to fit."
            )
        self._waited += 1
        if (score := self._sign * logs[self._monitor]) < self._best - self._min_delta:
            self._best, self._waited, self._at_best = float(score), 0, True
            self._model = trainer.model if self._restore_best else None
        return self._waited >= self._patience

    def on_end(self, trainer: Trainer) -> None:
        if self._restore_best and not self._at_best:
            if self._model is None:
                warnings.warn(
                    "restore_best has no model: no epoch since this run started or resumed was the best.", stacklevel=2
                )
            else:
                trainer.model, self._at_best = self._model, True
        self._model = None


class CSVLogger(Callback):
    """Appends a row to `path` for each epoch or, with `every="update"`, for each update.

    A run that resumes from before its last row logs those rows again, so the later row of a pair counts.
    """

    def __init__(self, path: str | os.PathLike[str], *, every: str = "epoch") -> None:
        self._path, self._every = local_path("CSVLogger's path", path), one_of("every", every, ("epoch", "update"))

    def on_update(self, trainer: Trainer, update: int, logs: Logs) -> None:
        if self._every == "update":
            self._append({"update": update, **_scalars(logs)})

    def on_epoch(self, trainer: Trainer, epoch: int, logs: Logs) -> None:
        if self._every == "epoch":
            self._append({"epoch": epoch, "update": trainer.updates, **_scalars(logs)})

    def _append(self, row: dict[str, float]) -> None:
        if not is_first():
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+", newline="", encoding="utf-8") as file:
            file.seek(0)
            header = next(csv.reader([file.readline()]), [])
            if header and set(header) != set(row):
                raise ValueError(
                    f"{self._path} has the columns {header}, but this run logs {list(row)}. Use another file."
                )
            file.seek(0, os.SEEK_END)
            writer = csv.DictWriter(file, header or list(row))
            if not header:
                writer.writeheader()
            writer.writerow(row)


class TensorBoard(Callback):
    """Writes "update/..." and "epoch/..." scalars, by update, to `directory`. Needs the `tensorboard` extra."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ImportError as error:
            raise ImportError("The TensorBoard callback needs tensorboardX: pip install tensorboardX") from error
        self._open = lambda: SummaryWriter(os.fspath(directory))
        self._writer: Any = None

    def on_start(self, trainer: Trainer) -> None:
        self._writer = self._open() if is_first() else None

    def on_update(self, trainer: Trainer, update: int, logs: Logs) -> None:
        self._write("update", update, logs)

    def on_epoch(self, trainer: Trainer, epoch: int, logs: Logs) -> None:
        self._write("epoch", trainer.updates, logs)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _write(self, group: str, update: int, logs: Logs) -> None:
        if self._writer is not None:
            for name, value in _scalars(logs).items():
                self._writer.add_scalar(f"{group}/{name}", value, update)


def _scalars(logs: Logs) -> dict[str, float]:
    """An array becomes one entry for each element: "recall/0", "recall/1" and so on."""
    return {
        "/".join([name, *map(str, index)]): element.item()
        for name, value in logs.items()
        for index, element in np.ndenumerate(np.asarray(value))
    }
