"""Traces functions into flat jaxprs, with their nested calls written out in place."""

import os
from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, primitives
from jax.interpreters.partial_eval import dce_jaxpr

from ipujax._compiler.marks import CHECKPOINT, STAGE_ENTRY
from ipujax._compiler.tracing.equations import (
    CUSTOM_CALLS,
    Atom,
    FlatJaxpr,
    Values,
    at_any_depth,
    body_of,
    free_variables,
    is_named,
    needed_for,
    nested,
    shape_of,
    variables,
)

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_CALLS = {primitives.jit_p: "jaxpr", primitives.closed_call_p: "call_jaxpr"}
# Stands in for the effect that `rng_uniform` does not declare, although it gives new numbers whenever it is repeated.
_DRAWS = frozenset(["draws"])


def trace(
    function: Callable[..., Sequence[jax.Array]], shapes: Sequence[jax.ShapeDtypeStruct], *, final: bool = False
) -> FlatJaxpr:
    """Traces a function of flat arguments. A `final` jaxpr will not be differentiated."""
    return flatten(jax.make_jaxpr(function)(*shapes), final=final)


def flatten(jaxpr: Jaxpr | ClosedJaxpr, *, final: bool) -> FlatJaxpr:
    """A jaxpr, open or closed, with its nested calls written out in place."""
    # Custom derivatives can be opened only once nothing will be differentiated any more.
    calls = _CALLS | CUSTOM_CALLS if final else _CALLS
    equations: list[JaxprEqn] = []
    constants: Values = {}

    def inline(
        jaxpr: Jaxpr | ClosedJaxpr, arguments: Sequence[Atom], caller: source_info_util.SourceInfo | None
    ) -> list[Atom]:
        body = body_of(jaxpr)
        renamed = dict(zip(body.invars, arguments, strict=True))
        for var, value in zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True):
            renamed[var] = fresh = Var(var.aval)
            constants[fresh] = value
        # JAX caches its own functions' traces, whose tracebacks then show the first caller ever.
        cached = _JAX_FOLDER in (body.debug_info.func_src_info or "")
        for equation in body.eqns:
            inputs = [renamed[atom] if isinstance(atom, Var) else atom for atom in equation.invars]
            source = equation.source_info
            if caller is not None:
                source = source.replace(
                    name_stack=caller.name_stack + source.name_stack,
                    traceback=caller.traceback if cached else source.traceback,
                )
            if equation.primitive in calls:
                outputs = inline(equation.params[calls[equation.primitive]], inputs, source)
            elif equation.primitive is primitives.remat_p and not final and not _has_marks(equation):
                outputs, kept = _trim_remat(equation.replace(invars=inputs, source_info=source))
                equations.append(kept)
            else:
                made = [Var(var.aval) for var in equation.outvars]
                equations.append(equation.replace(invars=inputs, outvars=made, source_info=source))
                outputs = list(made)
            renamed.update(zip(equation.outvars, outputs, strict=True))
        return [renamed[atom] if isinstance(atom, Var) else atom for atom in body.outvars]

    inputs = [Var(var.aval) for var in body_of(jaxpr).invars]
    outputs = inline(jaxpr, inputs, None)
    return FlatJaxpr(inputs, outputs, list(map(_with_hidden_effects, equations)), constants)


def _with_hidden_effects(equation: JaxprEqn) -> JaxprEqn:
    draws = any(inner.primitive is primitives.rng_uniform_p for inner in at_any_depth([equation]))
    return equation.replace(effects=equation.effects or _DRAWS) if draws else equation  # type: ignore[arg-type]


def inlined(
    function: Callable[..., jax.Array], operands: Sequence[Atom], like: JaxprEqn | None
) -> tuple[list[JaxprEqn], Atom]:
    """The equations that apply `function` to `operands`, with the source line of `like`, and their result."""
    flat = trace(lambda *arrays: [function(*arrays)], [shape_of(atom, keep_weak_type=True) for atom in operands])
    given = dict(zip(flat.inputs, operands, strict=True))

    def renamed(atom: Atom) -> Atom:
        return given.get(atom, atom) if isinstance(atom, Var) else atom

    def moved(equation: JaxprEqn) -> JaxprEqn:
        outer = (like or equation).source_info
        source = outer.replace(name_stack=outer.name_stack + equation.source_info.name_stack)
        return equation.replace(invars=list(map(renamed, equation.invars)), source_info=source)

    return list(map(moved, flat.equations)), renamed(flat.outputs[0])


def in_place_of(
    function: Callable[..., Sequence[jax.Array]], operands: Sequence[Var], results: Sequence[Var], like: JaxprEqn
) -> list[JaxprEqn]:
    """The equations that define `results` as `function(*operands)`, with the source line of `like`."""
    flat = trace(function, [shape_of(var, keep_weak_type=True) for var in operands])
    assert not flat.constants, "the function made a constant array, which equations alone cannot hold"
    names: dict[Var, Var] = dict(zip(flat.inputs, operands, strict=True))
    made, copies = {var for equation in flat.equations for var in equation.outvars}, []
    for output, result in zip(flat.outputs, results, strict=True):
        if isinstance(output, Var) and output in made and output not in names:
            names[output] = result
        else:  # an operand, a literal or another result
            [copy], _ = inlined(lambda x: checkpoint_name(x, "copy"), [output], like)
            copies.append(copy.replace(outvars=[result]))
    return [
        equation.replace(
            invars=[names.get(atom, atom) if isinstance(atom, Var) else atom for atom in equation.invars],
            outvars=[names.get(var, var) for var in equation.outvars],
            source_info=like.source_info,
        )
        for equation in (*flat.equations, *copies)
    ]


def _has_marks(equation: JaxprEqn) -> bool:
    return any(is_named(inner, name) for inner in nested(equation) for name in (STAGE_ENTRY, CHECKPOINT))


def _trim_remat(equation: JaxprEqn) -> tuple[list[Atom], JaxprEqn]:
    """`nnx.remat` passes a module's every array through. Only what it uses should tie it to a stage."""
    body, parameters = equation.params["jaxpr"], dict(equation.params)
    passed = dict(zip(body.invars, equation.invars, strict=True))
    computed = [not (isinstance(atom, Var) and atom in passed) for atom in body.outvars]
    outputs = [Var(atom.aval) if own else passed[atom] for atom, own in zip(body.outvars, computed, strict=True)]
    parameters["jaxpr"], used = dce_jaxpr(body, computed)
    if isinstance(parameters["prevent_cse"], tuple):
        parameters["prevent_cse"] = tuple(compress(parameters["prevent_cse"], used))
    inputs, made = list(compress(equation.invars, used)), variables(compress(outputs, computed))
    return outputs, equation.replace(invars=inputs, outvars=made, params=parameters)


class Pruned(NamedTuple):
    jaxpr: FlatJaxpr
    inputs: list[Var]  # the variables of the original equations that it takes


def prune(equations: Sequence[JaxprEqn], outputs: list[Atom]) -> Pruned:
    """Like `needed_for`, but it also drops what is not needed inside loops."""
    equations = needed_for(equations, outputs)
    inputs = free_variables(equations, outputs)
    whole = jax.make_jaxpr(FlatJaxpr(inputs, outputs, equations, {}))(*map(shape_of, inputs))
    jaxpr, used = dce_jaxpr(whole.jaxpr, True)
    return Pruned(flatten(jaxpr, final=True), list(compress(inputs, used)))
