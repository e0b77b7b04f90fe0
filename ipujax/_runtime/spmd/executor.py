"""The `Executor` that compiles a whole update, pipeline and optimizer, into one program for all devices."""

from collections.abc import Sequence
from functools import cached_property, partial
from math import prod

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.stages import Compiled

from ipujax._compiler.program import StagedProgram, constant_bytes
from ipujax._compiler.tracing.equations import bytes_of, calls_host, shape_of
from ipujax._runtime.batches import OwnRows, as_argument, on_devices
from ipujax._runtime.devices import Spread, bytes_in, false_and_true
from ipujax._runtime.executable import Executable, compiler_options
from ipujax._runtime.protocol import BatchLeaves, CompiledMemory, Transfers, WaitingBytes
from ipujax._runtime.records import size_in_bytes
from ipujax._runtime.spmd.pipeline import BATCH_SPEC, Pipeline
from ipujax._runtime.spmd.storage import SpmdStorage, make_mesh
from ipujax._runtime.spmd.ticks import LockStep
from ipujax._runtime.state.arrays import Placement, StateArray
from ipujax._runtime.state.figures import Report
from ipujax._runtime.state.outline import StateOutline
from ipujax._runtime.state.train_state import TrainState
from ipujax._runtime.state.update_rule import Arrays, BatchOutcome, State
from ipujax._runtime.stopwatch import Stopwatch
from ipujax.schedules._tasks import Link

Shapes = list[jax.ShapeDtypeStruct]


