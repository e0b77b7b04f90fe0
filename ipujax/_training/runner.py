"""Runs batches on a trainer's state, with an executor for each shape of batch."""

import gc
import itertools
import signal
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax

from ipujax._planning.layout import Layout, executor_of, known_stages, mapping_for, per_replica, spread_of
from ipujax._planning.memory import Verdict, require_fit
from ipujax._planning.plan import make_plan
from ipujax._planning.planner import Planner
from ipujax._planning.profiling.profile import make_profile
from ipujax._planning.reports.plan import Plan
from ipujax._planning.reports.profile import Profile
from ipujax._runtime.batches import NextUpload, Staging, gathered_batch
from ipujax._runtime.devices import Spread, available_devices, only_compiles
from ipujax._runtime.executors import first_storage, require_suitable
from ipujax._runtime.protocol import BatchLeaves, Executor
from ipujax._runtime.replay import describe, find_fault
from ipujax._runtime.state.arrays import StateArray
from ipujax._runtime.state.figures import Report
from ipujax._runtime.state.hyperparameters import Hyperparameters
from ipujax._runtime.state.store import StateStore, Storage
from ipujax._runtime.state.update_rule import State
from ipujax._training.batch import Batch
from ipujax._training.computation import Computation
from ipujax._training.functions import UserFunction
from ipujax._util.devices import pausing_collection, share_of_maps_in_use
from ipujax._util.hosts import in_any_process
from ipujax._util.key_orders import KeyOrders
from ipujax._util.signals import deferring

_MOST_EXECUTORS = 24  # for training, and as many for forward passes


def storage_for(computation: Computation, layout: Layout) -> Storage:
    """Where a new trainer's state goes. It refuses a layout that does not suit the trainer."""
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be an ipujax.Layout, such as Layout(replicas=2); got {layout!r}.")
    per_replica(layout, computation.rule.micro_batches)
    if "ema" in layout.offload and computation.rule.ema is None:
        raise ValueError("The layout offloads 'ema', but there is none. Pass Trainer(ema=0.999), or drop it.")
    if not computation.trains and "stash" in layout.offload:
        raise ValueError("The layout offloads 'stash', but only training has one. Pass an optimizer, or drop it.")
    if not computation.trains and ("optimizer" in layout.offload or layout.shard_optimizer_state):
        raise ValueError(
            "The layout shards or offloads optimizer state, but there is none. Pass an optimizer, or drop it."
        )
    require_suitable(executor_of(layout), computation.outline)
    stages = known_stages(layout)
    devices = None if stages is None else max(mapping_for(layout, stages)) + 1
    spread, annotated = spread_of(layout), computation.outline.annotated_axes
    available_devices(spread, devices or 1)
    if spread.stage_mesh and annotated and dict(spread.stage_mesh).keys().isdisjoint(annotated):
        warnings.warn(
            f"The model's annotations name {', '.join(map(repr, annotated))}, but stage_mesh is {layout.stage_mesh}, "
            f"so no weight is split. Use the same names, as in stage_mesh={{{annotated[0]!r}: {spread.mesh_size}}}.",
            stacklevel=4,
        )
    return first_storage(computation.outline, spread, devices)


class Purpose(NamedTuple):
    """What an executor was built for."""

    signature: Hashable  # of the batch
    key_orders: KeyOrders
    matmul_precision: str | None  # JAX's default, which a trace records in each product
    micro_batches: int
    fn: UserFunction | None
    spare: int  # of the micro-batches, which `whole_batch` leaves out


@dataclass
class Built:
    executor: Executor
    last_used: int = 0
    # For each number of updates in one call that has been checked, the bytes that any budget then has to spare.
    ready_for: dict[int, int | None] = field(default_factory=dict)


