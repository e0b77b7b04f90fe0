"""A compiled Keras model trains, evaluates and predicts as in Keras, however its batches are cut."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from zoo import EXECUTORS

import ipujax

keras = pytest.importorskip("keras")
from keras_zoo import (  # noqa: E402
    agree,
    assert_same_figures,
    assert_same_variables,
    classes,
    classifier,
    dense,
    numbers,
    sentences,
    tagger,
)

layers, ops, optimizers = keras.layers, keras.ops, keras.optimizers
pytestmark = [pytest.mark.slow, pytest.mark.promotes]


def setup_function():
    keras.utils.set_random_seed(0)


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_classifier_with_every_kind_of_metric(executor):
    areas = [keras.metrics.AUC(name=curve, curve=curve) for curve in ("ROC", "PR")]
    metrics = ["accuracy", *areas, keras.metrics.F1Score(), keras.metrics.R2Score()]
    model = classifier(metrics=metrics, weighted_metrics=["accuracy"])
    layout = ipujax.Layout(split=2, replicas=2, executor=executor)
    trainer = agree(model, (*classes(), numbers(8) ** 2), micro_batches=4, layout=layout)
    batches = [classes(10, seed=1), classes(7, seed=2)]
    x, y = (np.concatenate(part) for part in zip(*batches, strict=True))
    assert_same_figures(trainer.evaluate(batches), model.evaluate(x, y, verbose=0, return_dict=True))
    np.testing.assert_allclose(trainer.predict(x), model.predict(x, verbose=0), atol=1e-6)


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "mean_with_sample_weight", "sum"])
@pytest.mark.parametrize("weighted", [False, True])
def test_every_reduction_with_masks_and_weights(reduction, weighted):
    hidden = layers.Dense(4, kernel_regularizer=keras.regularizers.L2(0.1))
    loss = keras.losses.SparseCategoricalCrossentropy(reduction=reduction)
    model, batch = tagger(hidden, loss=loss, weighted_metrics=["accuracy"]), sentences()[: 2 + weighted]
    trainer = ipujax.Trainer(model, micro_batches=4)
    for _ in range(3):  # Keras's training step loses the mask before the metrics, but its test step does not
        model.reset_metrics()
        assert_same_figures(trainer.step(batch), model.test_on_batch(*batch, return_dict=True))
        model.train_on_batch(*batch)
    assert_same_variables(trainer.model, model)


def test_a_mask_that_the_loss_makes_and_weights_for_whole_rows():
    model = dense(last=3, loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=2))
    agree(model, (numbers(8, 5), np.array([2, 2, 0, 1, 2, 1, 0, 0])), micro_batches=4)
    model = dense(loss=keras.losses.MeanSquaredError(reduction="mean_with_sample_weight"))
    agree(model, [numbers(8, 5), numbers(8, 2), numbers(8) ** 2], micro_batches=4)


def test_two_outputs_with_one_mask():
    words = keras.Input((6,), dtype="int32")
    hidden = layers.Embedding(9, 4, mask_zero=True)(words)
    model = keras.Model(words, [layers.Dense(3, "softmax", name=name)(hidden) for name in "ab"])
    model.compile("sgd", ["sparse_categorical_crossentropy"] * 2, loss_weights=[1, 3])
    x, y, _ = sentences()
    agree(model, (x, [y, 2 - y]), micro_batches=4)


def test_one_micro_batch_takes_any_mixture_of_divisors():
    agree(tagger(layers.Dense(4, activity_regularizer="l2")), sentences())


def test_a_functional_model_with_all_that_a_graph_can_have():
    inner = keras.Sequential([layers.Dense(4, activity_regularizer="l1"), layers.LayerNormalization()], name="inner")
    shared = layers.Dense(4, "tanh", kernel_constraint=keras.constraints.MaxNorm(0.5), bias_regularizer="l2")
    inputs = {name: keras.Input((5,), name=name) for name in "ab"}
    hidden = inner(shared(inputs["a"]) * shared(inputs["b"]))
    hidden = layers.Dense(4, trainable=False, kernel_regularizer="l2")(hidden)
    model = keras.Model(inputs, {"p": layers.Dense(2, name="p")(hidden), "q": layers.Dense(1, name="q")(hidden)})
    losses = {"p": "mse", "q": keras.losses.Huber(reduction="sum")}
    model.compile(optimizers.RMSprop(0.01), losses, {"p": 2.0, "q": 0.1}, metrics={"p": "mae", "q": "mse"})
    batch = {"a": numbers(8, 5), "b": numbers(8, 5, seed=1)}, {"p": numbers(8, 2), "q": numbers(8, 1)}, numbers(8) ** 2
    agree(model, batch, micro_batches=4, layout=ipujax.Layout(split=("inner",)))


class Worst(keras.Metric):
    def __init__(self):
        super().__init__(name="worst")
        self.most = self.add_variable((), "zeros", name="most")
        self.rows = self.add_variable((), "zeros", dtype="int32", name="rows")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.most.assign(ops.maximum(self.most, ops.max(ops.abs(y_true - y_pred))))
        self.rows.assign_add(len(y_pred))

    def result(self):
        return {"worst": self.most.value, "rows": self.rows.value}


class Autoencoder(keras.Model):
    """It has no config, a weight of its own, and no targets."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.decoder = encoder, layers.Dense(5)
        self.gain, self.error, self.worst = self.add_weight(initializer="ones"), keras.metrics.Mean("error"), Worst()

    def call(self, x):
        code = self.encoder(x)
        self.add_loss(ops.mean(code**2))
        self.add_loss(0.01 * ops.sum(ops.abs(code), -1))
        return self.gain * self.decoder(code)

    def compute_loss(self, x, y, y_pred, sample_weight):
        self.error.update_state(errors := (x - y_pred) ** 2)
        return ops.mean(errors) + super().compute_loss(x, y, y_pred, sample_weight)

    def compute_metrics(self, x, y, y_pred, sample_weight):
        self.worst.update_state(x, y_pred)
        return super().compute_metrics(x, y, y_pred, sample_weight) | {"size": ops.mean(y_pred)}


