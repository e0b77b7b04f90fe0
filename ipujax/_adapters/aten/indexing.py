"""Reading by index, and embeddings. An index that is out of range, which PyTorch refuses, reads NaN."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from ipujax._adapters.aten.calls import Call, Rule, UnsupportedArguments
from ipujax._adapters.aten.operands import cast, constant_where, nan_unless, widen, with_gradient_of

Indices = Sequence[Array | None]
_SUM, _MEAN, _MAX = range(3)


def take(x: Array, indices: Array, axis: int) -> Array:
    """`jnp.take`, except that a negative index is out of range too."""
    sizes = [1 if each == axis else size for each, size in enumerate(x.shape)]
    others = (*range(axis), *range(axis + indices.ndim, x.ndim - 1 + indices.ndim))
    numbers = lax.GatherDimensionNumbers(others, collapsed_slice_dims=(axis,), start_index_map=(axis,))
    return lax.gather(x, lax.expand_dims(indices, [-1]), numbers, sizes, mode="fill")


def is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in (bool, jnp.uint8)


def subscript(indices: Indices) -> tuple[Array | slice, ...]:
    return tuple(slice(None) if each is None else each for each in indices)


def index(call: Call, self: Array, indices: Indices) -> Array:
    if any(map(is_mask, indices)):
        raise UnsupportedArguments("The shape of `x[mask]` depends on the mask's values. Use `torch.where` instead.")
    return self.at[subscript(indices)].get(mode="fill")


def index_select(call: Call, self: Array, dim: int, index: Array) -> Array:
    x = jnp.atleast_1d(self)
    return take(x, index.ravel(), dim % x.ndim).reshape(call.shape)


def gather(call: Call, self: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    """A sparse gradient has the values of the dense one."""
    if not index.size:
        return jnp.zeros(call.shape, call.dtype)
    x, index = jnp.atleast_1d(self, index)
    axis = dim % x.ndim
    # The index may be smaller than the tensor on the other axes, and does not broadcast.
    x = x[tuple(slice(None if each == axis else size) for each, size in enumerate(index.shape))]
    return jnp.take_along_axis(x, jnp.where(index < 0, x.shape[axis], index), axis, mode="fill").reshape(call.shape)


def _frequencies(indices: Array, count: int) -> Array:
    """How often each index occurs, with a last axis to broadcast over its row."""
    return jnp.zeros(count, indices.dtype).at[indices].add(1)[indices][..., None]


def embedding(
    call: Call,
    weight: Array,
    indices: Array,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    """A sparse gradient has the values of the dense one."""
    rows = take(weight, indices, 0)
    if scale_grad_by_freq:
        rows = with_gradient_of(rows, rows / cast(_frequencies(indices, len(weight)), rows.dtype))
    return rows if padding_idx < 0 else constant_where((indices == padding_idx)[..., None], rows)


def embedding_backward(
    call: Call, grad_output: Array, indices: Array, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Array:
    rows = jnp.where((indices == padding_idx)[..., None], 0, widen(grad_output))
    if scale_grad_by_freq:
        rows /= _frequencies(indices, num_weights)
    return jnp.zeros(call.shape, rows.dtype).at[indices].add(rows)


def embedding_bag(
    call: Call,
    weight: Array,
    indices: Array,
    offsets: Array,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Array]:
    """The other three results serve only PyTorch's backward pass, and are zeros."""
    if scale_grad_by_freq:
        raise UnsupportedArguments(
            "An EmbeddingBag cannot have scale_grad_by_freq. Use an Embedding, and sum its rows."
        )
    count, positions = len(offsets) - include_last_offset, jnp.arange(len(indices))
    bags = jnp.searchsorted(offsets, positions, side="right") - 1
    if padding_idx >= 0:
        bags = jnp.where(indices == padding_idx, count, bags)  # past the last bag, so dropped
    rows = widen(take(weight, indices, 0))
    if per_sample_weights is not None:
        rows *= per_sample_weights[:, None]
    sizes = jnp.zeros(count, rows.dtype).at[bags].add(1, mode="drop")[:, None]
    if mode == _MAX:
        # Only the first of equal rows gets the gradient.
        largest = jnp.full(call.shape, -jnp.inf, rows.dtype).at[bags].max(lax.stop_gradient(rows), mode="drop")
        candidates = jnp.where((rows == largest[bags]) | jnp.isnan(rows), positions[:, None], len(indices))
        first = jnp.full(call.shape, len(indices)).at[bags].min(candidates, mode="drop")
        result = jnp.take_along_axis(rows, first, 0, mode="fill", fill_value=0)
    else:
        result = jnp.zeros(call.shape, rows.dtype).at[bags].add(rows, mode="drop")
        result = result / jnp.maximum(sizes, 1) if mode == _MEAN else result
    result = nan_unless(jnp.all(offsets <= len(indices)), result)
    return [result, *(jnp.zeros(call.result(each).shape, int) for each in (1, 2, 3))]


def repeat_interleave(call: Call, repeats: Array, *, output_size: int | None = None) -> Array:
    indices = jnp.repeat(jnp.arange(len(repeats)), repeats, total_repeat_length=call.shape[0])
    return nan_unless(jnp.sum(repeats) == call.shape[0], indices)


def nonzero_static(call: Call, self: Array, *, size: int, fill_value: int = -1) -> Array:
    places = jnp.argwhere(self, size=size)
    return jnp.where(jnp.arange(size)[:, None] < jnp.count_nonzero(self), places, fill_value)


RULES: dict[str, Rule] = {
    "aten._embedding_bag.default": embedding_bag,
    "aten._embedding_bag_forward_only.default": embedding_bag,
    "aten.embedding.default": embedding,
    "aten.embedding_dense_backward.default": embedding_backward,
    "aten.gather.default": gather,
    "aten.index.Tensor": index,
    "aten.index_select.default": index_select,
    "aten.nonzero_static.default": nonzero_static,
    "aten.repeat_interleave.Tensor": repeat_interleave,
}
