"""Layers."""

from ipujax.nn._attention import attention
from ipujax.nn._cross_entropy import linear_cross_entropy
from ipujax.nn._lstm import LSTM

__all__ = ["LSTM", "attention", "linear_cross_entropy"]
