"""One micro-batch's computation, traced, with its inputs told apart by the way they change."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._compiler.fusible import keeping_fusibles
from ipujax._compiler.stacks.bands import Banding
from ipujax._compiler.tracing.equations import Atom, FlatJaxpr, needed_for, nested, read, shape_of, variables
from ipujax._compiler.tracing.flattening import flatten, prune
from ipujax._compiler.tracing.gathered import from_gathered_alone, with_gathered_inputs
from ipujax._compiler.tracing.meshes import trace_on_its_mesh, without_meshes
from ipujax._compiler.tracing.refs import without_refs
from ipujax._compiler.tracing.refusals import refuse_unsupported
from ipujax.optim._trees import wide_type

Leaf = TypeVar("Leaf")


class Role(StrEnum):
    WEIGHT = "weight"
    FROZEN = "frozen"
    BATCH = "batch"
    FIXED = "fixed"  # state that the model only reads
    COUNTER = "counter"  # state that advances whatever the data is: random counters, step counts
    RUNNING = "running"  # state that follows the data: BatchNorm's statistics
    LOSS_SCALE = "loss scale"
    GATHERED = "gathered"  # a result of `whole_batch`
    SEED = "seed"  # the gradient for the micro-batch's own rows in such a result


class Input(NamedTuple):
    role: Role
    position: int  # among the weights, the frozen weights, the batch's leaves, the state or the gathered arrays


class Arguments(NamedTuple, Generic[Leaf]):
    """A traced function's flat inputs, or one fact about each of them."""

    weights: list[Leaf]
    frozen: list[Leaf]
    state: list[Leaf]
    batch: list[Leaf]


class Bandings(NamedTuple):
    """Which of a model's arrays a program takes in bands."""

    weights: Banding
    frozen: Banding
    state: Banding


def of_role(groups: Sequence[Leaf], role: Role) -> Leaf:
    """Of the weights, the frozen weights and the state, the group that the position of such an input counts in."""
    return groups[{Role.WEIGHT: 0, Role.FROZEN: 1}.get(role, 2)]


class Weighting(NamedTuple, Generic[Leaf]):
    """How much a micro-batch counts under a `Weighted` loss."""

    amount: Leaf  # the loss's count
    divisor: Leaf  # what the objective was divided by: the same, unless that is zero


class Outcome(NamedTuple):
    """What a traced function returns."""

    results: Any  # a pytree, collected for every micro-batch
    state: list[jax.Array]
    objective: jax.Array | None = None  # the scalar to differentiate
    weighting: Weighting[jax.Array] | None = None


class Outputs(NamedTuple):
    results: Sequence[Atom]
    objective: Atom | None
    weighting: Weighting[Atom] | None


@dataclass(frozen=True)
class Traced:
    """The computation on one micro-batch, before it is cut into stages.

    Attributes:
        jaxpr: Its outputs are the results' leaves, then any objective and weighting.
        writes: The new value of each running state, by position.
        banding: Where a stacked array is cut, `inputs`, `shapes`, `names` and `writes` are those of its bands.
        advance: Maps the whole state to the counters' values one micro-batch later.
        unused_weights: The positions, before any banding, of the weights that the objective has no gradient for.
        repeated_results: The results' leaves that come from gathered rows alone, so that every micro-batch has the
            whole batch's figure.
        steady_results: Those that do not come from the data, such as a rehearsal's weights. Each replica keeps one.
    """

    jaxpr: FlatJaxpr
    inputs: dict[Var, Input]
    shapes: Arguments[jax.ShapeDtypeStruct]
    names: Arguments[str]
    result_tree: jax.tree_util.PyTreeDef
    training: bool
    weighted: bool
    writes: dict[int, Atom]
    counters: list[int]
    advance: Callable[..., list[jax.Array]]
    banding: Bandings
    unused_weights: frozenset[int]
    repeated_results: frozenset[int]
    steady_results: frozenset[int] = frozenset()

    @property
    def result_count(self) -> int:
        return self.result_tree.num_leaves

    @property
    def gathered_micro_batches(self) -> int:
        """How many `whole_batch` joins."""
        rows, own = (sum(shape_of(var).shape[0] for var in self.with_role(role)) for role in (Role.GATHERED, Role.SEED))
        return rows // max(own, 1)

    def name_outputs(self, outputs: Sequence[Atom]) -> Outputs:
        """Tells apart the entries of a list like the jaxpr's outputs."""
        results, rest = outputs[: self.result_count], list(outputs[self.result_count :])
        objective = rest.pop(0) if self.training else None
        return Outputs(results, objective, Weighting(*rest) if self.weighted else None)

    @property
    def gradient_shapes(self) -> list[jax.ShapeDtypeStruct]:
        """The weights' shapes, in the type that their gradients are added up in."""
        return [jax.ShapeDtypeStruct(weight.shape, wide_type(weight.dtype)) for weight in self.shapes.weights]

    def weight_names(self, inputs: Mapping[Var, Input]) -> dict[Var, str]:
        """The names of those inputs that are weights, trainable or frozen."""
        weights = {var: own for var, own in inputs.items() if own.role in (Role.WEIGHT, Role.FROZEN)}
        return {var: of_role(self.names, role)[position] for var, (role, position) in weights.items()}

    def with_role(self, *roles: Role) -> dict[Var, int]:
        return {var: source.position for var, source in self.inputs.items() if source.role in roles}

    def unaveraged_state(self) -> list[str]:
        """Running state that has no mean over replicas."""
        return [self.names.state[i] for i in self.writes if not jnp.issubdtype(self.shapes.state[i].dtype, jnp.inexact)]

    def steering_state(self) -> list[str]:
        """Running state that the objective reads, through which the replica count reaches the weights."""
        objective = self.name_outputs(self.jaxpr.outputs).objective
        if not self.writes or objective is None:
            return []
        running, read_by_objective = self.with_role(Role.RUNNING), prune(self.jaxpr.equations, [objective]).inputs
        return [self.names.state[running[var]] for var in read_by_objective if var in running]

    def rules_out_replicas(self) -> bool:
        """Whether replicas would be refused, or would change the trained weights."""
        return bool(self.unaveraged_state() or self.steering_state())


