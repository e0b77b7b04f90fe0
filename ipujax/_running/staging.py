"""Memory that large batches are copied into, one after another.

The system hands out so much memory afresh each time, and its first use can take many times as long as the copy.
The batch before would also still be held while the new one is made.
"""

import jax
import numpy as np

from ipujax._executors.batches import OwnRows
from ipujax._executors.protocol import Rows

_LEAST_BYTES = 32 * 2**20  # the allocator reuses smaller blocks itself


class Staging:
    def __init__(self) -> None:
        self._copies: dict[int, OwnRows] = {}  # by the leaf's position
        self._last_result: jax.Array | None = None

    def fill(self, leaves: Rows) -> Rows:
        """The leaves, with a copy in place of each large one. For that it waits until the last update has ended."""
        large = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray) and _needs_room(leaf)}
        if not large:
            return leaves
        jax.block_until_ready(self._last_result)
        for i, leaf in large.items():
            if i in self._copies and (self._copies[i].shape, self._copies[i].dtype) == (leaf.shape, leaf.dtype):
                self._copies[i][...] = leaf
            else:
                self._copies[i] = OwnRows.of(leaf)
        return [self._copies[i] if i in large else leaf for i, leaf in enumerate(leaves)]

    def is_read_until(self, result: jax.Array) -> None:
        self._last_result = result


def _needs_room(leaf: np.ndarray) -> bool:
    return leaf.nbytes >= _LEAST_BYTES and not isinstance(leaf, OwnRows)
