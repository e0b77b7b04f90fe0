"""Where the training state lives between updates.

Weights and optimizer state are ordinary arrays split evenly over the stage axis, whichever stage uses
them, so that Optax sees the real pytree and global norms, masks and LAMB come out right.
"""

from math import prod
from typing import Any

import chex
import jax
from jax.sharding import Mesh, NamedSharding

from ipujax._executors.protocol import Spread
from ipujax._executors.spmd.frozen import FrozenBuffers
from ipujax._executors.spmd.mesh import REPLICA, STAGE, Share
from ipujax._executors.spmd.packing import Packing
from ipujax._state.arrays import HeldArray, Home
from ipujax._state.train_state import TrainState


class SpmdStorage:
    """The `Storage` of the lock-step executor.

    Args:
        frozen: How the frozen weights are packed. Until a program says, they are split like the others.

    Attributes:
        stored: The homes of an assembled state. Its frozen weights may be packed in buffers. Its optimizer state
            is a flat list, since taking NNX's trees apart would be a fifth of a short update's time.
    """

    def __init__(
        self, shapes: TrainState[jax.ShapeDtypeStruct], mesh: Mesh, spread: Spread, frozen: Packing | None = None
    ) -> None:
        thinly = (STAGE, REPLICA) if spread.shard_optimizer_state else (STAGE,)
        self.homes: TrainState[Home] = _homes(shapes, mesh, ())._replace(
            weights=_homes(shapes.weights, mesh, (STAGE,)),
            frozen=_homes(shapes.frozen, mesh, (STAGE,)),
            optimizer=_homes(shapes.optimizer, mesh, thinly, "optimizer" in spread.offload),
            ema=_homes(shapes.ema, mesh, thinly, "ema" in spread.offload),
        )
        self._buffers = FrozenBuffers(frozen, mesh) if frozen and frozen.devices > 1 and shapes.frozen else None
        optimizer, self.optimizer_tree = jax.tree.flatten(self.homes.optimizer)
        frozen_homes = self._buffers.homes if self._buffers else self.homes.frozen
        self.stored = self.homes._replace(frozen=frozen_homes, optimizer=optimizer)
        self._identity = mesh, spread, self._buffers

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SpmdStorage) and self._identity == other._identity

    def assemble(self, arrays: dict[int, HeldArray]) -> TrainState[jax.Array]:
        homes, tree = jax.tree.flatten(self.homes)
        positions: TrainState[int] = jax.tree.unflatten(tree, range(len(homes)))
        positions = positions._replace(optimizer=jax.tree.leaves(positions.optimizer))

        def move(position: int) -> jax.Array:
            arrays[position] = moved = homes[position].adopt(arrays[position])
            return moved.stored

        if self._buffers is None:
            return jax.tree.map(move, positions)
        frozen = self._buffers.pack(arrays, positions.frozen)
        return jax.tree.map(move, positions._replace(frozen=[]))._replace(frozen=frozen)

    def arrays_of(self, state: TrainState[jax.Array]) -> TrainState[HeldArray]:
        arrays = jax.tree.map(Home.holding, self.stored, state)
        arrays = arrays._replace(optimizer=jax.tree.unflatten(self.optimizer_tree, arrays.optimizer))
        return arrays._replace(frozen=self._buffers.unpack(state.frozen)) if self._buffers else arrays


def _homes(shapes: chex.ArrayTree, mesh: Mesh, axes: tuple[str, ...], offloaded: bool = False) -> Any:
    def home(leaf: jax.ShapeDtypeStruct) -> Home:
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
        return Home(shape, jax.ShapeDtypeStruct(stored, leaf.dtype, sharding=sharding), offloaded)

    return jax.tree.map(home, shapes)
