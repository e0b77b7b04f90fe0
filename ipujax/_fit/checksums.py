"""Checksums of data, by which a resumed run notices that it is not the same."""

import zlib

import jax
import numpy as np

from ipujax._graph.equations import is_key
from ipujax._running.batch import Batch
from ipujax.data import Batches

_MOST_BYTES, _SAMPLED_ROWS = 64 * 2**20, 256


def in_order(batch: Batch, earlier: int = 0) -> int:
    """Carries on from the checksum of the batches before it."""
    checksum = zlib.crc32(str(batch.rows).encode(), earlier)
    for raw in _bytes_of(batch):
        checksum = zlib.crc32(raw.data, checksum)
    return checksum


def in_any_order(batch: Batch) -> int:
    """The sum of these is the same however the rows are shuffled and batched."""
    return sum(zlib.crc32(b"".join(row)) for row in zip(*_bytes_of(batch), strict=True))


def of_arrays(batches: Batches) -> int:
    """Of large arrays, which may be on disk, it reads only some evenly spaced rows."""
    row_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(batches._take(np.arange(1))))
    count = batches.rows if batches.rows * row_bytes <= _MOST_BYTES else min(_SAMPLED_ROWS, batches.batch_size)
    leaves, tree = jax.tree.flatten(batches._take(np.linspace(0, batches.rows - 1, count).round().astype(int)))
    return in_order(Batch(tree, [leaf for leaf in leaves if not leaf.dtype.hasobject] or [np.zeros(1)]))


def _bytes_of(batch: Batch) -> list[np.ndarray]:
    """Each leaf as rows of bytes, unless it lies in other processes."""
    readable = [leaf for leaf in batch.leaves if getattr(leaf, "is_fully_addressable", True) and leaf.size]
    plain = [np.ascontiguousarray(jax.random.key_data(leaf) if is_key(leaf) else leaf) for leaf in readable]
    return [array.reshape(len(array), -1).view(np.uint8) for array in plain]
