"""Layers."""

from ipujax.nn._lstm import LSTM

__all__ = ["LSTM"]