class SpmdExecutor:
    """The `Executor` under which all devices run one program, as IPUs do, so an update costs the host a single call.

    The price is that every device allocates what the fullest needs, and waits at each tick for the slowest.
    """

    def __init__(self, program: StagedProgram, pacing: LockStep, outline: StateOutline, spread: Spread) -> None:
        self.program, self.pacing, self._rule = program, pacing, outline.rule
        self.pipeline = Pipeline(program, pacing, spread.replicas, outline.rule.reduction)
        self.batching = self.pipeline.batching
        self.mesh = make_mesh(spread, pacing.schedule.devices)
        self.devices = self.mesh.devices
        self.storage = SpmdStorage(outline, self.mesh, spread, self.pipeline.frozen, program.traced.banding.weights)
        # Frozen weights go in as an argument of their own, since everything else is donated.
        self._changing = self.storage.stored._replace(frozen=[])
        self._whole = NamedSharding(self.mesh, jax.P())
        self._donates = True
        self._options = compiler_options(program, self.devices, by_layer=pacing.by_layer)
        self._updates: dict[int, Executable] = {}
        self._batch_shapes: dict[int, Shapes] = {}

    def compile(self, updates: int = 1) -> None:
        self.compiled(updates)

    def upload(self, batches: Sequence[BatchLeaves]) -> Arrays:
        shapes = self.batch_shapes(len(batches))
        return [on_devices(rows, own.sharding) for rows, own in zip(_reshaped(batches, shapes), shapes, strict=True)]

    def update(
        self,
        state: State,
        batches: Sequence[BatchLeaves],
        armed: bool,
        stopwatch: Stopwatch | None = None,
        uploaded: Arrays | None = None,
    ) -> tuple[State, Report]:
        rows = uploaded or to_devices(batches, self.batch_shapes(len(batches)))
        handed = stopwatch.now() if stopwatch else 0
        new, report = self._updating(len(batches)).call(
            state._replace(frozen=[]), state.frozen, rows, self._flags[armed]
        )
        if stopwatch:
            stopwatch.watch(0, None, handed, report.trapped)
        if not self._donates:
            jax.block_until_ready((new, report))
        return new._replace(frozen=state.frozen), report

    def gradients(self, state: State, batch: BatchLeaves) -> list[StateArray]:
        stored = self._gradients.call(state, to_devices([batch], self.batch_shapes()))
        return list(map(Placement.holding, self.storage.stored.weights, stored))

    def forward(self, state: State, batch: BatchLeaves, used: int) -> tuple[chex.ArrayTree, Arrays]:
        return self._forward.call(state, to_devices([batch], self.batch_shapes()), np.int32(used))

    def count_buffers(self, updates: int = 1) -> list[dict[str, int]]:
        pipeline, placements = self.pipeline, self.storage.stored
        working = pipeline.weights.buffers if pipeline.schedule.devices > 1 else ()
        counted = {
            "weights": bytes_in((placements.weights, placements.frozen)) + bytes_of(working),
            # A single tick carries nothing to a next one, so its gradients are scratch.
            "gradients": bytes_of(pipeline.gradients.buffers) if len(self.pacing.ticks) > 1 else 0,
            "optimizer": bytes_in(placements.optimizer),
            "ema": bytes_in(placements.ema),
            "state": bytes_in((placements.variables, placements.scale, placements.ema_rate)),
            "stash": pipeline.links.stash_bytes,
            "messages": pipeline.links.message_bytes,
            "batch": bytes_of(self.batch_shapes(updates)) // pipeline.replicas,
        }
        if constants := constant_bytes(self.program.phases.values()):
            counted["constants"] = constants
        return [counted] * pipeline.schedule.devices

    def transfers(self) -> list[Transfers]:
        offloaded = bytes_in(self.storage.stored, offloaded=True) * self.program.traced.training
        return [Transfers(offloaded, offloaded)] * self.pacing.schedule.devices

    def link_bytes(self) -> dict[Link, int]:
        return {
            link: bytes_of(map(shape_of, self.program.phases[link.source].stores[link]))
            for link in self.pipeline.links.records
        }

    def waiting_bytes(self, stage: int) -> WaitingBytes:
        links = self.pipeline.links
        sizes = {link: size_in_bytes(links.needs(link)) for link in links.records if link.target.stage == stage}
        stash = sum(size for link, size in sizes.items() if link.is_stash)
        return WaitingBytes(stash, messages=sum(sizes.values()) - stash)

    def compiled_memory(self, updates: int = 1, only_local: bool = False) -> list[CompiledMemory]:
        sizes = self.compiled(updates).memory_analysis()
        assert sizes is not None
        passed = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        passed += constant_bytes(self.program.phases.values()) + self._unread_bytes(updates)
        peak, offloaded = passed + sizes.temp_size_in_bytes, bytes_in(self.storage.stored, offloaded=True)
        # XLA's CPU backend counts host arrays among the ordinary arguments.
        on_device = peak if sizes.host_argument_size_in_bytes else peak - offloaded
        return [CompiledMemory(peak, sizes.temp_size_in_bytes, offloaded, on_device)] * self.pacing.schedule.devices

    def batch_shapes(self, updates: int = 1) -> Shapes:
        """Several updates' batches are stacked along a new first axis."""
        if updates not in self._batch_shapes:
            stacked = [updates] if updates > 1 else []
            lead = (*stacked, self.pacing.schedule.micro_batches, self.pipeline.replicas)
            sharding = NamedSharding(self.mesh, jax.P(*[None] * len(stacked), *BATCH_SPEC))
            self._batch_shapes[updates] = [
                jax.ShapeDtypeStruct((*lead, *leaf.shape), leaf.dtype, sharding=sharding)
                for leaf in self.program.traced.shapes.batch
            ]
        return self._batch_shapes[updates]

    def compiled(self, updates: int = 1) -> Compiled:
        """The main program: so many updates or, with no backward phases, the forward pass."""
        return (self._updating(updates) if self.program.traced.training else self._forward).compiled

    def _updating(self, updates: int) -> Executable:
        if updates not in self._updates:
            self._updates[updates] = self.trace_update(updates).compile()
        return self._updates[updates]

    def trace_update(self, updates: int = 1) -> Executable:
        outputs = (jax.tree.map(lambda placement: placement.sharding, self._changing), self._whole)
        function = self._update if updates == 1 else self._several_updates
        trace = partial(Executable, function, self._arguments(updates), outputs, self._options)
        if calls_host((update := trace(donates=True)).traced.jaxpr.eqns):  # if it raised, donated weights would be gone
            self._donates, update = False, trace()
        return update

    def _arguments(self, updates: int) -> tuple[chex.ArrayTree, ...]:
        """The shapes that the main program takes."""
        state = self._state_shapes()
        if not self.program.traced.training:
            return state, self.batch_shapes(), self._scalar(jnp.int32)
        return state._replace(frozen=[]), state.frozen, self.batch_shapes(updates), self._scalar(bool)

    def _unread_bytes(self, updates: int) -> int:
        """Arguments that the program never reads are on the device, but not in the compiler's figures.

        `keep_unused=True` would put them there, but JAX 0.12 never frees a program that was compiled with it.
        """

        def if_unread(leaf: jax.ShapeDtypeStruct, sharding: jax.sharding.Sharding | None) -> int:
            return prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize if sharding is None else 0

        shardings, _ = self.compiled(updates).input_shardings
        return sum(jax.tree.leaves(jax.tree.map(if_unread, self._arguments(updates), shardings)))

    def _scalar(self, dtype: type) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((), dtype, sharding=self._whole)

    def _state_shapes(self) -> TrainState[jax.ShapeDtypeStruct]:
        return jax.tree.map(lambda placement: placement.stored, self.storage.stored)

    @cached_property
    def _flags(self) -> Arrays:
        return false_and_true(self.storage)

    @cached_property
    def _gradients(self) -> Executable:
        def gradients(state: State, batch: Arrays) -> Arrays:
            outcome = self.pipeline(self.mesh, state, batch, self._rule.scale_of(state))
            return self._rule.true_gradients(state, outcome.gradients)

        outputs = [placement.sharding for placement in self.storage.stored.weights]
        return Executable(gradients, (self._state_shapes(), self.batch_shapes()), outputs, self._options).compile()

    @cached_property
    def _forward(self) -> Executable:
        def forward(state: State, batch: Arrays, used: jax.Array) -> tuple[chex.ArrayTree, Arrays]:
            results = self.pipeline(self.mesh, state, batch, jnp.float32(1)).results
            return results, self.program.skip_counters(state.variables, used)

        return Executable(forward, self._arguments(1), self._whole, self._options).compile()

    def _several_updates(
        self, stored: State, frozen: Arrays, batches: Arrays, armed: jax.Array
    ) -> tuple[State, Report]:
        def update(carry: tuple[State, jax.Array], batch: Arrays) -> tuple[tuple[State, jax.Array], Report]:
            state, halted = carry
            state, report = self._update(state, frozen, batch, armed, halted)
            return (state, report.trapped), report

        (stored, _), reports = jax.lax.scan(update, (stored, jnp.asarray(False)), batches)
        return stored, reports

    def _update(
        self, stored: State, frozen: Arrays, batch: Arrays, armed: jax.Array, halted: jax.Array | bool = False
    ) -> tuple[State, Report]:
        old, placements = jax.tree.map(Placement.read, self._changing, stored), self._changing.weights
        old = old._replace(optimizer=jax.tree.unflatten(self.storage.optimizer_tree, old.optimizer))

        def run_batch(weights: Arrays) -> BatchOutcome:
            shares = stored.weights if weights is old.weights else list(map(Placement.write, placements, weights))
            state = stored._replace(weights=shares, frozen=frozen)
            outcome = self.pipeline(self.mesh, state, batch, self._rule.scale_of(stored))
            return outcome._replace(gradients=list(map(Placement.read, placements, outcome.gradients)))

        new, report = self._rule.apply(old, self.program, run_batch, armed, jnp.asarray(halted))
        new = new._replace(optimizer=jax.tree.leaves(new.optimizer))
        return jax.tree.map(Placement.write, self._changing, new), report


def to_devices(batches: Sequence[BatchLeaves], shapes: Shapes) -> list[jax.Array | np.ndarray]:
    return [as_argument(rows, own.sharding) for rows, own in zip(_reshaped(batches, shapes), shapes, strict=True)]


def _reshaped(batches: Sequence[BatchLeaves], shapes: Shapes) -> list[jax.Array | np.ndarray]:
    leaves = batches[0] if len(batches) == 1 else map(_stack, *batches)
    return [leaf.reshape(own.shape) for leaf, own in zip(leaves, shapes, strict=True)]


def _stack(*leaves: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    if all(isinstance(leaf, np.ndarray) for leaf in leaves):
        return np.stack(leaves, out=OwnRows.empty((len(leaves), *leaves[0].shape), leaves[0].dtype))
    return jnp.stack(leaves)
