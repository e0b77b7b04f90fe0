"""From a batch's gradient to the next training state: the optimizer, loss scales, skips and traps."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from ipujax._adapters.protocol import ModelArrays
from ipujax._compiler.precision import Precision, overflow_in_training
from ipujax._compiler.program import StagedProgram
from ipujax._compiler.tracing.flattening import prune, trace
from ipujax._runtime.state.figures import RESERVED_NAMES, Report, Results, summarise
from ipujax._runtime.state.optimizer import find_nodes, injected, with_first_accepted
from ipujax._runtime.state.train_state import RandomState, TrainState
from ipujax.optim._ema import advance_average, rate_of, start_average
from ipujax.optim._loss_scale import LossScale, LossScaledState, as_loss_scale, start_scale, unscale
from ipujax.optim._rounding import HALF_TYPES, on_overflow, stochastic_round
from ipujax.optim._trees import all_finite, cast_like, widen

Tree = TypeVar("Tree")
Arrays = list[jax.Array]
State = TrainState[jax.Array]


class BatchOutcome(NamedTuple):
    """What an executor makes of one batch."""

    results: Results
    variables: Arrays  # after the last micro-batch
    gradients: Arrays  # combined over the batch, and still times the loss scale


@dataclass(frozen=True)
class UpdateRule:
    """Everything about an update that no layout or executor can change.

    `init` and `apply` are pure functions of arrays in their true shapes, and are meant to be traced.

    Attributes:
        weight_tree: The structure in which the optimizer sees the weights.
        skips_unused_weights: Whether a weight that the loss has no gradient for stays as it is, even under decay.
    """

    optimizer: optax.GradientTransformationExtraArgs
    weight_tree: jax.tree_util.PyTreeDef
    micro_batches: int
    reduction: str
    precision: Precision
    ema: optax.ScalarOrSchedule | None
    seed: int
    skips_unused_weights: bool = False

    @property
    def loss_scale(self) -> LossScale | None:
        return None if self.precision.loss_scale is None else as_loss_scale(self.precision.loss_scale)

    def init(self, model: ModelArrays[jax.Array]) -> State:
        """The state before any update."""
        if self.precision.stochastic_rounding and not any(w.dtype in HALF_TYPES for w in model.weights):
            raise ValueError(
                "stochastic_rounding has nothing to round, as no trainable weight has 16 bits. Add "
                "Precision(weights='float16') or 'bfloat16', or turn it off."
            )
        optimizer = self.optimizer.init(self.weight_tree.unflatten(widen(model.weights)))
        if find_nodes(optimizer, lambda node: isinstance(node, LossScaledState)):
            raise ValueError(
                "optim.loss_scaled would divide gradients that the Trainer has not scaled. Pass the plain "
                "optimizer, with precision=ipujax.Precision(loss_scale=...)."
            )
        return TrainState(
            weights=model.weights,
            frozen=model.frozen,
            model_state=model.state,
            random=RandomState(jax.random.key_data(jax.random.key(self.seed)), jnp.zeros((), jnp.uint32)),
            optimizer=optimizer,
            ema=None if self.ema is None else start_average(model.weights),
            scale=None if self.loss_scale is None else start_scale(self.loss_scale),
            updates=jnp.zeros((), jnp.int32),
            ema_rate=None if self.ema is None or callable(self.ema) else jnp.asarray(1 - self.ema, float),
        )

    def starts_from_weights(self, weights: list[jax.ShapeDtypeStruct]) -> bool:
        """Whether the average or the optimizer's first state depends on the weights' values."""
        flat = trace(lambda *own: jax.tree.leaves(self.optimizer.init(self.weight_tree.unflatten(own))), weights)
        used = prune(flat.equations, flat.outputs).inputs
        return self.ema is not None or not set(used).isdisjoint(flat.inputs)

    def apply(
        self,
        old: State,
        program: StagedProgram,
        run_batch: Callable[[Arrays], BatchOutcome],
        armed: jax.Array,
        halted: jax.Array,
    ) -> tuple[State, Report]:
        """One update. If it is trapped, the state stays as it was.

        Args:
            run_batch: Takes the batch through `program` with the given weights. A line search calls it again.
            armed: Whether a fault traps this update.
            halted: Whether an earlier update of the same device call was trapped, which holds this one back too.
        """
        outcome = run_batch(old.weights)
        gradients = self.true_gradients(old, outcome.gradients)
        figures, counts, others, trapped = summarise(outcome.results)
        unused = program.traced.unused_weights if self.skips_unused_weights else ()
        new = self.descend(old, gradients, figures["loss"], self._objective(old, run_batch), unused)
        new = new.with_variables(outcome.variables)._replace(updates=old.updates + 1)
        figures["grad_norm"] = optax.tree.norm(gradients)
        figures |= {name: each.value for name, each in injected(new.optimizer, {*figures, *RESERVED_NAMES}).items()}

        finite = all_finite(figures["loss"]) & _stayed_finite(new.model_state, old.model_state)
        finite &= _unless_known(jnp.isfinite(figures["grad_norm"]), lambda: all_finite(gradients))
        skipped = jnp.asarray(False)
        if self.loss_scale is not None and old.scale is not None:
            scale = self.loss_scale.adjust(old.scale, finite, outcome.gradients if program.uses_float16 else [])
            new, figures["loss_scale"] = new._replace(scale=scale), scale.loss_scale
            if self.loss_scale.skips:
                skipped = ~finite
                figures |= {"skipped": skipped, "skipped_updates": scale.skipped_updates}
                new = _choose(skipped, _after_a_skip(old, new, program), new)
        if self.precision.traps:
            healthy = (finite | skipped) & _stayed_finite((new.weights, new.optimizer), (old.weights, old.optimizer))
            trapped = (armed & ~healthy) | halted
            new = _choose(trapped, old, new)
        return new, Report(figures, counts, others, trapped)

    def scale_of(self, state: State) -> jax.Array:
        """What the loss is multiplied by before it is differentiated."""
        return jnp.asarray(1.0 if state.scale is None else state.scale.loss_scale, jnp.float32)

    def true_gradients(self, state: State, scaled: Arrays) -> Arrays:
        return scaled if state.scale is None else unscale(scaled, state.scale)

    def descend(
        self,
        state: State,
        gradients: Arrays,
        loss: jax.Array,
        objective: Callable[[Arrays], jax.Array],
        kept: Collection[int] = (),
    ) -> State:
        """The new weights, optimizer state and average.

        Args:
            objective: Maps weights to the loss, for line searches.
            kept: The positions of weights that stay as they are.
        """
        params, grads = (self.weight_tree.unflatten(leaves) for leaves in (widen(state.weights), gradients))
        steps, optimizer = self._optimize(grads, state.optimizer, params, loss, objective)
        weights = self._round(jax.tree.leaves(optax.apply_updates(params, steps)), state)
        weights = [state.weights[i] if i in kept else new for i, new in enumerate(weights)]
        ema = state.ema
        if ema is not None and self.ema is not None:
            ema = advance_average(ema, weights, rate_of(self.ema, ema) if state.ema_rate is None else state.ema_rate)
        return state._replace(weights=weights, optimizer=cast_like(optimizer, state.optimizer), ema=ema)

    def _optimize(
        self,
        grads: optax.Updates,
        state: optax.OptState,
        params: optax.Params,
        loss: jax.Array,
        objective: Callable[[Arrays], jax.Array],
    ) -> tuple[optax.Updates, optax.OptState]:
        def value_fn(tree: optax.Params) -> jax.Array:
            return objective(jax.tree.leaves(tree)) * self._losses_summed

        value, grad_fn = {"value": loss}, {"grad_fn": lambda tree, _: jax.grad(value_fn)(tree)}
        line_search = {"value": loss * self._losses_summed, "value_fn": value_fn, "grad": grads}
        update = partial(self.optimizer.update, grads, state, params)
        return with_first_accepted(update, [value, line_search, {**value, **grad_fn}, {**line_search, **grad_fn}])

    @property
    def _losses_summed(self) -> int:
        """The gradient is that of the mean loss times this."""
        return self.micro_batches if self.reduction == "sum" else 1

    def _objective(self, state: State, run_batch: Callable[[Arrays], BatchOutcome]) -> Callable[[Arrays], jax.Array]:
        """This batch's mean loss as a differentiable function of the weights."""

        def value_and_gradients(weights: Arrays) -> tuple[jax.Array, Arrays]:
            outcome = run_batch(weights)
            gradients = cast_like(self.true_gradients(state, outcome.gradients), weights)
            return summarise(outcome.results).figures["loss"], [g / self._losses_summed for g in gradients]

        objective = jax.custom_vjp(lambda weights: value_and_gradients(weights)[0])
        objective.defvjp(value_and_gradients, lambda gradients, seed: ([seed * g for g in gradients],))
        return objective

    def _round(self, exact: Arrays, state: State) -> Arrays:
        rounded = cast_like(exact, state.weights)
        if self.precision.stochastic_rounding:
            key = jax.random.fold_in(jax.random.wrap_key_data(state.random.seed), state.updates)
            rounded = [
                stochastic_round(new, old.dtype, jax.random.fold_in(key, i)) if old.dtype in HALF_TYPES else new
                for i, (new, old) in enumerate(zip(exact, state.weights, strict=True))
            ]
        if (overflow := overflow_in_training(self.precision)) == "inf":
            return rounded
        return [on_overflow(overflow, own, jnp.isinf(wide)) for own, wide in zip(rounded, exact, strict=True)]


