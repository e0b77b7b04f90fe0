"""A Keras model's metrics, over any number of micro-batches.

A metric keeps totals in variables, such as AUC's true positives at each threshold, and makes its result from them.
Each micro-batch starts from reset variables, and reports them as `Sum`s. The trainer combines those over an update, an
epoch or an evaluation, and only then is the result made.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial

import jax
import keras
from jax.extend.core import Var

from ipujax._adapters.keras_models.copies import copy_of, keeping_names
from ipujax._compiler.tracing.equations import variables
from ipujax._compiler.tracing.flattening import trace
from ipujax.metrics import Max, Min, Sum

Kinds = dict[int, type[Sum | Max | Min]]  # how each variable combines, by its id; `Sum` if it is left out

_TOTAL = "keras/total/"
_COMBINING: dict[str, type[Sum | Max | Min]] = {"add": Sum, "sub": Sum, "max": Max, "min": Min}


class CompiledMetrics:
    """Keras makes most metrics only when it first sees the outputs. So these are known once the loss is traced."""

    def __init__(self) -> None:
        self._finish: Callable[[Mapping[str, object]], dict[str, jax.Array]] | None = None

    def start(self, model: keras.Model) -> Kinds:
        """Comes before the model's call. The result is filled in as the user's own metrics are updated."""
        kinds: Kinds = {}
        model.reset_metrics()
        for metric in [*model.metrics, *_given_to_compile(model)]:
            if isinstance(metric, keras.Metric) and not type(metric).update_state.__module__.startswith("keras."):
                vars(metric)["update_state"] = partial(_checked_update, metric, kinds)
        return kinds

    def collect(self, model: keras.Model, logs: Mapping[str, object], kinds: Kinds) -> dict[str, object]:
        """The totals, and any other figures in the `logs` of `compute_metrics`."""
        own = _variables_of(model)
        values, results = [variable.value for variable in own], model.get_metrics_result()
        model.reset_metrics()
        figures = {name: value for name, value in logs.items() if name not in results and name != "loss"}
        combined = [kinds.get(id(variable), Sum) for variable in own]
        for index, (variable, value, kind) in enumerate(zip(own, values, combined, strict=True)):
            figures[f"{_TOTAL}{index}"] = kind(value - variable.value if kind is Sum else value)
        if self._finish is None:
            self._finish = jax.jit(partial(_results, copy_of(model, lambda _: None), combined))
        return figures

    def finished(self, figures: Mapping[str, object]) -> dict[str, object]:
        totals = {name: value for name, value in figures.items() if name.startswith(_TOTAL)}
        rest = {name: value for name, value in figures.items() if name not in totals}
        return rest | self._finish(totals) if totals and self._finish is not None else rest


def rises(model: keras.Model, name: str) -> bool:
    """Whether that is the name in the logs of a metric which Keras takes to be better when it is higher."""
    for given in [*model.metrics, *_given_to_compile(model)]:
        own = given if isinstance(given, str) else getattr(given, "name", getattr(given, "__name__", ""))
        if re.fullmatch(rf"(.*_)?{re.escape(own)}(_\d+)?", name):
            with keeping_names():
                is_accuracy = own.lower() == "acc" or own.lower().endswith("accuracy")
                if is_accuracy or getattr(keras.metrics.get(given), "_direction", None) == "up":
                    return True
    return False


def _given_to_compile(model: keras.Model) -> list[object]:
    if (compiled := model._compile_metrics) is None:
        return []
    return [each for each in keras.tree.flatten([compiled._user_metrics, compiled._user_weighted_metrics]) if each]


def _variables_of(model: keras.Model) -> list[keras.Variable]:
    """The trainer reports the loss itself."""
    return list({id(own): own for each in model.metrics if each.name != "loss" for own in each.variables}.values())


@keeping_names()
def _results(model: keras.Model, kinds: list[type], totals: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    with keras.StatelessScope():
        model.reset_metrics()
        for index, (variable, kind) in enumerate(zip(_variables_of(model), kinds, strict=True)):
            total = totals[f"{_TOTAL}{index}"].astype(variable.dtype)
            variable.assign(variable.value + total if kind is Sum else total)
        return {name: value for name, value in model.get_metrics_result().items() if name != "loss"}


def _checked_update(metric: keras.Metric, kinds: Kinds, /, *arguments: object, **keywords: object) -> object:
    """Also traces the update by itself, to see how each variable's new value follows from its old one."""
    update = partial(type(metric).update_state, metric, *arguments, **keywords)
    result, own = update(), metric.variables  # the first update may make them

    def updated(*old: jax.Array) -> list[jax.Array]:
        with keras.StatelessScope(list(zip(own, old, strict=True)), initialize_variables=False):
            update()
            return [variable.value for variable in own]

    flat = trace(updated, [jax.ShapeDtypeStruct(variable.shape, variable.dtype) for variable in own])
    # For each value that depends on the old ones: the one that it carries on, and the ways in which it does.
    carried: dict[Var, tuple[Var, set[type | None]]] = {old: (old, set()) for old in flat.inputs}
    for equation in flat.equations:
        if sources := [var for var in variables(equation.invars) if var in carried]:
            name, (origin, ways) = equation.primitive.name, carried[sources[0]]
            if len(sources) > 1 or (name == "sub" and equation.invars[0] is not sources[0]):
                name = "other"
            ways = ways if name == "convert_element_type" else ways | {_COMBINING.get(name)}
            carried |= dict.fromkeys(equation.outvars, (origin, ways))
    for variable, old, new in zip(own, flat.inputs, flat.outputs, strict=True):
        source, ways = carried[new] if isinstance(new, Var) and new in carried else (None, set())
        if source is not old or len(ways) > 1 or None in ways:
            raise ValueError(
                f"The metric {metric.name} cannot be combined over micro-batches, as update_state does not keep a sum, "
                f"a maximum or a minimum in its variable {variable.name}. Keep totals with assign_add, and make the "
                "figure from them in result."
            )
        kinds.update({id(variable): way for way in _COMBINING.values() if way in ways})
    return result
