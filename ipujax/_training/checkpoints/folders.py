"""Replaces a checkpoint or a file whole, whoever else writes or reads it, and keeps the numbered checkpoints of `fit`.

A writer of NAME works in the folder `.NAME.partial`, and locks that folder, so writers take turns. Readers of a
checkpoint share a lock on its manifest, which a writer must get before it moves the checkpoint. The locks are the
system's: they end with their process, so whatever is found in an unlocked partial folder is a killed writer's.
"""

import json
import os
import re
import shutil
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from math import inf
from pathlib import Path

from ipujax._training.checkpoints.manifest import MANIFEST, Json, is_checkpoint
from ipujax._util.hosts import meet
from ipujax._util.signals import STOPPING, deferring

ARRAYS = "arrays"

_NOTE = ".since-last-checkpoint.json"
_NUMBERED = re.compile(r"update-(\d+)")
_LEFTOVER = re.compile(rf"\.(update-.*|{_NOTE})\.(partial|previous)")
_LOOKS = 5  # a reader may miss a checkpoint while it is renamed, and then looks again
_locks: set[int] = set()  # file descriptors
_in_use: list[tuple[int, Path]] = []  # what each thread is in the middle of reading or writing


def _drop_locks() -> None:
    while _locks:
        os.close(_locks.pop())


if sys.platform != "win32":
    import fcntl

    os.register_at_fork(after_in_child=_drop_locks)  # a loader's worker may outlive a killed job


@contextmanager
def _locked(path: Path, *, shared: bool = False, wait: bool = True, warn: bool = False) -> Iterator[None]:
    """Locks what is at `path`, against threads too. Without `wait`, it raises `BlockingIOError` if that is in use."""
    if sys.platform == "win32":
        path.stat()
        yield
        return
    while True:
        _locks.add(descriptor := os.open(path, os.O_RDONLY))
        try:
            try:
                fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise
            except OSError as error:
                if warn:
                    warnings.warn(
                        f"Cannot lock {path} ({error.strerror}), so see that no other run uses it.", stacklevel=2
                    )
            if os.path.samestat(os.fstat(descriptor), path.stat()):  # it may have been replaced during the wait
                yield
                return
        finally:
            if descriptor in _locks:
                _locks.remove(descriptor)
                os.close(descriptor)


def partial_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _previous_of(path: Path) -> Path:
    """Where a checkpoint is for the moment in which another takes its place."""
    return path.with_name(f".{path.name}.previous")


@contextmanager
def staging(path: Path, wait: bool = True) -> Iterator[Path]:
    """Makes the caller the only writer of `path`, and yields an empty folder beside it, which is deleted afterwards."""
    partial = partial_of(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as lock:
        while True:
            with suppress(FileNotFoundError, IsADirectoryError):
                if partial.is_symlink() or partial.is_file():  # as earlier releases could leave it
                    partial.unlink()
            with suppress(FileExistsError):
                partial.mkdir()
            with suppress(FileNotFoundError):  # the writer before this one has deleted it
                lock.enter_context(_locked(partial, wait=wait))
                break
        try:
            _recover(path)
            yield partial
        finally:
            with suppress(OSError):
                _recover(path)
            shutil.rmtree(partial, ignore_errors=True)


def _recover(path: Path) -> None:
    """Empties the partial folder, and puts the previous checkpoint back unless a new one has taken its place."""
    partial, previous = partial_of(path), _previous_of(path)
    for entry in partial.iterdir():
        _discard(entry)
    if os.path.lexists(previous):
        with _unread(previous):
            previous.rename(path if _is_set_aside(path) else partial / "old")
        _discard(partial / "old")


def _is_set_aside(path: Path) -> bool:
    """Whether a replacement is between its two renames, or was killed there."""
    return not path.exists() and is_checkpoint(_previous_of(path))


def _unread(path: Path, wait: bool = True) -> AbstractContextManager[None]:
    """Keeps readers out of the checkpoint at `path`, if there is one."""
    return _locked(path / MANIFEST, wait=wait) if is_checkpoint(path) else nullcontext()


def _discard(path: Path) -> None:
    """Of a link, only the link goes."""
    if path.is_symlink() or path.is_file():
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)


def _use_of(path: Path) -> tuple[int, Path]:
    return threading.get_ident(), path.resolve()


@contextmanager
def _using(path: Path) -> Iterator[None]:
    _in_use.append(use := _use_of(path))
    try:
        yield
    finally:
        _in_use.remove(use)