def test_a_subclassed_model_with_its_own_loss_and_metrics():
    model = Autoencoder(layers.Dense(3))
    model(x := numbers(8, 5))
    model.compile(optimizers.SGD(0.1))
    agree(model, x, micro_batches=4, layout=ipujax.Layout(split=2))


def test_a_layers_own_metric_is_kept():
    class Watched(layers.Layer):
        def __init__(self):
            super().__init__()
            self.seen = keras.metrics.RootMeanSquaredError(name="size")

        def call(self, x):
            self.seen.update_state(x, 0 * x)
            return x

    x = numbers(8, 5)
    logs = ipujax.Trainer(dense(Watched()), micro_batches=4, layout=ipujax.Layout(split=2)).step((x, numbers(8, 2)))
    assert float(logs["size"]) == pytest.approx(np.sqrt((x**2).mean()))


def decaying():
    optimizer = optimizers.AdamW(0.01, weight_decay=0.5, global_clipnorm=0.1)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


@pytest.mark.parametrize(
    "make",
    [
        decaying,
        lambda: optimizers.SGD(optimizers.schedules.ExponentialDecay(0.1, 1, 0.5), momentum=0.9, clipvalue=0.1),
        lambda: optimizers.Nadam(0.01, clipnorm=0.1, loss_scale_factor=64),
        lambda: optimizers.LossScaleOptimizer(optimizers.Adagrad(0.1), initial_scale=4, dynamic_growth_steps=2),
    ],
)
def test_an_optimizer_goes_on_from_its_state(make):
    model, batch = dense(optimizer=make()), (numbers(8, 5), numbers(8, 2))
    agree(model, batch, micro_batches=2)
    trainer = agree(model, batch, micro_batches=2, layout=ipujax.Layout(split=2, executor="mpmd"))
    assert_same_variables(*(getattr(m.optimizer, "inner_optimizer", m.optimizer) for m in (trainer.model, model)))


def test_a_given_keras_optimizer_replaces_the_compiled_one():
    model, batch, optimizer = dense(), (numbers(8, 5), numbers(8, 2)), optimizers.AdamW(0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_list=model.layers[0].weights)
    trainer = ipujax.Trainer(model, optimizer=optimizer)
    trainer.step(batch)
    assert not optimizer.built
    model.compile(optimizer, "mse")
    model.train_on_batch(*batch)
    assert_same_variables(trainer.model, model)


def test_a_given_optax_optimizer_still_keeps_to_the_constraints():
    model, batch = dense(layers.Dense(3, kernel_constraint="non_neg")), (numbers(8, 5), numbers(8, 2))
    trainer = ipujax.Trainer(model, optimizer=optax.sgd(0.1), micro_batches=2)
    trainer.step(batch)
    model.train_on_batch(*batch)
    assert_same_variables(trainer.model, model)


