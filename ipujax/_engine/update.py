"""From a batch's gradient to the next training state, and the figures that report on it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ipujax._engine.storage import TrainState
from ipujax._precision import Precision
from ipujax._weighted import Weighted
from ipujax.optim._ema import advance_average, start_average
from ipujax.optim._loss_scale import LossScale, LossScaledState, as_loss_scale, start_scale, unscale
from ipujax.optim._rounding import HALF_TYPES, stochastic_round
from ipujax.optim._trees import cast_like, widen

RESERVED_NAMES = ("loss", "micro_losses", "grad_norm", "loss_scale", "skipped", "skipped_updates")


class Report(NamedTuple):
    figures: dict[str, Any]
    counts: dict[str, Any]  # for the loss and each metric: its `Weighted` count, or None
    trapped: Any = False


@dataclass(frozen=True)
class Rule:
    """Everything about an update that no layout can change."""

    optimizer: optax.GradientTransformationExtraArgs
    weight_tree: Any
    micro_batches: int
    reduction: str
    precision: Precision
    ema: Any
    seed: int

    @property
    def loss_scale(self) -> LossScale | None:
        return None if self.precision.loss_scale is None else as_loss_scale(self.precision.loss_scale)

    def start(self, weights: list[Any], model_state: list[Any]) -> TrainState:
        optimizer = self.optimizer.init(self.weight_tree.unflatten(widen(weights)))
        if _find(optimizer, lambda node: isinstance(node, LossScaledState)):
            raise ValueError(
                "optim.loss_scaled would divide gradients that the Trainer has not scaled. Pass the plain "
                "optimizer, with precision=ipujax.Precision(loss_scale=...)."
            )
        ema = None if self.ema is None else start_average(weights)
        scale = None if self.loss_scale is None else start_scale(self.loss_scale)
        return TrainState(weights, optimizer, ema, model_state, scale, jnp.zeros((), jnp.int32))

    def true_gradients(self, state: TrainState, scaled: list[Any]) -> list[Any]:
        return scaled if state.scale is None else unscale(scaled, state.scale)

    def apply(self, state: TrainState, gradients: list[Any], loss: Any, objective: Any = None) -> TrainState:
        """The new weights, optimizer state and average. `objective` maps weights to the loss."""
        params, grads = (self.weight_tree.unflatten(leaves) for leaves in (widen(state.weights), gradients))
        try:
            steps, optimizer = self.optimizer.update(grads, state.optimizer, params, value=loss)
        except TypeError as error:
            if "value_fn" not in str(error):
                raise
            if objective is None:  # a replay follows the direction, but does not search along it
                objective = lambda _: loss  # noqa: E731
            size = self.micro_batches if self.reduction == "sum" else 1
            search = {"value": loss * size, "value_fn": lambda tree: objective(jax.tree.leaves(tree)) * size}
            steps, optimizer = self.optimizer.update(grads, state.optimizer, params, grad=grads, **search)
        weights = self._round(jax.tree.leaves(optax.apply_updates(params, steps)), state)
        ema = None if self.ema is None else advance_average(state.ema, weights, self.ema)
        return state._replace(weights=weights, optimizer=cast_like(optimizer, state.optimizer), ema=ema)

    def _round(self, exact: list[Any], state: TrainState) -> list[Any]:
        if not self.precision.stochastic_rounding:
            return cast_like(exact, state.weights)
        key = jax.random.fold_in(jax.random.wrap_key_data(state.model_state[SEED]), state.updates)
        return [
            stochastic_round(new, old.dtype, jax.random.fold_in(key, i)) if old.dtype in HALF_TYPES else new
            for i, (new, old) in enumerate(zip(exact, state.weights, strict=True))
        ]


SEED, DRAWS = -2, -1  # the trainer's own random state ends the model's


def divide(total: Any, count: Any) -> Any:
    return total / (count + (count == 0))


def summarise(results: dict[str, Any]) -> Report:
    """Means over the micro-batches."""
    figures, counts = {}, dict.fromkeys(results)
    for name, each in results.items():
        if isinstance(each, Weighted):
            counts[name] = jnp.sum(each.count, 0)
            figures[name] = divide(jnp.sum(each.total, 0), counts[name])
        else:
            figures[name] = each.mean(0)
    losses = results["loss"]
    return Report(figures | {"micro_losses": divide(*losses) if isinstance(losses, Weighted) else losses}, counts)


def hyperparameters(optimizer_state: Any, taken: Any) -> dict[str, Any]:
    """What `optax.inject_hyperparams` holds. A name that occurs twice gets its path in front."""
    found = [
        (jax.tree_util.keystr(path, simple=True, separator="/"), name, value)
        for path, node in _find(optimizer_state, lambda node: hasattr(node, "hyperparams") and isinstance(node, tuple))
        for name, value in node.hyperparams.items()
    ]
    names = [*taken, *(name for _, name, _ in found)]
    return {name if names.count(name) == 1 else f"{path or 'optimizer'}/{name}": value for path, name, value in found}


def _find(tree: Any, matches: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    inner = [found for key, child in children if key for found in _find(child, matches, path + key)]
    return [(path, tree), *inner] if matches(tree) else inner
