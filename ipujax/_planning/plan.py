"""Gathers what can be said about an executor before it runs."""

from ipujax._executors.protocol import Executor
from ipujax._layout import Layout
from ipujax._planning.cost import flops
from ipujax._planning.memory import measure_memory
from ipujax._planning.stages import summarise_stages
from ipujax._reports.plan import Plan
from ipujax._reports.stages import Stages
from ipujax._reports.timeline import Timeline


def make_plan(executor: Executor, layout: Layout) -> Plan:
    program, pacing = executor.program, executor.pacing
    rows = program.traced.shapes.batch[0].shape[0]
    stages = Stages(summarise_stages(program, pacing.schedule.mapping), rows, layout.replicas)
    costs = {phase: float(flops(code.equations)) for phase, code in program.phases.items()}
    if any(costs.values()):
        timeline = Timeline(pacing, costs, "FLOPs")
    else:
        timeline = Timeline(pacing, dict.fromkeys(costs, 1.0), "tasks")
    return Plan(stages, measure_memory(executor, layout), timeline, pacing.executor)
