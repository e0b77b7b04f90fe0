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

from ipujax._engine.mesh import REPLICA, STAGE, Share, pad_to, put, to_host, trim_to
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
    """How one array is stored: split over the mesh, and padded where it does not divide."""

    shape: tuple[int, ...]
    stored: Any
    offloaded: bool

    @property
    def sharding(self) -> NamedSharding:
        return self.stored.sharding

    @property
    def bytes_per_device(self) -> int:
        return prod(self.sharding.shard_shape(self.stored.shape)) * self.stored.dtype.itemsize

    def place(self, array: np.ndarray) -> jax.Array:
        return put(pad_to(np.asarray(array, self.stored.dtype), self.stored.shape), self.sharding)

    def fetch(self, stored: jax.Array) -> np.ndarray:
        return np.array(trim_to(to_host(stored), self.shape))

    def load(self, stored: jax.Array) -> jax.Array:
        """Inside a program: the array in its true shape, in device memory."""
        return trim_to(jax.device_put(stored, jax.memory.Space.Device) if self.offloaded else stored, self.shape)

    def save(self, array: jax.Array) -> jax.Array:
        stored = pad_to(array.astype(self.stored.dtype), self.stored.shape)
        return jax.device_put(stored, jax.memory.Space.Host) if self.offloaded else stored


def make_slots(shapes: Any, mesh: Mesh, axes: tuple[str, ...], offloaded: bool = False) -> Any:
    def slot(leaf: Any) -> Slot:
        # Stage first, then replica within each part, so that optimizer state lines up with its weight.
        part = shape = tuple(leaf.shape)
        splits: list[tuple[str, ...]] = [() for _ in shape]
        for name in axes:
            share = Share(part, mesh.shape[name])
            part = share.part_shape
            if share.axis is not None:
                splits[share.axis] += (name,)
        stored = tuple(n * prod(mesh.shape[name] for name in names) for n, names in zip(part, splits, strict=True))
        spec = jax.P(*(names or None for names in splits))
        sharding = NamedSharding(mesh, spec, memory_kind="pinned_host" if offloaded else None)
        return Slot(shape, jax.ShapeDtypeStruct(stored, leaf.dtype, sharding=sharding), offloaded)

    return jax.tree.map(slot, shapes)


def state_slots(shapes: TrainState, mesh: Mesh, layout: Layout) -> TrainState:
    spread = (STAGE, REPLICA) if layout.shard_optimizer_state else (STAGE,)
    return make_slots(shapes, mesh, ())._replace(
        weights=make_slots(shapes.weights, mesh, (STAGE,)),
        optimizer=make_slots(shapes.optimizer, mesh, spread, "optimizer" in layout.offload),
        ema=make_slots(shapes.ema, mesh, spread, "ema" in layout.offload),
    )
