"""The training loop."""

import math
import signal
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ipujax._engine.update import Report
from ipujax._hosts import is_first, largest, say
from ipujax._train import checkpoint
from ipujax._train.core import Core
from ipujax._train.feed import Feed, Item
from ipujax._train.fit_options import Options
from ipujax._train.history import History
from ipujax._train.inference import evaluate
from ipujax._train.position import as_logged
from ipujax._train.progress import Reporter
from ipujax._train.resume import enter_fit, restore_if_ahead
from ipujax._train.signals import held_back
from ipujax.data import Batches
from ipujax.optim import DynamicScale

_STOPPING = (signal.SIGINT, signal.SIGTERM)


class Fit:
    def __init__(self, trainer: Any, core: Core, options: Options) -> None:
        self.trainer, self.core, self.options = trainer, core, options
        self._length = options.updates_per_epoch or _count_updates(options.data, core.rule.micro_batches)
        directory = options.checkpoint_dir
        self._resumed = None if directory is None else restore_if_ahead(core, directory)
        core.resident.require_values()
        self._entry = enter_fit(core, directory, options.epochs, options.max_updates, self._resumed is not None)
        self._last_epoch = self._entry["last_epoch"]
        self._updates = self._saved_at = core.updates
        self._unsaved = self._stop = self._told_of_floor = False
        self._signals: list[int] = []
        self._history = History(self._updates)
        self._reporter = Reporter(self._last_epoch, self._length, options.progress and is_first())

    @cached_property
    def _feed(self) -> Feed:
        """Made only once there is work, since making it moves the position."""
        core, options, feed = self.core, self.options, self.core.feed
        if (
            not feed
            or feed.failed
            or feed.data is not options.data
            or feed.updates_per_epoch != options.updates_per_epoch
        ):
            feed = core.feed = Feed(options.data, core.position, options.updates_per_epoch, core.rule.micro_batches)
        return feed

    def run(self) -> History:
        core, directory = self.core, self.options.checkpoint_dir
        with ExitStack() as cleanup:
            if directory is not None:
                self._signals = cleanup.enter_context(held_back(*_STOPPING, patience=1))
            for name, callback in self._named_callbacks():
                if name in self._entry["callbacks"]:
                    callback.set_state(self._entry["callbacks"][name])
                cleanup.callback(getattr(callback, "close", lambda: None))
            cleanup.callback(self._reporter.close)
            self._call("on_start")
            self._say_what_is_left()
            try:
                while core.position.epochs < self._last_epoch and not self._should_stop():
                    self._epoch()
            except BaseException:
                # Other processes may be anywhere, and saving needs them all.
                if jax.process_count() == 1 and directory is not None and core.is_finite():
                    self._save()
                raise
            if self._should_stop() and self._signals:
                self._save()
                say(f"Interrupted at update {self._updates}; run again to resume from {directory}.")
            else:
                resident = core.resident
                self._call("on_end")
                self._unsaved |= core.resident is not resident  # a callback loaded other weights
                self._save()
                core.position.next_fit += 1
        return self._history

    def _named_callbacks(self) -> list[tuple[str, Any]]:
        return [(f"{index}:{type(each).__name__}", each) for index, each in enumerate(self.options.callbacks)]

    def _say_what_is_left(self) -> None:
        position = self.core.position
        epochs = 0 if self._stop or self._updates_left() <= 0 else max(self._last_epoch - position.epochs, 0)
        left = f"{epochs} epoch(s)"
        if self._length:
            updates = min(epochs * self._length - position.updates_in_epoch, self._updates_left())
            left = f"{max(updates, 0)} update(s)"
        if self._resumed is not None:
            say(f"Resuming from {self._resumed} at update {self._updates}; {left} left.")
        elif not epochs:
            say(f"This fit has nothing left to do at update {self._updates}.")

    def _should_stop(self) -> bool:
        """The processes of a job agree on it."""
        if self.options.checkpoint_dir is not None and (number := largest(max(self._signals, default=0))):
            self._signals[:] = [number]
            return True
        return bool(self.options.callbacks and largest(self._stop)) or self._updates_left() <= 0

    def _updates_left(self) -> float:
        return (self.options.max_updates or math.inf) - self._updates

    def _epoch(self) -> None:
        core, options, position = self.core, self.options, self.core.position
        size = min(options.updates_per_execution, self._length or options.updates_per_execution)
        with closing(self._feed.epoch(position.updates_in_epoch, options.prefetch * size)) as items:
            for group in _groups(items, size, self._updates_left):
                # Stopping only once more data is known to exist lets a finished epoch end properly.
                if self._should_stop():
                    return
                if self._updates - self._saved_at >= (options.checkpoint_every or 1000):
                    self._save()
                self._train(group)
                if self._updates_left() <= 0 and position.updates_in_epoch != self._length:
                    return
        self._report_dropped_rows()
        if not core.is_finite():
            raise self._diverged("a weight or running statistic")
        logs = {"loss": float("nan")} | position.means.result()  # NaN if every update was skipped
        if options.validation is not None:
            logs |= {f"val_{k}": v for k, v in evaluate(core, options.validation, False, "validation").items()}
        with held_back(*_STOPPING):
            done, position.cursor = position.updates_in_epoch, self._feed.end_epoch()
            position.epochs += 1
            position.begin_epoch()
            self._unsaved = True
        self._history._add_epoch(position.epochs, self._updates, logs)
        self._reporter.end_epoch(position.epochs, done, logs)
        self._call("on_epoch", position.epochs, dict(logs))
        self._save()

    def _train(self, group: list[Item]) -> None:
        core, position = self.core, self.core.position
        self._report_dropped_rows()
        core.prepare(group[0].batch, len(group))  # compiles, while Ctrl-C still works
        all_logs, start = [], time.perf_counter()
        with held_back(*_STOPPING):  # weights and position must move together
            for item, report in zip(group, core.train([item.batch for item in group]), strict=True):
                self._updates, self._unsaved = self._updates + 1, True
                position.cursor = self._feed.consume().cursor
                position.updates_in_epoch += 1
                all_logs.append(self._record(report, item.batch.rows))
        self._history._seconds.append((time.perf_counter() - start) / len(group))
        for update, logs in enumerate(all_logs, self._updates - len(group) + 1):
            self._check(update, logs)
            self._call("on_update", update, logs)
        self._reporter.advance(len(group), position.epochs + 1, position.updates_in_epoch, position.means)

    def _record(self, report: Report, rows: int) -> dict[str, Any]:
        logs = {name: as_logged(value) for name, value in report.figures.items() if name != "micro_losses"}
        self._history._add_update(logs)
        if "skipped" in logs:
            self.core.position.means.add("skipped", logs["skipped"], 1)
        if np.isfinite(logs["loss"]) or not logs.get("skipped"):
            for name, count in report.counts.items():
                self.core.position.means.add(name, logs[name], rows if count is None else count)
        return logs

    def _check(self, update: int, logs: dict[str, Any]) -> None:
        if logs.get("skipped"):
            rule = self.core.rule.loss_scale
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
        elif not np.isfinite(logs["grad_norm"]) and not self.core.is_finite():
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
                    f"A batch of {rows} rows does not divide into {self.core.rule.micro_batches} micro-batches, so "
                    f"training drops {dropped} row(s) of it. This is said once; history.dropped_rows has the total.",
                    stacklevel=2,
                )
            self._history.dropped_rows += dropped

    def _call(self, hook: str, *arguments: Any) -> None:
        for callback in self.options.callbacks:
            if hasattr(callback, hook) and getattr(callback, hook)(self.trainer, *arguments):
                self._stop = True
        # Kept up to date, so that a callback's own `trainer.save` has it too.
        stateful = [(name, each) for name, each in self._named_callbacks() if hasattr(each, "get_state")]
        self._entry["callbacks"] = {name: callback.get_state() for name, callback in stateful}

    def _save(self) -> None:
        if self.options.checkpoint_dir is None or not self._unsaved:
            return
        if not self.core.is_finite():
            raise self._diverged("a weight or running statistic")
        self._unsaved, self._saved_at = False, self._updates
        with held_back(*_STOPPING):
            checkpoint.save_numbered(self.core, self.options.checkpoint_dir, self.options.keep_checkpoints or 3)


def _count_updates(data: Any, micro_batches: int) -> int | None:
    if isinstance(data, Batches):
        return len(data) - (0 < data.rows % data.batch_size < micro_batches)
    try:
        return len(data)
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
