import jax
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import assert_close, assert_same
from zoo import Noisy, chain, column, mse, pairs, scalar_trainer

from ipujax import Layout, Trainer, Weighted
from ipujax.data import Batches


def scored(model, batch):
    x, y = batch
    return mse(model, batch), {"tall": Weighted(model(x).sum(where=y > 0), (y > 0).sum())}


@pytest.fixture(scope="module")
def trained():
    layout = Layout(split=3, device_mapping=[1, 0, 1], replicas=2)
    trainer = Trainer(Noisy(norm=True), scored, optax.sgd(0.1), micro_batches=4, ema=0.5, layout=layout)
    trainer.step(pairs(16))
    return trainer


@pytest.mark.thorough
@pytest.mark.parametrize(("rows", "ema"), [(1, False), (27, True)])
def test_every_row_counts_once_and_in_order(trained, rows, ema):
    before, model = trained.model, trained.ema_model if ema else trained.model
    model.eval()
    x, y = pairs(rows, seed=1)
    assert_close(trained.predict(x, ema=ema), model(x))
    expected = {"loss": mse(model, (x, y)), "tall": model(x)[y > 0].mean()}
    assert_close(trained.evaluate(Batches((x, y), 16), ema=ema), expected)
    assert_same(trained.model, before)
    assert_same(trained.ema_model.norm.mean, before.norm.mean)


def test_predict_takes_functions_batches_and_no_rows(trained):
    x, model = pairs(4)[0], trained.model

    def first_layer(model, batch):
        return {"h": (h := model.layers[0](batch["x"])), "on": h > 0}

    assert_close(trained.predict(Batches({"x": x}, 2), first_layer), first_layer(model, {"x": x}))
    assert trained.predict(x[:0]).shape == (0, 4)
    for call, message in [
        (lambda: trained.predict(x, lambda model, x: model(x).sum()), "one output row for each"),
        (lambda: trained.predict(Batches(x, 2, shuffle=True)), "shuffle=False"),
        (lambda: trained.predict(Batches(x, 2), batch_size=2), "batches already"),
        (lambda: trained.predict(iter([])), "nothing to predict"),
        (lambda: scalar_trainer(mse).predict(x), "cannot be called"),
        (
            lambda: scalar_trainer(lambda m, x: (m["w"], {"each": x})).evaluate([column(1, 2), column(1)]),
            "over the rows",
        ),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_the_execution_length_has_no_say_in_validation_or_prediction():
    results = []
    for length in (1, 100):
        trainer = Trainer(chain(2), mse, optax.sgd(0.1), micro_batches=2)
        history = trainer.fit(Batches(pairs(400), 4), updates_per_execution=length, validation=Batches(pairs(12), 4))
        results.append((history["val_loss"], trainer.predict(pairs(2)[0])))
    assert_same(*results)


def test_keys_in_evaluation_are_fresh_and_do_not_depend_on_the_layout():
    def noise(model, x, key):
        return jax.random.uniform(key, x.shape)

    one, three = (
        scalar_trainer(mse, micro_batches=3, layout=Layout(replicas=r)).predict(np.zeros(8), noise, batch_size=4)
        for r in (1, 3)
    )
    assert_same(one, three)
    assert len(set(one)) == 8


def test_an_error_says_when_one_batch_may_have_been_taken_for_several():
    trainer = scalar_trainer(lambda model, batch: (model["w"] * batch[0]["x"] + batch[1]["y"]).mean())
    batch = {"x": np.ones(2)}, {"y": np.ones(2)}
    for act in (lambda: trainer.evaluate(batch), lambda: trainer.fit([batch], validation=batch)):
        with pytest.raises(KeyError, match=r"taken for 2 batches. If it is one, pass \[batch\]"):
            act()
    assert trainer.evaluate([batch])["loss"] == 0  # after one update


def test_a_loader_in_the_wrong_place_is_told_what_to_do():
    trainer = Trainer(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), lambda model, x: model(x).mean(), optax.sgd(1.0))
    with pytest.raises(TypeError, match=r"next\(iter\(data\)\)"):
        trainer.plan(Batches(np.ones((4, 2)), 2))
    with pytest.raises(TypeError, match=r"lambda model, batch: model\(batch\[0\]\)"):
        trainer.predict(Batches((np.ones((4, 2)), np.ones(4)), 2))
