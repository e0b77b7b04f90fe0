"""Small cases with known answers, each a fault that people have met in some training library."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import PlainLoop, assert_close
from zoo import SCHEDULES, chain, column, just_w, mse, pairs, scalar_trainer, start_python

from ipujax import Layout, Trainer, Weighted, stage


@pytest.mark.parametrize("reduction", ["mean", "running_mean"])
@pytest.mark.parametrize(("replicas", "count"), [(1, 2), (2, 2), (1, 4), (4, 4)])
def test_tokens_count_equally_whatever_micro_batch_they_are_in(reduction, replicas, count):
    def loss_fn(model, batch):
        y, mask = batch
        return Weighted(jnp.where(mask, (model["w"] - y) ** 2 / 2, 0).sum(), mask.sum())

    y = np.array([[9, 9, 9], [4, 9, 9], [0, 0, 0], [9, 9, 9]], "f4")  # the first and last are fully masked
    y = y if count == 4 else y[1:3]
    trainer = scalar_trainer(loss_fn, micro_batches=count, reduction=reduction, layout=Layout(replicas=replicas))
    logs = trainer.step((y, y != 9))
    assert logs["loss"] == 2
    assert list(logs["micro_losses"]) == ([0, 8, 0, 0] if count == 4 else [8, 0])
    assert trainer.model["w"] == pytest.approx(1, rel=1e-6)
    assert trainer.step((y, y < 0))["loss"] == 0
    assert trainer.model["w"] == pytest.approx(1, rel=1e-6)


def test_counts_may_be_fractions():
    trainer = scalar_trainer(lambda m, b: Weighted((m["w"] * b[0] * b[1]).sum(), b[1].sum()), micro_batches=2)
    assert trainer.gradients((column(1, 5), column(0.25, 0.5)))["w"] == pytest.approx(2.75 / 0.75)


def test_a_schedule_advances_once_per_update():
    optimizer = optax.inject_hyperparams(optax.sgd)(lambda k: k + 1.0)
    trainer = scalar_trainer(just_w, optimizer, micro_batches=4, layout=Layout(replicas=2))
    assert [trainer.step(np.zeros(4))["learning_rate"] for _ in range(3)] == [1, 2, 3]
    assert trainer.model["w"] == -6
    assert trainer.optimizer_state.count == trainer.updates == 3


class Normalised(nnx.Module):
    def __init__(self, stages):
        self.norm, self.stages = nnx.BatchNorm(1, momentum=0.9, rngs=nnx.Rngs(0)), stages

    def __call__(self, x):
        for index in range(self.stages):
            with stage(index):
                x = self.norm(x) if index == self.stages // 2 else x * 1
        return x


@pytest.mark.parametrize(("schedule", "stages"), list(zip(SCHEDULES, [3, 2, 1, 4, 3, 2, 4, 3], strict=True)))
def test_running_statistics_advance_once_per_micro_batch(schedule, stages):
    layout = Layout(schedule=schedule, recompute=stages > 2)
    trainer = Trainer(Normalised(stages), lambda m, x: m(x).sum(), optax.sgd(1.0), micro_batches=2, layout=layout)
    trainer.step(column(-1, 1, 9, 11)[:, None])
    assert trainer.model.norm.mean[0] == pytest.approx(1.0)


def test_replicas_take_micro_batches_in_turn_and_average_their_statistics():
    trainer = Trainer(
        Normalised(2), lambda m, x: m(x).sum(), optax.sgd(1.0), micro_batches=4, layout=Layout(replicas=2)
    )
    trainer.step(column(10, 10, 20, 20, 30, 30, 70, 70)[:, None])
    assert trainer.model.norm.mean[0] == pytest.approx((0.9 * 1 + 3 + 0.9 * 2 + 7) / 2)


@pytest.mark.parametrize("mapping", [[0, 1], [0, 0]])
def test_a_tied_weight_has_one_gradient_slot_and_checkpoint_entry(mapping, tmp_path):
    class Tied(nnx.Module):
        def __init__(self):
            self.first = self.second = nnx.Param(jnp.float32(3))

    def loss_fn(model, x):
        with stage(0):
            h = model.first[...] * x
        with stage(1):
            return (model.second[...] * h).mean()

    trainer = Trainer(
        Tied(), loss_fn, optax.sgd(0.1, momentum=0.5), micro_batches=3, layout=Layout(device_mapping=mapping)
    )
    assert jax.tree.leaves(trainer.gradients(np.ones(3))) == [pytest.approx(6)]
    trainer.step(np.ones(3))
    model = trainer.model
    assert model.first is model.second
    assert model.first[...] == pytest.approx(2.4)
    assert len(jax.tree.leaves(trainer.optimizer_state)) == 1
    trainer.save(tmp_path / "tied")
    assert (tmp_path / "tied/ipujax.json").read_text().count('"model/') == 1


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_value_skips_over_a_stage(schedule):
    def loss_fn(weights, x):
        a, b, c = weights
        with stage(0):
            h = a * x
        with stage(1):
            g = b * h
        with stage(2):
            return (c * g + h).mean()

    trainer = Trainer(list(column(2, 3, 4)), loss_fn, optax.sgd(1.0), micro_batches=2, layout=Layout(schedule=schedule))
    assert trainer.step(np.ones(2))["loss"] == 26
    assert trainer.model == [2 - 13, 3 - 8, 4 - 6]


@pytest.mark.thorough
@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_1f1b_with_fewer_micro_batches_than_stages(count):
    batch = pairs(2 * count)
    trainer = Trainer(chain(4), mse, optax.sgd(1.0), micro_batches=count, layout=Layout(schedule="1f1b"))
    assert_close(trainer.gradients(batch), nnx.grad(mse)(chain(4), batch))


@pytest.mark.real_auto
def test_1f1b_stashes_four_micro_batches_where_gpipe_stashes_sixteen():
    batch, plans = pairs(16 * 64, 32), {}
    expected = PlainLoop(chain(4, 32), mse, optax.sgd(1.0), 16).gradients(batch)[0]
    for name in ("1f1b", "gpipe"):
        trainer = Trainer(
            chain(4, 32), mse, optax.sgd(1.0), micro_batches=16, layout=Layout(schedule=name, recompute=True)
        )
        assert_close(trainer.gradients(batch), expected)
        plans[name] = trainer.plan(batch)
    assert plans["1f1b"].timeline.stash_slots == [4, 3, 2, 1]
    assert plans["gpipe"].timeline.stash_slots == [16] * 4
    one = 64 * 32 * 4  # a stage's input; stage 0 reads its own from the batch, so stage 1 has the most
    assert [plans[name].memory.per_device["stash"] for name in plans] == [3 * one, 16 * one]
    grown = plans["gpipe"].memory.temporary_bytes - plans["1f1b"].memory.temporary_bytes
    assert grown == pytest.approx(13 * one, rel=0.1)


@pytest.mark.thorough
def test_two_thousand_steps_without_reading_a_result():
    script = """
import ipujax, optax, zoo
ipujax.configure(ipus=8)
trainer = ipujax.Trainer(zoo.chain(2), zoo.mse, optax.sgd(0.01), micro_batches=4, layout=ipujax.Layout(replicas=4))
batch = zoo.pairs(4)
for _ in range(2000):
    trainer.step(batch)
print(trainer.updates)
"""
    short = (
        "--xla_cpu_collective_call_warn_stuck_timeout_seconds=20 --xla_cpu_collective_call_terminate_timeout_seconds=40"
    )
    out, err = start_python("-c", script, env={"XLA_FLAGS": short}).communicate()
    assert out.strip() == "2000", err
    assert "stuck" not in err
    assert "rendezvous" not in err.lower()
