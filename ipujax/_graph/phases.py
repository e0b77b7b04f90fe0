"""The code of one phase, which is one pass through one stage."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var, primitives

from ipujax._graph.equations import (
    VIEWS,
    Atom,
    Values,
    at_any_depth,
    needed_for,
    read,
    run,
)
from ipujax._graph.traced import Input, Role, Weighting
from ipujax.schedules._tasks import Link

Leaf = TypeVar("Leaf")


class PhaseOutputs(NamedTuple, Generic[Leaf]):
    """What a phase hands on. `PhaseCode` explains the fields."""

    stores: Mapping[Link, Sequence[Leaf]]
    writes: dict[int, Leaf]
    results: Sequence[Leaf]
    weighting: Weighting[Leaf] | None
    gradients: dict[int, Leaf]
    gradient_weight: Leaf | None


@dataclass(frozen=True)
class PhaseCode:
    """What one phase reads, computes and hands on.

    Attributes:
        inputs: What it reads from the weights, the batch and the state.
        loads, stores: What it takes from, and leaves for, other phases of the same micro-batch.
        gradients: Its share of each weight's gradient, and `gradient_weight` how much that counts.
        results: The traced function's results, in the last stage's forward phase.
        weighting: Beside them, for a `Weighted` loss: how much the micro-batch counts.
    """

    equations: list[JaxprEqn]
    constants: Values
    inputs: dict[Var, Input]
    loads: dict[Link, Sequence[Var]]
    stores: dict[Link, Sequence[Atom]]
    writes: dict[int, Atom] = field(default_factory=dict)
    results: Sequence[Atom] = ()
    weighting: Weighting[Atom] | None = None
    gradients: dict[int, Atom] = field(default_factory=dict)
    gradient_weight: Atom | None = None

    @property
    def _outputs(self) -> PhaseOutputs[Atom]:
        return PhaseOutputs(
            self.stores, self.writes, self.results, self.weighting, self.gradients, self.gradient_weight
        )

    @property
    def outputs(self) -> list[Atom]:
        return jax.tree.leaves(self._outputs)

    def execute(
        self,
        fetch: Callable[[Input], jax.Array],
        load: Callable[[Link], Sequence[jax.Array]],
        runner: Callable[[list[JaxprEqn], Values], None] = run,
    ) -> PhaseOutputs[jax.Array]:
        values = self.constants | {var: fetch(source) for var, source in self.inputs.items()}
        for link, loaded in self.loads.items():
            values.update(zip(loaded, load(link), strict=True))
        runner(self.equations, values)
        return jax.tree.map(lambda atom: read(values, [atom])[0], self._outputs)

    @property
    def stash_only(self) -> set[int]:
        """The ids of the equations that only prepare derivatives for a later phase."""
        sent = replace(self, stores={link: atoms for link, atoms in self.stores.items() if not link.is_stash})
        return set(map(id, self.equations)) - set(map(id, needed_for(self.equations, sent.outputs, effects=True)))

    @property
    def sparse_gradients(self) -> dict[int, JaxprEqn]:
        """The gradients that are some rows added to zeros, as an embedding's is, with the equation that adds them."""
        zeros = constant_zeros(self.equations)
        scatters = (e for e in self.equations if e.primitive is primitives.scatter_add_p)
        makers = {equation.outvars[0]: equation for equation in scatters if is_zero(equation.invars[0], zeros)}
        return {i: makers[atom] for i, atom in self.gradients.items() if isinstance(atom, Var) and atom in makers}

    @property
    def convolves(self) -> bool:
        return any(e.primitive is primitives.conv_general_dilated_p for e in at_any_depth(self.equations))

    def positions(self, role: Role) -> list[int]:
        return [source.position for source in self.inputs.values() if source.role is role]


def constant_zeros(equations: list[JaxprEqn]) -> set[Var]:
    zeros: set[Var] = set()
    for equation in equations:
        copies = equation.primitive in (*VIEWS, primitives.convert_element_type_p)
        if copies and is_zero(equation.invars[0], zeros):
            zeros.update(equation.outvars)
    return zeros


def is_zero(atom: Atom, zeros: set[Var]) -> bool:
    return not np.any(atom.val) if isinstance(atom, Literal) else atom in zeros
