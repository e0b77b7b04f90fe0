"""What devices do against time, as rows of text or of coloured bars."""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

from ipujax.schedules._simulation import Span
from ipujax.schedules._tasks import Kind, Task

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import FigureBase


class Activity(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    WEIGHT_GRADIENT = "weight gradient"
    RECOMPUTATION = "recomputation"
    UPDATE = "update"
    TRANSFER = "transfer"
    HOST = "host"
    OVERHEAD = "overhead"

    @staticmethod
    def of(task: Task) -> "Activity":
        return Activity[Kind(task.kind).name]


class Bar(NamedTuple):
    device: int
    start: float
    end: float
    activity: Activity
    task: Task | None = None


Panels = Mapping[str, Sequence[Bar]]  # by their captions

# The second shade is for every other stage of a device.
_COLOURS = {
    Activity.FORWARD: ("#6aaed6", "#c3dcef"),
    Activity.BACKWARD: ("#f29d4b", "#fbd5b0"),
    Activity.WEIGHT_GRADIENT: ("#74c08a", "#c9e8d1"),
    Activity.RECOMPUTATION: ("#a58fcf", "#d6cbea"),
    Activity.UPDATE: ("#d9595c",) * 2,
    Activity.TRANSFER: ("#333333",) * 2,
    Activity.HOST: ("#e3cf4e",) * 2,
    Activity.OVERHEAD: ("#bbbbbb",) * 2,
}
_THINNEST_INCHES, _DIGIT_INCHES, _MARGIN_INCHES = 0.012, 0.06, 1.5


def bars_of(spans: Iterable[Span]) -> list[Bar]:
    return [Bar(device, start, end, Activity.of(task), task) for task, device, start, end in spans]


def as_text(panels: Panels, devices: int, columns_per_unit: float, length: float | None = None) -> list[str]:
    """Each caption, and below it a row for each device. Without a `length`, a panel ends with its last bar."""
    return [
        line
        for caption, bars in panels.items()
        for line in (caption, *_rows(bars, devices, columns_per_unit, length or max(bar.end for bar in bars)))
    ]


def _rows(bars: Sequence[Bar], devices: int, columns_per_unit: float, length: float) -> list[str]:
    """A task that is too short for a column gets one where the device would look idle."""
    rows = [["."] * round(length * columns_per_unit) for _ in range(devices)]
    for device, start, end, activity, task in sorted(bars, key=lambda bar: bar.start - bar.end):
        left, right, letter = round(start * columns_per_unit), round(end * columns_per_unit), activity[0].upper()
        if left == right and task and end > start and rows[device][left : left + 1] == ["."]:
            right += 1
        label = f"{letter}{task.micro_batch}" if task else letter
        width = right - left
        rows[device][left:right] = (label if len(label) <= width else letter).ljust(width, "-")[:width]
    return [f"  device {device:<2} {''.join(row)}" for device, row in enumerate(rows)]


def chart_size(tasks: int, mapping: Sequence[int], panels: int) -> tuple[float, float]:
    devices = max(mapping) + 1
    return min(max(8, 0.2 * (tasks / devices + 2 * len(mapping))), 22), 1 + panels * (0.75 + 0.31 * devices)


def draw(
    figure: "FigureBase", panels: Panels, mapping: Sequence[int], length: float, inches: float, title: str, unit: str
) -> "Axes":
    """One panel above another. It returns the lowest, which has the axis of time."""
    axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axis, (caption, bars) in zip(axes, panels.items(), strict=True):
        _draw_panel(axis, bars, mapping, length, inches)
        axis.set_title(caption, loc="left", size=10)
    axis.set_xlabel(f"time in {unit}; numbers are micro-batches")
    _add_legend(figure, next(iter(panels.values())), mapping)
    figure.suptitle(title, weight="bold", size=11, parse_math=False)
    return axis


def _draw_panel(axis: "Axes", bars: Sequence[Bar], mapping: Sequence[int], length: float, inches: float) -> None:
    """Tasks that would be too thin to see are widened, and drawn last."""
    per_inch = length / (inches - _MARGIN_INCHES)

    def colour(bar: Bar) -> str:
        return _COLOURS[bar.activity][mapping[: bar.task.stage].count(bar.device) % 2 if bar.task else 0]

    is_thin = [bar.end - bar.start < 3 * _THINNEST_INCHES * per_inch for bar in bars]
    for thin in (False, True):
        own = [bar for bar, flag in zip(bars, is_thin, strict=True) if flag == thin and bar.end > bar.start]
        widths = [max(bar.end - bar.start, _THINNEST_INCHES * per_inch * bool(bar.task)) for bar in own]
        places, starts, colours = [bar.device for bar in own], [bar.start for bar in own], list(map(colour, own))
        axis.barh(places, widths, 0.86, starts, color=colours, edgecolor="white", linewidth=0 if thin else 0.5)
    for device, start, end, _, task in bars:
        if task and end - start > _DIGIT_INCHES * per_inch * len(label := str(task.micro_batch)):
            axis.text((start + end) / 2, device, label, ha="center", va="center", size=6.5, in_layout=False)
    stages = [[str(s) for s, on in enumerate(mapping) if on == d] for d in range(max(mapping) + 1)]
    axis.set(
        yticks=range(len(stages)),
        yticklabels=[f"{device} ({', '.join(own)})" for device, own in enumerate(stages)],
        ylim=(len(stages) - 0.5, -0.5),
        xlim=(0, length),
    )
    axis.set_ylabel("device (stages)", size=9)


def _add_legend(figure: "FigureBase", bars: Sequence[Bar], mapping: Sequence[int]) -> None:
    from matplotlib.patches import Patch

    present = {bar.activity for bar in bars}
    handles = [Patch(color=_COLOURS[activity][0], label=activity) for activity in Activity if activity in present]
    handles.append(Patch(facecolor="white", edgecolor="#999999", label="waiting"))
    if len(set(mapping)) < len(mapping):
        handles.append(Patch(color="#e6e6e6", label="lighter: the device's next stage"))
    figure.legend(handles=handles, loc="outside lower center", ncols=min(len(handles), 8), frameon=False, fontsize=8)
