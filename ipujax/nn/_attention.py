"""Attention that takes a block of queries at a time, and rebuilds each block's scores for the backward pass."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ipujax.optim._trees import wide_type

QUERIES_IN_BLOCK = 256
_MANY_KEYS = 4096  # with more, blocks have half the size
# Causal blocks go in so many loops, each over only the keys that its last query sees. Four do 5/8 of the work of one.
_CAUSAL_LOOPS = 4


class QueryBlock(NamedTuple):
    """So many queries from the `first` on, and the number of keys that they may see."""

    first: jax.Array | int
    size: int
    keys: int

    def of_queries(self, array: jax.Array, axis: int) -> jax.Array:
        """Its part of an axis that has an entry for each query, or one for all."""
        if array.shape[axis] in (1, self.size):
            return array
        return jax.lax.dynamic_slice_in_dim(array, self.first, self.size, axis % array.ndim)

    def of_keys(self, array: jax.Array, axis: int) -> jax.Array:
        return array if array.shape[axis] <= self.keys else jax.lax.slice_in_dim(array, 0, self.keys, axis=axis)

    def of_pairs(self, array: jax.Array) -> jax.Array:
        return self.of_keys(self.of_queries(array, -2), -1)

    def causal_mask(self) -> jax.Array:
        return jnp.arange(self.keys)[None] <= self.first + jnp.arange(self.size)[:, None]


def by_query_blocks(
    attend: Callable[[QueryBlock, jax.Array], jax.Array], query: jax.Array, keys: int, is_causal: bool
) -> jax.Array:
    """Joins the results of `attend` for each block and its queries. It may skip keys if `is_causal`.

    In `query` and in the results, the queries' axis is the second from the end.
    """
    if (queries := query.shape[-2]) <= QUERIES_IN_BLOCK:
        return attend(QueryBlock(0, queries, keys), query)
    size = QUERIES_IN_BLOCK // 2 if keys > _MANY_KEYS else QUERIES_IN_BLOCK

    def loop(own: jax.Array, start: int, size: int) -> jax.Array:
        end = start + own.shape[-2]

        @jax.checkpoint
        def rebuilt(numbered: tuple[jax.Array, jax.Array]) -> jax.Array:
            return attend(QueryBlock(numbered[0], size, min(end, keys) if is_causal else keys), numbered[1])

        blocks = jnp.moveaxis(own.reshape(*own.shape[:-2], (end - start) // size, size, own.shape[-1]), -3, 0)
        stacked = jax.lax.map(rebuilt, (jnp.arange(start, end, size), blocks))
        return jax.lax.collapse(jnp.moveaxis(stacked, 0, -3), stacked.ndim - 3, stacked.ndim - 1)

    loops = min(_CAUSAL_LOOPS, queries // size) if is_causal else 1
    edges = [queries // size * i // loops * size for i in range(loops + 1)]
    parts: list[jax.Array] = []
    for start, end in pairwise(dict.fromkeys([*edges, queries])):
        own = query[..., start:end, :]
        if parts:  # or the loops would run side by side, in both passes, each with room of its own
            parts[-1], own = jax.lax.optimization_barrier((parts[-1], own))
        parts.append(loop(own, start, min(size, end - start)))
    return jnp.concatenate(parts, -2)


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    is_causal: bool = False,
    segments: ArrayLike | None = None,
    scale: float | None = None,
) -> jax.Array:
    """`jax.nn.dot_product_attention`, in memory that grows with the length and not with its square.

    Args:
        query: Of shape [rows, queries, heads, features]. The rows may be left out of all arrays.
        key, value: [rows, keys, heads, features]. With fewer heads, each serves a group of the query's.
        mask: True where a query sees a key. It is broadcast to [rows, heads, queries, keys], so prefer `is_causal`,
            `segments` or a mask of the keys alone to one with an entry for every pair.
        is_causal: Query i sees no key after the i-th.
        segments: A number for each token, [rows, tokens]. Tokens see only those with the same number.
        scale: Multiplies the scores. By default it is one over the root of the features.

    Example:
        >>> tokens = jnp.arange(4.0).reshape(1, 4, 1, 1)
        >>> ipujax.nn.attention(0 * tokens, tokens, tokens, is_causal=True, segments=[[0, 0, 1, 1]]).ravel().tolist()
        [0.0, 0.5, 2.0, 2.5]
    """
    query, key, value = map(jnp.asarray, (query, key, value))
    _check_heads(query, key, value)
    *rows, queries, heads, features = query.shape
    keys, groups = key.shape[-3:-1]
    visible = None if mask is None else _by_group(jnp.asarray(mask), (*(rows or [1]), heads, queries, keys), groups)
    numbers = None if segments is None else _checked_segments(jnp.asarray(segments), rows, queries, keys)
    # From here on the axes are rows, groups, a group's heads, tokens and features.
    grouped = jnp.moveaxis(query.reshape(math.prod(rows), queries, groups, heads // groups, features), 1, 3)
    key, value = (each.reshape(math.prod(rows), *each.shape[-3:]).swapaxes(1, 2) for each in (key, value))
    wide = wide_type(query.dtype)

    def attend(block: QueryBlock, own: jax.Array) -> jax.Array:
        scores = jnp.einsum("rghqf,rgkf->rghqk", own, block.of_keys(key, -2), preferred_element_type=wide)
        scores *= jnp.asarray(1 / math.sqrt(features) if scale is None else scale, wide)
        masks = [block.causal_mask()[None, None, None]] if is_causal else []
        masks += [] if visible is None else [block.of_pairs(visible)]
        if numbers is not None:
            masks.append(block.of_queries(numbers[..., None], -2) == block.of_keys(numbers[..., None, :], -1))
        for each in masks:
            scores = jnp.where(each, scores, -0.7 * jnp.finfo(wide).max)
        return jnp.einsum("rghqk,rgkf->rghqf", jax.nn.softmax(scores).astype(value.dtype), block.of_keys(value, -2))

    # A query that a mask leaves without keys gets the mean of all values, as in JAX, so then none can be skipped.
    mixed = by_query_blocks(attend, grouped, keys, is_causal and mask is None)
    return jnp.moveaxis(mixed, 3, 1).reshape(*rows, queries, heads, value.shape[-1])


def _check_heads(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    alike = query.ndim == key.ndim and (query.shape[:-3], query.shape[-1:]) == (key.shape[:-3], key.shape[-1:])
    if not (query.ndim in (3, 4) and alike and key.shape[:-1] == value.shape[:-1] and key.shape[-2]):
        raise ValueError(
            "attention needs a query of shape [rows, queries, heads, features], and a key and a value of [rows, keys, "
            f"heads, features]; got {query.shape}, {key.shape} and {value.shape}."
        )
    if query.shape[-2] % key.shape[-2]:
        raise ValueError(
            f"The query's {query.shape[-2]} heads cannot be shared out among the key's {key.shape[-2]}. The heads are "
            "the second axis from the end, after the tokens."
        )
    if not (query.dtype == key.dtype == value.dtype and jnp.issubdtype(query.dtype, jnp.floating)):
        raise TypeError(
            f"attention needs one floating-point type, but got {query.dtype}, {key.dtype} and {value.dtype}. Cast them."
        )


def _by_group(mask: jax.Array, shape: tuple[int, ...], groups: int) -> jax.Array:
    if mask.dtype != bool:
        raise TypeError(f"mask must be True where a query sees a key, but its type is {mask.dtype}. Pass mask != 0.")
    if mask.ndim > 4 or any(own not in (1, n) for own, n in zip(mask.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(
            f"A mask of shape {mask.shape} does not broadcast to [rows, heads, queries, keys], which is {shape}. For "
            "padding, pass is_token[:, None, None, :]."
        )
    rows, heads, *pairs = (1,) * (4 - mask.ndim) + mask.shape
    return mask.reshape(rows, *((1, 1) if heads == 1 else (groups, heads // groups)), *pairs)


def _checked_segments(segments: jax.Array, rows: list[int], queries: int, keys: int) -> jax.Array:
    if queries != keys:
        raise ValueError(
            f"segments numbers the tokens of one sequence, but there are {queries} queries and {keys} keys. Use mask."
        )
    if segments.shape not in ((*rows, queries), (1, queries), (queries,)):
        raise ValueError(f"segments needs a number for each token, in shape {(*rows, queries)}; got {segments.shape}.")
    return segments.reshape(math.prod(segments.shape[:-1]), 1, 1, queries)
