"""Loss scales. Each is a first value, a rule for the next one, and whether it skips bad updates."""

import math
from dataclasses import dataclass, fields
from numbers import Real
from typing import ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ipujax._util.checks import whole_number
from ipujax.optim._trees import all_finite, cast_like, widen

Leaf = TypeVar("Leaf")


class ScaleState(NamedTuple, Generic[Leaf]):
    loss_scale: Leaf
    since_change: Leaf
    skipped_updates: Leaf
    histogram: Leaf  # elements below, and at or above, AutomaticScale's edge


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _make_floats(scale: "DynamicScale | AutomaticScale") -> None:
    """JAX would take 2**40 for an int32."""
    for field in fields(scale):
        if field.type is float:
            object.__setattr__(scale, field.name, float(getattr(scale, field.name)))


@dataclass(frozen=True)
class StaticScale:
    initial: float
    skips: ClassVar[bool] = False

    def adjust(
        self, state: ScaleState[jax.Array], finite: jax.Array, half_gradients: optax.Updates
    ) -> ScaleState[jax.Array]:
        return state


@dataclass(frozen=True, kw_only=True)
class DynamicScale:
    """A loss scale that skips each non-finite update and backs off, and grows while all is well.

    Args:
        initial: The first scale.
        growth_factor: Multiplies the scale after `growth_interval` finite updates in a row.
        growth_interval: See `growth_factor`.
        backoff_factor: Multiplies the scale after a skipped update.
        minimum, maximum: The scale stays between them. The minimum may be below 1.

    Example:
        >>> precision = ipujax.Precision(compute="float16", loss_scale=ipujax.optim.DynamicScale(initial=2.0**20))
        >>> logs = ipujax.Trainer(model, loss_fn, optax.sgd(0.01), precision=precision).step(batch)
        >>> bool(logs["skipped"]), float(logs["loss_scale"]) == 2.0**19
        (True, True)
    """

    initial: float = 2.0**15
    growth_factor: float = 2.0
    growth_interval: int = 2000
    backoff_factor: float = 0.5
    minimum: float = 1.0
    maximum: float = 2.0**24
    skips: ClassVar[bool] = True

    def __post_init__(self) -> None:
        whole_number("growth_interval", self.growth_interval)
        _make_floats(self)
        _require(self.growth_factor >= 1, f"growth_factor must be at least 1, got {self.growth_factor}.")
        _require(0 < self.backoff_factor < 1, f"backoff_factor must be between 0 and 1, got {self.backoff_factor}.")
        limits = np.finfo(np.float32)
        _require(
            float(limits.tiny) <= self.minimum <= self.initial <= self.maximum <= float(limits.max),
            "DynamicScale needs minimum <= initial <= maximum, all positive and within float32; "
            f"got {self.minimum}, {self.initial} and {self.maximum}.",
        )

    def adjust(
        self, state: ScaleState[jax.Array], finite: jax.Array, half_gradients: optax.Updates
    ) -> ScaleState[jax.Array]:
        grow = state.since_change + 1 >= self.growth_interval
        factor = jnp.where(finite, jnp.where(grow, self.growth_factor, 1.0), self.backoff_factor)
        return state._replace(
            loss_scale=jnp.clip(state.loss_scale * factor, self.minimum, self.maximum).astype(jnp.float32),
            since_change=jnp.where(finite & ~grow, state.since_change + 1, 0),
            skipped_updates=jnp.where(finite, state.skipped_updates, state.skipped_updates + 1),
        )


@dataclass(frozen=True, kw_only=True)
class AutomaticScale:
    """Graphcore's automatic loss scale. It reacts before float16 overflows, and never skips an update.

    It counts the elements of the scaled float16 gradients on either side of `histogram_bin_edge`.
    Every `update_frequency + 1` updates (every update, for 1) it divides the scale by
    `increase_factor` if the upper share is above `ratio_threshold`, and otherwise multiplies it,
    provided the result is at least 1 and below `maximum`. With no float16 gradients it only rises.

    Args:
        initial, increase_factor, maximum: Powers of two.
        update_frequency, ratio_threshold, histogram_bin_edge: As above.

    Example:
        >>> precision = ipujax.Precision(compute="float16", loss_scale=ipujax.optim.AutomaticScale(update_frequency=1))
        >>> half = ipujax.Trainer(model, loss_fn, optax.sgd(0.01), precision=precision)
        >>> [float(half.step(batch)["loss_scale"]) for _ in range(3)]
        [2.0, 4.0, 8.0]
    """

    initial: float = 1.0
    update_frequency: int = 8
    increase_factor: float = 2.0
    maximum: float = 32768.0
    ratio_threshold: float = 1e-5
    histogram_bin_edge: float = 8192.0
    skips: ClassVar[bool] = False

    def __post_init__(self) -> None:
        whole_number("update_frequency", self.update_frequency)
        _make_floats(self)
        for name, least in (("initial", 1), ("increase_factor", 2), ("maximum", 2)):
            value = getattr(self, name)
            _require(
                value >= least and math.frexp(value)[0] == 0.5,
                f"{name} must be a power of two, at least {least}; got {value}.",
            )
        _require(
            self.initial * self.increase_factor < self.maximum,
            f"initial * increase_factor must be below maximum ({self.maximum}), or the scale cannot rise.",
        )
        _require(0 <= self.ratio_threshold < 1, f"ratio_threshold must be in [0, 1), got {self.ratio_threshold}.")
        _require(self.histogram_bin_edge > 0, f"histogram_bin_edge must be positive, got {self.histogram_bin_edge}.")

    def adjust(
        self, state: ScaleState[jax.Array], finite: jax.Array, half_gradients: optax.Updates
    ) -> ScaleState[jax.Array]:
        histogram = state.histogram
        for gradient in jax.tree.leaves(half_gradients):
            upper = jnp.sum(~(jnp.abs(gradient) < self.histogram_bin_edge))  # NaN counts as large
            histogram += jnp.stack([gradient.size - upper, upper]).astype(jnp.float32)
        due = (self.update_frequency == 1) | (state.since_change >= self.update_frequency)
        too_large = histogram[1] > self.ratio_threshold * histogram.sum()
        proposal = state.loss_scale * jnp.where(too_large, 1 / self.increase_factor, self.increase_factor)
        accepted = due & (proposal >= 1) & (proposal < self.maximum)
        return state._replace(
            loss_scale=jnp.where(accepted, proposal, state.loss_scale).astype(jnp.float32),
            since_change=jnp.where(due, 0, state.since_change + 1),
            histogram=jnp.where(due, 0, histogram),
        )


