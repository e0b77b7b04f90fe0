"""Forward-only pipelines: evaluation and prediction, on any number of rows."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import chex
import jax
import numpy as np

from ipujax._adapters.choice import is_keras_dataset, one_pass
from ipujax._runtime.protocol import Executor
from ipujax._runtime.state.arrays import StateArray
from ipujax._runtime.state.banded import AnyPlacement, stored_at
from ipujax._runtime.state.figures import Combine, NoMean, nonzero
from ipujax._runtime.state.train_state import RandomState
from ipujax._training.batch import Batch, as_batch, check_source, is_one_batch
from ipujax._training.functions import UserFunction, parameters_of
from ipujax._training.runner import Runner
from ipujax._training.totals import Logs, MetricTotals, widened
from ipujax._util.callers_mesh import back_in, callers_mesh, read_within
from ipujax.data import Batches
from ipujax.metrics import Rows, Weighted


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
        return read_within(lambda: back_in(callers_mesh()), one_pass(data))
    if data.repeat:
        raise ValueError(f"{name} is endless. Make its Batches with repeat=False.")
    return data.epoch(0)


@contextmanager
def explaining_batches(data: object) -> Iterator[None]:
    """One batch may look like a few, and the model then fails on a part of it."""
    try:
        yield
    except Exception as error:
        if isinstance(data, list | tuple) and not is_one_batch(data) and len(data) > 1 and _differ(data[0], data[1]):
            error.add_note(f"The {type(data).__name__} was taken for {len(data)} batches. If it is one, pass [batch].")
        raise


def _differ(first: object, second: object) -> bool:
    """As a batch's inputs and targets do, in more than their rows."""
    forms = [jax.tree.map(lambda leaf: getattr(leaf, "shape", ())[1:], each) for each in (first, second)]
    return forms[0] != forms[1]


class _DeviceCall(NamedTuple):
    """So many micro-batches of so many rows. Spare replicas repeat a micro-batch, and are not heard."""

    executor: Executor
    batch: Batch
    micro_batches: int
    rows: int


