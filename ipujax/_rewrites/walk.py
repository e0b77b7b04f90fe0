"""Replaces chosen operations of a jaxpr, however deeply they are nested."""

from collections.abc import Callable, Iterable

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from ipujax._graph.equations import FlatJaxpr, at_any_depth, bind, flatten, opened, read, run, shape_of

Replacement = Callable[[JaxprEqn, list[jax.Array]], jax.Array]


def replace_operations(
    flat: FlatJaxpr, is_target: Callable[[JaxprEqn], bool], make_replacement: Callable[[], Replacement]
) -> FlatJaxpr:
    """Traces `flat` again, with each target computed by a replacement.

    Each loop body or branch gets a replacement of its own, which may therefore remember traced values.
    """

    def affected(equations: Iterable[JaxprEqn]) -> bool:
        return any(map(is_target, at_any_depth(equations)))

    def retrace(body: FlatJaxpr) -> ClosedJaxpr:
        replacement = make_replacement()

        def apply(equation: JaxprEqn, arguments: list[jax.Array]) -> list[jax.Array]:
            if is_target(equation):
                return [replacement(equation, arguments)]
            inner = equation.params.items() if affected([equation]) else ()
            return bind(equation, arguments, **{name: within(value) for name, value in inner})

        def replay(*arguments: jax.Array) -> list[jax.Array]:
            values = body.constants | dict(zip(body.inputs, arguments, strict=True))
            run(body.equations, values, apply)
            return read(values, body.outputs)

        return jax.make_jaxpr(replay)(*(shape_of(var, keep_weak_type=True) for var in body.inputs))

    def within(parameter: object) -> object:
        if isinstance(parameter, ClosedJaxpr | Jaxpr) and affected(parameter.eqns):
            new = retrace(opened(parameter))
            return new if isinstance(parameter, ClosedJaxpr) else new.jaxpr
        if isinstance(parameter, tuple) and any(isinstance(item, ClosedJaxpr | Jaxpr) for item in parameter):
            return getattr(type(parameter), "_make", tuple)(map(within, parameter))
        return parameter

    return flatten(retrace(flat), final=True) if affected(flat.equations) else flat
