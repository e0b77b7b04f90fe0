"""The order in which each device works through its tasks."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ipujax.schedules._formulas import FORMULAS, in_order_of, training_steps
from ipujax.schedules._simulation import start_times
from ipujax.schedules._tasks import Kind, Phase, Task


@dataclass(frozen=True)
class Schedule:
    """One update of one replica. Making one checks that it can be run.

    Attributes:
        mapping: The device of each stage.
        orders: Each device's tasks, in the order that it runs them.
        formula: For a schedule that is defined by when its tasks run, and not only by their order: each one's step.
        training: Whether it has backward tasks.
    """

    name: str
    mapping: tuple[int, ...]
    micro_batches: int
    orders: Sequence[Sequence[Task]]
    formula: Mapping[Task, int] | None = None
    training: bool = True

    def __post_init__(self) -> None:
        given = Counter(task for order in self.orders for task in order)
        needed = {Task(*phase, m) for phase in self.phases for m in range(self.micro_batches)}
        for device, order in enumerate(self.orders):
            for task in order:
                if task not in needed or given[task] > 1:
                    fault = "occurs twice" if task in needed else "is no task of this pipeline"
                    raise ValueError(f"In the schedule {self.name}, {task} {fault}. List each task once.")
                if (own := self.mapping[task.stage]) != device:
                    raise ValueError(f"The schedule {self.name} gives {task} to device {device}. Move it to {own}.")
        if missing := needed.difference(given):
            every = "F, B and W" if self.splits_backward else "F and B"
            raise ValueError(
                f"The schedule {self.name} lacks {min(missing)}. List {every} once for each stage and micro-batch."
            )
        _ = self.earliest_steps  # raises if the devices would wait for each other

    @property
    def stages(self) -> int:
        return len(self.mapping)

    @property
    def devices(self) -> int:
        return max(self.mapping) + 1

    @cached_property
    def phases(self) -> list[Phase]:
        """If any stage has a weight-gradient task, every stage must."""
        splits = any(task.kind == Kind.WEIGHT_GRADIENT for order in self.orders for task in order)
        kinds = list(Kind)[: 1 + self.training + splits]
        return sorted(Phase(kind, stage) for kind in kinds for stage in range(self.stages))

    @property
    def splits_backward(self) -> bool:
        return Phase(Kind.WEIGHT_GRADIENT, 0) in self.phases

    @cached_property
    def earliest_steps(self) -> dict[Task, int]:
        """When each task would start if every task took one step."""
        return {task: int(start) for task, start in start_times(self.orders, self.stages, lambda _: 1).items()}

    @cached_property
    def steps(self) -> Mapping[Task, int]:
        """When each task runs, in as few steps as we know of for these orders. A step may have several of a device."""
        if self.formula is not None:
            return self.formula
        tables = [] if self.splits_backward else (training_steps(f, self.stages, self.micro_batches) for f in FORMULAS)
        alike = (table for table in tables if in_order_of(table, self.mapping) == self.orders)
        return min([self.earliest_steps, *alike], key=lambda table: max(table.values()))

    def first_out_of_order(self, phase: Phase) -> Task | None:
        """The first task of that phase to run before one for an earlier micro-batch."""
        own = (task for task in self.orders[self.mapping[phase.stage]] if (task.kind, task.stage) == phase)
        return next((task for m, task in enumerate(own) if task.micro_batch != m), None)
