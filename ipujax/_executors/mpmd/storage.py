"""Where the training state lives between updates: each array once, unpadded, on the device that uses it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from ipujax._executors.mpmd.columns import Arrays, Columns
from ipujax._executors.mpmd.flow import Flow
from ipujax._executors.mpmd.pieces import SMALL
from ipujax._executors.mpmd.splits import split_as_annotated, split_by_rule
from ipujax._executors.spread import Spread
from ipujax._graph.bands import Bands
from ipujax._graph.flattening import trace
from ipujax._graph.meshes import Split
from ipujax._graph.staged import StagedProgram
from ipujax._graph.traced import Input, Role
from ipujax._state.arrays import HeldArray, Home, Shape
from ipujax._state.banded import AnyHome, BandedHome, regrouped
from ipujax._state.outline import StateOutline
from ipujax._state.store import move
from ipujax._state.train_state import TrainState
from ipujax.optim._trees import widen

_ROLES = Role.WEIGHT, Role.FROZEN, Role.FIXED


class Place(NamedTuple):
    """Where an array of the model goes. There is an owner for each band."""

    owners: list[int]
    bands: Bands | None = None
    shape: Shape | None = None
    split: Split = ()


class MpmdStorage:
    """The `Storage` of this executor.

    An array of the model lives on the device of the first stage that uses it, and so does each band of a stacked
    one. The optimizer's state and the average live with their weights. Counters and random keys are on every device,
    which can each advance them exactly.
    """

    def __init__(
        self, outline: StateOutline, program: StagedProgram, mapping: Sequence[int], devices: np.ndarray, spread: Spread
    ) -> None:
        self.columns, shapes, last = Columns(devices, dict(spread.stage_mesh)), outline.shapes, mapping[-1]
        found, by_rule = _owners(program, mapping), not outline.annotated_axes
        weights, frozen, variables = (
            [
                Place(
                    [found[Input(role, member)] for member in banding.members[position]],
                    banding.bands.get(position),
                    leaf.shape,
                    self._split(leaf, annotation, banding.bands.get(position), by_rule),
                )
                for position, (leaf, annotation) in enumerate(zip(leaves, annotations, strict=True))
            ]
            for role, leaves, annotations, banding in zip(
                _ROLES, shapes.model, outline.annotations, program.traced.banding, strict=True
            )
        )

        def homes(tree: object, places: Iterable[Place | None] = (), name: str | None = None) -> chex.ArrayTree:
            sharded, offloaded = bool(name) and spread.shard_optimizer_state, name in spread.offload
            each = iter(places)
            return jax.tree.map(
                lambda leaf: self._home(leaf, next(each, None) or Place([last]), sharded, offloaded), tree
            )

        followed = [None if position is None else weights[position] for position in outline.followed_weights]
        self.homes: TrainState[AnyHome] = TrainState(
            weights=homes(shapes.weights, weights),
            frozen=homes(shapes.frozen, frozen),
            model_state=homes(shapes.model_state, variables),
            random=homes(shapes.random),
            optimizer=homes(shapes.optimizer, followed, "optimizer"),
            ema=shapes.ema and homes(shapes.ema)._replace(average=homes(shapes.ema.average, weights, "ema")),
            scale=homes(shapes.scale),
            updates=homes(shapes.updates),
            ema_rate=homes(shapes.ema_rate),
        )
        self.gradient_homes: list[AnyHome] = homes(jax.eval_shape(widen, shapes.weights), weights)

    def _split(self, leaf: jax.ShapeDtypeStruct, annotation: Split, bands: Bands | None, by_rule: bool) -> Split:
        if by_rule:
            return split_by_rule(leaf.shape, self.columns.stage_mesh, bands.axis if bands else None)
        return split_as_annotated(annotation, self.columns.stage_mesh)

    def _home(self, leaf: jax.ShapeDtypeStruct, place: Place, sharded: bool, offloaded: bool) -> AnyHome:
        """An array of another shape than its weight's, such as a factored moment, follows that as far as it can."""
        if _is_counter(leaf):
            return self.columns.home(None, leaf)
        split, bands = place.split if leaf.shape == place.shape else self.columns.split_by_rule(leaf), place.bands
        if bands is None or leaf.shape[: bands.axis + 1] != (place.shape or ())[: bands.axis + 1]:
            return self.columns.home(place.owners[0], leaf, split, sharded, offloaded)
        members = [
            self.columns.home(owner, window.shape_in(leaf), split, sharded, offloaded, bands.axis)
            for owner, window in zip(place.owners, bands.windows, strict=True)
        ]
        return BandedHome(bands, tuple(members))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MpmdStorage) and jax.tree.leaves(self.homes) == jax.tree.leaves(other.homes)

    def assemble(self, arrays: dict[int, HeldArray]) -> TrainState[jax.Array]:
        homes, tree = jax.tree.flatten(self.homes)
        return jax.tree.unflatten(tree, [move(arrays, position, home) for position, home in enumerate(homes)])

    def arrays_of(self, state: TrainState[jax.Array]) -> TrainState[HeldArray]:
        return jax.tree.map(lambda home, stored: home.holding(stored), self.homes, state)

    def everywhere(self, leaf: jax.ShapeDtypeStruct) -> Home:
        return self.columns.home(None, leaf)

    def program(
        self, function: Callable[[Arrays], Arrays], inputs: Sequence[AnyHome], outputs: Sequence[AnyHome]
    ) -> Callable[[Arrays], Arrays]:
        flat = trace(lambda *arrays: function(list(arrays)), [home.true_shape for home in inputs], final=True)
        flow = Flow(self.columns, flat, inputs, outputs, options={})
        return lambda arrays: regrouped(outputs, flow(jax.tree.leaves(arrays)))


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
            readers[Input(Role.FIXED if role in (Role.RUNNING, Role.CLOCK) else role, position)] = mapping[phase.stage]
        changed = [*(Input(Role.WEIGHT, i) for i in code.gradients), *(Input(Role.FIXED, i) for i in code.writes)]
        changers |= dict.fromkeys(changed, mapping[phase.stage])
    owners, filled = readers | changers, dict.fromkeys(mapping, 0)
    for source in sorted(sizes, key=lambda source: source not in owners):
        filled[owners.setdefault(source, min(filled, key=filled.__getitem__))] += sizes[source]
    return owners
