"""Times each phase as a program of its own, for updates whose tasks cannot be watched."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from ipujax._compiler.traced import of_role
from ipujax._planning.profiling.updates import TimedUpdate, median_run
from ipujax._planning.reports.bars import Activity, Bar
from ipujax._runtime.executable import Executable, compiler_options
from ipujax._runtime.micro_batches import MicroBatching, Residents, of_replica
from ipujax._runtime.protocol import BatchLeaves, Executor
from ipujax._runtime.state.arrays import whole_on_host
from ipujax._runtime.state.banded import stored_at
from ipujax._runtime.state.store import StateStore
from ipujax._runtime.state.update_rule import Arrays, UpdateRule
from ipujax._runtime.workspace import Links, Workspace
from ipujax.optim._trees import widen
from ipujax.schedules._simulation import Costs, duration
from ipujax.schedules._tasks import Phase

_ENOUGH_SECONDS = 0.2


class _Parts(NamedTuple):
    tasks: Costs
    transfers: Costs  # of each phase's incoming message


def bars_from_parts(
    store: StateStore, rule: UpdateRule, executor: Executor, batch: BatchLeaves, timed: TimedUpdate
) -> list[Bar]:
    """Lays the parts out by the schedule. What the real update takes beyond them is shared out as overhead."""
    (tasks, transfers), update = _time_phases(store, rule, executor, batch), _time_optimizer(store, rule, executor)
    spans = executor.pacing.as_run({phase: tasks[phase] + transfers[phase] for phase in tasks})
    host = min((lap.handed for lap in timed.laps), default=0)
    stretch = (timed.seconds - host) / (duration(spans) + update)
    shrink, bars = min(stretch, 1), []

    def add(device: int, start: float, activities: Sequence[tuple[Activity, float]]) -> list[Bar]:
        now, own = host + start * stretch, []
        spare = sum(seconds for _, seconds in activities) * (stretch - shrink)
        for activity, seconds in [*((a, s * shrink) for a, s in activities), (Activity.OVERHEAD, spare)]:
            own.append(Bar(device, now, now := now + seconds, activity))
        return own

    for task, device, start, _ in spans:
        activities = [(Activity.TRANSFER, transfers[task.phase]), (Activity.of(task), tasks[task.phase])]
        transfer, work, overhead = add(device, start, activities)
        bars += [transfer, work._replace(task=task), overhead]
    for device in range(executor.pacing.schedule.devices):
        bars += [Bar(device, 0, host, Activity.HOST), *add(device, duration(spans), [(Activity.UPDATE, update)])]
    return bars


def _seconds(function: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(function())
        return time.perf_counter() - start

    return median_run(once, float, _ENOUGH_SECONDS)


def _time_phases(store: StateStore, rule: UpdateRule, executor: Executor, batch: BatchLeaves) -> _Parts:
    """Takes the first micro-batch through them, since a loop's length may depend on the values."""
    parts, links = _Parts({}, {}), Links()
    rows = dict(enumerate(whole_on_host(leaf)[: len(leaf) // rule.micro_batches] for leaf in batch))
    for phase in executor.program.serial_order:
        device = _local_device(executor, executor.pacing.schedule.mapping[phase.stage])
        waiting = {link: links.pop(link) for link in executor.program.phases[phase].loads}
        is_there = all(array.devices() == {device} for array in jax.tree.leaves(waiting))
        moving = _seconds(partial(jax.device_put, waiting, device))  # all processes must time the same things
        parts.transfers[phase] = 0 if is_there else moving
        arguments = *_residents_for(phase, store, rule, executor.batching), rows, waiting
        parts.tasks[phase], made = _time_phase(executor, phase, device, *jax.device_put(arguments, device))
        links |= made
    return parts


def _residents_for(phase: Phase, store: StateStore, rule: UpdateRule, batching: MicroBatching) -> list[Residents]:
    """Those that it changes, and those that it reads. No other stage's weights are fetched."""
    positions, groups = store.positions, [batching.changed_by([phase]), batching.only_read_by([phase])]
    origins = (batching.origin_of(own) for own in groups[1] if own.role_in_model)
    needed = {of_role(positions.program_inputs, role)[origin.position] for role, origin in origins}
    needed.update(jax.tree.leaves((positions.variables, positions.scale)))
    state = jax.tree.map(lambda position: store.read([position])[0].whole() if position in needed else None, positions)
    return [of_replica(batching.first_values(own, state.program_inputs, rule.scale_of(state), {}), 0) for own in groups]


def _time_phase(
    executor: Executor, phase: Phase, device: jax.Device, tallies: Residents, *others: chex.ArrayTree
) -> tuple[float, Links]:
    def task(tallies: Residents, reads: Residents, rows: chex.ArrayTree, loads: Links) -> tuple[Residents, Links]:
        workspace = Workspace(executor.batching, tallies | reads, rows, 0, dict(loads))
        workspace.run([phase], device.platform)
        made = {link: values for link, values in workspace.links.items() if link not in loads}
        return {own: workspace.residents[own] for own in tallies}, made

    there = jax.sharding.make_single_device_sharding(device)
    options = compiler_options(executor.program, executor.devices)
    executable, links = Executable(task, (tallies, *others), there, options, donates=True).compile(), Links()

    def call() -> object:
        nonlocal tallies, links
        tallies, links = executable.call(tallies, *others)
        return tallies, links

    return _seconds(call), links


def _local_device(executor: Executor, number: int) -> jax.Device:
    candidates = [*executor.devices[:, number].flat, *executor.devices.flat]
    return next(device for device in candidates if device.process_index == jax.process_index())


def _time_optimizer(store: StateStore, rule: UpdateRule, executor: Executor) -> float:
    """The weights stand in for the gradients."""
    placements = executor.storage.placements._replace(frozen=[])
    positions, tree = jax.tree.flatten(store.positions._replace(frozen=[]))

    def descend(arrays: Arrays) -> Arrays:
        state, loss = jax.tree.unflatten(tree, arrays), jnp.ones(())
        new = rule.descend(state, widen(state.weights), loss, objective=lambda _: loss)
        return jax.tree.leaves((new.weights, new.optimizer, new.ema))

    inputs = jax.tree.leaves(placements)
    outputs = jax.tree.leaves((placements.weights, placements.optimizer, placements.ema))
    program = executor.storage.program(descend, inputs, outputs)
    stored = [stored_at(own, array).stored for own, array in zip(inputs, store.read(positions), strict=True)]
    return _seconds(lambda: program(list(stored)))
