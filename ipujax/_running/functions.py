"""The user's loss or prediction as a function of flat arrays, with its results checked."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from ipujax._graph.traced import Arguments, Outcome, Weighting
from ipujax._state.figures import RESERVED_NAMES, nonzero
from ipujax._state.model import ModelStructure, modules_in
from ipujax._state.train_state import ModelArrays, split_variables
from ipujax._weighted import Weighted

UserFunction = Callable[..., object]
FlatFunction = Callable[[Arguments[jax.Array]], Outcome]

_NUMERIC = (jax.Array, np.ndarray, np.generic, int, float)


def _call(
    structure: ModelStructure,
    function: UserFunction,
    batch_tree: PyTreeDef,
    arrays: Arguments[jax.Array],
    training: bool,
) -> tuple[object, list[jax.Array]]:
    model_state, (seed, draws) = split_variables(arrays.state)
    try:
        parameters = set(inspect.signature(function).parameters)
    except ValueError:  # a builtin without a signature
        parameters = set()
    extras: dict[str, object] = {"training": training} if "training" in parameters else {}
    if "key" in parameters:
        extras["key"] = jax.random.fold_in(jax.random.split(jax.random.wrap_key_data(seed))[0], draws)
        draws = draws + 1

    def use(model: object) -> object:
        for module in () if training else modules_in(model):
            module.eval()
        return function(model, batch_tree.unflatten(arrays.batch), **extras)

    result, model_state = structure.call(use, ModelArrays(arrays.weights, arrays.frozen, model_state))
    return result, [*model_state, seed, draws]


def loss_function(
    structure: ModelStructure, loss_fn: UserFunction, batch_tree: PyTreeDef, training: bool, reduction: str
) -> FlatFunction:
    def function(arrays: Arguments[jax.Array]) -> Outcome:
        returned, state = _call(structure, loss_fn, batch_tree, arrays, training)
        loss, metrics = _loss_and_metrics(returned, reduction)
        results = {name: _figure(name, value) for name, value in {"loss": loss, **metrics}.items()}
        if not training:
            return Outcome(results, state)
        if not isinstance(weighted := results["loss"], Weighted):
            return Outcome(results, state, jnp.asarray(loss))
        # The total's own gradient can overflow float16, so its mean is differentiated and weighted later.
        count = jax.lax.stop_gradient(jnp.asarray(weighted.count))
        divisor = nonzero(count)
        return Outcome(results, state, jnp.asarray(weighted.total) / divisor, Weighting(count, divisor))

    return function


def prediction_function(structure: ModelStructure, fn: UserFunction, batch_tree: PyTreeDef) -> FlatFunction:
    def function(arrays: Arguments[jax.Array]) -> Outcome:
        outputs, state = _call(structure, fn, batch_tree, arrays, training=False)
        rows = len(arrays.batch[0])
        for path, leaf in jax.tree.leaves_with_path(outputs):
            if jnp.shape(leaf)[:1] != (rows,):
                raise ValueError(
                    f"predict needs one output row for each input row, but {rows} row(s) gave "
                    f"output{jax.tree_util.keystr(path)} of shape {jnp.shape(leaf)}. Pass a function that "
                    "picks per-row outputs: predict(inputs, lambda model, x: ...)."
                )
        return Outcome(outputs, state)

    return function


def _loss_and_metrics(returned: Any, reduction: str) -> tuple[Any, Mapping[str, object]]:
    loss, metrics = returned, {}
    if isinstance(returned, tuple | list) and not isinstance(returned, Weighted) and len(returned) == 2:
        loss, metrics = returned
        if not isinstance(metrics, Mapping):
            raise TypeError(
                f"loss_fn's second result must be a dict of metrics, not {type(metrics).__name__}. "
                "Return `loss, {'name': value}`, or `ipujax.Weighted(total, count)` for a sum and a count."
            )
    for part in loss if isinstance(loss, Weighted) else [loss]:
        if not isinstance(part, _NUMERIC) or jnp.shape(part) != ():
            found = f"shape {part.shape}" if hasattr(part, "shape") else f"a {type(part).__name__}"
            raise ValueError(
                f"The loss must be a scalar, but loss_fn gave {found}. Return a mean, such as `losses.mean()`, "
                "or `ipujax.Weighted(total, count)`, alone or with a dict of metrics."
            )
    if not jnp.issubdtype(dtype := jnp.result_type(loss.total if isinstance(loss, Weighted) else loss), jnp.floating):
        raise ValueError(f"The loss must be a real floating-point scalar to be differentiated, but is {dtype}.")
    if isinstance(loss, Weighted) and reduction == "sum":
        raise ValueError(
            "A Weighted loss is a mean over the batch, which contradicts reduction='sum'. Use 'running_mean' "
            "or 'mean', or return the total alone."
        )
    for name in metrics:
        if not isinstance(name, str) or name in RESERVED_NAMES:
            raise ValueError(f"A metric cannot be named {name!r}. Use a string other than {', '.join(RESERVED_NAMES)}.")
    return loss, metrics


def _figure(name: str, value: Any) -> jax.Array | Weighted:
    parts = list(value) if isinstance(value, Weighted) else [value]
    if not all(isinstance(part, _NUMERIC) for part in parts):
        raise TypeError(f"The metric {name!r} must be an array or a Weighted, not {type(value).__name__}.")
    wide = [jnp.asarray(part, jnp.promote_types(jnp.result_type(part), jnp.float32)) for part in parts]
    return Weighted(*wide) if isinstance(value, Weighted) else wide[0]
