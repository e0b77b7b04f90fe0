"""Stochastic rounding to 16 bits."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

HALF_TYPES = (jnp.dtype(jnp.float16), jnp.dtype(jnp.bfloat16))


def keep_rounding(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Use it beside a cast to or from `dtype`: XLA skips a round trip through bfloat16."""
    return jax.lax.reduce_precision(x, 8, 7) if jnp.dtype(dtype) == jnp.bfloat16 else x


def on_overflow(overflow: str, result: jax.Array, is_exact: jax.Array) -> jax.Array:
    """Replaces the infinities of a float16 result that are not exact, as "saturate" or "nan" asks."""
    if result.dtype != jnp.float16:
        return result
    overflowed = jnp.isinf(result) & ~is_exact
    if overflow == "saturate":
        return jnp.where(overflowed, jnp.sign(result) * jnp.finfo(jnp.float16).max, result)
    return result - jnp.where(overflowed, result, 0)  # with a constant NaN, a trap's replay would blame that


def stochastic_round(x: jax.Array, dtype: DTypeLike, key: jax.Array) -> jax.Array:
    """Rounds float32 `x` to one of its two neighbours in `dtype`, so that the mean is `x`.

    Values that `dtype` holds exactly, and those that overflow it, round as usual.

    Example:
        >>> rounded = ipujax.optim.stochastic_round(jnp.full(100, 2049.0), jnp.float16, jax.random.key(0))
        >>> sorted(set(rounded.tolist()))
        [2048.0, 2050.0]
    """
    if jnp.dtype(dtype) not in HALF_TYPES:
        raise ValueError(f"Stochastic rounding goes to float16 or bfloat16, not {jnp.dtype(dtype)}.")
    x = jnp.asarray(x, jnp.float32)
    # Without the barrier, a GPU's compiler removes the round trip through float16, and the error is always zero.
    nearest = jax.lax.optimization_barrier(keep_rounding(x, dtype).astype(dtype))
    error = x - nearest.astype(jnp.float32)
    other = jnp.nextafter(nearest, jnp.where(error > 0, jnp.inf, -jnp.inf).astype(dtype))
    gap = other.astype(jnp.float32) - nearest.astype(jnp.float32)
    return jnp.where(jax.random.uniform(key, x.shape, jnp.float32) < error / gap, other, nearest)