def trace_micro_batch(
    function: Callable[[Arguments[jax.Array]], Outcome],
    shapes: Arguments[jax.ShapeDtypeStruct],
    names: Arguments[str],
    mesh_axes: Iterable[str] = (),
) -> Traced:
    with keeping_fusibles(True):
        jaxpr, outcome = trace_on_its_mesh(lambda: jax.make_jaxpr(function, return_shape=True)(shapes), mesh_axes)
    refuse_unsupported(jaxpr.eqns)
    flat = flatten(jaxpr, final=False)
    if any(isinstance(value, jax.core.Tracer) for value in flat.constants.values()):
        raise ValueError(
            "The model or loss closes over a JAX value that was computed in a trace, such as that of the function "
            "that made the model. Keep it in an nnx.Variable, compute it with NumPy, or pass Trainer the model itself."
        )
    flat = without_refs(flat)
    own = jax.tree.unflatten(jax.tree.structure(shapes), flat.inputs)
    made = jax.tree.unflatten(jax.tree.structure(outcome), flat.outputs)
    changed = {i: new for i, new in enumerate(made.state) if new is not own.state[i]}
    counters = _find_counters(flat, own, changed)
    writes = {i: new for i, new in changed.items() if i not in counters}

    inputs = {var: Input(Role.WEIGHT, i) for i, var in enumerate(own.weights)}
    inputs |= {var: Input(Role.FROZEN, i) for i, var in enumerate(own.frozen)}
    inputs |= {var: Input(Role.BATCH, i) for i, var in enumerate(own.batch)}
    for i, var in enumerate(own.state):
        inputs[var] = Input(Role.COUNTER if i in counters else Role.RUNNING if i in writes else Role.FIXED, i)

    flat, gathered = with_gathered_inputs(flat)
    for i, (rows, seed) in enumerate(gathered):
        inputs |= {rows: Input(Role.GATHERED, i), seed: Input(Role.SEED, i)}

    repeated, results = from_gathered_alone(flat.equations, gathered, own.batch), jax.tree.leaves(made.results)

    ticking, sources = prune(flat.equations, [changed[i] for i in counters])
    ticking = without_meshes(ticking)

    def advance(*state: jax.Array) -> list[jax.Array]:
        return ticking(*read(flat.constants | dict(zip(own.state, state, strict=True)), sources))

    differentiated = _reached_by_gradient(flat.equations, made.objective)
    return Traced(
        jaxpr=replace(flat, outputs=jax.tree.leaves(made._replace(state=()))),
        inputs=inputs,
        shapes=shapes,
        names=names,
        result_tree=jax.tree.structure(outcome.results),
        training=outcome.objective is not None,
        weighted=outcome.weighting is not None,
        writes=writes,
        counters=counters,
        advance=advance,
        banding=Bandings(*(Banding(len(arrays)) for arrays in (shapes.weights, shapes.frozen, shapes.state))),
        unused_weights=frozenset(i for i, var in enumerate(own.weights) if var not in differentiated),
        repeated_results=frozenset(i for i, atom in enumerate(results) if isinstance(atom, Var) and atom in repeated),
    )


def _reached_by_gradient(equations: list[JaxprEqn], objective: Atom | None) -> set[Var]:
    """The values that lead to the objective through floating-point operations, and through no `stop_gradient`."""
    reached = set(variables([] if objective is None else [objective]))
    for equation in reversed(equations):
        if equation.primitive is not primitives.stop_gradient_p and not reached.isdisjoint(equation.outvars):
            reached.update(
                var for var in variables(equation.invars) if jnp.issubdtype(shape_of(var).dtype, jnp.inexact)
            )
    return reached


def _find_counters(flat: FlatJaxpr, own: Arguments[Var], changed: dict[int, Atom]) -> list[int]:
    """The changed state whose new value follows from such state alone, so can be known in advance."""
    counters = dict(changed)
    equations = needed_for(flat.equations, changed.values())
    while True:
        running = [own.state[i] for i in changed if i not in counters]
        tainted = _dependent(equations, [*own.weights, *own.frozen, *own.batch, *running], counters.values())
        kept = {i: new for i, new in counters.items() if not (isinstance(new, Var) and new in tainted)}
        if len(kept) == len(counters):
            return list(counters)
        counters = kept


def _dependent(equations: list[JaxprEqn], roots: list[Var], asked: Iterable[Atom]) -> set[Var]:
    """The values that depend on `roots`.

    Unlike `descendants`, it looks inside loops and remats for each integer or scalar result. So a random counter is
    not taken to depend on the data just because both pass through one scan.
    """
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
            if not counter or not reached.isdisjoint(prune([equation], [var]).inputs):
                reached.add(var)
    return reached
