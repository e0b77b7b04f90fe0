"""What a trainer computes, whatever its layout."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import jax
import optax
from flax import nnx
from flax.nnx.filterlib import Filter
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import primitives

from ipujax._adapters.choice import adapter_for, brings_optimizer, makes_model, making_with, require_traceable
from ipujax._adapters.protocol import ModelAdapter, ModelLeaf, Recipe
from ipujax._compiler.gathering import PREDICTING, micro_batches_in_batch
from ipujax._compiler.precision import Precision
from ipujax._compiler.rewrites.precision import warn_if_nothing_is_rounded
from ipujax._compiler.traced import Arguments, Traced, trace_micro_batch
from ipujax._compiler.tracing.equations import variables
from ipujax._compiler.tracing.flattening import flatten
from ipujax._compiler.tracing.meshes import trace_on_its_mesh, without_meshes
from ipujax._planning.memory import TiedPaths
from ipujax._planning.planner import Planner
from ipujax._runtime.state.optimizer import as_optimizer
from ipujax._runtime.state.outline import StateOutline
from ipujax._runtime.state.store import ModelMaker, Storage
from ipujax._runtime.state.train_state import TrainState
from ipujax._runtime.state.update_rule import UpdateRule
from ipujax._training.batch import Batch
from ipujax._training.functions import BatchForm, UserFunction, loss_function, prediction_function
from ipujax._training.totals import Logs, as_logged
from ipujax._util.arrays import shape_of_leaf
from ipujax._util.checks import one_of, whole_number
from ipujax._util.names import advice_on_filters
from ipujax.optim._accumulate import REDUCTIONS
from ipujax.optim._ema import check_decay


@dataclass(frozen=True)
class Computation:
    """What a trainer computes: its model's structure, its loss and its update rule, without any values or devices.

    Trainers that `with_layout` makes share one, which is why a layout cannot change the result.

    Attributes:
        trains: Whether there is an optimizer.
    """

    adapter: ModelAdapter
    loss_fn: UserFunction | None
    rule: UpdateRule
    shapes: TrainState[jax.ShapeDtypeStruct]
    trains: bool
    trainable: Filter

    @cached_property
    def outline(self) -> StateOutline:
        return StateOutline(self.rule, self.shapes, self.adapter.annotations)

    def untrainable(self) -> list[str]:
        """The paths of the weights that `trainable` leaves out."""
        chosen = dict(zip(self.adapter.names.flat, self.adapter.may_train(self.trainable), strict=True))
        return [name for name in self.adapter.names.frozen if not chosen[name]]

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

    def finished(self, logs: Logs) -> Logs:
        """With the model's own metrics in place of their totals."""
        return {name: as_logged(value) for name, value in self.adapter.finished(logs).items()}

    def planner(
        self,
        batch: Batch,
        micro_batches: int,
        training: bool,
        mesh_axes: Iterable[str] = (),
        fn: UserFunction | None = None,
        present: Storage | None = None,
        spare: int = 0,
    ) -> Planner:
        """For the loss or, given `fn`, for its outputs. `whole_batch` leaves out so many `spare` micro-batches."""
        traced = self._trace(self.adapter, batch, micro_batches, training, mesh_axes, fn, spare)
        warn_if_nothing_is_rounded(traced.jaxpr.equations, self.rule.precision)
        return Planner(traced, self.outline, self.adapter.aliases, micro_batches, present)

    def paths_as_read(self, batch: Batch) -> TiedPaths:
        """If there are tied weights it traces the loss once more, as the real trace cannot tell their paths apart."""
        names, aliases = self.adapter.names, self.adapter.aliases
        tied = {
            path: name
            for name in names.weights + names.frozen
            for path in aliases.get(name, ())
            if len(aliases[name]) > 1
        }
        if not tied:
            return {}
        untied = self.adapter.untied(lambda array, path: checkpoint_name(array, path) if path in tied else array)
        try:
            equations = self._trace(untied, batch, self.rule.micro_batches, self.trains).jaxpr.equations
        except Exception:  # a model may rely on its ties, and a name is not worth refusing it for
            return {}
        marks = (e for e in equations if e.primitive is primitives.name_p and e.params["name"] in tied)
        paths = {mark.outvars[0]: mark.params["name"] for mark in marks}
        read = dict.fromkeys(paths[var] for e in equations for var in variables(e.invars) if var in paths)
        return {name: [path for path in read if tied[path] == name] for name in map(tied.__getitem__, read)}

    def _trace(
        self,
        adapter: ModelAdapter,
        batch: Batch,
        micro_batches: int,
        training: bool,
        mesh_axes: Iterable[str] = (),
        fn: UserFunction | None = None,
        spare: int = 0,
    ) -> Traced:
        form = BatchForm(batch.tree, batch.key_orders)
        if fn is None:
            function = loss_function(adapter, self.require_loss("plan"), form, training, self.rule.reduction)
        else:
            function = prediction_function(adapter, fn, form)
        shapes, (weights, frozen, state) = self.shapes, adapter.names
        arguments = Arguments(shapes.weights, shapes.frozen, shapes.variables, batch.micro_shapes(micro_batches))
        names = Arguments(weights, frozen, [*state, *shapes.random._fields, "updates"], batch=[])
        with micro_batches_in_batch(micro_batches - spare if fn is None else PREDICTING):
            return trace_micro_batch(function, arguments, names, mesh_axes)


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
    trains = optimizer is not None or brings_optimizer(model)
    if not isinstance(precision, Precision):
        raise TypeError(
            f"precision must be an ipujax.Precision, such as Precision(compute='float16'); got {precision!r}."
        )
    if ema is not None:
        check_decay(ema)
    if not trains:
        _refuse_options_of_training(precision, ema, reduction)
    # Weights that never change need no master copy, unless they are to be stored in another type.
    trained = trainable if trains or precision.weights is not None else nnx.Nothing()
    adapter, maker = _trace_maker(model, trained) if makes_model(model) else (adapter_for(model, trained), None)
    micro_batches, reduction = whole_number("micro_batches", micro_batches), one_of("reduction", reduction, REDUCTIONS)
    given = Recipe(loss_fn, optimizer, precision, micro_batches, reduction)
    loss_fn, optimizer, precision, *_ = adapter.completed(given)
    if not callable(loss_fn) and (trains or loss_fn is not None):
        raise TypeError(f"loss_fn must be a function of (model, batch); got a {type(loss_fn).__name__}.")
    if trains and not adapter.names.weights:
        raise ValueError(
            f"There is nothing to train: trainable={trainable!r} selects no floating-point array of the model."
            + advice_on_filters(adapter.names.frozen, adapter.separator)
        )
    rule = UpdateRule(
        optimizer=as_optimizer(optax.identity() if optimizer is None else optimizer),
        weight_tree=adapter.weight_tree,
        micro_batches=micro_batches,
        reduction=reduction,
        precision=precision,
        ema=ema,
        seed=whole_number("seed", seed, minimum=0),
        skips_unused_weights=adapter.skips_unused_weights,
    )
    weights = [jax.ShapeDtypeStruct(w.shape, precision.weights or w.dtype) for w in adapter.shapes.weights]
    shapes = jax.tree.map(shape_of_leaf, jax.eval_shape(rule.init, adapter.shapes._replace(weights=weights)))
    return Computation(adapter, loss_fn, rule, shapes, trains, trainable), maker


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


def _trace_maker(function: Callable[[], object], trainable: Filter) -> tuple[ModelAdapter, ModelMaker]:
    """Traces `function`, allocating nothing. The maker can then compute its arrays on any devices."""
    adapters = []

    def arrays() -> list[ModelLeaf]:
        require_traceable(model := function())
        adapters.append(adapter_for(model, trainable))
        return adapters[-1].arrays(model).flat

    with making_with(function):
        jaxpr = trace_on_its_mesh(jax.make_jaxpr(arrays))
    return adapters[-1], without_meshes(flatten(jaxpr, final=True))
