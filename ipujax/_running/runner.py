"""Runs batches on a trainer's state, with an executor for each shape of batch."""

import signal
import warnings
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from weakref import WeakSet

import jax

from ipujax._executors import first_storage
from ipujax._executors.batches import whole_batch
from ipujax._executors.choice import require_suitable
from ipujax._executors.devices import available_devices, only_compiles
from ipujax._executors.protocol import Executor, Rows, State
from ipujax._executors.replay import describe, find_fault
from ipujax._executors.spread import Spread
from ipujax._layout import Layout, executor_of, known_stages, mapping_for, per_replica, spread_of
from ipujax._planning.memory import require_fit
from ipujax._running.batch import Batch
from ipujax._running.computation import Computation
from ipujax._running.functions import UserFunction
from ipujax._running.staging import Staging
from ipujax._signals import held_back
from ipujax._state.arrays import HeldArray
from ipujax._state.figures import Report
from ipujax._state.hyperparameters import Hyperparameters
from ipujax._state.store import StateStore, Storage

_REMEMBERED_FUNCTIONS = 8


def storage_for(computation: Computation, layout: Layout) -> Storage:
    """Where a new trainer's state goes. It refuses a layout that does not suit the trainer."""
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be an ipujax.Layout, such as Layout(replicas=2); got {layout!r}.")
    per_replica(layout, computation.rule.micro_batches)
    if "ema" in layout.offload and computation.rule.ema is None:
        raise ValueError("The layout offloads 'ema', but there is none. Pass Trainer(ema=0.999), or drop it.")
    if not computation.trains and (layout.offload or layout.shard_optimizer_state):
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
    return first_storage(computation.shapes, spread, devices)


