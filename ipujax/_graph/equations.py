"""Jaxprs as flat lists of equations, which can be sliced and replayed."""

import os
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import compress
from typing import Any, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params, primitives
from jax.interpreters.partial_eval import dce_jaxpr

from ipujax._marks import CHECKPOINT, STAGE_ENTRY

Atom = Var | Literal
Values = dict[Var, jax.Array]
Parameters = dict[str, Any]  # an equation's, which differ for every primitive
Rule = Callable[[JaxprEqn, list[jax.Array]], Sequence[jax.Array]]  # computes an equation from its operands
T = TypeVar("T")

PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")  # by name, as JAX exports only two
VIEWS = (primitives.reshape_p, primitives.transpose_p, primitives.broadcast_in_dim_p, primitives.squeeze_p)
_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
# Custom derivatives can be opened only once nothing will be differentiated any more.
_CALLS = {primitives.jit_p: "jaxpr", primitives.closed_call_p: "call_jaxpr"}
_CUSTOM_CALLS = {primitives.custom_jvp_call_p: "call_jaxpr", primitives.custom_vjp_call_p: "call_jaxpr"}
# Stands in for the effect that `rng_uniform` does not declare, although it gives new numbers whenever it is repeated.
_DRAWS = frozenset(["draws"])


@dataclass(frozen=True)
class FlatJaxpr:
    inputs: list[Var]
    outputs: list[Atom]
    equations: list[JaxprEqn]
    constants: Values

    def __call__(self, *arguments: jax.Array) -> list[jax.Array]:
        values = {**self.constants, **dict(zip(self.inputs, arguments, strict=True))}
        run(self.equations, values)
        return read(values, self.outputs)


def trace(
    function: Callable[..., Sequence[jax.Array]], shapes: Sequence[jax.ShapeDtypeStruct], *, final: bool = False
) -> FlatJaxpr:
    """Traces a function of flat arguments. A `final` jaxpr will not be differentiated."""
    return flatten(jax.make_jaxpr(function)(*shapes), final=final)


def opened(jaxpr: Jaxpr | ClosedJaxpr) -> FlatJaxpr:
    """A jaxpr, open or closed, as it stands."""
    body = _body(jaxpr)
    constants = dict(zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True))
    return FlatJaxpr(list(body.invars), list(body.outvars), list(body.eqns), constants)


def flatten(jaxpr: Jaxpr | ClosedJaxpr, *, final: bool) -> FlatJaxpr:
    """A jaxpr, open or closed, with its nested calls written out in place."""
    calls = _CALLS | _CUSTOM_CALLS if final else _CALLS
    equations: list[JaxprEqn] = []
    constants: Values = {}

    def inline(
        jaxpr: Jaxpr | ClosedJaxpr, arguments: Sequence[Atom], caller: source_info_util.SourceInfo | None
    ) -> list[Atom]:
        body = _body(jaxpr)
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

    inputs = [Var(var.aval) for var in _body(jaxpr).invars]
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


def _body(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def bind(equation: JaxprEqn, arguments: Sequence[jax.Array], **changed: object) -> list[jax.Array]:
    """Applies an equation's operation to new arguments."""
    parameters = equation.primitive.get_bind_params({**equation.params, **changed})
    if equation.primitive in _CUSTOM_CALLS:  # a rule may index a constant, which NumPy cannot do with a traced number
        arguments = [jnp.asarray(x) if np.ndim(x) else x for x in arguments]
    mesh = jax.sharding.get_abstract_mesh()  # the equation's own context would hide a shard_map
    with equation.ctx.manager, nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh):
        outputs = equation.primitive.bind(*arguments, **parameters)
    return list(outputs) if equation.primitive.multiple_results else [outputs]


def run(
    equations: Iterable[JaxprEqn],
    values: Values,
    apply: Rule = bind,
) -> None:
    """Adds the equations' results to `values`. New operations keep the old ones' source lines."""
    for equation in equations:
        source = equation.source_info
        scopes = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=scopes):
            outputs = apply(equation, read(values, equation.invars))
        values.update(zip(equation.outvars, outputs, strict=True))


def form_of(inputs: Sequence[Var], equations: Sequence[JaxprEqn], outputs: Sequence[Atom]) -> Hashable:
    """Equal for code that differs only in its variables, and in the arrays that it closes over."""
    numbers = {var: number for number, var in enumerate(inputs)}

    def forms(atoms: Iterable[Atom]) -> Hashable:
        return tuple(
            (numbers.setdefault(atom, len(numbers)) if isinstance(atom, Var) else repr(atom.val), atom.aval)
            for atom in atoms
        )

    body = tuple(
        (e.primitive, tuple(map(_comparable, e.params.items())), forms(e.invars), forms(e.outvars)) for e in equations
    )
    return body, forms(outputs)


