"""Replaces operations of a jaxpr, however deeply they are nested."""

from collections.abc import Callable, Iterable

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from ipujax._compiler.tracing.equations import FlatJaxpr, Rule, at_any_depth, bind, is_ref, opened, shape_of
from ipujax._compiler.tracing.flattening import flatten

Replacement = Callable[[JaxprEqn, list[jax.Array]], jax.Array | list[jax.Array]]
# Computes an equation from its operands, and from those of its parameters that are rewritten programs.
Rebinding = Callable[[JaxprEqn, list[jax.Array], dict[str, object]], list[jax.Array]]


def is_kernel(equation: JaxprEqn) -> bool:
    """Its inner program is not ordinary JAX, so stays as it was written."""
    return equation.primitive.name in ("pallas_call", "custom_partitioning")


def replace_operations(
    flat: FlatJaxpr, is_target: Callable[[JaxprEqn], bool], make_replacement: Callable[[], Replacement]
) -> FlatJaxpr:
    """Traces `flat` again, with each target computed by a replacement.

    Each loop body or branch gets a replacement of its own, which may therefore remember traced values.
    """
    if not any(map(is_target, at_any_depth(flat.equations))):
        return flat
    return flatten(_retrace(flat, replacing(is_target, make_replacement)), final=True)


def replacing(
    is_target: Callable[[JaxprEqn], bool], make_replacement: Callable[[], Replacement], otherwise: Rule = bind
) -> Rule:
    """`replace_operations` as a rule for `run`."""
    replacement = make_replacement()

    def affected(equations: Iterable[JaxprEqn]) -> bool:
        return any(map(is_target, at_any_depth(equations)))

    def rewrite(body: Jaxpr | ClosedJaxpr) -> ClosedJaxpr | None:
        return _retrace(opened(body), replacing(is_target, make_replacement)) if affected(body.eqns) else None

    def apply(equation: JaxprEqn, arguments: list[jax.Array]) -> list[jax.Array]:
        if is_target(equation):
            return jax.tree.leaves(replacement(equation, arguments))
        if affected([equation]):
            equation = equation.replace(params=equation.params | _rewritten(equation, rewrite))
        return list(otherwise(equation, arguments))

    return apply


def replace_everywhere(flat: FlatJaxpr, rebind: Rebinding, tidy: Callable[[jax.Array], jax.Array]) -> FlatJaxpr:
    """Traces every operation again, with all calls written out in place. `tidy` sees each operand and output."""

    def retrace(body: FlatJaxpr) -> ClosedJaxpr:
        return _retrace(body, apply, tidy)

    def apply(equation: JaxprEqn, arguments: list[jax.Array]) -> list[jax.Array]:
        inner = _rewritten(equation, lambda jaxpr: retrace(flatten(jaxpr, final=True)))
        return rebind(equation, list(map(tidy, arguments)), inner)

    return flatten(retrace(flat), final=True)


def _retrace(body: FlatJaxpr, apply: Rule, finish: Callable[[jax.Array], jax.Array] = lambda x: x) -> ClosedJaxpr:
    def replay(*arguments: jax.Array) -> list[jax.Array]:
        return list(map(finish, body(*arguments, apply=apply)))

    return jax.make_jaxpr(replay)(*(v.aval if is_ref(v) else shape_of(v, keep_weak_type=True) for v in body.inputs))


def _rewritten(equation: JaxprEqn, rewrite: Callable[[Jaxpr | ClosedJaxpr], ClosedJaxpr | None]) -> dict[str, object]:
    def within(parameter: object) -> object:
        if isinstance(parameter, ClosedJaxpr | Jaxpr) and (new := rewrite(parameter)) is not None:
            if isinstance(parameter, ClosedJaxpr):
                return new
            assert not new.consts, "a rewrite made a constant array, which an open jaxpr cannot hold"
            return new.jaxpr
        if isinstance(parameter, tuple) and any(isinstance(item, ClosedJaxpr | Jaxpr) for item in parameter):
            return getattr(type(parameter), "_make", tuple)(map(within, parameter))
        return parameter

    inner = {} if is_kernel(equation) else equation.params
    return {name: new for name, value in inner.items() if (new := within(value)) is not value}
