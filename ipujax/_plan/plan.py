"""Everything that can be said about an update before it runs."""

from ipujax._display import Displayable, Stacked
from ipujax._engine.executables import Executables
from ipujax._graph.cost import flops
from ipujax._layout import Layout
from ipujax._plan.memory import Memory
from ipujax._plan.stages import Stages, summarise_stages
from ipujax._timeline import Timeline


class Plan(Stacked):
    """It and each of its three parts print, show in a notebook and `save` as a picture.

    Attributes:
        stages, memory, timeline: The parts.
        peak_bytes: One device's compiled arguments + outputs - aliased + temporaries.
    """

    def __init__(self, program: Executables, layout: Layout) -> None:
        pipeline = program.pipeline
        stages = summarise_stages(pipeline.traced, pipeline.codes, pipeline.schedule.mapping)
        self.stages = Stages(stages, rows=pipeline.traced.shapes.batch[0].shape[0], replicas=pipeline.replicas)
        self.memory = Memory(program, layout)
        self.peak_bytes = self.memory.peak_bytes
        costs = {phase: float(flops(code.equations)) for phase, code in pipeline.codes.items()}
        if any(costs.values()):
            self.timeline = Timeline(pipeline.schedule, costs, "FLOPs")
        else:
            self.timeline = Timeline(pipeline.schedule, dict.fromkeys(costs, 1.0), "tasks")

    def _parts(self) -> list[Displayable]:
        return [self.stages, self.memory, self.timeline]
