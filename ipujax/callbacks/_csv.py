"""Writes the figures to a CSV file.

The callback's state is how long the file was. A resumed run cuts off whatever came after that, just before it
writes it again.
"""

import csv
import io
import os
import warnings
from typing import TypedDict

from ipujax._training.fit.hooks import StateIdentity
from ipujax._training.trainer import Trainer
from ipujax._util.checks import local_path, one_of
from ipujax._util.hosts import is_first
from ipujax.callbacks._base import Callback, Logs, as_scalars


class _CsvEnd(TypedDict):
    lines: int
    update: int  # in the last row that this run wrote


class CSVLogger(Callback):
    """Appends a row to `path` for each epoch or, with `every="update"`, for each update.

    A run that resumes from `checkpoint_dir` first removes the rows that it logged after that checkpoint. If they
    are not what it now logs, they move to a file beside it, named "….superseded".

    Example:
        >>> history = trainer.fit([batch], epochs=2, callbacks=[ipujax.callbacks.CSVLogger("log.csv")], progress=False)
        >>> Path("log.csv").read_text().splitlines()
        ['epoch,update,loss', '1,1,1.0', '2,2,0.0625']
    """

    def __init__(self, path: str | os.PathLike[str], *, every: str = "epoch") -> None:
        self._path, self._every = local_path("CSVLogger's path", path), one_of("every", every, ("epoch", "update"))
        self.state_identity = StateIdentity(f"every {every}", is_log=True)
        self._end: _CsvEnd | None = None
        self._must_rewind = False

    def get_state(self) -> _CsvEnd:
        self._end = self._end or {"lines": len(self._lines()), "update": 0}
        return self._end

    def set_state(self, state: _CsvEnd) -> None:
        self._end, self._must_rewind = state, True

    def close(self) -> None:
        self._end, self._must_rewind = None, False

    def on_update(self, trainer: Trainer, update: int, logs: Logs) -> None:
        if self._every == "update":
            self._append({"update": update, **as_scalars(logs)})

    def on_epoch(self, trainer: Trainer, epoch: int, logs: Logs) -> None:
        if self._every == "epoch":
            self._append({"epoch": epoch, "update": trainer.updates, **as_scalars(logs)})

    def _append(self, row: dict[str, float]) -> None:
        if not is_first():
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        header = self._header()
        if self._must_rewind:
            self._rewind(header, row)
            header = self._header()
        if header and set(header) != set(row):
            raise ValueError(f"{self._path} has the columns {header}, but this run logs {list(row)}. Use another file.")
        writer = csv.DictWriter(text := io.StringIO(), header or list(row))
        if not header:
            writer.writeheader()
        writer.writerow(row)
        added, before = text.getvalue().encode(), self.get_state()["lines"]
        with self._path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            line_break = b"" if file.read() in b"\r\n" else b"\r\n"  # an editor may have dropped the last one
            file.write(line_break + added)
        self._end = {"lines": before + len(added.splitlines()), "update": int(row["update"])}

    def _header(self) -> list[str]:
        if not self._path.is_file():
            return []
        with self._path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            return next(csv.reader(file), [])

    def _lines(self) -> list[bytes]:
        return self._path.read_bytes().splitlines(keepends=True) if is_first() and self._path.is_file() else []

    def _rewind(self, header: list[str], row: dict[str, float]) -> None:
        end, lines = self.get_state(), self._lines()
        if len(lines) < end["lines"]:
            warnings.warn(f"{self._path} lacks rows that the saved run logged. New rows are added to it.", stacklevel=2)
            self._end = None
        elif len(lines) > end["lines"] and not _go_on_from(end, header, lines):
            warnings.warn(
                f"{self._path} has rows of another run after those of the saved one. They all stay, so some of this "
                "run's may be there twice. Give each run a file of its own.",
                stacklevel=2,
            )
            self._end = None
        elif lines:
            later, again = lines[max(end["lines"], 1) :], ",".join(str(row.get(name)) for name in header).encode()
            if later and not again.startswith(later[0].strip()):
                self._set_aside([lines[0], *later])
            os.truncate(self._path, sum(map(len, lines[: end["lines"]])))
        self._must_rewind = False

    def _set_aside(self, lines: list[bytes]) -> None:
        with (aside := self._path.with_name(f"{self._path.name}.superseded")).open("ab") as file:
            file.writelines(line.rstrip() + b"\r\n" for line in lines)
        warnings.warn(
            f"The rows that {self._path} had after the checkpoint differ from this run's. They have moved to {aside}.",
            stacklevel=2,
        )


def _go_on_from(end: _CsvEnd, header: list[str], lines: list[bytes]) -> bool:
    """Whether the lines after `end` are what the same run would have logged next. A kill may have torn the last."""
    whole = [line.decode(errors="replace") for line in lines[max(end["lines"], 1) :] if line.endswith((b"\n", b"\r"))]
    found = [row.get("update") or "" for row in csv.DictReader(whole, header)]
    if not all(map(str.isdecimal, found)):
        return False
    updates = [end["update"], *map(int, found)]
    return updates == sorted(set(updates))
