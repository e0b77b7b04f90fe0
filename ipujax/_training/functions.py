"""The user's loss or prediction as a function of flat arrays, with its results checked."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike, DTypeLike

from ipujax._adapters.protocol import ModelAdapter, ModelArrays
from ipujax._compiler.traced import Arguments, Outcome, Weighting
from ipujax._runtime.state.figures import RESERVED_NAMES, NoMean, nonzero
from ipujax._runtime.state.train_state import split_variables
from ipujax._training.batch import rebuilt
from ipujax._util.key_orders import KeyOrders, in_key_orders
from ipujax.metrics import Rows, Weighted

UserFunction = Callable[..., object]
FlatFunction = Callable[[Arguments[jax.Array]], Outcome]

_NUMERIC = (jax.Array, np.ndarray, np.generic, int, float)


class BatchForm(NamedTuple):
    tree: PyTreeDef
    key_orders: KeyOrders


def parameters_of(function: UserFunction) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a builtin without a signature
        return {}


def _takes_update(loss_fn: UserFunction) -> bool:
    """The name may also be that of the batch, of a flag, or of an argument that is bound already."""
    parameters = parameters_of(loss_fn)
    if "update" not in list(parameters)[2:] or isinstance(parameters["update"].default, bool):
        return False
    return not (isinstance(loss_fn, partial) and "update" in loss_fn.keywords)


def _require_fitting_signature(function: UserFunction, extras: Mapping[str, object]) -> None:
    try:
        inspect.signature(function, follow_wrapped=False).bind("model", "batch", **extras)
    except ValueError:  # a builtin without a signature
        pass
    except TypeError as error:
        raise TypeError(
            f"{getattr(function, '__name__', 'The function')} cannot be called as (model, batch): {error}. The whole "
            "batch is one argument, so unpack it inside, as in `x, y = batch`. Bind others with functools.partial."
        ) from None


def _call(
    adapter: ModelAdapter, function: UserFunction, form: BatchForm, arrays: Arguments[jax.Array], training: bool
) -> tuple[object, list[jax.Array]]:
    model_state, (seed, draws), updates = split_variables(arrays.state)
    parameters = parameters_of(function)
    extras: dict[str, object] = {"training": training} if "training" in parameters else {}

    def next_key() -> jax.Array:
        nonlocal draws
        key = jax.random.fold_in(jax.random.split(jax.random.wrap_key_data(seed))[0], draws)
        draws = draws + 1
        return key

    if "key" in parameters:
        extras["key"] = next_key()
    _require_fitting_signature(function, extras)

    batch = in_key_orders(rebuilt(form.tree, arrays.batch), form.key_orders if adapter.keeps_key_order else ())

    def use(model: object) -> object:
        return function(model, batch, **extras)

    weights = [weight.astype(own.dtype) for weight, own in zip(arrays.weights, adapter.shapes.weights, strict=True)]
    result, model_state = adapter.call(use, ModelArrays(weights, arrays.frozen, model_state), training, next_key)
    return result, [*model_state, seed, draws, updates]


def loss_function(
    adapter: ModelAdapter, loss_fn: UserFunction, form: BatchForm, training: bool, reduction: str
) -> FlatFunction:
    def function(arrays: Arguments[jax.Array]) -> Outcome:
        *_, updates = split_variables(arrays.state)
        own = partial(loss_fn, update=updates) if _takes_update(loss_fn) else loss_fn
        returned, state = _call(adapter, own, form, arrays, training)
        loss, metrics = _loss_and_metrics(returned, reduction)
        results = {
            name: _figure(name, value, len(arrays.batch[0])) for name, value in {"loss": loss, **metrics}.items()
        }
        if not training:
            return Outcome(results, state)
        if not isinstance(weighted := results["loss"], Weighted):
            return Outcome(results, state, jnp.asarray(loss))
        # The total's own gradient can overflow float16, so its mean is differentiated and weighted later.
        count = jax.lax.stop_gradient(jnp.asarray(weighted.count))
        divisor = nonzero(count)
        return Outcome(results, state, jnp.asarray(weighted.total) / divisor, Weighting(count, divisor))

    return function


def prediction_function(adapter: ModelAdapter, fn: UserFunction, form: BatchForm) -> FlatFunction:
    def function(arrays: Arguments[jax.Array]) -> Outcome:
        outputs, state = _call(adapter, fn, form, arrays, training=False)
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
                "Return `loss, {'name': value}`, with the loss first, and outputs as `ipujax.metrics.Rows(outputs)`. "
                "For a sum and a count, return `ipujax.Weighted(total, count)`."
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


def _figure(name: str, value: Any, rows: int) -> jax.Array | Weighted | NoMean:
    parts = list(value) if isinstance(value, Weighted) else [value.value if isinstance(value, NoMean) else value]
    for part in parts:
        if not isinstance(part, _NUMERIC):
            raise TypeError(
                f"The metric {name!r} must be an array, alone or in a Weighted or one of ipujax.metrics, not "
                f"{type(part).__name__}. Of a tuple, such as what a model has sown, take one element."
            )
    if isinstance(value, Rows):
        if jnp.shape(value.value)[:1] != (rows,):
            raise ValueError(
                f"The metric {name!r} is Rows, so needs one value for each of the micro-batch's {rows} row(s), but "
                f"has shape {jnp.shape(value.value)}. Put the rows first, or return it without Rows."
            )
        return Rows(jnp.asarray(value.value))
    if isinstance(value, NoMean):
        is_float = jnp.issubdtype(jnp.result_type(value.value), jnp.inexact)
        return type(value)(_at_least(value.value, jnp.float32 if is_float else jnp.int32))
    wide = [_at_least(part, jnp.float32) for part in parts]
    return Weighted(*wide) if isinstance(value, Weighted) else wide[0]


def _at_least(value: ArrayLike, dtype: DTypeLike) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        wide = jnp.promote_types(jnp.result_type(value), dtype)
    return jnp.asarray(value, jax.dtypes.canonicalize_dtype(wide))
