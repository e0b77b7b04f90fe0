"""Hooks into `Trainer.fit`."""

from ipujax.callbacks._base import Callback
from ipujax.callbacks._base import Logs as Logs
from ipujax.callbacks._csv import CSVLogger
from ipujax.callbacks._monitors import EarlyStopping, ReduceOnPlateau
from ipujax.callbacks._tensorboard import TensorBoard

__all__ = ["CSVLogger", "Callback", "EarlyStopping", "ReduceOnPlateau", "TensorBoard"]
