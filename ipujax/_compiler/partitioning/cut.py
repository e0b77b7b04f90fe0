"""Cuts a partitioned program into stages. Whatever is live across a cut becomes a message."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._compiler.marks import CHECKPOINT
from ipujax._compiler.partitioning.partition import Partition
from ipujax._compiler.traced import Role, Traced
from ipujax._compiler.tracing.equations import (
    Atom,
    FlatJaxpr,
    Values,
    free_variables,
    is_named,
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
        sent: The message to the next stage. The last stage has the traced program's outputs here.
        writes: New values of the running state that this stage keeps.
    """

    equations: list[JaxprEqn]
    floating: list[JaxprEqn]
    received: list[Var]
    sent: Sequence[Atom]
    writes: dict[int, Atom]

    @property
    def outputs(self) -> list[Atom]:
        return [*self.sent, *self.writes.values()]

    @property
    def has_checkpoints(self) -> bool:
        return any(is_named(equation, CHECKPOINT) for equation in self.equations)

    def compute(self, values: Values) -> list[jax.Array]:
        """The outputs, given the stage's free variables."""
        if not self.has_checkpoints:
            run(self.equations, values)
            return read(values, self.outputs)
        floating = set(map(id, self.floating))
        own = [equation for equation in self.equations if id(equation) not in floating]
        last_read = {var: i for i, equation in enumerate(own) for var in variables(equation.invars)}
        outputs, done = set(variables(self.outputs)), 0
        for _, group in groupby(own, key=lambda equation: is_named(equation, CHECKPOINT)):
            stretch = list(group)
            done += len(stretch)
            kept = [v for e in stretch for v in e.outvars if v in outputs or last_read.get(v, -1) >= done]
            marks = is_named(stretch[0], CHECKPOINT)
            stretch = needed_for(self.floating, free_variables(stretch)) + stretch
            flat = FlatJaxpr(free_variables(stretch), list(kept), stretch, {})
            function = flat if marks else jax.checkpoint(flat.__call__)
            values.update(zip(kept, function(*read(values, flat.inputs)), strict=True))
        run(needed_for(self.floating, self.outputs), values)
        return read(values, self.outputs)


def cut(traced: Traced, partition: Partition) -> list[Stage]:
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
        stages.append(Stage(equations, floating, received, sent, writes))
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
