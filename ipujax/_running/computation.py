"""What a trainer computes, whatever its layout."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial

import jax
import optax
from flax.nnx.filterlib import Filter

from ipujax._checks import one_of, whole_number
from ipujax._graph.traced import Arguments, trace_micro_batch
from ipujax._planning.planner import Planner
from ipujax._precision import Precision
from ipujax._rewrites.precision import warn_if_nothing_is_rounded
from ipujax._running.batch import Batch
from ipujax._running.functions import UserFunction, loss_function, prediction_function
from ipujax._state.model import ModelStructure, makes_model, modules_in, shape_of_leaf, trace_maker
from ipujax._state.names import advice_on_filters
from ipujax._state.optimizer import as_optimizer
from ipujax._state.outline import StateOutline
from ipujax._state.store import ModelMaker, Storage
from ipujax._state.train_state import TrainState
from ipujax._state.update_rule import UpdateRule
from ipujax.optim._accumulate import REDUCTIONS
from ipujax.optim._ema import check_decay


@dataclass(frozen=True)
class Computation:
    """Attributes:
    trains: Whether there is an optimizer.
    """

    structure: ModelStructure
    loss_fn: UserFunction | None
    rule: UpdateRule
    shapes: TrainState[jax.ShapeDtypeStruct]
    trains: bool

    @cached_property
    def outline(self) -> StateOutline:
        return StateOutline(self.rule, self.shapes, self.structure.annotations)

    def require_loss(self, purpose: str) -> UserFunction:
        if self.loss_fn is None:
            raise ValueError(
                f"This trainer has no loss_fn, so it can predict but not {purpose}. Use Trainer(model, loss_fn)."
            )
        return self.loss_fn

    def require_optimizer(self) -> None:
        if not self.trains:
            raise ValueError(
                "This trainer has no optimizer, so it cannot train. Build it as Trainer(model, loss_fn, optimizer)."
            )

    def planner(
        self,
        batch: Batch,
        micro_batches: int,
        training: bool,
        mesh_axes: Iterable[str] = (),
        fn: UserFunction | None = None,
        present: Storage | None = None,
    ) -> Planner:
        """For the loss or, given `fn`, for its outputs."""
        structure, shapes = self.structure, self.shapes
        if fn is None:
            function = loss_function(structure, self.require_loss("plan"), batch.tree, training, self.rule.reduction)
        else:
            function = prediction_function(structure, fn, batch.tree)
        arguments = Arguments(shapes.weights, shapes.frozen, shapes.variables, batch.micro_shapes(micro_batches))
        weights, frozen, state = structure.names
        names = Arguments(weights, frozen, [*state, *shapes.random._fields, "updates"], batch=[])
        traced = trace_micro_batch(function, arguments, names, mesh_axes)
        warn_if_nothing_is_rounded(traced.jaxpr.equations, self.rule.precision)
        return Planner(traced, self.outline, structure.aliases, micro_batches, present)


def define(
    model: object,
    loss_fn: UserFunction | None,
    optimizer: optax.GradientTransformation | None,
    micro_batches: int,
    reduction: str,
    precision: Precision,
    ema: optax.ScalarOrSchedule | None,
    trainable: Filter,
    seed: int,
) -> tuple[Computation, ModelMaker | None]:
    """Checks the arguments of `Trainer`, and allocates nothing. There is a maker if `model` is a function."""
    trains = optimizer is not None
    if not callable(loss_fn) and (trains or loss_fn is not None):
        raise TypeError(f"loss_fn must be a function of (model, batch); got a {type(loss_fn).__name__}.")
    if not isinstance(precision, Precision):
        raise TypeError(
            f"precision must be an ipujax.Precision, such as Precision(compute='float16'); got {precision!r}."
        )
    if ema is not None:
        check_decay(ema)
    if not trains:
        _refuse_options_of_training(precision, ema, reduction)
    # Weights that never change need no master copy, unless they are to be stored in another type.
    describe = partial(ModelStructure, trainable=trainable, freeze_all=not trains and precision.weights is None)
    structure, maker = trace_maker(model, describe) if makes_model(model) else (describe(model), None)
    if trains and not structure.names.weights:
        raise ValueError(
            f"There is nothing to train: trainable={trainable!r} selects no floating-point array of the model."
            + (
                advice_on_filters(structure.names.frozen)
                or " Pass an NNX module or a pytree of arrays; for Linen, the result of init."
            )
        )
    if not structure.names.flat and not modules_in(model):
        raise ValueError(
            f"This {type(model).__name__} gives no arrays. Pass an NNX module, a pytree of arrays, or a function that "
            "returns one. Weights in a file go into such a model with trainer.load."
        )
    rule = UpdateRule(
        optimizer=as_optimizer(optax.identity() if optimizer is None else optimizer),
        weight_tree=structure.weight_tree,
        micro_batches=whole_number("micro_batches", micro_batches),
        reduction=one_of("reduction", reduction, REDUCTIONS),
        precision=precision,
        ema=ema,
        seed=whole_number("seed", seed, minimum=0),
    )
    weights = [jax.ShapeDtypeStruct(w.shape, precision.weights or w.dtype) for w in structure.shapes.weights]
    shapes = jax.tree.map(shape_of_leaf, jax.eval_shape(rule.init, structure.shapes._replace(weights=weights)))
    return Computation(structure, loss_fn, rule, shapes, trains), maker


def _refuse_options_of_training(precision: Precision, ema: optax.ScalarOrSchedule | None, reduction: str) -> None:
    given = {
        "ema": ema is not None,
        "reduction": reduction != "running_mean",
        "loss_scale": precision.loss_scale is not None,
        "stochastic_rounding": precision.stochastic_rounding,
        "traps": bool(precision.traps),
    }
    if any(given.values()):
        names = " and ".join(name for name in given if given[name])
        raise ValueError(
            f"This trainer has no optimizer, so there are no updates for {names} to act on. Pass one, or drop that."
        )
