"""What the compiler makes and an executor runs: the code of every phase, which is one pass through one stage."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, primitives

from ipujax._compiler.traced import Input, Traced, Weighting
from ipujax._compiler.tracing.equations import (
    VIEWS,
    Atom,
    Values,
    at_any_depth,
    bytes_of,
    needed_for,
    shape_of,
)
from ipujax.schedules._tasks import Kind, Link, Phase

_LEAST_BYTES = 1024  # smaller ones are as much code as data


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
    def tallied(self) -> list[Atom]:
        """What it makes for the batch, rather than for another phase."""
        return jax.tree.leaves((self.writes, self.results, self.weighting, self.gradients, self.gradient_weight))

    @property
    def outputs(self) -> list[Atom]:
        return [*jax.tree.leaves(self.stores), *self.tallied]

    @property
    def stash_only(self) -> set[int]:
        """The ids of the equations that only prepare derivatives for a later phase."""
        sent = replace(self, stores={link: atoms for link, atoms in self.stores.items() if not link.is_stash})
        return set(map(id, self.equations)) - set(map(id, needed_for(self.equations, sent.outputs, effects=True)))

    @property
    def convolves(self) -> bool:
        return any(e.primitive is primitives.conv_general_dilated_p for e in at_any_depth(self.equations))


def constant_zeros(equations: list[JaxprEqn]) -> set[Var]:
    zeros: set[Var] = set()
    for equation in equations:
        copies = equation.primitive in (*VIEWS, primitives.convert_element_type_p)
        if copies and is_zero(equation.invars[0], zeros):
            zeros.update(equation.outvars)
    return zeros


def is_zero(atom: Atom, zeros: set[Var]) -> bool:
    return not np.any(atom.val) if isinstance(atom, Literal) else atom in zeros


class Advanced(NamedTuple):
    state: list[jax.Array]  # after the last micro-batch
    counters: dict[int, jax.Array]  # by position, a stack of each counter's value at the start of every micro-batch


class Rehearsal(NamedTuple):
    """The forward pass that comes first if the loss uses `whole_batch`.

    Attributes:
        exchange: From its results, stacked by micro-batch, and the loss scale, to the inputs that the real passes then
            read. The seeds are stacked too.
    """

    program: "StagedProgram"
    exchange: Callable[[Sequence[jax.Array], jax.Array], dict[Input, jax.Array]]


@dataclass(frozen=True)
class StagedProgram:
    """One micro-batch's computation, cut into stages. It knows nothing of devices or of the order of tasks.

    Attributes:
        traced: The computation before it was cut, with its inputs' shapes and names.
        phases: The code of each pass through each stage.
    """

    traced: Traced
    phases: dict[Phase, PhaseCode]
    rehearsal: Rehearsal | None = None

    @property
    def last_forward(self) -> PhaseCode:
        """The phase that has the results."""
        return self.phases[max(phase for phase in self.phases if phase.kind is Kind.FORWARD)]

    @property
    def serial_order(self) -> list[Phase]:
        """The phases in an order in which one micro-batch can go through them."""
        forward = sorted(phase for phase in self.phases if phase.kind is Kind.FORWARD)
        return [*forward, *sorted(self.phases.keys() - forward, key=lambda phase: (-phase.stage, phase.kind))]

    @property
    def convolves(self) -> bool:
        return any(code.convolves for code in self.phases.values())

    @property
    def uses_float16(self) -> bool:
        return any(getattr(var.aval, "dtype", None) == jnp.float16 for e in self._equations() for var in e.outvars)

    def _equations(self) -> list[JaxprEqn]:
        return [equation for code in self.phases.values() for equation in at_any_depth(code.equations)]

    def advance_counters(self, state: Sequence[jax.Array], micro_batches: int) -> Advanced:
        """Takes the counters, such as random counters, through so many micro-batches."""
        positions = self.traced.counters
        if not positions:
            return Advanced(list(state), {})
        start = [state[i] for i in positions]
        last, each = jax.lax.scan(
            lambda counters, _: (self._advance(state, counters), counters), start, length=micro_batches
        )
        return Advanced(self._with_counters(state, last), dict(zip(positions, each, strict=True)))

    def skip_counters(self, state: Sequence[jax.Array], micro_batches: jax.Array) -> list[jax.Array]:
        """The state after a number of micro-batches that is known only at run time."""
        start = [state[i] for i in self.traced.counters]
        last = jax.lax.fori_loop(0, micro_batches, lambda _, counters: self._advance(state, counters), start)
        return self._with_counters(state, last)

    def _advance(self, state: Sequence[jax.Array], counters: Sequence[jax.Array]) -> list[jax.Array]:
        return [jnp.asarray(new) for new in self.traced.advance(*self._with_counters(state, counters))]

    def _with_counters(self, state: Sequence[jax.Array], counters: Sequence[jax.Array]) -> list[jax.Array]:
        changed = dict(zip(self.traced.counters, counters, strict=True))
        return [changed.get(i, old) for i, old in enumerate(state)]


def constant_bytes(codes: Iterable[PhaseCode]) -> int:
    """In one program that is made of these phases."""
    sizes: dict[int, int] = {}
    for code in codes:
        pairs = [(value, shape_of(var)) for var, value in code.constants.items()]
        for equation in at_any_depth(code.equations):
            pairs += [(atom.val, shape_of(atom)) for atom in equation.invars if isinstance(atom, Literal)]
            inner = (each for own in equation.params.values() for each in (own if type(own) is tuple else [own]))
            for closed in (each for each in inner if isinstance(each, ClosedJaxpr)):
                pairs += zip(closed.consts, map(shape_of, closed.jaxpr.constvars), strict=False)
        sizes |= {id(value): bytes_of([shape]) for value, shape in pairs}
    return sum(size for size in sizes.values() if size >= _LEAST_BYTES)
