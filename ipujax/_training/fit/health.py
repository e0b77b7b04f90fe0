"""Notices training that has gone wrong, and says what to do."""

import warnings

import numpy as np

from ipujax._training.runner import Runner
from ipujax._training.totals import Logs
from ipujax.optim import DynamicScale


class Health:
    """Checks each update's figures, and the state before it is saved.

    Attributes:
        has_diverged: Whether a check has raised. Such a state must not be saved.
    """

    def __init__(self, runner: Runner, has_checkpoints: bool) -> None:
        self._store, self._scale, self._has_checkpoints = runner.store, runner.rule.loss_scale, has_checkpoints
        self.has_diverged = self._told_of_floor = False

    def check_update(self, update: int, logs: Logs) -> None:
        if logs.get("skipped"):
            at_floor = isinstance(self._scale, DynamicScale) and logs["loss_scale"] <= np.float32(self._scale.minimum)
            if at_floor and not self._told_of_floor:
                self._told_of_floor = True
                warnings.warn(
                    f"Update {update} was skipped, and the loss scale is at its minimum of {logs['loss_scale']:g}. If "
                    "skips go on, nothing is learnt: check the data for NaN, or lower DynamicScale(minimum=...).",
                    stacklevel=2,
                )
        elif not np.isfinite(logs["loss"]):
            raise self._diverged("the loss", f"at update {update}")
        elif not np.isfinite(logs["grad_norm"]) and not self._store.is_finite():
            raise self._diverged("a weight", f"at update {update}")

    def check_state(self) -> None:
        if not self._store.is_finite():
            raise self._diverged("a weight or running statistic", f"by update {self._store.updates}")

    def _diverged(self, what: str, when: str) -> FloatingPointError:
        self.has_diverged = True
        kept = " The checkpoints are from before this." if self._has_checkpoints else ""
        return FloatingPointError(
            f"Training stopped: {what} is not finite (NaN or inf) {when}.{kept} "
            "Check the data, lower the learning rate, or in float16 use Precision(loss_scale=optim.DynamicScale()). "
            "Precision(traps=('invalid', 'overflow', 'divide')) names the operation."
        )
