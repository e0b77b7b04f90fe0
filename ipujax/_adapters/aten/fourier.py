"""The three transforms that all of `torch.fft` decomposes into."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from ipujax._adapters.aten.calls import Call, Rule


def _scaled(x: Array, signal: Sequence[int], dim: Sequence[int], normalization: int) -> Array:
    """`normalization` is 0 for none, 1 to divide by the root of the signal's size, and 2 to divide by its size."""
    return x / math.prod(signal[axis] for axis in dim) ** (normalization / 2) if normalization else x


def _transform(x: Array, dim: Sequence[int], forward: bool) -> Array:
    """Unscaled, whichever the direction. XLA takes at most three axes at once."""
    for start in range(0, len(dim), 3):
        axes = dim[start : start + 3]
        x = jnp.fft.fftn(x, axes=axes) if forward else jnp.fft.ifftn(x, axes=axes, norm="forward")
    return x


def complex_to_complex(call: Call, self: Array, dim: Sequence[int], normalization: int, forward: bool) -> Array:
    return _scaled(_transform(self, dim, forward), self.shape, dim, normalization)


def real_to_complex(call: Call, self: Array, dim: Sequence[int], normalization: int, onesided: bool) -> Array:
    last = jnp.fft.rfft(self, axis=dim[-1]) if onesided else jnp.fft.fft(self, axis=dim[-1])
    return _scaled(_transform(last, dim[:-1], True), self.shape, dim, normalization)


def complex_to_real(call: Call, self: Array, dim: Sequence[int], normalization: int, last_dim_size: int) -> Array:
    signal = jnp.fft.irfft(_transform(self, dim[:-1], False), last_dim_size, dim[-1], norm="forward")
    return _scaled(signal, signal.shape, dim, normalization)


RULES: dict[str, Rule] = {
    "aten._fft_c2c.default": complex_to_complex,
    "aten._fft_c2r.default": complex_to_real,
    "aten._fft_r2c.default": real_to_complex,
}
