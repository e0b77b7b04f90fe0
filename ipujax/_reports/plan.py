"""Everything that can be said about an update before it runs."""

from ipujax._reports.display import Displayable, Stacked
from ipujax._reports.memory import Memory
from ipujax._reports.stages import Stages
from ipujax._reports.timeline import Timeline


class Plan(Stacked):
    """It and each of its three parts print, show in a notebook and `save` as a picture.

    Attributes:
        stages, memory, timeline: The parts.
        executor: The one that will run: "spmd" or "mpmd".
        peak_bytes: The most that any device holds.

    Example:
        >>> plan = trainer.plan(batch)
        >>> plan.executor
        'spmd'
        >>> plan.save("plan.svg")
    """

    def __init__(self, stages: Stages, memory: Memory, timeline: Timeline, executor: str) -> None:
        self.stages, self.memory, self.timeline = stages, memory, timeline
        self.executor, self.peak_bytes = executor, memory.peak_bytes

    def _parts(self) -> list[Displayable]:
        return [self.stages, self.memory, self.timeline]
