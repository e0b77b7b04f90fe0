"""The LSTM's time loop with its hand-written gradient, which keeps the gates or rebuilds them."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from ipujax._compiler.fusible import fusible
from ipujax.nn._passes import Given, Incoming, Kept, State, backward, forward, rebuild

Results = tuple[State, jax.Array | None]  # the last (h, c), and every h if they are wanted
Cotangent = jax.Array | SymbolicZero


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Wanted:
    """Which gradients the caller takes."""

    steps: bool
    weights: bool


class _Saved(NamedTuple):
    given: Given
    outputs: jax.Array
    cells: tuple[jax.Array, jax.Array] | None  # each step's previous c and gates, unless they are to be rebuilt
    wanted: _Wanted


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def recur(sequences: bool, rebuilds: bool, given: Given) -> Results:
    """The last (h, c) and, if `sequences`, every h. If it `rebuilds`, only every h waits for the backward pass."""
    made = fusible("lstm_forward", partial(forward, outputs=sequences, gates=False), given)
    return (made.h, made.c), made.outputs


def _recur_forward(sequences: bool, rebuilds: bool, primals: Given) -> tuple[Results, _Saved]:
    given, varies = (jax.tree.map(read, primals) for read in (lambda x: x.value, lambda x: x.perturbed))
    made = fusible("lstm_forward", partial(forward, outputs=True, gates=not rebuilds), given)
    assert made.outputs is not None
    cells = None if made.previous_cs is None or made.gates is None else (made.previous_cs, made.gates)
    wanted = _Wanted(varies.steps, varies.kernel or varies.recurrent or varies.bias)
    return ((made.h, made.c), made.outputs if sequences else None), _Saved(given, made.outputs, cells, wanted)


def _recur_backward(
    _sequences: bool, _rebuilds: bool, saved: _Saved, cotangents: tuple[tuple[Cotangent, Cotangent], Cotangent | None]
) -> tuple[Given]:
    given, outputs, cells, wanted = saved
    d_last, d_outputs = cotangents
    cells = cells or fusible("lstm_rebuild", rebuild, (given, outputs))
    kept = Kept(given.kernel, given.recurrent, given.steps, given.h, outputs, *cells)
    # With zeros_like, a caller's shard_map sees these vary between devices as the outputs do.
    dh, dc = (jnp.zeros_like(outputs, shape=d.shape) if isinstance(d, SymbolicZero) else d for d in d_last)
    incoming = Incoming(dh, dc, None if isinstance(d_outputs, SymbolicZero) else d_outputs)
    d = fusible("lstm_backward", partial(backward, of_steps=wanted.steps, of_weights=wanted.weights), (kept, incoming))
    return (Given(d.kernel, d.recurrent, d.bias, d.steps, d.h, d.c),)  # type: ignore[arg-type]  # None is zero


recur.defvjp(_recur_forward, _recur_backward, symbolic_zeros=True)
