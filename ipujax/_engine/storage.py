"""Where the training state lives between updates.

Weights and optimizer state are ordinary arrays split evenly over the stage axis, whichever stage uses
them, so that Optax sees the real pytree and global norms, masks and LAMB come out right.
"""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from ipujax._engine.mesh import REPLICA, STAGE, Share, put, to_host
from ipujax._layout import Layout


class TrainState(NamedTuple):
    weights: Any
    optimizer: Any
    ema: Any
    model_state: Any
    scale: Any
    updates: Any


@dataclass(frozen=True)
class Slot:
    """How one array is stored."""

    share: Share
    dtype: Any
    sharding: NamedSharding
    offloaded: bool

    @property
    def stored(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.share.stored_shape, self.dtype, sharding=self.sharding)

    @property
    def bytes_per_device(self) -> int:
        return prod(self.share.part_shape) * self.dtype.itemsize

    def place(self, array: np.ndarray) -> jax.Array:
        return put(self.share.pad(array, np.pad), self.sharding)

    def fetch(self, stored: jax.Array) -> np.ndarray:
        return np.array(self.share.trim(to_host(stored)))

    def load(self, stored: jax.Array) -> jax.Array:
        """Inside a program: the array in its true shape, in device memory."""
        return self.share.trim(jax.device_put(stored, jax.memory.Space.Device) if self.offloaded else stored)

    def save(self, array: jax.Array) -> jax.Array:
        stored = self.share.pad(array.astype(self.dtype))
        return jax.device_put(stored, jax.memory.Space.Host) if self.offloaded else stored


def make_slots(shapes: Any, mesh: Mesh, axes: tuple[str, ...], offloaded: bool = False) -> Any:
    def slot(leaf: Any) -> Slot:
        share = Share(tuple(leaf.shape), prod(mesh.shape[axis] for axis in axes))
        sharding = NamedSharding(mesh, share.spec(axes), memory_kind="pinned_host" if offloaded else None)
        return Slot(share, np.dtype(leaf.dtype), sharding, offloaded)

    return jax.tree.map(slot, shapes)


def state_slots(shapes: TrainState, mesh: Mesh, layout: Layout) -> TrainState:
    spread = (STAGE, REPLICA) if layout.shard_optimizer_state else (STAGE,)
    return make_slots(shapes, mesh, ())._replace(
        weights=make_slots(shapes.weights, mesh, (STAGE,)),
        optimizer=make_slots(shapes.optimizer, mesh, spread, "optimizer" in layout.offload),
        ema=make_slots(shapes.ema, mesh, spread, "ema" in layout.offload),
    )
