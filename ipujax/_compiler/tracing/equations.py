"""Jaxprs as flat lists of equations, which can be sliced and replayed."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params, primitives

Atom = Var | Literal
Values = dict[Var, jax.Array]
Parameters = dict[str, Any]  # an equation's, which differ for every primitive
Rule = Callable[[JaxprEqn, list[jax.Array]], Sequence[jax.Array]]  # computes an equation from its operands
T = TypeVar("T")

PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")  # by name, as JAX exports only two
VIEWS = (primitives.reshape_p, primitives.transpose_p, primitives.broadcast_in_dim_p, primitives.squeeze_p)
# Elementwise work that takes less time to repeat than its result takes to store and load. Comparisons are left out:
# a rebuilt value may be rounded differently, and then no longer equals the maximum that was stashed.
ARITHMETIC = {"add", "sub", "mul", "div", "neg", "integer_pow", "square", "max", "min", "select_n"}
ARITHMETIC |= {"one_minus_square"}  # the derivative of tanh, in later versions of JAX
CUSTOM_CALLS = {primitives.custom_jvp_call_p: "call_jaxpr", primitives.custom_vjp_call_p: "call_jaxpr"}


@dataclass(frozen=True)
class FlatJaxpr:
    inputs: list[Var]
    outputs: list[Atom]
    equations: list[JaxprEqn]
    constants: Values

    def __call__(self, *arguments: jax.Array, apply: Rule | None = None) -> list[jax.Array]:
        values = self.constants | dict(zip(self.inputs, arguments, strict=True))
        run(self.equations, values, apply or bind)
        return read(values, self.outputs)


def opened(jaxpr: Jaxpr | ClosedJaxpr) -> FlatJaxpr:
    """A jaxpr, open or closed, as it stands."""
    body = body_of(jaxpr)
    constants = dict(zip(body.constvars, getattr(jaxpr, "consts", ()), strict=True))
    return FlatJaxpr(list(body.invars), list(body.outvars), list(body.eqns), constants)


def body_of(jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def bind(equation: JaxprEqn, arguments: Sequence[jax.Array], **changed: object) -> list[jax.Array]:
    """Applies an equation's operation to new arguments."""
    parameters = equation.primitive.get_bind_params({**equation.params, **changed})
    if equation.primitive in CUSTOM_CALLS:  # a rule may index a constant, which NumPy cannot do with a traced number
        arguments = [jnp.asarray(x) if np.ndim(x) else x for x in arguments]
    mesh = jax.sharding.get_abstract_mesh()  # the equation's own context would hide a shard_map
    with equation.ctx.manager, nullcontext() if mesh.empty else jax.sharding.use_abstract_mesh(mesh):
        outputs = equation.primitive.bind(*arguments, **parameters)
    return list(outputs) if equation.primitive.multiple_results else [outputs]


def run(equations: Iterable[JaxprEqn], values: Values, apply: Rule = bind) -> None:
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


def is_ref(atom: Atom) -> TypeGuard[Var]:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def is_product(equation: JaxprEqn) -> bool:
    return equation.primitive.name in PRODUCTS


def has_algorithm(product: JaxprEqn) -> bool:
    """Whether its precision names a dot algorithm, which only XLA knows how to follow."""
    return not isinstance(product.params["precision"], tuple | None)


def reduces_to_scalar(equation: JaxprEqn) -> bool:
    inputs, outputs = ([shape_of(atom).size for atom in atoms] for atoms in (equation.invars, equation.outvars))
    return outputs == [1] and max(inputs, default=0) > 1


def bytes_of(shapes: Iterable[jax.ShapeDtypeStruct]) -> int:
    return sum(shape.size * shape.dtype.itemsize for shape in shapes)


def needed_for(equations: Sequence[JaxprEqn], outputs: Iterable[Atom], *, effects: bool = False) -> list[JaxprEqn]:
    """The equations that compute `outputs` and, if asked, those that have effects."""
    wanted = set(variables(outputs))
    kept = []
    for equation in reversed(equations):
        if (effects and equation.effects) or not wanted.isdisjoint(equation.outvars):
            kept.append(equation)
            wanted.update(variables(equation.invars))
    return kept[::-1]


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


def computable_from(equations: Iterable[JaxprEqn], at_hand: Iterable[Var]) -> list[JaxprEqn]:
    """Those whose operands are at hand, or are made by others of them."""
    known, found = set(at_hand), []
    for equation in equations:
        if known.issuperset(variables(equation.invars)):
            found.append(equation)
            known.update(equation.outvars)
    return found


class ScanOperands(NamedTuple, Generic[T]):
    constants: list[T]
    carry: list[T]
    stacked: list[T]


def scan_operands(equation: JaxprEqn, operands: Sequence[T]) -> ScanOperands[T]:
    body = body_of(equation.params["jaxpr"])

    # JAX versions count them differently, but stacked ones always have an extra axis.
    def unstacked(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        return sum(shape_of(a).ndim == shape_of(b).ndim for a, b in zip(outer, inner, strict=True))

    carried, end = unstacked(equation.outvars, body.outvars), unstacked(equation.invars, body.invars)
    return ScanOperands(list(operands[: end - carried]), list(operands[end - carried : end]), list(operands[end:]))


def stacked_results(scan: JaxprEqn) -> list[Var]:
    return list(scan.outvars[len(scan_operands(scan, scan.invars).carry) :])


def nested(equation: JaxprEqn) -> Iterator[JaxprEqn]:
    """Every equation inside this one's loops, branches and calls."""
    for jaxpr in jaxprs_in_params(equation.params):
        yield from at_any_depth(jaxpr.eqns)


def at_any_depth(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    for equation in equations:
        yield equation
        yield from nested(equation)


def calls_host(equations: Iterable[JaxprEqn]) -> bool:
    """Whether they run Python code, which can raise at run time."""
    return any("callback" in equation.primitive.name for equation in at_any_depth(equations))


def is_named(equation: JaxprEqn, name: str) -> bool:
    return equation.primitive is primitives.name_p and equation.params["name"] == name
