"""Marks reach a Keras model from its building or from its `call`, and Graphcore's Keras programs train as in Keras."""

import linecache
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from zoo import EXECUTORS

import ipujax

keras = pytest.importorskip("keras")
from keras_zoo import agree, assert_same_variables, numbers  # noqa: E402

layers, ops = keras.layers, keras.ops
pytestmark = [pytest.mark.slow, pytest.mark.promotes]
BATCH = numbers(8, 5), numbers(8, 5, seed=1)


def setup_function():
    keras.utils.set_random_seed(0)


def dense(name):
    return layers.Dense(5, "tanh", name=name)


def compiled(model):
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def layers_by_stage(trainer, batch=BATCH):
    return [stage.layers for stage in trainer.plan(batch).stages]


def functional():
    x = keras.Input((5,))
    with ipujax.stage(0):
        skip = dense("a")(x)
    with ipujax.stage(1):
        hidden = dense("b")(skip)
    return keras.Model(x, dense("c")(hidden + skip))


def made_in_one_stage_and_called_in_another():
    with ipujax.stage(0):
        a, b = dense("a"), dense("b")
    with ipujax.stage(1):
        c = dense("c")
    hidden = a(x := keras.Input((5,)))
    with ipujax.stage(1):
        hidden = b(hidden)
    return keras.Model(x, c(hidden))


def sequential_by_adding():
    model, later = keras.Sequential([keras.Input((5,))]), [dense("b"), dense("c")]
    with ipujax.stage(0):
        model.add(dense("a"))
    with ipujax.stage(1):
        model.add(later[0])
    model.add(later[1])
    return model


def sequential_from_a_list():
    with ipujax.stage(0):
        first = [dense("a")]
    with ipujax.stage(1):
        model = keras.Sequential([*first, dense("b"), dense("c")])
    model.build((None, 5))
    return model


class MarkedInCall(keras.Model):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = map(dense, "abc")
        self(BATCH[0])

    def call(self, x):
        with ipujax.stage(0):
            hidden = ipujax.checkpoint(self.a(x))
        with ipujax.stage(1):
            return self.c(self.b(hidden))


class MarkedWhenMade(keras.Model):
    def __init__(self):
        super().__init__()
        self.a = dense("a")
        with ipujax.stage(1):
            self.b, self.c = map(dense, "bc")
        self(BATCH[0])

    def call(self, x):
        return self.c(self.b(self.a(x)))


@pytest.mark.parametrize(
    "build",
    [
        functional,
        made_in_one_stage_and_called_in_another,
        sequential_by_adding,
        sequential_from_a_list,
        MarkedInCall,
        MarkedWhenMade,
    ],
)
def test_stages(build):
    trainer = agree(compiled(build()), BATCH, micro_batches=2)
    assert layers_by_stage(trainer) == layers_by_stage(ipujax.Trainer(trainer.model)) == [["a"], ["b", "c"]]


def test_marks_in_a_nested_model_and_a_model_called_in_two_stages():
    inner, shared, x = functional(), keras.Sequential([dense("d")], name="shared"), keras.Input((5,))
    with ipujax.stage(0):
        hidden = shared(x)
    hidden = inner(hidden)
    with ipujax.stage(2):
        model = keras.Model(x, shared(hidden))
    first, second, third = layers_by_stage(agree(compiled(model), BATCH, micro_batches=2))
    assert [len(first), len(second), len(third)] == [2, 2, 1]


def test_plans_and_refusals_have_the_users_lines():
    def named_in(text):
        return "".join(linecache.getline(__file__, int(line)) for line in re.findall(r"marks\.py:(\d+)", text))

    for build, line in ((functional, 'dense("a")(x)'), (MarkedInCall, "self.a(x)")):
        assert line in named_in(str(ipujax.Trainer(compiled(build()), micro_batches=2).plan(BATCH)))
    unmarked = compiled(keras.Sequential([keras.Input((5,)), dense("a"), dense("b")]))
    assert "unknown line" not in str(ipujax.Trainer(unmarked, micro_batches=2).plan(BATCH))
    with ipujax.stage(1):
        hidden = dense("early")(x := keras.Input((5,)))
    with ipujax.stage(0):
        model = compiled(keras.Model(x, dense("late")(hidden)))
    with pytest.raises(ValueError, match="flows to an earlier stage") as refusal:
        ipujax.Trainer(model).plan(BATCH)
    assert re.search('"early".*\n.*"late"', named_in(str(refusal.value)))


def test_a_block_outlasts_that_of_another_thread():
    original, (other, own) = keras.Layer.__init__, map(ipujax.stage, (0, 1))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(other.__enter__).result()
        with own:
            thread.submit(other.__exit__, None, None, None).result()
            last = dense("b")
    assert keras.Layer.__init__ is original
    model = compiled(keras.Sequential([keras.Input((5,)), dense("a"), last]))
    assert layers_by_stage(ipujax.Trainer(model)) == [["a"], ["b"]]


