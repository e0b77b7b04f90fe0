"""Where the training state lives between updates: each array once, unpadded, on the device that uses it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from ipujax._compiler.program import StagedProgram
from ipujax._compiler.stacks.bands import Bands
from ipujax._compiler.traced import Input, Role
from ipujax._compiler.tracing.flattening import trace
from ipujax._runtime.devices import Spread
from ipujax._runtime.mpmd.distributed import DistributedFunction
from ipujax._runtime.mpmd.pieces import SMALL
from ipujax._runtime.mpmd.submeshes import Submeshes, split_as_annotated, split_by_rule
from ipujax._runtime.state.arrays import Placement, Shape, StateArray
from ipujax._runtime.state.banded import AnyPlacement, BandedPlacement, regrouped
from ipujax._runtime.state.outline import StateOutline
from ipujax._runtime.state.store import move
from ipujax._runtime.state.train_state import TrainState
from ipujax._runtime.state.update_rule import Arrays
from ipujax._util.arrays import MeshAxes
from ipujax.optim._trees import widen

_ROLES = Role.WEIGHT, Role.FROZEN, Role.FIXED
_LEAST_PARTS = 8


class Wish(NamedTuple):
    """Where an array should go, and how it should be split. There is an owner for each band."""

    owners: list[int]
    bands: Bands | None = None
    shape: Shape | None = None
    split: MeshAxes = ()


class MpmdStorage:
    """The `Storage` that keeps each array once, on the device that uses it.

    An array of the model lives on the device of the first stage that uses it, and so does each band of a stacked
    one. The optimizer's state and the average live with their weights. Counters and random keys are on every device,
    which can each advance them exactly.

    Attributes:
        parts: Into how many a device's share of an update is divided, at least. That limits the room that
            it takes to fetch arrays from the host, or to add up the replicas' totals.
    """

    def __init__(
        self, outline: StateOutline, program: StagedProgram, mapping: Sequence[int], devices: np.ndarray, spread: Spread
    ) -> None:
        self.submeshes, shapes, last = Submeshes(devices, dict(spread.stage_mesh)), outline.shapes, mapping[-1]
        found, by_rule, banding = _owners(program, mapping), not outline.annotated_axes, program.traced.banding
        weights, frozen, variables = (
            [
                Wish(
                    [found[Input(role, member)] for member in own.members[position]],
                    own.bands.get(position),
                    leaf.shape,
                    self._split(leaf, annotation, own.bands.get(position), by_rule),
                )
                for position, (leaf, annotation) in enumerate(zip(leaves, annotations, strict=True))
            ]
            for role, leaves, annotations, own in zip(_ROLES, shapes.model, outline.annotations, banding, strict=True)
        )

        def place(tree: object, wishes: Iterable[Wish | None] = (), name: str | None = None) -> chex.ArrayTree:
            sharded, offloaded = name in spread.sharded, name in spread.offload
            each = iter(wishes)
            return jax.tree.map(
                lambda leaf: self._place(leaf, next(each, None) or Wish([last]), sharded, offloaded), tree
            )

        def beside(leaf: jax.ShapeDtypeStruct, weight: int | None) -> Wish | None:
            bands = outline.bands_like(leaf, weight, banding.weights)
            return None if weight is None else weights[weight]._replace(bands=bands)

        followed = map(beside, jax.tree.leaves((shapes.optimizer, shapes.ema)), outline.followed_weights)
        self.placements: TrainState[AnyPlacement] = TrainState(
            weights=place(shapes.weights, weights, "weights"),
            frozen=place(shapes.frozen, frozen, "weights"),
            model_state=place(shapes.model_state, variables),
            random=place(shapes.random),
            optimizer=place(shapes.optimizer, followed, "optimizer"),
            ema=place(shapes.ema, followed, "ema"),
            scale=place(shapes.scale),
            updates=place(shapes.updates),
            ema_rate=place(shapes.ema_rate),
        )
        self.gradient_placements: list[AnyPlacement] = place(jax.eval_shape(widen, shapes.weights), weights, "weights")
        self.offloads_stash = "stash" in spread.offload
        self.streams_weights = spread.moves_weights
        # Two parts are on the device at a time, with their moments. They should need no more than a stage does.
        needs_room = spread.replicas > 1 or not set(spread.offload) <= {"stash"}
        self.parts = max(_LEAST_PARTS, 2 * max(Counter(mapping).values())) if needs_room else 1

    def _split(self, leaf: jax.ShapeDtypeStruct, annotation: MeshAxes, bands: Bands | None, by_rule: bool) -> MeshAxes:
        if by_rule:
            return split_by_rule(leaf.shape, self.submeshes.stage_mesh, bands.axis if bands else None)
        return split_as_annotated(annotation, self.submeshes.stage_mesh)

    def _place(self, leaf: jax.ShapeDtypeStruct, wish: Wish, sharded: bool, offloaded: bool) -> AnyPlacement:
        """An array of another shape than its weight's, such as a factored moment, follows that as far as it can."""
        if _is_counter(leaf):
            return self.submeshes.placement(None, leaf)
        split = wish.split if leaf.shape == wish.shape else self.submeshes.split_by_rule(leaf)
        if (bands := wish.bands) is None:
            return self.submeshes.placement(wish.owners[0], leaf, split, sharded, offloaded)
        members = [
            self.submeshes.placement(owner, window.shape_in(leaf), split, sharded, offloaded, bands.axis)
            for owner, window in zip(wish.owners, bands.windows, strict=True)
        ]
        return BandedPlacement(bands, tuple(members))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MpmdStorage) and jax.tree.leaves(self.placements) == jax.tree.leaves(other.placements)

    def assemble(self, arrays: dict[int, StateArray]) -> TrainState[jax.Array]:
        placements, tree = jax.tree.flatten(self.placements)
        return jax.tree.unflatten(tree, [move(arrays, position, own) for position, own in enumerate(placements)])

    def arrays_of(self, state: TrainState[jax.Array]) -> TrainState[StateArray]:
        return jax.tree.map(lambda placement, stored: placement.holding(stored), self.placements, state)

    def everywhere(self, leaf: jax.ShapeDtypeStruct) -> Placement:
        return self.submeshes.placement(None, leaf)

    def program(
        self, function: Callable[[Arrays], Arrays], inputs: Sequence[AnyPlacement], outputs: Sequence[AnyPlacement]
    ) -> Callable[[Arrays], Arrays]:
        flat = trace(lambda *arrays: function(list(arrays)), [placement.true_shape for placement in inputs], final=True)
        distributed = DistributedFunction(self.submeshes, flat, inputs, outputs, {}, self.parts)
        return lambda arrays: regrouped(outputs, distributed(jax.tree.leaves(arrays)))


