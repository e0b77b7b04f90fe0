"""What can change while a run goes: hyperparameters, the count of updates, scalars, and swapped weights."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import PlainLoop, assert_close
from zoo import EXECUTORS, Noisy, chain, column, just_w, mse, pairs, scalar_trainer

from ipujax import Layout, Trainer, stage

SGD = optax.inject_hyperparams(optax.sgd)
both_executors = pytest.mark.parametrize("executor", EXECUTORS)


@pytest.fixture
def compilations():
    seen = []

    def listen(event, *_, **__):
        seen.extend([event] * ("compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.thorough
@both_executors
def test_a_change_at_each_of_100_updates_compiles_nothing_and_equals_the_plain_loop(executor, compilations):
    model, batch = chain(3), pairs(4)
    optimizer = optax.chain(optax.clip(1.0), optax.inject_hyperparams(optax.adamw)(0.0, eps=1e-3))
    trainable = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("bias")))
    layout = Layout(replicas=2, executor=executor, shard_optimizer_state=True, offload=("optimizer", "ema"))
    trainer = Trainer(model, mse, optimizer, micro_batches=2, ema=0.9, layout=layout, trainable=trainable)
    trainer.step(batch)
    assert compilations
    compilations.clear()
    rates, decays = np.random.default_rng(0).random((2, 100)) * [[0.01], [1]]
    for rate, decay in zip(rates, decays, strict=True):
        trainer.hyperparameters.update(learning_rate=rate, ema=decay)
        assert trainer.hyperparameters["learning_rate"] == pytest.approx(rate)
        logs = trainer.step(batch)
    assert not compilations
    assert logs["learning_rate"] == np.float32(rates[-1])

    loop = PlainLoop(model, mse, optimizer, 2, trainable=trainable)
    loop.step(batch)
    average = loop.params
    for rate, decay in zip(rates, decays, strict=True):
        loop.state[1].hyperparams["learning_rate"] = jnp.float32(rate)
        loop.step(batch)
        average = optax.incremental_update(loop.params, average, 1 - decay)
    assert_close(trainer.model, loop.model)
    assert_close(nnx.state(trainer.ema_model, trainable), average)


def test_values_read_back_and_follow_the_trainer_without_making_its_model(tmp_path):
    def make(rate):
        return Trainer(nnx.eval_shape(lambda: chain(2)), mse, SGD(rate), ema=0.999)

    trainer = make(0.1)
    assert trainer.hyperparameters == {"learning_rate": 0.1, "ema": 0.999}
    trainer.hyperparameters = {"learning_rate": 0.3, "ema": 0.99}
    trainer.load(chain(2))
    trainer.model = chain(2)
    other = trainer.with_layout(Layout(replicas=1, split=1))
    other.save(tmp_path / "saved")
    other.hyperparameters["ema"] = 0.5
    for restored, rate in ((make(0.1), 0.3), (make(0.2), 0.2)):
        restored.restore(tmp_path / "saved")
        assert restored.hyperparameters == {"learning_rate": rate, "ema": 0.99}
    assert trainer.hyperparameters == {"learning_rate": 0.3, "ema": 0.99}


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("lr", 1.0, KeyError, "inject_hyperparams"),
        ("learning_rate", 1.0, ValueError, "follows a schedule"),
        ("momentum", "0.5", ValueError, "takes numbers"),
        ("momentum", float("nan"), ValueError, "takes numbers"),
        ("momentum", [0.5, 0.5], ValueError, "takes numbers"),
        ("ema", 1.5, ValueError, "from 0 to 1"),
    ],
)
def test_bad_values(name, value, error, message):
    trainer = scalar_trainer(just_w, SGD(optax.constant_schedule(2.0), momentum=0.9), ema=0.5)
    with pytest.raises(error, match=message):
        trainer.hyperparameters[name] = value
    assert trainer.hyperparameters == {"learning_rate": 2, "momentum": 0.9, "ema": 0.5}


@both_executors
@pytest.mark.promotes
def test_the_count_of_updates_and_scalars_reach_every_stage(executor):
    def loss_fn(model, batch, update):
        assert update.shape == batch["scale"].shape == batch["on"].shape == ()
        with stage(0):
            x = model["a"] * batch["x"].mean() * update
        with stage(1):
            return x + model["b"] * batch["scale"] * batch["on"] + update, {"update": update}

    layout = Layout(replicas=2, executor=executor)
    trainer = Trainer(dict.fromkeys("ab", jnp.float32(0)), loss_fn, optax.sgd(1.0), micro_batches=4, layout=layout)
    scales = (0.5, np.float64(2), jnp.float32(4), np.array(8.0))
    batches = [{"x": column(1, 1, 3, 3), "scale": scale, "on": True} for scale in scales]
    assert trainer.fit(batches, updates_per_execution=2).per_update["update"] == [0, 1, 2, 3]
    assert trainer.model == {"a": -2 * (0 + 1 + 2 + 3), "b": -14.5}
    assert trainer.evaluate(batches[0] | {"x": column(0, 0, 0)}) == {"loss": -7.25 + 4, "update": 4}
    assert trainer.plan(batches[0] | {"scale": jax.ShapeDtypeStruct((), np.float32)}).peak_bytes
    assert list(trainer.predict((column(1, 2, 3), 2), lambda model, batch: batch[0] * batch[1])) == [2, 4, 6]


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda model, update: model["w"] * update[0],
        lambda model, x, update=True: model["w"] * 3 if update else 0,
        partial(lambda model, x, update: model["w"] * update, update=3),
    ],
)
def test_a_parameter_named_update_that_has_another_use_is_left_alone(loss_fn):
    assert scalar_trainer(loss_fn).gradients(column(3)) == {"w": 3}


@pytest.mark.parametrize(
    ("batch", "message"),
    [((1.0, 2), "no arrays with rows"), ({"x": column(1, 2), "y": [0, 1]}, r"batch\['y'\] is no numeric array")],
)
def test_scalars_do_not_stand_in_for_rows(batch, message):
    with pytest.raises((ValueError, TypeError), match=message):
        scalar_trainer(just_w).step(batch)


def test_what_cannot_change_is_refused_or_named():
    trainer = Trainer(Noisy(), mse, optax.sgd(0.1))
    for name, value in {"optimizer": optax.sgd(1.0), "micro_batches": 8, "layout": Layout()}.items():
        with pytest.raises(AttributeError, match=f"{name} cannot be assigned"):
            setattr(trainer, name, value)
    model = trainer.model
    model.dropout.rate, model.layers[0].bias[...] = 0.0, jnp.ones(6)
    with pytest.warns(UserWarning, match=r"keeps dropout/rate=0\.25, not 0\.0\. To") as warned:
        trainer.model = model
    assert warned[0].filename == __file__
    assert list(trainer.model.layers[0].bias[...]) == [1] * 6


@both_executors
def test_two_trainers_swap_weights_as_a_gan(executor):
    def trainer(name, sign, **options):
        model, layout = dict.fromkeys("dg", jnp.float32(0)), Layout(executor=executor)
        loss_fn = lambda m, x: sign * m["d"] * (m["g"] - 4)  # noqa: E731
        return Trainer(model, loss_fn, optax.sgd(0.5), trainable=nnx.PathContains(name), layout=layout, **options)

    critic, generator = trainer("d", 1), trainer("g", -1, ema=0.5)
    for _ in range(2):
        critic.step(column(0))
        generator.load(critic.model, only=nnx.PathContains("d"))
        generator.step(column(0))
        critic.load(generator.model, only=nnx.PathContains("g"))
    assert (critic.model, generator.ema_model["g"]) == ({"d": 3.5, "g": 2.75}, 1.625)
