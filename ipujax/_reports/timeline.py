"""A schedule as a chart of devices against time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ipujax._executors.protocol import Pacing
from ipujax._reports import bars
from ipujax._reports.display import Picture, abbreviated
from ipujax.schedules._simulation import Costs, Span, duration

if TYPE_CHECKING:
    from matplotlib.figure import FigureBase

TEXT_COLUMNS = 100
PREDICTED_UNIT = "FLOP equivalents"


class Timeline(Picture):
    """One update of one replica.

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

    def __init__(self, pacing: Pacing, costs: Costs, unit: str = "cost units") -> None:
        self._schedule, self._unit = pacing.schedule, unit
        self._description = pacing.description
        self._real, self._ideal = pacing.as_run(costs), pacing.ideally(costs)
        self.time, self.ideal_time = duration(self._real), duration(self._ideal)
        self.bubble, self.ideal_bubble = self._bubble(self._real), self._bubble(self._ideal)
        self.ticks, self.stash_slots = pacing.rounds, pacing.stash_depths

    def _bubble(self, spans: Sequence[Span]) -> float:
        available = duration(spans) * self._schedule.devices
        return max(0.0, 1 - sum(span.end - span.start for span in spans) / available) if available else 0.0

    def _title(self) -> str:
        s = self._schedule
        return f"{s.name}: {s.stages} stage(s) on {s.devices} device(s), {s.micro_batches} micro-batch(es) per replica"

    def _panels(self) -> list[tuple[str, list[Span]]]:
        def caption(name: str, spans: list[Span]) -> tuple[str, list[Span]]:
            time = f"{duration(spans):.4g}" if duration(spans) < 1e4 else abbreviated(duration(spans))
            return f"{name}: {time} {self._unit}, bubble {self._bubble(spans):.1%}", spans

        if self.ideal_time >= 0.99 * self.time:
            return [caption(f"As run and ideal, {self._description}", self._real)]
        return [caption(f"As run, {self._description}", self._real), caption("Ideal", self._ideal)]

    def __str__(self) -> str:
        shortest = min((s.end - s.start for s in self._real if s.end > s.start), default=1)
        scale = min(3 / shortest, TEXT_COLUMNS / (self.time or 1))
        lines = [self._title()]
        for caption, spans in self._panels():
            lines += [caption, *bars.as_text(bars.bars_of(spans), self._schedule.devices, scale, duration(spans))]
        return "\n".join(
            [
                *lines,
                "F forward, B backward, W weight gradient, by micro-batch; . idle. Tiny tasks may not show.",
            ]
        )

    def _size(self) -> tuple[float, float]:
        return bars.chart_size(len(self._real), self._schedule.mapping, len(self._panels()))

    def _draw(self, figure: "FigureBase") -> None:
        from matplotlib.ticker import FuncFormatter

        mapping, axes = self._schedule.mapping, figure.subplots(len(self._panels()), sharex=True, squeeze=False)[:, 0]
        for axis, (caption, spans) in zip(axes, self._panels(), strict=True):
            bars.draw(axis, bars.bars_of(spans), mapping, self.time or 1, self._size()[0])
            axis.set_title(caption, loc="left", size=10)
        if self.time >= 1e4:
            axes[-1].xaxis.set_major_formatter(FuncFormatter(lambda time, _: abbreviated(time)))
        axes[-1].set_xlabel(f"time in {self._unit}; numbers are micro-batches")
        bars.add_legend(figure, bars.bars_of(self._real), mapping)
        figure.suptitle(self._title(), weight="bold", size=11)
