"""The numbers that steer an update, and that can be changed without compiling again."""

from collections.abc import Iterator, Mapping, MutableMapping
from decimal import Decimal
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ipujax._runtime.state.optimizer import injected
from ipujax._runtime.state.store import StateStore
from ipujax._runtime.state.update_rule import UpdateRule
from ipujax._util.callers_mesh import outside_any_mesh
from ipujax.optim._ema import check_decay

Value = float | np.ndarray
Plain = dict[str, ArrayLike]  # numbers and lists, as JSON holds them


class Hyperparameters(MutableMapping[str, Value]):
    """What `optax.inject_hyperparams` holds, and "ema" if the decay is a number. Every process must use it alike."""

    def __init__(self, rule: UpdateRule, store: StateStore) -> None:
        self._rule, self._store, self._ema = rule, store, store.positions.ema_rate
        found = injected(store.positions.optimizer, taken=() if self._ema is None else ("ema",))
        self._positions: dict[str, int] = {name: each.value for name, each in found.items() if type(each.value) is int}
        self._scheduled = {name for name, each in found.items() if each.is_scheduled}
        if self._ema is not None:
            self._positions["ema"] = self._ema

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __delitem__(self, name: str) -> None:
        raise TypeError(f"The hyperparameter {name!r} cannot be removed. Assign it another value.")

    @outside_any_mesh
    def __getitem__(self, name: str) -> Value:
        position = self._position_of(name)
        stored = self._store.peek(position)
        return self._shown(position, self._first_arrays[position] if stored is None else stored)

    @outside_any_mesh
    def __setitem__(self, name: str, value: ArrayLike) -> None:
        position = self._position_of(name)
        if name in self._scheduled:
            raise ValueError(
                f"The hyperparameter {name!r} follows a schedule, which would overwrite it at the next update. Give "
                "inject_hyperparams a number for it, or for a factor of its own, such as optax.scale's step_size. "
                "Give a Keras optimizer a number too."
            )
        given, slot = np.asarray(value), self._store.placement(position).true_shape
        whole = jnp.issubdtype(slot.dtype, jnp.integer)
        if given.dtype.kind not in ("iu" if whole else "iuf") or given.shape != slot.shape or np.isnan(given).any():
            wanted = ("whole " if whole else "") + (f"numbers of shape {slot.shape}" if slot.shape else "numbers")
            advice = " For fractions, give inject_hyperparams a decimal point, as in 0.0." if whole else ""
            raise ValueError(f"The hyperparameter {name!r} takes {wanted}, but was given {value!r}.{advice}")
        if position == self._ema:
            check_decay(given.item())
            given = np.asarray(1 - given.item())
        self._store.assign(position, given.astype(slot.dtype))

    def assignable(self) -> Plain:
        """The present values of those that follow no schedule."""
        return {name: np.asarray(self[name]).tolist() for name in self if name not in self._scheduled}

    def as_built(self) -> Plain:
        """The same, as they were given to `Trainer`."""
        own = {name: position for name, position in self._positions.items() if name not in self._scheduled}
        return {name: np.asarray(self._shown(p, self._first_arrays[p])).tolist() for name, p in own.items()}

    def take(self, values: Mapping[str, ArrayLike]) -> None:
        """Assigns those of a saved run that differ, and that this trainer has too."""
        present = self.assignable()
        self.update({name: np.asarray(values[name]) for name in differing(present, values)})

    def _position_of(self, name: str) -> int:
        if name == "loss_scale" and name not in self._positions:
            raise KeyError(
                "The loss scale belongs to Precision, and is no hyperparameter. To change it, save this trainer and "
                "restore into one with another Precision, or let ipujax.optim.DynamicScale() adjust it."
            )
        if name not in self._positions:
            raise KeyError(
                f"There is no hyperparameter {name!r}; this trainer has {list(self)}. An optimizer has them when it "
                "is made as in optax.inject_hyperparams(optax.adam)(learning_rate=1e-3), and 'ema' needs a number."
            )
        return self._positions[name]

    def _shown(self, position: int, array: np.ndarray) -> Value:
        """A number is the shortest that rounds to the stored one, so that 0.1 reads back as 0.1."""
        if array.ndim or array.dtype.kind != "f":
            return array.copy() if array.ndim else array.item()
        number = Decimal(str(array[()]))
        return float(1 - number if position == self._ema else number)

    @cached_property
    def _first_arrays(self) -> dict[int, np.ndarray]:
        """The compiler drops all that they do not need, so no weight is made."""
        store = self._store

        def first() -> dict[int, jax.Array]:
            leaves = jax.tree.leaves(self._rule.init(jax.tree.map(jnp.zeros_like, store.shapes.model)))
            return {position: leaves[position] for position in self._positions.values()}

        return jax.tree.map(np.array, jax.jit(first)())


def differing(ours: Mapping[str, ArrayLike], theirs: Mapping[str, ArrayLike]) -> list[str]:
    """The names for which both have a value, but not the same."""
    return [name for name in ours if name in theirs and ours[name] != theirs[name]]
