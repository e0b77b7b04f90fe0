"""Forward-only pipelines: evaluation and prediction, on any number of rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ipujax._running.batch import Batch, as_batch
from ipujax._running.functions import UserFunction
from ipujax._running.means import Logs, Means
from ipujax._running.runner import Runner
from ipujax._running.sources import check_source, is_one_batch
from ipujax._state.arrays import HeldArray
from ipujax._state.banded import AnyHome, stored_at
from ipujax._state.figures import nonzero
from ipujax._weighted import Weighted
from ipujax.data import Batches


def call_model(model: object, inputs: object) -> object:
    if not callable(model):
        raise TypeError(
            f"A {type(model).__name__} cannot be called. Say how to apply it: predict(inputs, lambda model, x: ...)."
        )
    return model(inputs)


def finite_batches(data: Any, name: str) -> Iterable[object]:
    if is_one_batch(data):
        return [data]
    check_source(data, name)
    if not isinstance(data, Batches):
        return data
    if data.repeat:
        raise ValueError(f"{name} is endless. Make its Batches with repeat=False.")
    return data.epoch(0)


def _forward(runner: Runner, batches: Iterable[Batch], fn: UserFunction | None, ema: bool) -> Iterator[tuple[Any, int]]:
    """Results stacked by micro-batch, and the rows in each. The layout has no say in how rows are cut."""
    store, replicas = runner.store, runner.layout.replicas
    store.require_values()
    averaged = runner.average_positions() if ema else None
    storage, variables, averages = None, None, None
    for batch in batches:
        size = max(batch.rows // runner.rule.micro_batches, 1)
        whole = batch.rows - batch.rows % size
        for start, count, rows in ((0, whole // size, size), (whole, 1, batch.rows - whole)):
            if not count * rows:
                continue
            padded = -(-count // replicas) * replicas  # spare replicas repeat a micro-batch, and are not heard
            part = batch.take(start + np.arange(padded * rows) % (count * rows))
            executor = runner.forward_executor(part, padded, fn)
            state = runner.state_for(executor)
            if executor.storage != storage:
                storage, homes = executor.storage, executor.storage.homes
                if averaged is not None:
                    averages = _at_home(homes.weights, store.read(averaged))
            if averages is not None:
                state = state._replace(weights=averages)
            if variables is not None:
                state = state.with_variables(_at_home(homes.variables, variables))
            results, advanced = executor.forward(state, part.leaves, count)
            variables = [home.holding(stored) for home, stored in zip(homes.variables, advanced, strict=True)]
            yield jax.tree.map(lambda each: np.asarray(each)[:count], results), rows  # noqa: B023


def _at_home(homes: list[AnyHome], arrays: Sequence[HeldArray]) -> list[jax.Array]:
    return [stored_at(home, array)[1] for home, array in zip(homes, arrays, strict=True)]


def evaluate(runner: Runner, data: object, ema: bool, name: str = "data") -> Logs:
    runner.computation.require_loss("evaluate")
    means = Means()
    batches = (as_batch(batch, empty_allowed=True) for batch in finite_batches(data, name))
    for results, rows in _forward(runner, batches, None, ema):
        for metric, each in results.items():
            if isinstance(each, Weighted):
                total, count = (np.sum(part, 0, dtype=float) for part in each)
                means.add(metric, total / nonzero(count), count)
            else:
                means.add(metric, each.mean(0, dtype=float), rows * len(each))
    if not means.sums:
        raise ValueError(f"There is nothing to evaluate: {name} has no rows. If it is a generator, it may be used up.")
    return means.result()


def predict(runner: Runner, inputs: object, fn: UserFunction, ema: bool, batch_size: int | None) -> Any:
    batches: Iterable[Batch]
    keep = slice(None)
    if isinstance(inputs, Batches | Iterator) or (hasattr(inputs, "__iter__") and _is_opaque(inputs)):
        if batch_size is not None:
            raise ValueError("batch_size cuts arrays into batches, but these inputs are batches already. Leave it out.")
        if isinstance(inputs, Batches) and inputs.shuffle:
            raise ValueError(
                "These Batches shuffle, so predictions would not line up with the rows. Use shuffle=False."
            )
        batches = (as_batch(batch, empty_allowed=True) for batch in finite_batches(inputs, "inputs"))
    elif (whole := as_batch(inputs, empty_allowed=True)).rows:
        size = batch_size or runner.batch_rows or 32 * runner.rule.micro_batches
        batches = (whole.take(slice(start, start + size)) for start in range(0, whole.rows, size))
    else:  # one made-up row tells the outputs' shapes
        batches, keep = (
            [Batch(whole.tree, [np.zeros((1, *x.shape[1:]), x.dtype) for x in whole.leaves])],
            slice(0),
        )
    parts = [results for results, _ in _forward(runner, batches, fn, ema)]
    if not parts:
        raise ValueError("There is nothing to predict: inputs has no rows. If it is a generator, it may be used up.")

    def join(*pieces: np.ndarray) -> np.ndarray:
        return np.concatenate([piece.reshape(len(piece) * piece.shape[1], *piece.shape[2:]) for piece in pieces])[keep]

    return jax.tree.map(join, *parts)


def _is_opaque(inputs: object) -> bool:
    """A loader of some other library, rather than a pytree of arrays."""
    return not is_one_batch(inputs) and jax.tree_util.all_leaves([inputs])
