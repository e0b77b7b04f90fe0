"""The numbers that report on an update."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ipujax._runtime.state.arrays import Array
from ipujax.metrics import Max, Min, Rows, Sum, Weighted

RESERVED_NAMES = ("loss", "micro_losses", "grad_norm", "loss_scale", "skipped", "skipped_updates")

NoMean = Sum | Max | Min | Rows
Results = Mapping[str, jax.Array | Weighted | NoMean]  # the loss and the metrics, stacked by micro-batch


@jax.tree_util.register_static
class Combine(StrEnum):
    """How the values of a metric that is no mean are put together."""

    SUM = "sum"
    MAX = "max"
    MIN = "min"
    ROWS = "rows"

    @classmethod
    def of(cls, metric: NoMean) -> "Combine":
        return {Sum: cls.SUM, Max: cls.MAX, Min: cls.MIN, Rows: cls.ROWS}[type(metric)]

    def along_first_axis(self, stacked: Array) -> Array:
        if self is Combine.ROWS:
            return stacked.reshape(len(stacked) * stacked.shape[1], *stacked.shape[2:])
        if self is Combine.SUM:
            return stacked.sum(0)
        return stacked.max(0) if self is Combine.MAX else stacked.min(0)


class Report(NamedTuple):
    figures: dict[str, jax.Array]
    counts: dict[str, jax.Array | None]  # for each mean among the results: its `Weighted` count, if it has one
    others: dict[str, Combine]  # the results that are no means
    trapped: jax.Array


def nonzero(count: Array) -> Array:
    """A divisor that makes the mean of nothing 0."""
    return count + (count == 0).astype(count.dtype)


def counted_once(results: Results, is_repeated: Results, micro_batches: int) -> Results:
    """Makes the figures that every micro-batch repeats, as after `whole_batch`, add up to one of them."""
    once = dict(results)
    for name, each in results.items():
        if not jax.tree.leaves(is_repeated[name])[0]:
            continue
        if isinstance(each, Weighted):
            once[name] = Weighted(*(jnp.asarray(part) / micro_batches for part in each))
        elif isinstance(each, Sum):
            once[name] = Sum(jnp.asarray(each.value).at[1:].set(0))
    return once


def summarise(results: Results) -> Report:
    """Combines the micro-batches."""
    report = Report({}, {}, {}, jnp.asarray(False))
    for name, each in results.items():
        if isinstance(each, Weighted):
            report.counts[name] = count = jnp.sum(each.count, 0)
            report.figures[name] = jnp.sum(each.total, 0) / nonzero(count)
        elif isinstance(each, NoMean):
            report.others[name] = Combine.of(each)
            report.figures[name] = Combine.of(each).along_first_axis(jnp.asarray(each.value))
        else:
            report.counts[name], report.figures[name] = None, each.mean(0)
    losses = results["loss"]
    if isinstance(losses, Weighted):
        losses = jnp.asarray(losses.total) / nonzero(jnp.asarray(losses.count))
    report.figures["micro_losses"] = jnp.asarray(losses)
    return report
