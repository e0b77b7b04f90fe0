"""Connectionist temporal classification (Graves et al., 2006).

A target is spelt out with a blank before, between and after its labels. At each time a path through that spelling
stays, moves on one place, or skips a blank between two different labels. The loss sums over all paths that finish.
Optax's differs: it normalises its input, and gives a finite loss for a target that no path can finish.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipujax._adapters.aten.calls import Call, Rule
from ipujax._adapters.aten.losses import MEAN, reduced
from ipujax._adapters.aten.operands import nan_unless, widen, with_gradient_of

_NEVER = -1e30  # the logarithm of zero, but with finite gradients


def _padded(targets: Array, lengths: Array, longest: int) -> Array:
    """[batch, labels], from that or from all the targets joined end to end."""
    if targets.ndim == 2:
        return targets
    places = (jnp.cumsum(lengths) - lengths)[:, None] + jnp.arange(min(longest, len(targets)))
    return jnp.take(targets, places, mode="clip")


def _log_likelihoods(logs: Array, labels: Array, running: Array, lengths: Array, blank: int) -> Array:
    spelling = jnp.full((len(labels), 2 * labels.shape[1] + 1), blank).at[:, 1::2].set(labels)
    places = jnp.arange(spelling.shape[1])
    may_skip = (places % 2 == 1) & (spelling != jnp.roll(spelling, 2, 1))

    def moved(paths: Array, by: int) -> Array:
        return jnp.where(places >= by, jnp.roll(paths, by, 1), _NEVER)

    def step(paths: Array, now: tuple[Array, Array]) -> tuple[Array, None]:
        emitted, runs = now
        arrivals = jnp.stack([paths, moved(paths, 1), jnp.where(may_skip, moved(paths, 2), _NEVER)])
        return jnp.where(runs[:, None], jax.nn.logsumexp(arrivals, 0) + emitted, paths), None

    start = jnp.broadcast_to(jnp.where(places == 0, 0, _NEVER).astype(logs.dtype), spelling.shape)
    emissions = jnp.maximum(jnp.take_along_axis(logs, spelling[None], 2, mode="fill"), _NEVER)
    paths, _ = lax.scan(step, start, (emissions, running))
    finished = (places == 2 * lengths[:, None]) | (places == 2 * lengths[:, None] - 1)
    return jax.nn.logsumexp(jnp.where(finished, paths, _NEVER), 1)


def ctc_loss(
    call: Call,
    log_probs: Array,
    targets: Array,
    input_lengths: Array | Sequence[int],
    target_lengths: Array | Sequence[int],
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Array:
    logs = widen(log_probs if log_probs.ndim == 3 else log_probs[:, None])
    times, lengths = jnp.asarray(input_lengths).ravel(), jnp.asarray(target_lengths).ravel()
    labels = _padded(targets.astype(int), lengths, len(logs))
    labels = jnp.where(jnp.arange(labels.shape[1]) < lengths[:, None], labels, blank)
    running = jnp.arange(len(logs))[:, None] < times
    logs = jnp.where(running[..., None], logs, 0)
    losses = -_log_likelihoods(logs, labels, running, lengths, blank)
    # PyTorch's gradient has this further term, which the log-softmax before the loss cancels.
    losses = with_gradient_of(losses, losses + jnp.sum(jnp.exp(logs), (0, 2)))
    impossible = losses > -_NEVER / 2
    losses = jnp.where(impossible, 0, losses) if zero_infinity else losses * jnp.where(impossible, math.inf, 1)
    enough = lengths <= targets.shape[1] if targets.ndim == 2 else jnp.sum(lengths) == len(targets)
    losses = nan_unless(enough & (times <= len(logs)) & jnp.all(labels >= 0, 1), losses)
    return reduced(losses / jnp.maximum(lengths, 1) if reduction == MEAN else losses, reduction).reshape(call.shape)


RULES: dict[str, Rule] = {"aten.ctc_loss.IntList": ctc_loss, "aten.ctc_loss.Tensor": ctc_loss}
