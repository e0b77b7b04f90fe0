"""Optax transformations with the IPU's arithmetic. They chain, jit and work without a `Trainer`."""

from ipujax.optim._accumulate import accumulate
from ipujax.optim._adamw import adamw
from ipujax.optim._ema import ema
from ipujax.optim._loss_scale import AutomaticScale, DynamicScale, loss_scaled
from ipujax.optim._rounding import stochastic_round

__all__ = ["AutomaticScale", "DynamicScale", "accumulate", "adamw", "ema", "loss_scaled", "stochastic_round"]
