"""What an executor runs: the code of every phase of every stage, with shapes and names."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, primitives

from ipujax._graph.equations import at_any_depth
from ipujax._graph.phases import PhaseCode
from ipujax._graph.traced import Traced
from ipujax.schedules._tasks import Phase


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
    def convolves(self) -> bool:
        return any(equation.primitive is primitives.conv_general_dilated_p for equation in self._equations())

    @property
    def uses_float16(self) -> bool:
        return any(getattr(var.aval, "dtype", None) == jnp.float16 for e in self._equations() for var in e.outvars)

    def _equations(self) -> list[JaxprEqn]:
        return [equation for code in self.phases.values() for equation in at_any_depth(code.equations)]

    def advance_clocks(
        self, state: Sequence[jax.Array], micro_batches: int
    ) -> tuple[list[jax.Array], dict[int, jax.Array]]:
        """The state after so many micro-batches and, by position, each clock's value at the start of each."""
        positions = self.traced.clocks
        if not positions:
            return list(state), {}

        def with_clocks(values: Sequence[jax.Array]) -> list[jax.Array]:
            changed = dict(zip(positions, values, strict=True))
            return [changed.get(i, old) for i, old in enumerate(state)]

        def advance(values: list[jax.Array], _: None) -> tuple[list[jax.Array], list[jax.Array]]:
            return [jnp.asarray(new) for new in self.traced.advance(*with_clocks(values))], values

        last, each = jax.lax.scan(advance, [state[i] for i in positions], length=micro_batches)
        return with_clocks(last), dict(zip(positions, each, strict=True))
