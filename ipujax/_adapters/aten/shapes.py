"""Operations that only move elements: views, slices, joins, copies and padding."""

from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipujax._adapters.aten.calls import Call, Rule, UnsupportedArguments
from ipujax._adapters.aten.operands import Scalar, axes_of, cast


def reshaped(call: Call, self: Array) -> Array:
    return lax.reshape(self, call.shape)


def transpose(call: Call, self: Array, dim0: int, dim1: int) -> Array:
    return jnp.swapaxes(self, dim0, dim1) if self.ndim else self


def _range(x: Array, dim: int, start: int | None, end: int | None, step: int) -> tuple[int, int, int]:
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return start, max(start, end), step


def slice_of(
    call: Call, self: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    if call.shape == self.shape:
        return self
    return lax.slice_in_dim(self, *_range(self, dim, start, end, step), axis=dim % self.ndim)


def slice_scatter(
    call: Call, self: Array, src: Array, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Array:
    start, end, step = _range(self, dim, start, end, step)
    if step == 1:
        return lax.dynamic_update_slice_in_dim(self, cast(src, self.dtype), start, dim % self.ndim)
    return self.at[(slice(None),) * (dim % self.ndim) + (slice(start, end, step),)].set(cast(src, self.dtype))


def select(call: Call, self: Array, dim: int, index: int) -> Array:
    return lax.index_in_dim(self, index, dim % self.ndim, keepdims=False)


def select_scatter(call: Call, self: Array, src: Array, dim: int, index: int) -> Array:
    return lax.dynamic_update_index_in_dim(self, cast(src, self.dtype), index % self.shape[dim], dim % self.ndim)


def _pieces(call: Call, x: Array, dim: int) -> Sequence[Array]:
    return lax.split(x, [call.result(each).shape[dim] for each in range(len(call.results))], dim % x.ndim)


def cat(call: Call, tensors: Sequence[Array], dim: int = 0) -> Array:
    # A tensor of shape [0] may be joined to one of any shape.
    parts = [cast(each, call.dtype) for each in tensors if each.size]
    return lax.concatenate(parts, dim % len(call.shape)) if parts else jnp.zeros(call.shape, call.dtype)


def diagonal(call: Call, self: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    steps = np.arange(call.shape[-1])
    return jnp.moveaxis(self, (dim1, dim2), (-2, -1))[..., steps + max(-offset, 0), steps + max(offset, 0)]


def diagonal_scatter(call: Call, self: Array, src: Array, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Array:
    steps = np.arange(src.shape[-1])
    places = jnp.moveaxis(self, (dim1, dim2), (-2, -1)).at[..., steps + max(-offset, 0), steps + max(offset, 0)]
    return jnp.moveaxis(places.set(cast(src, self.dtype), unique_indices=True), (-2, -1), (dim1, dim2))


def unfold(call: Call, self: Array, dimension: int, size: int, step: int) -> Array:
    if not self.ndim:
        return jnp.broadcast_to(self, call.shape)
    axis = dimension % self.ndim
    windows = np.arange(call.shape[axis])[:, None] * step + np.arange(size)
    return jnp.moveaxis(jnp.take(self, windows, axis, mode="clip"), axis + 1, -1)


def as_strided(
    call: Call, self: Array, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Array:
    """Strides address a tensor's storage, so the caller must know `self` to be contiguous and to start that storage."""
    first = storage_offset or 0
    if all(size) and first + sum((count - 1) * step for count, step in zip(size, stride, strict=True)) >= self.size:
        raise UnsupportedArguments("The strides reach outside the tensor. Use `unfold`, slices or indices instead.")
    places = jnp.full(size, first)
    for axis, step in enumerate(stride):
        places += step * lax.broadcasted_iota(places.dtype, size, axis)
    return jnp.take(self.ravel(), places, mode="clip")


def view_as_type(call: Call, self: Array, dtype: np.dtype) -> Array:
    if self.nbytes != np.prod(call.shape) * call.dtype.itemsize:
        raise UnsupportedArguments("JAX holds this 64-bit tensor in 32 bits. Set JAX_ENABLE_X64=1 to see its bytes.")
    return self.view(call.dtype)


def _widths(x: Array, padding: Sequence[int]) -> list[tuple[int, int]]:
    """Before and after, for every axis. PyTorch lists the last axis first."""
    pairs = list(zip(padding[::2], padding[1::2], strict=True))
    return [(0, 0)] * (x.ndim - len(pairs)) + pairs[::-1]


def constant_pad(call: Call, self: Array, pad: Sequence[int], value: Scalar = 0) -> Array:
    return lax.pad(self, cast(value, self.dtype), [(*pair, 0) for pair in _widths(self, pad)])


def _pad(mode: Literal["reflect", "edge"]) -> Rule:
    def rule(call: Call, self: Array, padding: Sequence[int]) -> Array:
        widths = _widths(self, padding)
        padded = jnp.pad(self, np.maximum(widths, 0), mode)
        crops = [(min(before, 0), min(after, 0), 0) for before, after in widths]
        return lax.pad(padded, cast(0, self.dtype), crops) if min(padding) < 0 else padded

    return rule


RULES: dict[str, Rule] = {
    "aten._to_copy.default": lambda call, self: cast(self, call.dtype),
    "aten._unsafe_view.default": lambda call, self, size: reshaped(call, self),
    "aten.alias.default": lambda call, self: self,
    "aten.as_strided.default": as_strided,
    "aten.cat.default": cat,
    "aten.clone.default": lambda call, self: self,
    "aten.constant_pad_nd.default": constant_pad,
    "aten.copy.default": lambda call, self, src, non_blocking=False: jnp.broadcast_to(src, call.shape),
    "aten.diagonal.default": diagonal,
    "aten.diagonal_scatter.default": diagonal_scatter,
    "aten.expand.default": lambda call, self, size, implicit=False: jnp.broadcast_to(self, call.shape),
    "aten.flip.default": lambda call, self, dims: lax.rev(self, axes_of(self, dims)) if dims else self,
    "aten.lift_fresh_copy.default": lambda call, self: self,
    "aten.permute.default": lambda call, self, dims: lax.transpose(self, axes_of(self, dims)),
    "aten.reflection_pad1d.default": _pad("reflect"),
    "aten.reflection_pad2d.default": _pad("reflect"),
    "aten.reflection_pad3d.default": _pad("reflect"),
    "aten.repeat.default": lambda call, self, repeats: jnp.tile(self, repeats),
    "aten.replication_pad1d.default": _pad("edge"),
    "aten.replication_pad2d.default": _pad("edge"),
    "aten.replication_pad3d.default": _pad("edge"),
    "aten.roll.default": lambda call, self, shifts, dims=(): jnp.roll(self, shifts, dims or None),
    "aten.select.int": select,
    "aten.select_scatter.default": select_scatter,
    "aten.slice.Tensor": slice_of,
    "aten.slice_scatter.default": slice_scatter,
    "aten.split.Tensor": lambda call, self, split_size, dim=0: _pieces(call, self, dim),
    "aten.split_with_sizes.default": lambda call, self, split_sizes, dim=0: _pieces(call, self, dim),
    "aten.squeeze.dim": lambda call, self, dim: reshaped(call, self),
    "aten.squeeze.dims": lambda call, self, dim: reshaped(call, self),
    "aten.transpose.int": transpose,
    "aten.tril.default": lambda call, self, diagonal=0: jnp.tril(self, diagonal),
    "aten.triu.default": lambda call, self, diagonal=0: jnp.triu(self, diagonal),
    "aten.unbind.int": lambda call, self, dim=0: jnp.unstack(self, axis=dim),
    "aten.unfold.default": unfold,
    "aten.unsqueeze.default": lambda call, self, dim: reshaped(call, self),
    "aten.view.default": lambda call, self, size: reshaped(call, self),
    "aten.view.dtype": view_as_type,
    "aten.view_as_complex.default": lambda call, self: lax.complex(self[..., 0], self[..., 1]),
    "aten.view_as_real.default": lambda call, self: jnp.stack([self.real, self.imag], -1),
}
