"""The work in Keras on TensorFlow: the whole update is one `tf.function`, with or without XLA."""

from collections.abc import Callable

import keras
import tensorflow as tf

from benchmarks._work import LOSS_SCALE, Step, Work


def start() -> None:
    if keras.backend.backend() != "tensorflow":
        raise ValueError("The benchmark times Keras on TensorFlow. Set KERAS_BACKEND=tensorflow.")


def _training(
    work: Work,
    layers: list[keras.Layer],
    loss_fn: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
    xla: bool,
    scale: float = 1.0,
) -> Step:
    variables = [variable for layer in layers for variable in layer.trainable_variables]
    for variable, value in zip(variables, work.weights.values(), strict=True):
        variable.assign(value)
    rate, count = work.learning_rate, work.micro_batches
    optimizer = keras.optimizers.SGD(rate) if work.eps is None else keras.optimizers.Adam(rate, epsilon=work.eps)
    optimizer.build(variables)

    def gradient(inputs: tf.Tensor, targets: tf.Tensor) -> list[tf.Tensor | tf.IndexedSlices]:
        with tf.GradientTape() as tape:
            loss = loss_fn(inputs, targets)
            scaled = loss * scale
        return [loss / count, *tape.gradient(scaled, variables)]

    @tf.function(jit_compile=xla)
    def update(inputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        if count == 1:
            totals = gradient(inputs, targets)
        else:
            inputs, targets = (tf.reshape(x, [count, -1, *x.shape[1:]]) for x in (inputs, targets))
            totals = [tf.zeros(()), *map(tf.zeros_like, variables)]
            for i in tf.range(count):
                totals = list(map(_add, totals, gradient(inputs[i], targets[i])))
        divisor = scale * (count if work.reduction == "mean" else 1)
        optimizer.apply([total / divisor for total in totals[1:]], variables)
        return totals[0]

    batch = tf.constant(work.inputs), tf.constant(work.targets)
    return lambda: update(*batch)


def _add(total: tf.Tensor, gradient: tf.Tensor | tf.IndexedSlices) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.tensor_scatter_nd_add(total, gradient.indices[:, None], gradient.values)
    return total + gradient


def lstm_split(work: Work, xla: bool) -> Step:
    lstm, dense = keras.layers.LSTM(256, return_sequences=True, return_state=True), keras.layers.Dense(1)
    dense(lstm(work.inputs[:1, :1])[0])

    @tf.recompute_grad
    def segment(steps: tf.Tensor, h: tf.Tensor, c: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        outputs, h, c = lstm(steps, initial_state=[h, c])
        return dense(outputs)[..., 0], h, c

    def loss_fn(inputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        h = c = tf.zeros((inputs.shape[0], 256))
        outputs = []
        for steps in tf.split(inputs, work.checkpoints + 1, axis=1):
            output, h, c = segment(steps, h, c)
            outputs.append(output)
        return tf.reduce_mean(tf.square(tf.concat(outputs, 1) - targets))

    return _training(work, [lstm, dense], loss_fn, xla)


def imdb(work: Work, xla: bool) -> Step:
    layers = [keras.layers.Embedding(20_000, 128), keras.layers.LSTM(128, dropout=work.dropout), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((80,), dtype="int32"), *layers])

    def loss_fn(ids: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        logits = model(ids, training=True)[:, 0]
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(labels, tf.float32), logits))

    return _training(work, layers, loss_fn, xla)


def fashion_cnn(work: Work, xla: bool) -> Step:
    keras.mixed_precision.set_global_policy("mixed_float16" if work.half else "float32")
    layers = [
        keras.layers.Rescaling(1 / 255),
        keras.layers.Conv2D(32, 3, padding="same", use_bias=False, activation="relu"),
        keras.layers.Conv2D(32, 3, padding="same", use_bias=False),
        keras.layers.Flatten(),
        keras.layers.Dense(10),
    ]
    model = keras.Sequential([keras.Input((28, 28, 1)), *layers])

    def loss_fn(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        logits = tf.cast(model(images[..., None]), tf.float32)
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))

    return _training(work, layers, loss_fn, xla, LOSS_SCALE if work.half else 1.0)
