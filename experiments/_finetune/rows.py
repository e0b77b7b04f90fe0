"""Lays tokens out in rows: running text is cut wherever a row ends, and records are packed whole."""

import hashlib
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from typing import NamedTuple, Self

import jax
import numpy as np

from experiments._data.records import Chat, Completion, Passage
from experiments._finetune.encoder import Encoded
from ipujax.data import Batches

NOTHING = -1  # as an input, padding. As a label, any negative number is not trained
OPEN_ROWS = 64  # more would pack hardly any tighter


class Tokens(NamedTuple):
    """Rows of inputs, and of the tokens that follow them. Where `positions` is 0 a record begins."""

    inputs: jax.Array | np.ndarray
    labels: jax.Array | np.ndarray
    positions: jax.Array | np.ndarray | None


Batch = Tokens | np.ndarray  # running text has one more id in a row, and no labels


class Collected:
    """The ids of a file's examples, end to end, in four bytes each. One that is not trained is stored inverted."""

    def __init__(self, examples: Iterable[Encoded]) -> None:
        ids, self._ends, self._can_be_split = array("i"), array("q"), array("b")
        self.has_records = False
        for example, own, trained in examples:
            length = np.flatnonzero(trained).max(initial=-1) + 1  # what follows the last trained token has no effect
            ids.frombytes(np.where(trained, own, ~own)[:length].tobytes())
            self._ends.append(len(ids))
            self._can_be_split.append(
                not (isinstance(example, Chat) or (isinstance(example, Completion) and example.prompt))
            )
            self.has_records |= not isinstance(example, Passage)
        self.ids = np.frombuffer(ids, np.int32)

    def __len__(self) -> int:
        return len(self._ends)

    def pieces(self, length: int, tally: Counter[str]) -> Iterator[tuple[int, int]]:
        """Each record's first input and number of inputs. A long text goes on in more pieces, and a chat is cut."""
        start = 0
        for end, can_be_split in zip(self._ends, self._can_be_split, strict=True):
            last = end - 1 if can_be_split else min(end - 1, start + length)
            if last > start and self.ids[start + 1 : last + 1].max() >= 0:
                tally["split"] += last - start > length
                tally["cut_short"] += last < end - 1
                yield from ((first, min(length, last - first)) for first in range(start, last, length))
            else:
                tally["nothing_to_train"] += 1
                tally["cut_short"] += last < end - 1
            start = end


class Rows(ABC):
    """Iterating gives them in order, in batches of `batch_size`. Empty rows fill the last batch."""

    def __init__(self, count: int, length: int, batch_size: int) -> None:
        self.numbers, self.length, self.batch_size = range(count), length, batch_size

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, part: slice) -> Self:
        other = copy(self)
        other.numbers = self.numbers[part]
        return other

    def __iter__(self) -> Iterator[Batch]:
        return (self.batch(self.numbers[i : i + self.batch_size]) for i in range(0, len(self), self.batch_size))

    @abstractmethod
    def batch(self, numbers: Iterable[int]) -> Batch: ...

    def checksum(self) -> str:
        digest = hashlib.sha256()
        for first, batch in zip(range(0, len(self), self.batch_size), self, strict=True):
            digest.update(np.stack(jax.tree.leaves(batch), axis=1)[: len(self) - first].tobytes())
        return digest.hexdigest()


class RunningText(Rows):
    """A row's last token is only a target, and begins the next row. With `whole`, what is left over is a row too."""

    def __init__(self, ids: np.ndarray, length: int, batch_size: int, whole: bool) -> None:
        super().__init__((max(len(ids) - 1, 0) + (length - 1) * whole) // length, length, batch_size)
        self._ids = ids

    def batch(self, numbers: Iterable[int]) -> np.ndarray:
        ids = np.full((self.batch_size, self.length + 1), NOTHING, np.int32)
        for row, number in zip(ids, numbers, strict=False):
            own = self._ids[number * self.length :][: self.length + 1]
            row[: len(own)] = own
        return ids

    def endless(self, seed: int) -> Batches[np.ndarray]:
        """Full batches, which run across the ends of passes."""
        rows = np.lib.stride_tricks.sliding_window_view(self._ids, self.length + 1)[:: self.length]
        return Batches(rows[: len(self)], self.batch_size, shuffle=True, seed=seed, repeat=True)


class Records(Rows):
    """Each record goes into the fullest open row that has room or, unless the model `packs`, into a row of its own.

    Attributes:
        tally: How many records were "split", were "cut_short" or had "nothing_to_train".
    """

    def __init__(self, collected: Collected, length: int, batch_size: int, packs: bool) -> None:
        self._ids, self._packs = collected.ids, packs
        self.tally = Counter(cut_short=0, split=0, nothing_to_train=0)
        placed, count = array("q"), 0
        open_rows: list[tuple[int, int]] = []  # the room in each, and its number
        for start, size in collected.pieces(length, self.tally):
            if (place := bisect_left(open_rows, (size, 0))) < len(open_rows):
                room, number = open_rows.pop(place)
            else:
                room, number, count = length, count, count + 1
            placed.extend((number, start, size))
            insort(open_rows, (room - size, number))
            open_rows = open_rows[-OPEN_ROWS:] if packs else []
        super().__init__(count, length, batch_size)
        self._pieces = np.frombuffer(placed, [("row", "q"), ("start", "q"), ("size", "q")])
        self._pieces.sort()
        self._firsts = np.searchsorted(self._pieces["row"], np.arange(count + 1))

    def batch(self, numbers: Iterable[int]) -> Tokens:
        inputs, labels = np.full((2, self.batch_size, self.length), NOTHING, np.int32)
        positions = np.tile(counting := np.arange(self.length, dtype=np.int32), (self.batch_size, 1))
        for row, number in enumerate(numbers):
            used = 0
            for _, start, size in self._pieces[self._firsts[number] : self._firsts[number + 1]]:
                ids = self._ids[start : start + size + 1]
                inputs[row, used : used + size] = np.maximum(ids, ~ids)[:-1]
                labels[row, used : used + size] = ids[1:]
                used += size
                positions[row, used:] = counting[: self.length - used]
        return Tokens(inputs, labels, positions if self._packs else None)


class Passes(Iterator[Batch]):
    """Pass after pass, each in its own order and with its own batches. A checkpoint keeps its place."""

    def __init__(self, rows: Rows, seed: int) -> None:
        self._rows, self._orders = rows, Batches(np.asarray(rows.numbers), rows.batch_size, shuffle=True, seed=seed)
        self._order = self._orders.epoch(0)

    def __next__(self) -> Batch:
        while (numbers := next(self._order, None)) is None:
            self._order = self._orders.epoch(self._order.get_state()["epoch"] + 1)
        return self._rows.batch(numbers)

    def get_state(self) -> dict[str, int]:
        return self._order.get_state()

    def set_state(self, state: Mapping[str, int]) -> None:
        self._order.set_state(state)
