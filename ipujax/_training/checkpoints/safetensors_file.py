"""Safetensors files, read and written an array at a time."""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import prod
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from ipujax._runtime.state.arrays import StateArray
from ipujax._training.checkpoints.folders import staging, undisturbed
from ipujax._util.hosts import failing_together, is_first

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_TYPES = {code: name for name, code in _CODES.items()}
_CHECKSUMS = "ipujax.crc32"  # in the metadata: a JSON object, with eight hexadecimal digits for each array


class SafetensorsReader:
    """An open safetensors file. If another takes its place meanwhile, all the arrays still come from this one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._reading():
            self._file = safe_open(path, "numpy", backend="pread")  # what is read of a mapped file stays in memory
            self.checksums = dict(json.loads((self._file.metadata() or {}).get(_CHECKSUMS, "{}")))
        self.shapes: dict[str, jax.ShapeDtypeStruct] = {}
        for name in self._file.keys():  # noqa: SIM118
            entry = self._file.get_slice(name)
            if (code := entry.get_dtype()) not in _TYPES:
                raise ValueError(
                    f"{path} has {name} as {code}, which ipujax cannot read. Convert it to 16 bits or more."
                )
            self.shapes[name] = jax.ShapeDtypeStruct(tuple(entry.get_shape()), jnp.dtype(_TYPES[code]))

    def whole(self, name: str) -> np.ndarray:
        with self._reading():
            array = self._file.get_tensor(name)
        if name in self.checksums and _checksum(array) != self.checksums[name]:
            raise ValueError(
                f"{self.path} is damaged, or was edited after its export: {name} fails its checksum. Copy or export it "
                "again or, to take it as it is, load safetensors.numpy.load_file(path)."
            )
        return array

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, ValueError, TypeError) as error:
            raise ValueError(
                f"{self.path} is damaged, or is no safetensors file: {error}. Open a file of another format with its "
                "own library, and pass the arrays as a dict."
            ) from error


def write_tensors(path: Path, arrays: Mapping[str, StateArray]) -> None:
    """Every process calls it, and the first writes. An older file is replaced only once the new one is whole.

    The library's own writer would need all the arrays in memory together.
    """
    # The widest types go first, which leaves every array aligned.
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize))
    entries, wholes = _entries(arrays), (array.whole() for array in arrays.values())
    with undisturbed(path, patience=1), failing_together(OSError, f"Could not export to {path}"):
        try:
            if is_first():
                _write(path, entries, wholes)
        finally:
            for _ in wholes if jax.process_count() > 1 else ():  # each is gathered by all processes together
                pass


def _entries(arrays: Mapping[str, StateArray]) -> dict[str, object]:
    entries: dict[str, object] = {}
    end = 0
    for name, array in arrays.items():
        if array.dtype.name not in _CODES:
            raise ValueError(f"Cannot export {name}, as it is {array.dtype}. Leave it out with only=, or use save.")
        if name == "__metadata__":
            raise ValueError(f"Cannot export {name}, as safetensors reserves that key. Rename it, or use save.")
        start, end = end, end + prod(array.shape) * array.dtype.itemsize
        entries[name] = {"dtype": _CODES[array.dtype.name], "shape": array.shape, "data_offsets": [start, end]}
    return entries


def _header(entries: dict[str, object], checksums: dict[str, str]) -> bytes:
    # Transformers 4 refuses metadata that names no format, and takes a file with no metadata for "pt".
    text = json.dumps({"__metadata__": {"format": "pt", _CHECKSUMS: json.dumps(checksums)}} | entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write(path: Path, entries: dict[str, object], arrays: Iterator[np.ndarray]) -> None:
    checksums = dict.fromkeys(entries, "0" * 8)  # these keep the room for the real ones
    try:
        with staging(path) as partial:
            with (partial / "new").open("wb") as file:
                file.seek(len(_header(entries, checksums)))
                for name in entries:
                    file.write(_bytes_of(array := next(arrays)))
                    checksums[name] = _checksum(array)
                    del array  # before the next is gathered
                file.seek(0)
                file.write(_header(entries, checksums))
                file.flush()
                os.fsync(file.fileno())
            (partial / "new").replace(path)
    except OSError as error:
        raise OSError(
            f"Could not export to {path}: {error.strerror}. Any earlier file is unchanged; make room or choose "
            "another place, and export again."
        ) from error


def _bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _checksum(array: np.ndarray) -> str:
    """It covers the type, since `load` would cast an array whose type had been damaged."""
    return f"{zlib.crc32(_bytes_of(array), zlib.crc32(array.dtype.name.encode())):08x}"
