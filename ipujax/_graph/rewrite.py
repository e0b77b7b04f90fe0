"""Replaces every matmul and convolution of a program, however deeply it is nested."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, primitives

from ipujax._graph.convolution import convolve
from ipujax._graph.matmul import contracts_rows, multiply_rows
from ipujax._graph.partials import convolve_in_half, multiply_in_half
from ipujax._graph.program import PRODUCTS, Program, at_any_depth, bind, flatten, opened, read, run, shape_of
from ipujax._precision import Precision
from ipujax.optim._rounding import keep_rounding


def rewriter(precision: Precision, on_cpu: bool) -> Callable[[Program], Program]:
    """The rewrite that applies `precision` and, on a CPU, puts products in the forms that run quickly."""
    lowered = precision.compute != "float32"

    def is_target(equation: JaxprEqn) -> bool:
        if lowered:
            return equation.primitive in PRODUCTS
        return on_cpu and (equation.primitive is primitives.conv_general_dilated_p or contracts_rows(equation))

    def affected(equations: Any) -> bool:
        return any(map(is_target, at_any_depth(equations)))

    def product(equation: JaxprEqn, operands: list[jax.Array], rounded: bool) -> jax.Array:
        changed = {"preferred_element_type": jnp.dtype(precision.compute), "precision": None} if rounded else {}
        is_dot = equation.primitive is primitives.dot_general_p
        if rounded and precision.partials == "float16":
            return (multiply_in_half if is_dot else convolve_in_half)(operands[0], operands[1], equation.params)
        if on_cpu and not is_dot:
            return convolve(operands[0], operands[1], equation.params | changed)
        if on_cpu and contracts_rows(equation):
            return multiply_rows(operands[0], operands[1], equation.params | changed)
        return bind(equation, operands, **changed)[0]

    def retrace(program: Program) -> Any:
        casts: dict[Var, jax.Array] = {}  # shared by both passes, so that the narrow copy is the one stashed

        def narrow(atom: Any, value: Any) -> jax.Array:
            cast = casts.get(atom) if isinstance(atom, Var) else None
            if cast is None:
                cast = keep_rounding(jnp.asarray(value), precision.compute).astype(precision.compute)
            if isinstance(atom, Var):
                casts[atom] = cast
            return cast

        def apply(equation: JaxprEqn, arguments: list[Any]) -> list[Any]:
            if not is_target(equation):
                inner = equation.params.items() if affected([equation]) else ()
                return bind(equation, arguments, **{name: within(value) for name, value in inner})
            floating = all(jnp.issubdtype(shape_of(atom).dtype, jnp.floating) for atom in equation.invars)
            if lowered and floating:
                arguments = list(map(narrow, equation.invars, arguments))
            result = product(equation, arguments, lowered and floating).astype(shape_of(equation.outvars[0]).dtype)
            return [keep_rounding(result, precision.compute) if floating else result]

        def replay(*arguments: Any) -> list[Any]:
            values = program.constants | dict(zip(program.inputs, arguments, strict=True))
            run(program.equations, values, apply)
            return read(values, program.outputs)

        avals: list[Any] = [var.aval for var in program.inputs]
        return jax.make_jaxpr(replay)(*(jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals))

    def within(parameter: Any) -> Any:
        if isinstance(parameter, ClosedJaxpr | Jaxpr) and affected(parameter.eqns):
            new = retrace(opened(parameter))
            return new if isinstance(parameter, ClosedJaxpr) else new.jaxpr
        if isinstance(parameter, tuple) and any(isinstance(item, ClosedJaxpr | Jaxpr) for item in parameter):
            return getattr(type(parameter), "_make", tuple)(map(within, parameter))
        return parameter

    return lambda program: flatten(retrace(program), final=True) if affected(program.equations) else program
