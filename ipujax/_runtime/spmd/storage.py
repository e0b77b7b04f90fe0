"""Where the training state lives between updates.

Weights and optimizer state are ordinary arrays split evenly over the stage axis, whichever stage uses
them, so that Optax sees the real pytree and global norms, masks and LAMB come out right.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from typing import cast

import chex
import jax
from jax.sharding import Mesh

from ipujax._compiler.stacks.bands import Banding
from ipujax._runtime.devices import REPLICA, STAGE, Spread, choose_devices, placement_on
from ipujax._runtime.spmd.frozen import FrozenBuffers
from ipujax._runtime.spmd.packing import Packing
from ipujax._runtime.state.arrays import Placement, StateArray
from ipujax._runtime.state.banded import AnyPlacement, members_of
from ipujax._runtime.state.outline import StateOutline
from ipujax._runtime.state.store import ArrayFunction, move
from ipujax._runtime.state.train_state import TrainState

_NO_BANDS = Banding(0)


def make_mesh(spread: Spread, depth: int) -> Mesh:
    return Mesh(choose_devices(spread, depth), (REPLICA, STAGE))


class SpmdStorage:
    """The `Storage` of the lock-step executor.

    Args:
        frozen: How the frozen weights are packed. Until a program says, they are split like the others.
        banding: That of the trainable weights.

    Attributes:
        stored: The placements of an assembled state. Its frozen weights may be packed in buffers. Its optimizer state
            is a flat list, since taking NNX's trees apart would be a fifth of a short update's time.
    """

    def __init__(
        self,
        outline: StateOutline,
        mesh: Mesh,
        spread: Spread,
        frozen: Packing | None = None,
        banding: Banding = _NO_BANDS,
    ) -> None:
        shapes = outline.shapes
        # Only bands bear on an array's placement, so without them the optimizer need not be traced.
        followed = iter(outline.followed_weights if banding.bands else ())

        def place(tree: chex.ArrayTree, weights: Iterator[int | None], name: str) -> chex.ArrayTree:
            axes = (STAGE, REPLICA) if name in spread.sharded else (STAGE,)

            def one(leaf: jax.ShapeDtypeStruct) -> Placement:
                bands = outline.bands_like(leaf, next(weights, None), banding)
                return placement_on(mesh, leaf, axes, name in spread.offload, spared=bands.axis if bands else None)

            return jax.tree.map(one, tree)

        placements: TrainState[Placement] = jax.tree.map(partial(placement_on, mesh), shapes)._replace(
            weights=place(shapes.weights, count(), "weights"),
            frozen=place(shapes.frozen, iter(()), "weights"),
            optimizer=place(shapes.optimizer, followed, "optimizer"),
            ema=place(shapes.ema, followed, "ema"),
        )
        self._buffers = FrozenBuffers(frozen, mesh) if frozen and frozen.devices > 1 and shapes.frozen else None
        optimizer, self.optimizer_tree = jax.tree.flatten(placements.optimizer)
        frozen_placements = self._buffers.placements if self._buffers else placements.frozen
        self.stored = placements._replace(frozen=frozen_placements, optimizer=optimizer)
        self.placements = cast(TrainState[AnyPlacement], placements)
        self._mesh = mesh
        self._identity = mesh, spread, self._buffers, {i: own.axis for i, own in banding.bands.items()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SpmdStorage) and self._identity == other._identity

    def assemble(self, arrays: dict[int, StateArray]) -> TrainState[jax.Array]:
        placements, tree = jax.tree.flatten(self.placements)
        positions: TrainState[int] = jax.tree.unflatten(tree, range(len(placements)))
        positions = positions._replace(optimizer=jax.tree.leaves(positions.optimizer))

        def put_in_place(position: int) -> jax.Array:
            return move(arrays, position, placements[position])

        if self._buffers is None:
            return jax.tree.map(put_in_place, positions)
        frozen = self._buffers.pack(arrays, positions.frozen)
        return jax.tree.map(put_in_place, positions._replace(frozen=[]))._replace(frozen=frozen)

    def arrays_of(self, state: TrainState[jax.Array]) -> TrainState[StateArray]:
        arrays = jax.tree.map(Placement.holding, self.stored, state)
        arrays = arrays._replace(optimizer=jax.tree.unflatten(self.optimizer_tree, arrays.optimizer))
        return arrays._replace(frozen=self._buffers.unpack(state.frozen)) if self._buffers else arrays

    def everywhere(self, leaf: jax.ShapeDtypeStruct) -> Placement:
        return placement_on(self._mesh, leaf)

    def program(
        self, function: ArrayFunction, inputs: Sequence[AnyPlacement], outputs: Sequence[AnyPlacement]
    ) -> ArrayFunction:
        sources, targets = members_of(inputs), members_of(outputs)  # no placement here has bands

        def on_stored(stored: list[jax.Array]) -> list[jax.Array]:
            return list(map(Placement.write, targets, function(list(map(Placement.read, sources, stored)))))

        return jax.jit(on_stored, out_shardings=[placement.sharding for placement in targets])
