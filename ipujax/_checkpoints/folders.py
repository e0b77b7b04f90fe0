"""Checkpoint folders: replacing one whole, and the numbered ones that `fit` keeps."""

import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ipujax._checkpoints.manifest import MANIFEST, Json, is_checkpoint

ARRAYS = "arrays"

_NOTE = ".since-last-checkpoint.json"
_NUMBERED = re.compile(r"update-(\d+)")


def partial_of(path: Path) -> Path:
    """Where a checkpoint is while it is being written or removed."""
    return path.with_name(f".{path.name}.partial")


def previous_of(path: Path) -> Path:
    """Where a checkpoint is for the moment in which another takes its place."""
    return path.with_name(f".{path.name}.previous")


def discard(path: Path) -> None:
    """Of a link, only the link goes."""
    if path.is_symlink():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)


def require_replaceable(path: Path) -> None:
    if path.exists() and (
        not path.is_dir() or {entry.name for entry in path.iterdir()} not in (set(), {MANIFEST, ARRAYS})
    ):
        raise FileExistsError("it already holds other files, which saving would delete")


def move_into_place(path: Path) -> None:
    previous = previous_of(path)
    if path.exists():
        discard(previous)
        path.rename(previous)
    partial_of(path).rename(path)
    discard(previous)


def locate(path: Path) -> Path:
    """The checkpoint that `path` stands for: itself, or the newest numbered one in it."""
    if not is_checkpoint(path) and (numbered := checkpoints_in(path)):
        path = numbered[max(numbered)]
    if not path.exists() and is_checkpoint(previous := previous_of(path.resolve())):
        return previous  # a kill fell between the two renames of a replacement
    if not path.exists():
        raise FileNotFoundError(
            f"There is no checkpoint at {path}. Give a path that save or fit(checkpoint_dir=) wrote."
        )
    return path


def numbered_path(directory: Path, updates: int) -> Path:
    return directory / f"update-{updates:08d}"


def checkpoints_in(directory: Path) -> dict[int, Path]:
    entries = directory.iterdir() if directory.is_dir() else ()
    return {int(match[1]): entry for entry in entries if (match := _NUMBERED.fullmatch(entry.name))}


def prune(directory: Path, keep: int, needed_by: Callable[[Path], Iterable[int]]) -> None:
    """Leaves the last `keep`, and those that they need. Each is renamed first, so that a kill leaves no half of it."""
    remove_note(directory)
    for leftover in list(directory.glob(".update-*")):
        discard(leftover)
    found = sorted(checkpoints_in(directory).items())
    needed = {updates for _, latest in found[-keep:] for updates in needed_by(latest)}
    for updates, old in found[:-keep]:
        if updates not in needed:
            discard(old.rename(partial_of(old)))


def write_note(directory: Path, note: Json) -> None:
    """It lasts until the next numbered checkpoint."""
    partial = partial_of(directory / _NOTE)
    partial.write_text(json.dumps(note), encoding="utf-8")
    partial.replace(directory / _NOTE)


def remove_note(directory: Path) -> None:
    (directory / _NOTE).unlink(missing_ok=True)


def read_note(directory: Path) -> Json | None:
    try:
        return json.loads((directory / _NOTE).read_bytes())
    except (FileNotFoundError, ValueError):  # a power cut may leave it empty
        return None


def require_writable(directory: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OSError(
            f"Cannot write to checkpoint_dir {directory}: {error.strerror}. Make it writable, or use another."
        ) from error


@contextmanager
def claimed(directory: Path) -> Iterator[None]:
    """Keeps other runs out of the folder. The lock is the system's, so it ends with the process and leaves no file."""
    if os.name != "posix":
        yield
        return
    import fcntl

    descriptors = [os.open(directory, os.O_RDONLY)]

    def close() -> None:
        while descriptors:
            os.close(descriptors.pop())

    os.register_at_fork(after_in_child=close)  # a loader's worker may outlive a killed job, and must not keep the lock
    try:
        try:
            fcntl.flock(descriptors[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(
                f"checkpoint_dir {directory} is in use by another fit, and each would prune the other's checkpoints. "
                "Wait for that one to end, or use another folder."
            ) from None
        except OSError as error:
            warnings.warn(
                f"Cannot lock {directory} ({error.strerror}), so see that no other run uses it.", stacklevel=2
            )
        yield
    finally:
        close()
