"""Where the time of an update went."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ipujax._planning.reports import bars
from ipujax._planning.reports.bars import Activity, Bar
from ipujax._planning.reports.display import Displayable, Picture, Stacked, Table, Words, in_seconds, time_unit
from ipujax._planning.reports.memory import table_of_transfers
from ipujax._planning.reports.plan import StageSummary, few
from ipujax._planning.reports.timeline import TEXT_COLUMNS, Timeline
from ipujax._runtime.protocol import Transfers
from ipujax._util.checks import local_path
from ipujax._util.hosts import is_first

if TYPE_CHECKING:
    from matplotlib.figure import FigureBase

_OF_STAGES = (Activity.FORWARD, Activity.BACKWARD, Activity.WEIGHT_GRADIENT, Activity.RECOMPUTATION)
_WORK = (*_OF_STAGES, Activity.UPDATE, Activity.OVERHEAD)


class Measured:
    """One update of one replica, in seconds. `method` tells the reader how it was measured."""

    def __init__(self, measured: Sequence[Bar], seconds: float, mapping: Sequence[int], method: str) -> None:
        # A task stays even if it was too short to measure, so that the trace has every one.
        self.bars = [bar for bar in measured if bar.task or bar.end > bar.start]
        self.seconds, self.mapping, self.devices, self.method = seconds, mapping, max(mapping) + 1, method
        self.stage_seconds = [self.total(*_OF_STAGES, stage=stage) for stage in range(len(mapping))]
        self.idle_share = max(1 - self.share(*_WORK), 0.0)

    def total(self, *activities: Activity, stage: int | None = None, device: int | None = None) -> float:
        own = (bar for bar in self.bars if bar.activity in activities and device in (None, bar.device))
        return sum(bar.end - bar.start for bar in own if stage is None or (bar.task and bar.task.stage == stage))

    def share(self, *activities: Activity) -> float:
        """Of all the devices' time."""
        return self.total(*activities) / (self.seconds * self.devices)


