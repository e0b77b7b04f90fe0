"""A schedule as a chart of devices against time."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING

from ipujax._planning.reports import bars
from ipujax._planning.reports.display import Picture, abbreviated
from ipujax._runtime.protocol import Pacing
from ipujax.schedules._simulation import Costs, Span, duration

if TYPE_CHECKING:
    from matplotlib.figure import FigureBase

TEXT_COLUMNS = 100
PREDICTED_UNIT = "FLOP equivalents"


class Timeline(Picture):
    """When each task of one update runs, on the devices of one replica.

    Attributes:
        time, bubble: As the executor runs it, and for a plan in FLOP equivalents: under "spmd" each tick waits for
            its slowest device. The bubble is the share of all device time that is idle.
        ideal_time, ideal_bubble: The same if devices waited only for their inputs.
        ticks: How many there are. Under "mpmd", how many rounds of tasks the host hands out.
        stash_slots: For each stage, the most micro-batches waiting for their backward pass.

    Example:
        >>> timeline = ipujax.Layout(schedule="1f1b").timeline(stages=2, micro_batches=3)
        >>> timeline.ideal_time, timeline.ideal_bubble
        (12.0, 0.25)
    """

    def __init__(
        self, pacing: Pacing, costs: Costs, unit: str = "cost units", stage_mesh: Mapping[str, int] | None = None
    ) -> None:
        self._schedule, self._unit, self._stage_mesh = pacing.schedule, unit, stage_mesh or {}
        self._description = pacing.description
        self._real, self._ideal = pacing.as_run(costs), pacing.ideally(costs)
        self.time, self.ideal_time = duration(self._real), duration(self._ideal)
        self.bubble, self.ideal_bubble = self._bubble(self._real), self._bubble(self._ideal)
        self.ticks, self.stash_slots = len(pacing.rounds), pacing.stash_depths

    def _bubble(self, spans: Sequence[Span]) -> float:
        available = duration(spans) * self._schedule.devices
        return max(0.0, 1 - sum(span.end - span.start for span in spans) / available) if available else 0.0

    def _title(self) -> str:
        s, size = self._schedule, prod(self._stage_mesh.values())
        devices = f"{s.devices * size} device(s)" + f" in {s.devices} stage mesh(es) of {self._stage_mesh}" * (size > 1)
        return f"{s.name}: {s.stages} stage(s) on {devices}, {s.micro_batches} micro-batch(es) per replica"

    def _panels(self) -> bars.Panels:
        def panel(name: str, spans: list[Span]) -> dict[str, list[bars.Bar]]:
            time = f"{duration(spans):.4g}" if duration(spans) < 1e4 else abbreviated(duration(spans))
            return {f"{name}: {time} {self._unit}, bubble {self._bubble(spans):.1%}": bars.bars_of(spans)}

        if self.ideal_time >= 0.99 * self.time:
            return panel(f"As run and ideal, {self._description}", self._real)
        return panel(f"As run, {self._description}", self._real) | panel("Ideal", self._ideal)

    def __str__(self) -> str:
        shortest = min((s.end - s.start for s in self._real if s.end > s.start), default=1)
        rows = bars.as_text(self._panels(), self._schedule.devices, min(3 / shortest, TEXT_COLUMNS / (self.time or 1)))
        key = "F forward, B backward, W weight gradient, by micro-batch; . idle. Tiny tasks may not show."
        return "\n".join([self._title(), *rows, key])

    def _size(self) -> tuple[float, float]:
        return bars.chart_size(len(self._real), self._schedule.mapping, len(self._panels()))

    def _draw(self, figure: "FigureBase") -> None:
        mapping, inches = self._schedule.mapping, self._size()[0]
        axis = bars.draw(figure, self._panels(), mapping, self.time or 1, inches, self._title(), self._unit)
        if self.time >= 1e4:
            axis.xaxis.set_major_formatter(lambda time, _: abbreviated(time))
