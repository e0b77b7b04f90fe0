"""`ipujax.json`: the format's version, the shape, type and checksum of each array, and the record of the run.

Orbax alone would cast an array of the wrong type, and miss some damage.
"""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipujax._runtime.state.arrays import Part, StateArray
from ipujax._util.hosts import merged

FORMAT = 2
MANIFEST = "ipujax.json"
MODEL = "model/"  # begins the names of the model's arrays
MODULUS = 2**64

Json = dict[str, Any]


class Listed(NamedTuple):
    name: str
    shape: list[int]
    dtype: str
    checksum: int  # a CRC-32 in format 1

    @property
    def shape_and_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(tuple(self.shape), jnp.dtype(self.dtype))


class Manifest(NamedTuple):
    """All of a checkpoint but its arrays' values. It is written last, so a folder that has one is whole."""

    format: int
    arrays: list[Listed]
    left_out: list[Listed]  # frozen weights that were not written; a trainer's own are recognised by their checksums
    record: Json  # what all processes have in common
    processes: list[Json]  # each one's position in its data


class NewerFormatError(ValueError):
    pass


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = json.loads(json.dumps(manifest._asdict()))
    with (folder / MANIFEST).open("w", encoding="utf-8") as file:
        json.dump(content | {"crc32": digest(content)}, file)
        file.flush()
        os.fsync(file.fileno())


def read_manifest(folder: Path) -> Manifest:
    content = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
    if content["format"] > FORMAT:
        raise NewerFormatError(
            f"The checkpoint {folder} has format {content['format']}, but this ipujax reads up to {FORMAT}. Upgrade it."
        )
    covered = ("arrays", "record") if content["format"] == 1 else Manifest._fields
    if digest({key: content[key] for key in covered}) != content["crc32"]:
        raise ValueError(f"{MANIFEST} fails its checksum")
    if content["format"] == 1:  # it kept every array, and the first process's position alone
        content |= {
            "left_out": [],
            "processes": [{k: content["record"].pop(k) for k in ("passes", "taken", "iterator")}],
        }
    arrays, left_out = ([Listed(*entry) for entry in content[key]] for key in ("arrays", "left_out"))
    return Manifest(content["format"], arrays, left_out, content["record"], content["processes"])


def digest(content: Json) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def checksums(arrays: Mapping[str, StateArray]) -> dict[str, int]:
    """Summed over the processes, which must all call it."""
    terms = np.zeros((jax.process_count(), len(arrays)), np.uint64)
    terms[jax.process_index()] = np.array(list(map(checksum_of_own_parts, arrays.values())), np.uint64)
    return {name: sum(column) % MODULUS for name, column in zip(arrays, merged(terms).T.tolist(), strict=True)}


def checksum_of_whole(array: np.ndarray) -> int:
    return checksum_of_part(Part(tuple(slice(0, length) for length in array.shape), array))


def checksum_of_own_parts(array: StateArray) -> int:
    """This process's term of the array's checksum."""
    return sum(map(checksum_of_part, array.parts())) % MODULUS


def checksum_of_part(part: Part) -> int:
    """A term of a checksum that does not depend on how the array is cut into parts.

    Each element's bits are multiplied by an odd number that depends on the element's index, and the products are
    added modulo 2**64. So processes can sum their own parts separately, under any layout, and a change to any one
    element always shows. Checkpoints store these sums, so the arithmetic must never change.
    """
    # Words of at most 32 bits, so that changes to the top bits of two elements cannot cancel.
    words = np.ascontiguousarray(part.values)[..., None].view(f"u{min(part.values.itemsize, 4)}")
    total = words.reshape(*part.values.shape, words.shape[-1])
    for axis, span in reversed(list(enumerate([*part.region, slice(0, total.shape[-1])]))):
        if total.shape[-1] == 1 and axis == part.values.ndim:  # an element of one word needs no factor of its own
            total = total[..., 0]
        else:
            total = np.einsum("...i,i->...", total, _odd_factors(axis, span), dtype=np.uint64)
    return int(total)


def _odd_factors(axis: int, span: slice) -> np.ndarray:
    """One for each index, scrambled as in the SplitMix64 generator."""
    x = (np.arange(span.start, span.stop, dtype=np.uint64) + np.uint64((axis << 48) + 1)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    x = (x ^ (x >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> 27)) * np.uint64(0x94D049BB133111EB)
    return (x ^ (x >> 31)) | 1
