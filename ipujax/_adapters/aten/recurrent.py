"""LSTM, GRU and plain recurrent layers, with a loop for each layer and direction. Time is the first axis."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipujax._adapters.aten.calls import Call, Rule
from ipujax._adapters.aten.operands import cast
from ipujax._adapters.aten.randomness import drop
from ipujax.nn._passes import Given
from ipujax.nn._recurrence import recur

State = tuple[Array, ...]  # (h,) or (h, c)


class _Weights(NamedTuple):
    """One direction's, in PyTorch's order. A matrix is [out, in]."""

    input: Array
    hidden: Array
    input_bias: Array
    hidden_bias: Array
    projection: Array | None = None


Layer = Callable[[_Weights, State, Array], tuple[State, Array]]


def _times(x: Array, matrix: Array) -> Array:
    return lax.dot_general(x, matrix, (((x.ndim - 1,), (1,)), ((), ())))


def _lstm(weights: _Weights, state: State, steps: Array) -> tuple[State, Array]:
    bias, projection = weights.input_bias + weights.hidden_bias, weights.projection
    if projection is None:
        last, outputs = recur(True, False, Given(weights.input.T, weights.hidden.T, bias, steps, *state))
        assert outputs is not None
        return last, outputs

    def step(state: State, from_input: Array) -> tuple[State, Array]:
        i, f, g, o = jnp.split(from_input + _times(state[0], weights.hidden), 4, -1)
        c = lax.logistic(f) * state[1] + lax.logistic(i) * lax.tanh(g)
        h = _times(lax.logistic(o) * lax.tanh(c), projection)
        return (h, c), h

    return lax.scan(step, state, _times(steps, weights.input) + bias)


def _gru(weights: _Weights, state: State, steps: Array) -> tuple[State, Array]:
    def step(state: State, from_input: Array) -> tuple[State, Array]:
        reset_x, keep_x, new_x = jnp.split(from_input, 3, -1)
        reset_h, keep_h, new_h = jnp.split(_times(state[0], weights.hidden) + weights.hidden_bias, 3, -1)
        new = lax.tanh(new_x + lax.logistic(reset_x + reset_h) * new_h)
        h = new + lax.logistic(keep_x + keep_h) * (state[0] - new)
        return (h,), h

    return lax.scan(step, state, _times(steps, weights.input) + weights.input_bias)


def _plain(activation: Callable[[Array], Array], weights: _Weights, state: State, steps: Array) -> tuple[State, Array]:
    def step(state: State, from_input: Array) -> tuple[State, Array]:
        h = activation(from_input + _times(state[0], weights.hidden))
        return (h,), h

    return lax.scan(step, state, _times(steps, weights.input) + (weights.input_bias + weights.hidden_bias))


def _grouped(params: Sequence[Array], count: int, has_biases: bool) -> list[_Weights]:
    size = len(params) // count
    groups = [params[start : start + size] for start in range(0, len(params), size)]
    zeros = [] if has_biases else [jnp.zeros(len(params[0]), params[0].dtype)] * 2
    return [_Weights(*group[:2], *zeros, *group[2:]) for group in groups]


def stack_of(
    layer: Layer,
    call: Call,
    input: Array,
    hx: Array | Sequence[Array],
    params: Sequence[Array],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Array]:
    """The last layer's outputs, and then each part of the final state, stacked by layer and direction."""
    directions = 1 + bidirectional
    weights = _grouped([cast(each, call.dtype) for each in params], num_layers * directions, has_biases)
    starts = [cast(each, call.dtype) for each in (hx if isinstance(hx, Sequence) else [hx])]
    steps = cast(input.swapaxes(0, 1) if batch_first else input, call.dtype)
    finals = []
    for depth in range(num_layers):
        if depth and train and dropout:
            steps, _ = drop(call, steps, dropout)
        outputs = []
        for backwards in range(directions):
            index = depth * directions + backwards
            start = tuple(part[index] for part in starts)
            final, output = layer(weights[index], start, steps[::-1] if backwards else steps)
            finals.append(final)
            outputs.append(output[::-1] if backwards else output)
        steps = jnp.concatenate(outputs, -1)
    return [steps.swapaxes(0, 1) if batch_first else steps, *map(jnp.stack, zip(*finals, strict=True))]


RULES: dict[str, Rule] = {
    "aten.gru.input": partial(stack_of, _gru),
    "aten.lstm.input": partial(stack_of, _lstm),
    "aten.rnn_relu.input": partial(stack_of, partial(_plain, jax.nn.relu)),
    "aten.rnn_tanh.input": partial(stack_of, partial(_plain, lax.tanh)),
}
