"""A progress bar in a terminal or a notebook, and plain lines in a log."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from ipujax._planning.reports.history import OF_LAST_UPDATE, History, as_text
from ipujax._training.totals import Logs

if TYPE_CHECKING:
    from IPython.display import DisplayHandle

_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_DRAWINGS = 0.2


class Reporter:
    """Shows how far one call of `fit` has come, its figures and its speed."""

    def __init__(
        self,
        history: History,
        last_epoch: int,
        updates_per_epoch: int | None,
        allowed: Callable[[], float],
        shown: bool,
    ) -> None:
        self._allowed = allowed  # the updates that max_updates still leaves
        self._history, self._last_epoch, self._length, self._shown = history, last_epoch, updates_per_epoch, shown
        self._console = Console()
        self._live = self._console.is_jupyter or (self._console.is_terminal and not self._console.is_dumb_terminal)
        self._bar: Progress | None = None
        self._cell: DisplayHandle | None = None
        self._start: float | None = None  # after the first call, which compiles
        self._updates, self._amount = 0, 0.0  # since the start
        self._rate, self._reported = 0.0, time.monotonic()

    def advance(self, updates: int, amount: float, epoch: int, done: int, figures: Callable[[], Logs]) -> None:
        """After a device call that made `updates` from an `amount` of rows, or of the history's other unit."""
        now = time.monotonic()
        if self._start is None:
            self._start = now
        elif now > self._start:
            self._updates, self._amount = self._updates + updates, self._amount + amount
            self._rate = self._updates / (now - self._start)
        pause = _SECONDS_BETWEEN_DRAWINGS if self._live else _SECONDS_BETWEEN_LINES
        if not self._shown or (now - self._reported < pause and (self._bar or not self._live)):
            return
        self._reported = now
        head, tail = self._describe(epoch, done, figures())
        if not self._live:
            if done != self._length:  # the epoch's own line follows
                print(f"{head}  {tail}", flush=True)
            return
        if self._bar is None:
            left = TextColumn("{task.description}", markup=False)
            right = TextColumn("{task.fields[tail]}", markup=False, table_column=Column(no_wrap=False))
            self._bar = Progress(left, BarColumn(20), right, console=self._console, transient=True, auto_refresh=False)
            self._bar.add_task(head, total=self._length, tail=tail)
        self._bar.update(self._bar.task_ids[0], description=head, completed=done, tail=tail)
        if not self._console.is_jupyter:
            self._bar.start()
            self._bar.refresh()
        elif self._cell is None:  # rich's own live display would need ipywidgets
            from IPython.display import display

            self._cell = display(self._bar.make_tasks_table(self._bar.tasks), display_id=True)
        else:
            self._cell.update(self._bar.make_tasks_table(self._bar.tasks))

    def end_epoch(self, epoch: int, done: int, logs: Logs) -> None:
        self.close()
        self._length, self._reported = done, time.monotonic()
        if self._shown:
            print("  ".join(self._describe(epoch, done, logs)), flush=True)

    def close(self) -> None:
        if self._cell is not None:
            self._cell.update({"text/plain": ""}, raw=True)
        elif self._bar is not None:
            self._bar.stop()
        self._bar = self._cell = None

    def _describe(self, epoch: int, done: int, logs: Logs) -> tuple[str, str]:
        head = f"epoch {epoch}/{self._last_epoch}  update {done}" + (f"/{self._length}" if self._length else "")
        each_update, unit = self._history.per_update, self._history._unit
        names = sorted(logs, key=lambda name: (name.startswith("val_"), not name.endswith("loss")))
        shown = {name: logs[name] for name in names if name not in (unit, f"val_{unit}", *OF_LAST_UPDATE)}
        shown |= {name: each_update[name][-1] for name in OF_LAST_UPDATE if name in each_update}
        parts = [
            f"{name} {as_text(value)}" + " (epoch mean)" * (name == "loss")
            for name, value in shown.items()
            if isinstance(value, int | float)
        ]
        if self._rate:
            speed = self._rate * self._amount / self._updates
            parts.append(f"{speed:{',.0f' if speed >= 100 else '.3g'}} {unit or 'rows'}/s")
            parts.append(f"{self._rate:.3g} updates/s")
            if (
                self._length
                and (left := min(self._length * (self._last_epoch - epoch + 1) - done, self._allowed())) > 0
            ):
                parts.append(f"{timedelta(seconds=round(left / self._rate))} left")
        return head, "  ".join(parts)
