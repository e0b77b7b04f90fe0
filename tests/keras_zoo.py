"""Small Keras models, and their comparison with Keras's own training."""

import keras
import numpy as np

import ipujax


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def classes(rows=8, seed=0):
    x = numbers(rows, 5, seed=seed)
    return x, np.eye(3, dtype=np.float32)[x[:, :3].argmax(1)]


def classifier(**compiled):
    body, head = keras.layers.Dense(4, "tanh", name="body"), keras.layers.Dense(3, "softmax", name="head")
    model = keras.Sequential([keras.Input((5,)), body, head])
    model.compile(**{"optimizer": keras.optimizers.Adam(0.05), "loss": "categorical_crossentropy"} | compiled)
    return model


def assert_same_variables(actual, expected, rtol=1e-4, atol=2e-6):
    for ours, theirs in zip(actual.variables, expected.variables, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=rtol, atol=atol, err_msg=theirs.path)


def assert_same_figures(actual, expected):
    assert set(actual) - {"micro_losses", "grad_norm", "learning_rate", "loss_scale", "skipped", "skipped_updates"} == {*expected}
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
