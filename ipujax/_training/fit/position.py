"""How far a run has come through its calls of `fit`, its epochs and its data."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Self

import jax
import numpy as np

from ipujax._runtime.state.figures import Report
from ipujax._runtime.state.hyperparameters import Plain
from ipujax._training.checkpoints.manifest import Json
from ipujax._training.fit.feed import Cursor, Feed, Item
from ipujax._training.fit.hooks import HookRecords, Hooks
from ipujax._training.fit.options import FitOptions
from ipujax._training.totals import Logs, MetricTotals, as_logged
from ipujax._util.hosts import say


class Standing(Enum):
    """How a call of `fit` relates to the checkpoint that the trainer resumed from."""

    LIVE = auto()  # it is new, or this process has been in it before
    RESUMED = auto()  # the checkpoint was written in it
    OVER = auto()  # the checkpoint was written in a later one


@dataclass(frozen=True)
class FitCall:
    """What a checkpoint knows of one call of `fit`."""

    first_epoch: int
    first_values: Plain  # the hyperparameters as the call found them
    last_values: Plain  # and as it left them
    last_epoch: int = 0
    max_updates: int | None = None
    validation: int | None = None  # a checksum of the validation data
    hooks: HookRecords = field(default_factory=HookRecords)

    def has_work_after(self, epochs: int, updates: int) -> bool:
        return epochs < self.last_epoch and updates < (self.max_updates or math.inf)

    def outlasts(self, other: Self) -> bool:
        return self.last_epoch > other.last_epoch or (self.max_updates or math.inf) > (other.max_updates or math.inf)

    def as_json(self) -> Json:
        return {name: value for name, value in vars(self).items() if name != "hooks"} | self.hooks.as_json()

    @classmethod
    def from_json(cls, record: Json, hyperparameters: Plain) -> Self:
        """In an older record, which has no values, the `hyperparameters` never changed."""
        fields: Json = {"first_values": hyperparameters, "last_values": hyperparameters}
        fields |= {name: value for name, value in record.items() if name not in HookRecords._fields}
        return cls(**fields, hooks=HookRecords.from_json(record))


class Position:
    """Where a trainer is in its run, apart from its arrays. Only its own methods change it.

    A checkpoint lists the calls of `fit` that led to it. A script that is run again makes the same calls, so its n-th
    call takes up the n-th entry: it is over if a later one began, and otherwise does what is left. While a call runs,
    its `Hooks` own the callbacks' records, and the position takes a copy of them whenever it needs one.

    Attributes:
        epochs: How many are finished.
        updates_in_epoch, totals: What the unfinished one has done.
        hooks: Those of the call that is running.
    """

    def __init__(self) -> None:
        self.epochs, self.updates_in_epoch, self.totals = 0, 0, MetricTotals()
        self._saved_metrics: Logs = {}  # a model's own, as a checkpoint had made them from the totals
        self._updates_per_epoch: int | None = None
        self._cursor = Cursor()  # after the last batch that was trained on
        self._calls: list[FitCall] = []
        # Checkpoints hold the fields above.
        self.hooks: Hooks | None = None
        self._next_call = 0
        self._unvisited = range(0)  # the calls that came from a checkpoint, and that this script has not reached
        self._source: Iterable[object] | None = None  # the data that the cursor is about
        # After a restore there is no source, and the cursor is taken to belong to the next data that `fit` gets.
        self._restored = False
        self._feed: Feed | None = None  # the last call's, so that the next can carry on with it
        self._directory: Path | None = None  # the last call's checkpoint folder
        self._own_directories: frozenset[Path] = frozenset()  # all that hold this run
        self._chosen_from: Path | None = None  # the folder of a checkpoint that the user restored by name

    def fork(self) -> Self:
        """An independent copy. A source that can be read only once goes over to it."""
        other = copy(self)
        other.totals, other._calls, other.hooks = deepcopy(self.totals), self._present_calls(), None
        if self._feed is not None and isinstance(self._feed.data, Iterator):
            self._feed = None
        else:
            other._feed = None
        return other

    @property
    def has_calls_to_replay(self) -> bool:
        return bool(self._unvisited)

    def enter_call(
        self, directory: Path | None, options: FitOptions, values: Plain, updates: int, resumed: bool
    ) -> tuple[FitCall, Standing]:
        """The entry of the call that is beginning with these hyperparameters. It has the saved run's values."""
        if not resumed and (directory is None or directory != self._directory):
            self._next_call = len(self._calls)
        self._directory = directory
        index = self._next_call = min(self._next_call, len(self._calls))
        old = self._calls[index] if index < len(self._calls) else FitCall(self.epochs, values, {})
        call = replace(old, last_epoch=old.first_epoch + options.epochs, max_updates=options.max_updates)
        standing = Standing.RESUMED if index in self._unvisited else Standing.LIVE
        self._unvisited = range(index + 1, self._unvisited.stop)
        if index + 1 < len(self._calls):
            # A later call has begun, so this one is taken up again only if it was made longer, past the whole run.
            if not (call.outlasts(old) and call.has_work_after(self.epochs, updates)):
                if (call.last_epoch, call.max_updates) != (old.last_epoch, old.max_updates):
                    say("The saved run is past this fit, so its new epochs or max_updates have no effect.")
                return replace(call, last_epoch=self.epochs), Standing.OVER
            say("This fit now reaches past the saved run's later ones. It goes on from there, and they run anew.")
        entry = replace(call, first_values=values) if standing is Standing.RESUMED else call
        self._calls, self._unvisited = [*self._calls[:index], entry], range(0)
        return call, standing

    @contextmanager
    def following(self, hooks: Hooks) -> Iterator[None]:
        """In this block the present call's records are with `hooks`."""
        self.hooks = hooks
        try:
            yield
        finally:
            try:
                self._calls = self._present_calls()
            finally:  # a callback's `get_state` may raise
                self.hooks = None

    def _present_calls(self) -> list[FitCall]:
        if self.hooks is None or not self._calls:
            return list(self._calls)
        return [*self._calls[:-1], replace(self._calls[-1], hooks=self.hooks.records())]

    def note_validation(self, checksum: int) -> None:
        if self._calls:  # a callback may have restored a checkpoint that has none
            self._calls[-1] = replace(self._calls[-1], validation=checksum)

    def follows_a_stop(self, updates: int) -> bool:
        """Whether the call before the present one could still go on from here."""
        return len(self._calls) > 1 and self._calls[-2].has_work_after(self.epochs, updates)

    def leave_call(self, data: Iterable[object], values: Plain) -> None:
        if self._next_call == len(self._calls) - 1:
            self._calls[-1] = replace(self._calls[-1], last_values=values)
            if self._restored and self._chosen_from is None:  # it had nothing left, but the cursor is about its data
                self._source = data
        self._next_call += 1

    def feed_of(self, data: Iterable[object], updates_per_epoch: int | None, micro_batches: int, checked: bool) -> Feed:
        """Carries on in `data` if the position is about it, and otherwise begins the epoch again with it."""
        feed, same_epochs = self._feed, updates_per_epoch == self._updates_per_epoch
        if feed is not None and not feed.failed and feed.data is data and same_epochs:
            feed.checked = checked
            return feed
        restored = self._restored and (self._source is None or self._source is data)
        if not same_epochs and restored and self.updates_in_epoch:
            raise ValueError(
                f"The checkpoint is in the middle of an epoch of updates_per_epoch={self._updates_per_epoch}, "
                f"but this fit has {updates_per_epoch}. Use the same value, or restore with weights_only=True."
            )
        if not same_epochs and restored and self._cursor.taken:
            say(f"The saved run had updates_per_epoch={self._updates_per_epoch}, so the data starts a new pass.")
        feed = Feed(data, self._cursor, updates_per_epoch, micro_batches, checked)
        if not same_epochs or not feed.seek(restored, ours=restored or data is self._source):
            self._begin_epoch(feed.start_afresh())
        self._feed, self._source, self._restored, self._updates_per_epoch = feed, data, False, updates_per_epoch
        return feed

    def count_update(self, item: Item, report: Report, logs: Logs) -> None:
        self._cursor, self.updates_in_epoch = item.cursor, self.updates_in_epoch + 1
        self._saved_metrics = {}
        if "skipped" in logs:
            self.totals.add_mean("skipped", logs["skipped"], 1)
        if np.isfinite(logs["loss"]) or not logs.get("skipped"):
            for name, count in report.counts.items():
                self.totals.add_mean(name, logs[name], item.batch.rows if count is None else count)
            for name, combine in report.others.items():
                if name in logs:
                    self.totals.add(name, logs[name], combine)

    def figures(self, finish: Callable[[Logs], Logs]) -> Logs:
        """The unfinished epoch's. A model may be able to `finish` its own metrics only once it has been traced."""
        return finish(self.totals.result()) | self._saved_metrics

    def finish_epoch(self, cursor: Cursor) -> None:
        self.epochs += 1
        self._begin_epoch(cursor)

    def _begin_epoch(self, cursor: Cursor) -> None:
        self._cursor, self.updates_in_epoch, self.totals, self._saved_metrics = cursor, 0, MetricTotals(), {}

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

    def records(self, finish: Callable[[Logs], Logs]) -> tuple[Json, Json]:
        """For a checkpoint: what all processes have in common, and this one's place in its data."""
        common: Json = {
            "epochs": self.epochs,
            "updates_in_epoch": self.updates_in_epoch,
            "updates_per_epoch": self._updates_per_epoch,
            "fits": [call.as_json() for call in self._present_calls()],
            "sums": self.totals.as_json(),
        }
        figures = self.figures(finish)
        if made := figures.keys() - self.totals.result().keys():
            common["metrics"] = {name: np.asarray(figures[name]).tolist() for name in sorted(made)}
        return common, self._cursor.as_json()

    def restore(self, common: Json, processes: list[Json], directory: Path, by_name: bool, values: Plain) -> None:
        """The reverse of `records`. Restoring `by_name` leaves the script's earlier calls of `fit` behind.

        `values` are the checkpoint's hyperparameters.
        """
        self.epochs, self.updates_in_epoch = common["epochs"], common["updates_in_epoch"]
        self._updates_per_epoch, self.totals = common["updates_per_epoch"], MetricTotals.from_json(common["sums"])
        self._saved_metrics = {name: as_logged(value) for name, value in common.get("metrics", {}).items()}
        self._calls = [FitCall.from_json(call, values) for call in common["fits"]]
        if self._calls:
            self._calls[-1] = replace(self._calls[-1], last_values=values)
        cursors, same_job = list(map(Cursor.from_json, processes)), len(processes) == jax.process_count()
        places = [cursor._replace(checksum=None) for cursor in cursors]  # each may have read only its own rows
        self._cursor = cursors[jax.process_index()] if same_job else places[0]
        self._restored, self._feed, self._source, self._directory = True, None, None, None
        self._chosen_from = directory if by_name else None
        if by_name:
            self._next_call, self._own_directories = len(self._calls), frozenset()
        self._unvisited = range(self._next_call, len(self._calls))
        self.note_saved_in(directory)
        if not same_job and any(place != places[0] for place in places):
            warnings.warn(
                f"The checkpoint's {len(processes)} processes were at different places in their data, and this job has "
                f"{jax.process_count()}. All go on from the first one's place, so rows may be repeated or missed.",
                stacklevel=4,
            )
