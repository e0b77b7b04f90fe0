"""Named arrays and a JSON record in a folder, written whole or not at all.

`arrays/` is an Orbax checkpoint of a flat dict. `ipujax.json` has the format version, the record, and each
array's name, shape, type and CRC-32: Orbax alone would cast a wrong type and miss some damage.
"""

import json
import os
import shutil
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipujax._hosts import is_first, largest

FORMAT = 1
MANIFEST = "ipujax.json"


def is_archive(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # slow to import, and only checkpoints need it

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(
        primary_host=me, active_processes={me}, barrier_sync_key_prefix=f"host{me}"
    )
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _digest(content: Any) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def write(path: Path, arrays: dict[str, np.ndarray], record: dict[str, Any]) -> None:
    """Every process calls it, and the first one writes. It replaces an earlier archive, and nothing else."""
    failure: Exception | None = None
    if is_first():
        try:
            _write(path.resolve(), arrays, record)
        except Exception as error:  # Orbax reports a full disk as a ValueError
            failure = error
    if largest(failure is not None):
        raise OSError(
            f"Could not save the checkpoint {path}: {str(failure or 'see process 0')[:300]}. The trainer and earlier "
            "checkpoints are unchanged; make room or choose another place, and save again."
        ) from failure


def _write(path: Path, arrays: dict[str, np.ndarray], record: dict[str, Any]) -> None:
    if path.exists() and (
        not path.is_dir() or {entry.name for entry in path.iterdir()} not in (set(), {MANIFEST, "arrays"})
    ):
        raise FileExistsError("it already holds other files, which saving would delete")
    partial, previous = _beside(path, "partial"), _beside(path, "previous")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        with _checkpointer() as checkpointer:
            checkpointer.save(partial / "arrays", {str(i): a for i, a in enumerate(arrays.values()) if a.size})
        listed = [[name, list(a.shape), a.dtype.name, _checksum(a)] for name, a in arrays.items()]
        content = json.loads(json.dumps({"arrays": listed, "record": record}))
        with (partial / MANIFEST).open("w", encoding="utf-8") as file:
            json.dump({"format": FORMAT, "crc32": _digest(content), **content}, file)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.rmtree(previous, ignore_errors=True)
            path.rename(previous)
        partial.rename(path)
        shutil.rmtree(previous, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def remove(path: Path) -> None:
    """Renames it first, so that a kill leaves no half of it to be found."""
    shutil.rmtree(path.rename(_beside(path, "partial")))


def read(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    if not path.exists() and is_archive(previous := _beside(path, "previous")):
        path = previous  # a kill fell between the two renames of a replacement
    if not path.exists():
        raise FileNotFoundError(
            f"There is no checkpoint at {path}. Give a path that save or fit(checkpoint_dir=) wrote."
        )
    try:
        manifest = json.loads((path / MANIFEST).read_text(encoding="utf-8"))
        if manifest["format"] <= FORMAT:
            return _read_arrays(path, manifest), manifest["record"]
    except Exception as error:
        raise ValueError(
            f"The checkpoint {path} is damaged, or is not one: {str(error)[:300]}. Restore an older one; fit does so "
            "once this one is moved away."
        ) from error
    raise ValueError(
        f"The checkpoint {path} has format {manifest['format']}, but this ipujax reads up to {FORMAT}. Upgrade it."
    )


def _read_arrays(path: Path, manifest: dict[str, Any]) -> dict[str, np.ndarray]:
    if _digest({key: manifest[key] for key in ("arrays", "record")}) != manifest["crc32"]:
        raise ValueError(f"{MANIFEST} fails its checksum")
    with _checkpointer() as checkpointer:
        stored = checkpointer.restore(path.resolve() / "arrays")
    arrays = {}
    for index, (name, shape, dtype, checksum) in enumerate(manifest["arrays"]):
        arrays[name] = np.asarray(() if 0 in shape else stored[str(index)], jnp.dtype(dtype)).reshape(shape)
        if _checksum(arrays[name]) != checksum:
            raise ValueError(f"{name} fails its checksum")
    return arrays
