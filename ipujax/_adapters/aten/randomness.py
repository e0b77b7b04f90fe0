"""Dropout and random draws. They have PyTorch's distributions, but JAX's numbers."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax, random

from ipujax._adapters.aten.calls import Call, Rule
from ipujax._adapters.aten.operands import Operand, cast, cast_exactly, nan_unless, wide, widen


def drop(call: Call, x: Array, rate: float) -> tuple[Array, Array]:
    """`x` after dropout, and which elements were kept."""
    if rate in (0, 1):
        return x * 0 if rate else x, jnp.full(x.shape, not rate)
    kept = random.bernoulli(call.next_key(), 1 - rate, x.shape)
    return jnp.where(kept, cast(widen(x) * (1 / (1 - rate)), x.dtype), 0), kept


def native_dropout(call: Call, input: Array, p: float, train: bool | None) -> tuple[Array, Array]:
    return drop(call, input, 0 if train is False else p)


def _uniform(call: Call) -> Array:
    """In [0, 1), with at least float32's resolution."""
    return random.uniform(call.next_key(), call.shape, jnp.result_type(call.dtype, jnp.float32))


def uniform(call: Call, self: Array | None = None, from_: float = 0.0, to: float = 1.0) -> Array:
    # Drawn in the result's type, since rounding to it could reach the upper end.
    return random.uniform(call.next_key(), call.shape, call.dtype, from_, to)


def normal(call: Call, mean: Operand = 0.0, std: Operand = 1.0, size: Sequence[int] = ()) -> Array:
    """No gradient reaches the mean or the deviation, as in `torch.normal`."""
    return lax.stop_gradient(random.normal(call.next_key(), call.shape, wide(call.dtype)) * std + mean)


def bernoulli(call: Call, self: Array, p: Operand = 0.5) -> Array:
    return nan_unless(jnp.asarray((p >= 0) & (p <= 1)), cast(_uniform(call) < p, call.dtype))


def integers(call: Call, low: int, high: int) -> Array:
    dtype = jnp.result_type(int)
    return random.randint(call.next_key(), call.shape, cast_exactly(low, dtype), cast_exactly(high, dtype), dtype)


def exponential(call: Call, self: Array, lambd: float = 1.0) -> Array:
    # Never zero, whose logarithm `gumbel_softmax` would take.
    return jnp.maximum(-jnp.log1p(-_uniform(call)) / lambd, jnp.finfo(call.dtype).tiny)


def cauchy(call: Call, self: Array, median: float = 0.0, sigma: float = 1.0) -> Array:
    return median + sigma * jnp.tan(math.pi * (_uniform(call) - 0.5))


def geometric(call: Call, self: Array, p: float) -> Array:
    return random.geometric(call.next_key(), p, call.shape)


def multinomial(call: Call, self: Array, num_samples: int, replacement: bool = False) -> Array:
    logits = jnp.log(widen(lax.stop_gradient(self)))
    if replacement:
        drawn = random.categorical(call.next_key(), logits[..., None, :], shape=call.shape)
    else:
        drawn = lax.top_k(logits + random.gumbel(call.next_key(), logits.shape, logits.dtype), num_samples)[1]
    return nan_unless(jnp.all(self >= 0, -1, keepdims=True) & jnp.any(self > 0, -1, keepdims=True), drawn)


def rrelu(
    call: Call,
    self: Array,
    noise: Array,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: None = None,
) -> tuple[Array, Array]:
    """A leaky ReLU with random slopes, which are its second result."""
    slopes = jnp.where(self > 0, 1, uniform(call, self, lower, upper) if training else (lower + upper) / 2)
    return self * slopes, slopes if training else noise


def dirichlet(call: Call, self: Array, generator: None = None) -> Array:
    return random.dirichlet(call.next_key(), widen(lax.stop_gradient(self)))


RULES: dict[str, Rule] = {
    "aten._sample_dirichlet.default": dirichlet,
    "aten._standard_gamma.default": lambda call, self, generator=None: random.gamma(call.next_key(), widen(self)),
    "aten.bernoulli.Tensor": bernoulli,
    "aten.bernoulli.default": lambda call, self: bernoulli(call, self, self),
    "aten.bernoulli.p": bernoulli,
    "aten.cauchy.default": cauchy,
    "aten.exponential.default": exponential,
    "aten.geometric.default": geometric,
    "aten.log_normal.default": lambda call, self, mean=1.0, std=2.0: jnp.exp(normal(call, mean, std)),
    "aten.multinomial.default": multinomial,
    "aten.native_dropout.default": native_dropout,
    "aten.normal.Tensor_Tensor": normal,
    "aten.normal.Tensor_float": normal,
    "aten.normal.float_Tensor": normal,
    "aten.normal.float_float": normal,
    "aten.normal_functional.default": lambda call, self, mean=0.0, std=1.0: normal(call, mean, std),
    "aten.poisson.default": lambda call, self, generator=None: random.poisson(call.next_key(), lax.stop_gradient(self)),
    "aten.rand.default": lambda call, size: uniform(call),
    "aten.rand_like.default": uniform,
    "aten.randint.default": lambda call, high, size: integers(call, 0, high),
    "aten.randint.low": lambda call, low, high, size: integers(call, low, high),
    "aten.randint_like.default": lambda call, self, high: integers(call, 0, high),
    "aten.randint_like.low_dtype": lambda call, self, low, high: integers(call, low, high),
    "aten.randn.default": lambda call, size: normal(call),
    "aten.randn_like.default": lambda call, self: normal(call),
    "aten.random.to": lambda call, self, to: integers(call, 0, to),
    "aten.randperm.default": lambda call, n: random.permutation(call.next_key(), n),
    "aten.rrelu_with_noise_functional.default": rrelu,
    "aten.uniform.default": uniform,
}
