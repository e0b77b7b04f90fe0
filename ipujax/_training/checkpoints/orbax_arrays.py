"""The `arrays/` folder of a checkpoint: an Orbax checkpoint of a flat dict.

Orbax's own handler of JAX arrays would store their padding, as JAX cannot shard an array unevenly, and would
read them only onto the devices that wrote them. So a type handler of ours writes each process's parts into
arrays of the true shapes, and lists them as NumPy arrays, which stock Orbax restores on any machine.

Orbax is slow to import, so this module is imported only when it is needed.
"""

from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path

import jax
import orbax.checkpoint as ocp
import tensorstore as ts
from orbax.checkpoint import type_handlers

from ipujax._runtime.state.arrays import StateArray
from ipujax._training.checkpoints.manifest import MODULUS, Json, checksum_of_part

_BYTES_AT_ONCE = 32 * 2**20  # writing copies what it is given, so it is given little at a time
_LARGEST_CHUNK_BYTES = 2**31
_CACHE = "cache_pool#index"  # without it, opening each array would read the index of them all
# As Orbax sets up the database of each process, since it can only join those that are set up like its own.
_DATABASE = {"max_inline_value_bytes": 1024, "max_decoded_node_bytes": 100_000_000, "manifest_kind": "single"}


class _InParts(type_handlers.NumpyHandler):
    """Writes `StateArray`s. Reading only opens each array, so that a process can take just the regions it needs."""

    def __init__(self) -> None:
        super().__init__()
        self.checksums: dict[str, int] = {}
        self._context = ts.Context({_CACHE: {"total_bytes_limit": 10**8}}, ocp.serialization.get_ts_context())

    async def serialize(
        self,
        values: Sequence[StateArray],
        infos: Sequence[type_handlers.ParamInfo],
        args: Sequence[ocp.SaveArgs] | None = None,
    ) -> list[ocp.future.Future]:
        transaction, pending = ts.Transaction(), 0
        for array, info in zip(values, infos, strict=True):
            stored, self.checksums[info.name] = None, 0
            for part in array.parts():
                if stored is None:
                    spec = _write_spec(array, info)
                    stored = await ts.open(spec, create=True, open=True, context=self._context, transaction=transaction)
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
        opening = [ts.open(_read_spec(info), open=True, read=True, context=self._context) for info in infos]
        return [await each for each in opening]


def _write_spec(array: StateArray, info: type_handlers.ParamInfo) -> Json:
    """Each part is a whole number of chunks, so that no two processes write the same one."""
    chunk = list(array.part_shape)
    while prod(chunk) * array.dtype.itemsize > _LARGEST_CHUNK_BYTES:
        longest = max(chunk)
        chunk[chunk.index(longest)] //= next(factor for factor in range(2, longest + 1) if longest % factor == 0)
    spec = _spec(Path(info.parent_dir, f"ocdbt.process_{jax.process_index()}"), info.name)
    files = spec["kvstore"]["base"]
    unrenamed = files | {"file_io_locking": {"mode": "non_atomic"}}  # a mounted bucket renames a file by copying it
    spec["kvstore"] |= {"base": unrenamed, "manifest": files, "config": _DATABASE, "assume_config": True}
    metadata = {"shape": array.shape, "chunks": chunk, "compressor": None}
    return spec | {"dtype": array.dtype.name, "metadata": metadata, "store_data_equal_to_fill_value": True}


def _read_spec(info: type_handlers.ParamInfo) -> Json:
    folder = Path(info.parent_dir)
    is_joined = (folder / "manifest.ocdbt").exists()  # format 1 was not, under a path with [, * or ? in it
    return _spec(folder if is_joined else folder / "ocdbt.process_0", info.name)


def _spec(folder: Path, name: str) -> Json:
    """A Zarr 2 array in an OCDBT database, which is how Orbax stores one. It has no public function for this."""
    files = {"driver": "file", "path": f"{folder}/"}
    database = {"driver": "ocdbt", "base": files, "path": name, "cache_pool": _CACHE}
    return {"driver": "zarr", "kvstore": database, "recheck_cached_data": False, "recheck_cached_metadata": False}


def _tree_handler(in_parts: _InParts) -> ocp.PyTreeCheckpointHandler:
    # Orbax logs a warning if there is no handler of JAX arrays, although none is used.
    unused = jax.Array, type_handlers.ArrayHandler(array_metadata_store=None)
    registry = type_handlers.create_type_handler_registry((StateArray, in_parts), unused)
    return ocp.PyTreeCheckpointHandler(type_handler_registry=registry)


def write_own_parts(folder: Path, arrays: Mapping[str, StateArray]) -> dict[str, int]:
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
