"""The LSTM's time loop, with a hand-written gradient.

Autodiff of a plain loop adds to both weight gradients at every step. Here each loop does one matmul a
step, and everything that does not depend on the step before is one large matmul outside it.
"""

from typing import Any

import jax
import jax.numpy as jnp

State = tuple[jax.Array, jax.Array]


def _activate(logits: jax.Array) -> jax.Array:
    """Gates i, f, g, o from a single tanh, as sigmoid(x) = (1 + tanh(x / 2)) / 2."""
    is_candidate = jnp.arange(logits.shape[-1]) // (logits.shape[-1] // 4) == 2
    scale = jnp.where(is_candidate, 1, 0.5).astype(logits.dtype)
    # The barrier stops XLA from computing the tanh again in each of its readers.
    return jax.lax.optimization_barrier(jnp.tanh(logits * scale) * scale + (1 - scale))


def _forward(projected: jax.Array, recurrent: jax.Array, state: State, keep: bool) -> Any:
    def step(state: State, inputs: jax.Array) -> tuple[State, Any]:
        h, c = state
        gates = _activate(inputs + h @ recurrent)
        i, f, g, o = jnp.split(gates, 4, axis=-1)
        new_c = f * c + i * g
        new_h = o * jnp.tanh(new_c)
        return (new_h, new_c), (new_h, gates, c) if keep else new_h

    return jax.lax.scan(step, state, projected)


@jax.custom_vjp
def recur(projected: jax.Array, recurrent: jax.Array, state: State) -> tuple[State, jax.Array]:
    """The last (h, c) and every h, from the projected inputs [time, batch, 4 * hidden]."""
    return _forward(projected, recurrent, state, keep=False)


def _recur_forward(projected: jax.Array, recurrent: jax.Array, state: State) -> Any:
    last, (hs, gates, previous_cs) = _forward(projected, recurrent, state, keep=True)
    return (last, hs), (recurrent, state[0], hs, gates, previous_cs)


def _recur_backward(saved: Any, cotangents: Any) -> Any:
    recurrent, first_h, hs, all_gates, previous_cs = saved
    d_last, d_hs = cotangents
    transposed = jax.lax.optimization_barrier(recurrent.T)

    def step(d_state: State, inputs: Any) -> tuple[State, jax.Array]:
        gates, previous_c, d_output = inputs
        i, f, g, o = jnp.split(gates, 4, axis=-1)
        squashed = jnp.tanh(f * previous_c + i * g)
        dh = d_state[0] + d_output
        dc = d_state[1] + dh * o * (1 - squashed * squashed)
        parts = [
            dc * g * i * (1 - i),
            dc * previous_c * f * (1 - f),
            dc * i * (1 - g * g),
            dh * squashed * o * (1 - o),
        ]
        d_logits = jnp.concatenate(parts, axis=-1)
        return (d_logits @ transposed, dc * f), d_logits

    d_first, d_projected = jax.lax.scan(step, d_last, (all_gates, previous_cs, d_hs), reverse=True)
    previous_hs = jnp.concatenate([first_h[None], hs[:-1]])
    d_recurrent = previous_hs.reshape(-1, hs.shape[-1]).T @ d_projected.reshape(-1, d_projected.shape[-1])
    return d_projected, d_recurrent, d_first


recur.defvjp(_recur_forward, _recur_backward)
