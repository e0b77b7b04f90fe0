"""From what `Layout(schedule=...)` was given to a checked `Schedule`."""

from collections.abc import Iterable, Mapping, Sequence, Set
from functools import partial
from inspect import signature
from itertools import islice
from numbers import Integral
from typing import TypeGuard

from ipujax._util.checks import MOST_TASKS, one_of
from ipujax.schedules._formulas import FORMULAS, forward_steps, grouped, in_order_of, training_steps
from ipujax.schedules._orders import dualpipe_v, one_f_one_b, phased, zero_bubble
from ipujax.schedules._schedule import Schedule
from ipujax.schedules._tasks import Kind, Orders, ScheduleFunction, Task

BUILT_IN: dict[str, ScheduleFunction] = {
    **{formula.__name__: formula for formula in FORMULAS},
    "1f1b": one_f_one_b,
    "zero_bubble": zero_bubble,
    "dualpipe_v": dualpipe_v,
    "phased": phased,
}


def check_schedule(schedule: object) -> None:
    if isinstance(schedule, str):
        one_of("schedule", schedule, BUILT_IN)
        return
    try:
        signature(schedule).bind((), 0)  # type: ignore[arg-type]
    except TypeError:
        raise ValueError(
            f"schedule must be a name such as '1f1b', or a function of (mapping, micro_batches) that returns each "
            f"device's tasks; got {schedule!r:.200}."
        ) from None


def name_of(schedule: str | ScheduleFunction) -> str:
    """A user's function is named with brackets, so that it is never taken for a built-in schedule."""
    if isinstance(schedule, str):
        return schedule
    named = schedule.func if isinstance(schedule, partial) else schedule
    written = f"{getattr(named, '__name__', type(named).__name__)}()"
    return next((name for name, function in BUILT_IN.items() if function is schedule), written)


def make_schedule(
    schedule: str | ScheduleFunction, mapping: Sequence[int], micro_batches: int, training: bool = True
) -> Schedule:
    """Without `training` there are only forward tasks, which take the micro-batches in order."""
    name, mapping = name_of(schedule), tuple(mapping)
    stages, devices = len(mapping), max(mapping) + 1
    if max(stages, devices) * micro_batches > MOST_TASKS:
        raise ValueError(
            f"{micro_batches:,} micro-batches for a replica of {stages:,} stage(s) on {devices:,} device(s) are too "
            f"many: micro-batches times stages, or times devices, may be at most {MOST_TASKS:,}. Use fewer."
        )
    function = BUILT_IN[schedule] if isinstance(schedule, str) else schedule
    if not training and function is phased:
        forwards = [[task for task in order if task.kind is Kind.FORWARD] for order in phased(mapping, micro_batches)]
        return Schedule(name, mapping, micro_batches, forwards, training=False)
    if not training:
        steps = forward_steps(function, stages, micro_batches)
        return Schedule(name, mapping, micro_batches, in_order_of(steps, mapping), steps, training=False)
    orders = _read_orders(name, function(mapping, micro_batches), devices, len(Kind) * stages * micro_batches)
    formula = training_steps(function, stages, micro_batches) if function in FORMULAS else None
    return Schedule(name, mapping, micro_batches, orders, formula)


def forward_only(schedule: Schedule) -> Schedule:
    """What it would be without `training`."""
    own = BUILT_IN.get(schedule.name, grouped)  # a user's function has no say in forward passes
    return make_schedule(own, schedule.mapping, schedule.micro_batches, training=False)


def _read_orders(name: str, returned: object, devices: int, most_tasks: int) -> Orders:
    """It reads one more than there can be, so that an endless generator is refused like any other surplus."""
    given = list(islice(returned, devices + 1)) if _is_list(returned) else []
    lists = [order for order in given if _is_list(order)]
    if not len(given) == len(lists) == devices:
        raise ValueError(
            f"The schedule {name} must return a list of tasks for each of the {devices} device(s), as in "
            f"[[Task('F', 0, 0), ...], ...], but it returned {returned!r:.200}."
        )
    return [[_read_task(name, task) for task in islice(order, most_tasks + 1)] for order in lists]


def _is_list(value: object) -> TypeGuard[Iterable[object]]:
    return isinstance(value, Iterable) and not isinstance(value, Task | str | Mapping | Set)


def _read_task(name: str, task: object) -> Task:
    match task:
        case ("F" | "B" | "W" as kind, Integral() as stage, Integral() as micro_batch):
            return Task(kind, int(stage), int(micro_batch))
    raise ValueError(
        f"The schedule {name} lists {task!r:.200}, which is no task. Use Task(kind, stage, micro_batch), with the "
        "kind 'F', 'B' or 'W' and two whole numbers."
    )
