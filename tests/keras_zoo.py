"""Small Keras models, and their comparison with Keras's own training."""

import keras
import numpy as np
from keras import layers, optimizers

import ipujax


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def classes(rows=8, seed=0):
    x = numbers(rows, 5, seed=seed)
    return x, np.eye(3, dtype=np.float32)[x[:, :3].argmax(1)]


def classifier(**compiled):
    body, head = layers.Dense(4, "tanh", name="body"), layers.Dense(3, "softmax", name="head")
    model = keras.Sequential([keras.Input((5,)), body, head])
    model.compile(**{"optimizer": optimizers.Adam(0.05), "loss": "categorical_crossentropy"} | compiled)
    return model


def dense(*first, last=2, **compiled):
    model = keras.Sequential([keras.Input((5,)), *first, layers.Dense(4, "tanh"), layers.Dense(last)])
    model.compile(**{"optimizer": optimizers.SGD(0.1), "loss": "mse"} | compiled)
    return model


def tagger(*middle, **compiled):
    model = keras.Sequential([keras.Input((6,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True), *middle])
    model.add(layers.Dense(3, "softmax"))
    model.compile(**{"optimizer": optimizers.SGD(0.1), "loss": "sparse_categorical_crossentropy"} | compiled)
    return model


def sentences():
    """The micro-batches have different numbers of words, and the first has none."""
    rng = np.random.default_rng(0)
    words = rng.integers(1, 9, (8, 6)) * (np.arange(6) < np.array([0, 0, 6, 2, 5, 1, 6, 6])[:, None])
    return words.astype(np.int32), rng.integers(0, 3, (8, 6)), rng.uniform(0, 2, (8, 6)).astype(np.float32)


def assert_same_variables(actual, expected, rtol=1e-4, atol=2e-6):
    for ours, theirs in zip(actual.variables, expected.variables, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=rtol, atol=atol, err_msg=theirs.path)


def assert_same_figures(actual, expected):
    assert set(actual) - {"micro_losses", "grad_norm", "learning_rate", "loss_scale", "skipped", "skipped_updates"} == {
        *expected
    }
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=1e-4, atol=2e-6, err_msg=name)


def agree(model, batch, updates=3, **options):
    """Trains the model in Keras, and a trainer made from it, which it returns."""
    trainer = ipujax.Trainer(model, **options)
    for _ in range(updates):
        model.reset_metrics()
        expected = model.train_on_batch(*keras.utils.unpack_x_y_sample_weight(batch), return_dict=True)
        assert_same_figures(trainer.step(batch), expected)
    assert_same_variables(trainer.model, model)
    return trainer
