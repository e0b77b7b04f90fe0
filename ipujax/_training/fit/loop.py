"""The training loop."""

import math
import time
import warnings
from collections.abc import Iterable, Iterator, Sized
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import cast

import jax
import numpy as np

from ipujax._adapters.choice import sparing_random_state
from ipujax._planning.reports.history import History
from ipujax._runtime.state.figures import Combine, Report
from ipujax._runtime.state.hyperparameters import Plain
from ipujax._training.batch import as_batch
from ipujax._training.fit.checkpoints import RunCheckpoints
from ipujax._training.fit.feed import Feed, Item, checksum_in_any_order, in_groups
from ipujax._training.fit.health import Health
from ipujax._training.fit.hooks import Event, Hooks
from ipujax._training.fit.options import FitOptions
from ipujax._training.fit.position import Position, Standing
from ipujax._training.fit.progress import Reporter
from ipujax._training.fit.waiting import Stalled, StallWatch
from ipujax._training.inference import evaluate, explaining_batches, finite_batches
from ipujax._training.runner import Runner
from ipujax._training.totals import Logs, as_logged
from ipujax._util.callers_mesh import read_within
from ipujax._util.checks import MOST_READ_AHEAD
from ipujax._util.hosts import in_any_process, is_first, largest, say
from ipujax._util.signals import STOPPING, deferring
from ipujax.data import Batches


