"""Each device's bytes as a stacked bar, and what waits on it in the course of an update."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ipujax._planning.reports.display import Picture, byte_unit, in_bytes
from ipujax._planning.reports.timeline import Timeline
from ipujax.schedules._tasks import Link, Task

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import FigureBase

_COLOURS = {
    "weights": "#3f7fb5",
    "gradients": "#f29d4b",
    "optimizer": "#d9595c",
    "ema": "#c98bb9",
    "state": "#8c6d5a",
    "constants": "#4fb3b0",
    "gathered": "#a58fcf",
    "stash": "#74c08a",
    "messages": "#333333",
    "batch": "#e3cf4e",
    "scratch": "#bbbbbb",
}


class MemoryChart(Picture):
    """A bar of each device's bytes by use and, below, the stashes and messages in the course of an update.

    Args:
        waiting: The bytes that one micro-batch leaves on each link between two jobs.
    """

    def __init__(
        self, uses: Sequence[Mapping[str, int]], budget: int | None, timeline: Timeline, waiting: Mapping[Link, int]
    ) -> None:
        self._uses, self._budget, self._timeline = uses, budget, timeline
        self._waiting = {link: size for link, size in waiting.items() if size}

    def _title(self) -> str:
        return "Memory on each device"

    def _size(self) -> tuple[float, float]:
        return 9, self._bars_height + 2.8 * bool(self._waiting)

    @property
    def _bars_height(self) -> float:
        return 1.2 + 0.3 * max(len(self._uses), 3)

    def _draw(self, figure: "FigureBase") -> None:
        heights = [self._bars_height, 2.8][: 1 + bool(self._waiting)]
        bars, *course = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        self._draw_bars(bars)
        for axis in course:
            self._draw_course(axis)

    def _draw_bars(self, axis: "Axes") -> None:
        totals, budget = [sum(uses.values()) for uses in self._uses], self._budget
        (unit, size), left = byte_unit(max(totals)), np.zeros(len(totals))
        for use in (use for use in self._uses[0] if any(uses[use] for uses in self._uses)):
            widths = np.array([uses[use] for uses in self._uses]) / size
            axis.barh(range(len(totals)), widths, 0.75, left, color=_COLOURS[use], label=use)
            left += widths
        for device, total in enumerate(totals):
            axis.text(total / size, device, f" {in_bytes(total)}", va="center", size=8)
        title, right = self._title(), 1.15 * max(totals)
        if budget is not None and budget > 10 * max(totals):  # its line would squeeze the bars to nothing
            title += f"; the budget of {in_bytes(budget)} is far to the right"
        elif budget is not None:
            axis.axvline(budget / size, color="#c00000", linestyle="--", label=f"budget, {in_bytes(budget)}")
            right = max(right, 1.03 * budget)
        axis.set(yticks=range(len(totals)), ylim=(len(totals) - 0.5, -0.5), xlim=(0, right / size))
        axis.set(xlabel=unit, ylabel="device")
        axis.set_title(title, loc="left", size=10, weight="bold")
        axis.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8, ncols=1 + (len(totals) < 5))

    def _draw_course(self, axis: "Axes") -> None:
        courses, end = self._courses(), self._timeline.time or 1
        unit, size = byte_unit(max(max(live) for _, live in courses))
        for device, (times, live) in enumerate(courses):
            axis.step(100 * times / end, live / size, where="post", label=f"device {device}", linewidth=1.3)
        axis.set(xlim=(0, 100), ylim=(0, None), xlabel="% of the update's predicted time", ylabel=unit)
        axis.set_title(
            "Stash and messages in the course of an update, offloaded or not", loc="left", size=10, weight="bold"
        )
        columns = 1 + (len(courses) - 1) // 10
        axis.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8, ncols=columns)

    def _courses(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each device: times, and the bytes from each on. They wait from one task's end to the next one's."""
        spans, schedule = {span.task: span for span in self._timeline._real}, self._timeline._schedule
        changes = [Counter[float]({0.0: 0, self._timeline.time: 0}) for _ in range(schedule.devices)]
        for link, size in self._waiting.items():
            for micro_batch in range(schedule.micro_batches):
                made, used = (spans[Task(*phase, micro_batch)] for phase in link)
                changes[used.device][made.end] += size
                changes[used.device][used.end] -= size
        return [(np.array(sorted(own)), np.cumsum([own[time] for time in sorted(own)])) for own in changes]
