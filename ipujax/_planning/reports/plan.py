"""Everything that can be said about an update before it runs, and its table of stages."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ipujax._planning.reports.display import Displayable, Stacked, Table, Words, abbreviated, in_bytes
from ipujax._planning.reports.memory import Memory
from ipujax._planning.reports.timeline import Timeline
from ipujax._util.names import parent_of

_BAND = re.compile(r"(.*?)(\[(?::, )*\d+:\d+\])?", re.DOTALL)


@dataclass(frozen=True)
class StageSummary:
    """What one stage holds, and what it computes and sends for one micro-batch. FLOPs are those of products.

    Attributes:
        weights: The bytes of each weight it uses, frozen ones too, by path.
        backward_flops: Including recomputation, but not `weight_gradient_flops`.
        weight_gradient_flops: What "zero_bubble" puts off; 0 under other schedules.
        activation_bytes: What its backward pass needs from its forward pass. Where the two run as one program,
            the compiler keeps less, and this is no more than the device's scratch.

    Example:
        >>> last = trainer.plan(batch).stages[-1]
        >>> last.device, last.weights
        (1, {'second/kernel': 4})
    """

    device: int
    weights: dict[str, int]
    parameters: int
    forward_flops: int
    backward_flops: int
    weight_gradient_flops: int
    sent_bytes: int
    activation_bytes: int

    @property
    def layers(self) -> list[str]:
        """The modules whose weights it uses. A range such as "[0:2]" follows a stack of which it has only part."""
        return list(dict.fromkeys(map(layer_of, self.weights)))

    @property
    def flops(self) -> int:
        return self.forward_flops + self.backward_flops + self.weight_gradient_flops


class Stages(Stacked):
    """A sequence of `StageSummary`, and the `rows` of a micro-batch.

    Example:
        >>> stages = trainer.plan(batch).stages
        >>> len(stages), stages.rows
        (2, 2)
    """

    def __init__(self, stages: list[StageSummary], rows: int, replicas: int) -> None:
        self._stages, self.rows, self._replicas = stages, rows, replicas

    def __len__(self) -> int:
        return len(self._stages)

    def __getitem__(self, index: int) -> StageSummary:
        return self._stages[index]

    def __iter__(self) -> Iterator[StageSummary]:
        return iter(self._stages)

    def _parts(self) -> list[Displayable]:
        header = ["stage", "device", "layers", "parameters", "weights", "forward FLOPs", "backward FLOPs", "sends"]
        rows = [
            [
                str(index),
                str(stage.device),
                few(stage.layers),
                f"{stage.parameters:,}",
                in_bytes(sum(stage.weights.values())),
                abbreviated(stage.forward_flops),
                abbreviated(stage.flops - stage.forward_flops),
                in_bytes(stage.sent_bytes),
            ]
            for index, stage in enumerate(self)
        ]
        title = f"Stages of {self._replicas} replica(s), for a micro-batch of {self.rows} row(s)"
        return [Table(title, header, rows, left=["layers"])]


class Plan(Stacked):
    """What an update will hold and do. It and each of its three parts print, show in a notebook and `save`.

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
        return [self.stages, self.memory, self.timeline, Words("Executor", self.executor)]


def _path_and_band(name: str) -> tuple[str, str]:
    path, band = parts.groups("") if (parts := _BAND.fullmatch(name)) else (name, "")
    return path, band


def layer_of(weight: str) -> str:
    path, band = _path_and_band(weight)
    return (parent_of(path) or path) + band


def few(layers: list[str]) -> str:
    """For a table's cell. The modules within the same layers of a stack count as one, such as "blocks[2:5]"."""
    by_stack: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path, band in map(_path_and_band, layers):
        by_stack[path.partition("/")[0] if band else path, band].append(path)
    layers = [(posixpath.commonpath(paths) if band else paths[0]) + band for (_, band), paths in by_stack.items()]
    return ", ".join(layers) or "-" if len(layers) <= 3 else f"{layers[0]} ... {layers[-1]} ({len(layers)} layers)"
