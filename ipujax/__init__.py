"""Pipeline training for JAX and Flax, modelled on Graphcore's IPU software.

Each example in the docstrings goes on from this one:

    >>> from pathlib import Path
    >>> import ipujax, jax, jax.numpy as jnp, numpy as np, optax
    >>> from flax import nnx
    >>> ipujax.configure(ipus=2)
    >>> def loss_fn(model, x):
    ...     return (model(x) ** 2).mean()
    >>> model, batch = ipujax.models.TwoDense(), np.ones((4, 1))  # two stages, each with a weight of 1
    >>> optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate=0.25)
    >>> trainer = ipujax.Trainer(model, loss_fn, optimizer, micro_batches=2)
"""

from ipujax import callbacks, data, metrics, models, nn, optim, schedules
from ipujax._compiler.gathering import whole_batch
from ipujax._compiler.marks import checkpoint, scan, stage
from ipujax._compiler.precision import Precision
from ipujax._planning.gpus import describe_gpus
from ipujax._planning.layout import Layout
from ipujax._planning.reports.history import History
from ipujax._planning.reports.memory import Memory
from ipujax._planning.reports.plan import Plan, Stages, StageSummary
from ipujax._planning.reports.profile import Profile
from ipujax._planning.reports.timeline import Timeline
from ipujax._training.trainer import Trainer
from ipujax._util.devices import configure
from ipujax.metrics import Weighted

__all__ = [
    "History",
    "Layout",
    "Memory",
    "Plan",
    "Precision",
    "Profile",
    "StageSummary",
    "Stages",
    "Timeline",
    "Trainer",
    "Weighted",
    "callbacks",
    "checkpoint",
    "configure",
    "data",
    "describe_gpus",
    "metrics",
    "models",
    "nn",
    "optim",
    "scan",
    "schedules",
    "stage",
    "whole_batch",
]
