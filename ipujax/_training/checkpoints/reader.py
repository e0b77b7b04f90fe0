"""Reads a checkpoint of any format, an array at a time, and checks what it reads."""

import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jax
import numpy as np

from ipujax._runtime.state.arrays import Readable, StateArray
from ipujax._runtime.state.banded import AnyPlacement
from ipujax._training.checkpoints import folders
from ipujax._training.checkpoints.manifest import (
    Json,
    NewerFormatError,
    checksum_of_whole,
    checksums,
    digest,
    read_manifest,
)
from ipujax._util.hosts import failing_together, from_each


class CheckpointReader:
    """An open checkpoint. Its arrays are read only when asked for, so writers keep off it until it is closed.

    Every process must make the same calls. `expected` has the names that the caller knows, by which those of
    format 1 are completed.
    """

    def __init__(self, path: Path, expected: Collection[str]) -> None:
        with ExitStack() as lock:
            with failing_together(ValueError, f"Could not open the checkpoint {path}"):
                self.path = lock.enter_context(folders.reading(path))
                _refuse_other_things(self.path)
                with self._reading():
                    self._open(expected)
            require_same_source(path, self.manifest._asdict())
            self.close = lock.pop_all().close

    def _open(self, expected: Collection[str]) -> None:
        from ipujax._training.checkpoints.orbax_arrays import open_arrays

        self.manifest = read_manifest(self.path)
        self._listed = {entry.name: entry for entry in self.manifest.arrays}
        if self.manifest.format == 1:
            self._listed = {_completed(name, expected): entry for name, entry in self._listed.items()}
        self.shapes = {name: entry.shape_and_type for name, entry in self._listed.items()}
        opened = open_arrays(self.path.resolve() / folders.ARRAYS)
        self._stored: dict[str, Readable] = {}
        for index, (name, shape) in enumerate(self.shapes.items()):
            key = str(index) if self.manifest.format == 1 else name
            self._stored[name] = opened[key] if shape.size else np.zeros(shape.shape, shape.dtype)

    def whole(self, name: str) -> np.ndarray:
        with self._reading():
            array = np.asarray(self._stored[name], self.shapes[name].dtype).reshape(self.shapes[name].shape)
            checksum = zlib.crc32(array.tobytes()) if self.manifest.format == 1 else checksum_of_whole(array)
            self._require_checksum(name, checksum)
        return array

    def place(self, placements: Mapping[str, AnyPlacement]) -> dict[str, StateArray]:
        """Those arrays, in those placements. From format 2 on, a process reads only its own parts."""
        with failing_together(ValueError, f"Could not read the checkpoint {self.path}"):
            if self.manifest.format == 1:
                return {name: placement.fill(self.whole(name)) for name, placement in placements.items()}
            with self._reading():
                arrays: dict[str, StateArray] = {
                    name: placement.fill(self._stored[name]) for name, placement in placements.items()
                }
        for name, checksum in checksums(arrays).items():
            with self._reading():
                self._require_checksum(name, checksum)
        return arrays

    def _require_checksum(self, name: str, checksum: int) -> None:
        if checksum != self._listed[name].checksum:
            raise ValueError(f"{name} fails its checksum")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (NewerFormatError, MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:
            raise ValueError(
                f"The checkpoint {self.path} is damaged, or is not one: {str(error)[:300]}. Restore an older one; fit "
                "does so once this one is moved away."
            ) from error


def require_same_source(path: Path, content: Json) -> None:
    """Each process checks arrays against its own checksums, so would not notice that another has other ones."""
    if len(set(from_each(digest(content)))) > 1:
        raise ValueError(
            f"The processes found different weights at {path}. Give all the same ones or, if they were replaced just "
            "now, try again."
        )


def _refuse_other_things(path: Path) -> None:
    if not path.exists():
        raise FileNotFoundError(
            f"There is no checkpoint at {path}. Give a path that save or fit(checkpoint_dir=) wrote."
        )
    if path.suffix == ".safetensors" and path.is_file():
        raise ValueError(f"{path} is a safetensors file, and no checkpoint. Read it with trainer.load.")
    if (path / "_CHECKPOINT_METADATA").exists():
        raise ValueError(
            f"{path} was written by Orbax, and is no checkpoint of ipujax. Restore it with Orbax, and pass the "
            "state to trainer.load."
        )


def _completed(name: str, expected: Collection[str]) -> str:
    """Format 1 dropped a last field named "value" from a path even where that was no NNX variable's."""
    longer = f"{name.removesuffix('/')}/value"
    return longer if name not in expected and longer in expected else name
