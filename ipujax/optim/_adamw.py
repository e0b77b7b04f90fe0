"""AdamW with TensorFlow's arithmetic."""

from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ipujax._util.checks import one_of
from ipujax.optim._trees import widen


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    *,
    eps_style: str = "optax",
    decay_style: str = "optax",
    mask: chex.ArrayTree | Callable[[optax.Params], chex.ArrayTree] | None = None,
) -> optax.GradientTransformation:
    """AdamW with float32 moments, and betas rounded to float32 before any use.

    `optax.adam` takes `1 - b2` in double precision for the moment but in single for its correction,
    which puts its first step off by 7 parts in a million. With `c1 = 1 - b1**t`, `c2 = 1 - b2**t`:

    Args:
        learning_rate: A number, or a schedule over updates.
        b1, b2: Decay rates of the moments `m` and `v`.
        eps: Keeps the divisor from zero.
        weight_decay: Decoupled from the moments. There is none by default, unlike `optax.adamw`.
        eps_style: "optax" steps by `(m / c1) / (sqrt(v / c2) + eps)`, as Graphcore's own Adam does.
            "keras" steps by `sqrt(c2) / c1 * m / (sqrt(v) + eps)`, as Keras and TensorFlow 1 do.
        decay_style: "optax" subtracts `learning_rate * weight_decay * w`; "graphcore" subtracts
            `weight_decay * w`.
        mask: Which weights decay, as for `optax.adamw`.

    Example:
        >>> optimizer, weight = ipujax.optim.adamw(0.5, weight_decay=0.25, decay_style="graphcore"), jnp.array(1.0)
        >>> update, state = optimizer.update(jnp.array(3.0), optimizer.init(weight), weight)
        >>> round(float(update), 4)
        -0.75
    """
    one_of("eps_style", eps_style, ("optax", "keras"))
    one_of("decay_style", decay_style, ("optax", "graphcore"))
    for name, beta in (("b1", b1), ("b2", b2)):
        if isinstance(beta, int | float) and not 0 <= np.float32(beta) < 1:
            raise ValueError(f"{name} must be at least 0 and below 1, got {beta}.")
    first, second = (beta if isinstance(beta, jax.Array) else np.float32(beta) for beta in (b1, b2))

    def init(params: optax.Params) -> optax.OptState:
        return optax.scale_by_adam().init(widen(params))

    def update(
        updates: optax.Updates, state: optax.ScaleByAdamState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        correction = 1 - second ** jnp.asarray(optax.safe_increment(state.count), second.dtype)
        effective = eps / jnp.sqrt(correction) if eps_style == "keras" else eps
        with jax.numpy_dtype_promotion("standard"):  # Optax raises the betas to an integer power
            return optax.scale_by_adam(first, second, effective).update(widen(updates), state)

    adam = optax.GradientTransformation(init, update)
    rate = optax.scale_by_learning_rate(learning_rate)
    if isinstance(weight_decay, int | float) and weight_decay == 0:
        return optax.chain(adam, rate)  # needs no params, and 0 * inf cannot arise
    if decay_style == "optax":
        return optax.chain(adam, optax.add_decayed_weights(weight_decay, mask), rate)
    return optax.chain(adam, rate, optax.add_decayed_weights(-weight_decay, mask))
