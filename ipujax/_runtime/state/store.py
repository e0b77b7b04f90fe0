"""The one true copy of a trainer's state, on its devices."""

import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Protocol

import chex
import jax
import jax.numpy as jnp
import numpy as np

from ipujax._adapters.protocol import ModelArrays
from ipujax._runtime.state.arrays import Placement, Readable, StateArray
from ipujax._runtime.state.banded import AnyPlacement, stored_at
from ipujax._runtime.state.train_state import TrainState
from ipujax._runtime.state.update_rule import UpdateRule
from ipujax._util.devices import release_freed_memory
from ipujax._util.names import first_few
from ipujax.optim._trees import all_finite

ModelMaker = Callable[[], Sequence[jax.Array]]  # traceable; gives `ModelArrays.flat`
ArrayFunction = Callable[[list[jax.Array]], list[jax.Array]]

# JAX 0.10 deadlocks with more than 32 collective programs in flight.
_IN_FLIGHT = 2


class Storage(Protocol):
    """Where an executor keeps each array. Two are equal if a state can pass between them as it is."""

    @property
    def placements(self) -> TrainState[AnyPlacement]:
        """Where each array is made, or loaded to."""

    def assemble(self, arrays: dict[int, StateArray]) -> TrainState[jax.Array]:
        """The state as the executor takes it, from its arrays by their position among a `TrainState`'s leaves.

        It replaces each entry as it moves that array, so that nothing is held twice, and nothing is lost
        if it is interrupted.
        """

    def arrays_of(self, state: TrainState[jax.Array]) -> TrainState[StateArray]:
        """The reverse of `assemble`. It copies nothing."""

    def everywhere(self, leaf: jax.ShapeDtypeStruct) -> Placement:
        """A placement for a small array on every device."""

    def program(
        self, function: ArrayFunction, inputs: Sequence[AnyPlacement], outputs: Sequence[AnyPlacement]
    ) -> ArrayFunction:
        """Makes a function of arrays in their true shapes run on stored ones. Each device does only its own share."""


def move(arrays: dict[int, StateArray], position: int, placement: AnyPlacement) -> chex.ArrayTree:
    """For `Storage.assemble`: replaces one entry by the array in its new placement."""
    arrays[position], stored = stored_at(placement, arrays[position])
    return stored


