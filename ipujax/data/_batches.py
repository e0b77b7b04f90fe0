"""Seeded, resumable batches of rows from arrays or memory maps."""

from collections.abc import Mapping
from typing import Generic, Self, TypeVar

import jax
import numpy as np

from ipujax._util.checks import whole_number

from ._errors import DataError

Batch = TypeVar("Batch")


class Batches(Generic[Batch]):
    """Cuts a pytree of arrays into batches along the first axis.

    Each `iter(batches)` starts the next pass: 0, then 1, and so on. `epoch(n)` starts a chosen one.

    Args:
        arrays: A pytree of arrays or memory maps of equal length. A memory map is read a batch at a time.
        batch_size: Rows in a batch. Without `repeat`, the last batch of a pass holds the rows left over.
        shuffle: Give each pass its own permutation of the rows.
        seed: Chooses the permutations. Needs `shuffle`.
        repeat: Go on for ever in full batches, which run across the ends of passes.

    Example:
        >>> [batch.tolist() for batch in ipujax.data.Batches(np.arange(5), 2)]
        [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self, arrays: Batch, batch_size: int, *, shuffle: bool = False, seed: int = 0, repeat: bool = False
    ) -> None:
        self.batch_size = whole_number("batch_size", batch_size, minimum=1)
        self.seed = whole_number("seed", seed, minimum=0)
        self.shuffle = bool(shuffle)
        self.repeat = bool(repeat)
        if self.seed and not self.shuffle:
            raise ValueError(f"seed={seed} has no effect without shuffling. Pass shuffle=True, or no seed.")
        self._leaves, self._structure = _flatten(arrays)
        self.rows = len(self._leaves[0])
        self._next_epoch = 0

    def epoch(self, n: int) -> "BatchIterator[Batch]":
        """Returns an iterator over pass `n`; with `repeat`, over the endless stream that starts there."""
        return BatchIterator(self, whole_number("epoch", n, minimum=0))

    def __iter__(self) -> "BatchIterator[Batch]":
        self._next_epoch += 1
        return self.epoch(self._next_epoch - 1)

    def __len__(self) -> int:
        if self.repeat:
            raise TypeError("Batches with repeat=True are endless and have no len(). Use .rows for the rows.")
        return -(-self.rows // self.batch_size)

    def __bool__(self) -> bool:
        # Otherwise `if batches:` would ask an endless stream for its length.
        return True

    def __repr__(self) -> str:
        return f"Batches({', '.join(f'{name}={value}' for name, value in self._settings().items())})"

    def _settings(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("rows", "batch_size", "shuffle", "seed", "repeat")}

    def _take(self, indices: np.ndarray) -> Batch:
        return jax.tree.unflatten(self._structure, [leaf[indices] for leaf in self._leaves])


class BatchIterator(Generic[Batch]):
    """A position in `Batches`: a pass, and the rows of it already given out.

    Example:
        >>> batches = ipujax.data.Batches(np.arange(6), 2)
        >>> first, resumed = iter(batches), iter(batches)
        >>> next(first).tolist()
        [0, 1]
        >>> resumed.set_state(first.get_state())
        >>> next(resumed).tolist()
        [2, 3]
    """

    def __init__(self, batches: Batches[Batch], epoch: int) -> None:
        self._batches = batches
        self._epoch = epoch
        self._row = 0
        self._order: tuple[int, np.ndarray] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        batches, epoch, row = self._batches, self._epoch, self._row
        if row == batches.rows:
            raise StopIteration
        parts = []
        wanted = batches.batch_size if batches.repeat else min(batches.batch_size, batches.rows - row)
        while wanted:
            count = min(wanted, batches.rows - row)
            parts.append(self._indices(epoch, row, row + count))
            wanted -= count
            row += count
            if batches.repeat and row == batches.rows:
                epoch, row = epoch + 1, 0
        batch = batches._take(np.concatenate(parts))
        # Move only now, so that an interrupted read skips nothing.
        self._epoch, self._row = epoch, row
        return batch

    def get_state(self) -> dict[str, int]:
        """Returns the position, and the settings it holds for, as a dict that JSON can store."""
        return {**self._batches._settings(), "epoch": self._epoch, "row": self._row}

    def set_state(self, state: Mapping[str, int]) -> None:
        """Jumps to a position from `get_state`, in any pass, without reading the rows before it."""
        keys = list(self.get_state())
        if not isinstance(state, Mapping) or set(state) != set(keys):
            raise DataError(
                f"This is not the state of a Batches iterator: expected a dict of {', '.join(keys)} "
                f"from get_state(), but got {state!r:.200}."
            )
        differences = [
            f"{name}={state[name]!r} (now {value})"
            for name, value in self._batches._settings().items()
            if state[name] != value
        ]
        if differences:
            raise DataError(
                f"This data position was saved with {', '.join(differences)}. "
                "Use the same data and settings, or start the data from the beginning."
            )
        epoch, row = state["epoch"], state["row"]
        last = self._batches.rows - self._batches.repeat
        if not all(isinstance(n, int | np.integer) and n >= 0 for n in (epoch, row)) or row > last:
            raise DataError(
                f"This data position is damaged: epoch={epoch!r}, row={row!r} does not lie in "
                f"{self._batches.rows} rows. Pass a state from get_state() unchanged."
            )
        self._epoch, self._row = int(epoch), int(row)

    def _indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        if not self._batches.shuffle:
            return np.arange(start, stop)
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, permutation(self._batches.rows, self._batches.seed, epoch)
        return self._order[1][start:stop]


def _flatten(arrays: object) -> tuple[list[np.ndarray], jax.tree_util.PyTreeDef]:
    paths_and_leaves, structure = jax.tree.flatten_with_path(arrays)
    if not paths_and_leaves:
        raise DataError(f"arrays holds no array: got {arrays!r}. Pass an array, or a tuple or dict of them.")
    names: list[str] = []
    leaves: list[np.ndarray] = []
    for path, leaf in paths_and_leaves:
        name = f"arrays{jax.tree_util.keystr(path)}"
        if not hasattr(leaf, "__array__"):
            raise DataError(
                f"{name} is of type {type(leaf).__name__}, not an array. "
                "A list counts as a pytree, so convert a list of rows with np.asarray."
            )
        array = np.asarray(leaf)  # Of a memory map this is a view: nothing is read.
        if array.ndim == 0:
            raise DataError(f"{name} is 0-d, so it has no rows. Give every array a first axis of rows.")
        if len(array) == 0:
            raise DataError(f"{name} is empty: its shape is {array.shape}. Pass at least one row.")
        if leaves and len(array) != len(leaves[0]):
            raise DataError(
                f"{name} has {len(array)} rows but {names[0]} has {len(leaves[0])}. "
                "Give every array the same length along its first axis."
            )
        names.append(name)
        leaves.append(array)
    return leaves, structure


def permutation(rows: int, seed: int, draw: int) -> np.ndarray:
    """Returns permutation number `draw` of `range(rows)` for this seed."""
    # NumPy freezes RandomState's streams but not Generator's, and a checkpoint may outlive an upgrade.
    bits = np.random.MT19937(np.random.SeedSequence(seed, spawn_key=(draw,)))
    return np.random.RandomState(bits).permutation(rows)
