"""Runs staged programs on devices. This is the only module that names a particular executor."""

import jax

from ipujax._executors.protocol import Executor, Pacing, Spread
from ipujax._executors.spmd.executor import SpmdExecutor
from ipujax._executors.spmd.mesh import make_mesh
from ipujax._executors.spmd.storage import SpmdStorage
from ipujax._executors.spmd.ticks import LockStep
from ipujax._graph.staged import StagedProgram
from ipujax._state.store import Storage
from ipujax._state.train_state import TrainState
from ipujax._state.update_rule import UpdateRule
from ipujax.schedules._schedule import Schedule


def pacing_for(schedule: Schedule, recompute: bool) -> Pacing:
    return LockStep(schedule, recompute)


def make_executor(
    program: StagedProgram, pacing: Pacing, rule: UpdateRule, shapes: TrainState[jax.ShapeDtypeStruct], spread: Spread
) -> Executor:
    assert isinstance(pacing, LockStep)
    return SpmdExecutor(program, pacing, rule, shapes, spread)


def first_storage(shapes: TrainState[jax.ShapeDtypeStruct], spread: Spread, devices: int | None) -> Storage:
    """Where the state lives until a batch has been traced. `devices` is a replica's, if the layout tells it.

    Stage marks show only in a trace. Until then the state is split over all devices, so that it fits wherever
    any layout would.
    """
    if devices is None or spread.replicas * devices < jax.process_count():
        return SpmdStorage(shapes, make_mesh(1, jax.device_count()), spread)
    return SpmdStorage(shapes, make_mesh(spread.replicas, devices), spread)
