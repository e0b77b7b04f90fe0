"""`ipujax.json`: the format's version, what each array is, and the record of the run.

Orbax alone would cast an array of the wrong type and miss some damage, so each has a type and a checksum here.
"""

import json
import os
import zlib
from pathlib import Path
from typing import Any, NamedTuple

FORMAT = 2
MANIFEST = "ipujax.json"

Json = dict[str, Any]


class Listed(NamedTuple):
    name: str
    shape: list[int]
    dtype: str
    checksum: int  # a CRC-32 in format 1


class Manifest(NamedTuple):
    """Attributes:
    left_out: Frozen weights that were not written, by whose checksums a trainer's own are recognised.
    record: What all processes have in common.
    processes: What each has of its own: its position in its data.
    """

    format: int
    arrays: list[Listed]
    left_out: list[Listed]
    record: Json
    processes: list[Json]


class NewerFormatError(ValueError):
    pass


def is_checkpoint(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = json.loads(json.dumps(manifest._asdict()))
    with (folder / MANIFEST).open("w", encoding="utf-8") as file:
        json.dump(content | {"crc32": _digest(content)}, file)
        file.flush()
        os.fsync(file.fileno())


def read_manifest(folder: Path) -> Manifest:
    content = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
    if content["format"] > FORMAT:
        raise NewerFormatError(
            f"The checkpoint {folder} has format {content['format']}, but this ipujax reads up to {FORMAT}. Upgrade it."
        )
    covered = ("arrays", "record") if content["format"] == 1 else Manifest._fields
    if _digest({key: content[key] for key in covered}) != content["crc32"]:
        raise ValueError(f"{MANIFEST} fails its checksum")
    if content["format"] == 1:  # it kept every array, and the first process's position alone
        content |= {
            "left_out": [],
            "processes": [{k: content["record"].pop(k) for k in ("passes", "taken", "iterator")}],
        }
    arrays, left_out = ([Listed(*entry) for entry in content[key]] for key in ("arrays", "left_out"))
    return Manifest(content["format"], arrays, left_out, content["record"], content["processes"])


def _digest(content: Json) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
