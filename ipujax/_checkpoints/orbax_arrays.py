"""The `arrays/` folder of a checkpoint: an Orbax checkpoint of a flat dict.

Orbax's own handler of JAX arrays would store their padding, as JAX cannot shard an array unevenly, and would
read them only onto the devices that wrote them. So a type handler of ours writes each process's parts into
arrays of the true shapes, and lists them as NumPy arrays, which stock Orbax restores on any machine.

Orbax is slow to import, so this module is imported only when it is needed.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import orbax.checkpoint as ocp
import tensorstore as ts
from orbax.checkpoint import type_handlers

from ipujax._checkpoints.checksum import MODULUS, checksum_of_part
from ipujax._checkpoints.manifest import Json
from ipujax._state.arrays import HeldArray

_BYTES_AT_ONCE = 32 * 2**20  # writing copies what it is given, so it is given little at a time


class _InParts(type_handlers.NumpyHandler):
    """Writes `HeldArray`s. Reading only opens each array, so that a process can take just the regions it needs."""

    def __init__(self) -> None:
        super().__init__()
        self.checksums: dict[str, int] = {}

    async def serialize(
        self,
        values: Sequence[HeldArray],
        infos: Sequence[type_handlers.ParamInfo],
        args: Sequence[ocp.SaveArgs] | None = None,
    ) -> list[ocp.future.Future]:
        transaction, pending = ts.Transaction(), 0
        for array, info in zip(values, infos, strict=True):
            stored, self.checksums[info.name] = None, 0
            for part in array.parts():
                if stored is None:
                    spec = _write_spec(array, info)
                    stored = await ts.open(
                        spec, create=True, open=True, context=info.ts_context, transaction=transaction
                    )
                await stored[part.region].write(part.values, can_reference_source_data_indefinitely=True)
                self.checksums[info.name] = (self.checksums[info.name] + checksum_of_part(part)) % MODULUS
                pending += part.values.nbytes
            if pending > _BYTES_AT_ONCE:
                await transaction.commit_async()
                transaction, pending = ts.Transaction(), 0
        await transaction.commit_async()
        return []

    async def deserialize(
        self, infos: Sequence[type_handlers.ParamInfo], args: Sequence[ocp.RestoreArgs] | None = None
    ) -> list[ts.TensorStore]:
        opening = [ts.open(_read_spec(info), open=True, read=True, context=info.ts_context) for info in infos]
        return [await each for each in opening]


def _write_spec(array: HeldArray, info: type_handlers.ParamInfo) -> Json:
    """Each part is a whole number of chunks, so that no two processes write the same one."""
    padded = tuple(-(-length // part) * part for length, part in zip(array.shape, array.part_shape, strict=True))
    spec = type_handlers.get_json_tspec_write(info, True, padded, array.part_shape, array.dtype, jax.process_index())
    spec["metadata"]["shape"] = array.shape
    return spec


def _read_spec(info: type_handlers.ParamInfo) -> Json:
    if not (info.parent_dir / "manifest.ocdbt").exists():  # as format 1 was left under a path with [, * or ? in it
        info = info.replace(parent_dir=info.parent_dir / "ocdbt.process_0")
    return type_handlers.get_json_tspec_read(info, True, raise_array_data_missing_error=False)


def _tree_handler(in_parts: _InParts) -> ocp.PyTreeCheckpointHandler:
    # Orbax logs a warning if there is no handler of JAX arrays, although none is used.
    unused = jax.Array, type_handlers.ArrayHandler(array_metadata_store=None)
    registry = type_handlers.create_type_handler_registry((HeldArray, in_parts), unused)
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry, use_compression=False)


def write_own_parts(folder: Path, arrays: Mapping[str, HeldArray]) -> dict[str, int]:
    """Every process calls it. It returns this process's terms of the checksums. Orbax takes no empty array."""
    in_parts = _InParts()
    filled = {name: array for name, array in arrays.items() if 0 not in array.shape}
    # Given a pathlib.Path rather than its own kind, Orbax takes [, * and ? in it literally.
    _tree_handler(in_parts).save(folder, args=ocp.args.PyTreeSave(filled))
    return dict.fromkeys(arrays, 0) | in_parts.checksums


def join_parts(folder: Path) -> None:
    """One process calls it, once all have written."""
    _tree_handler(_InParts()).finalize(folder)


def open_arrays(folder: Path) -> dict[str, ts.TensorStore]:
    return _tree_handler(_InParts()).restore(folder)