def _after_a_skip(old: State, new: State, program: StagedProgram) -> State:
    """Only the scale, the count and the random streams advance, so that the next update does not repeat this one."""
    pairs = enumerate(zip(old.variables, new.variables, strict=True))
    variables = [before if position in program.traced.writes else after for position, (before, after) in pairs]
    return old.with_variables(variables)._replace(scale=new.scale, updates=new.updates)


def _stayed_finite(new: Tree, old: Tree) -> jax.Array:
    """Some state starts infinite on purpose, such as the best loss so far."""
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    floats = [(a, b) for a, b in pairs if a is not b and jnp.issubdtype(a.dtype, jnp.inexact)]

    def closely() -> jax.Array:
        return jnp.array([(jnp.isfinite(a) | ~jnp.isfinite(b)).all() for a, b in floats], bool).all()

    return _unless_known(all_finite([a.sum() for a, _ in floats]), closely)


def _unless_known(sum_is_finite: jax.Array, test: Callable[[], jax.Array]) -> jax.Array:
    """A finite sum has finite terms. Only for one that is not finite does the slow `test` of each term decide."""
    return jax.lax.cond(sum_is_finite, lambda: jnp.asarray(True), test)


def _choose(condition: jax.Array, first: Tree, second: Tree) -> Tree:
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), first, second)
