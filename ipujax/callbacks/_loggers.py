"""Callbacks that write the figures to files.

Their state is how long the file was. A resumed run cuts off whatever came after that, just before it writes it again.
"""

import csv
import io
import os
import re
import struct
import time
import uuid
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from ipujax._checks import one_of
from ipujax._hosts import is_first
from ipujax._paths import is_url, local_path
from ipujax._trainer import Trainer
from ipujax.callbacks._base import Callback, Logs

if TYPE_CHECKING:
    from tensorboardX import SummaryWriter

_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(\d+)")


class _CsvEnd(TypedDict):
    lines: int
    update: int  # in the last row that this run wrote


class _EventsEnd(TypedDict):
    file: str
    size: int


class CSVLogger(Callback):
    """Appends a row to `path` for each epoch or, with `every="update"`, for each update.

    A run that resumes from `checkpoint_dir` first removes the rows that it logged after that checkpoint. If they
    are not what it now logs, they move to a file beside it, named "….superseded".
    """

    _is_log = True

    def __init__(self, path: str | os.PathLike[str], *, every: str = "epoch") -> None:
        self._path, self._every = local_path("CSVLogger's path", path), one_of("every", every, ("epoch", "update"))
        self._subject_of_state = f"every {every}"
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
            self._append({"update": update, **_scalars(logs)})

    def on_epoch(self, trainer: Trainer, epoch: int, logs: Logs) -> None:
        if self._every == "epoch":
            self._append({"epoch": epoch, "update": trainer.updates, **_scalars(logs)})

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


class TensorBoard(Callback):
    """Writes "update/..." and "epoch/..." scalars, by update, to `directory`. Needs the `tensorboard` extra.

    A run that resumes from `checkpoint_dir` goes on in the same file, and first removes what it logged after that
    checkpoint. At a URL, which tensorboardX opens, those events stay and are marked for TensorBoard to hide.
    """

    _is_log = True

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        try:
            import tensorboardX  # noqa: F401
        except ImportError as error:
            raise ImportError("The TensorBoard callback needs tensorboardX: pip install tensorboardX") from error
        self._directory = os.fspath(directory)
        self._end: _EventsEnd | None = None
        self._remote: SummaryWriter | None = None

    def get_state(self) -> _EventsEnd | None:
        return self._end

    def set_state(self, state: _EventsEnd | None) -> None:
        self._end = state

    def on_start(self, trainer: Trainer) -> None:
        from tensorboardX import SummaryWriter

        if not is_first():
            return
        if is_url(self._directory):
            self._remote = SummaryWriter(self._directory, purge_step=trainer.updates + 1)
            return
        if self._end and (not (path := self._file(self._end)).is_file() or path.stat().st_size < self._end["size"]):
            warnings.warn(f"{path} lacks events that the saved run logged. New ones go to a new file.", stacklevel=2)
            self._end = None
        self._end = self._end or self._new_file()

    def on_update(self, trainer: Trainer, update: int, logs: Logs) -> None:
        self._write("update", update, logs)

    def on_epoch(self, trainer: Trainer, epoch: int, logs: Logs) -> None:
        self._write("epoch", trainer.updates, logs)

    def close(self) -> None:
        if self._remote is not None:
            self._remote.close()
        self._end = self._remote = None

    def _file(self, end: _EventsEnd) -> Path:
        return Path(self._directory, Path(end["file"]).name)

    def _new_file(self) -> _EventsEnd:
        """Its number puts it last, which is where TensorBoard looks for news."""
        (folder := Path(self._directory)).mkdir(parents=True, exist_ok=True)
        numbers = [int(match[1]) for path in folder.iterdir() if (match := _EVENT_FILE.match(path.name))]
        name = f"events.out.tfevents.{max(numbers, default=0) + 1:010d}.{uuid.uuid4().hex}"  # never another run's
        return {"file": name, "size": (folder / name).write_bytes(_event(file_version="brain.Event:2"))}

    def _write(self, group: str, update: int, logs: Logs) -> None:
        from tensorboardX.summary import scalar

        named = {f"{group}/{name}": value for name, value in _scalars(logs).items()}
        if self._remote is not None:
            for name, value in named.items():
                self._remote.add_scalar(name, value, update)
        elif self._end is not None and is_first():
            events = b"".join(_event(step=update, summary=scalar(name, value)) for name, value in named.items())
            with self._file(self._end).open("ab") as file:
                file.truncate(self._end["size"])
                self._end = {"file": self._end["file"], "size": self._end["size"] + file.write(events)}


def _event(**fields: object) -> bytes:
    """One record of an event file. tensorboardX's own writer holds events back, and cannot add to a file."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=time.time(), **fields).SerializeToString()
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(event)), event))


def _scalars(logs: Logs) -> dict[str, float]:
    """An array becomes one entry for each element: "recall/0", "recall/1" and so on."""
    return {
        "/".join([name, *map(str, index)]): element.item()
        for name, value in logs.items()
        for index, element in np.ndenumerate(np.asarray(value))
    }
