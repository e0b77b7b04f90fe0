"""Runs staged programs on devices. This is the only module that imports a particular executor."""

import jax

from ipujax._executors.choice import require_suitable
from ipujax._executors.devices import choose_devices
from ipujax._executors.mpmd.executor import MpmdExecutor
from ipujax._executors.mpmd.order import DispatchOrder
from ipujax._executors.mpmd.storage import MpmdStorage
from ipujax._executors.protocol import Executor, Pacing, Spread
from ipujax._executors.spmd.executor import SpmdExecutor
from ipujax._executors.spmd.mesh import make_mesh
from ipujax._executors.spmd.storage import SpmdStorage
from ipujax._executors.spmd.ticks import LockStep
from ipujax._graph.staged import StagedProgram
from ipujax._state.outline import StateOutline
from ipujax._state.store import Storage
from ipujax._state.train_state import TrainState
from ipujax.schedules._schedule import Schedule


def pacing_for(executor: str, schedule: Schedule, recompute: bool) -> Pacing:
    return DispatchOrder(schedule, recompute) if executor == "mpmd" else LockStep(schedule, recompute)


def make_executor(
    program: StagedProgram, pacing: Pacing, outline: StateOutline, spread: Spread, present: Storage | None = None
) -> Executor:
    """If it can, the executor works with the state where `present` has it, rather than where it would choose."""
    if isinstance(pacing, LockStep):
        return SpmdExecutor(program, pacing, outline.rule, outline.shapes, spread)
    assert isinstance(pacing, DispatchOrder)
    require_suitable(pacing.executor, outline)
    schedule = pacing.schedule
    if not (isinstance(present, MpmdStorage) and present.columns.count == schedule.devices):
        devices = choose_devices(spread.replicas, schedule.devices)
        present = MpmdStorage(outline, program, schedule.mapping, devices, spread)
    return MpmdExecutor(program, pacing, outline.rule, present)


def first_storage(shapes: TrainState[jax.ShapeDtypeStruct], spread: Spread, devices: int | None) -> Storage:
    """Where the state lives until a batch has been traced. `devices` is a replica's, if the layout tells it.

    Stage marks show only in a trace. Until then the state is split over all devices, so that it fits wherever
    any layout would.
    """
    if devices is None or spread.replicas * devices < jax.process_count():
        return SpmdStorage(shapes, make_mesh(1, jax.device_count()), spread)
    return SpmdStorage(shapes, make_mesh(spread.replicas, devices), spread)
