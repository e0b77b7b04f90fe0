"""Gathers what can be said about an executor before it runs."""

from dataclasses import replace

from ipujax._executors.protocol import Executor
from ipujax._layout import Layout
from ipujax._planning.activations import largest_activations
from ipujax._planning.cost import Machine
from ipujax._planning.memory import measure_memory
from ipujax._planning.stages import summarise_stages
from ipujax._reports.memory import Details
from ipujax._reports.plan import Plan
from ipujax._reports.stages import Stages
from ipujax._reports.timeline import PREDICTED_UNIT, Timeline
from ipujax.schedules._simulation import Costs


def make_plan(executor: Executor, layout: Layout) -> Plan:
    program, pacing = executor.program, executor.pacing
    timeline = Timeline(pacing, predicted_costs(executor), PREDICTED_UNIT)
    details = Details(timeline, executor.link_bytes(), largest_activations(program), bool(layout.stage_mesh))
    memory = measure_memory(executor, layout, details=details)
    summaries = [
        replace(stage, activation_bytes=needs["activations"])
        for stage, needs in zip(summarise_stages(program, pacing.schedule.mapping), memory.per_stage, strict=True)
    ]
    stages = Stages(summaries, program.traced.shapes.batch[0].shape[0], layout.replicas)
    return Plan(stages, memory, timeline, pacing.executor)


def predicted_costs(executor: Executor) -> Costs:
    machine = Machine.of(executor.devices.flat[0].platform)
    return {phase: machine.effort_of(code) for phase, code in executor.program.phases.items()}