def test_a_split_replaces_the_marks():
    trainer = ipujax.Trainer(compiled(functional()), layout=ipujax.Layout(split=("c",)))
    assert layers_by_stage(trainer) == [["a", "b"], ["c"]]


def test_a_checkpoint_keeps_a_mask():
    words = keras.Input((4,), dtype="int32")
    hidden = ipujax.checkpoint(layers.Embedding(5, 3, mask_zero=True)(words))
    model = compiled(keras.Model(words, layers.GlobalAveragePooling1D()(hidden)))
    agree(model, (np.tril(np.arange(1, 5)), numbers(4, 3)), micro_batches=2)


def test_a_checkpoint_in_a_sequential_model():
    def marked(keep):
        parts = [part for name in "abcd" for part in (dense(name), layers.Activation("gelu"), layers.Lambda(keep))]
        return compiled(keras.Sequential([keras.Input((5,)), *parts]))

    trainers = agree(marked(ipujax.checkpoint), BATCH), ipujax.Trainer(marked(lambda x: x))
    kept, everything = (each.plan(BATCH).stages[0].activation_bytes for each in trainers)
    assert kept < everything / 2


def split_lstm(steps, slices, keep):
    """One LSTM runs over each slice in turn, from the state that the last one left."""
    x = keras.Input((steps, 4))
    with ipujax.stage(0):
        lstm, state, outputs = layers.LSTM(8, return_state=True), None, []
        for i in range(slices):
            output, *state = lstm(x[:, i * steps // slices : (i + 1) * steps // slices], initial_state=state)
            state = keep(state)
            outputs.append(output)
        hidden = layers.Concatenate()(outputs)
    with ipujax.stage(1):
        return compiled(keras.Model(x, layers.Dense(1)(hidden)))


def test_the_split_lstm():
    layout = ipujax.Layout(schedule="sequential", device_mapping=[0, 0])
    batch = numbers(8, 128, 4), numbers(8, 128)
    trainer = agree(split_lstm(128, 4, ipujax.checkpoint), batch, micro_batches=2, layout=layout)
    unmarked = ipujax.Trainer(split_lstm(128, 4, list), micro_batches=2, layout=layout)
    kept, everything = (each.plan(batch).stages[0].activation_bytes for each in (trainer, unmarked))
    assert kept < everything / 4


def sentiment(dropout):
    words = keras.Input((6,), dtype="int32")
    with ipujax.stage(0):
        hidden = layers.Embedding(20, 8, name="embed")(words)
    with ipujax.stage(1):
        hidden = layers.LSTM(8, dropout=dropout, name="lstm")(hidden)
        model = keras.Model(words, layers.Dense(1, "sigmoid", name="score")(hidden))
    model.compile(keras.optimizers.Adam(0.005), "binary_crossentropy", metrics=["accuracy"])
    return model


@pytest.mark.parametrize(
    ("executor", "dropout", "micro_batches"), [("spmd", 0.0, 4), ("mpmd", 0.0, 4), ("auto", 0.2, 1)]
)
def test_the_imdb_model(executor, dropout, micro_batches):
    """Each micro-batch draws its own dropout, so only a single one draws what Keras does."""
    words = np.random.default_rng(0).integers(0, 20, (8, 6))
    batch, layout = (words, words[:, 0] % 2), ipujax.Layout(executor=executor)
    trainer = agree(sentiment(dropout), batch, micro_batches=micro_batches, layout=layout)
    assert [[name.split("/")[0] for name in names] for names in layers_by_stage(trainer, batch)] == [
        ["embed"],
        ["lstm", "score"],
    ]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(("replicas", "micro_batches", "scale"), [(1, 4, None), (2, 16, 2)])
def test_gradient_normalisation(executor, replicas, micro_batches, scale):
    hidden = x = keras.Input((1,))
    for index in range(2):
        with ipujax.stage(index):
            hidden = layers.Dense(1, use_bias=False, kernel_initializer="ones")(hidden)
    model = keras.Model(x, hidden)
    # With so large an epsilon, Adam's step depends on the size of the gradient.
    model.compile(keras.optimizers.AdamW(1.0, 0.0, epsilon=0.1, loss_scale_factor=scale), "mse", metrics=["mse"])
    batch, layout = (np.ones((16, 1)), np.full((16, 1), 2.0)), ipujax.Layout(replicas=replicas, executor=executor)
    trainer = agree(model, batch, updates=1, micro_batches=micro_batches, layout=layout)
    assert_same_variables(trainer.model, model, rtol=2e-7, atol=0)
    assert len(trainer.plan(batch).stages) == 2
