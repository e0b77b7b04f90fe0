"""The work in stock Flax and Optax: one jitted step with donated state, and a scan over the micro-batches."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from benchmarks._rivals.jax_parts import Batch, load, residual_blocks, squared_error
from benchmarks._work import LOSS_SCALE, Step, Work

Params = TypeVar("Params")
Weights = dict[str, jax.Array]
State = tuple[jax.Array, jax.Array]  # an LSTM's (c, h)
Training = tuple[Params, optax.OptState, jax.Array]  # the weights, their moments and the updates done
Loss = Callable[[Params, Batch, jax.Array], jax.Array]  # of the weights, a micro-batch and a random key


def start() -> None:
    """Its default of one device already uses every core."""


def _optimizer(work: Work, count: jax.Array | int = 1) -> optax.GradientTransformation:
    if work.eps is None:
        return optax.sgd(work.learning_rate)
    return optax.adam(work.learning_rate, eps=work.eps / (1 - 0.999**count) ** 0.5)  # where Keras has its eps


def _training(work: Work, params: Params, loss_fn: Loss[Params], scale: float = 1.0) -> Step:
    count = work.micro_batches
    gradient = jax.value_and_grad(lambda *arguments: scale * loss_fn(*arguments))

    @partial(jax.jit, donate_argnums=0)
    def update(state: Training[Params], batch: Batch) -> tuple[Training[Params], jax.Array]:
        params, moments, done = state

        def add(total: Params, part: tuple[Sequence[jax.Array], jax.Array]) -> tuple[Params, jax.Array]:
            loss, grads = gradient(params, *part)
            return optax.tree.add(total, grads), loss

        key = jax.random.fold_in(jax.random.key(0), done)
        if count == 1:
            loss, grads = gradient(params, batch, key)
        else:
            parts = [x.reshape(count, -1, *x.shape[1:]) for x in batch], jax.random.split(key, count)
            grads, loss = jax.lax.scan(add, optax.tree.zeros_like(params), parts)
        grads = optax.tree.scale(1 / (scale * (count if work.reduction == "mean" else 1)), grads)
        steps, moments = _optimizer(work, done + 1).update(grads, moments)
        return (optax.apply_updates(params, steps), moments, done + 1), loss.mean() / scale

    state = params, _optimizer(work).init(params), jnp.int32(0)

    def step() -> jax.Array:
        nonlocal state
        state, loss = update(state, (work.inputs, work.targets))
        return loss

    return step


def _lstm(params: Weights, state: State, steps: jax.Array) -> tuple[State, jax.Array]:
    features, hidden = len(params["lstm/kernel"]), len(params["lstm/recurrent_kernel"])
    cell = nnx.OptimizedLSTMCell(features, hidden, rngs=nnx.Rngs(0))
    cell.dense_i.kernel.set_value(params["lstm/kernel"])
    cell.dense_h.kernel.set_value(params["lstm/recurrent_kernel"])
    cell.dense_h.bias.set_value(params["lstm/bias"])  # type: ignore[union-attr]
    return jax.lax.scan(cell.__call__, state, steps)


def _dense(params: Weights, x: jax.Array) -> jax.Array:
    return (x @ params["dense/kernel"] + params["dense/bias"])[..., 0]


def lstm_split(work: Work) -> Step:
    def loss_fn(params: Weights, batch: Batch, _: jax.Array) -> jax.Array:
        @partial(jax.checkpoint, prevent_cse=False)
        def segment(state: State, steps: jax.Array) -> tuple[State, jax.Array]:
            state, outputs = _lstm(params, state, steps)
            return state, _dense(params, outputs)

        inputs, targets = batch
        segments = inputs.swapaxes(0, 1).reshape(work.checkpoints + 1, -1, len(inputs), inputs.shape[-1])
        start = (jnp.zeros((len(inputs), 256)),) * 2
        outputs = jax.lax.scan(segment, start, segments)[1]
        return ((outputs.reshape(-1, len(inputs)).T - targets) ** 2).mean()

    return _training(work, jax.device_put(work.weights), loss_fn)


def imdb(work: Work) -> Step:
    def loss_fn(params: Weights, batch: Batch, key: jax.Array) -> jax.Array:
        ids, labels = batch
        kept = jax.random.bernoulli(key, 1 - work.dropout, (len(ids), 128)) / (1 - work.dropout)
        (_, last), _ = _lstm(params, (jnp.zeros((len(ids), 128)),) * 2, params["embed/embedding"][ids.T] * kept)
        return optax.sigmoid_binary_cross_entropy(_dense(params, last), labels).mean()

    return _training(work, jax.device_put(work.weights), loss_fn)


def fashion_cnn(work: Work) -> Step:
    dtype = jnp.float16 if work.half else jnp.float32
    convolve = partial(
        jax.lax.conv_general_dilated, window_strides=(1, 1), padding="SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )

    def loss_fn(params: Weights, batch: Batch, _: jax.Array) -> jax.Array:
        images, labels = batch
        params = optax.tree.cast(params, dtype)
        x = jax.nn.relu(convolve(images[..., None].astype(dtype) / 255, params["conv1/kernel"]))
        logits = convolve(x, params["conv2/kernel"]).reshape(len(x), -1) @ params["dense/kernel"] + params["dense/bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels).mean()

    return _training(work, jax.device_put(work.weights), loss_fn, LOSS_SCALE)


def blocks(work: Work) -> Step:
    graph, state = nnx.split(load(residual_blocks(len(work.weights) // 4), work.weights))
    leaves, tree = jax.tree.flatten(state)  # a plain list is the quickest to pass to a jitted function
    return _training(
        work, leaves, lambda leaves, batch, _: squared_error(nnx.merge(graph, jax.tree.unflatten(tree, leaves)), batch)
    )