def _calls(runner: Runner, batch: Batch, fn: UserFunction | None) -> Iterator[_DeviceCall]:
    """Leftover rows get a call of their own. For `whole_batch`, the micro-batches shrink until none are left over."""

    def call(start: int, count: int, rows: int, gathers: bool = False) -> _DeviceCall:
        spare = -count % runner.layout.replicas
        part = batch.take(start + np.arange((count + spare) * rows) % (count * rows))
        return _DeviceCall(runner.forward_executor(part, count + spare, fn, spare=spare * gathers), part, count, rows)

    size = max(batch.rows // runner.rule.micro_batches, 1)
    count, left = divmod(batch.rows, size)
    if (first := call(0, count, size)).executor.program.rehearsal:
        size = next(rows for rows in range(size, 0, -1) if batch.rows % rows == 0)
        yield call(0, batch.rows // size, size, gathers=True)
        return
    yield first
    if left:
        yield call(count * size, 1, left)


def _forward(
    runner: Runner,
    batches: Iterable[Batch],
    fn: UserFunction | None,
    ema: bool,
    random: RandomState[np.ndarray] | None = None,
) -> Iterator[tuple[Any, int]]:
    """Results stacked by micro-batch, and the rows in each. The layout has no say in how rows are cut."""
    store = runner.store
    store.require_values()
    averaged = runner.average_positions() if ema else None
    storage, variables, averages = None, None, None
    for batch in batches:
        for executor, part, count, rows in _calls(runner, batch, fn) if batch.rows else ():
            state = runner.state_for(executor)
            if executor.storage != storage:
                storage, placements = executor.storage, executor.storage.placements
                if averaged is not None:
                    averages = _put_in_place(placements.weights, store.read(averaged))
            if averages is not None:
                state = state._replace(weights=averages)
            if variables is not None:
                state = state.with_variables(_put_in_place(placements.variables, variables))
            elif random is not None:
                seeded = jax.tree.map(lambda placement, x: placement.fill(x).stored, placements.random, random)
                state = state._replace(random=seeded)
            results, advanced = executor.forward(state, part.leaves, count)
            variables = [own.holding(stored) for own, stored in zip(placements.variables, advanced, strict=True)]
            yield jax.tree.map(lambda each: np.asarray(each)[:count], results), rows  # noqa: B023


def _put_in_place(placements: list[AnyPlacement], arrays: Sequence[StateArray]) -> list[jax.Array]:
    return [stored_at(placement, array).stored for placement, array in zip(placements, arrays, strict=True)]


class _JoinedRows:
    """Joins per-row results, and refuses the first batch whose rows would not fit the earlier ones."""

    def __init__(self, name: str) -> None:
        self._name, self._form = name, ""
        self._parts: list[chex.ArrayTree] = []

    def add(self, stacked: chex.ArrayTree) -> None:
        part = jax.tree.map(Combine.ROWS.along_first_axis, stacked)
        form = str(jax.tree.map(lambda array: array.shape[1:], part))
        if self._parts and form != self._form:
            rows = sum(len(leaf) for earlier in self._parts for leaf in jax.tree.leaves(earlier)[:1])
            raise ValueError(
                f"The rows of {self._name} cannot be joined: the first {rows} have shape {self._form}, and the next "
                f"has {form}. Pad the batches to one shape, or make a call for each shape."
            )
        self._parts.append(part)
        self._form = form

    def __bool__(self) -> bool:
        return bool(self._parts)

    def result(self) -> chex.ArrayTree:
        return jax.tree.map(lambda *pieces: np.concatenate(pieces), *self._parts)


def evaluate(runner: Runner, data: object, ema: bool, name: str = "data", keep_rows: bool = True) -> Logs:
    runner.computation.require_loss("evaluate")
    totals, joined = MetricTotals(), _JoinedRows("the metrics")
    batches = (as_batch(batch, empty_allowed=True) for batch in finite_batches(data, name))
    for results, rows in _forward(runner, batches, None, ema):
        for metric, each in results.items():
            if isinstance(each, Weighted):
                total, count = (np.sum(part, 0, dtype=float) for part in each)
                totals.add_mean(metric, total / nonzero(count), count)
            elif not isinstance(each, NoMean):
                totals.add_mean(metric, each.mean(0, dtype=float), rows * len(each))
            elif (combine := Combine.of(each)) is not Combine.ROWS:
                totals.add(metric, combine.along_first_axis(widened(np.asarray(each.value))), combine)
        if keep_rows:
            joined.add({metric: each.value for metric, each in results.items() if isinstance(each, Rows)})
    if not (logs := runner.computation.finished(totals.result())):
        raise ValueError(f"There is nothing to evaluate: {name} has no rows. If it is a generator, it may be used up.")
    return logs | joined.result() if keep_rows else logs


def predict(
    runner: Runner, inputs: object, fn: UserFunction, ema: bool, batch_size: int | None, key: jax.Array | None
) -> Any:
    random = None if key is None else _random_state(runner, fn, key)
    batches: Iterable[Batch]
    keep = slice(None)
    if isinstance(inputs, Batches | Iterator) or (hasattr(inputs, "__iter__") and _is_opaque(inputs)):
        if batch_size is not None:
            raise ValueError("batch_size cuts arrays into batches, but these inputs are batches already. Leave it out.")
        if isinstance(inputs, Batches) and inputs.shuffle:
            raise ValueError(
                "These Batches shuffle, so predictions would not line up with the rows. Use shuffle=False."
            )
        given = finite_batches(inputs, "inputs")
        if fn is call_model and is_keras_dataset(inputs):  # its batches may have targets too
            given = (batch[0] if isinstance(batch, tuple | list) else batch for batch in given)
        batches = (as_batch(batch, empty_allowed=True) for batch in given)
    elif (whole := as_batch(inputs, empty_allowed=True)).rows:
        size = batch_size or runner.batch_rows or 32 * runner.rule.micro_batches
        batches = (whole.take(slice(start, start + size)) for start in range(0, whole.rows, size))
    else:  # one made-up row tells the outputs' shapes
        batches = [whole._replace(leaves=[np.zeros((1, *x.shape[1:]), x.dtype) for x in whole.leaves])]
        keep = slice(0)
    joined = _JoinedRows("predict's outputs")
    try:
        for results, _ in _forward(runner, batches, fn, ema, random):
            joined.add(results)
    except TypeError as error:
        if fn is call_model and _is_opaque(inputs):
            error.add_note("If the batches have labels too, use predict(loader, lambda model, batch: model(batch[0])).")
        raise
    if not joined:
        raise ValueError("There is nothing to predict: inputs has no rows. If it is a generator, it may be used up.")
    return jax.tree.map(lambda rows: rows[keep], joined.result())


def _random_state(runner: Runner, fn: UserFunction, key: jax.Array) -> RandomState[np.ndarray]:
    if "key" not in parameters_of(fn):
        raise ValueError(
            "predict was given a key, but its function has no parameter named key. Pass one that has, as in "
            "predict(inputs, lambda model, x, key: ..., key=key)."
        )
    seed, draws = runner.store.shapes.random
    try:
        bits = jax.random.bits(key, seed.shape, seed.dtype)
    except (TypeError, ValueError) as error:
        raise TypeError(f"key must be one JAX random key, such as jax.random.key(0); got {key!r}.") from error
    return RandomState(np.asarray(bits), np.zeros(draws.shape, draws.dtype))


def _is_opaque(inputs: object) -> bool:
    """A loader of some other library, rather than a pytree of arrays."""
    return not is_one_batch(inputs) and jax.tree_util.all_leaves([inputs])
