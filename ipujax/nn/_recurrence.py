"""The LSTM's time loop, with a hand-written gradient.

Inside the loops a sample is a column, so that the weights are the left operand of each step's matmul:
a CPU repacks the right one at every call. Autodiff would add to the weights' gradient at every step;
here that is one large matmul for a chunk of steps, small enough to stay in the cache.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.lax import optimization_barrier as once  # else XLA repeats the work in each reader, unvectorised

from ipujax.optim._trees import wide_type

State = tuple[jax.Array, jax.Array]
Results = tuple[State, jax.Array | None]  # the last (h, c), and every h if they are wanted
Cotangent = jax.Array | SymbolicZero
Totals = tuple[State, jax.Array, jax.Array]  # the gradients of the state, the weights and the bias

_CHUNK_COLUMNS = 512


class _Kept(NamedTuple):
    """What the backward pass needs of a step, or of all steps when stacked."""

    previous_h: jax.Array
    previous_c: jax.Array
    gates: jax.Array


Saved = tuple[jax.Array, jax.Array, _Kept]  # the weights that carry a gradient back, the inputs, and the rest


def _activate(logits: jax.Array) -> jax.Array:
    """Gates i, f, g, o from a single tanh, as sigmoid(x) = (1 + tanh(x / 2)) / 2."""
    scale = np.repeat([0.5, 0.5, 1, 0.5], len(logits) // 4).astype(logits.dtype)[:, None]
    return once(jnp.tanh(logits * scale) * scale + (1 - scale))


def _forward(
    sequences: bool, weights: jax.Array, bias: jax.Array, steps: jax.Array, state: State
) -> tuple[Results, _Kept]:
    def step(state: State, x: jax.Array) -> tuple[State, tuple[jax.Array | None, _Kept]]:
        h, c = state
        gates = _activate(weights @ jnp.concatenate([x.T, h]) + bias[:, None])
        i, f, g, o = jnp.split(gates, 4)
        new_c = once(f * c + i * g)
        new_h = once(o * jnp.tanh(new_c))
        return (new_h, new_c), (new_h.T if sequences else None, _Kept(h.T, c, gates))

    (h, c), (outputs, kept) = jax.lax.scan(step, (state[0].T, state[1].T), steps)
    return ((h.T, c.T), outputs), kept


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def recur(sequences: bool, weights: jax.Array, bias: jax.Array, steps: jax.Array, state: State) -> Results:
    """The last (h, c) and, if `sequences`, every h.

    Args:
        weights: [4 * hidden, features + hidden]: both kernels, joined and transposed.
        steps: [time, batch, features].
    """
    return _forward(sequences, weights, bias, steps, state)[0]


def _recur_forward(
    sequences: bool,
    weights: CustomVJPPrimal,
    bias: CustomVJPPrimal,
    steps: CustomVJPPrimal,
    state: tuple[CustomVJPPrimal, CustomVJPPrimal],
) -> tuple[Results, Saved]:
    results, kept = _forward(sequences, weights.value, bias.value, steps.value, (state[0].value, state[1].value))
    # The rows that carry a gradient back: those for the inputs only if it is wanted.
    backward = weights.value[:, 0 if steps.perturbed else steps.value.shape[-1] :].T
    return results, (backward, steps.value, kept)


def _step_back(
    backward: jax.Array, dh: jax.Array, dc: jax.Array, previous_c: jax.Array, gates: jax.Array
) -> tuple[State, tuple[jax.Array, jax.Array]]:
    i, f, g, o = jnp.split(gates, 4)
    squashed = once(jnp.tanh(f * previous_c + i * g))
    dc = once(dc + dh * o * (1 - squashed * squashed))
    parts = [dc * g * i * (1 - i), dc * previous_c * f * (1 - f), dc * i * (1 - g * g), dh * squashed * o * (1 - o)]
    d_logits = jnp.concatenate(parts)
    d_input, dh = jnp.split(backward @ d_logits, [len(backward) - len(dh)])
    return (dh, dc * f), (d_logits, d_input.T)


def _recur_backward(
    _: bool, saved: Saved, cotangents: tuple[tuple[Cotangent, Cotangent], Cotangent | None]
) -> tuple[jax.Array, jax.Array, jax.Array | None, State]:
    backward, steps, (previous_hs, previous_cs, gates) = saved
    d_last, d_outputs = cotangents
    length, rows, features = steps.shape
    take = partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)

    def step(d_state: State, time: jax.Array) -> tuple[State, tuple[jax.Array, jax.Array]]:
        dh, dc = d_state
        if d_outputs is not None and not isinstance(d_outputs, SymbolicZero):
            dh = once(dh + take(d_outputs, time, 1)[0].T)
        return _step_back(backward, dh, dc, *once((take(previous_cs, time, 1)[0], take(gates, time, 1)[0])))

    def chunk(size: int, carry: Totals, start: jax.Array | int) -> tuple[Totals, jax.Array]:
        d_state, d_weights, d_bias = carry
        d_state, stacked = jax.lax.scan(step, d_state, start + jnp.arange(size), reverse=True)
        d_logits, d_inputs = stacked
        d_logits = once(d_logits.swapaxes(0, 1).reshape(len(d_bias), size * rows))
        inputs = jnp.concatenate([take(steps, start, size), take(previous_hs, start, size)], axis=-1)
        d_weights += (d_logits @ inputs.reshape(size * rows, d_weights.shape[1])).astype(d_weights.dtype)
        return (d_state, d_weights, d_bias + d_logits.sum(1, d_bias.dtype)), d_inputs

    # With zeros_like, a caller's shard_map sees these vary between devices as the gates do.
    dh, dc = (jnp.zeros_like(gates, shape=d.shape[::-1]) if isinstance(d, SymbolicZero) else d.T for d in d_last)
    totals = jnp.zeros_like(gates, wide_type(gates.dtype), (gates.shape[1], features + previous_hs.shape[-1]))
    carry, pieces = ((dh, dc), totals, totals[:, 0]), []
    size = min(max(_CHUNK_COLUMNS // max(rows, 1), 1), length)
    whole = length - length % size
    if whole < length:
        carry, late = chunk(length - whole, carry, whole)
        pieces = [late]
    ((dh, dc), *sums), early = jax.lax.scan(partial(chunk, size), carry, jnp.arange(0, whole, size), reverse=True)
    d_steps = jnp.concatenate([early.reshape(whole, *early.shape[2:]), *pieces])
    d_weights, d_bias = (total.astype(gates.dtype) for total in sums)
    return d_weights, d_bias, d_steps if d_steps.shape == steps.shape else None, (dh.T, dc.T)


recur.defvjp(_recur_forward, _recur_backward, symbolic_zeros=True)