class Fit:
    """One call of `Trainer.fit`: the loop that takes batches from a `Feed`, trains on them and tells the `Hooks`.

    It keeps nothing that a resumed run needs. That is in the store, the `Position` and the hooks' records, which move
    together, with signals deferred, at each update and at each epoch's end. Between those moments the run can be saved
    or stopped, and the processes of a job agree on which. The `trainer` is only handed to the callbacks.
    """

    def __init__(
        self, trainer: object, runner: Runner, position: Position, checkpoints: RunCheckpoints, options: FitOptions
    ) -> None:
        self.trainer, self.runner, self.position, self.options = trainer, runner, position, options
        self._checkpoints, self._directory = checkpoints, options.checkpoint_dir
        self._length = options.updates_per_epoch or _count_updates(options.data, runner.rule.micro_batches)
        self._updates_per_call = min(options.updates_per_execution, self._length or options.updates_per_execution)
        if (ahead := self._updates_per_call * max(options.prefetch, 1)) > MOST_READ_AHEAD:
            raise ValueError(
                f"updates_per_execution and prefetch would hold {ahead:,} batches at once, and are limited to at most "
                f"{MOST_READ_AHEAD:,}. Lower one of them."
            )
        self._health, self._stalls = Health(runner, self._directory is not None), StallWatch()
        self._has_moved = self._has_stalled = self._knows_validation = self._must_save_first = False
        self._signals: list[int] = []
        self._sums: list[str] = []  # the metrics that are totals

    @cached_property
    def _feed(self) -> Feed:
        """Made only once there is work, since making it moves the position."""
        data, length, parts = self.options.data, self.options.updates_per_epoch, self.runner.rule.micro_batches
        with self._stalls.waiting():
            return self.position.feed_of(data, length, parts, checked=self._directory is not None)

    def run(self) -> History:
        directory, given = self._directory, self.runner.hyperparameters.assignable()
        with ExitStack() as cleanup:
            with deferring(*STOPPING):  # a trainer resumes wholly or not at all
                resumed = None if directory is None else cleanup.enter_context(self._checkpoints.using(directory))
                standing, resumed = self._begin(resumed, given)
            if directory is not None:
                self._signals = cleanup.enter_context(deferring(*STOPPING, patience=1))
                cleanup.enter_context(self._stalls.watching(self._signals))
                cleanup.callback(self._checkpoints.writer.wait_alone)  # before a signal can end the process
            for callback in self.options.callbacks:
                cleanup.callback(getattr(callback, "close", lambda: None))
            cleanup.callback(self._reporter.close)
            cleanup.callback(self.runner.next_upload.drop)
            self._hooks.take_over(self._call.hooks, was_restored=standing is Standing.RESUMED)
            if standing is Standing.OVER:  # its callbacks would see the weights of a later call
                self._say_it_is_skipped(resumed)
            else:
                cleanup.enter_context(self.position.following(self._hooks))
                self._hooks.start()
                self._say_what_is_left(resumed)
                if not self._train_to_the_end():
                    return self._history
            self.position.leave_call(self.options.data, self.runner.hyperparameters.assignable())
        return self._history

    def _begin(self, resumed: Path | None, given: Plain) -> tuple[Standing, Path | None]:
        """Also gives the checkpoint that this call goes on from."""
        options, store = self.options, self.runner.store
        store.require_values()
        directory = None if self._directory is None else self._directory.resolve()
        self._call, standing = self.position.enter_call(directory, options, given, store.updates, resumed is not None)
        if standing is Standing.RESUMED and resumed is None and self._directory is not None:
            resumed = self._checkpoints.undo_changes(self._directory)
        if standing is not Standing.LIVE:
            self._checkpoints.resume_hyperparameters(self._call, given, aloud=standing is Standing.RESUMED)
        self._hooks = Hooks(self.trainer, store, options.callbacks, self._call.first_epoch, directory)
        self._updates = self._saved_at = store.updates  # counted here too, as reading the store's waits for the devices
        self._history = History(self._updates, options.throughput)
        self._reporter = Reporter(
            self._history, self._call.last_epoch, self._length, self._updates_left, options.progress and is_first()
        )
        return standing, resumed

    def _train_to_the_end(self) -> bool:
        """False if a signal came first."""
        began_at = self._updates, self.position.epochs
        try:
            if self._directory is not None and self._has_work():
                self._prepare_directory(self._directory)
            self._hooks.deliver_all()
            if self._may_owe_an_epochs_end():
                self._epoch()
            while self._has_work():
                self._epoch()
            if self._should_stop() and self._signals:
                self._save()
                say(f"Interrupted at update {self._updates}; run again to resume from {self._directory}.")
                return False
            self._hooks.end()
        except BaseException:
            self._save_after_an_error()
            raise
        finally:
            if (self._updates, self.position.epochs) == began_at and not self._is_unsaved:
                self._hooks.withdraw_note()
        self._save()
        return True

    def _prepare_directory(self, directory: Path) -> None:
        self._checkpoints.require_writable(directory)
        self._hooks.name_earlier_ends()
        self._hooks.note_where_logs_begin()
        # If a callback stopped the previous `fit`, running the script again would resume that one. So save before
        # the first update, to record that this one has begun.
        if self.position.follows_a_stop(self._updates) and self._checkpoints.has_one_of_this_update():
            self._has_moved = self._must_save_first = True

    def _may_owe_an_epochs_end(self) -> bool:
        """A stop at an epoch's last update lets the epoch end, but the run may have been cut off before it did."""
        position = self.position
        if self._directory is None or not position.updates_in_epoch or position.epochs >= self._call.last_epoch:
            return False
        owes = (
            position.updates_in_epoch == self._length if self._updates_left() <= 0 else self._hooks.were_asked_to_stop
        )
        return in_any_process(owes)

    def _has_work(self) -> bool:
        return self.position.epochs < self._call.last_epoch and not self._should_stop()

    def _say_it_is_skipped(self, resumed: Path | None) -> None:
        self._say_what_is_left(resumed)
        if resumed is not None:
            say("That checkpoint is from a later fit. Until the script reaches it, changes to the weights do not last.")

    def _say_what_is_left(self, resumed: Path | None) -> None:
        position, is_over = self.position, self._hooks.wants_stop or self._updates_left() <= 0
        epochs = 0 if is_over else max(self._call.last_epoch - position.epochs, 0)
        left = f"{epochs} epoch(s)"
        if self._length:
            updates = min(epochs * self._length - position.updates_in_epoch, self._updates_left())
            left = f"{max(updates, 0)} update(s)"
        if resumed is not None:
            say(f"Resuming from {resumed} at update {self._updates}; {left} left.")
        elif not epochs:
            say(f"This fit has nothing left to do at update {self._updates}.")

    def _should_stop(self) -> bool:
        """The processes of a job agree on it. It raises once a checkpoint is known to have failed."""
        hooks, writer = self._hooks, self._checkpoints.writer
        if self._directory is not None or self.options.callbacks:
            news = [max(self._signals, default=0), hooks.wants_stop, self._has_stalled, writer.has_failed]
            number, stop, stalled, failed = largest(np.array(news, np.int32)).tolist()
            hooks.wants_stop, self._has_stalled = bool(stop), bool(stalled)
            if failed:
                writer.wait()
            if number:
                self._signals[:] = [number]
        return bool(self._signals) or hooks.wants_stop or self._updates_left() <= 0

    def _updates_left(self) -> float:
        return (self.options.max_updates or math.inf) - self._updates

    def _epoch(self) -> None:
        try:
            if self._train_on_epoch():
                self._should_stop()  # learns of another process's stall
                if not self._has_stalled:
                    self._end_epoch()
        except Stalled:
            self._has_stalled = True
            self._should_stop()  # matches the other processes' call after each read, and tells them of the stall

    def _train_on_epoch(self) -> bool:
        """False if it stopped before the data ended."""
        options, position, size = self.options, self.position, self._updates_per_call
        # Callbacks act between device calls, so a run that is resumed must make the same calls.
        keep_whole = self._directory is not None and bool(options.callbacks)
        with closing(self._feed.epoch(position.updates_in_epoch, options.prefetch * size)) as items:
            for group in in_groups(read_within(self._stalls.waiting, items), size, self._updates_left, keep_whole):
                # Stopping only once more data is known to exist lets a finished epoch end properly.
                if self._should_stop():
                    return False
                is_due = self._updates - self._saved_at >= (options.checkpoint_every or 1000)
                if is_due or self._must_save_first or (self._updates in self._hooks.kept and self._is_unsaved):
                    self._save(in_background=True)
                self._train(group)
                if self._updates_left() <= 0 and position.updates_in_epoch != self._length:
                    return False
        return True

    def _end_epoch(self) -> None:
        position = self.position
        self._report_dropped_rows()
        self._health.check_state()
        logs = {"loss": float("nan")} | self._epoch_figures()  # NaN if every update was skipped
        if self.options.validation is not None:
            # A resumed run reads the training data again, and not this, so this must not change how that is shuffled.
            with sparing_random_state(self.options.validation), explaining_batches(self.options.validation):
                scores = evaluate(self.runner, self._validation_batches(), False, "validation", keep_rows=False)
            logs |= {f"val_{name}": value for name, value in scores.items()}
        with deferring(*STOPPING):
            done = position.updates_in_epoch
            position.finish_epoch(self._feed.end_epoch())
            self._has_moved = True
            self._hooks.announce(Event("on_epoch", position.epochs, dict(logs)))
        self._history._add_epoch(position.epochs, self._updates, logs)
        self._reporter.end_epoch(position.epochs, done, logs)
        self._hooks.deliver_next()
        self._should_stop()
        if not self._hooks.wants_stop:  # otherwise the last checkpoint follows
            self._save(in_background=position.epochs < self._call.last_epoch)

    def _validation_batches(self) -> Iterator[object]:
        """The first pass compares them with the saved run's, if some callback may remember their scores."""
        batches, checksum = finite_batches(self.options.validation, "validation"), 0
        compares = self._directory is not None and self._hooks.have_states and is_first() and not self._knows_validation
        # With several processes the others would be left waiting inside the evaluation.
        for batch in read_within(self._stalls.waiting, batches) if jax.process_count() == 1 else batches:
            checksum += checksum_in_any_order(as_batch(batch, empty_allowed=True)) if compares else 0
            yield batch
        if compares:
            if self._call.validation not in (None, checksum):
                warnings.warn(
                    "The validation data is not that of the saved run, but any best score that a callback remembers "
                    "is. To count afresh, restore the checkpoint by name and use a new checkpoint_dir.",
                    stacklevel=2,
                )
            self.position.note_validation(checksum)
            self._knows_validation = True

    def _train(self, group: list[Item]) -> None:
        runner, position = self.runner, self.position
        self._report_dropped_rows()
        runner.prepare(group[0].batch, len(group))  # compiles, while Ctrl-C still works
        events, start = [], time.perf_counter()
        with deferring(*STOPPING):  # weights and position must move together
            for report in runner.train([item.batch for item in group], self._feed.upcoming):
                self._updates, self._has_moved = self._updates + 1, True
                events.append(Event("on_update", self._updates, self._record(report, self._feed.consume())))
                self._hooks.announce(events[-1])
        seconds, amount = time.perf_counter() - start, self._amount_in(group, events)
        self._history._add_call(len(group), amount, seconds)
        for event in events:
            self._health.check_update(event.number, event.logs)
            self._hooks.deliver_next()
        self._reporter.advance(len(group), amount, position.epochs + 1, position.updates_in_epoch, self._epoch_figures)

    def _amount_in(self, group: list[Item], events: list[Event]) -> float:
        """The rows that these updates took, or whatever else the throughput counts."""
        if (unit := self.options.throughput) is None:
            return sum(item.batch.rows for item in group)
        if unit not in self._sums:
            raise ValueError(
                f"throughput={unit!r} needs loss_fn to report a count of that name, as in "
                f"`return loss, {{{unit!r}: ipujax.metrics.Sum(mask.sum())}}`. It reports the sums {self._sums}."
            )
        return sum(float(np.sum(event.logs[unit])) for event in events)

    def _epoch_figures(self) -> Logs:
        return self.position.figures(self.runner.computation.finished)

    def _record(self, report: Report, item: Item) -> Logs:
        per_row = {"micro_losses", *(name for name, combine in report.others.items() if combine is Combine.ROWS)}
        logs: Logs = {name: as_logged(value) for name, value in report.figures.items() if name not in per_row}
        self._sums = [name for name, combine in report.others.items() if combine is Combine.SUM]
        self.position.count_update(item, report, logs)
        self._history._add_update(logs := self.runner.computation.finished(logs))
        return logs

    def _report_dropped_rows(self) -> None:
        while self._feed.dropped:
            dropped, rows = self._feed.dropped.popleft()
            if not self._history.dropped_rows:
                warnings.warn(
                    f"A batch of {rows} rows does not divide into {self.runner.rule.micro_batches} micro-batches, so "
                    f"training drops {dropped} row(s) of it. This is said once; history.dropped_rows has the total.",
                    stacklevel=2,
                )
            self._history.dropped_rows += dropped

    @property
    def _is_unsaved(self) -> bool:
        return self._has_moved or self._hooks.have_news

    def _save_after_an_error(self) -> None:
        """Other processes may be anywhere, and saving needs them all."""
        is_sound = not (self._health.has_diverged or self._hooks.failed_midway)
        if jax.process_count() == 1 and self._directory is not None and self._is_unsaved and is_sound:
            self._checkpoints.writer.wait_alone()
            if self.runner.store.is_finite():
                self._save()

    def _save(self, in_background: bool = False) -> None:
        """Unless `in_background`, everything is on disk when it returns."""
        if self._directory is None:
            return
        self._checkpoints.writer.wait()
        if not in_any_process(self._is_unsaved):
            return
        self._health.check_state()
        self._has_moved = self._must_save_first = self._hooks.have_news = False
        self._saved_at = self._updates
        with deferring(*STOPPING):
            keep = self.options.keep_checkpoints or 3
            self._checkpoints.save_numbered(self._directory, keep, self.options.checkpoint_frozen, in_background)


def _count_updates(data: Iterable[object], micro_batches: int) -> int | None:
    if isinstance(data, Batches):
        return len(data) - (0 < data.rows % data.batch_size < micro_batches)
    try:
        return len(cast(Sized, data))
    except TypeError:
        return None
