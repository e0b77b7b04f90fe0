"""Chooses and makes an executor. This is the only module that knows them by name."""

import jax

from ipujax._compiler.program import StagedProgram
from ipujax._compiler.tracing.equations import variables
from ipujax._compiler.tracing.refusals import (
    UnsuitableLayout,
    refuse_callbacks,
    refuse_ordered_effects,
    refuse_unfit_to_keep,
)
from ipujax._runtime.devices import Spread, available_devices, choose_devices, only_compiles
from ipujax._runtime.mpmd.dispatcher import DispatchOrder
from ipujax._runtime.mpmd.executor import MpmdExecutor
from ipujax._runtime.mpmd.storage import MpmdStorage
from ipujax._runtime.protocol import Executor, Pacing, Recompute
from ipujax._runtime.spmd.executor import SpmdExecutor
from ipujax._runtime.spmd.storage import SpmdStorage, make_mesh
from ipujax._runtime.spmd.ticks import LockStep
from ipujax._runtime.state.outline import StateOutline
from ipujax._runtime.state.store import Storage
from ipujax.schedules._schedule import Schedule

_PACINGS: dict[str, type[LockStep | DispatchOrder]] = {own.executor: own for own in (LockStep, DispatchOrder)}
EXECUTORS = ("auto", *_PACINGS)


def choose_executor(outline: StateOutline, devices: int, hides_dispatch: bool, by_layer: bool) -> str:
    """Recomputing `by_layer` saves more memory where each pass is a program of its own."""
    return executor_with(one_program=not (by_layer or (devices > 1 and hides_dispatch)) or outline.searches_line)


def executor_with(*, one_program: bool) -> str:
    return next(name for name, pacing in _PACINGS.items() if pacing.is_one_program == one_program)


def is_one_program(executor: str) -> bool | None:
    """As `Pacing.is_one_program`, or None for "auto"."""
    return _PACINGS[executor].is_one_program if executor in _PACINGS else None


def require_suitable(executor: str, outline: StateOutline) -> None:
    if is_one_program(executor) is False and outline.searches_line:
        raise ValueError(
            "This optimizer searches along a line, so it runs the whole pipeline again from inside its own compiled "
            "loop. That cannot be done when each device has its own programs. Use executor='spmd' or 'auto', "
            "and neither a stage mesh, nor sharded or offloaded weights, nor an offloaded stash."
        )


def pacing_for(executor: str, schedule: Schedule, recompute: Recompute) -> Pacing:
    """With no model to decide, "auto" is lock-step."""
    return _PACINGS.get(executor, LockStep)(schedule, recompute)


def make_executor(
    program: StagedProgram, pacing: Pacing, outline: StateOutline, spread: Spread, present: Storage | None = None
) -> Executor:
    """If it can, the executor works with the state where `present` has it, rather than where it would choose."""
    _refuse_what_cannot_run(program, pacing, spread)
    if isinstance(pacing, LockStep):
        return SpmdExecutor(program, pacing, outline, spread)
    assert isinstance(pacing, DispatchOrder)
    require_suitable(pacing.executor, outline)
    schedule = pacing.schedule
    if not (isinstance(present, MpmdStorage) and present.submeshes.count == schedule.devices):
        devices = choose_devices(spread, schedule.devices)
        present = MpmdStorage(outline, program, schedule.mapping, devices, spread)
    return MpmdExecutor(program, pacing, outline.rule, present)


def _refuse_what_cannot_run(program: StagedProgram, pacing: Pacing, spread: Spread) -> None:
    in_one_program = spread.replicas * spread.mesh_size * (pacing.schedule.devices if pacing.is_one_program else 1)
    for code in program.phases.values():
        if in_one_program > 1:
            refuse_ordered_effects(code.equations)
        if spread.stage_mesh and spread.replicas > 1:
            refuse_callbacks(
                code.equations, "run under both replicas and a stage mesh", "Use one of the two", UnsuitableLayout
            )
        waiting = (atoms for link, atoms in code.stores.items() if not {link.source, link.target} <= set(pacing.fused))
        refuse_unfit_to_keep(code.equations, {var for atoms in waiting for var in variables(atoms)})


def first_storage(outline: StateOutline, spread: Spread, devices: int | None) -> Storage:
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
            outline, make_mesh(spread._replace(replicas=1), len(available_devices(spread, depth))), spread
        )
    return SpmdStorage(outline, make_mesh(spread, depth), spread)
