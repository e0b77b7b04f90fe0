"""A Keras optimizer as an Optax transformation, and a Keras model's constraints on an Optax one."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax

from ipujax._adapters.keras_models.copies import keeping_names, with_values
from ipujax._util.names import leaf_names
from ipujax.optim._loss_scale import DynamicScale

_RATE = "learning_rate"


class KerasOptimizerState(NamedTuple):
    """The first two fields are those of `optax.inject_hyperparams`, through which the rate is shown and assigned."""

    hyperparams: dict[str, jax.Array]
    hyperparams_states: dict[str, None]  # has the rate's name if that follows a schedule
    variables: list[jax.Array]  # all but the rate


def unscaled(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The trainer scales the loss itself."""
    return optimizer.inner_optimizer if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) else optimizer


def loss_scale_of(optimizer: keras.Optimizer | None) -> DynamicScale | float | None:
    if not isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return None if optimizer is None else optimizer.loss_scale_factor
    now, limits = optimizer.dynamic_scale.numpy() if optimizer.built else optimizer.initial_scale, np.finfo(np.float32)
    return DynamicScale(
        initial=now, growth_interval=optimizer.dynamic_growth_steps, minimum=float(limits.tiny), maximum=2.0**127
    )


def slots_of(optimizer: keras.Optimizer | None) -> list[keras.Variable]:
    """The variables that building it has made."""
    if optimizer is None or not optimizer.built:
        return []
    first = {id(variable) for part in _parts_of(optimizer) for variable in (part._iterations, part._learning_rate)}
    return [variable for variable in optimizer.variables if id(variable) not in first]


def start_afresh(optimizer: keras.Optimizer | None) -> None:
    """Takes a copy back to before it was built. One made from its config would lose what it exempts from decay."""
    slots = slots_of(optimizer)
    for part in [] if optimizer is None else _parts_of(optimizer):
        for variable in reversed(slots):
            part._untrack_variable(variable)
        vars(part).update(built=False, _trainable_variables=[], _trainable_variables_indices={})
        part._iterations._value = np.zeros_like(part._iterations._value)


def _parts_of(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    inner = unscaled(optimizer)
    return [*([] if inner is optimizer else [optimizer]), inner, *getattr(inner, "optimizers", ())]


def require_supported(optimizer: keras.Optimizer, weights: Mapping[str, keras.Variable]) -> None:
    """`weights` are those to be trained, in the model's order."""
    if (inner := unscaled(optimizer)).gradient_accumulation_steps:
        raise ValueError(
            "The optimizer has gradient_accumulation_steps, but an update takes one whole batch. Leave that out, join "
            f"the batches, and pass Trainer(..., micro_batches={inner.gradient_accumulation_steps})."
        )
    if inner.use_ema:
        raise ValueError(
            "The optimizer has use_ema, whose average only Keras's own fit puts into the model. Leave that out, pass "
            f"Trainer(..., ema={inner.ema_momentum}), and read trainer.ema_model."
        )
    if hasattr(inner, "optimizers"):
        raise ValueError(
            "A MultiOptimizer has no one state and learning rate. Pass Trainer(..., optimizer=optax.partition(...)), "
            "which sees the weights as nested dicts under the layers' names."
        )
    if has_trained(inner) and list(map(id, inner._trainable_variables)) != list(map(id, weights.values())):
        raise ValueError(
            "The optimizer has trained other weights than those that are trainable now, so it cannot go on from its "
            "state. Compile the model with a new optimizer, or pass one to Trainer."
        )


def has_trained(optimizer: keras.Optimizer) -> bool:
    return optimizer.built and int(optimizer.iterations.numpy()) > 0


def state_of(optimizer: keras.Optimizer) -> KerasOptimizerState:
    variables, is_scheduled = _variables_but_rate(optimizer), not isinstance(optimizer.learning_rate, keras.Variable)
    rate = keras.ops.convert_to_tensor(optimizer.learning_rate, "float32")
    return KerasOptimizerState({_RATE: rate}, {_RATE: None} if is_scheduled else {}, [own.value for own in variables])


def set_state(optimizer: keras.Optimizer, state: KerasOptimizerState) -> None:
    for variable, value in zip(_variables_but_rate(optimizer), state.variables, strict=True):
        variable.assign(value)
    if _RATE not in state.hyperparams_states:
        optimizer.learning_rate.assign(state.hyperparams[_RATE])


def _variables_but_rate(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return [variable for variable in optimizer.variables if variable is not optimizer._learning_rate]


def as_transformation(template: keras.Optimizer, weights: Mapping[str, keras.Variable]) -> optax.GradientTransformation:
    """Each call builds a copy of the optimizer on a copy of the weights. Keras clips, decays and constrains them."""

    def in_order(tree: optax.Params) -> list[jax.Array]:
        by_path = dict(zip(leaf_names(tree), jax.tree.leaves(tree), strict=True))
        return [by_path[path] for path in weights]

    def built(params: optax.Params) -> tuple[keras.Optimizer, list[keras.Variable]]:
        optimizer, variables = with_values((template, [*weights.values()]), weights.values(), in_order(params))
        for variable in variables:
            variable._dtype = variable.value.dtype.name  # an optimizer works in float32, whatever is stored
        optimizer.loss_scale_factor = None
        optimizer.build(variables)
        return optimizer, variables

    @keeping_names()
    def init(params: optax.Params) -> KerasOptimizerState:
        return state_of(built(params)[0])

    @keeping_names()
    def update(
        gradients: optax.Updates, state: KerasOptimizerState, params: optax.Params
    ) -> tuple[optax.Updates, KerasOptimizerState]:
        optimizer, variables = built(params)
        set_state(optimizer, state)
        used = state_of(optimizer).hyperparams
        optimizer.apply(in_order(gradients), variables)
        new = {path: variable.value for path, variable in zip(weights, variables, strict=True)}
        return _steps(params, new), state_of(optimizer)._replace(hyperparams=used)

    return optax.GradientTransformation(init, update)


def constrained(
    optimizer: optax.GradientTransformation, weights: Mapping[str, keras.Variable]
) -> optax.GradientTransformation:
    """In Keras it is the optimizer that applies a weight's constraint, after each update."""
    constraints = {path: weight.constraint for path, weight in weights.items() if weight.constraint is not None}
    if not constraints or not isinstance(optimizer, optax.GradientTransformation):
        return optimizer

    def update(
        gradients: optax.Updates, state: optax.OptState, params: optax.Params, **extra: object
    ) -> tuple[optax.Updates, optax.OptState]:
        steps, state = optax.with_extra_args_support(optimizer).update(gradients, state, params, **extra)
        moved = zip(leaf_names(params), jax.tree.leaves(optax.apply_updates(params, steps)), strict=True)
        return _steps(params, {path: constraints.get(path, jnp.asarray)(new) for path, new in moved}), state

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def _steps(params: optax.Params, new: Mapping[str, jax.Array]) -> optax.Updates:
    leaves, tree = jax.tree.flatten(params)
    return jax.tree.unflatten(tree, [new[path] - old for path, old in zip(leaf_names(params), leaves, strict=True)])