class Runner:
    """Attributes:
    batch_rows: The rows of the first batch that training was planned for.
    executor_name: The layout's, with "auto" replaced once the run's first update has settled it.
    """

    def __init__(self, computation: Computation, layout: Layout, store: StateStore) -> None:
        self.computation, self.rule, self.layout, self.store = computation, computation.rule, layout, store
        self.hyperparameters = Hyperparameters(self.rule, store)
        self.batch_rows: int | None = None
        self.executor_name, self._has_trained = executor_of(layout), False
        self._stages, self._staging = known_stages(layout) or 1, Staging()
        self._leader: Executor | None = None  # forward passes are of its kind, and leave the state where it has it
        self._training: dict[Hashable, Executor] = {}
        self._forward: dict[UserFunction | None, dict[Hashable, Executor]] = {}
        self._prepared: set[tuple[Executor, int]] = set()
        self._within_budget: WeakSet[Executor] = WeakSet()
        self._runnable: WeakSet[Executor] = WeakSet()

    def training_executor(self, batch: Batch, is_typical: bool = True) -> Executor:
        """The first typical batch sets `batch_rows`."""
        if (executor := self._training.get(signature := batch.signature)) is None:
            self.computation.require_optimizer()
            planner = self.computation.planner(batch, self.rule.micro_batches, True, self.layout.stage_mesh or ())
            executor = self._training[signature] = planner.build(replace(self.layout, executor=self.executor_name))
            self._stages = executor.pacing.schedule.stages
        if is_typical:
            self.batch_rows = self.batch_rows or batch.rows
        return executor

    def forward_executor(
        self, batch: Batch, micro_batches: int, fn: UserFunction | None = None, within_budget: bool = True
    ) -> Executor:
        """For the loss and metrics in eval mode or, given `fn`, for its outputs.

        The budget is about updates if the trainer makes any, and otherwise about these forward passes.
        """
        known = self._forward[fn] = self._forward.pop(fn, {})
        if len(self._forward) > _REMEMBERED_FUNCTIONS:  # a lambda written in a loop is new each time
            del self._forward[next(iter(self._forward))]
        key, budgeted = (batch.signature, micro_batches), not self.computation.trains
        if key not in known:
            leader = self._leader
            axes, present = self.layout.stage_mesh or (), leader.storage if leader else None
            planner = self.computation.planner(batch, micro_batches, False, axes, fn, present)
            layout = replace(self.layout, executor=leader.pacing.executor if leader else self.executor_name)
            known[key] = planner.build(layout, self._stages, budgeted)
            self._leader = leader or known[key]
        if budgeted and within_budget and known[key] not in self._within_budget:
            require_fit(known[key], self.layout)
            self._within_budget.add(known[key])
        return known[key]

    def planned_executor(self, batch: Batch) -> Executor:
        """The one that `plan` shows. Arrays that have no values yet will be made or loaded where it keeps them."""
        if self.computation.trains:
            executor = self.training_executor(batch)
        else:
            executor = self.forward_executor(batch, self.rule.micro_batches, within_budget=False)
        if not only_compiles(executor.devices.flat[0]):
            self._leader = self._leader or executor
            self.store.expect(self._leader.storage)
        return executor

    def state_for(self, executor: Executor) -> State:
        """The state, where that executor needs it."""
        if executor not in self._runnable:
            self._check_devices(executor.devices.flat[0])
            self._runnable.add(executor)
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
                "runs on the CPU devices that ipujax.configure made. Choose others with Layout(devices=...).",
                stacklevel=2,
            )

    def settle(self, name: str) -> None:
        """Makes "auto" mean that executor from now on, so that a run's rounding does not depend on where it stops."""
        if executor_of(self.layout) == "auto" and name != self.executor_name:
            self.executor_name = name
            self._training = {key: each for key, each in self._training.items() if each.pacing.executor == name}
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
        executor = self.training_executor(batch)
        updates = updates if executor.fuses_updates else 1
        if (executor, updates) not in self._prepared:
            require_fit(executor, self.layout, updates)
            self.store.require_values()
            executor.compile(updates)
            self.state_for(executor)
            self._follow(executor)
            self._prepared.add((executor, updates))
        return executor

    def execute(self, batches: Sequence[Batch], armed: bool = True) -> Report:
        """One device call: an update for each batch, all of one shape. It does not wait for the result."""
        executor = self.prepare(batches[0], len(batches))
        state = self.store.assembled(executor.storage)
        rows: list[Rows] = [batch.leaves for batch in batches]
        if len(rows) == executor.devices.size == 1 and executor.fuses_updates:  # one device takes the whole batch
            rows = [self._staging.fill(rows[0])]
        with held_back(signal.SIGINT):  # the old state is used up, so the new one must be kept
            state, report = executor.update(state, rows, armed)
            self._staging.is_read_until(report.trapped)
            self.store.advance(state, report.trapped)
        return report

    def train(self, batches: Sequence[Batch]) -> Iterator[Report]:
        """Runs the updates, yielding each one's report as NumPy values. A trap raises at its update."""
        while batches:
            count = len(batches) if self.training_executor(batches[0]).fuses_updates else 1
            stacked = jax.device_get(self.execute(batches[:count]))
            reports = [stacked]
            if count > 1:
                reports = [jax.tree.map(lambda each: each[i], stacked) for i in range(count)]  # noqa: B023
            done = next((i for i, report in enumerate(reports) if report.trapped), count)
            yield from reports[:done]
            if done < count:
                yield jax.device_get(self.resolve_trap(batches[done]))
            batches = batches[min(done + 1, count) :]

    def resolve_trap(self, batch: Batch) -> Report:
        """Raises for the update that was just held back, or applies it if its fault is not trapped."""
        executor = self.training_executor(batch)
        state = jax.tree.map(lambda array: array.whole(), executor.storage.arrays_of(self.store.assembled()))
        rows = whole_batch(batch.leaves, executor.devices, self.rule.micro_batches)
        if fault := find_fault(executor.program, self.rule, self.layout.replicas, state, rows):
            raise FloatingPointError(describe(fault, self.store.updates + 1))
        return self.execute([batch], armed=False)

    def gradients(self, batch: Batch) -> list[HeldArray]:
        self.store.require_values()
        executor = self.training_executor(batch)
        require_fit(executor, self.layout)
        return executor.gradients(self.state_for(executor), batch.leaves)

    def average_positions(self) -> list[int]:
        if (ema := self.store.positions.ema) is None:
            raise ValueError("This trainer keeps no average. Build it with a decay, as in Trainer(..., ema=0.999).")
        return jax.tree.leaves(ema.average)
