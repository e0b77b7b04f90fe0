"""What a model can tell the compiler: where its stages begin, and which values to keep for the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn, primitives

from ipujax._util.checks import MOST_DEVICES, whole_number

Tree = TypeVar("Tree")

STAGE_SCOPE = "ipujax_stage_"
STAGE_ENTRY = "ipujax_stage_entry"
CHECKPOINT = "ipujax_checkpoint"
SEGMENTS_SCOPE = "ipujax_segments"
Carry = TypeVar("Carry")
X = TypeVar("X")
Y = TypeVar("Y")

# What `checkpoint` does to a leaf that is no JAX array. An adapter sets it while it runs another library's code.
mark_other_leaf: ContextVar[Callable[[object], object]] = ContextVar("mark_other_leaf", default=lambda leaf: leaf)


class MarkListener(Protocol):
    """Hears of every mark, for a library whose models are put together before anything is traced."""

    def stage(self, index: int) -> AbstractContextManager[None]:
        """Surrounds the block."""

    def checkpoint(self, given: object, marked: object) -> None:
        """A leaf, and what is returned for it."""


mark_listeners: list[MarkListener] = []


@contextmanager
def stage(index: int) -> Iterator[None]:
    """Puts the operations inside the `with` block in pipeline stage `index`.

    Unmarked operations stay in the stage before them. Outside a `Trainer` the mark does nothing. Around the
    building of a Keras model, it marks the layers that are called or made in the block.

    Example:
        >>> def staged_loss(model, x):
        ...     with ipujax.stage(0):
        ...         hidden = model.first(x)
        ...     with ipujax.stage(1):
        ...         return model.second(hidden).mean()
        >>> len(ipujax.Trainer(model, staged_loss, optax.sgd(0.1)).plan(batch).stages)
        2
    """
    index = whole_number("A stage number", index, 0, MOST_DEVICES - 1)
    with jax.named_scope(f"{STAGE_SCOPE}{index}"), ExitStack() as listening:
        for listener in mark_listeners:
            listening.enter_context(listener.stage(index))
        checkpoint_name(0, STAGE_ENTRY)  # so that a stage without operations still exists
        yield


def checkpoint(values: Tree) -> Tree:
    """Returns `values`, any pytree, marked as kept for the backward pass.

    A stage with marks keeps its inputs and the marked values, and rebuilds everything else one
    stretch at a time. Outside a `Trainer` the mark does nothing. It also takes the symbolic tensors of Keras.

    Example:
        >>> def thrifty_loss(model, x):
        ...     return model.second(ipujax.checkpoint(model.first(x))).mean()
        >>> float(ipujax.Trainer(model, thrifty_loss, optax.sgd(0.1)).step(batch)["loss"])
        1.0
    """

    def mark(leaf: object) -> object:
        marked = checkpoint_name(leaf, CHECKPOINT) if isinstance(leaf, jax.Array) else mark_other_leaf.get()(leaf)
        for listener in mark_listeners:
            listener.checkpoint(leaf, marked)
        return marked

    return jax.tree.map(mark, values)


def scan(
    f: Callable[[Carry, X], tuple[Carry, Y]],
    init: Carry,
    xs: X | None = None,
    length: int | None = None,
    *,
    checkpoints: int = 0,
    reverse: bool = False,
) -> tuple[Carry, Y]:
    """`jax.lax.scan`, with the backward pass rebuilding one of `checkpoints + 1` segments at a time.

    The method is that of Chen et al., arXiv 1604.06174.

    Args:
        f, init, xs, length, reverse: As for `jax.lax.scan`.
        checkpoints: Carries kept between segments. With 0 nothing is rebuilt. Segments differ in
            length by at most one step, and are never shorter than one step.

    Returns:
        The last carry and the stacked outputs.

    Example:
        >>> total, totals = ipujax.scan(lambda carry, x: (carry + x, carry + x), 0.0, jnp.arange(4.0), checkpoints=1)
        >>> totals.tolist()
        [0.0, 1.0, 3.0, 6.0]
    """
    lengths = {jnp.shape(leaf)[0] if jnp.ndim(leaf) else None for leaf in jax.tree.leaves(xs)}
    if length is not None:
        lengths.add(length)
    steps = lengths.pop() if len(lengths) == 1 else None
    if steps is None:
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(xs)]
        raise ValueError(
            f"scan needs one length, but got xs of shapes {shapes} and length={length}. Give every "
            "leaf of xs the same leading axis, or pass length= when there are no xs."
        )

    def segment(carry: Carry, inputs: X | None, count: int) -> tuple[Carry, Y]:
        return jax.lax.scan(f, carry, inputs, length=count, reverse=reverse)

    return scan_segments(segment, init, xs, steps, checkpoints, reverse)


def scan_segments(
    segment: Callable[[Carry, X, int], tuple[Carry, Y]],
    carry: Carry,
    xs: X,
    steps: int,
    checkpoints: int,
    reverse: bool = False,
    rebuilds_itself: bool = False,
) -> tuple[Carry, Y]:
    """Threads `carry` through `segment(carry, slice_of_xs, its_length)` and joins the outputs.

    The backward pass runs each segment again, unless that has a gradient of its own which `rebuilds_itself`.
    """
    segments = min(whole_number("checkpoints", checkpoints, minimum=0) + 1, steps)
    if segments <= 1:
        return segment(carry, xs, steps)

    def run(carry: Carry, start: int, count: int, size: int) -> tuple[Carry, Y]:
        def sized(carry: Carry, inputs: X) -> tuple[Carry, Y]:
            return segment(carry, inputs, size)

        # Only as the body of a scan does jax.checkpoint reliably lower XLA's memory.
        body = sized if rebuilds_itself else jax.checkpoint(sized, prevent_cse=False)
        inputs = jax.tree.map(lambda x: x[start : start + count * size].reshape(count, size, *x.shape[1:]), xs)
        carry, ys = jax.lax.scan(body, carry, inputs, length=count, reverse=reverse)
        return carry, jax.tree.map(lambda y: y.reshape(count * size, *y.shape[2:]), ys)

    size, longer = divmod(steps, segments)
    with jax.named_scope(SEGMENTS_SCOPE):
        if not longer:
            return run(carry, 0, segments, size)
        head = partial(run, start=0, count=longer, size=size + 1)
        tail = partial(run, start=longer * (size + 1), count=segments - longer, size=size)
        if reverse:
            carry, late = tail(carry)
            carry, early = head(carry)
        else:
            carry, early = head(carry)
            carry, late = tail(carry)
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), early, late)


def runs_in_segments(equation: JaxprEqn) -> bool:
    return equation.primitive is primitives.scan_p and SEGMENTS_SCOPE in str(equation.source_info.name_stack)
