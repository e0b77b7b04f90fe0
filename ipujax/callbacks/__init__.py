"""Hooks into `Trainer.fit`."""

from ipujax._training.fit.checkpoints import KeptModel
from ipujax._training.fit.hooks import StateIdentity
from ipujax.callbacks._base import Callback
from ipujax.callbacks._base import Logs as Logs
from ipujax.callbacks._csv import CSVLogger
from ipujax.callbacks._monitors import EarlyStopping, ReduceOnPlateau
from ipujax.callbacks._tensorboard import TensorBoard

__all__ = ["CSVLogger", "Callback", "EarlyStopping", "KeptModel", "ReduceOnPlateau", "StateIdentity", "TensorBoard"]
