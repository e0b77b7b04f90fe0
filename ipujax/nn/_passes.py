"""The LSTM's three passes through time: forward, rebuilding the gates, and backward.

These define what the CPU kernels compute. The fields of each tuple are in the order of a kernel's arrays, and a
sequence is [time, batch, features].

Autodiff would add to the weights' gradient at every step. Here that is one large matmul for a chunk of steps, small
enough to stay in the cache.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier as once  # else XLA repeats the work in each reader, unvectorised

from ipujax.optim._trees import wide_type

State = tuple[jax.Array, jax.Array]  # (h, c)

_CHUNK_ROWS = 512


class Given(NamedTuple):
    kernel: jax.Array
    recurrent: jax.Array
    bias: jax.Array
    steps: jax.Array
    h: jax.Array
    c: jax.Array


class Forward(NamedTuple):
    h: jax.Array
    c: jax.Array
    outputs: jax.Array | None
    previous_cs: jax.Array | None
    gates: jax.Array | None


class Kept(NamedTuple):
    """What the backward pass reads."""

    kernel: jax.Array
    recurrent: jax.Array
    steps: jax.Array
    first_h: jax.Array
    outputs: jax.Array
    previous_cs: jax.Array
    gates: jax.Array


class Incoming(NamedTuple):
    """The gradients of the last state and, if any are used, of the outputs."""

    h: jax.Array
    c: jax.Array
    outputs: jax.Array | None


class Gradients(NamedTuple):
    h: jax.Array
    c: jax.Array
    steps: jax.Array | None
    kernel: jax.Array | None
    recurrent: jax.Array | None
    bias: jax.Array | None


def forward(given: Given, *, outputs: bool, gates: bool) -> Forward:
    """The last state and, if asked for, every h, and the gates and the c that each step began with."""
    weights = jnp.concatenate([given.kernel, given.recurrent])

    def step(state: State, x: jax.Array) -> tuple[State, list[jax.Array | None]]:
        h, c = state
        active = _activate(jnp.concatenate([x, h], axis=1) @ weights + given.bias[None])
        i, f, g, o = jnp.split(active, 4, axis=1)
        new_c = once(f * c + i * g)
        new_h = once(o * jnp.tanh(new_c))
        return (new_h, new_c), [new_h if outputs else None, *((c, active) if gates else (None, None))]

    (h, c), sequences = jax.lax.scan(step, (given.h, given.c), given.steps)
    return Forward(h, c, *sequences)


def rebuild(operands: tuple[Given, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """`previous_cs` and `gates` from the outputs. With every h known, the gates are one matmul, and only c a loop."""
    given, outputs = operands
    inputs = jnp.concatenate([given.steps, _previous(given.h, outputs)], axis=-1)
    gates = _activate(inputs @ jnp.concatenate([given.kernel, given.recurrent]) + given.bias[None, None])

    def step(c: jax.Array, gates: jax.Array) -> tuple[jax.Array, jax.Array]:
        i, f, g, _ = jnp.split(gates, 4, axis=1)
        return f * c + i * g, c

    return jax.lax.scan(step, given.c, gates)[1], gates


def backward(operands: tuple[Kept, Incoming], *, of_steps: bool, of_weights: bool) -> Gradients:
    """The first state's gradient and, if asked for, those of the steps and of the weights."""
    kept, incoming = operands
    length, rows, features = kept.steps.shape
    previous_hs = _previous(kept.first_h, kept.outputs)
    # The rows that carry a gradient back: those for the inputs only if it is wanted.
    weights = jnp.concatenate([kept.kernel, kept.recurrent]) if of_steps else kept.recurrent
    take = partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)

    def step(d_state: State, time: jax.Array) -> tuple[State, tuple[jax.Array, jax.Array]]:
        dh, dc = d_state
        if incoming.outputs is not None:
            dh = once(dh + take(incoming.outputs, time, 1)[0])
        return _step_back(weights, dh, dc, *once((take(kept.previous_cs, time, 1)[0], take(kept.gates, time, 1)[0])))

    def chunk(size: int, carry: tuple[State, State], start: jax.Array | int) -> tuple[tuple[State, State], jax.Array]:
        d_state, (d_weights, d_bias) = carry
        d_state, stacked = jax.lax.scan(step, d_state, start + jnp.arange(size), reverse=True)
        d_logits, d_inputs = stacked
        if of_weights:
            d_logits = d_logits.reshape(size * rows, len(d_bias))
            inputs = jnp.concatenate([take(kept.steps, start, size), take(previous_hs, start, size)], axis=-1)
            d_weights += (once(inputs.reshape(size * rows, len(d_weights)).T) @ d_logits).astype(d_weights.dtype)
            d_bias += d_logits.sum(0, d_bias.dtype)
        return (d_state, (d_weights, d_bias)), d_inputs

    # With zeros_like, a caller's shard_map sees these vary between devices as the gates do.
    dtype, shape = kept.gates.dtype, (features + len(kept.recurrent), kept.gates.shape[-1])
    totals = jnp.zeros_like(kept.gates, wide_type(dtype), shape)
    carry, pieces = ((incoming.h, incoming.c), (totals, totals[0])), []
    size = min(max(_CHUNK_ROWS // max(rows, 1), 1), length)
    whole = length - length % size
    if whole < length:
        carry, late = chunk(length - whole, carry, whole)
        pieces = [late]
    (d_state, sums), early = jax.lax.scan(partial(chunk, size), carry, jnp.arange(0, whole, size), reverse=True)
    d_steps = jnp.concatenate([early.reshape(whole, *early.shape[2:]), *pieces]) if of_steps else None
    if not of_weights:
        return Gradients(*d_state, d_steps, None, None, None)
    d_weights, d_bias = (total.astype(dtype) for total in sums)
    return Gradients(*d_state, d_steps, d_weights[:features], d_weights[features:], d_bias)


def _previous(first: jax.Array, sequence: jax.Array) -> jax.Array:
    return jnp.concatenate([first[None], sequence[:-1]])


def _activate(logits: jax.Array) -> jax.Array:
    """Gates i, f, g, o along the last axis, from a single tanh, as sigmoid(x) = (1 + tanh(x / 2)) / 2."""
    scale = np.repeat([0.5, 0.5, 1, 0.5], logits.shape[-1] // 4).astype(logits.dtype)
    scale = np.expand_dims(scale, tuple(range(logits.ndim - 1)))
    return once(jnp.tanh(logits * scale) * scale + (1 - scale))


def _step_back(
    weights: jax.Array, dh: jax.Array, dc: jax.Array, previous_c: jax.Array, gates: jax.Array
) -> tuple[State, tuple[jax.Array, jax.Array]]:
    i, f, g, o = jnp.split(gates, 4, axis=1)
    squashed = once(jnp.tanh(f * previous_c + i * g))
    dc = once(dc + dh * o * (1 - squashed * squashed))
    parts = [dc * g * i * (1 - i), dc * previous_c * f * (1 - f), dc * i * (1 - g * g), dh * squashed * o * (1 - o)]
    d_logits = once(jnp.concatenate(parts, axis=1))
    # The weights are on the left, since a CPU repacks a matmul's right operand at every call.
    d_input, dh = jnp.split(once(once(weights @ once(d_logits.T)).T), [len(weights) - dh.shape[1]], axis=1)
    return (dh, dc * f), (d_logits, d_input)
