"""The work in stock Flax and Optax: one jitted step with donated state, and a scan over the micro-batches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from benchmarks._rivals.jax_parts import load, residual_blocks, squared_error
from benchmarks._work import LOSS_SCALE, Step, Work

Loss = Callable[[Any, Any, jax.Array], jax.Array]  # of the weights, a micro-batch and a random key


def start() -> None:
    """Its default of one device already uses every core."""


def _optimizer(work: Work, count: Any = 1) -> optax.GradientTransformation:
    if work.eps is None:
        return optax.sgd(work.learning_rate)
    return optax.adam(work.learning_rate, eps=work.eps / (1 - 0.999**count) ** 0.5)  # where Keras has its eps


def _training(work: Work, params: Any, loss_fn: Loss, scale: float = 1.0) -> Step:
    count = work.micro_batches
    gradient = jax.value_and_grad(lambda *arguments: scale * loss_fn(*arguments))

    @partial(jax.jit, donate_argnums=0)
    def update(state: Any, batch: Any) -> Any:
        params, moments, done = state

        def add(total: Any, part: Any) -> Any:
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


def _lstm(params: Any, state: Any, steps: jax.Array) -> Any:
    features, hidden = len(params["lstm/kernel"]), len(params["lstm/recurrent_kernel"])
    cell = nnx.OptimizedLSTMCell(features, hidden, rngs=nnx.Rngs(0))
    cell.dense_i.kernel.set_value(params["lstm/kernel"])
    cell.dense_h.kernel.set_value(params["lstm/recurrent_kernel"])
    cell.dense_h.bias.set_value(params["lstm/bias"])  # type: ignore[union-attr]
    return jax.lax.scan(cell.__call__, state, steps)


def _dense(params: Any, x: jax.Array) -> jax.Array:
    return (x @ params["dense/kernel"] + params["dense/bias"])[..., 0]


def lstm_split(work: Work) -> Step:
    def loss_fn(params: Any, batch: Any, _: jax.Array) -> jax.Array:
        @partial(jax.checkpoint, prevent_cse=False)
        def segment(state: Any, steps: jax.Array) -> Any:
            state, outputs = _lstm(params, state, steps)
            return state, _dense(params, outputs)

        inputs, targets = batch
        segments = inputs.swapaxes(0, 1).reshape(work.checkpoints + 1, -1, len(inputs), inputs.shape[-1])
        start: Any = (jnp.zeros((len(inputs), 256)),) * 2
        _, outputs = jax.lax.scan(segment, start, segments)
        return ((outputs.reshape(-1, len(inputs)).T - targets) ** 2).mean()

    return _training(work, jax.device_put(work.weights), loss_fn)


def imdb(work: Work) -> Step:
    def loss_fn(params: Any, batch: Any, key: jax.Array) -> jax.Array:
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

    def loss_fn(params: Any, batch: Any, _: jax.Array) -> jax.Array:
        images, labels = batch
        params = optax.tree.cast(params, dtype)
        x = jax.nn.relu(convolve(images[..., None].astype(dtype) / 255, params["conv1/kernel"]))
        logits = convolve(x, params["conv2/kernel"]).reshape(len(x), -1) @ params["dense/kernel"] + params["dense/bias"]
        return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), labels).mean()

    return _training(work, jax.device_put(work.weights), loss_fn, LOSS_SCALE)


def blocks(work: Work) -> Step:
    graph, state = nnx.split(load(residual_blocks(len(work.weights) // 4), work.weights))
    tree: Any
    leaves, tree = jax.tree.flatten(state)  # a plain list is the quickest to pass to a jitted function
    return _training(
        work, leaves, lambda leaves, batch, _: squared_error(nnx.merge(graph, tree.unflatten(leaves)), batch)
    )
