"""Runs staged programs on devices. This is the only module that imports a particular executor."""

import jax

from ipujax._executors.choice import require_suitable
from ipujax._executors.devices import available_devices, choose_devices, only_compiles
from ipujax._executors.mpmd.executor import MpmdExecutor
from ipujax._executors.mpmd.order import DispatchOrder
from ipujax._executors.mpmd.storage import MpmdStorage
from ipujax._executors.protocol import Executor, Pacing
from ipujax._executors.spmd.executor import SpmdExecutor
from ipujax._executors.spmd.storage import SpmdStorage, make_mesh
from ipujax._executors.spmd.ticks import LockStep
from ipujax._executors.spread import Spread
from ipujax._graph.equations import variables
from ipujax._graph.refusals import refuse_callbacks, refuse_ordered_effects, refuse_unfit_to_keep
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
    _refuse_what_cannot_run(program, pacing, spread)
    if isinstance(pacing, LockStep):
        return SpmdExecutor(program, pacing, outline.rule, outline.shapes, spread)
    assert isinstance(pacing, DispatchOrder)
    require_suitable(pacing.executor, outline)
    schedule = pacing.schedule
    if not (isinstance(present, MpmdStorage) and present.columns.count == schedule.devices):
        devices = choose_devices(spread, schedule.devices)
        present = MpmdStorage(outline, program, schedule.mapping, devices, spread)
    return MpmdExecutor(program, pacing, outline.rule, present)


def _refuse_what_cannot_run(program: StagedProgram, pacing: Pacing, spread: Spread) -> None:
    in_one_program = spread.replicas * spread.mesh_size * (pacing.schedule.devices if pacing.executor == "spmd" else 1)
    for code in program.phases.values():
        if in_one_program > 1:
            refuse_ordered_effects(code.equations)
        if spread.stage_mesh and spread.replicas > 1:
            refuse_callbacks(code.equations)
        waiting = (atoms for link, atoms in code.stores.items() if not {link.source, link.target} <= set(pacing.fused))
        refuse_unfit_to_keep(code.equations, {var for atoms in waiting for var in variables(atoms)})


def first_storage(shapes: TrainState[jax.ShapeDtypeStruct], spread: Spread, devices: int | None) -> Storage:
    """Where the state lives until a batch has been traced. `devices` is a replica's, if the layout tells it.

    Stage marks show only in a trace. Until then the state is split over all devices, so that it fits wherever
    any layout would.
    """
    if spread.devices is not None and only_compiles(spread.devices[0]):
        spread, devices = Spread(offload=spread.offload), None
    depth = (devices or 1) * spread.mesh_size
    spread = spread._replace(stage_mesh=())
    if devices is None or spread.replicas * depth < jax.process_count():
        return SpmdStorage(
            shapes, make_mesh(spread._replace(replicas=1), len(available_devices(spread, depth))), spread
        )
    return SpmdStorage(shapes, make_mesh(spread, depth), spread)
