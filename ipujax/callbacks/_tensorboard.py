"""Writes the figures to a file of events for TensorBoard.

The callback's state is how long the file was. A resumed run cuts off whatever came after that, just before it
writes it again.
"""

import os
import re
import struct
import time
import uuid
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from ipujax._training.fit.hooks import StateIdentity
from ipujax._training.trainer import Trainer
from ipujax._util.checks import is_url
from ipujax._util.hosts import is_first
from ipujax.callbacks._base import Callback, Logs, as_scalars

if TYPE_CHECKING:
    from tensorboardX import SummaryWriter

_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(\d+)")


class _EventsEnd(TypedDict):
    file: str
    size: int


class TensorBoard(Callback):
    """Writes "update/..." and "epoch/..." scalars, by update, to `directory`. Needs the `tensorboard` extra.

    A run that resumes from `checkpoint_dir` goes on in the same file, and first removes what it logged after that
    checkpoint. At a URL, which tensorboardX opens, those events stay and are marked for TensorBoard to hide.

    Example:
        >>> history = trainer.fit([batch], callbacks=[ipujax.callbacks.TensorBoard("logs")], progress=False)
        >>> len(list(Path("logs").glob("events.out.tfevents.*")))
        1
    """

    state_identity = StateIdentity(is_log=True)

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        try:
            import tensorboardX  # noqa: F401
        except ImportError as error:
            raise ImportError("The TensorBoard callback needs tensorboardX: pip install tensorboardX") from error
        self._directory = os.path.expanduser(directory)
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

        named = {f"{group}/{name}": value for name, value in as_scalars(logs).items()}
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
