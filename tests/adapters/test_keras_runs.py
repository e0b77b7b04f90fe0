"""All that a trainer does beyond one update, for a Keras model: fit, files, layouts and plans."""

import random

import numpy as np
import optax
import pytest
from flax import nnx
from zoo import run_python

import ipujax
from ipujax.callbacks import CSVLogger, EarlyStopping, ReduceOnPlateau

keras = pytest.importorskip("keras")
from keras_zoo import agree, assert_same_figures, assert_same_variables, classes, classifier, numbers  # noqa: E402

layers = keras.layers
pytestmark = [pytest.mark.slow, pytest.mark.promotes]
BATCHES, HELD_OUT = [classes(seed=seed) for seed in range(3)], classes(13, seed=9)
TWO_STAGES = {"micro_batches": 2, "layout": ipujax.Layout(split=2)}


def setup_function():
    keras.utils.set_random_seed(0)


def keras_fit(model, **options):
    x, y = (np.concatenate(part) for part in zip(*BATCHES, strict=True))
    return model.fit(x, y, batch_size=8, shuffle=False, validation_data=HELD_OUT, verbose=0, **options).history


def unnamed(seed=0):
    """Each call gives other automatic names."""
    keras.utils.set_random_seed(seed)
    parts = [
        layers.Dense(4, use_bias=False),
        layers.BatchNormalization(),
        layers.Dropout(0.2),
        layers.Dense(3, "softmax"),
    ]
    model = keras.Sequential([keras.Input((5,)), *parts])
    model.compile("adam", "categorical_crossentropy", metrics=["accuracy", keras.metrics.AUC()])
    return model


def test_fit_gives_the_history_of_keras(tmp_path, capsys):
    model = classifier(metrics=["accuracy", keras.metrics.AUC(name="auc")])
    trainer, logger = ipujax.Trainer(model, **TWO_STAGES), CSVLogger(tmp_path / "log.csv")
    history = trainer.fit(BATCHES, epochs=3, validation=[HELD_OUT], updates_per_execution=3, callbacks=[logger])
    expected = keras_fit(model, epochs=3, validation_batch_size=13)
    assert_same_figures({name: history[name] for name in expected}, expected)
    assert_same_variables(trainer.model, model)
    for text in (capsys.readouterr().out, (tmp_path / "log.csv").read_text(), str(list(history.per_update))):
        assert "auc" in text
        assert "total" not in text


def test_early_stopping_knows_that_accuracy_should_rise():
    keras.utils.set_random_seed(1)
    model = classifier(metrics=["accuracy"])
    trainer, stopping = (
        ipujax.Trainer(model, **TWO_STAGES),
        EarlyStopping("val_accuracy", patience=2, restore_best=True),
    )
    history = trainer.fit(BATCHES, epochs=40, validation=[HELD_OUT], callbacks=[stopping], progress=False)
    theirs = keras.callbacks.EarlyStopping("val_accuracy", patience=2, restore_best_weights=True)
    assert history["val_accuracy"] == pytest.approx(keras_fit(model, epochs=40, callbacks=[theirs])["val_accuracy"])
    assert 3 < len(history.epochs) < 40
    assert_same_variables(trainer.model, model)


@pytest.mark.parametrize(
    ("monitor", "rises"),
    [("val_loss", False), ("val_mae", False), ("acc", True), ("val_area", True), ("val_precision", True)],
)
def test_which_way_a_metric_is_better(monitor, rises):
    model = classifier(metrics=["mae", "acc", keras.metrics.AUC(name="area"), "precision"])
    trainer = ipujax.Trainer(model)
    for mode, stops in (({}, not rises), ({"mode": "min"}, True), ({"mode": "max"}, False)):
        stopping = EarlyStopping(monitor, patience=1, **mode)
        assert [stopping.on_epoch(trainer, epoch, {monitor: epoch}) for epoch in (1, 2)] == [False, stops]


def test_the_learning_rate_is_lowered_and_assigned_as_in_keras():
    model, options = classifier(metrics=["accuracy"]), {"factor": 0.5, "patience": 1, "min_delta": 2.0}
    trainer, lowering = ipujax.Trainer(model, **TWO_STAGES), ReduceOnPlateau("val_accuracy", **options)
    assert dict(trainer.hyperparameters) == {"learning_rate": pytest.approx(0.05)}
    trainer.hyperparameters["learning_rate"] = model.optimizer.learning_rate = 0.02
    history = trainer.fit(BATCHES, epochs=4, validation=[HELD_OUT], callbacks=[lowering], progress=False)
    expected = keras_fit(model, epochs=4, callbacks=[keras.callbacks.ReduceLROnPlateau("val_accuracy", **options)])
    assert history.per_update["learning_rate"][::3] == pytest.approx(expected["learning_rate"])
    assert_same_variables(trainer.model, model)
    assert float(trainer.model.optimizer.learning_rate.numpy()) == pytest.approx(0.0025)


