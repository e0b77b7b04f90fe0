"""The hooks that `Trainer.fit` calls."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ipujax._training.trainer import Trainer

Logs = Mapping[str, Any]


class Callback:
    """What `fit` calls as it goes. Subclass it, or give any object some of these methods.

    Returning True stops the training. Updates and epochs count from 1 over the trainer's life. With
    `updates_per_execution` above 1, `on_update` runs for each update once the whole device call has ended, and so
    does a stop.

    To survive resuming, add `get_state()`, which returns JSON data, and `set_state(state)`. A hook that
    raises is called again when the run is resumed, with the state from before it. See also `StateIdentity`
    and `KeptModel`.

    Example:
        >>> class StopWhenGood(ipujax.callbacks.Callback):
        ...     def on_update(self, trainer, update, logs):
        ...         return bool(logs["loss"] < 0.1)
        >>> trainer.fit([batch] * 10, callbacks=[StopWhenGood()], progress=False).per_update["loss"]
        [1.0, 0.0625]
    """

    def on_start(self, trainer: Trainer) -> bool | None:
        """Before the first update, and after any resuming."""

    def on_update(self, trainer: Trainer, update: int, logs: Logs) -> bool | None:
        """`logs` is what `step` returns, as Python numbers, without "micro_losses" and `Rows`."""

    def on_epoch(self, trainer: Trainer, epoch: int, logs: Logs) -> bool | None:
        """`logs` has the epoch's figures and, with validation, "val_loss" and so on."""

    def on_end(self, trainer: Trainer) -> None:
        """When `fit` finishes or a callback stops it, before the last checkpoint."""

    def close(self) -> None:
        """Last of all, after an error or a signal too."""


def as_scalars(logs: Logs) -> dict[str, float]:
    """An array becomes one entry for each element: "recall/0", "recall/1" and so on."""
    return {
        "/".join([name, *map(str, index)]): element.item()
        for name, value in logs.items()
        for index, element in np.ndenumerate(np.asarray(value))
    }
