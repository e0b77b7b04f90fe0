"""Scaled dot-product attention."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random

from ipujax._adapters.aten.activations import probabilities
from ipujax._adapters.aten.calls import Call, Rule
from ipujax._adapters.aten.operands import cast, wide
from ipujax._adapters.aten.randomness import drop
from ipujax.nn._attention import QueryBlock, by_query_blocks


def _product(x: Array, y: Array, y_axis: int, shares_heads: bool, dtype: np.dtype) -> Array:
    """Contracts x's last axis with one of y's last two. If `shares_heads`, each of y's heads serves several of x's."""
    if shares_heads and x.shape[-3] != y.shape[-3]:
        # The heads of a group become more rows, so that the keys and values are not repeated.
        grouped = _product(x.reshape(*x.shape[:-3], y.shape[-3], -1, x.shape[-1]), y, y_axis, False, dtype)
        return grouped.reshape(*grouped.shape[:-3], *x.shape[-3:-1], -1)
    batch = np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    x, y = (jnp.broadcast_to(each, batch + each.shape[-2:]) for each in (x, y))
    axes = tuple(range(len(batch)))
    return lax.dot_general(x, y, (((x.ndim - 1,), (y.ndim + y_axis,)), (axes, axes)), preferred_element_type=dtype)


def attention(
    call: Call,
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """A query that may see no key gives zeros. Long sequences go a block of queries at a time."""
    query, key, value = (cast(each, call.dtype) for each in (query, key, value))
    mask = None if attn_mask is None else jnp.atleast_2d(attn_mask)
    dropout_key = call.next_key() if 0 < dropout_p < 1 else None

    def attend(block: QueryBlock, own: Array) -> Array:
        scores = _product(own, block.of_keys(key, -2), -1, enable_gqa, wide(call.dtype))
        scores *= 1 / math.sqrt(query.shape[-1]) if scale is None else scale
        if is_causal:
            scores = jnp.where(block.causal_mask(), scores, -math.inf)
        if mask is not None and mask.dtype == bool:
            scores = jnp.where(block.of_pairs(mask), scores, -math.inf)
        elif mask is not None:
            scores += cast(block.of_pairs(mask), scores.dtype)
        shares = probabilities(scores, (scores.ndim - 1,), mask is not None)
        shares, _ = drop(call._replace(next_key=lambda: key_of(block)), shares, dropout_p)
        return _product(cast(shares, call.dtype), block.of_keys(value, -2), -2, enable_gqa, call.dtype)

    def key_of(block: QueryBlock) -> Array:
        assert dropout_key is not None
        return dropout_key if block.size == query.shape[-2] else random.fold_in(dropout_key, block.first)

    return by_query_blocks(attend, query, key.shape[-2], is_causal)


RULES: dict[str, Rule] = {"aten.scaled_dot_product_attention.default": attention}
