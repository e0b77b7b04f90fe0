"""Scaled dot-product attention."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ipujax._adapters.aten.activations import probabilities
from ipujax._adapters.aten.calls import Call, Rule
from ipujax._adapters.aten.operands import cast, wide
from ipujax._adapters.aten.randomness import drop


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
    """A query that may see no key gives zeros."""
    query, key, value = (cast(each, call.dtype) for each in (query, key, value))
    scores = _product(query, key, -1, enable_gqa, wide(call.dtype))
    scores *= 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    if is_causal:
        scores = jnp.where(jnp.tri(scores.shape[-2], scores.shape[-1], dtype=bool), scores, -math.inf)
    if attn_mask is not None and attn_mask.dtype == bool:
        scores = jnp.where(attn_mask, scores, -math.inf)
    elif attn_mask is not None:
        scores += cast(attn_mask, scores.dtype)
    shares = probabilities(scores, (scores.ndim - 1,), attn_mask is not None)
    if dropout_p:
        shares, _ = drop(call, shares, dropout_p)
    return _product(cast(shares, call.dtype), value, -2, enable_gqa, call.dtype)


RULES: dict[str, Rule] = {"aten.scaled_dot_product_attention.default": attention}
