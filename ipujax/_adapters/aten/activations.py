"""Activation functions and softmax. Each has PyTorch's gradient at its corners, and a finite one far from them."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipujax._adapters.aten.calls import Call, Rule
from ipujax._adapters.aten.operands import Scalar, axes_of, cast, widen


def gelu(call: Call, self: Array, *, approximate: str = "none") -> Array:
    x = widen(self)
    return jax.nn.gelu(x) if approximate == "tanh" else 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


def silu(call: Call, self: Array) -> Array:
    x = widen(self)
    return x * lax.logistic(x)


def mish(call: Call, self: Array) -> Array:
    x = widen(self)
    return x * lax.tanh(jax.nn.softplus(x))


def elu(call: Call, self: Array, alpha: Scalar = 1, scale: Scalar = 1, input_scale: Scalar = 1) -> Array:
    x = widen(self)
    return jnp.where(x > 0, x * scale, lax.expm1(jnp.where(x > 0, 0, x) * input_scale) * (alpha * scale))


def celu(call: Call, self: Array, alpha: Scalar = 1.0) -> Array:
    return elu(call, self, alpha, 1, 1 / alpha)


def leaky_relu(call: Call, self: Array, negative_slope: Scalar = 0.01) -> Array:
    return jnp.where(self > 0, self, widen(self) * negative_slope)


def hardtanh(call: Call, self: Array, min_val: Scalar = -1, max_val: Scalar = 1) -> Array:
    low, high = cast(min_val, self.dtype), cast(max_val, self.dtype)
    return jnp.where(self <= low, low, jnp.where(self >= high, high, self))


def hardsigmoid(call: Call, self: Array) -> Array:
    return (hardtanh(call, widen(self), -3, 3) + 3) / 6


def softplus(call: Call, self: Array, beta: Scalar = 1, threshold: Scalar = 20) -> Array:
    x = widen(self)
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


def threshold(call: Call, self: Array, threshold: Scalar, value: Scalar) -> Array:
    return jnp.where(self <= threshold, cast(value, self.dtype), self)


def _less_largest(x: Array, axes: tuple[int, ...]) -> Array:
    return x - jnp.max(lax.stop_gradient(x), axes, keepdims=True, initial=-np.inf)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def probabilities(x: Array, axes: tuple[int, ...], masked: bool) -> Array:
    """Softmax, which keeps only its result for the backward pass. If `masked`, a row that is all -inf gives zeros."""
    largest = jnp.max(x, axes, keepdims=True, initial=jnp.finfo(x.dtype).min if masked else -np.inf)
    powers = lax.exp(x - largest)
    total = jnp.sum(powers, axes, keepdims=True)
    return powers / (jnp.maximum(total, 1) if masked else total)  # any other row's total is at least one


@probabilities.defjvp
def _probabilities_tangent(
    axes: tuple[int, ...], masked: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    result = probabilities(primals[0], axes, masked)
    return result, result * (tangents[0] - jnp.sum(result * tangents[0], axes, keepdims=True))


def log_probability_terms(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """The log-softmax is the first less the second, which has one element along the axes."""
    shifted = _less_largest(x, axes)
    return shifted, lax.log(jnp.sum(lax.exp(shifted), axes, keepdims=True))


def log_probabilities(x: Array, axes: tuple[int, ...]) -> Array:
    return jnp.subtract(*log_probability_terms(x, axes))


def softmax(call: Call, self: Array, dim: int, dtype: np.dtype | None = None, *, masked: bool = False) -> Array:
    return probabilities(widen(cast(self, call.dtype)), axes_of(self, dim), masked)


def log_softmax(call: Call, self: Array, dim: int, dtype: np.dtype | None = None) -> Array:
    return log_probabilities(widen(cast(self, call.dtype)), axes_of(self, dim))


RULES: dict[str, Rule] = {
    "aten._log_softmax.default": lambda call, self, dim, half_to_float: log_softmax(call, self, dim),
    "aten._prelu_kernel.default": lambda call, self, weight: jnp.where(self > 0, self, self * weight),
    "aten._safe_softmax.default": partial(softmax, masked=True),
    "aten._softmax.default": lambda call, self, dim, half_to_float: softmax(call, self, dim),
    "aten.celu.default": celu,
    "aten.elu.default": elu,
    "aten.gelu.default": gelu,
    "aten.hardsigmoid.default": hardsigmoid,
    "aten.hardswish.default": lambda call, self: self * hardsigmoid(call, self),
    "aten.hardtanh.default": hardtanh,
    "aten.leaky_relu.default": leaky_relu,
    "aten.log_sigmoid.default": lambda call, self: jax.nn.log_sigmoid(widen(self)),
    "aten.log_softmax.int": log_softmax,
    "aten.mish.default": mish,
    "aten.relu.default": lambda call, self: jax.nn.relu(self),
    "aten.silu.default": silu,
    "aten.softmax.int": softmax,
    "aten.softplus.default": softplus,
    "aten.threshold.default": threshold,
}
