"""Callbacks that act when a figure stops improving."""

import math
import warnings
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from ipujax._training.fit.checkpoints import KeptModel
from ipujax._training.fit.hooks import StateIdentity
from ipujax._training.trainer import Trainer
from ipujax._util.checks import flag, one_of, whole_number
from ipujax.callbacks._base import Callback, Logs


class _Count(TypedDict):
    best: float
    waited: int  # epochs since then


class _CountAndUpdate(_Count):
    update: int | None  # of the best epoch


class _Unsaid(str):
    """A default that can be told from the same value when it is given."""


_USUAL_MODE = _Unsaid("min")


class _Monitor(Callback):
    """Counts the epochs since `monitor` last improved."""

    def __init__(self, monitor: str, patience: int, min_delta: float, mode: str) -> None:
        if not min_delta >= 0:
            raise ValueError(f"min_delta must be at least 0, got {min_delta}.")
        self._monitor, self._min_delta, self._patience = monitor, min_delta, whole_number("patience", patience)
        self._sign = 1 if one_of("mode", mode, ("min", "max")) == "min" else -1
        self._model_may_say = mode is _USUAL_MODE
        self.state_identity = StateIdentity(f"{mode} {monitor}")
        self._best, self._waited = math.inf, 0

    def close(self) -> None:
        self._best, self._waited = math.inf, 0

    def _improves(self, trainer: Trainer, logs: Logs) -> bool:
        if self._monitor not in logs or np.size(logs[self._monitor]) != 1:
            numbers = [name for name in logs if np.size(logs[name]) == 1]
            raise ValueError(
                f"{type(self).__name__} monitors {self._monitor!r}, but the epoch's single numbers are {numbers}. "
                "Monitor one of those, or pass validation= to fit."
            )
        self._waited += 1
        sign = -1 if self._model_may_say and trainer.higher_is_better(self._monitor) else self._sign
        if (score := sign * np.asarray(logs[self._monitor]).item()) < self._best - self._min_delta:
            self._best, self._waited = float(score), 0
        return not self._waited

    @property
    def _has_waited_enough(self) -> bool:
        return self._waited >= self._patience


class EarlyStopping(_Monitor):
    """Stops once `monitor` has not improved by more than `min_delta` for `patience` epochs in a row.

    Each `fit` counts afresh, but a resumed one carries on, and stays stopped if it had stopped. With a
    `checkpoint_dir`, the best epoch's checkpoint is never pruned.

    Args:
        mode: "min" or "max": which way is better. If it is not given, a Keras metric such as accuracy says so itself.
        restore_best: Loads the best epoch's model and its average when `fit` ends. Without a `checkpoint_dir`,
            a copy of them stays on the devices until then.

    Example:
        >>> stopping = ipujax.callbacks.EarlyStopping(patience=1, min_delta=0.5)
        >>> trainer.fit([batch], epochs=10, validation=[batch], callbacks=[stopping], progress=False).epochs
        [1, 2]
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: str = _USUAL_MODE,
        restore_best: bool = False,
    ) -> None:
        super().__init__(monitor, patience, min_delta, mode)
        self._restore_best = flag("restore_best", restore_best)
        self._kept, self._is_at_best = KeptModel(), False

    def get_state(self) -> _CountAndUpdate:
        return {"best": self._best, "waited": self._waited, "update": self._kept.update}

    def set_state(self, state: _CountAndUpdate | Sequence[float]) -> None:
        if isinstance(state, Sequence):  # from a checkpoint that knew only whether its own weights were the best
            self._is_at_best, state = bool(state[2]), {"best": state[0], "waited": int(state[1]), "update": None}
        self._best, self._waited, self._kept = state["best"], state["waited"], KeptModel(state["update"])

    def close(self) -> None:
        super().close()
        self._kept, self._is_at_best = KeptModel(), False

    def on_start(self, trainer: Trainer) -> bool:
        if self._is_at_best and self._best < math.inf:
            self._keep(trainer)
        return self._has_waited_enough

    def on_epoch(self, trainer: Trainer, epoch: int, logs: Logs) -> bool:
        if self._improves(trainer, logs):
            self._keep(trainer)
        return self._has_waited_enough

    def on_end(self, trainer: Trainer) -> None:
        if self._restore_best and self._kept.update != trainer.updates and not self._kept.restore(trainer):
            cause = (
                "the best epoch's checkpoint is gone" if self._best < math.inf else "no epoch has had a finite score"
            )
            warnings.warn(f"restore_best has no model, as {cause}. The last weights stay.", stacklevel=2)

    def _keep(self, trainer: Trainer) -> None:
        if not self._kept.keep(trainer, copy=False) and self._restore_best:
            self._kept.keep(trainer)


class ReduceOnPlateau(_Monitor):
    """Lowers a hyperparameter once `monitor` has not improved by more than `min_delta` for `patience` epochs in a row.

    It then waits that long again. Each `fit` counts afresh, but a resumed one carries on.

    Args:
        name: One of `trainer.hyperparameters`.
        factor: What it is multiplied by: more than 0, and less than 1.
        minimum: It is not lowered past this. A negative value, such as a step size for descent, shrinks towards
            `-minimum` instead.
        mode: "min" or "max": which way is better. If it is not given, a Keras metric such as accuracy says so itself.

    Example:
        >>> lowering = ipujax.callbacks.ReduceOnPlateau("loss", patience=1, min_delta=0.5)
        >>> trainer.fit([batch], epochs=4, callbacks=[lowering], progress=False).per_update["learning_rate"]
        [0.25, 0.25, 0.25, 0.125]
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        name: str = "learning_rate",
        factor: float = 0.5,
        patience: int = 2,
        minimum: float = 0.0,
        min_delta: float = 0.0,
        mode: str = _USUAL_MODE,
    ) -> None:
        super().__init__(monitor, patience, min_delta, mode)
        if not 0 < factor < 1:
            raise ValueError(f"factor must be more than 0 and less than 1, got {factor}.")
        if not minimum >= 0:
            raise ValueError(f"minimum must be at least 0, got {minimum}.")
        self._name, self._factor, self._minimum = name, factor, minimum
        self.state_identity = StateIdentity(f"{mode} {monitor}, {name}")

    def get_state(self) -> _Count:
        return {"best": self._best, "waited": self._waited}

    def set_state(self, state: _Count) -> None:
        self._best, self._waited = state["best"], state["waited"]

    def on_start(self, trainer: Trainer) -> None:
        try:
            trainer.hyperparameters[self._name] = value = trainer.hyperparameters[self._name]  # is it assignable?
        except (KeyError, ValueError) as error:
            raise ValueError(f"ReduceOnPlateau has nothing to lower. {error.args[0]}") from None
        if np.asarray(value).dtype.kind != "f":
            raise ValueError(
                f"ReduceOnPlateau cannot lower {self._name!r}, which holds whole numbers. Give it to "
                "inject_hyperparams with a decimal point, as in 1.0."
            )

    def on_epoch(self, trainer: Trainer, epoch: int, logs: Logs) -> None:
        if not self._improves(trainer, logs) and self._has_waited_enough:
            value = trainer.hyperparameters[self._name]
            size = np.clip(self._minimum, np.abs(value) * self._factor, np.abs(value))
            trainer.hyperparameters[self._name] = np.copysign(size, value)
            self._waited = 0
