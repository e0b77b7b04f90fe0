"""The losses whose decompositions would be slow, or would have another gradient. A class out of range gives NaN."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipujax._adapters.aten.activations import log_probability_terms
from ipujax._adapters.aten.calls import Call, Rule
from ipujax._adapters.aten.indexing import take
from ipujax._adapters.aten.operands import along, cast, is_inexact, nan_unless, wide, widen, with_gradient_of

NONE, MEAN, SUM = range(3)


def reduced(losses: Array, reduction: int, count: Array | None = None) -> Array:
    """A mean is over `count`, or else over all the losses."""
    if reduction == NONE:
        return losses
    return jnp.sum(losses) if reduction == SUM else jnp.sum(losses) / (losses.size if count is None else count)


def _class_axis(x: Array) -> int:
    return min(1, x.ndim - 1)


def _of_target(x: Array, target: Array) -> Array:
    """Each example's element for its class. Its gradient is a select, which fuses, rather than a scatter into zeros."""
    axis = _class_axis(x)
    index = jnp.expand_dims(jnp.clip(target, 0, x.shape[axis] - 1), axis)
    chosen = lax.broadcasted_iota(index.dtype, x.shape, axis) == index
    value = jnp.take_along_axis(lax.stop_gradient(x), index, axis, mode="clip").squeeze(axis)
    return with_gradient_of(value, jnp.sum(jnp.where(chosen, x, 0), axis))


def _class_loss(
    scores: Array,
    offsets: Array,
    target: Array,
    weight: Array | None,
    reduction: int,
    ignore_index: int,
    smoothing: float,
) -> Array:
    """An example's log-probabilities are its scores less its offset. They are large, so only smoothing makes them."""
    axis = _class_axis(scores)
    classes = scores.shape[axis]
    target = target.astype(int).reshape(scores.shape[:axis] + scores.shape[axis + 1 :])
    counted = target != cast(ignore_index, target.dtype)
    target = jnp.where(counted, target, 0)
    losses, counts = offsets.reshape(target.shape) - _of_target(scores, target), cast(counted, scores.dtype)
    if weight is not None:
        shares = take(widen(weight), target, 0)
        losses, counts = losses * shares, counts * shares
    if smoothing:
        logs = scores - offsets
        weighted = logs if weight is None else logs * along(widen(weight), axis, logs.ndim)
        losses = (1 - smoothing) * losses - smoothing / classes * jnp.sum(weighted, axis)
    losses = nan_unless((target >= 0) & (target < classes), losses)
    return reduced(jnp.where(counted, losses, 0), reduction, jnp.sum(counts))


def nll_loss(
    call: Call, self: Array, target: Array, weight: Array | None = None, reduction: int = MEAN, ignore_index: int = -100
) -> Array:
    offsets = jnp.zeros(target.shape, wide(self.dtype))
    return _class_loss(widen(self), offsets, target, weight, reduction, ignore_index, 0.0)


def cross_entropy(
    call: Call,
    self: Array,
    target: Array,
    weight: Array | None = None,
    reduction: int = MEAN,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Array:
    axis = _class_axis(self)
    scores, offsets = log_probability_terms(widen(self), (axis,))
    if not is_inexact(target.dtype):
        return _class_loss(scores, offsets, target, weight, reduction, ignore_index, label_smoothing)
    shares = widen(target) * (1 - label_smoothing) + label_smoothing / self.shape[axis]
    if weight is not None:
        shares *= along(weight, axis, self.ndim)
    return reduced(jnp.sum((offsets - scores) * shares, axis), reduction)


def binary_cross_entropy(
    call: Call, self: Array, target: Array, weight: Array | None = None, reduction: int = MEAN
) -> Array:
    """PyTorch bounds the logarithms at -100, and apart from that bounds the gradient's divisor at 1e-12."""
    x, target = widen(self), widen(target)
    p, t = lax.stop_gradient((x, target))
    value = (t - 1) * jnp.maximum(jnp.log1p(-p), -100) - t * jnp.maximum(jnp.log(p), -100)
    linear = x * ((p - t) / jnp.maximum(p * (1 - p), 1e-12)) + target * (jnp.log1p(-p) - jnp.log(p))
    losses = with_gradient_of(value, linear)
    return reduced(losses if weight is None else losses * weight, reduction)


def binary_cross_entropy_with_logits(
    call: Call,
    self: Array,
    target: Array,
    weight: Array | None = None,
    pos_weight: Array | None = None,
    reduction: int = MEAN,
) -> Array:
    x, target = widen(self), widen(target)
    surprise = jax.nn.softplus(-x)
    losses = (1 - target) * x + (surprise if pos_weight is None else surprise * (1 + (pos_weight - 1) * target))
    return reduced(losses if weight is None else losses * weight, reduction)


RULES: dict[str, Rule] = {
    "aten.binary_cross_entropy.default": binary_cross_entropy,
    "aten.binary_cross_entropy_with_logits.default": binary_cross_entropy_with_logits,
    "aten.cross_entropy_loss.default": cross_entropy,
    "aten.nll_loss.default": nll_loss,
    "aten.nll_loss_nd.default": nll_loss,
}
