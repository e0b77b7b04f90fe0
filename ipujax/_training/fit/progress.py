"""A progress bar in a terminal or a notebook, and plain lines in a log."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ipujax._planning.reports.history import as_text
from ipujax._training.totals import Logs

if TYPE_CHECKING:
    from IPython.display import DisplayHandle

_SECONDS_BETWEEN_LINES = 30
_SECONDS_BETWEEN_DRAWINGS = 0.2


class Reporter:
    """Shows how far one call of `fit` has come, its figures and its speed."""

    def __init__(self, last_epoch: int, updates_per_epoch: int | None, shown: bool) -> None:
        self._last_epoch, self._length, self._shown = last_epoch, updates_per_epoch, shown
        self._console = Console()
        self._live = self._console.is_jupyter or (self._console.is_terminal and not self._console.is_dumb_terminal)
        self._bar: Progress | None = None
        self._cell: DisplayHandle | None = None
        self._start: tuple[float, int] | None = None  # after the first call, which compiles
        self._updates, self._rate, self._reported = 0, 0.0, time.monotonic()

    def advance(self, updates: int, epoch: int, done: int, figures: Callable[[], Logs]) -> None:
        now = time.monotonic()
        self._updates += updates
        self._start = self._start or (now, self._updates)
        if now > self._start[0]:
            self._rate = (self._updates - self._start[1]) / (now - self._start[0])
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
            left, right = (TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[tail]}"))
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
        names = sorted(logs, key=lambda name: (name.startswith("val_"), not name.endswith("loss")))
        parts = [f"{name} {as_text(logs[name])}" for name in names if isinstance(logs[name], int | float)]
        if self._rate:
            parts.append(f"{self._rate:.3g} updates/s")
            if self._length and (left := self._length * (self._last_epoch - epoch + 1) - done) > 0:
                parts.append(f"{timedelta(seconds=round(left / self._rate))} left")
        return head, "  ".join(parts)