LossScale = StaticScale | DynamicScale | AutomaticScale


def as_loss_scale(scale: float | DynamicScale | AutomaticScale) -> LossScale:
    if isinstance(scale, DynamicScale | AutomaticScale):
        return scale
    _require(
        isinstance(scale, Real) and not isinstance(scale, bool) and float(scale) > 0,
        f"A loss scale is a positive number, optim.DynamicScale() or optim.AutomaticScale(); got {scale!r}.",
    )
    return StaticScale(float(scale))


def start_scale(scale: LossScale) -> ScaleState[np.ndarray]:
    with np.errstate(over="ignore"):  # too large a scale becomes inf, as on the IPU
        first = np.asarray(scale.initial, np.float32)
    return ScaleState(first, np.zeros((), np.int32), np.zeros((), np.int32), np.zeros(2, np.float32))


def unscale(gradients: optax.Updates, state: ScaleState[jax.Array]) -> optax.Updates:
    # Were the scale a constant, XLA could fold it into the optimizer's own factors and overflow.
    scale = jax.lax.optimization_barrier(state.loss_scale)
    return jax.tree.map(lambda gradient: gradient / scale, widen(gradients))


class LossScaledState(NamedTuple):
    scale: ScaleState[jax.Array]
    inner: optax.OptState

    @property
    def loss_scale(self) -> jax.Array:
        """What to multiply the next loss by."""
        return self.scale.loss_scale

    @property
    def skipped_updates(self) -> jax.Array:
        return self.scale.skipped_updates


def loss_scaled(
    optimizer: optax.GradientTransformation, scale: float | DynamicScale | AutomaticScale
) -> optax.GradientTransformationExtraArgs:
    """Takes gradients of `loss * state.loss_scale`, and gives `optimizer` the true ones in float32.

    A `Trainer` scales the loss itself: give it `Precision(loss_scale=...)` instead.

    Args:
        optimizer: It does not run for a skipped update.
        scale: A number, with which a non-finite update is applied, as on the IPU; a `DynamicScale`;
            or an `AutomaticScale`, which watches the gradients that arrive as float16.

    Example:
        >>> optimizer = ipujax.optim.loss_scaled(optax.sgd(1.0), 1024)
        >>> update, state = optimizer.update(jnp.float16(512), optimizer.init(jnp.array(0.0)))
        >>> float(update)
        -0.5
    """
    rule = as_loss_scale(scale)
    inner = optax.with_extra_args_support(optimizer)

    def init(params: optax.Params) -> LossScaledState:
        return LossScaledState(jax.tree.map(jnp.asarray, start_scale(rule)), inner.init(widen(params)))

    def update(
        updates: optax.Updates, state: LossScaledState, params: optax.Params | None = None, **extra: object
    ) -> tuple[optax.Updates, LossScaledState]:
        gradients = unscale(updates, state.scale)
        finite = all_finite(gradients)

        def apply() -> tuple[optax.Updates, optax.OptState]:
            step, after = inner.update(gradients, state.inner, widen(params), **extra)
            return cast_like(step, gradients), cast_like(after, state.inner)

        def skip() -> tuple[optax.Updates, optax.OptState]:
            return optax.tree.zeros_like(gradients), state.inner

        step, after = jax.lax.cond(finite, apply, skip) if rule.skips else apply()
        halves = [leaf for leaf in jax.tree.leaves(updates) if jnp.result_type(leaf) == jnp.float16]
        return step, LossScaledState(rule.adjust(state.scale, finite, halves), after)

    return optax.GradientTransformationExtraArgs(init, update)