class Profile(Stacked):
    """One measured update. It prints, shows in a notebook, and saves as a picture or as a Chrome trace.

    Attributes:
        seconds: The whole update.
        stage_seconds: Each stage's time in it, over all the micro-batches of one replica.
        idle_share: The share of all device time that goes on waiting for other devices, messages or the host.
        finding: In words: the slowest stage, the idle share, and the change of layout most likely to help.

    Example:
        >>> profile = trainer.profile(batch)
        >>> len(profile.stage_seconds)
        2
        >>> profile.save("trace.json")
    """

    def __init__(
        self,
        measured: Measured,
        predicted: Timeline,
        stages: Sequence[StageSummary],
        finding: str,
        transfers: Sequence[Transfers] = (),
    ) -> None:
        self._transfers = [table_of_transfers(transfers)] if any(map(any, transfers)) else []
        self._measured, self._stages, self._chart = measured, stages, _Chart(measured, predicted)
        self.seconds, self.stage_seconds = measured.seconds, measured.stage_seconds
        self.idle_share, self.finding = measured.idle_share, finding

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a picture or, to a .json path, a Chrome trace that Perfetto opens."""
        if Path(path).suffix.lower() != ".json":
            super().save(path)
        elif is_first():
            devices, predicted = self._measured.devices, self._chart.predicted
            events = _trace_events(1, "measured", self._measured.bars, devices)
            events += _trace_events(2, "predicted, scaled to the same work", predicted, devices)
            trace = {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"finding": self.finding}}
            local_path("path", path).write_text(json.dumps(trace), encoding="utf-8")

    def _parts(self) -> list[Displayable]:
        return [self._by_stage(), self._by_device(), *self._transfers, self._chart, Words("Finding", self.finding)]

    def _by_stage(self) -> Table:
        measured = self._measured
        predicted = Measured(self._chart.predicted, 1, measured.mapping, "").stage_seconds
        present, everything = [each for each in _OF_STAGES if measured.total(each)], sum(self.stage_seconds) or 1
        rows = [
            [
                *(str(index), str(stage.device), few(stage.layers)),
                *(in_seconds(measured.total(each, stage=index)) for each in present),
                *(in_seconds(own), f"{own / everything:.0%}", f"{predicted[index] / everything:.0%}"),
            ]
            for index, (stage, own) in enumerate(zip(self._stages, self.stage_seconds, strict=True))
        ]
        header = ["stage", "device", "layers", *present, "total", "share", "predicted"]
        return Table(
            f"Time by stage, in an update of {in_seconds(self.seconds)}", header, rows, ["layers"], measured.method
        )

    def _by_device(self) -> Table:
        measured, rows = self._measured, []
        others = [each for each in Activity if each not in _OF_STAGES and measured.total(each)]
        for device in range(measured.devices):
            spent = [measured.total(*_OF_STAGES, device=device), *(measured.total(o, device=device) for o in others)]
            rows.append([str(device), *map(in_seconds, [*spent, max(self.seconds - sum(spent), 0)])])
        return Table("Time by device", ["device", "stages", *others, "waiting"], rows)


class _Chart(Picture):
    """The measured update above the predicted one."""

    def __init__(self, measured: Measured, timeline: Timeline) -> None:
        spans, self._measured, self._timeline = timeline._real, measured, timeline
        scale = sum(measured.stage_seconds) / (sum(span.end - span.start for span in spans) or 1)
        self.predicted = _scaled(bars.bars_of(spans), scale)
        self._length = max(measured.seconds, timeline.time * scale)
        expected = f"{in_seconds(timeline.time * scale)}, bubble {timeline.bubble:.0%}"
        self._panels = {
            f"Measured: {in_seconds(measured.seconds)}, idle {measured.idle_share:.0%}": measured.bars,
            f"Predicted, scaled to the same work: {expected}": self.predicted,
        }

    def _title(self) -> str:
        return self._timeline._title()

    def __str__(self) -> str:
        rows = bars.as_text(self._panels, self._measured.devices, TEXT_COLUMNS / self._length, self._length)
        present = [each for each in Activity if self._measured.total(each)]
        return "\n".join(
            [self._title(), *rows, ", ".join(f"{each[0].upper()} {each}" for each in present) + "; . waiting."]
        )

    def _size(self) -> tuple[float, float]:
        width, height = bars.chart_size(len(self.predicted), self._measured.mapping, panels=2)
        return max(width, 9), height

    def _draw(self, figure: "FigureBase") -> None:
        unit, size = time_unit(self._length)
        panels = {caption: _scaled(own, 1 / size) for caption, own in self._panels.items()}
        bars.draw(figure, panels, self._measured.mapping, self._length / size, self._size()[0], self._title(), unit)


def _scaled(own: Sequence[Bar], factor: float) -> list[Bar]:
    return [bar._replace(start=bar.start * factor, end=bar.end * factor) for bar in own]


def _trace_events(process: int, name: str, own: Sequence[Bar], devices: int) -> list[dict[str, object]]:
    """In Chrome's trace event format, whose times are microseconds."""
    events: list[dict[str, object]] = [{"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}]
    for device in range(devices):
        label = {"name": f"device {device}"}
        events.append({"ph": "M", "name": "thread_name", "pid": process, "tid": device, "args": label})
    for device, start, end, activity, task in own:
        first, last = round(start * 1e9), round(end * 1e9)
        events.append(
            {
                "ph": "X",
                "name": f"stage {task.stage} {activity}" if task else activity,
                "cat": activity,
                "pid": process,
                "tid": device,
                "ts": first / 1e3,
                "dur": max(last - first - 1, 0) / 1e3,  # Perfetto drops a slice that overlaps the next by rounding
                "args": {"stage": task.stage, "micro_batch": task.micro_batch} if task else {},
            }
        )
    return events
