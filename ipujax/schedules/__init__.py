"""The order in which each device works through its tasks.

A schedule is a function `(mapping, micro_batches)` that returns a list of `Task`s for each device. `mapping` has
the device of each stage, and `micro_batches` counts one replica's. The built-in ones here are such functions too.
"""

from ipujax.schedules._formulas import gpipe, grouped, interleaved, sequential
from ipujax.schedules._orders import dualpipe_v, one_f_one_b, phased, zero_bubble
from ipujax.schedules._tasks import Task

__all__ = [
    "Task",
    "dualpipe_v",
    "gpipe",
    "grouped",
    "interleaved",
    "one_f_one_b",
    "phased",
    "sequential",
    "zero_bubble",
]
