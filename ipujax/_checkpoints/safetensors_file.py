"""Safetensors files, read and written an array at a time."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from math import prod
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from ipujax._checkpoints.folders import partial_of
from ipujax._hosts import failing_together, is_first
from ipujax._state.arrays import HeldArray

_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
_TYPES = {code: name for name, code in _CODES.items()}


def list_tensors(path: Path) -> dict[str, jax.ShapeDtypeStruct]:
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            found = {name: (tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()}
    except SafetensorError as error:
        raise ValueError(
            f"{path} is damaged, or is no safetensors file: {error}. Open a file of another format with its own "
            "library, and pass the arrays as a dict."
        ) from error
    for name, (_, code) in found.items():
        if code not in _TYPES:
            raise ValueError(f"{path} has {name} as {code}, which ipujax cannot read. Convert it to 16 bits or more.")
    return {name: jax.ShapeDtypeStruct(shape, jnp.dtype(_TYPES[code])) for name, (shape, code) in found.items()}


def read_tensor(path: Path, name: str) -> np.ndarray:
    """The file is opened anew for each, since whatever has been read of an open one stays in memory."""
    with safe_open(path, "numpy") as file:
        return file.get_tensor(name)


def write_tensors(path: Path, arrays: Mapping[str, HeldArray]) -> None:
    """Every process calls it, and the first writes. An older file is replaced only once the new one is whole.

    The library's own writer would need all the arrays in memory together.
    """
    # The widest types go first, which leaves every array aligned.
    arrays = dict(sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize))
    header, wholes = _header(arrays), (array.whole() for array in arrays.values())
    with failing_together(OSError, f"Could not export to {path}"):
        try:
            if is_first():
                _write(path, header, wholes)
        finally:
            for _ in wholes if jax.process_count() > 1 else ():  # each is gathered by all processes together
                pass


def _header(arrays: Mapping[str, HeldArray]) -> bytes:
    entries, end = {}, 0
    for name, array in arrays.items():
        if array.dtype.name not in _CODES:
            raise ValueError(f"Cannot export {name}, as it is {array.dtype}. Leave it out with only=, or use save.")
        if name == "__metadata__":
            raise ValueError(f"Cannot export {name}, as safetensors reserves that key. Rename it, or use save.")
        start, end = end, end + prod(array.shape) * array.dtype.itemsize
        entries[name] = {"dtype": _CODES[array.dtype.name], "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write(path: Path, header: bytes, arrays: Iterable[np.ndarray]) -> None:
    partial = partial_of(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(header)
            for array in arrays:
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(
            f"Could not export to {path}: {error.strerror}. Any earlier file is unchanged; make room or choose "
            "another place, and export again."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()
