"""Gradient accumulation."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax

from ipujax._util.checks import one_of, whole_number
from ipujax.optim._trees import cast_like, widen

REDUCTIONS = ("running_mean", "mean", "sum")


def add_gradient(
    reduction: str,
    total: jax.Array,
    gradient: jax.Array,
    *,
    seen: jax.Array | float,
    weight: jax.Array | float,
    count: int,
) -> jax.Array:
    """Adds one of `count` gradients, of the given weight, to a total of weight `seen`."""
    gradient = gradient.astype(total.dtype)
    if reduction == "sum":
        return total + gradient
    if reduction == "mean":
        return total + gradient * jnp.asarray(weight / count, total.dtype)
    kept, added = (jnp.asarray(share / (seen + weight), total.dtype) for share in (seen, weight))
    return total * kept + gradient * added


def final_factor(
    reduction: str, *, seen: jax.Array | float, denominator: jax.Array | float, count: int
) -> jax.Array | float:
    """What turns `add_gradient`'s total into the weighted sum over `denominator`."""
    if reduction == "sum":
        return 1.0
    return (count if reduction == "mean" else seen) / denominator


class AccumulateState(NamedTuple):
    micro_batch: jax.Array
    total: optax.Updates
    inner: optax.OptState


def accumulate(
    optimizer: optax.GradientTransformation, micro_batches: int, reduction: str = "running_mean"
) -> optax.GradientTransformationExtraArgs:
    """Runs `optimizer` once on every `micro_batches` gradients, and returns zero updates in between.

    For gradient g of micro-batch n = 0..N-1, the float32 total becomes `a + g` ("sum"), `a + g / N`
    ("mean") or `a * n / (n + 1) + g / (n + 1)` ("running_mean").

    Args:
        optimizer: Its counts and schedules advance once per update. It sees the extra arguments of
            the last micro-batch.
        micro_batches: Gradients per update.
        reduction: "running_mean", "mean" or "sum".

    Example:
        >>> optimizer = ipujax.optim.accumulate(optax.sgd(1.0), micro_batches=2)
        >>> first, state = optimizer.update(jnp.array(1.0), optimizer.init(jnp.array(0.0)))
        >>> second, state = optimizer.update(jnp.array(3.0), state)
        >>> float(first), float(second)
        (0.0, -2.0)
    """
    count = whole_number("micro_batches", micro_batches)
    one_of("reduction", reduction, REDUCTIONS)
    inner = optax.with_extra_args_support(optimizer)

    def init(params: optax.Params) -> AccumulateState:
        wide = widen(params)
        return AccumulateState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(wide), inner.init(wide))

    def update(
        updates: optax.Updates, state: AccumulateState, params: optax.Params | None = None, **extra: object
    ) -> tuple[optax.Updates, AccumulateState]:
        chex.assert_trees_all_equal_shapes(updates, state.total)
        seen = state.micro_batch.astype(float)
        total = jax.tree.map(
            lambda a, g: add_gradient(reduction, a, g, seen=seen, weight=1.0, count=count), state.total, updates
        )
        zeros = optax.tree.zeros_like(total)

        def apply() -> tuple[optax.Updates, AccumulateState]:
            step, after = inner.update(total, state.inner, widen(params), **extra)
            start = jnp.zeros_like(state.micro_batch)
            return cast_like(step, zeros), AccumulateState(start, zeros, cast_like(after, state.inner))

        def wait() -> tuple[optax.Updates, AccumulateState]:
            return zeros, AccumulateState(state.micro_batch + 1, total, state.inner)

        return jax.lax.cond(state.micro_batch == count - 1, apply, wait)

    return optax.GradientTransformationExtraArgs(init, update)
