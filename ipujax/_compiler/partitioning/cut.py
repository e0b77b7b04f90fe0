"""Cuts a partitioned program into stages. Whatever is live across a cut becomes a message."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._compiler.partitioning.partition import Partition
from ipujax._compiler.partitioning.reads import WeightReads
from ipujax._compiler.partitioning.stretches import LayerFinder, Rebuilt, Stretch, between_marks, step_by_step
from ipujax._compiler.traced import Role, Traced
from ipujax._compiler.tracing.equations import (
    Atom,
    FlatJaxpr,
    Values,
    bind,
    free_variables,
    needed_for,
    read,
    run,
    shape_of,
    variables,
)


@dataclass(frozen=True)
class Stage:
    """One stage's forward pass.

    Attributes:
        equations: Its own, and the floating ones that they need.
        floating: The floating ones among them.
        stretches: The others, if the backward pass is to rebuild them.
        sent: The message to the next stage. The last stage has the traced program's outputs here.
        writes: New values of the running state that this stage keeps.
    """

    equations: list[JaxprEqn]
    floating: list[JaxprEqn]
    stretches: list[Stretch]
    received: list[Var]
    sent: Sequence[Atom]
    writes: dict[int, Atom]

    @property
    def outputs(self) -> list[Atom]:
        return [*self.sent, *self.writes.values()]

    def compute(self, values: Values) -> list[jax.Array]:
        """The outputs, given the stage's free variables."""
        if not self.stretches:
            run(self.equations, values)
            return read(values, self.outputs)
        last_stretch = {
            v: i for i, own in enumerate(self.stretches) for e in own.equations for v in variables(e.invars)
        }
        last_stretch |= dict.fromkeys(variables(self.outputs), len(self.stretches))
        for index, (own, rebuilt) in enumerate(self.stretches):
            floating = needed_for(self.floating, free_variables(own))
            if rebuilt is Rebuilt.WHOLE:
                kept = [var for equation in own for var in equation.outvars if last_stretch.get(var, index) > index]
                flat = FlatJaxpr(free_variables(floating + own), list(kept), floating + own, {})
                values.update(zip(kept, jax.checkpoint(flat.__call__)(*read(values, flat.inputs)), strict=True))
            else:
                run(floating, values)
                run(own, values, step_by_step if rebuilt is Rebuilt.BY_STEP else bind)
        run(needed_for(self.floating, self.outputs), values)
        return read(values, self.outputs)


def cut(traced: Traced, partition: Partition, by_layer: bool = False) -> list[Stage]:
    """With `by_layer`, each layer is a stretch."""
    floats = [stage is None for stage in partition.stages]
    layers = LayerFinder(WeightReads(traced, partition.equations, floats)) if by_layer else None
    placed = list(zip(partition.equations, partition.stages, strict=True))
    made_in = {var: stage for equation, stage in placed if stage is not None for var in equation.outvars}
    owners = _state_owners(traced, partition, made_in)
    made_in |= {var: owners[position] for var, position in traced.with_role(Role.RUNNING).items()}
    stages: list[Stage] = []
    sent: Sequence[Atom] = traced.jaxpr.outputs
    for index in reversed(range(partition.count)):
        writes = {position: new for position, new in traced.writes.items() if owners[position] == index}
        outputs = [*sent, *writes.values()]
        candidates = [equation for equation, stage in placed if stage in (index, None)]
        equations = needed_for(candidates, outputs, effects=True)
        floating = [e for e in equations if not e.effects and e.outvars[0] not in made_in]
        received = [var for var in free_variables(equations, outputs) if made_in.get(var, index) < index]
        own = [e for e in equations if e.effects or e.outvars[0] in made_in]
        stretches = layers.stretches(own, outputs) if layers else between_marks(own)
        stages.append(Stage(equations, floating, stretches, received, sent, writes))
        sent = received
    return stages[::-1]


def _state_owners(traced: Traced, partition: Partition, made_in: dict[Var, int]) -> dict[int, int]:
    """Running state lives in the first stage that reads it, which must also be able to write it."""
    last = partition.count - 1
    running = traced.with_role(Role.RUNNING)
    owners = dict.fromkeys(traced.writes, last)
    for equation, stage in zip(partition.equations, partition.stages, strict=True):
        for var in variables(equation.invars):
            if var in running and stage is not None:
                owners[running[var]] = min(owners[running[var]], stage)
    made_in = made_in | {var: owners[position] for var, position in running.items()}
    for position, new in traced.writes.items():
        if isinstance(new, Var) and made_in.get(new, 0) > owners[position]:
            raise ValueError(
                f"The state {traced.names.state[position]} flows to an earlier stage: stage {made_in[new]} "
                f"writes it, and stage {owners[position]} of the next micro-batch would read it before "
                "that. Read and write it in one stage."
            )
    return owners


def carrying_gradient(traced: Traced, partition: Partition) -> set[Var]:
    """The values that vary smoothly with the trainable weights."""
    smooth = set(traced.with_role(Role.WEIGHT))
    for equation in partition.equations:
        stopped = equation.primitive is primitives.stop_gradient_p
        if not stopped and not smooth.isdisjoint(variables(equation.invars)):
            smooth.update(v for v in equation.outvars if jnp.issubdtype(shape_of(v).dtype, jnp.inexact))
    return smooth
