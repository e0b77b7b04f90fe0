"""What a trainer cannot do with a Keras model is refused, with the cause and a way out that works."""

import numpy as np
import optax
import pytest
from flax import nnx

import ipujax

keras = pytest.importorskip("keras")
from keras_zoo import agree, classes, classifier, dense, numbers, sentences, tagger  # noqa: E402

layers, ops, optimizers = keras.layers, keras.ops, keras.optimizers
pytestmark = [pytest.mark.slow, pytest.mark.promotes]
BATCH = numbers(8, 5), numbers(8, 2)


def setup_function():
    keras.utils.set_random_seed(0)


def mse(model, batch):
    return ((model(batch[0]) - batch[1]) ** 2).mean()


def test_what_is_no_built_model():
    with pytest.raises(TypeError, match=r"Dense is a Keras layer.*keras\.Sequential"):
        ipujax.Trainer(layers.Dense(2))
    with pytest.raises(TypeError, match=r"makes a Keras model.*Call the function yourself"):
        ipujax.Trainer(lambda: dense())
    model = keras.Sequential([layers.Dense(2)])
    with pytest.raises(ValueError, match=r"not built.*model\(x\[:1\]\)"):
        ipujax.Trainer(model)
    model(BATCH[0][:1])
    ipujax.Trainer(model)


def test_a_layer_that_is_built_only_by_the_loss():
    class WithSpare(layers.Layer):
        def __init__(self):
            super().__init__()
            self.spare = layers.Dense(2, name="spare")

        def build(self, shape):
            pass

        def call(self, x):
            return x

    model = dense(WithSpare())
    with pytest.raises(ValueError, match=r"not wholly built.*spare/bias"):
        ipujax.Trainer(model, lambda m, x: m.layers[0].spare(x).sum()).plan(BATCH[0])
    assert not model.layers[0].spare.built


def test_a_distribution():
    model = dense()
    with keras.distribution.DataParallel().scope(), pytest.raises(ValueError, match=r"distribution.*use a Layout"):
        ipujax.Trainer(model)


def test_a_stateful_layer():
    model = keras.Sequential([keras.Input(batch_shape=(2, 3, 4)), layers.GRU(2, stateful=True, name="memory")])
    with pytest.raises(ValueError, match=r"memory is stateful.*stateful=False"):
        ipujax.Trainer(model)


def test_a_layer_that_runs_in_tensorflow():
    class Words(layers.TextVectorization):
        __init__ = layers.Layer.__init__  # its own needs TensorFlow

    with pytest.raises(ValueError, match=r"words .* runs in TensorFlow.*data beforehand"):
        ipujax.Trainer(keras.Sequential([Words(name="words"), layers.Embedding(9, 4)]))


def test_float8_training():
    model = dense(layers.Dense(4, dtype="float8_from_float32"))
    with pytest.raises(ValueError, match=r"overwritten with its gradient.*mixed_bfloat16"):
        ipujax.Trainer(model)


def test_a_frozen_weight_that_is_assigned():
    class Shrinking(layers.Layer):
        def build(self, shape):
            self.gain = self.add_weight((), "ones", name="gain")

        def call(self, x):
            self.gain.assign(0.5 * self.gain)
            return self.gain * x

    model = dense(Shrinking(name="shrink"))
    model.layers[0].trainable = False
    with pytest.raises(ValueError, match=r"assigns to .*shrink/gain.*Unfreeze its layer"):
        ipujax.Trainer(model).plan(BATCH)
    model.layers[0].trainable = True
    ipujax.Trainer(model, trainable=nnx.Not(nnx.PathContains("shrink"))).step(BATCH)


