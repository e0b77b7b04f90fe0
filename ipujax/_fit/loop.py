"""The training loop."""

import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import cast

import jax
import numpy as np
from numpy.typing import ArrayLike

from ipujax._fit.checkpoints import RunCheckpoints
from ipujax._fit.feed import Feed, Item
from ipujax._fit.options import FitOptions
from ipujax._fit.position import Position
from ipujax._fit.progress import Reporter
from ipujax._hosts import is_first, largest, say
from ipujax._limits import MOST_READ_AHEAD
from ipujax._reports.history import History
from ipujax._running.inference import evaluate
from ipujax._running.means import Logs, as_logged
from ipujax._running.runner import Runner
from ipujax._signals import STOPPING, held_back
from ipujax._state.figures import Report
from ipujax.data import Batches
from ipujax.optim import DynamicScale


class Fit:
    """One call of `Trainer.fit`. The `trainer` is only handed to the callbacks."""

    def __init__(
        self, trainer: object, runner: Runner, position: Position, checkpoints: RunCheckpoints, options: FitOptions
    ) -> None:
        self.trainer, self.runner, self.position, self.options = trainer, runner, position, options
        self._checkpoints = checkpoints
        self._length = options.updates_per_epoch or _count_updates(options.data, runner.rule.micro_batches)
        self._updates_per_call = min(options.updates_per_execution, self._length or options.updates_per_execution)
        if (ahead := self._updates_per_call * max(options.prefetch, 1)) > MOST_READ_AHEAD:
            raise ValueError(
                f"updates_per_execution and prefetch would hold {ahead:,} batches at once, and are limited to at most "
                f"{MOST_READ_AHEAD:,}. Lower one of them."
            )
        self._unsaved = self._stop = self._told_of_floor = False
        self._signals: list[int] = []

    @cached_property
    def _feed(self) -> Feed:
        """Made only once there is work, since making it moves the position."""
        return self.position.feed_of(self.options.data, self.options.updates_per_epoch, self.runner.rule.micro_batches)

    def run(self) -> History:
        directory = self.options.checkpoint_dir
        with ExitStack() as cleanup:
            resumed = None if directory is None else cleanup.enter_context(self._checkpoints.using(directory))
            self._begin(resumed)
            if directory is not None:
                self._signals = cleanup.enter_context(held_back(*STOPPING, patience=1))
                cleanup.callback(self._checkpoints.writer.wait_alone)  # before a signal can end the process
            for name, callback in self._named_callbacks():
                if name in self._entry.callbacks and hasattr(callback, "set_state"):
                    callback.set_state(self._entry.callbacks[name])
                cleanup.callback(getattr(callback, "close", lambda: None))
            cleanup.callback(self._reporter.close)
            self._call("on_start")
            self._say_what_is_left(resumed)
            self._train_to_the_end()
        return self._history

    def _begin(self, resumed: Path | None) -> None:
        options, store = self.options, self.runner.store
        store.require_values()
        directory = None if options.checkpoint_dir is None else options.checkpoint_dir.resolve()
        self._entry = self.position.enter_call(directory, options.epochs, options.max_updates, resumed is not None)
        self._last_epoch = self._entry.last_epoch
        self._updates = self._saved_at = store.updates  # counted here too, as reading the store's waits for the devices
        self._history = History(self._updates)
        self._reporter = Reporter(self._last_epoch, self._length, options.progress and is_first())

    def _train_to_the_end(self) -> None:
        directory, writer = self.options.checkpoint_dir, self._checkpoints.writer
        try:
            if directory is not None and self._has_work():
                self._checkpoints.require_writable(directory)
            while self._has_work():
                self._epoch()
            if self._should_stop() and self._signals:
                self._save()
                say(f"Interrupted at update {self._updates}; run again to resume from {directory}.")
                return
        except BaseException:
            # Other processes may be anywhere, and saving needs them all.
            if jax.process_count() == 1 and directory is not None and self._unsaved and self.runner.store.is_finite():
                writer.wait_alone()
                self._save()
            raise
        replacements = self.runner.store.replacements
        self._call("on_end")
        self._unsaved |= self.runner.store.replacements != replacements  # a callback loaded other weights
        self._save()
        self.position.leave_call()

    def _has_work(self) -> bool:
        return self.position.epochs < self._last_epoch and not self._should_stop()

    def _named_callbacks(self) -> list[tuple[str, object]]:
        return [(f"{index}:{type(each).__name__}", each) for index, each in enumerate(self.options.callbacks)]

    def _say_what_is_left(self, resumed: Path | None) -> None:
        position = self.position
        epochs = 0 if self._stop or self._updates_left() <= 0 else max(self._last_epoch - position.epochs, 0)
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
        if self.options.checkpoint_dir is not None or self.options.callbacks:
            writer = self._checkpoints.writer
            news = np.array([max(self._signals, default=0), self._stop, writer.has_failed], np.int32)
            number, stop, failed = largest(news).tolist()
            if failed:
                writer.wait()
            if number:
                self._signals[:] = [number]
            if number or stop:
                return True
        return self._updates_left() <= 0

    def _updates_left(self) -> float:
        return (self.options.max_updates or math.inf) - self._updates

    def _epoch(self) -> None:
        runner, options, position, size = self.runner, self.options, self.position, self._updates_per_call
        with closing(self._feed.epoch(position.updates_in_epoch, options.prefetch * size)) as items:
            for group in _groups(items, size, self._updates_left):
                # Stopping only once more data is known to exist lets a finished epoch end properly.
                if self._should_stop():
                    return
                if self._updates - self._saved_at >= (options.checkpoint_every or 1000):
                    self._save(in_background=True)
                self._train(group)
                if self._updates_left() <= 0 and position.updates_in_epoch != self._length:
                    return
        self._report_dropped_rows()
        if not runner.store.is_finite():
            raise self._diverged("a weight or running statistic")
        logs = {"loss": float("nan")} | position.means.result()  # NaN if every update was skipped
        if options.validation is not None:
            logs |= {f"val_{k}": v for k, v in evaluate(runner, options.validation, False, "validation").items()}
        with held_back(*STOPPING):
            done = position.updates_in_epoch
            position.finish_epoch(self._feed.end_epoch())
            self._unsaved = True
        self._history._add_epoch(position.epochs, self._updates, logs)
        self._reporter.end_epoch(position.epochs, done, logs)
        self._call("on_epoch", position.epochs, dict(logs))
        self._save(in_background=position.epochs < self._last_epoch)

    def _train(self, group: list[Item]) -> None:
        runner, position = self.runner, self.position
        self._report_dropped_rows()
        runner.prepare(group[0].batch, len(group))  # compiles, while Ctrl-C still works
        all_logs, start = [], time.perf_counter()
        with held_back(*STOPPING):  # weights and position must move together
            for report in runner.train([item.batch for item in group]):
                self._updates, self._unsaved = self._updates + 1, True
                all_logs.append(self._record(report, self._feed.consume()))
        self._history._seconds.append((time.perf_counter() - start) / len(group))
        for update, logs in enumerate(all_logs, self._updates - len(group) + 1):
            self._check(update, logs)
            self._call("on_update", update, logs)
        self._reporter.advance(len(group), position.epochs + 1, position.updates_in_epoch, position.means)

    def _record(self, report: Report, item: Item) -> Logs:
        logs: Logs = {name: as_logged(value) for name, value in report.figures.items() if name != "micro_losses"}
        self._history._add_update(logs)
        averaged: dict[str, tuple[ArrayLike, ArrayLike]] = (
            {"skipped": (logs["skipped"], 1)} if "skipped" in logs else {}
        )
        if np.isfinite(logs["loss"]) or not logs.get("skipped"):
            for name, count in report.counts.items():
                averaged[name] = logs[name], item.batch.rows if count is None else count
        self.position.count_update(item.cursor, averaged)
        return logs

    def _check(self, update: int, logs: Logs) -> None:
        if logs.get("skipped"):
            rule = self.runner.rule.loss_scale
            if (
                isinstance(rule, DynamicScale)
                and logs["loss_scale"] <= np.float32(rule.minimum)
                and not self._told_of_floor
            ):
                self._told_of_floor = True
                warnings.warn(
                    f"Update {update} was skipped, and the loss scale is at its minimum of {logs['loss_scale']:g}. If "
                    "skips go on, nothing is learnt: check the data for NaN, or lower DynamicScale(minimum=...).",
                    stacklevel=2,
                )
        elif not np.isfinite(logs["loss"]):
            raise self._diverged("the loss", update)
        elif not np.isfinite(logs["grad_norm"]) and not self.runner.store.is_finite():
            raise self._diverged("a weight", update)

    def _diverged(self, what: str, update: int | None = None) -> FloatingPointError:
        self._unsaved = False
        kept = " The checkpoints are from before this." if self.options.checkpoint_dir else ""
        when = f"at update {update}" if update else f"by update {self._updates}"
        return FloatingPointError(
            f"Training stopped: {what} is not finite (NaN or inf) {when}.{kept} "
            "Check the data, lower the learning rate, or in float16 use Precision(loss_scale=optim.DynamicScale()). "
            "Precision(traps=('invalid', 'overflow', 'divide')) names the operation."
        )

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

    def _call(self, hook: str, *arguments: object) -> None:
        for callback in self.options.callbacks:
            if hasattr(callback, hook) and getattr(callback, hook)(self.trainer, *arguments):
                self._stop = True
        # Kept up to date, so that a callback's own `trainer.save` has it too.
        named = self._named_callbacks()
        self._entry.callbacks = {name: each.get_state() for name, each in named if hasattr(each, "get_state")}

    def _save(self, in_background: bool = False) -> None:
        """Unless `in_background`, everything is on disk when it returns."""
        options = self.options
        if options.checkpoint_dir is None:
            return
        self._checkpoints.writer.wait()
        if not self._unsaved:
            return
        if not self.runner.store.is_finite():
            raise self._diverged("a weight or running statistic")
        self._unsaved, self._saved_at = False, self._updates
        with held_back(*STOPPING):
            keep = options.keep_checkpoints or 3
            self._checkpoints.save_numbered(options.checkpoint_dir, keep, options.checkpoint_frozen, in_background)


def _count_updates(data: Iterable[object], micro_batches: int) -> int | None:
    if isinstance(data, Batches):
        return len(data) - (0 < data.rows % data.batch_size < micro_batches)
    try:
        return len(cast(Sized, data))
    except TypeError:
        return None


def _groups(items: Iterator[Item], size: int, left: Callable[[], float]) -> Iterator[list[Item]]:
    """Runs of `size` batches of one shape. Other batches come singly, so that a shape has two programs at most."""
    group: list[Item] = []
    try:
        for item in items:
            if group and item.batch.signature != group[0].batch.signature:
                yield from ([single] for single in group)
                group = []
            group.append(item)
            if left() < size:
                yield from ([single] for single in group)
                group = []
            elif len(group) == size:
                yield group
                group = []
    except Exception:  # the batches before a bad one still count, as they would one at a time
        yield from ([single] for single in group)
        raise
    yield from ([single] for single in group)
