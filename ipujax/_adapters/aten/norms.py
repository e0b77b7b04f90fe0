"""Layer, RMS, group, batch and weight normalisation. Statistics of 16-bit tensors are taken in float32."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipujax._adapters.aten.calls import Call, Rule
from ipujax._adapters.aten.operands import along, cast, widen

Axes = tuple[int, ...]


def _standardise(x: Array, axes: Axes, eps: float) -> tuple[Array, Array, Array, Array]:
    """The standardised values, the mean, the reciprocal of the deviation, and the variance."""
    x = widen(x)
    mean = jnp.mean(x, axes, keepdims=True)
    centred = x - mean
    variance = jnp.mean(lax.square(centred), axes, keepdims=True)
    rstd = lax.rsqrt(variance + eps)
    return centred * rstd, mean, rstd, variance


def _standardise_backward(gradient: Array, standard: Array, rstd: Array, axes: Axes) -> Array:
    along_values = jnp.mean(gradient * standard, axes, keepdims=True)
    return rstd * (gradient - jnp.mean(gradient, axes, keepdims=True) - standard * along_values)


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * cast(weight, x.dtype)
    return x if bias is None else x + cast(bias, x.dtype)


def _channel_affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    return _affine(x, *(None if each is None else along(each, 1, x.ndim) for each in (weight, bias)))


def _last(x: Array, shape: Sequence[int]) -> Axes:
    return tuple(range(x.ndim - len(shape), x.ndim))


def _statistics(call: Call, *statistics: Array) -> list[Array]:
    """The second and third results, which have no gradient. Outside training, a batch norm's may be empty."""
    shapes = call.result(1).shape, call.result(2).shape
    pairs = zip(statistics, shapes, strict=True)
    return [jnp.zeros(shape) if 0 in shape else lax.stop_gradient(each).reshape(shape) for each, shape in pairs]


def layer_norm(
    call: Call,
    input: Array,
    normalized_shape: Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Array:
    return _affine(_standardise(input, _last(input, normalized_shape), eps)[0], weight, bias)


def native_layer_norm(
    call: Call, input: Array, normalized_shape: Sequence[int], weight: Array | None, bias: Array | None, eps: float
) -> list[Array]:
    standard, mean, rstd, _ = _standardise(input, _last(input, normalized_shape), eps)
    return [_affine(standard, weight, bias), *_statistics(call, mean, rstd)]


def layer_norm_backward(
    call: Call,
    grad_out: Array,
    input: Array,
    normalized_shape: Sequence[int],
    mean: Array,
    rstd: Array,
    weight: Array | None,
    bias: Array | None,
    output_mask: Sequence[bool],
) -> list[Array]:
    gradient, standard = widen(grad_out), (widen(input) - mean) * rstd
    axes = _last(input, normalized_shape)
    of_input = _standardise_backward(_affine(gradient, weight, None), standard, rstd, axes)
    return [of_input, jnp.sum(gradient * standard, range(axes[0])), jnp.sum(gradient, range(axes[0]))]


def rms_norm(
    call: Call, input: Array, normalized_shape: Sequence[int], weight: Array | None = None, eps: float | None = None
) -> Array:
    x = widen(input)
    mean_square = jnp.mean(lax.square(x), _last(x, normalized_shape), keepdims=True)
    return _affine(x * lax.rsqrt(mean_square + (jnp.finfo(x.dtype).eps if eps is None else eps)), weight, None)


def group_norm(
    call: Call, input: Array, weight: Array | None, bias: Array | None, N: int, C: int, HxW: int, group: int, eps: float
) -> list[Array]:
    standard, mean, rstd, _ = _standardise(input.reshape(N, group, C // group * HxW), (2,), eps)
    return [_channel_affine(standard.reshape(input.shape), weight, bias), mean[..., 0], rstd[..., 0]]


def group_norm_backward(
    call: Call,
    grad_out: Array,
    input: Array,
    mean: Array,
    rstd: Array,
    weight: Array | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    output_mask: Sequence[bool],
) -> list[Array]:
    gradient = widen(grad_out).reshape(N, C, HxW)
    standard = (widen(input).reshape(N, group, -1) - mean[..., None]) * rstd[..., None]
    weighted = _channel_affine(gradient, weight, None).reshape(standard.shape)
    of_input = _standardise_backward(weighted, standard, rstd[..., None], (2,)).reshape(input.shape)
    return [of_input, jnp.sum(gradient * standard.reshape(N, C, HxW), (0, 2)), jnp.sum(gradient, (0, 2))]


def _all_but_channels(x: Array) -> Axes:
    return (0, *range(2, x.ndim))


def batch_norm_untracked(
    call: Call, input: Array, weight: Array | None, bias: Array | None, training: bool, momentum: float, eps: float
) -> list[Array]:
    """With no running statistics, there are only the batch's to use."""
    standard, mean, rstd, _ = _standardise(input, _all_but_channels(input), eps)
    return [_channel_affine(standard, weight, bias), *_statistics(call, mean, rstd)]


def batch_norm_frozen(
    call: Call,
    input: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_var: Array,
    momentum: float,
    eps: float,
) -> list[Array]:
    mean, rstd = widen(running_mean), lax.rsqrt(widen(running_var) + eps)
    centred = widen(input) - along(mean, 1, input.ndim)
    return [_channel_affine(centred, _affine(rstd, weight, None), bias), *_statistics(call, mean, rstd)]


def batch_norm(
    call: Call,
    input: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array,
    running_var: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Array]:
    """Its last two results are the new running statistics. The running variance is the unbiased one."""
    if not training:
        frozen = batch_norm_frozen(call, input, weight, bias, running_mean, running_var, momentum, eps)
        return [*frozen, running_mean, running_var]
    standard, mean, rstd, variance = _standardise(input, _all_but_channels(input), eps)
    count = input.size // input.shape[1]
    seen = mean.ravel(), variance.ravel() * count / (count - 1)
    running = jax.tree.map(
        lambda old, new: (1 - momentum) * widen(old) + momentum * new, (running_mean, running_var), seen
    )
    return [_channel_affine(standard, weight, bias), *_statistics(call, mean, rstd), *lax.stop_gradient(running)]


def weight_norm(call: Call, v: Array, g: Array, dim: int = 0) -> tuple[Array, Array]:
    others = [axis for axis in range(v.ndim) if axis != dim % v.ndim]
    norms = lax.sqrt(jnp.sum(lax.square(widen(v)), others, keepdims=True))
    return v * (g.reshape(norms.shape) / norms), lax.stop_gradient(norms).reshape(call.result(1).shape)


RULES: dict[str, Rule] = {
    "aten._native_batch_norm_legit.no_stats": batch_norm_untracked,
    "aten._native_batch_norm_legit_functional.default": batch_norm,
    "aten._native_batch_norm_legit_no_training.default": batch_norm_frozen,
    "aten._weight_norm_interface.default": weight_norm,
    "aten.layer_norm.default": layer_norm,
    "aten.native_group_norm.default": group_norm,
    "aten.native_group_norm_backward.default": group_norm_backward,
    "aten.native_layer_norm.default": native_layer_norm,
    "aten.native_layer_norm_backward.default": layer_norm_backward,
    "aten.rms_norm.default": rms_norm,
}
