"""Pipeline training for JAX and Flax, modelled on Graphcore's IPU software."""

from ipujax import callbacks, data, models, nn, optim
from ipujax._devices import configure
from ipujax._layout import Layout
from ipujax._marks import checkpoint, stage
from ipujax._precision import Precision
from ipujax._scan import scan
from ipujax._train.trainer import Trainer
from ipujax._weighted import Weighted

__all__ = [
    "Layout",
    "Precision",
    "Trainer",
    "Weighted",
    "callbacks",
    "checkpoint",
    "configure",
    "data",
    "models",
    "nn",
    "optim",
    "scan",
    "stage",
]
