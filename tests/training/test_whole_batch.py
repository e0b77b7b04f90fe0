"""`whole_batch` against the gradient of one large batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import PlainLoop, assert_close, micro_batches_of, promoting
from zoo import EXECUTORS, STACKED, Noisy, Scanned, chain, pairs

import ipujax
from ipujax import Layout, Precision, Trainer, Weighted, whole_batch
from ipujax.metrics import Sum

SGD = optax.sgd(0.1)


def contrast(left, right):
    return -jnp.diagonal(jax.nn.log_softmax(left @ right.T)).mean()


def contrastive(model, batch):
    return contrast(*whole_batch((model(batch[0]), model(batch[1]))))


def against_all(model, batch):
    """Each micro-batch's own rows against all rows of their class, so that its loss and its count are its own."""
    rows, labels = model(batch[0]), (batch[1][:, 0] > 0).astype(int)
    others, their_labels = whole_batch((rows, labels))
    alike = (labels[:, None] == their_labels[None]) & (batch[1][:, 1:2] > 0)
    scores = jax.nn.log_softmax(rows @ others.T * model.stages[0][0].kernel[0, 0])
    return Weighted(-scores.sum(where=alike), alike.sum())


def layouts(*each):
    return pytest.mark.parametrize(
        "layout",
        [own if i < 2 else pytest.param(own, marks=pytest.mark.thorough) for i, own in enumerate(each)],
        ids=str,
    )


@pytest.mark.parametrize("loss_fn", [contrastive, pytest.param(against_all, marks=pytest.mark.thorough)])
@layouts(
    {"executor": "spmd", "replicas": 2, "split": 2},
    {"executor": "mpmd", "replicas": 3, "split": 2, "schedule": "zero_bubble"},
    {"recompute": "layers", "split": 1},
    {"replicas": 2, "shard_weights": True, "offload": "weights", "split": 3, "device_mapping": [0, 1, 0]},
    {"stage_mesh": {"model": 2}, "split": 2, "recompute": True},
)
def test_training_and_evaluation_are_those_of_one_large_batch(loss_fn, layout):
    model, trainable = chain(3, marked=False), nnx.All(nnx.Param, nnx.Not(nnx.PathContains(2)))
    trainer = Trainer(model, loss_fn, SGD, micro_batches=6, layout=Layout(**layout), trainable=trainable)
    loop = PlainLoop(model, loss_fn, SGD, trainable=trainable)
    for seed in range(2):
        assert trainer.step(pairs(12, seed=seed))["loss"] == pytest.approx(loop.step(pairs(12, seed=seed)), rel=1e-5)
    assert_close(trainer.model, loop.model)
    for rows in (13, 14):  # neither divides into the micro-batches, or over the replicas
        assert trainer.evaluate(pairs(rows))["loss"] == pytest.approx(loop.gradients(pairs(rows))[1], rel=1e-5)


class Steered(Noisy):
    """Its output depends on running state, and it drops out after the gathering too."""

    def __init__(self):
        super().__init__(norm=True)
        self.centre = nnx.BatchStat(jnp.zeros((1, 4)))

    def rows(self, x):
        rows = self(x)
        self.centre[...] = 0.5 * self.centre[...] + jax.lax.stop_gradient(rows.mean(0, keepdims=True))
        return rows - self.centre[...]

    def loss(self, left, right):
        return contrast(self.dropout(left), right)


@pytest.mark.thorough
@pytest.mark.parametrize("executor", EXECUTORS)
def test_dropout_repeats_and_running_statistics_advance_once(executor):
    model, batch = Steered(), pairs(12)

    def loss_fn(model, batch):
        return model.loss(*whole_batch((model.rows(batch[0]), batch[1])))

    def by_hand(model):
        """A micro-batch draws for its rows, and then for the tail."""
        rows, masks = [], []
        for x, _ in micro_batches_of(batch, 3):
            rows.append(model.rows(x))
            masks.append(model.dropout(jnp.ones((12, 4))))
        return sum(contrast(jnp.concatenate(rows) * mask, batch[1]) for mask in masks) / 3

    trainer = Trainer(model, loss_fn, SGD, micro_batches=3, layout=Layout(executor=executor, split=2))
    with promoting():
        loss, gradients = nnx.jit(nnx.value_and_grad(by_hand))(model)
    assert_close(trainer.gradients(batch), gradients)
    assert trainer.step(batch)["loss"] == pytest.approx(float(loss), rel=1e-5)
    assert_close(nnx.state(trainer.model, nnx.Not(nnx.Param)), nnx.state(model, nnx.Not(nnx.Param)))


@pytest.mark.thorough
@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_loss_scale_reaches_the_gathered_rows(executor):
    def tiny(model, batch):
        return 1e-7 * contrastive(model, batch)

    def gradients(**options):
        options |= {"micro_batches": 4, "reduction": "sum", "layout": Layout(executor=executor)}
        return jax.tree.map(lambda g: g * 1e7 / 4, Trainer(chain(2), tiny, SGD, **options).gradients(pairs(8)))

    exact = PlainLoop(chain(2), contrastive, SGD).gradients(pairs(8))[0]
    assert_close(gradients(precision=Precision(compute="float16", loss_scale=2.0**24)), exact, atol=2e-3)
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradients(precision=Precision(compute="float16")))[:1])


