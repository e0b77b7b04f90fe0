"""Turns each `whole_batch` of a trace into the reading of inputs, which a rehearsal will fill."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ipujax._compiler.gathering import whole_batch_p
from ipujax._compiler.tracing.equations import FlatJaxpr, descendants, nested, variables
from ipujax._compiler.tracing.flattening import inlined
from ipujax._compiler.tracing.refusals import source_line


class Gathered(NamedTuple):
    """The inputs for one array that goes through `whole_batch`."""

    rows: Var  # those of the whole batch
    seed: Var  # the gradient for this micro-batch's rows, from the losses of all micro-batches


@jax.custom_vjp
def _exchanged(own: jax.Array, rows: jax.Array, seed: jax.Array) -> jax.Array:
    return rows


def _seeded(seed: jax.Array, _: jax.Array) -> tuple[jax.Array | None, None, None]:
    """The gradient of this micro-batch's loss is in the seeds already."""
    return seed if jnp.issubdtype(seed.dtype, jnp.inexact) else None, None, None


_exchanged.defvjp(lambda own, rows, seed: (rows, seed), _seeded)


def with_gathered_inputs(flat: FlatJaxpr) -> tuple[FlatJaxpr, list[Gathered]]:
    """Each call becomes one equation, whose operands are the micro-batch's own rows and then the two new inputs."""
    _refuse_nested_and_chained(flat.equations)
    equations, gathered = list(flat.equations), list[Gathered]()
    for index, call in enumerate(flat.equations):
        if call.primitive is whole_batch_p:
            gathered.append(Gathered(Var(call.outvars[0].aval), Var(call.invars[0].aval)))
            [equation], _ = inlined(_exchanged, [*call.invars, *gathered[-1]], call)
            equations[index] = equation.replace(outvars=call.outvars)
    return replace(flat, inputs=[*flat.inputs, *jax.tree.leaves(gathered)], equations=equations), gathered


def from_gathered_alone(equations: list[JaxprEqn], gathered: list[Gathered], batch: list[Var]) -> set[Var]:
    """The values that depend on the batch, but only through `whole_batch`."""
    if not (rows := {own.rows for own in gathered}):
        return set()
    others = [equation for equation in equations if rows.isdisjoint(variables(equation.invars))]
    return descendants(equations, rows) - descendants(others, batch)


def _refuse_nested_and_chained(equations: list[JaxprEqn]) -> None:
    for equation in equations:
        for inner in (inner for inner in nested(equation) if inner.primitive is whole_batch_p):
            raise ValueError(
                f"whole_batch at {source_line(inner, equation)} is inside a {equation.primitive.name.rstrip('2')}, "
                "which runs as one operation and cannot wait for the other micro-batches. Call it on its result."
            )
    calls = [equation for equation in equations if equation.primitive is whole_batch_p]
    later = descendants(equations, [call.outvars[0] for call in calls]) if calls else set()
    for call in (call for call in calls if not later.isdisjoint(variables(call.invars))):
        raise ValueError(
            f"whole_batch at {source_line(call)} is given a value that depends on an earlier whole_batch, which would "
            "take a further pass over the batch. Gather all that it needs at first, and compute it for all the rows."
        )
