"""A schedule as a chart of devices against time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ipujax._executors.protocol import Pacing
from ipujax._reports.display import Displayable, abbreviated, as_html
from ipujax.schedules._simulation import Costs, Span, duration
from ipujax.schedules._tasks import Kind

if TYPE_CHECKING:
    from matplotlib.figure import FigureBase

# A darker and a lighter shade, for stages that share a device.
_COLOURS = {
    Kind.FORWARD: ("#6aaed6", "#c3dcef"),
    Kind.BACKWARD: ("#f29d4b", "#fbd5b0"),
    Kind.WEIGHT_GRADIENT: ("#74c08a", "#c9e8d1"),
}
_TEXT_COLUMNS = 100


class Timeline(Displayable):
    """One update of one replica.

    Attributes:
        time, bubble: As the executor runs it: under "spmd" each tick waits for its slowest device. The bubble
            is the share of all device time that is idle.
        ideal_time, ideal_bubble: The same if devices waited only for their inputs.
        ticks: How many there are. Under "mpmd", how many rounds of tasks the host hands out.
        stash_slots: For each stage, the most micro-batches waiting for their backward pass.
    """

    def __init__(self, pacing: Pacing, costs: Costs, unit: str = "cost units") -> None:
        self._schedule, self._unit = pacing.schedule, unit
        self._description, self._lock_step = pacing.description, pacing.executor == "spmd"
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

        as_run = caption(f"As run, {self._description}", self._real)
        return [as_run, caption("Ideal", self._ideal)] if self._lock_step else [as_run]

    def __str__(self) -> str:
        shortest = min((s.end - s.start for s in self._real if s.end > s.start), default=1)
        scale = min(3 / shortest, _TEXT_COLUMNS / (self.time or 1))
        lines = [self._title()]
        for caption, spans in self._panels():
            rows = [["."] * round(duration(spans) * scale) for _ in range(self._schedule.devices)]
            for task, device, start, end in spans:
                left, right = round(start * scale), round(end * scale)
                label = f"{task.kind}{task.micro_batch}"
                rows[device][left:right] = (label if len(label) <= right - left else task.kind).ljust(
                    right - left, "-"
                )[: right - left]
            lines += [caption, *(f"  device {device:<2} {''.join(row)}" for device, row in enumerate(rows))]
        return "\n".join(
            [
                *lines,
                "F forward, B backward, W weight gradient, by micro-batch; . idle. Tiny tasks may not show.",
            ]
        )

    def _repr_html_(self) -> str:
        return as_html(self.figure(), self._title())

    def _size(self) -> tuple[float, float]:
        tasks = len(self._real) / self._schedule.devices
        height = 1 + len(self._panels()) * (0.6 + 0.31 * self._schedule.devices)
        return min(max(8, 0.2 * (tasks + 2 * self._schedule.stages)), 22), height

    def _draw(self, figure: "FigureBase") -> None:
        from matplotlib.patches import Patch

        mapping = self._schedule.mapping
        digit = (self.time or 1) / (self._size()[0] - 1.5) * 0.06  # the time that one digit covers
        axes = figure.subplots(len(self._panels()), sharex=True, squeeze=False)[:, 0]
        for axis, (caption, spans) in zip(axes, self._panels(), strict=True):
            tasks, devices, starts, ends = zip(*spans, strict=True)
            shades = [_COLOURS[t.phase.kind][mapping[: t.stage].count(mapping[t.stage]) % 2] for t in tasks]
            widths = [end - start for start, end in zip(starts, ends, strict=True)]
            axis.barh(devices, widths, 0.86, starts, color=shades, edgecolor="white", linewidth=0.5)
            for task, device, start, end in spans:
                if end - start > digit * len(label := str(task.micro_batch)):
                    axis.text((start + end) / 2, device, label, ha="center", va="center", size=6.5, in_layout=False)
            own = [[s for s, on in enumerate(mapping) if on == d] for d in range(self._schedule.devices)]
            names = [f"{d} ({', '.join(map(str, stages))})" for d, stages in enumerate(own)]
            axis.set(
                yticks=range(len(own)),
                yticklabels=names,
                ylim=(len(own) - 0.5, -0.5),
                xlim=(0, self.time or 1),
            )
            axis.set_ylabel("device (stages)")
            axis.set_title(caption, loc="left", size=10)
        axes[-1].set_xlabel(f"time in {self._unit}; numbers are micro-batches")
        kinds = dict.fromkeys(span.task.phase.kind for span in self._real)
        handles = [Patch(color=_COLOURS[kind][0], label=kind.name.lower().replace("_", " ")) for kind in kinds]
        if len(set(mapping)) < len(mapping):
            handles.append(Patch(color="#dddddd", label="lighter: the device's next stage"))
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False, fontsize=9)
        figure.suptitle(self._title(), weight="bold", size=11)
