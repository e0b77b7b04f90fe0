"""A model that the loss calls more than once is cut at the same weights in each call."""

import jax
import optax
import pytest
from flax import nnx
from oracle import PlainLoop, assert_close
from zoo import Noisy, Scanned, chain, pairs

from ipujax import Layout, Trainer

MIB = 2**20


def twice(model, batch):
    x, y = batch
    return (model(x) * model(x + 1) * y).mean()


def thrice(model, batch):
    anchor, near, far = model(batch[0]), model(batch[1]), model(-batch[1])
    return jax.nn.softplus((anchor * (far - near)).sum(-1)).mean()


def in_turn(model, batch):
    return (model(model(batch[0])) * batch[1]).mean()


def weights_by_stage(trainer, batch):
    return [set(stage.weights) for stage in trainer.plan(batch).stages]


@pytest.mark.thorough
def test_each_of_two_devices_needs_about_half():
    def peaks(split):
        model, layout = nnx.eval_shape(lambda: chain(8, 512, marked=False)), Layout(split=split, executor="mpmd")
        return (
            Trainer(model, twice, optax.adam(0.1), micro_batches=2, layout=layout)
            .plan(pairs(4, 512))
            .memory.device_peaks
        )

    assert peaks(2) == pytest.approx([peaks(1)[0] / 2] * 2, abs=1.5 * MIB)


@pytest.mark.parametrize(
    ("make", "loss_fn", "layout"),
    [
        (lambda: Noisy(norm=True), twice, {"split": 3}),
        (lambda: Scanned(4), thrice, {"split": ["blocks/1", "blocks/3"], "executor": "mpmd"}),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                (lambda: Scanned(4, dropout=0.3, norm=True), twice, {"split": 3, "executor": "mpmd"}),
                (lambda: Scanned(4, remat=True), twice, {"split": 2, "recompute": "layers"}),
                (Noisy, thrice, {"split": ["layers/2"], "replicas": 2, "recompute": "layers"}),
            ]
        ),
    ],
)
def test_no_two_stages_share_a_weight_and_training_is_the_plain_loops(make, loss_fn, layout):
    arguments, batch = (make(), loss_fn, optax.sgd(0.1)), pairs(8)
    trainer, loop = Trainer(*arguments, micro_batches=2, layout=Layout(**layout)), PlainLoop(*arguments, 2)
    stages = weights_by_stage(trainer, batch)
    assert all(stages)
    total = sum(leaf.nbytes for leaf in jax.tree.leaves(nnx.state(arguments[0], nnx.Param)))
    assert sum(sum(stage.weights.values()) for stage in trainer.plan(batch).stages) == total
    for _ in range(2):
        assert trainer.step(batch)["loss"] == pytest.approx(loop.step(batch), rel=1e-5)
    assert_close(trainer.model, loop.model)


@pytest.mark.parametrize(
    ("loss_fn", "split", "stages"), [(in_turn, 4, 4), (twice, 4, 4), (twice, ["stages/1", "stages/0"], 3)]
)
def test_calls_stay_one_after_the_other_if_they_must_or_if_the_split_needs_it(loss_fn, split, stages):
    arguments, batch = (chain(2, marked=False), loss_fn, optax.sgd(0.1)), pairs(4)
    trainer = Trainer(*arguments, layout=Layout(split=split))
    assert len(weights_by_stage(trainer, batch)) == stages
    assert_close(trainer.gradients(batch), PlainLoop(*arguments).gradients(batch)[0])


def test_a_path_still_cuts_at_the_second_use_of_a_weight_that_begins_the_stage_before():
    trainer = Trainer(chain(2, marked=False), twice, optax.sgd(0.1), layout=Layout(split=["stages/0"]))
    assert [stage.layers for stage in trainer.plan(pairs(4)).stages] == [["stages/0/0", "stages/1/0"]] * 2


def test_calls_stay_one_after_the_other_where_a_cut_would_part_running_state():
    def centred(model, batch):
        first, second = model(batch[0]), model(batch[1] - model.centre[...])
        model.centre[...] = second.mean(0, keepdims=True)
        return (first * second).mean()

    model = chain(3, marked=False)
    model.centre = nnx.BatchStat(jax.numpy.zeros((1, 4)))
    arguments = model, centred, optax.sgd(0.1)
    trainer = Trainer(*arguments, micro_batches=2, layout=Layout(split=["stages/1"]))
    assert_close(trainer.gradients(pairs(4)), PlainLoop(*arguments, 2).gradients(pairs(4))[0])
