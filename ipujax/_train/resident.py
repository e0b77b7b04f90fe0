"""The training state, on the host until a program says which mesh it belongs on."""

from collections import deque
from typing import Any

import jax

from ipujax._engine.executables import Executables
from ipujax._engine.storage import Slot, TrainState

# JAX 0.10 deadlocks with more than 32 collective programs in flight.
_IN_FLIGHT = 2


class Resident:
    def __init__(self, state: TrainState, frozen: list[Any]) -> None:
        self.state, self.frozen = state, frozen
        self.slots: TrainState | None = None
        self._mesh: Any = None
        self._packed: tuple[Any, list[jax.Array]] = (None, [])
        self._running: deque[Any] = deque()

    @property
    def is_abstract(self) -> bool:
        return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves((self.state, self.frozen)))

    def require_values(self) -> None:
        if self.slots is None and self.is_abstract:
            raise ValueError(
                "This trainer's model has shapes but no values, which is enough only for plan and autoplan. "
                "Build the trainer from a real model, or restore a checkpoint."
            )

    def fetch(self, field: str) -> Any:
        """One field of the state, as NumPy arrays that no update will change."""
        self.require_values()
        value = getattr(self.state, field)
        return value if self.slots is None else jax.tree.map(Slot.fetch, getattr(self.slots, field), value)

    def fetch_all(self) -> TrainState:
        return TrainState(*map(self.fetch, TrainState._fields))

    def arguments(self, program: Executables) -> tuple[TrainState, list[jax.Array]]:
        """The state and the frozen weights, laid out as `program` takes them."""
        while len(self._running) >= _IN_FLIGHT:
            self._running.popleft().block_until_ready()
        if self._mesh != program.mesh:
            placed = jax.tree.map(Slot.place, program.slots, self.fetch_all())
            self.state, self.slots, self._mesh = placed, program.slots, program.mesh
        packing = (program.mesh, program.pipeline.frozen.pieces)
        if self._packed[0] != packing:
            self._packed = (packing, program.pack_frozen(self.frozen))
        return self.state, self._packed[1]

    def advance(self, state: TrainState, marker: jax.Array) -> None:
        """Takes an update's new state. `marker` is ready once the update has run."""
        self.state = state
        self._running.append(marker)
