"""Hooks into `Trainer.fit`."""

from ipujax.callbacks._base import Callback
from ipujax.callbacks._base import Logs as Logs
from ipujax.callbacks._loggers import CSVLogger, TensorBoard
from ipujax.callbacks._monitors import EarlyStopping, ReduceOnPlateau

__all__ = ["CSVLogger", "Callback", "EarlyStopping", "ReduceOnPlateau", "TensorBoard"]
