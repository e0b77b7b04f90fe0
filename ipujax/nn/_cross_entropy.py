"""A language model's last layer and its loss together, a block of the vocabulary at a time.

The forward pass keeps only each row's log of the sum of exponentials. From that, the backward pass rebuilds one
block's probabilities at a time, at the price of a fourth matmul beside the usual three.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ipujax.optim._trees import wide_type

Carry = TypeVar("Carry")
Kept = tuple[jax.Array, jax.Array, jax.Array, jax.Array]

_WORDS_IN_BLOCK, _LEAST_BLOCKS = 1024, 4


def linear_cross_entropy(hidden: ArrayLike, kernel: ArrayLike, labels: ArrayLike) -> jax.Array:
    """The cross-entropy of the logits `hidden @ kernel` for each label. It never holds all the logits.

    Args:
        hidden: Of shape [..., features].
        kernel: [features, classes]. For a tied embedding, pass its transpose.
        labels: Integers of shape [...]. A negative one gives 0, and no gradient. One that is too large gives NaN.

    Returns:
        Losses in the shape of `labels`, in at least float32.

    Example:
        >>> losses = ipujax.nn.linear_cross_entropy(jnp.zeros((2, 3)), jnp.ones((3, 4)), jnp.array([1, -100]))
        >>> jnp.exp(losses).round().tolist()
        [4.0, 1.0]
    """
    hidden, kernel, labels = map(jnp.asarray, (hidden, kernel, labels))
    if kernel.ndim != 2 or not kernel.size or hidden.shape != (*labels.shape, len(kernel)):
        raise ValueError(
            "linear_cross_entropy needs hidden of shape [..., features], a kernel of [features, classes] and labels of "
            f"[...]; got {hidden.shape}, {kernel.shape} and {labels.shape}. For an embedding, pass its transpose."
        )
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be the numbers of classes, but their type is {labels.dtype}. Pass integers.")
    dtype = jnp.result_type(hidden, kernel, float)
    rows, wanted = hidden.reshape(-1, len(kernel)).astype(dtype), labels.ravel().astype(jnp.int32)
    # Inside `shard_map`, both operands must vary over every mesh axis that any argument varies over.
    zero = sum(jnp.zeros_like(each, dtype, ()) for each in (hidden, kernel, labels))
    losses = _losses(rows + zero, kernel.astype(dtype) + zero, wanted)
    return jnp.where(wanted < 0, 0, jnp.where(wanted < kernel.shape[1], losses, jnp.nan)).reshape(labels.shape)


def _over_blocks(step: Callable[[Carry, jax.Array, jax.Array], Carry], carry: Carry, kernel: jax.Array) -> Carry:
    """Calls `step(carry, some columns of the kernel, the number of the first)`."""
    size = min(_WORDS_IN_BLOCK, -(-kernel.shape[1] // _LEAST_BLOCKS))
    end = kernel.shape[1] // size * size

    def whole_block(carry: Carry, first: jax.Array) -> tuple[Carry, None]:
        return step(carry, jax.lax.dynamic_slice_in_dim(kernel, first, size, 1), first), None

    carry, _ = jax.lax.scan(whole_block, carry, jnp.arange(0, end, size, dtype=jnp.int32))
    return carry if end == kernel.shape[1] else step(carry, kernel[:, end:], jnp.int32(end))


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, preferred_element_type=wide_type(left.dtype))


def _forward(hidden: jax.Array, kernel: jax.Array, labels: jax.Array) -> tuple[jax.Array, Kept]:
    def step(carry: tuple[jax.Array, jax.Array], block: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        (log_sums, chosen), logits, columns = carry, _product(hidden, block), labels - first
        picked = jnp.take_along_axis(logits, columns[:, None], 1, mode="clip")[:, 0]
        is_here = (columns >= 0) & (columns < block.shape[1])
        return jnp.logaddexp(log_sums, jax.nn.logsumexp(logits, 1)), jnp.where(is_here, picked, chosen)

    zeros = jnp.zeros_like(hidden, wide_type(hidden.dtype), len(hidden))
    log_sums, chosen = _over_blocks(step, (zeros - jnp.inf, zeros), kernel)
    return log_sums - chosen, (hidden, kernel, labels, log_sums)


def _backward(kept: Kept, seeds: jax.Array) -> tuple[jax.Array, jax.Array, None]:
    hidden, kernel, labels, log_sums = kept

    def step(carry: tuple[jax.Array, jax.Array], block: jax.Array, first: jax.Array) -> tuple[jax.Array, jax.Array]:
        (of_hidden, of_kernel), logits = carry, _product(hidden, block)
        is_label = (labels - first)[:, None] == jnp.arange(block.shape[1], dtype=jnp.int32)[None]
        errors = jnp.exp(logits - log_sums[:, None]) - is_label.astype(logits.dtype)
        of_logits = (errors * seeds[:, None]).astype(hidden.dtype)
        of_block = _product(hidden.T, of_logits).astype(kernel.dtype)
        return of_hidden + _product(of_logits, block.T), jax.lax.dynamic_update_slice_in_dim(
            of_kernel, of_block, first, 1
        )

    start = jnp.zeros_like(hidden, log_sums.dtype), jnp.zeros_like(kernel)
    of_hidden, of_kernel = _over_blocks(step, start, kernel)
    return of_hidden.astype(hidden.dtype), of_kernel, None


_losses = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0])
_losses.defvjp(_forward, _backward)
