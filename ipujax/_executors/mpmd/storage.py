"""Where the training state lives between updates: each array once, unpadded, on the device that uses it."""

from collections.abc import Callable, Iterable, Sequence

import chex
import jax
import jax.numpy as jnp
import numpy as np

from ipujax._executors.mpmd.columns import Arrays, Columns
from ipujax._executors.mpmd.flow import Flow
from ipujax._executors.mpmd.pieces import SMALL
from ipujax._executors.protocol import Spread
from ipujax._graph.equations import trace
from ipujax._graph.staged import StagedProgram
from ipujax._graph.traced import Input, Role
from ipujax._state.arrays import HeldArray, Home
from ipujax._state.outline import StateOutline
from ipujax._state.store import move
from ipujax._state.train_state import TrainState


class MpmdStorage:
    """The `Storage` of this executor.

    An array of the model lives on the device of the first stage that uses it. The optimizer's state and the average
    live with their weights. Counters and random keys are on every device, which can each advance them exactly.
    """

    def __init__(
        self, outline: StateOutline, program: StagedProgram, mapping: Sequence[int], devices: np.ndarray, spread: Spread
    ) -> None:
        self.columns, shapes = Columns(devices), outline.shapes
        found, last = _owners(program, mapping), mapping[-1]
        weights, frozen, variables = (
            [found[Input(role, position)] for position in range(len(own))]
            for role, own in zip((Role.WEIGHT, Role.FROZEN, Role.FIXED), shapes.model, strict=True)
        )

        def homes(tree: object, owners: Iterable[int] = (), name: str | None = None) -> chex.ArrayTree:
            sharded, offloaded = bool(name) and spread.shard_optimizer_state, name in spread.offload
            each = iter(owners)

            def home(leaf: jax.ShapeDtypeStruct) -> Home:
                owner = next(each, last)
                if _is_counter(leaf):
                    return self.columns.home(None, leaf)
                return self.columns.home(owner, leaf, sharded, offloaded)

            return jax.tree.map(home, tree)

        followed = [last if position is None else weights[position] for position in outline.followed_weights]
        self.homes: TrainState[Home] = TrainState(
            weights=homes(shapes.weights, weights),
            frozen=homes(shapes.frozen, frozen),
            model_state=homes(shapes.model_state, variables),
            random=homes(shapes.random),
            optimizer=homes(shapes.optimizer, followed, "optimizer"),
            ema=shapes.ema and homes(shapes.ema)._replace(average=homes(shapes.ema.average, weights, "ema")),
            scale=homes(shapes.scale),
            updates=homes(shapes.updates),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MpmdStorage) and jax.tree.leaves(self.homes) == jax.tree.leaves(other.homes)

    def assemble(self, arrays: dict[int, HeldArray]) -> TrainState[jax.Array]:
        homes, tree = jax.tree.flatten(self.homes)
        return jax.tree.unflatten(tree, [move(arrays, position, home) for position, home in enumerate(homes)])

    def arrays_of(self, state: TrainState[jax.Array]) -> TrainState[HeldArray]:
        return jax.tree.map(Home.holding, self.homes, state)

    def everywhere(self, leaf: jax.ShapeDtypeStruct) -> Home:
        return self.columns.home(None, leaf)

    def program(
        self, function: Callable[[Arrays], Arrays], inputs: Sequence[Home], outputs: Sequence[Home]
    ) -> Callable[[Arrays], Arrays]:
        flat = trace(lambda *arrays: function(list(arrays)), [home.true_shape for home in inputs], final=True)
        flow = Flow(self.columns, flat, inputs, outputs, options={})
        return lambda arrays: flow(list(arrays))


def _is_counter(leaf: jax.ShapeDtypeStruct) -> bool:
    return leaf.size <= SMALL and jnp.issubdtype(leaf.dtype, jnp.integer)


def _owners(program: StagedProgram, mapping: Sequence[int]) -> dict[Input, int]:
    """The device of each array of the model. Variables of every role count as FIXED here.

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
