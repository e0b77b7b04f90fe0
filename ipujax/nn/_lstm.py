"""An LSTM layer with Keras's conventions."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ipujax._compiler.marks import scan_segments
from ipujax._util.checks import flag, whole_number
from ipujax.nn._passes import Given, State
from ipujax.nn._recurrence import recur


class LSTM(nnx.Module):
    """An LSTM over inputs of shape [batch, time, in_features].

    The weights are Keras's: `kernel` [in, 4H] (Glorot uniform), `recurrent_kernel` [H, 4H] (orthogonal)
    and `bias` [4H] (one for the forget gate, otherwise zero), with the gates in the order i, f, g, o.
    It has a hand-written gradient, so forward-mode differentiation (`jax.jvp`) is not available.

    Args:
        in_features, hidden_features: The sizes of an input and of the state.
        dropout: The share of input features dropped in training, with one mask for all time steps.
        checkpoints: States kept for the backward pass, which rebuilds the steps between them. With
            `return_sequences` it keeps the outputs too, and rebuilds from them, which is quicker.
        return_sequences: Returns every step's output, [batch, time, H], rather than the last, [batch, H].
        return_state: Returns `(output, h, c)`.

    Example:
        >>> lstm = ipujax.nn.LSTM(3, 8, checkpoints=1, return_sequences=True, rngs=nnx.Rngs(0))
        >>> lstm(jnp.ones((2, 10, 3))).shape
        (2, 10, 8)
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        dropout: float = 0.0,
        checkpoints: int = 0,
        return_sequences: bool = False,
        return_state: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}.")
        self.in_features = whole_number("in_features", in_features)
        self.hidden_features = hidden = whole_number("hidden_features", hidden_features)
        self.checkpoints = whole_number("checkpoints", checkpoints, minimum=0)
        self.return_sequences = flag("return_sequences", return_sequences)
        self.return_state = flag("return_state", return_state)
        self.kernel = nnx.Param(nnx.initializers.glorot_uniform()(rngs.params(), (in_features, 4 * hidden)))
        self.recurrent_kernel = nnx.Param(nnx.initializers.orthogonal()(rngs.params(), (hidden, 4 * hidden)))
        self.bias = nnx.Param(jnp.zeros(4 * hidden).at[hidden : 2 * hidden].set(1))
        self.dropout = nnx.Dropout(dropout, broadcast_dims=(1,), rngs=rngs if dropout else None)

    def __call__(self, inputs: jax.Array, initial_state: State | None = None) -> Any:
        """`initial_state` is `(h, c)`, each [batch, H]; by default zeros."""
        if inputs.ndim != 3 or inputs.shape[2] != self.in_features or not inputs.shape[1]:
            raise ValueError(f"LSTM takes inputs of shape [batch, time >= 1, {self.in_features}], got {inputs.shape}.")
        kernel, recurrent, bias = self.kernel[...], self.recurrent_kernel[...], self.bias[...]
        dtype = jnp.result_type(inputs, kernel)
        shape = (inputs.shape[0], self.hidden_features)
        if initial_state is None:
            initial_state = (jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))
        if [jnp.shape(part) for part in initial_state] != [shape, shape]:
            found = [jnp.shape(part) for part in initial_state]
            raise ValueError(f"initial_state must be (h, c), each of shape {shape}; got shapes {found}.")

        weights = kernel.astype(dtype), recurrent.astype(dtype), bias.astype(dtype)
        from_outputs = self.return_sequences and self.checkpoints > 0

        def segment(state: State, steps: jax.Array, _: int) -> tuple[State, jax.Array | None]:
            return recur(self.return_sequences, from_outputs, Given(*weights, steps, *state))

        steps = jnp.swapaxes(self.dropout(inputs), 0, 1).astype(dtype)
        start = (jnp.asarray(initial_state[0], dtype), jnp.asarray(initial_state[1], dtype))
        (h, c), outputs = scan_segments(
            segment, start, steps, len(steps), self.checkpoints, rebuilds_itself=from_outputs
        )
        output = h if outputs is None else jnp.swapaxes(outputs, 0, 1)
        return (output, h, c) if self.return_state else output
