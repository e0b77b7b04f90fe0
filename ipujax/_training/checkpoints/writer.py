"""Writes a checkpoint whole or not at all, at once or while training goes on.

Every process writes its own parts of the arrays, and a note with its checksums and its data position, into a
hidden folder. The first process then joins them, and renames the folder into place.
"""

import json
import secrets
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import jax

from ipujax._runtime.state.arrays import StateArray
from ipujax._training.checkpoints import folders
from ipujax._training.checkpoints.manifest import (
    FORMAT,
    MODULUS,
    Json,
    Listed,
    Manifest,
    checksum_of_own_parts,
    write_manifest,
)
from ipujax._util.devices import release_freed_memory
from ipujax._util.hosts import failing_together, from_each, is_first, wait_for_all_processes
from ipujax._util.signals import STOPPING, deferring


class Contents(NamedTuple):
    """What goes into a checkpoint."""

    arrays: Mapping[str, StateArray]
    left_out: Mapping[str, StateArray]  # frozen weights, of which only checksums are written
    record: Json  # of the run, which all processes share
    own_record: Json  # this process's position in its data


class CheckpointWriter:
    """Writes a trainer's checkpoints one after another, and keeps a failure on its thread until it can be raised.

    Every process must call `write`, `start` and `wait`.
    """

    def __init__(self) -> None:
        self._pending: tuple[threading.Thread, _Write] | None = None

    def write(self, path: Path, contents: Contents, afterwards: Callable[[], None] = lambda: None) -> None:
        """Replaces an earlier checkpoint, and nothing else. The first process then calls `afterwards`."""
        self.wait()
        with folders.undisturbed(path):
            write = _Write(path, contents, afterwards)
            write.run()
            write.report()

    def start(self, path: Path, contents: Contents, afterwards: Callable[[], None]) -> None:
        """As `write`, but on a thread. The arrays must not change meanwhile. `wait` reports a failure."""
        self.wait()
        write = _Write(path, contents, afterwards)
        thread = threading.Thread(target=write.run, name="ipujax-checkpoint")
        thread.start()
        self._pending = thread, write

    @property
    def has_failed(self) -> bool:
        """Whether this process already knows that `wait` would raise."""
        return self._pending is not None and self._pending[1].failure is not None

    def wait(self) -> None:
        if (write := self._join()) is not None:
            write.report()

    def wait_alone(self) -> None:
        """For when another error is on its way, and the other processes may be anywhere. A failure is a warning."""
        if (write := self._join()) is not None and write.failure is not None:
            warnings.warn(str(write.failure), stacklevel=2)

    def _join(self) -> "_Write | None":
        if self._pending is None:
            return None
        thread, write = self._pending
        with deferring(*STOPPING):  # Python takes a thread for finished if the wait for it is interrupted
            thread.join()
        self._pending = None
        return write


class _Write:
    """One checkpoint on its way to disk. Only `run` needs no device, so only it may be left to another thread."""

    def __init__(self, path: Path, contents: Contents, afterwards: Callable[[], None]) -> None:
        from ipujax._training.checkpoints import orbax_arrays

        self._orbax, self._path, self._afterwards = orbax_arrays, path, afterwards
        # A name of its own, as a killed job's other processes may still be writing when the next writer begins.
        self._folder = folders.partial_of(path) / str(from_each(secrets.randbits(48))[0])
        self.failure: OSError | None = None
        with ExitStack() as staging:
            with self._noting_failure():
                self._contents: Contents | None = contents._replace(record=json.loads(json.dumps(contents.record)))
                if is_first():
                    staging.enter_context(folders.staging(path))
                    folders.require_replaceable(path)
                    (self._folder / folders.ARRAYS).mkdir(parents=True)
            self.report()
            self._staging = staging.pop_all()

    def run(self) -> None:
        """After a failure it still meets the other processes, so that none is left waiting."""
        contents, self._contents = self._contents, None  # so that a snapshot is freed as soon as it is written
        assert contents is not None
        with self._noting_failure(), self._staging:
            with self._noting_failure():
                self._write_own_share(contents)
            wait_for_all_processes(f"ipujax-checkpoint-{self._folder.name}")
            if is_first() and self.failure is None:
                self._commit(contents)
                self._afterwards()
        release_freed_memory()

    def report(self) -> None:
        with failing_together(OSError, f"Could not save the checkpoint {self._path}"):
            if self.failure is not None:
                raise self.failure

    def _note_of(self, process: int) -> Path:
        return self._folder / f"process-{process}.json"

    def _write_own_share(self, contents: Contents) -> None:
        if not self._folder.is_dir():
            raise FileNotFoundError("the processes do not see the same folder, and each must write its own parts there")
        checksums = self._orbax.write_own_parts(self._folder / folders.ARRAYS, contents.arrays)
        checksums |= {name: checksum_of_own_parts(array) for name, array in contents.left_out.items()}
        note = json.dumps({"checksums": checksums, "record": contents.own_record})
        self._note_of(jax.process_index()).write_text(note, encoding="utf-8")

    def _commit(self, contents: Contents) -> None:
        notes = []
        for process in range(jax.process_count()):
            if not (path := self._note_of(process)).exists():
                raise OSError(f"process {process} could not write its part")
            notes.append(json.loads(path.read_text(encoding="utf-8")))
            path.unlink()

        def listed(arrays: Mapping[str, StateArray]) -> list[Listed]:
            return [
                Listed(name, list(a.shape), a.dtype.name, sum(note["checksums"][name] for note in notes) % MODULUS)
                for name, a in arrays.items()
            ]

        self._orbax.join_parts(self._folder / folders.ARRAYS)
        self._orbax.open_arrays(self._folder / folders.ARRAYS)  # what cannot be opened must replace nothing
        own_records = [note["record"] for note in notes]
        manifest = Manifest(FORMAT, listed(contents.arrays), listed(contents.left_out), contents.record, own_records)
        write_manifest(self._folder, manifest)
        folders.move_into_place(self._folder, self._path)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore reports a full disk as a ValueError
            if self.failure is None:
                self.failure = OSError(
                    f"Could not save the checkpoint {self._path}: {str(error)[:300]}. The trainer and earlier "
                    "checkpoints are unchanged; make room or choose another place, and save again."
                )
                self.failure.__cause__ = error