def test_the_sum_of_micro_batches_is_graphcores():
    model, (x, y, _) = tagger(), sentences()
    whole, summed = ipujax.Trainer(model), ipujax.Trainer(model, micro_batches=2, reduction="sum")
    halves = [whole.gradients((x[rows], y[rows])) for rows in (slice(4), slice(4, 8))]
    expected = jax.tree.map(np.add, *halves)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), summed.gradients((x, y)), expected)


def test_running_statistics_and_dropout_advance_as_in_keras():
    model = dense(
        layers.Dense(6, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.5), layers.GaussianNoise(0.1)
    )
    trainer = agree(model, batch := (numbers(8, 5), numbers(8, 2)), layout=ipujax.Layout(split=2, recompute=True))
    assert_same_figures(trainer.evaluate(batch), model.evaluate(*batch, verbose=0, return_dict=True))


def test_each_micro_batch_draws_its_own_dropout_whatever_the_layout():
    model, batch = dense(layers.Dropout(0.5), layers.GaussianNoise(0.1)), (np.ones((8, 5)), np.ones((8, 2)))
    layouts = [ipujax.Layout(split=2, replicas=2, executor=executor) for executor in EXECUTORS]
    trainers = [ipujax.Trainer(model, micro_batches=4, layout=layout) for layout in layouts]
    model.compile(optimizers.SGD(0.0), "mse")
    expected = []
    for _ in range(4):
        model.reset_metrics()
        expected.append(model.train_on_batch(batch[0][:2], batch[1][:2]))
    for trainer in trainers:
        np.testing.assert_allclose(trainer.step(batch)["micro_losses"], expected, rtol=1e-5)


def test_a_given_loss_calls_the_model_and_its_layers_in_the_right_mode():
    def loss_fn(model, batch):
        model(batch[0], training=False)  # which must not change the mode of the next call
        return ((model(batch[0]) - batch[1]) ** 2).mean() + sum(model.losses)

    model = dense(layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(3, activity_regularizer="l2"))
    trainer = agree(model, batch := (numbers(8, 5), numbers(8, 2)), loss_fn=loss_fn)
    assert_same_figures(trainer.evaluate(batch), model.evaluate(*batch, verbose=0, return_dict=True))
    np.testing.assert_array_equal(trainer.predict(batch[0], lambda model, x: model.layers[1](x)), batch[0])
    dropped = ipujax.Trainer(model, lambda m, x: (m(x).sum(), {"zeros": (m.layers[1](x) == 0).mean()}))
    assert float(dropped.step(batch[0])["zeros"]) > 0.2


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_dtype_policies(policy):
    keras.config.set_dtype_policy(policy)
    try:
        model = dense(optimizer=optimizers.SGD(0.1))
    finally:
        keras.config.set_dtype_policy("float32")
    trainer, batch = ipujax.Trainer(model), (numbers(8, 5), 10 * numbers(8, 2))
    skips = [bool(trainer.step(batch).get("skipped")) for _ in range(6)]
    for _ in skips:
        model.train_on_batch(*batch)
    assert (skips[0], skips[-1]) == (policy == "mixed_float16", False)
    epsilon = float(jax.numpy.finfo(model.compute_dtype).eps)
    assert_same_variables(trainer.model, model, rtol=8 * epsilon, atol=8 * epsilon)


def test_a_filter_on_layers_names_freezes_the_others():
    model, batch = classifier(), classes()
    trainer = ipujax.Trainer(model, trainable=nnx.PathContains("head"))
    assert jax.tree.map(np.shape, trainer.gradients(batch)) == {"head": {"bias": (3,), "kernel": (4, 3)}}
    trainer.step(batch)
    model.get_layer("body").trainable = False
    model.compile(model.optimizer, model.loss)
    model.train_on_batch(*batch)
    assert_same_variables(trainer.model, model)


def test_a_lambda_that_ties_weights_trains_and_is_copied():
    x, first = keras.Input((5,)), layers.Dense(3)
    model = keras.Model(x, layers.Lambda(lambda h: ops.matmul(h, ops.transpose(first.kernel)))(first(x)))
    model.compile(optimizers.SGD(0.1), "mse")
    trained = agree(model, (batch := numbers(8, 5), batch), micro_batches=2).model
    expected = model(batch)
    first.kernel.assign(0 * first.kernel)
    np.testing.assert_allclose(trained(batch), expected, atol=1e-5)


def test_an_uncompiled_model_predicts():
    model, x = (
        keras.Sequential([keras.Input((5,)), layers.Dropout(0.5), layers.Dense(3), layers.Dense(2)]),
        numbers(7, 5),
    )
    np.testing.assert_allclose(ipujax.Trainer(model, layout=ipujax.Layout(split=2)).predict(x), model(x), atol=1e-6)
