"""Checks the arguments of `fit` before anything trains."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import GeneratorType

from ipujax._training.batch import check_source
from ipujax._training.inference import finite_batches
from ipujax._util.checks import MOST_READ_AHEAD, flag, whole_number
from ipujax.data import Batches

_HOOKS = ("on_start", "on_update", "on_epoch", "on_end", "close")


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `Trainer.fit`."""

    data: Iterable[object]
    epochs: int
    updates_per_epoch: int | None
    max_updates: int | None
    updates_per_execution: int
    prefetch: int
    validation: Iterable[object] | None
    checkpoint_dir: Path | None
    checkpoint_every: int | None
    keep_checkpoints: int | None
    checkpoint_frozen: bool
    callbacks: Sequence[object]
    progress: bool
    throughput: str | None

    def __post_init__(self) -> None:
        whole_number("prefetch", self.prefetch, 0, MOST_READ_AHEAD)
        flag("progress", self.progress)
        if not isinstance(self.throughput, str | None):
            raise TypeError(f'throughput is the name of a metric, such as "tokens"; got {self.throughput!r}.')
        whole_number("epochs", self.epochs)
        whole_number("updates_per_execution", self.updates_per_execution)
        for name in ("updates_per_epoch", "max_updates", "checkpoint_every", "keep_checkpoints"):
            if (value := getattr(self, name)) is not None:
                whole_number(name, value)
        if self.checkpoint_dir is None and (self.checkpoint_every or self.keep_checkpoints):
            raise ValueError("checkpoint_every and keep_checkpoints need somewhere to save: pass checkpoint_dir= too.")
        if not flag("checkpoint_frozen", self.checkpoint_frozen) and self.checkpoint_dir is None:
            raise ValueError("checkpoint_frozen=False needs somewhere to save: pass checkpoint_dir= too.")
        check_source(self.data, "data")
        if isinstance(self.data, Batches) and self.data.repeat and self.updates_per_epoch is None:
            raise ValueError("These Batches repeat for ever, so say how long an epoch is with updates_per_epoch=.")
        if self.validation is not None:
            finite_batches(self.validation, "validation")
            if isinstance(self.validation, GeneratorType) and self.epochs > 1:
                raise ValueError("validation is a generator, which would run dry after one epoch. Make it a list.")
        for callback in self.callbacks:
            if not any(hasattr(callback, hook) for hook in _HOOKS) or isinstance(callback, type):
                if hasattr(callback, "on_epoch_end"):
                    raise TypeError(
                        f"{type(callback).__name__} is a callback for Keras's fit. Use EarlyStopping, ReduceOnPlateau, "
                        "CSVLogger or TensorBoard from ipujax.callbacks, or subclass its Callback. For "
                        "ModelCheckpoint, pass checkpoint_dir=."
                    )
                raise TypeError(
                    f"A callback is an object with some of the methods {', '.join(_HOOKS)}; got {callback!r}."
                )
