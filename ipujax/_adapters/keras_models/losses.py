"""A compiled model's loss on one micro-batch, in such a form that the micro-batches together give the batch's.

The trainer takes the mean of the micro-batches' losses. That is right for a mean over rows and for a penalty on the
weights. A sum over rows is multiplied by the number of micro-batches. A mean over a mask or over sample weights is
`Weighted` by their count, and since a gradient has one divisor, every term that reads the data must then share it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import NamedTuple

import jax
import jax.numpy as jnp
import keras
from keras.src.backend.common.masking import get_keras_mask

from ipujax._adapters.keras_models.metrics import CompiledMetrics
from ipujax._adapters.keras_models.staging import set_mode
from ipujax.metrics import Weighted

_STEPS = ("train_step", "test_step", "predict_step", "compute_loss_and_updates")


class _Term(NamedTuple):
    """One output's loss. Its divisor is the sum of the product of `counted` or, with none, is fixed by the shapes."""

    name: str
    counted: list[jax.Array]

    def divisor(self) -> jax.Array:
        axes, product = max(map(jnp.ndim, self.counted)), jnp.float32(1)
        for part in self.counted:
            product *= part.astype(jnp.float32).reshape(part.shape + (1,) * (axes - part.ndim))
        return product.sum()


@dataclass(frozen=True)
class CompiledLoss:
    """The `loss_fn` of a compiled model. With one part, it is Keras's own loss."""

    parts: int
    metrics: CompiledMetrics

    def __call__(self, model: keras.Model, batch: object, training: bool) -> tuple[object, dict[str, object]]:
        x, y, sample_weight = _unpacked(model, batch)
        kinds = self.metrics.start(model)
        terms = _watch_terms(model, self.parts)
        # As in Keras's own step, the inputs are not cast, and only a model that asks is told the mode.
        set_mode(model, None)
        model.autocast = False
        y_pred = model(x, **_mode_for(model.call, training))
        penalties = model.losses
        has_added = len(penalties) > sum(weight.regularizer is not None for weight in model.trainable_weights)
        # Keras adds up a penalty that has a value for each row.
        by_row = _grow_with_rows(penalties, model, x, training) if self.parts > 1 else []
        model._losses_override = [each * self.parts if i in by_row else each for i, each in enumerate(penalties)]
        loss = model.compute_loss(x, y, y_pred, sample_weight, **_mode_for(model.compute_loss, training))
        others = ["add_loss or an activity penalty"] * has_added
        others += ["the model's own compute_loss"] * overrides(model, "compute_loss")
        if not (terms or penalties or others):
            raise ValueError("The model has no loss. Compile it with one, call add_loss in a layer, or pass a loss_fn.")
        if self.parts > 1 and any(term.counted for term in terms):
            count = _shared_count(terms, others)
            loss = Weighted(loss * count, count)
            for variable in model._compile_loss.variables:  # the totals and counts of each output's mean loss
                variable.assign(variable * count)
        terms.clear()
        logs = model.compute_metrics(x, y, y_pred, sample_weight)
        return loss, self.metrics.collect(model, logs, kinds)


def _grow_with_rows(penalties: list[jax.Array], model: keras.Model, x: object, training: bool) -> list[int]:
    """Which do. A length may equal the number of rows by chance, so it tries the model on twice as many."""

    def with_more_rows(x: object) -> list[jax.Array]:
        with keras.StatelessScope(collect_losses=True):
            model(jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf]), x), **_mode_for(model.call, training))
            return model.losses

    if not any(map(jnp.shape, penalties)):
        return []
    pairs = enumerate(zip(penalties, jax.eval_shape(with_more_rows, x), strict=True))
    return [index for index, (penalty, larger) in pairs if jnp.shape(penalty) != larger.shape]


def overrides(model: keras.Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def require_usual_steps(model: keras.Model) -> None:
    if own := [method for method in _STEPS if overrides(model, method)]:
        raise ValueError(
            f"{type(model).__name__} has its own {own[0]}, which a Trainer would not call. Move its loss to "
            "compute_loss and its metrics to compute_metrics, or pass Trainer a loss_fn of (model, batch)."
        )


def _unpacked(model: keras.Model, batch: object) -> tuple[object, object, object]:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    if y is None and model.loss is not None and not overrides(model, "compute_loss"):
        raise ValueError(
            "The compiled loss needs targets, but this batch is only inputs. Give (x, y) or (x, y, sample_weight), "
            "where each may be a dict or a list."
        )
    return x, y, sample_weight


def _mode_for(method: Callable[..., object], training: bool) -> dict[str, bool]:
    return {"training": training} if "training" in signature(method).parameters else {}


def _watch_terms(model: keras.Model, parts: int) -> list[_Term]:
    """Has each output's loss add itself to the list when it is computed."""
    terms: list[_Term] = []
    if (compiled := model._compile_loss) is None:
        return terms

    def watch() -> None:
        losses = compiled._flat_losses
        losses[:] = [own._replace(loss=partial(_term, own.loss, parts, terms)) for own in losses]

    def build(y_true: object, y_pred: object) -> None:
        type(compiled).build(compiled, y_true, y_pred)
        watch()

    if compiled.built:
        watch()
    else:  # it pairs losses with outputs only once it has seen those
        compiled.build = build
    return terms


def _term(
    loss: keras.Loss, parts: int, terms: list[_Term], y_true: object, y_pred: object, sample_weight: jax.Array | None
) -> jax.Array:
    unreduced: list[jax.Array] = []

    def call(y_true: object, y_pred: object) -> jax.Array:
        unreduced.append(loss.call(y_true, y_pred))
        return unreduced[-1]

    watched = object.__new__(type(loss))
    vars(watched).update(vars(loss), call=call)
    value = watched(y_true, y_pred, sample_weight)
    if jnp.shape(value):
        raise ValueError(
            f"The loss {loss.name} has reduction={loss.reduction!r}, and so gives no single number. Leave that at its "
            "default, or use 'sum'."
        )
    masks = [mask for mask in map(get_keras_mask, [y_pred, *unreduced]) if mask is not None]
    weights = [] if sample_weight is None else [sample_weight]
    if loss.reduction == "sum":
        terms.append(_Term(loss.name, []))
        return value * parts if masks or weights or any(map(jnp.shape, unreduced)) else value
    terms.append(_Term(loss.name, masks + weights if loss.reduction == "mean_with_sample_weight" else masks))
    return value


def _shared_count(terms: list[_Term], others: list[str]) -> jax.Array:
    first = next(term for term in terms if term.counted)
    unlike = [f"the loss {own.name}" for own in terms if {*map(id, own.counted)} != {*map(id, first.counted)}]
    if unlike := unlike + others:
        raise ValueError(
            f"The loss {first.name} is a mean over a mask or over sample weights, and {unlike[0]} has another divisor. "
            "Micro-batches cannot give both as the whole batch does. Use micro_batches=1, or give that loss "
            "reduction='sum' and a loss weight. Or pass Trainer(reduction='sum'), which adds up Keras's loss of each "
            "micro-batch."
        )
    return first.divisor()
