"""Checks the arguments of `fit` before anything trains."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import GeneratorType
from typing import Any

from ipujax._checks import whole_number
from ipujax._train.feed import check_source
from ipujax._train.inference import finite_batches
from ipujax.data import Batches

_HOOKS = ("on_start", "on_update", "on_epoch", "on_end", "close")


@dataclass(frozen=True)
class Options:
    """The arguments of `Trainer.fit`."""

    data: Any
    epochs: int
    updates_per_epoch: int | None
    max_updates: int | None
    updates_per_execution: int
    prefetch: int
    validation: Any
    checkpoint_dir: Path | None
    checkpoint_every: int | None
    keep_checkpoints: int | None
    callbacks: Sequence[Any]
    progress: bool

    def __post_init__(self) -> None:
        whole_number("prefetch", self.prefetch, minimum=0)
        whole_number("epochs", self.epochs)
        whole_number("updates_per_execution", self.updates_per_execution)
        for name in ("updates_per_epoch", "max_updates", "checkpoint_every", "keep_checkpoints"):
            if (value := getattr(self, name)) is not None:
                whole_number(name, value)
        if self.checkpoint_dir is None and (self.checkpoint_every or self.keep_checkpoints):
            raise ValueError("checkpoint_every and keep_checkpoints need somewhere to save: pass checkpoint_dir= too.")
        check_source(self.data, "data")
        if isinstance(self.data, Batches) and self.data.repeat and self.updates_per_epoch is None:
            raise ValueError("These Batches repeat for ever, so say how long an epoch is with updates_per_epoch=.")
        if self.validation is not None:
            finite_batches(self.validation, "validation")
            if isinstance(self.validation, GeneratorType) and self.epochs > 1:
                raise ValueError("validation is a generator, which would run dry after one epoch. Make it a list.")
        for callback in self.callbacks:
            if not any(hasattr(callback, hook) for hook in _HOOKS) or isinstance(callback, type):
                raise TypeError(
                    f"A callback is an object with some of the methods {', '.join(_HOOKS)}; got {callback!r}."
                )
