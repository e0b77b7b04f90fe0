"""Where the training state lives between updates.

Weights and optimizer state are ordinary arrays split evenly over the stage axis, whichever stage uses
them, so that Optax sees the real pytree and global norms, masks and LAMB come out right.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import chex
import jax
from jax.sharding import Mesh

from ipujax._executors.devices import choose_devices
from ipujax._executors.homes import REPLICA, STAGE, home_on
from ipujax._executors.spmd.frozen import FrozenBuffers
from ipujax._executors.spmd.packing import Packing
from ipujax._executors.spread import Spread
from ipujax._graph.bands import Banding
from ipujax._state.arrays import HeldArray, Home, Shape
from ipujax._state.banded import AnyHome, members_of
from ipujax._state.store import ArrayFunction, move
from ipujax._state.train_state import TrainState


def make_mesh(spread: Spread, depth: int) -> Mesh:
    return Mesh(choose_devices(spread, depth), (REPLICA, STAGE))


class SpmdStorage:
    """The `Storage` of the lock-step executor.

    Args:
        frozen: How the frozen weights are packed. Until a program says, they are split like the others.
        banding: That of the trainable weights.

    Attributes:
        stored: The homes of an assembled state. Its frozen weights may be packed in buffers. Its optimizer state
            is a flat list, since taking NNX's trees apart would be a fifth of a short update's time.
    """

    def __init__(
        self,
        shapes: TrainState[jax.ShapeDtypeStruct],
        mesh: Mesh,
        spread: Spread,
        frozen: Packing | None = None,
        banding: Banding | None = None,
    ) -> None:
        spared = {i: bands.axis for i, bands in banding.bands.items()} if banding else {}
        by_shape = {shapes.weights[i].shape: axis for i, axis in spared.items()}
        thinly = (STAGE, REPLICA) if spread.shard_optimizer_state else (STAGE,)
        homes: TrainState[Home] = _homes(shapes, mesh, ())._replace(
            weights=[home_on(mesh, leaf, [STAGE], spared=spared.get(i)) for i, leaf in enumerate(shapes.weights)],
            frozen=_homes(shapes.frozen, mesh, (STAGE,)),
            optimizer=_homes(shapes.optimizer, mesh, thinly, "optimizer" in spread.offload, by_shape),
            ema=_homes(shapes.ema, mesh, thinly, "ema" in spread.offload, by_shape),
        )
        self._buffers = FrozenBuffers(frozen, mesh) if frozen and frozen.devices > 1 and shapes.frozen else None
        optimizer, self.optimizer_tree = jax.tree.flatten(homes.optimizer)
        frozen_homes = self._buffers.homes if self._buffers else homes.frozen
        self.stored = homes._replace(frozen=frozen_homes, optimizer=optimizer)
        self.homes = cast(TrainState[AnyHome], homes)
        self._mesh, self._identity = mesh, (mesh, spread, self._buffers, spared)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SpmdStorage) and self._identity == other._identity

    def assemble(self, arrays: dict[int, HeldArray]) -> TrainState[jax.Array]:
        homes, tree = jax.tree.flatten(self.homes)
        positions: TrainState[int] = jax.tree.unflatten(tree, range(len(homes)))
        positions = positions._replace(optimizer=jax.tree.leaves(positions.optimizer))

        def at_home(position: int) -> jax.Array:
            return move(arrays, position, homes[position])

        if self._buffers is None:
            return jax.tree.map(at_home, positions)
        frozen = self._buffers.pack(arrays, positions.frozen)
        return jax.tree.map(at_home, positions._replace(frozen=[]))._replace(frozen=frozen)

    def arrays_of(self, state: TrainState[jax.Array]) -> TrainState[HeldArray]:
        arrays = jax.tree.map(Home.holding, self.stored, state)
        arrays = arrays._replace(optimizer=jax.tree.unflatten(self.optimizer_tree, arrays.optimizer))
        return arrays._replace(frozen=self._buffers.unpack(state.frozen)) if self._buffers else arrays

    def everywhere(self, leaf: jax.ShapeDtypeStruct) -> Home:
        return home_on(self._mesh, leaf)

    def program(self, function: ArrayFunction, inputs: Sequence[AnyHome], outputs: Sequence[AnyHome]) -> ArrayFunction:
        sources, targets = members_of(inputs), members_of(outputs)  # no home here has bands

        def on_stored(stored: list[jax.Array]) -> list[jax.Array]:
            return list(map(Home.write, targets, function(list(map(Home.read, sources, stored)))))

        return jax.jit(on_stored, out_shardings=[home.sharding for home in targets])


def _homes(
    shapes: chex.ArrayTree, mesh: Mesh, axes: tuple[str, ...], offloaded: bool = False, spared: Mapping[Shape, int] = {}
) -> Any:
    return jax.tree.map(lambda leaf: home_on(mesh, leaf, axes, offloaded, spared=spared.get(leaf.shape)), shapes)