def _comparable(parameter: tuple[str, object]) -> Hashable:
    """One that cannot be hashed, such as a custom derivative's rule, equals only itself."""
    try:
        hash(parameter)
    except TypeError:
        return parameter[0], id(parameter[1])
    return parameter


def read(values: Values, atoms: Iterable[Atom]) -> list[jax.Array]:
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def shape_of(atom: Atom, keep_weak_type: bool = False) -> jax.ShapeDtypeStruct:
    aval: Any = atom.aval
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=keep_weak_type and aval.weak_type)


def is_key(value: object) -> bool:
    return hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_ref(atom: Atom) -> TypeGuard[Var]:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def is_product(equation: JaxprEqn) -> bool:
    return equation.primitive.name in PRODUCTS


def reduces_to_scalar(equation: JaxprEqn) -> bool:
    inputs, outputs = ([shape_of(atom).size for atom in atoms] for atoms in (equation.invars, equation.outvars))
    return outputs == [1] and max(inputs, default=0) > 1


def bytes_of(shapes: Iterable[jax.ShapeDtypeStruct]) -> int:
    return sum(shape.size * shape.dtype.itemsize for shape in shapes)


def needed_for(
    equations: Sequence[JaxprEqn],
    outputs: Iterable[Atom],
    given: Container[Var] = (),
    *,
    effects: bool = False,
) -> list[JaxprEqn]:
    """The equations that compute `outputs` from `given` and, if asked, those that have effects."""
    wanted = {var for var in variables(outputs) if var not in given}
    kept = []
    for equation in reversed(equations):
        if (effects and equation.effects) or not wanted.isdisjoint(equation.outvars):
            kept.append(equation)
            wanted.update(var for var in variables(equation.invars) if var not in given)
    return kept[::-1]


def prune(equations: Sequence[JaxprEqn], outputs: list[Atom]) -> tuple[FlatJaxpr, list[Var]]:
    """Like `needed_for`, but inside loops too. Returns the jaxpr and the variables it takes."""
    equations = needed_for(equations, outputs)
    inputs = free_variables(equations, outputs)
    whole = jax.make_jaxpr(FlatJaxpr(inputs, outputs, equations, {}))(*map(shape_of, inputs))
    jaxpr, used = dce_jaxpr(whole.jaxpr, True)
    return flatten(jaxpr, final=True), list(compress(inputs, used))


def free_variables(equations: Sequence[JaxprEqn], outputs: Iterable[Atom] = ()) -> list[Var]:
    """What the equations and outputs read but do not define, in order of first use."""
    defined = {var for equation in equations for var in equation.outvars}
    atoms = [*(atom for equation in equations for atom in equation.invars), *outputs]
    return [var for var in dict.fromkeys(variables(atoms)) if var not in defined]


def descendants(equations: Iterable[JaxprEqn], roots: Collection[Var]) -> set[Var]:
    """The roots and everything computed from them."""
    reached = set(roots)
    for equation in equations:
        if not reached.isdisjoint(variables(equation.invars)):
            reached.update(equation.outvars)
    return reached


def scan_operands(equation: JaxprEqn, operands: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
    """The constants, the carry and the stacked inputs."""
    body = _body(equation.params["jaxpr"])

    # JAX versions count them differently, but stacked ones always have an extra axis.
    def unstacked(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        return sum(shape_of(a).ndim == shape_of(b).ndim for a, b in zip(outer, inner, strict=True))

    carried, end = unstacked(equation.outvars, body.outvars), unstacked(equation.invars, body.invars)
    return list(operands[: end - carried]), list(operands[end - carried : end]), list(operands[end:])


def nested(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """Every equation inside this one's loops, branches and calls."""
    for jaxpr in jaxprs_in_params(equation.params):
        yield from at_any_depth(jaxpr.eqns)


def at_any_depth(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    for equation in equations:
        yield equation
        yield from nested(equation)


def calls_host(jaxpr: Jaxpr | ClosedJaxpr) -> bool:
    """Whether it runs Python code, which can raise at run time."""
    return any("callback" in equation.primitive.name for equation in at_any_depth(jaxpr.eqns))


def is_named(equation: JaxprEqn, name: str) -> bool:
    return equation.primitive is primitives.name_p and equation.params["name"] == name