class Runner:
    """Runs a `Computation` on a `StateStore` under one `Layout`.

    Programs are compiled for fixed shapes, so it builds an executor for each shape of batch, and keeps those that were
    used last. All must agree on where the state lies, or it would move between calls. So one of them is the *leader*:
    the first to train or, until then, the first of any kind. The others are of its kind, and share its storage.

    Attributes:
        batch_rows: The rows of the first batch that training was planned for.
        executor_name: The layout's, with "auto" replaced once the run's first update has settled it.
    """

    def __init__(self, computation: Computation, layout: Layout, store: StateStore) -> None:
        self.computation, self.rule, self.layout, self.store = computation, computation.rule, layout, store
        self.hyperparameters = Hyperparameters(self.rule, store)
        self.batch_rows: int | None = None
        self.next_upload = NextUpload()
        self.executor_name, self._has_trained, self._has_advised = executor_of(layout), False, False
        self._stages, self._staging, self._uses = known_stages(layout) or 1, Staging(), itertools.count()
        self._leader: Executor | None = None
        self._training: dict[Purpose, Built] = {}
        self._forward: dict[Purpose, Built] = {}
        self._checked_device: jax.Device | None = None

    def planner(self, batch: Batch) -> Planner:
        """For an update or, with no optimizer, an evaluation."""
        computation = self.computation
        return computation.planner(batch, self.rule.micro_batches, computation.trains, self.layout.stage_mesh or ())

    def training_executor(self, batch: Batch, is_typical: bool = True) -> Executor:
        """The first typical batch sets `batch_rows`."""
        return self._for_training(batch, is_typical).executor

    def _for_training(self, batch: Batch, is_typical: bool = True) -> Built:
        if (built := self._training.get(purpose := self._purpose(batch))) is None:
            self.computation.require_optimizer()
            with pausing_collection():
                planner, layout = self.planner(batch), replace(self.layout, executor=self.executor_name)
                self._make_room(self._training, purpose)
                built = self._training[purpose] = Built(planner.build(layout))
            self._stages = built.executor.pacing.schedule.stages
        if is_typical:
            self.batch_rows = self.batch_rows or batch.rows
        built.last_used = next(self._uses)
        return built

    def forward_executor(
        self,
        batch: Batch,
        micro_batches: int,
        fn: UserFunction | None = None,
        within_budget: bool = True,
        spare: int = 0,
    ) -> Executor:
        """For the loss and metrics in eval mode or, given `fn`, for its outputs.

        The budget is about updates if the trainer makes any, and otherwise about these forward passes.
        """
        purpose = self._purpose(batch, micro_batches, fn, spare)
        budgeted, leader = not self.computation.trains, self._leader
        if (built := self._forward.get(purpose)) is None:
            axes, present = self.layout.stage_mesh or (), leader.storage if leader else None
            planner = self.computation.planner(batch, micro_batches, False, axes, fn, present, spare)
            layout = replace(self.layout, executor=leader.pacing.executor if leader else self.executor_name)
            self._make_room(self._forward, purpose)
            built = self._forward[purpose] = Built(planner.build(layout, self._stages, budgeted))
            self._leader = leader or built.executor
        if budgeted and within_budget and not built.ready_for:
            self._require_fit(built.executor)
            built.ready_for[1] = None
        built.last_used = next(self._uses)
        return built.executor

    def _purpose(self, batch: Batch, micro_batches: int = 0, fn: UserFunction | None = None, spare: int = 0) -> Purpose:
        key_orders = batch.key_orders if self.computation.adapter.keeps_key_order else ()
        return Purpose(batch.signature, key_orders, jax.default_matmul_precision.value, micro_batches, fn, spare)

    def _make_room(self, known: dict[Purpose, Built], new: Purpose) -> None:
        """Drops the executors that were used longest ago. It keeps fewer if theirs would use up the memory maps."""

        def is_full() -> bool:
            return len(known) >= _MOST_EXECUTORS or in_any_process(share_of_maps_in_use() * (1 + 2 / len(known)) > 1)

        while len(known) > 2 and is_full():
            del known[oldest := min(known, key=lambda purpose: known[purpose].last_used)]
            gc.collect()  # an executor's parts refer to each other
            if oldest.fn == new.fn and not self._has_advised:  # a lambda written in a loop is new each time
                self._has_advised = True
                warnings.warn(
                    f"Batches have come in over {len(known) + 1} shapes, and each is compiled. From now on the oldest "
                    "programs are dropped, and compiled again if need be. Pad the batches to a few lengths.",
                    stacklevel=2,
                )

    def plan(self, batch: Batch) -> Plan:
        """Arrays that have no values yet will be made or loaded where its executor keeps them."""
        if self.computation.trains:
            executor = self.training_executor(batch)
        else:
            executor = self.forward_executor(batch, self.rule.micro_batches, within_budget=False)
        if not only_compiles(executor.devices.flat[0]):
            self._leader = self._leader or executor
            self.store.expect(self._leader.storage)
        return make_plan(executor, self.layout, self.computation.paths_as_read(batch))

    def profile(self, batch: Batch) -> Profile:
        self.require_runnable(batch, spread_of(self.layout))
        self._require_fit(executor := self.training_executor(batch, is_typical=False))
        self.state_for(executor)
        tied = self.computation.paths_as_read(batch)
        return make_profile(self.store, executor, batch.leaves, self.layout, self.planner(batch), tied)

    def _require_fit(self, executor: Executor, updates: int = 1) -> Verdict | None:
        return require_fit(executor, self.layout, self.computation.outline, updates)

    def state_for(self, executor: Executor) -> State:
        """The state, where that executor needs it."""
        if (first := executor.devices.flat[0]) is not self._checked_device:
            self._check_devices(first)
            self._checked_device = first
        return self.store.assembled(executor.storage)

    def require_runnable(self, batch: Batch, spread: Spread) -> None:
        self.computation.require_optimizer()
        self.store.require_values()
        self._check_devices(available_devices(spread, 1)[0])
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in batch.leaves):
            raise TypeError("Timing an update takes a real batch, but this one has only shapes. Pass its arrays.")

    def _check_devices(self, first: jax.Device) -> None:
        if only_compiles(first):
            raise ValueError(
                f"This layout's {first.device_kind} devices only describe a machine, so they serve for plan and "
                "autoplan but cannot run anything. Use with_layout with real devices, or with devices=None."
            )
        if self.layout.devices is None and first not in (default := jax.devices()):
            warnings.warn(
                f"This layout needs more devices than the {len(default)} of JAX's {default[0].platform} backend, so it "
                "runs on the CPU devices that ipujax.configure made. To stay on that backend, use fewer replicas, or "
                "let stages share a device, as in Layout(device_mapping=[0, 0]).",
                stacklevel=2,
            )

    def settle(self, name: str) -> None:
        """Makes "auto" mean that executor from now on, so that a run's rounding does not depend on where it stops."""
        if executor_of(self.layout) == "auto" and name != self.executor_name:
            self.executor_name = name
            self._training = {key: own for key, own in self._training.items() if own.executor.pacing.executor == name}
            if self._leader and self._leader.pacing.executor != name:
                self._leader, self._forward, self._has_trained = None, {}, False

    def _follow(self, executor: Executor) -> None:
        """The first executor that trains decides where the state lives, whatever was evaluated before."""
        self.settle(executor.pacing.executor)
        if not self._has_trained:
            if self._leader and self._leader.storage != executor.storage:
                self._forward = {}
            self._leader, self._has_trained = executor, True

    def prepare(self, batch: Batch, updates: int = 1) -> Executor:
        """Compiles for so many batches like this one, or refuses them if that is over budget."""
        executor = (built := self._for_training(batch)).executor
        updates = updates if executor.pacing.is_one_program else 1
        if updates not in built.ready_for:
            with pausing_collection():
                verdict = self._require_fit(executor, updates)
                self.store.require_values()
                executor.compile(updates)
            self.state_for(executor)
            self._follow(executor)
            built.ready_for[updates] = None if verdict is None else verdict.spare_bytes
        return executor

    def execute(self, batches: Sequence[Batch], armed: bool = True) -> Report:
        """One device call: an update for each batch, all of one shape. It does not wait for the result."""
        executor = self.prepare(batches[0], len(batches))
        state = self.store.assembled(executor.storage)
        rows: list[BatchLeaves] = [batch.leaves for batch in batches]
        uploaded = self.next_upload.take(executor, rows)
        if uploaded is None and len(rows) == executor.devices.size == 1 and executor.pacing.is_one_program:
            rows = [self._staging.fill(rows[0])]  # the call takes the whole batch
        with deferring(signal.SIGINT):  # the old state is used up, so the new one must be kept
            state, report = executor.update(state, rows, armed, uploaded=uploaded)
            self._staging.is_read_until(report.trapped)
            self.store.advance(state, report.trapped)
        return report

    def train(self, batches: Sequence[Batch], upcoming: Callable[[], Sequence[Batch]]) -> Iterator[Report]:
        """Runs the updates, yielding each one's report as NumPy values. A trap raises at its update.

        Args:
            upcoming: Gives the batches that have been read but not yet reported on, beginning with these.
        """
        while batches:
            built = self._for_training(batches[0])
            count = len(batches) if built.executor.pacing.is_one_program else 1
            running, following = self.execute(batches[:count]), upcoming()[count : 2 * count]
            if len(following) == count and all(map(batches[0].is_like, following)):
                self.next_upload.start(built.executor, [batch.leaves for batch in following], built.ready_for[count])
            stacked = jax.device_get(running)
            reports = [stacked]
            if count > 1:
                reports = [jax.tree.map(lambda each: each[i], stacked) for i in range(count)]  # noqa: B023
            done = next((i for i, report in enumerate(reports) if report.trapped), count)
            yield from reports[:done]
            if done < count:
                yield jax.device_get(self.resolve_trap(batches[done]))
            batches = batches[min(done + 1, count) :]

    def resolve_trap(self, batch: Batch) -> Report:
        """Raises for the update that was just trapped, or applies it if its fault is not trapped."""
        executor = self.training_executor(batch)
        state = jax.tree.map(lambda array: array.whole(), executor.storage.arrays_of(self.store.assembled()))
        rows = gathered_batch(batch.leaves, executor.devices, self.rule.micro_batches)
        if fault := find_fault(executor.batching, self.rule, state, rows):
            raise FloatingPointError(describe(fault, self.store.updates + 1))
        return self.execute([batch], armed=False)

    def gradients(self, batch: Batch) -> list[StateArray]:
        self.store.require_values()
        executor = self.training_executor(batch)
        self._require_fit(executor)
        return executor.gradients(self.state_for(executor), batch.leaves)

    def average_positions(self) -> list[int]:
        if (ema := self.store.positions.ema) is None:
            raise ValueError("This trainer keeps no average. Build it with a decay, as in Trainer(..., ema=0.999).")
        return jax.tree.leaves(ema.average)