@pytest.mark.thorough
def test_a_line_search_a_plan_and_a_profile():
    model, batch = chain(2), pairs(8)
    ours, whole = (Trainer(model, contrastive, optax.lbfgs(), micro_batches=count) for count in (4, 1))
    for trainer in (ours, whole):
        trainer.step(batch)
    assert_close(ours.model, whole.model)
    for executor in EXECUTORS:
        trainer = Trainer(model, contrastive, SGD, micro_batches=4, layout=Layout(executor=executor))
        assert ("recomputation" in str(trainer.profile(batch))) == (executor == "mpmd")
    assert trainer.plan(batch).memory.per_device["gathered"] >= 2 * batch[0].nbytes


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("loss_fn", "place"),
    [
        (lambda model, x: whole_batch(jnp.log(x) * model["w"]).mean(), "forward pass of micro-batch 3: log"),
        (lambda model, x: jnp.log(whole_batch(x * model["w"])).prod(), "the loss after whole_batch: log"),
    ],
)
def test_a_trap_names_the_operation(loss_fn, place):
    trainer = Trainer({"w": jnp.ones(())}, loss_fn, SGD, micro_batches=4, precision=Precision(traps=["invalid"]))
    with pytest.raises(FloatingPointError, match=place):
        trainer.step(np.array([1.0, 2, 3, -1], "f4"))


class Queue(nnx.Module):
    def __init__(self):
        self.w, self.last = nnx.Param(jnp.ones(())), nnx.BatchStat(jnp.ones(4))

    def __call__(self, x):
        rows = whole_batch(x * self.w[...])
        loss, self.last[...] = (rows * self.last[...]).sum(), rows
        return loss


def with_effect(model, x):
    rows = x * model.w[...] * jax.experimental.io_callback(np.abs, x, x)
    return whole_batch(rows).var()


@pytest.mark.parametrize(
    ("loss_fn", "reason"),
    [
        (lambda m, x: whole_batch(x.sum() * m.w[...]), "was given a scalar"),
        (lambda m, x: jax.vmap(whole_batch)(x[None] * m.w[...]).sum(), "under vmap, grad or jvp"),
        (lambda m, x: jax.grad(lambda x: whole_batch(x).sum())(x).sum(), "under vmap, grad or jvp"),
        (lambda m, x: jax.checkpoint(whole_batch)(x * m.w[...]).sum(), "test_whole_batch.py.* inside a remat"),
        (lambda m, x: jax.lax.map(whole_batch, x[None] * m.w[...]).sum(), "inside a scan"),
        (lambda m, x: whole_batch(x - whole_batch(x).mean()).sum(), "depends on an earlier whole_batch"),
        (lambda m, x: m(x), "The state last is written after whole_batch"),
        (with_effect, "would have to run it twice"),
    ],
)
def test_what_cannot_be_supported_is_refused(loss_fn, reason):
    with pytest.raises(ValueError, match=reason):
        Trainer(Queue(), loss_fn, SGD, micro_batches=2).step(np.ones(4, "f4"))


def test_predict_refuses_it_and_a_jitted_function_gathers_only_in_a_trainer():
    gather, x = jax.jit(whole_batch), np.arange(4, dtype="f4")
    assert gather(x[:2]).tolist() == [0, 1]
    trainer = Trainer(Queue(), lambda model, x: gather(x).var(), micro_batches=2)
    assert trainer.evaluate([x])["loss"] == 1.25
    assert gather(x[:2]).tolist() == [0, 1]
    with pytest.raises(ValueError, match="cannot be used in predict"):
        trainer.predict(x, lambda model, x: ipujax.whole_batch(x))


def test_a_figure_of_all_the_rows_counts_once_however_a_batch_is_cut():
    def loss_fn(model, x):
        rows = whole_batch(x * model["w"])
        return Weighted(rows.sum(), len(rows)), {"all": Sum((rows >= 0).sum()), "own": Sum((x >= rows.min()).sum())}

    trainer = Trainer({"w": jnp.ones(())}, loss_fn, SGD, micro_batches=2, layout=Layout(replicas=2))
    logs = trainer.evaluate([np.zeros(8, "f4"), np.ones(7, "f4")])
    assert logs == pytest.approx({"loss": 7 / 15, "all": 15, "own": 15})
    assert [int(trainer.step(np.ones(8, "f4"))[name]) for name in ("all", "own")] == [8, 8]


@pytest.mark.thorough
@pytest.mark.parametrize("executor", EXECUTORS)
def test_layers_may_follow_it_and_their_weights_are_not_kept_for_each_micro_batch(executor):
    def loss_fn(model, batch):
        return (model.last(model.through(whole_batch(model.first(batch[0])))) ** 2).mean()

    class Headed(Scanned):
        def through(self, x):
            return nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry, transform_metadata=STACKED)(x, self.blocks)

    model, batch = Headed(2, 128, hidden=128, norm=True), pairs(32)
    trainer = Trainer(model, loss_fn, SGD, micro_batches=32, layout=Layout(executor=executor))
    assert_close(trainer.gradients(batch), PlainLoop(model, loss_fn, SGD).gradients(batch)[0])
    memory = trainer.plan(batch).memory
    assert memory.device_bytes < 8 * memory.per_device["weights"]