def test_losses_that_are_missing_or_misplaced():
    for loss in ("mse", keras.losses.Huber(), keras.losses.mean_squared_error):
        with pytest.raises(TypeError, match=r"Keras loss.*model\.compile"):
            ipujax.Trainer(dense(), loss)
    plain = keras.Sequential([keras.Input((5,)), layers.Dense(2)])
    with pytest.raises(ValueError, match=r"not compiled.*pass a loss_fn"):
        ipujax.Trainer(plain, optimizer=optimizers.SGD())
    ipujax.Trainer(plain, mse, optimizers.SGD()).step(BATCH)
    with pytest.raises(ValueError, match=r"has no loss. Compile it with one"):
        ipujax.Trainer(dense(loss=None)).plan(BATCH)
    with pytest.raises(ValueError, match=r"needs targets.*\(x, y\)"):
        ipujax.Trainer(dense()).plan(BATCH[0])
    with pytest.raises(ValueError, match=r"reduction=None.*default"):
        ipujax.Trainer(dense(loss=keras.losses.Huber(reduction=None))).plan(BATCH)


def test_a_training_step_of_the_models_own():
    class Own(keras.Sequential):
        def train_step(self, state, data):
            raise NotImplementedError

    model = Own([keras.Input((5,)), layers.Dense(2)])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match=r"Own has its own train_step.*loss_fn"):
        ipujax.Trainer(model)
    ipujax.Trainer(model, mse).step(BATCH)


def test_two_divisors():
    """`test_keras.py` has the other two ways out."""
    with pytest.raises(ValueError, match=r"activity penalty has another divisor.*micro_batches=1.*reduction='sum'"):
        ipujax.Trainer(tagger(layers.Dense(4, activity_regularizer="l2")), micro_batches=2).plan(sentences())
    summed = keras.losses.SparseCategoricalCrossentropy(reduction="sum")
    agree(
        tagger(layers.Dense(4, activity_regularizer="l2"), loss=summed, loss_weights=0.1), sentences(), micro_batches=2
    )


def test_a_metric_that_keeps_no_total():
    class Latest(keras.metrics.Sum):
        def update_state(self, y_true, y_pred, sample_weight=None):
            self.total.assign(0.5 * self.total + ops.mean(y_pred))

    with pytest.raises(ValueError, match=r"metric latest cannot be combined.*assign_add"):
        ipujax.Trainer(dense(metrics=[Latest("latest")]), micro_batches=2).plan(BATCH)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"gradient_accumulation_steps": 4}, "micro_batches=4"), ({"use_ema": True, "ema_momentum": 0.9}, "ema=0.9")],
)
def test_an_optimizer_that_does_the_trainers_work(options, message):
    with pytest.raises(ValueError, match=message):
        ipujax.Trainer(dense(optimizer=optimizers.SGD(**options)))


def test_several_optimizers():
    model = classifier(optimizer=optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD())))
    with pytest.raises(ValueError, match=r"MultiOptimizer.*optax\.partition"):
        ipujax.Trainer(model)
    by_layer = optax.partition({"fast": optax.sgd(0.1), "slow": optax.sgd(0.01)}, {"body": "slow", "head": "fast"})
    ipujax.Trainer(model, optimizer=by_layer).step(classes())


def test_an_optimizer_that_has_trained_other_weights():
    model = classifier()
    model.train_on_batch(*classes())
    with pytest.raises(ValueError, match=r"trained other weights.*new optimizer"):
        ipujax.Trainer(model, trainable=nnx.PathContains("head"))
    ipujax.Trainer(model, optimizer=optimizers.Adam(), trainable=nnx.PathContains("head")).step(classes())


def test_a_scheduled_rate_cannot_be_assigned():
    trainer = ipujax.Trainer(dense(optimizer=optimizers.SGD(optimizers.schedules.CosineDecay(0.1, 10))))
    with pytest.raises(ValueError, match=r"follows a schedule.*Keras optimizer a number"):
        trainer.hyperparameters["learning_rate"] = 0.5


def test_a_callback_of_keras():
    with pytest.raises(TypeError, match=r"callback for Keras's fit.*ipujax\.callbacks"):
        ipujax.Trainer(dense()).fit([BATCH], callbacks=[keras.callbacks.EarlyStopping()])


def test_another_model():
    trainer = ipujax.Trainer(classifier())
    with pytest.raises(ValueError, match=r"only one of them has .*body/bias"):
        trainer.model = dense()
    with pytest.raises(ValueError, match=r"like the trainer's own, but got a dict"):
        trainer.model = {"w": np.ones(2)}