@contextmanager
def undisturbed(path: Path, patience: float = inf) -> Iterator[None]:
    """Defers Ctrl-C and SIGTERM for a write. It waits for other users of `path` first, while a signal still acts."""
    if _use_of(path) in _in_use:  # it would wait for ever
        raise RuntimeError(
            f"Cannot write {path} from a signal handler that has interrupted a read or a write of it. Have the handler "
            "set a flag, and save once the call has returned."
        )
    for lock in (partial_of(path), path / MANIFEST):
        with suppress(OSError), _locked(lock):
            pass
    meet()  # or a late process would wait for its own job's lock
    with deferring(*STOPPING, patience=patience), _using(path):
        yield


def require_replaceable(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_dir() or {entry.name for entry in path.iterdir()} not in (set(), {MANIFEST, ARRAYS}):
        raise FileExistsError("it already holds other files, which saving would delete")
    try:
        with _locked(path, wait=False):
            pass
    except BlockingIOError:
        raise FileExistsError("a fit is using it as its checkpoint_dir") from None


def move_into_place(new: Path, path: Path) -> None:
    """Within `staging(path)`. A folder cannot be renamed over another, so this takes two renames."""
    require_replaceable(path)
    with _unread(path):
        if path.exists():
            path.rename(_previous_of(path))
        new.rename(path)
        with suppress(OSError):
            _previous_of(path).rename(new)  # to be deleted with the partial folder


def locate(path: Path) -> Path:
    """The checkpoint that `path` stands for: itself, or the newest numbered one in it."""
    if not is_checkpoint(path) and (numbered := checkpoints_in(path)):
        path = numbered[max(numbered)]
    if not path.exists() and _is_set_aside(target := path.resolve()):
        return _previous_of(target)
    return path


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Yields `locate(path)`. If a checkpoint is there, no writer replaces or prunes it meanwhile."""
    with ExitStack() as lock:
        for _ in range(_LOOKS):
            with suppress(OSError):
                found = locate(path)
                lock.enter_context(_locked(found / MANIFEST, shared=True))
                break
        else:
            found = locate(path)
        with _using(found):
            yield found


def numbered_path(directory: Path, updates: int) -> Path:
    return directory / f"update-{updates:08d}"


def checkpoints_in(directory: Path) -> dict[int, Path]:
    """By their updates. One that is set aside counts."""
    names = set(os.listdir(directory) if directory.is_dir() else ())
    names |= {name for name in _left_over(names) if _is_set_aside(directory / name)}
    return {int(match[1]): directory / name for name in names if (match := _NUMBERED.fullmatch(name))}


def _left_over(names: Iterable[str]) -> set[str]:
    """The numbered checkpoints, and the note, that have a partial or previous entry among these names."""
    return {match[1] for name in names if (match := _LEFTOVER.fullmatch(name))}


def _tidy(directory: Path) -> None:
    """Cleans up after killed writers, and leaves live ones alone."""
    for name in _left_over(os.listdir(directory)):
        with suppress(OSError), staging(directory / name, wait=False):
            pass


def prune(directory: Path, keep: int, needed_by: Callable[[Path], Iterable[int]]) -> None:
    """Leaves the last `keep`, those that they need, and until next time any that is being read or written."""
    remove_note(directory)
    _tidy(directory)
    found = sorted(checkpoints_in(directory).items())
    needed = {updates for _, latest in found[-keep:] for updates in needed_by(latest)}
    for updates, old in found[:-keep]:
        if updates not in needed:
            with (
                suppress(BlockingIOError, PermissionError),
                staging(old, wait=False) as partial,
                _unread(old, wait=False),
            ):
                old.rename(partial / "old")  # first, so that a kill leaves no half of it


def write_note(directory: Path, note: Json) -> None:
    """It lasts until the next numbered checkpoint."""
    with staging(directory / _NOTE) as partial:
        (partial / "new").write_text(json.dumps(note), encoding="utf-8")
        (partial / "new").replace(directory / _NOTE)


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
    """Keeps other runs out of the folder, and cleans up after killed ones."""
    with ExitStack() as lock:
        try:
            lock.enter_context(_locked(directory, wait=False, warn=True))
        except BlockingIOError:
            raise ValueError(
                f"checkpoint_dir {directory} is in use by another fit, and each would prune the other's checkpoints. "
                "Wait for that one to end, or use another folder."
            ) from None
        _tidy(directory)
        yield