def test_a_keras_data_set_is_told_of_each_epoch():
    class Data(keras.utils.PyDataset):
        order = BATCHES

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return self.order[index]

        def on_epoch_end(self):
            self.order = self.order[::-1]

    model = classifier()
    trainer = ipujax.Trainer(model)
    trainer.fit(Data(), epochs=2, validation=Data(), progress=False)
    for batch in BATCHES + BATCHES[::-1]:
        model.train_on_batch(*batch)
    assert_same_variables(trainer.model, model)
    np.testing.assert_allclose(trainer.predict(Data()), model.predict(Data(), verbose=0), atol=1e-6)


def test_a_saved_model_goes_on_in_keras_and_in_a_trainer(tmp_path):
    trainer = agree(model := unnamed(), BATCHES[0], layout=ipujax.Layout(split=2))
    trainer.model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert_same_variables(loaded.optimizer, model.optimizer)
    assert_same_figures(trainer.evaluate(HELD_OUT), loaded.evaluate(*HELD_OUT, verbose=0, return_dict=True))
    agree(loaded, BATCHES[1])
    copy = trainer.model
    copy.train_on_batch(*BATCHES[1])
    assert_same_variables(trainer.model, model)
    model.train_on_batch(*BATCHES[1])
    assert_same_variables(copy, model)


@pytest.mark.parametrize("optimizer", [None, optax.adam(0.01)], ids=["keras", "optax"])
def test_a_run_resumes_in_mid_epoch_under_other_names(optimizer, tmp_path):
    def fit(seed, **options):
        trainer = ipujax.Trainer(unnamed(seed), optimizer=optimizer, ema=0.5, **TWO_STAGES)
        history = trainer.fit(ipujax.data.Batches(classes(24), 8), epochs=2, progress=False, **options)
        [area] = [name for name in history if name.startswith("auc")]
        return trainer, [history[name][-1] for name in ("loss", "accuracy", area)]

    whole, expected = fit(0)
    fit(0, checkpoint_dir=tmp_path, max_updates=4)
    resumed, figures = fit(1, checkpoint_dir=tmp_path)
    assert figures == pytest.approx(expected)
    assert_same_variables(resumed.model, whole.model)
    assert_same_variables(resumed.ema_model, whole.ema_model)


def test_an_epoch_that_lacks_only_its_validation_keeps_its_metrics(tmp_path):
    """The resumed trainer must give them before it has traced the model."""

    class Unreadable(list):
        def __iter__(self):
            raise OSError("unreadable")

    def fit(validation, **options):
        trainer = ipujax.Trainer(unnamed())
        return trainer.fit(ipujax.data.Batches(classes(24), 8), validation=validation, progress=False, **options)

    with pytest.raises(OSError, match="unreadable"):
        fit(Unreadable([HELD_OUT]), checkpoint_dir=tmp_path)
    resumed, whole = fit([HELD_OUT], checkpoint_dir=tmp_path), fit([HELD_OUT])
    assert (resumed["accuracy"], resumed["val_accuracy"]) == (whole["accuracy"], whole["val_accuracy"])


def test_weights_go_to_a_model_under_other_names(tmp_path):
    trainer = ipujax.Trainer(unnamed())
    trainer.step(BATCHES[0])
    trainer.export(tmp_path / "weights.safetensors")
    trainer.save(tmp_path / "saved")
    for source in (tmp_path / "weights.safetensors", tmp_path / "saved", trainer.model):
        other = ipujax.Trainer(unnamed(1))
        other.load(source)
        assert_same_variables(other.model, trainer.model, rtol=0, atol=0)
    other.model = model = unnamed(2)
    assert_same_variables(other.model, model, rtol=0, atol=0)


def test_a_normalization_follows_the_statistics_that_are_loaded():
    adapted, fresh = (keras.Sequential([keras.Input((5,)), layers.Normalization()]) for _ in range(2))
    adapted.layers[0].adapt(x := 3 * numbers(8, 5) + 1)
    (trainer := ipujax.Trainer(fresh)).load(adapted)
    for found in (trainer.predict(x), trainer.model(x)):
        np.testing.assert_allclose(found, adapted(x), atol=1e-6)


def test_a_penalty_on_weights_that_is_as_long_as_a_micro_batch():
    class Penalised(layers.Dense):
        def call(self, x):
            self.add_loss(keras.ops.sum(self.kernel**2, 0))
            self.add_loss(keras.ops.sum((y := super().call(x)) ** 2, 1) / 100)
            return y

    (model := keras.Sequential([keras.Input((5,)), Penalised(4)])).compile("sgd", "mse")
    agree(model, (numbers(8, 5), numbers(8, 4, seed=1)), micro_batches=2)


