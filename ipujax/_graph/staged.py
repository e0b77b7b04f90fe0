"""What an executor runs: the code of every phase of every stage, with shapes and names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ipujax._graph.equations import at_any_depth
from ipujax._graph.phases import PhaseCode
from ipujax._graph.traced import Traced
from ipujax.schedules._tasks import Kind, Phase


class Advanced(NamedTuple):
    state: list[jax.Array]  # after the last micro-batch
    clocks: dict[int, jax.Array]  # by position, a stack of each clock's value at the start of every micro-batch


@dataclass(frozen=True)
class StagedProgram:
    """One micro-batch's computation, cut into stages. It knows nothing of devices or of the order of tasks.

    Attributes:
        traced: The computation before it was cut, with its inputs' shapes and names.
        phases: The code of each pass through each stage.
    """

    traced: Traced
    phases: dict[Phase, PhaseCode]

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

    def advance_clocks(self, state: Sequence[jax.Array], micro_batches: int) -> Advanced:
        """Takes the clocks, such as random counters, through so many micro-batches."""
        positions = self.traced.clocks
        if not positions:
            return Advanced(list(state), {})
        start = [state[i] for i in positions]
        last, each = jax.lax.scan(lambda clocks, _: (self._tick(state, clocks), clocks), start, length=micro_batches)
        return Advanced(self._with_clocks(state, last), dict(zip(positions, each, strict=True)))

    def skip_clocks(self, state: Sequence[jax.Array], micro_batches: jax.Array) -> list[jax.Array]:
        """The state after a number of micro-batches that is known only at run time."""
        start = [state[i] for i in self.traced.clocks]
        last = jax.lax.fori_loop(0, micro_batches, lambda _, clocks: self._tick(state, clocks), start)
        return self._with_clocks(state, last)

    def _tick(self, state: Sequence[jax.Array], clocks: Sequence[jax.Array]) -> list[jax.Array]:
        return [jnp.asarray(new) for new in self.traced.advance(*self._with_clocks(state, clocks))]

    def _with_clocks(self, state: Sequence[jax.Array], clocks: Sequence[jax.Array]) -> list[jax.Array]:
        changed = dict(zip(self.traced.clocks, clocks, strict=True))
        return [changed.get(i, old) for i, old in enumerate(state)]