def _is_counter(leaf: jax.ShapeDtypeStruct) -> bool:
    return leaf.size <= SMALL and jnp.issubdtype(leaf.dtype, jnp.integer)


def _owners(program: StagedProgram, mapping: Sequence[int]) -> dict[Input, int]:
    """The device of each array or band of the model. Variables of every role count as FIXED here.

    It is that of the first stage that changes the array, or else reads it. What no stage uses goes to the emptiest.
    """
    shapes = program.traced.shapes
    leaves = {Role.WEIGHT: shapes.weights, Role.FROZEN: shapes.frozen, Role.FIXED: shapes.state}
    sizes = {Input(role, i): leaf.size for role, own in leaves.items() for i, leaf in enumerate(own)}
    readers: dict[Input, int] = {}
    changers: dict[Input, int] = {}
    for phase, code in sorted(program.phases.items(), key=lambda item: -item[0].stage):
        for role, position in code.inputs.values():
            group = Role.FIXED if role in (Role.RUNNING, Role.COUNTER) else role
            readers[Input(group, position)] = mapping[phase.stage]
        changed = [*(Input(Role.WEIGHT, i) for i in code.gradients), *(Input(Role.FIXED, i) for i in code.writes)]
        changers |= dict.fromkeys(changed, mapping[phase.stage])
    owners, filled = readers | changers, dict.fromkeys(mapping, 0)
    for source in sorted(sizes, key=lambda source: source not in owners):
        filled[owners.setdefault(source, min(filled, key=filled.__getitem__))] += sizes[source]
    return owners
