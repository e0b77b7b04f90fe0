"""How far a run has come through its calls of `fit`, its epochs and its data.

A checkpoint lists the calls of `fit` that led to it. A script that is run again makes the same calls, so
its n-th call takes up the n-th entry: it is over if a later one began, and otherwise does what is left.
"""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from copy import copy, deepcopy
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

import jax
from numpy.typing import ArrayLike

from ipujax._checkpoints.manifest import Json
from ipujax._fit.feed import Cursor, Feed
from ipujax._running.means import Means


@dataclass
class FitCall:
    first_epoch: int
    last_epoch: int = 0
    max_updates: int | None = None
    callbacks: dict[str, object] = field(default_factory=dict)  # the state of each


class Position:
    """The one owner of the position in a run: only its own methods change it.

    Attributes:
        epochs: How many are finished.
        updates_in_epoch, means: What the unfinished one has done.
    """

    def __init__(self) -> None:
        self.epochs, self.updates_in_epoch, self.means = 0, 0, Means()
        self._updates_per_epoch: int | None = None
        self._cursor = Cursor()  # after the last batch that was trained on
        self._calls: list[FitCall] = []
        # Checkpoints hold the fields above.
        self._next_call = 0
        self._source: Iterable[object] | None = None  # the data that the cursor is about
        self._restored = False  # then the cursor is about whatever data comes next
        self._feed: Feed | None = None  # the last call's, so that the next can carry on with it
        self._directory: Path | None = None  # the last call's checkpoint folder
        self._own_directories: frozenset[Path] = frozenset()  # all that hold this run
        self._chosen_from: Path | None = None  # the folder of a checkpoint that the user restored by name

    def fork(self) -> Self:
        """An independent copy. A source that can be read only once goes over to it."""
        other = copy(self)
        other.means, other._calls = Means(self.means.as_json()), deepcopy(self._calls)
        if self._feed is not None and isinstance(self._feed.data, Iterator):
            self._feed = None
        else:
            other._feed = None
        return other

    def enter_call(self, directory: Path | None, epochs: int, max_updates: int | None, resumed: bool) -> FitCall:
        """The entry of the call of `fit` that is beginning."""
        if not resumed and (directory is None or directory != self._directory):
            self._next_call = len(self._calls)
        self._directory = directory
        index = self._next_call = min(self._next_call, len(self._calls))
        old = self._calls[index] if index < len(self._calls) else FitCall(self.epochs)
        call = replace(old, last_epoch=old.first_epoch + epochs, max_updates=max_updates)
        if index + 1 < len(self._calls) and (call == old or call.last_epoch <= self.epochs):
            return replace(call, last_epoch=self.epochs)
        self._calls = [*self._calls[:index], call]
        return call

    def leave_call(self) -> None:
        self._next_call += 1

    def feed_of(self, data: Iterable[object], updates_per_epoch: int | None, micro_batches: int) -> Feed:
        """Carries on in `data` if the position is about it, and otherwise begins the epoch again with it."""
        feed, same_epochs = self._feed, updates_per_epoch == self._updates_per_epoch
        if feed is not None and not feed.failed and feed.data is data and same_epochs:
            return feed
        if not same_epochs and self._restored and self.updates_in_epoch:
            raise ValueError(
                f"The checkpoint is in the middle of an epoch of updates_per_epoch={self._updates_per_epoch}, "
                f"but this fit has {updates_per_epoch}. Use the same value, or restore with weights_only=True."
            )
        feed = Feed(data, self._cursor, updates_per_epoch, micro_batches)
        if not same_epochs or not feed.seek(self._restored, ours=self._restored or data is self._source):
            self._begin_epoch(feed.start_afresh())
        self._feed, self._source, self._restored, self._updates_per_epoch = feed, data, False, updates_per_epoch
        return feed

    def count_update(self, cursor: Cursor, figures: Mapping[str, tuple[ArrayLike, ArrayLike]]) -> None:
        """`figures` has a mean, and how much it counts, for whatever the epoch averages."""
        self._cursor, self.updates_in_epoch = cursor, self.updates_in_epoch + 1
        for name, (mean, count) in figures.items():
            self.means.add(name, mean, count)

    def finish_epoch(self, cursor: Cursor) -> None:
        self.epochs += 1
        self._begin_epoch(cursor)

    def _begin_epoch(self, cursor: Cursor) -> None:
        self._cursor, self.updates_in_epoch, self.means = cursor, 0, Means()

    def is_behind(self, directory: Path, saved: Iterable[int], updates: int) -> bool:
        """Whether a folder with checkpoints at the `saved` updates is ahead. It refuses one that saving would spoil."""
        newest = max(saved, default=None)
        if newest is None or newest <= updates:
            if newest is not None and directory not in self._own_directories:
                raise ValueError(
                    f"{directory} holds another run's checkpoints, up to update {newest}, and this trainer is at "
                    f"update {updates}, so saving would replace them. Use another checkpoint_dir, or a new Trainer to "
                    "resume."
                )
            return False
        if self._restored and self._chosen_from == directory:
            raise ValueError(
                f"This trainer was restored to update {updates}, but {directory} goes on to update {newest}. To "
                "branch from here, use another checkpoint_dir or move the later checkpoints away."
            )
        return True

    def note_saved_in(self, directory: Path) -> None:
        self._own_directories |= {directory}

    def records(self) -> tuple[Json, Json]:
        """For a checkpoint: what all processes have in common, and this one's place in its data."""
        common = {
            "epochs": self.epochs,
            "updates_in_epoch": self.updates_in_epoch,
            "updates_per_epoch": self._updates_per_epoch,
            "fits": list(map(asdict, self._calls)),
            "sums": self.means.as_json(),
        }
        return common, self._cursor.as_json()

    def restore(self, common: Json, processes: list[Json], directory: Path, by_name: bool) -> None:
        """The reverse of `records`. Restoring `by_name` leaves the script's earlier calls of `fit` behind."""
        self.epochs, self.updates_in_epoch = common["epochs"], common["updates_in_epoch"]
        self._updates_per_epoch, self.means = common["updates_per_epoch"], Means(common["sums"])
        self._calls = [FitCall(**call) for call in common["fits"]]
        self._cursor = Cursor.from_json(processes[jax.process_index() if len(processes) == jax.process_count() else 0])
        self._restored, self._feed, self._source, self._directory = True, None, None, None
        self._chosen_from = directory if by_name else None
        if by_name:
            self._next_call, self._own_directories = len(self._calls), frozenset()
        self.note_saved_in(directory)
        if len(processes) != jax.process_count() and any(own != processes[0] for own in processes):
            warnings.warn(
                f"The checkpoint's {len(processes)} processes were at different places in their data, and this job has "
                f"{jax.process_count()}. All go on from the first one's place, so rows may be repeated or missed.",
                stacklevel=4,
            )
