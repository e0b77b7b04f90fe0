"""One micro-batch's computation, traced, with its inputs told apart by the way they change."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ipujax._graph.program import (
    Atom,
    Program,
    flatten,
    needed_for,
    nested,
    prune,
    read,
    shape_of,
    variables,
)


class Role(StrEnum):
    WEIGHT = "weight"
    FROZEN = "frozen"
    BATCH = "batch"
    FIXED = "fixed"  # state that the model only reads
    CLOCK = "clock"  # state that advances whatever the data is: random counters, step counts
    RUNNING = "running"  # state that follows the data: BatchNorm's statistics
    LOSS_SCALE = "loss scale"


class Input(NamedTuple):
    role: Role
    position: int  # among the weights, the frozen weights, the batch's leaves or the state


class Arguments(NamedTuple):
    """A traced function's flat inputs, or one fact about each of them."""

    weights: Sequence[Any]
    frozen: Sequence[Any]
    state: Sequence[Any]
    batch: Sequence[Any]


def is_under(name: str, path: str) -> bool:
    return f"{name}/".startswith(f"{path.strip('/')}/")


class Outcome(NamedTuple):
    """What a traced function returns."""

    results: Any  # a pytree, collected for every micro-batch
    state: Sequence[Any]
    objective: Any = None  # the scalar to differentiate
    weighting: Any = None  # if micro-batches count unequally: the count, and the objective's divisor


@dataclass(frozen=True)
class Traced:
    """Attributes:
    program: Its outputs are the results' leaves, then any objective and weighting.
    writes: The new value of each running state, by position.
    advance: Maps the whole state to the clocks' values one micro-batch later.
    """

    program: Program
    inputs: dict[Var, Input]
    shapes: Arguments
    names: Arguments
    results: Any
    training: bool
    weighted: bool
    writes: dict[int, Atom]
    clocks: list[int]
    advance: Callable[..., list[Any]]

    def with_role(self, *roles: Role) -> dict[Var, int]:
        return {var: source.position for var, source in self.inputs.items() if source.role in roles}

    def unaveraged_state(self) -> list[str]:
        """Running state that has no mean over replicas."""
        return [self.names.state[i] for i in self.writes if not jnp.issubdtype(self.shapes.state[i].dtype, jnp.inexact)]

    def steering_state(self) -> list[str]:
        """Running state that the objective reads, through which the replica count reaches the weights."""
        if not self.writes:
            return []
        objective = self.program.outputs[len(jax.tree.leaves(self.results))]
        running = self.with_role(Role.RUNNING)
        return [
            self.names.state[running[var]] for var in prune(self.program.equations, [objective])[1] if var in running
        ]


def trace_micro_batch(function: Callable[[Arguments], Outcome], shapes: Arguments, names: Arguments) -> Traced:
    jaxpr, outcome = jax.make_jaxpr(function, return_shape=True)(shapes)
    program = flatten(jaxpr, final=False)
    own = jax.tree.unflatten(jax.tree.structure(shapes), program.inputs)
    made = jax.tree.unflatten(jax.tree.structure(outcome), program.outputs)
    changed = {i: new for i, new in enumerate(made.state) if new is not own.state[i]}
    clocks = _find_clocks(program, own, changed)
    writes = {i: new for i, new in changed.items() if i not in clocks}

    inputs = {var: Input(Role.WEIGHT, i) for i, var in enumerate(own.weights)}
    inputs |= {var: Input(Role.FROZEN, i) for i, var in enumerate(own.frozen)}
    inputs |= {var: Input(Role.BATCH, i) for i, var in enumerate(own.batch)}
    for i, var in enumerate(own.state):
        inputs[var] = Input(Role.CLOCK if i in clocks else Role.RUNNING if i in writes else Role.FIXED, i)

    ticking, sources = prune(program.equations, [changed[i] for i in clocks])

    def advance(*state: Any) -> list[Any]:
        return ticking(*read(program.constants | dict(zip(own.state, state, strict=True)), sources))

    return Traced(
        program=replace(program, outputs=jax.tree.leaves(made._replace(state=()))),
        inputs=inputs,
        shapes=shapes,
        names=names,
        results=outcome.results,
        training=outcome.objective is not None,
        weighted=outcome.weighting is not None,
        writes=writes,
        clocks=clocks,
        advance=advance,
    )


def _find_clocks(program: Program, own: Arguments, changed: dict[int, Atom]) -> list[int]:
    """The changed state whose new value follows from such state alone, so can be known in advance."""
    clocks = dict(changed)
    equations = needed_for(program.equations, changed.values())
    while True:
        running = [own.state[i] for i in changed if i not in clocks]
        tainted = _dependent(equations, [*own.weights, *own.frozen, *own.batch, *running], clocks.values())
        kept = {i: new for i, new in clocks.items() if not (isinstance(new, Var) and new in tainted)}
        if len(kept) == len(clocks):
            return list(clocks)
        clocks = kept


def _dependent(equations: list[JaxprEqn], roots: list[Var], asked: Iterable[Atom]) -> set[Var]:
    """Like `descendants`, but follows counters one by one through the loops and remats that carry them."""
    reached = set(roots)
    relevant = set(variables([*asked, *(atom for equation in equations for atom in equation.invars)]))
    for equation in equations:
        if reached.isdisjoint(variables(equation.invars)):
            continue
        if not any(nested(equation)):
            reached.update(equation.outvars)
            continue
        for var in relevant.intersection(equation.outvars):
            shape = shape_of(var)
            counter = not jnp.issubdtype(shape.dtype, jnp.inexact) or shape.ndim == 0
            if not counter or not reached.isdisjoint(prune([equation], [var])[1]):
                reached.add(var)
    return reached
