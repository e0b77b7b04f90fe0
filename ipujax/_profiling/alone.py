"""Times each phase as a program of its own, for updates whose tasks cannot be watched."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipujax._executors.options import compiler_options
from ipujax._executors.protocol import Executor
from ipujax._graph.equations import bind, run
from ipujax._graph.phases import PhaseCode
from ipujax._graph.traced import Input, Role, of_role
from ipujax._profiling.updates import TimedUpdate, median_run
from ipujax._reports.bars import Activity, Bar
from ipujax._rewrites.cpu import running_on
from ipujax._running.batch import Batch
from ipujax._running.runner import Runner
from ipujax._state.arrays import whole_on_host
from ipujax._state.banded import stored_at
from ipujax.optim._trees import widen
from ipujax.schedules._simulation import Costs, duration
from ipujax.schedules._tasks import Link

Arrays = list[jax.Array]

_ENOUGH_SECONDS = 0.2


class _Parts(NamedTuple):
    tasks: Costs
    transfers: Costs  # of each phase's incoming message


def bars_from_parts(runner: Runner, executor: Executor, batch: Batch, timed: TimedUpdate) -> list[Bar]:
    """Lays the parts out by the schedule. What the real update takes beyond them is shared out as overhead."""
    (tasks, transfers), update = _time_phases(runner, executor, batch), _time_optimizer(runner, executor)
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


def _time_phases(runner: Runner, executor: Executor, batch: Batch) -> _Parts:
    """Takes the first micro-batch through them, since a loop's length may depend on the values."""
    program, parts, links = executor.program, _Parts({}, {}), dict[Link, Arrays]()
    for phase in program.serial_order:
        code, device = program.phases[phase], _local_device(executor, executor.pacing.schedule.mapping[phase.stage])
        inputs = jax.device_put(
            {own: _value(runner, executor, batch, own) for own in sorted(code.inputs.values())}, device
        )
        waiting = {link: links.pop(link) for link in code.loads}
        parts.transfers[phase] = _seconds(partial(jax.device_put, waiting, device))
        if all(array.devices() == {device} for array in jax.tree.leaves(waiting)):
            parts.transfers[phase] = 0
        parts.tasks[phase], stores = _time_phase(executor, code, inputs, jax.device_put(waiting, device), device)
        links |= stores
    return parts


def _time_phase(
    executor: Executor, code: PhaseCode, inputs: dict[Input, jax.Array], loads: dict[Link, Arrays], device: jax.Device
) -> tuple[float, dict[Link, Arrays]]:
    def phase(
        totals: Arrays, inputs: dict[Input, jax.Array], loads: dict[Link, Arrays]
    ) -> tuple[Arrays, object, object]:
        made = code.execute(
            inputs.__getitem__, loads.__getitem__, partial(run, apply=running_on(device.platform, bind))
        )
        added = [total + gradient for total, gradient in zip(totals, made.gradients.values(), strict=True)]
        return added, made.stores, (made.writes, made.results)

    shapes = executor.program.traced.gradient_shapes
    totals = [jnp.zeros_like(shapes[position], device=device) for position in sorted(code.gradients)]
    lowered = jax.jit(phase, donate_argnums=0, out_shardings=jax.sharding.make_single_device_sharding(device)).lower(
        totals, inputs, loads
    )
    compiled, stores = lowered.compile(compiler_options(executor.program, executor.devices)), {}

    def call() -> object:
        nonlocal totals, stores
        totals, stores, rest = compiled(totals, inputs, loads)
        return totals, stores, rest

    return _seconds(call), stores


def _local_device(executor: Executor, number: int) -> jax.Device:
    candidates = [*executor.devices[:, number].flat, *executor.devices.flat]
    return next(device for device in candidates if device.process_index == jax.process_index())


def _value(runner: Runner, executor: Executor, batch: Batch, source: Input) -> np.ndarray:
    store, traced, (role, position) = runner.store, executor.program.traced, source
    if role is Role.BATCH:
        return whole_on_host(batch.leaves[position])[: traced.shapes.batch[position].shape[0]]
    if role is Role.LOSS_SCALE:
        scale = store.positions.scale
        return np.ones((), np.float32) if scale is None else store.read([scale.loss_scale])[0].whole()
    origin, window = of_role(traced.banding, role).origins[position]
    whole = store.read([of_role(store.positions.program_inputs, role)[origin]])[0].whole()
    return whole if window is None else whole.take(range(window.start, window.stop), window.axis)


def _time_optimizer(runner: Runner, executor: Executor) -> float:
    """The weights stand in for the gradients."""
    runner.state_for(executor)
    store, homes = runner.store, executor.storage.homes._replace(frozen=[])
    positions, tree = jax.tree.flatten(store.positions._replace(frozen=[]))

    def descend(arrays: Arrays) -> Arrays:
        state, loss = jax.tree.unflatten(tree, arrays), jnp.ones(())
        new = runner.rule.descend(state, widen(state.weights), loss, objective=lambda _: loss)
        return jax.tree.leaves((new.weights, new.optimizer, new.ema))

    inputs = jax.tree.leaves(homes)
    program = executor.storage.program(descend, inputs, jax.tree.leaves((homes.weights, homes.optimizer, homes.ema)))
    stored = [stored_at(home, array).stored for home, array in zip(inputs, store.read(positions), strict=True)]
    return _seconds(lambda: program(list(stored)))
