"""Turns mutable arrays into plain values.

A value that passes through a `jax.Ref` leaves no trail from one equation's results to the next one's operands, and
that trail is all that the cutter follows. So each operation on a reference gets a short-lived one of its own, and
takes and returns the contents as an array.
"""

from dataclasses import replace
from functools import partial
from typing import cast

import jax
from jax.extend.core import JaxprEqn, Var

from ipujax._compiler.tracing.equations import FlatJaxpr, bind, is_ref, read, run, shape_of, variables
from ipujax._compiler.tracing.flattening import trace
from ipujax._compiler.tracing.refusals import source_line


def without_refs(flat: FlatJaxpr) -> FlatJaxpr:
    if any(map(is_ref, flat.constants)):
        raise ValueError(
            "The model or loss closes over a jax.Ref, and a pipeline cannot keep its changes in order. Make the "
            "reference inside the function, or keep the value in an nnx.Variable."
        )
    if not any(is_ref(var) for equation in flat.equations for var in equation.outvars):
        return flat

    def replay(*arguments: jax.Array) -> list[jax.Array]:
        values = flat.constants | dict(zip(flat.inputs, arguments, strict=True))

        def apply(equation: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
            if equation.primitive.name in ("new_ref", "freeze"):
                return operands
            if any(map(is_ref, equation.outvars)):
                raise ValueError(
                    f"ipujax cannot follow the reference that {equation.primitive.name} makes at "
                    f"{source_line(equation)}. Make it with jax.new_ref."
                )
            if not (refs := list(dict.fromkeys(filter(is_ref, variables(equation.invars))))):
                return bind(equation, operands)
            results, contents = _on_contents(equation, refs, operands, read(values, refs))
            values.update(zip(refs, contents, strict=True))
            return results

        run(flat.equations, values, apply)
        return read(values, flat.outputs)

    pure = trace(replay, [shape_of(var, keep_weak_type=True) for var in flat.inputs])
    # State that is handed back untouched is known by its variable.
    same = dict(zip(flat.inputs, pure.inputs, strict=True))
    outputs = [
        same.get(old, new) if isinstance(old, Var) else new for old, new in zip(flat.outputs, pure.outputs, strict=True)
    ]
    return replace(pure, outputs=outputs)


def _on_contents(
    equation: JaxprEqn, refs: list[Var], operands: list[jax.Array], contents: list[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The equation's results, and the references' new contents."""

    @jax.checkpoint  # which also keeps the derivative's references inside one operation
    def pure(operands: list[jax.Array], contents: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        own = dict(zip(refs, map(jax.new_ref, contents), strict=True))
        given = [own[atom] if is_ref(atom) else x for atom, x in zip(equation.invars, operands, strict=True)]
        return bind(equation, cast(list[jax.Array], given)), list(map(jax.freeze, own.values()))

    # JAX cannot differentiate a remat whose reference starts from a constant, so every input gets a gradient.
    differentiable = jax.custom_vjp(pure)
    differentiable.defvjp(partial(jax.vjp, pure), lambda pullback, gradients: pullback(gradients))
    return differentiable(operands, contents)
