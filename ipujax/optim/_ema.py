"""An exponential moving average of the weights."""

from numbers import Real
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ipujax.optim._trees import widen


class EmaState(NamedTuple):
    updates: jax.Array
    average: optax.Params


def check_decay(decay: object) -> None:
    if not callable(decay) and (isinstance(decay, bool) or not isinstance(decay, Real) or not 0 <= float(decay) <= 1):
        raise ValueError(f"The EMA's decay must be a number from 0 to 1, or a schedule of them; got {decay!r}.")


def start_average(weights: optax.Params) -> EmaState:
    # A copy, so that the weights and their average can both be donated.
    return EmaState(jnp.zeros((), jnp.int32), jax.tree.map(jnp.copy, widen(weights)))


def rate_of(decay: optax.ScalarOrSchedule, state: EmaState) -> ArrayLike:
    """The share of the new weights in the next average."""
    return 1 - (decay(state.updates) if callable(decay) else decay)


def advance_average(state: EmaState, weights: optax.Params, rate: ArrayLike) -> EmaState:
    average = jax.tree.map(lambda e, w: (e + rate * (w - e)).astype(e.dtype), state.average, widen(weights))
    return EmaState(jnp.asarray(optax.safe_increment(state.updates)), average)


def ema(decay: optax.ScalarOrSchedule) -> optax.GradientTransformation:
    """Keeps `average = decay * average + (1 - decay) * weights` in float32, and passes updates through.

    The average starts at the weights and follows them after each update, so put this last in a chain,
    and inside `accumulate` or `loss_scaled`. Read it with `optax.tree.get(state, "average")`.
    (`optax.ema` averages the updates instead.)

    Args:
        decay: A number from 0 to 1, or a schedule over the updates averaged so far.

    Example:
        >>> optimizer, weight = optax.chain(optax.sgd(1.0), ipujax.optim.ema(0.75)), jnp.array(1.0)
        >>> update, state = optimizer.update(jnp.array(1.0), optimizer.init(weight), weight)
        >>> float(optax.tree.get(state, "average"))
        0.75
    """
    check_decay(decay)

    def update(
        updates: optax.Updates, state: EmaState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, EmaState]:
        if params is None:
            raise ValueError("ema averages the weights, so needs them: call update(gradients, state, params).")
        return updates, advance_average(state, optax.apply_updates(params, updates), rate_of(decay, state))

    return optax.GradientTransformation(start_average, update)