class StateStore:
    """The only copy of a trainer's state, on its devices. Everything that reads or replaces an array goes through it.

    The state is either *assembled*, as an executor takes it, or a dict of *loose* arrays while it is filled or moved.
    Arrays are made as late as possible, so that they can be made where they will stay: those of a model given
    as a function when they are first needed, and the optimizer's and the average once the model is whole.

    Attributes:
        shapes: Of every array.
        positions: Each array's place among the state's leaves, by which it is read and replaced.
        replacements: How often arrays have been replaced from outside.
    """

    def __init__(
        self,
        rule: UpdateRule,
        shapes: TrainState[jax.ShapeDtypeStruct],
        names: ModelArrays[str],
        storage: Storage,
        maker: ModelMaker | None = None,
    ) -> None:
        self.shapes, self.replacements = shapes, 0
        self._rule, self._names, self._maker = rule, names, maker
        self._every_position = range(len(jax.tree.leaves(shapes)))
        self.positions: TrainState[int] = jax.tree.unflatten(jax.tree.structure(shapes), self._every_position)
        self._loose: dict[int, StateArray] = {}
        self._assigned: dict[int, np.ndarray] = {}  # values for arrays that are not made yet
        self._unloaded: set[int] = set()  # what a load that was cut short has yet to replace
        self._assembled: TrainState[jax.Array] | None = None
        self._unfinished: deque[jax.Array] = deque()
        self._storage: Storage
        self._finite_check: ArrayFunction | None
        self._use(storage)

    @property
    def updates(self) -> int:
        if self._assembled is not None:
            return int(self._assembled.updates)
        return int(self._loose[self.positions.updates].whole()) if self.positions.updates in self._loose else 0

    def assembled(self, storage: Storage | None = None) -> TrainState[jax.Array]:
        """The state for an executor with that storage, or wherever it is now."""
        while len(self._unfinished) >= _IN_FLIGHT:
            self._unfinished.popleft().block_until_ready()
        if storage is not None and storage is not self._storage:
            if storage != self._storage:
                self._take_apart()
                self._use(storage)
            self._storage = storage
        if self._assembled is None:
            self._make_missing(self._every_position)
            self._assembled, self._loose = self._storage.assemble(self._loose), {}
            release_freed_memory()
        return self._assembled

    def expect(self, storage: Storage) -> None:
        """Has the arrays made or loaded where that storage keeps them, unless some are elsewhere already."""
        if self._assembled is None and not self._loose:
            self._use(storage)

    def advance(self, state: TrainState[jax.Array], finished: jax.Array) -> None:
        """Takes an update's new state. `finished` is ready once the update has run."""
        self._assembled = state
        self._unfinished.append(finished)

    def read(self, positions: Iterable[int]) -> list[StateArray]:
        """The arrays where they lie. All but frozen weights are gone after the next update."""
        positions = list(positions)
        if self._assembled is None and positions:
            self._make_missing(positions)
        arrays = self._arrays()
        return [arrays[position] for position in positions]

    def is_finite(self) -> bool:
        """Whether the weights are, and the model's state, which may hold infinities on purpose, has no NaN."""
        state, placements, count = self.assembled(), self._storage.placements, len(self.shapes.weights)

        def check(arrays: list[jax.Array]) -> list[jax.Array]:
            return [all_finite(arrays[:count]) & ~jnp.array([jnp.isnan(x).any() for x in arrays[count:]], bool).any()]

        if self._finite_check is None:
            answer = self._storage.everywhere(jax.ShapeDtypeStruct((), bool))
            self._finite_check = self._storage.program(check, [*placements.weights, *placements.model_state], [answer])
        return bool(self._finite_check([*state.weights, *state.model_state])[0])

    def placement(self, position: int) -> AnyPlacement:
        return self._placements[position]

    def replace(self, arrays: Mapping[int, StateArray]) -> None:
        """Takes arrays that were put in their placements beforehand, all at once."""
        self._take_apart()
        self._loose.update(arrays)
        self._unloaded.difference_update(arrays)
        self.replacements += 1
        if self._loose.keys() >= set(self.positions.model.flat):
            self._maker = None

    def peek(self, position: int) -> np.ndarray | None:
        """A small array's value, without making anything. None if it has not been made or assigned yet."""
        arrays = self._arrays()
        return arrays[position].whole() if position in arrays else self._assigned.get(position)

    def assign(self, position: int, value: np.ndarray) -> None:
        """Replaces one small array. It moves, makes and compiles nothing."""
        placement, arrays = self.placement(position), self._arrays()
        self.replacements += 1
        if position not in arrays:
            self._assigned[position] = value
        elif self._assembled is None:
            self._loose[position] = placement.fill(value)
        else:
            old = jax.tree.leaves(stored_at(placement, arrays[position]).stored)
            new = jax.tree.leaves(stored_at(placement, placement.fill(value)).stored)
            successors = dict(zip(map(id, old), new, strict=True))
            self._assembled = jax.tree.map(lambda stored: successors.get(id(stored), stored), self._assembled)

    def copies(self, positions: Iterable[int]) -> dict[int, StateArray]:
        """Arrays that outlast later updates, in the same placements. `replace` takes them back."""
        positions, frozen = list(positions), set(self.positions.frozen)
        pairs = zip(positions, self.read(positions), strict=True)
        return {p: array if p in frozen else self.placement(p).fill(array) for p, array in pairs}

    def replace_model(self, arrays: Mapping[int, StateArray]) -> None:
        """As `replace`, for the model's arrays. The average starts again from them."""
        self._start_from_present_weights()
        self.replace(arrays)
        for position in jax.tree.leaves(self.positions.ema):
            self._loose.pop(position, None)

    def load_model(self, sources: Mapping[int, Callable[[], StateArray | Readable]]) -> None:
        """Copies in some of the model's arrays, each taking the place of the old one before the next is read."""
        replaces_unused_weights = self._maker is not None and not sources.keys().isdisjoint(self.positions.weights)
        if replaces_unused_weights and self._rule.starts_from_weights(self.shapes.weights):
            warnings.warn(
                "load changes neither the average nor the optimizer's state, and here they start from the weights "
                "that the model's function made. To start them from the loaded ones, build the trainer from "
                "nnx.eval_shape(function).",
                stacklevel=4,
            )
        self._start_from_present_weights()
        self.replace({})
        for index, (position, source) in enumerate(sources.items()):
            array = self.placement(position).fill(source())
            if index == 0:  # from the first change until the last, the model is neither the old nor the new
                self._unloaded.update(sources)
            self._loose[position] = array
            self._unloaded.remove(position)

    def _start_from_present_weights(self) -> None:
        """Makes the optimizer's state before the weights are replaced.

        It then starts from the old weights, whether or not anything had needed it yet.
        """
        if self._assembled is None and not self._unloaded and not self._unfilled(self.positions.model.flat):
            self._make_missing(self._every_position)

    def copy_to(self, storage: Storage) -> "StateStore":
        other = StateStore(self._rule, self.shapes, self._names, storage, self._maker)
        frozen = set(self.positions.frozen)  # never changed in place, so both can use the same buffers
        other._loose = {
            p: array if p in frozen else other.placement(p).fill(array) for p, array in self._arrays().items()
        }
        other._assigned, other._unloaded = dict(self._assigned), set(self._unloaded)
        return other

    def require_values(self, positions: Iterable[int] | None = None) -> None:
        if self._unloaded:
            raise ValueError(
                f"A load was cut short, so this trainer has some new arrays but lacks {self._listed(self._unloaded)}. "
                "Call load again, or restore a checkpoint."
            )
        if missing := self._unfilled(self.positions.model.flat if positions is None else positions):
            raise ValueError(
                f"This trainer's model has shapes but no values for {self._listed(missing)}, which is enough only for "
                "plan and autoplan. Fill it with trainer.load or restore, or build the trainer from a real model or "
                "from a function that makes one. For random state, which weight files lack, load "
                "jax.jit(lambda: nnx.state(make_model(), nnx.RngState))()."
            )

    def _unfilled(self, positions: Iterable[int]) -> set[int]:
        """The model's arrays among these that have no values and cannot be made."""
        if self._assembled is not None or self._maker is not None:
            return set()
        return set(positions).intersection(self.positions.model.flat).difference(self._loose)

    def _listed(self, positions: Collection[int]) -> str:
        return first_few(
            [name for p, name in zip(self.positions.model.flat, self._names.flat, strict=True) if p in positions]
        )

    def _use(self, storage: Storage) -> None:
        self._storage = storage
        self._placements: list[AnyPlacement] = jax.tree.leaves(storage.placements)
        self._starters: dict[tuple[int, ...], ArrayFunction] = {}
        self._finite_check = None

    def _arrays(self) -> dict[int, StateArray]:
        if self._assembled is None:
            return self._loose
        return dict(enumerate(jax.tree.leaves(self._storage.arrays_of(self._assembled))))

    def _take_apart(self) -> None:
        self._loose, self._assembled = self._arrays(), None

    def _make_missing(self, positions: Iterable[int]) -> None:
        model = self.positions.model.flat
        missing = set(positions).difference(self._loose)
        if beyond_model := tuple(sorted(missing.difference(model))):
            missing = set(model).difference(self._loose)
        self.require_values(sorted(missing))
        if missing and (maker := self._maker) is not None:
            unmade = [position for position in model if position not in self._loose]

            def make(_: list[jax.Array]) -> list[jax.Array]:
                return [array for position, array in zip(model, maker(), strict=True) if position not in self._loose]

            self._keep(unmade, self._storage.program(make, [], list(map(self.placement, unmade)))([]))
            self._maker = None
        if beyond_model:
            self._start(beyond_model)

    def _start(self, wanted: tuple[int, ...]) -> None:
        """Makes those arrays of `UpdateRule.init`."""
        rule, placements, shapes = self._rule, self._placements, self.shapes
        weights = [move(self._loose, position, placements[position]) for position in self.positions.weights]

        def init(own: list[jax.Array]) -> list[jax.Array]:
            others = jax.tree.map(jnp.zeros_like, (shapes.frozen, shapes.model_state))  # nothing starts from these
            leaves = jax.tree.leaves(rule.init(ModelArrays(own, *others)))
            return [leaves[position] for position in wanted]

        if wanted not in self._starters:
            self._starters[wanted] = self._storage.program(
                init, self._storage.placements.weights, [placements[p] for p in wanted]
            )
        self._keep(wanted, self._starters[wanted](weights))
        self._loose |= {p: self.placement(p).fill(self._assigned.pop(p)) for p in wanted if p in self._assigned}

    def _keep(self, positions: Sequence[int], stored: list[jax.Array]) -> None:
        jax.block_until_ready(stored)
        self._loose |= {p: self.placement(p).holding(array) for p, array in zip(positions, stored, strict=True)}
