"""The options of a `Layout` that say how the state is spread over devices."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import jax


class Spread(NamedTuple):
    """Attributes:
    stage_mesh: The name and size of each axis that is longer than 1.
    """

    replicas: int = 1
    shard_optimizer_state: bool = False
    offload: Sequence[str] = ()
    stage_mesh: tuple[tuple[str, int], ...] = ()
    devices: Sequence[jax.Device] | None = None

    @property
    def mesh_size(self) -> int:
        return prod(size for _, size in self.stage_mesh)
