"""How a loss that uses `whole_batch` runs. The method is GradCache's (Gao et al., arXiv 2101.06983).

The *tail* is the part of the loss that depends on gathered rows. A batch takes three steps:

1. A *rehearsal* takes every micro-batch forward through the same stages, with the same random keys, and changes no
   state. Its results are the rows to gather, and whatever else the tail reads.
2. The *exchange* joins the rows, and differentiates each micro-batch's tail with respect to them. The sum of those
   gradients is cut up again into a *seed* for each micro-batch.
3. The ordinary passes read the joined rows as an input, and start their own rows' gradient from the seed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ipujax._compiler.partitioning.partition import Partition
from ipujax._compiler.phases.derivatives import differentiate
from ipujax._compiler.phases.slicing import slice_phases
from ipujax._compiler.program import Rehearsal, StagedProgram
from ipujax._compiler.traced import Input, Role, Traced
from ipujax._compiler.tracing.equations import (
    Atom,
    FlatJaxpr,
    descendants,
    free_variables,
    needed_for,
    read,
    run,
    shape_of,
    variables,
)
from ipujax._compiler.tracing.flattening import inlined, prune, trace
from ipujax._compiler.tracing.meshes import trace_on_its_mesh, without_meshes
from ipujax._compiler.tracing.refusals import source_line
from ipujax._util.arrays import is_key
from ipujax.optim._trees import widen

Rewrite = Callable[[FlatJaxpr], FlatJaxpr]


def rehearsal_for(partition: Partition, rewrite: Rewrite) -> Rehearsal | None:
    """None if nothing is gathered."""
    traced, positions = partition.traced, partition.traced.with_role(Role.GATHERED)
    calls = {positions[var]: e for e in partition.equations for var in variables(e.invars) if var in positions}
    if not calls:
        return None
    gathered = [call.outvars[0] for call in calls.values()]
    later = descendants(partition.equations, gathered)
    tail = _tail_gradient(partition, gathered, later, rewrite) if traced.training else None
    heard = [*(call.invars[0] for call in calls.values()), *(tail.reads if tail else ())]
    forward = _forward_only(partition, heard, len(calls), later)
    phases = slice_phases(differentiate(forward, rewrite), (), split_backward=False)
    return Rehearsal(StagedProgram(forward.traced, phases), _Exchange(dict(zip(calls, gathered, strict=True)), tail))


@dataclass(frozen=True)
class _TailGradient:
    """One micro-batch's.

    Attributes:
        function: From the loss scale, the gathered rows and `reads`, to how much the micro-batch counts and the
            gradient for each floating-point array of the rows.
    """

    function: FlatJaxpr
    reads: list[Var]


def _tail_gradient(partition: Partition, gathered: list[Var], later: set[Var], rewrite: Rewrite) -> _TailGradient:
    traced, constants = partition.traced, partition.traced.jaxpr.constants
    _, objective, weighting = traced.name_outputs(traced.jaxpr.outputs)
    ends = jax.tree.leaves([objective, weighting and weighting.divisor])
    tail = needed_for([e for e in partition.equations if not later.isdisjoint(variables(e.invars))], ends)
    _refuse_effects(tail)
    reads = [var for var in free_variables(tail, ends) if var not in later and var not in constants]
    smooth = [var for var in gathered if _is_inexact(var)]

    def gradient(scale: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        given = constants | dict(zip([*gathered, *reads], arrays, strict=True))

        def loss(*rows: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
            run(tail, values := given | dict(zip(smooth, rows, strict=True)))
            value, *divisor = map(jnp.asarray, read(values, ends))
            return value, divisor

        value, pullback, divisor = jax.vjp(loss, *read(given, smooth), has_aux=True)
        return [jnp.asarray(divisor[0] if divisor else 1, float), *pullback(scale.astype(value.dtype))]

    shapes = [jax.ShapeDtypeStruct((), jnp.float32), *map(shape_of, (*gathered, *reads))]
    flat = rewrite(without_meshes(trace_on_its_mesh(lambda: trace(gradient, shapes, final=True))))
    # A term that is only added to the loss, say, has no bearing on the gradient, and need not be rehearsed.
    (pruned, used), first = prune(flat.equations, flat.outputs), 1 + len(gathered)
    renamed = dict(zip(used, pruned.inputs, strict=True))
    kept = {inner: outer for inner, outer in zip(flat.inputs[first:], reads, strict=True) if inner in renamed}
    inputs = [renamed.get(var, var) for var in (*flat.inputs[:first], *kept)]
    closed_over = pruned.constants | {renamed[var]: value for var, value in flat.constants.items() if var in renamed}
    return _TailGradient(replace(pruned, inputs=inputs, constants=closed_over), list(kept.values()))


def _forward_only(partition: Partition, heard: Sequence[Atom], gathered: int, later: set[Var]) -> Partition:
    """The same stages, with `heard` as their results, of which the first few are `gathered`. Keys become integers."""
    traced, outputs, unwrapping = partition.traced, list(heard), list[JaxprEqn]()
    for index, atom in enumerate(heard):
        if is_key(shape_of(atom)):
            equations, outputs[index] = inlined(jax.random.key_data, [atom], None)
            unwrapping += equations
    writes = _writes_behind(traced, [*partition.equations, *unwrapping], outputs, later)
    equations = needed_for([*partition.equations, *unwrapping], [*outputs, *writes.values()])
    _refuse_effects(equations)
    stages = dict(zip(map(id, partition.equations), partition.stages, strict=True))
    idle = {var: Input(Role.FIXED, i) for var, i in traced.with_role(Role.RUNNING).items() if i not in writes}
    varying = descendants(equations, traced.with_role(Role.BATCH, Role.COUNTER, Role.RUNNING))
    traced = replace(
        traced,
        jaxpr=replace(traced.jaxpr, equations=equations, outputs=outputs),
        inputs=traced.inputs | idle,
        result_tree=jax.tree.structure(outputs),
        training=False,
        weighted=False,
        writes=writes,
        repeated_results=frozenset(),
        steady_results=frozenset(i for i in range(gathered, len(outputs)) if outputs[i] not in varying),
    )
    return Partition(traced, equations, [stages.get(id(e), partition.count - 1) for e in equations], partition.count)


def _writes_behind(traced: Traced, equations: list[JaxprEqn], outputs: list[Atom], later: set[Var]) -> dict[int, Atom]:
    """The running state that the outputs may depend on. A rehearsal keeps a copy of that up to date, and drops it."""
    running, writes = traced.with_role(Role.RUNNING), dict[int, Atom]()
    while True:
        wanted = [*outputs, *writes.values()]
        reads = [running[var] for var in free_variables(needed_for(equations, wanted), wanted) if var in running]
        if len(reads) == len(writes):
            return writes
        writes = {position: traced.writes[position] for position in reads}
        for position in (position for position in writes if not later.isdisjoint(variables([writes[position]]))):
            raise ValueError(
                f"The state {traced.names.state[position]} is written after whole_batch and read by the next "
                "micro-batch's loss, so the rows cannot all be computed first. Write it from its own rows."
            )


def _refuse_effects(equations: Sequence[JaxprEqn]) -> None:
    for equation in (equation for equation in equations if equation.effects):
        raise ValueError(
            f"The {equation.primitive.name.rstrip('2')} at {source_line(equation)} has an effect, such as a "
            "callback's, and whole_batch would have to run it twice. Move a debugging call out of it, or use "
            "jax.pure_callback."
        )


@dataclass(frozen=True)
class _Exchange:
    """A `Rehearsal.exchange`. `gathered` has each call's result, by the position of its inputs."""

    gathered: dict[int, Var]
    tail: _TailGradient | None

    def __call__(self, heard: Sequence[jax.Array], loss_scale: jax.Array) -> dict[Input, jax.Array]:
        # An evaluation may end with spare micro-batches, for replicas that would otherwise have none.
        pairs = zip(self.gathered.values(), heard, strict=False)
        rows = [jax.lax.collapse(stacked, 0, 2)[: shape_of(var).shape[0]] for var, stacked in pairs]
        inputs = {Input(Role.GATHERED, position): own for position, own in zip(self.gathered, rows, strict=True)}
        if (tail := self.tail) is None:
            return inputs
        smooth = {position: own for (_, position), own in inputs.items() if _is_inexact(self.gathered[position])}

        def add(totals: list[jax.Array], micro_batch: jax.Array) -> tuple[list[jax.Array], jax.Array]:
            reads = (each[micro_batch if len(each) == count else 0] for each in heard[len(rows) :])  # or it is steady
            typed = map(_typed, reads, tail.reads)
            weight, *gradients = map(jnp.asarray, tail.function(loss_scale, *rows, *typed))
            return [t + weight.astype(t.dtype) * g for t, g in zip(totals, widen(gradients), strict=True)], weight

        count, zeros = len(heard[0]), widen(list(map(jnp.zeros_like, smooth.values())))
        totals, weights = jax.lax.scan(add, zeros, jnp.arange(count))
        # Each micro-batch's gradient will be multiplied by its own weight.
        for (position, own), total in zip(smooth.items(), totals, strict=True):
            seeds = total.reshape(count, -1) / weights[:, None].astype(total.dtype)
            inputs[Input(Role.SEED, position)] = seeds.astype(own.dtype).reshape(count, -1, *own.shape[1:])
        return inputs


def _typed(array: jax.Array, like: Var) -> jax.Array:
    return jax.random.wrap_key_data(array, dtype=shape_of(like).dtype) if is_key(shape_of(like)) else array


def _is_inexact(var: Var) -> bool:
    return jnp.issubdtype(shape_of(var).dtype, jnp.inexact)
