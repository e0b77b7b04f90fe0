"""`whole_batch`, and the operation that stands for it in a trace. `phases/rehearsal.py` explains how it runs."""

import numbers
from typing import NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from ipujax._util.arrays import is_key

Tree = TypeVar("Tree")

PREDICTING = 0
# How many micro-batches make the batch that is being traced. JAX's caches of traces tell its values apart.
micro_batches_in_batch = jax.make_user_context(1)
whole_batch_p = Primitive("ipujax_whole_batch")


def whole_batch(x: Tree) -> Tree:
    """Inside `loss_fn`: the rows of `x` from every micro-batch and replica, in the batch's order.

    Gradients flow back to all of them, so a loss that compares rows trains as it would on one large batch. That costs
    one more forward pass, up to here. Outside a `Trainer` it returns `x`.

    Args:
        x: An array with the rows first, or a pytree of them.

    Example:
        >>> def spread(model, x):
        ...     return ipujax.whole_batch(model(x)).var()
        >>> rows = np.arange(4.0)[:, None]
        >>> float(ipujax.Trainer(model, spread, optax.sgd(0.1), micro_batches=4).step(rows)["loss"])
        1.25
    """
    count = micro_batches_in_batch.value
    if count == PREDICTING:
        raise ValueError(
            "whole_batch cannot be used in predict, whose rows must not depend on how they are put into batches. "
            "Predict each row's own output, and compare the rows afterwards."
        )

    def gather(leaf: jax.Array) -> jax.Array:
        if count > 1 and not isinstance(leaf, jax.Array | np.ndarray | numbers.Number):
            raise TypeError(
                f"whole_batch takes JAX arrays, but was given a {type(leaf).__name__}. It cannot run inside a PyTorch "
                "module, so have the module return its rows, and gather and compare them in loss_fn."
            )
        if not np.shape(leaf):
            raise ValueError("whole_batch joins rows, but was given a scalar. To get each micro-batch's, pass x[None].")
        if count > 1 and is_key(leaf):
            raise TypeError("whole_batch cannot join random keys. Pass jax.random.key_data(keys).")
        return leaf if count == 1 else whole_batch_p.bind(jnp.asarray(leaf), count=count)

    return jax.tree.map(gather, x)


def _refuse_transformation(*_: object, **__: object) -> NoReturn:
    raise ValueError(
        "whole_batch cannot be used under vmap, grad or jvp, since the other micro-batches' rows are computed apart. "
        "Call it on the result of the transformed function."
    )


whole_batch_p.def_abstract_eval(lambda x, *, count: x.update(shape=(count * x.shape[0], *x.shape[1:])))
ad.primitive_jvps[whole_batch_p] = _refuse_transformation
batching.primitive_batchers[whole_batch_p] = _refuse_transformation
