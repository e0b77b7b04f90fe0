"""Lets a checkpointed scan read each segment straight from the batch.

XLA copies out whatever a loop takes, so the loop would hold a whole micro-batch a second time. Selecting
and rearranging the rows inside its body copies only a segment of them.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._graph.equations import VIEWS, Rule, bind, needed_for, opened, run, scan_operands, variables
from ipujax._marks import SEGMENTS_SCOPE

Handle = TypeVar("Handle")  # a pytree of arrays

_REARRANGEMENTS = (*VIEWS, primitives.slice_p, primitives.convert_element_type_p)


def runs_in_segments(equation: JaxprEqn) -> bool:
    return equation.primitive is primitives.scan_p and SEGMENTS_SCOPE in str(equation.source_info.name_stack)


def rearrangements(equations: list[JaxprEqn], sources: Iterable[Var]) -> list[JaxprEqn]:
    """The equations that only select, move or cast the elements of `sources`."""
    reached, found = set(sources), []
    for equation in equations:
        if equation.primitive in _REARRANGEMENTS and not reached.isdisjoint(variables(equation.invars)):
            reached.update(equation.outvars)
            found.append(equation)
    return found


def streaming(batch: Mapping[Var, Callable[[Handle], jax.Array]], handle: Handle, equations: list[JaxprEqn]) -> Rule:
    """For `run`. `batch` has, for each input from the batch, a function that gets the micro-batch's from `handle`."""
    views = rearrangements(equations, batch)
    rearranged = {*batch, *(var for equation in views for var in equation.outvars)}

    def apply(equation: JaxprEqn, arguments: list[jax.Array]) -> list[jax.Array]:
        if not runs_in_segments(equation):
            return bind(equation, arguments)
        body, options = opened(equation.params["jaxpr"]), equation.params
        constants, start, stacked = scan_operands(equation, arguments)
        atoms = scan_operands(equation, equation.invars).stacked
        streamed = {i: atom for i, atom in enumerate(atoms) if isinstance(atom, Var) and atom in rearranged}
        if not streamed:
            return bind(equation, arguments)

        def step(carry: list[jax.Array], inputs: tuple[jax.Array, list]) -> tuple[list[jax.Array], list[jax.Array]]:
            index, xs = inputs
            # Tied to the step, or XLA would move the selection back out of the loop.
            which, index = jax.lax.optimization_barrier((handle, index))
            again = {var: select(which) for var, select in batch.items()}
            run(needed_for(views, streamed.values()), again)
            for i, var in streamed.items():
                xs[i] = jax.lax.dynamic_index_in_dim(again[var], index, 0, False, allow_negative_indices=False)
            outputs = body(*constants, *carry, *xs)
            return outputs[: len(carry)], outputs[len(carry) :]

        inputs = jnp.arange(options["length"]), [None if i in streamed else x for i, x in enumerate(stacked)]
        last, ys = jax.lax.scan(step, start, inputs, reverse=options["reverse"], unroll=options["unroll"])
        return [*last, *ys]

    return apply
