"""Reads a checkpoint of any format, an array at a time, and checks what it reads."""

import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from ipujax._checkpoints.checksum import MODULUS, checksum_of_own_parts, checksum_of_whole
from ipujax._checkpoints.folders import ARRAYS, locate
from ipujax._checkpoints.manifest import Listed, NewerFormatError, read_manifest
from ipujax._hosts import failing_together, merged
from ipujax._state.arrays import HeldArray
from ipujax._state.banded import AnyHome, Readable


class CheckpointReader:
    """Every process must make the same calls.

    Args:
        expected: The names that the caller knows, by which those of format 1 are completed.

    Attributes:
        shapes: Of the arrays that it has, by name.
    """

    def __init__(self, path: Path, expected: Collection[str]) -> None:
        from ipujax._checkpoints.orbax_arrays import open_arrays

        with failing_together(ValueError, f"Could not open the checkpoint {path}"):
            self.path = locate(path)
            _refuse_other_formats(self.path)
            with self._reading():
                self.manifest = read_manifest(self.path)
                self._listed = {entry.name: entry for entry in self.manifest.arrays}
                if self.manifest.format == 1:
                    self._listed = {_completed(name, expected): entry for name, entry in self._listed.items()}
                self.shapes = {name: shape_of_entry(entry) for name, entry in self._listed.items()}
                opened = open_arrays(self.path.resolve() / ARRAYS)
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

    def place(self, homes: Mapping[str, AnyHome]) -> dict[str, HeldArray]:
        """Those arrays, in those homes. From format 2 on, a process reads only its own parts."""
        in_parts = self.manifest.format > 1
        with failing_together(ValueError, f"Could not read the checkpoint {self.path}"):
            if not in_parts:
                return {name: home.fill(self.whole(name)) for name, home in homes.items()}
            with self._reading():
                arrays: dict[str, HeldArray] = {name: home.fill(self._stored[name]) for name, home in homes.items()}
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


def _refuse_other_formats(path: Path) -> None:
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


def shape_of_entry(entry: Listed) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(entry.shape), jnp.dtype(entry.dtype))


def checksums(arrays: Mapping[str, HeldArray]) -> dict[str, int]:
    """Summed over the processes, which must all call it."""
    terms = np.zeros((jax.process_count(), len(arrays)), np.uint64)
    terms[jax.process_index()] = np.array(list(map(checksum_of_own_parts, arrays.values())), np.uint64)
    return {name: sum(column) % MODULUS for name, column in zip(arrays, merged(terms).T.tolist(), strict=True)}