def test_one_layer_is_exported_and_loaded(tmp_path):
    source, trainer = classifier(), ipujax.Trainer(model := classifier())
    ipujax.Trainer(source).export(tmp_path / "head.safetensors", only=nnx.PathContains("head"))
    assert sorted(trainer.load(tmp_path / "head.safetensors")) == ["head/bias", "head/kernel"]
    model.get_layer("head").set_weights(source.get_layer("head").get_weights())
    assert_same_variables(trainer.model, model, rtol=0, atol=0)


def test_the_average_of_the_weights():
    model = classifier()
    trainer, average = ipujax.Trainer(model, ema=0.75, **TWO_STAGES), model.get_weights()
    for batch in BATCHES:
        trainer.step(batch)
        model.train_on_batch(*batch)
        average = [0.75 * old + 0.25 * new for old, new in zip(average, model.get_weights(), strict=True)]
    model.set_weights(average)
    assert_same_variables(trainer.ema_model, model)
    assert_same_figures(trainer.evaluate(HELD_OUT, ema=True), model.evaluate(*HELD_OUT, verbose=0, return_dict=True))


@pytest.mark.parametrize("options", [{"compute": "float16", "loss_scale": 128}, {"weights": "float16"}])
def test_precision(options):
    model = classifier(optimizer=keras.optimizers.SGD(0.1, momentum=0.9), metrics=["mae"])
    trainer = ipujax.Trainer(model, precision=ipujax.Precision(**options), **TWO_STAGES)
    for batch in BATCHES:
        trainer.step(batch)
        model.train_on_batch(*batch)
    epsilon = float(np.finfo(np.float16).eps)
    assert_same_variables(trainer.model, model, rtol=2 * epsilon, atol=epsilon)
    with pytest.raises(AssertionError):
        assert_same_variables(trainer.model, model)


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "zero_bubble", "executor": "mpmd", "replicas": 2, "shard_optimizer_state": True},
        {"schedule": "1f1b", "executor": "spmd", "replicas": 2, "shard_optimizer_state": True},
        {"executor": "mpmd", "offload": ("optimizer",), "recompute": True},
    ],
)
def test_layouts(options):
    model = classifier(optimizer=keras.optimizers.Adam(0.05, global_clipnorm=0.1))
    agree(model, classes(), micro_batches=4, layout=ipujax.Layout(split=2, **options))


def test_autoplan_and_profile():
    model = classifier(metrics=["accuracy"])
    trainer = ipujax.Trainer(model, **TWO_STAGES)
    assert len(trainer.profile(classes()).stage_seconds) == 2
    trainer = trainer.with_layout(trainer.autoplan(classes(), devices=2, show=False))
    assert_same_figures(trainer.step(classes()), model.train_on_batch(*classes(), return_dict=True))
    assert_same_variables(trainer.model, model)


def test_the_model_and_keras_are_left_as_they_were():
    def snapshot():
        settings = vars(keras.src.backend.common.global_state.GLOBAL_STATE_TRACKER)
        methods = [dict(vars(kind)) for kind in (keras.Layer, keras.Sequential, keras.src.ops.node.Node)]
        own = [dict(vars(part)) for part in (model, model.optimizer, *model.layers, *model.variables)]
        identities = [{name: id(value) for name, value in attributes.items()} for attributes in own]
        return {name: repr(value) for name, value in settings.items() if value}, methods, random.getstate(), identities

    model, twin = unnamed(), unnamed()
    before = snapshot()
    with ipujax.stage(0):
        trainer = ipujax.Trainer(model, **TWO_STAGES)
    trainer.fit(BATCHES, validation=[HELD_OUT], callbacks=[EarlyStopping("val_accuracy")], progress=False)
    assert trainer.predict(HELD_OUT[0]).shape == trainer.model(HELD_OUT[0]).shape
    assert snapshot() == before
    for each in (model, twin):
        each.train_on_batch(*BATCHES[0])
    assert_same_variables(model, twin, rtol=0, atol=0)


def test_keras_is_imported_only_by_the_user_and_must_use_jax():
    program = """
import os, sys, ipujax, pytest
with ipujax.stage(0):
    ipujax.checkpoint(1.0)
assert "keras" not in sys.modules
os.environ["KERAS_BACKEND"] = "numpy"
import keras
x = keras.Input((5,))
with ipujax.stage(0):
    model = keras.Model(x, ipujax.checkpoint(keras.layers.Dense(2)(x)))
with pytest.raises(ValueError, match="its numpy backend.*KERAS_BACKEND=jax"):
    ipujax.Trainer(model)
"""
    run_python("-c", program)
