"""Sharded and offloaded weights, an offloaded stash, and the phased schedule."""

import gc
from collections import Counter
from itertools import groupby

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import PlainLoop, assert_close, assert_same
from zoo import Chain, Noisy, Scanned, chain, live_bytes, mse, pairs

import ipujax
from ipujax import Layout, Precision, Trainer, Weighted
from ipujax._runtime.mpmd import submeshes
from ipujax._runtime.mpmd.programs import Program
from ipujax.schedules._tasks import Job

ADAM = optax.adam(0.01, eps=1e-3)
CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), ADAM)
EVERYTHING = ("weights", "stash", "optimizer")
SHARDED = {"replicas": 2, "shard_weights": True}
PHASED = {"schedule": "phased", "offload": EVERYTHING}


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


class Tied(nnx.Module):
    """The first and the last stage share a table. Its odd sizes divide over no replicas."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.table, self.middle = nnx.Linear(5, 7, rngs=rngs), nnx.Linear(7, 7, rngs=rngs)
        self.gain = nnx.Param(jnp.float32(1.5))

    def __call__(self, x):
        with ipujax.stage(0):
            x = jnp.tanh(self.table(x))
        with ipujax.stage(1):
            x = jnp.tanh(self.middle(x)) * self.gain[...]
        with ipujax.stage(2):
            return x @ self.table.kernel[...].T


def weighted(model, batch):
    x, y = batch
    return Weighted(((model(x) - y) ** 2).sum(where=y > 0), (y > 0).sum())


def check(model, layout, loss_fn=mse, optimizer=CLIPPED, width=4, **options):
    trainer = Trainer(model, loss_fn, optimizer, micro_batches=6, layout=Layout(**layout), **options)
    loop = PlainLoop(model, loss_fn, optimizer, 6, **options)
    for seed in range(2):
        batch = pairs(12, width, seed)
        assert trainer.step(batch)["loss"] == pytest.approx(loop.step(batch), rel=1e-5)
    assert_close(trainer.model, loop.model)
    assert_close(trainer.optimizer_state, loop.state, atol=1e-5)
    return trainer, loop


@pytest.mark.parametrize(
    "layout",
    [
        {**SHARDED, **PHASED, "device_mapping": [0, 0, 0]},
        thorough({**SHARDED, "schedule": "1f1b"}),
        thorough({**SHARDED, "device_mapping": [0, 1, 1], "offload": "weights", "schedule": "zero_bubble"}),
        thorough({"replicas": 2, "device_mapping": [0, 0, 1], "offload": "weights", "schedule": "sequential"}),
        thorough({**PHASED, "device_mapping": [0, 1, 0], "recompute": True}),
        thorough({"replicas": 3, "shard_weights": True, "device_mapping": [0, 0, 0], "schedule": "gpipe"}),
    ],
    ids=str,
)
def test_tied_weights_under_a_weighted_loss(layout):
    trainer, loop = check(Tied(), layout, weighted, width=5)
    batch = pairs(12, 5, seed=5)
    assert_close(trainer.gradients(batch), loop.gradients(batch)[0])
    assert_close(trainer.predict(batch[0][:7]), loop.model(batch[0][:7]))


@pytest.mark.thorough
@pytest.mark.parametrize("reduction", ["running_mean", "sum"])
def test_scanned_layers_with_frozen_weights_on_a_stage_mesh(reduction):
    model = Scanned(4, hidden=6, axis="model")
    layout = {**SHARDED, **PHASED, "split": 3, "device_mapping": [0, 1, 0], "stage_mesh": {"model": 2}}
    check(model, layout, trainable=nnx.All(nnx.Param, nnx.Not(nnx.PathContains("up"))), reduction=reduction)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "optimizer", [CLIPPED, optax.adafactor(0.01, min_dim_size_to_factor=8), optax.lamb(0.01, eps=1e-3)]
)
def test_an_update_in_parts(optimizer):
    model = Chain([4, 128, 128], [128, 128, 128], [128, 128, 4])
    check(model, {**SHARDED, **PHASED, "device_mapping": [0, 1, 0]}, optimizer=optimizer)


@pytest.mark.thorough
def test_a_skip_a_trap_and_the_average_are_as_without_streaming():
    def run(**layout):
        precision = Precision(compute="float16", loss_scale=ipujax.optim.DynamicScale(), traps=["invalid"])
        options = {"micro_batches": 4, "precision": precision, "ema": 0.5}
        trainer = Trainer(Noisy(), mse, optax.sgd(0.1, 0.9), **options, layout=Layout(split=3, **layout))
        x, y = pairs(8)
        skipped = [bool(trainer.step((x, y * scale))["skipped"]) for scale in (1e-2, 1e4, 1e-2)]
        return skipped, trainer.model, trainer.ema_model, trainer.evaluate((x, y), ema=True)["loss"]

    skipped, *found = run(**SHARDED, schedule="phased", offload=(*EVERYTHING, "ema"), device_mapping=[0, 0, 0])
    assert skipped[1]
    expected, *plain = run()
    assert skipped == expected
    assert_close(list(map(nnx.state, found[:2])), list(map(nnx.state, plain[:2])))
    assert found[2] == pytest.approx(plain[2], rel=1e-5)


@pytest.mark.thorough
def test_checkpoints_and_other_layouts_take_a_streamed_state_whole(tmp_path):
    layout = Layout(**SHARDED, **PHASED, split=2, device_mapping=[0, 0])
    trainer = Trainer(lambda: Scanned(3), mse, ADAM, micro_batches=2, layout=layout)
    trainer.step(pairs(4))
    trainer.save(tmp_path / "saved")
    restored = Trainer(nnx.eval_shape(lambda: Scanned(3)), mse, ADAM, micro_batches=2, layout=layout)
    restored.restore(tmp_path / "saved")
    plain = trainer.with_layout(Layout())
    assert_same(plain.optimizer_state, trainer.optimizer_state)
    for each in (trainer, restored, plain):
        each.step(pairs(4, seed=1))
    assert_same(restored.model, trainer.model)
    assert_close(plain.model, trainer.model)


@pytest.mark.parametrize("mapping", [[0, 0, 0], [0, 1, 0, 1], [0, 1, 1, 0]], ids=str)
def test_phased_visits_each_stage_once_in_each_pass(mapping):
    for device, order in enumerate(ipujax.schedules.phased(mapping, 3)):
        own = [stage for stage, each in enumerate(mapping) if each == device]
        runs = [(phase, [task.micro_batch for task in run]) for phase, run in groupby(order, lambda task: task.phase)]
        assert runs == [
            ((kind, stage), [0, 1, 2]) for kind, stages in (("F", own), ("B", own[::-1])) for stage in stages
        ]


@pytest.mark.parametrize("layout", [{"shard_weights": True}, {"offload": "weights"}, {"offload": "stash"}], ids=str)
def test_streaming_needs_programs_for_each_device(layout):
    with pytest.raises(ValueError, match=r"cannot run in lock-step.*executor='mpmd' or 'auto'"):
        Layout(executor="spmd", **layout)
    with pytest.raises(ValueError, match=r"searches along a line.*offloaded weights"):
        Trainer(chain(2), mse, optax.lbfgs(), layout=Layout(**layout))
    assert "waiting only for its inputs" in str(Layout(**layout).timeline(stages=2, micro_batches=2))


def test_a_trainer_without_an_optimizer_streams_weights_but_has_no_stash():
    with pytest.raises(ValueError, match="offloads 'stash', but only training has one"):
        Trainer(chain(2), mse, layout=Layout(offload="stash"))
    layout, (x, _) = Layout(**SHARDED, offload="weights", schedule="phased", device_mapping=[0, 0]), pairs(5)
    assert_close(Trainer(chain(2), micro_batches=2, layout=layout).predict(x), chain(2)(x))


def twelve_layers(stages, width=256):
    return Chain(*[[width] * (12 // stages + 1)] * stages)


@pytest.mark.thorough
@pytest.mark.parametrize("stages", [4, 12])
def test_twelve_layers_need_40_percent_when_sharded_and_20_when_phased(stages):
    def device_bytes(stages, **layout):
        model, layout = nnx.eval_shape(lambda: twelve_layers(stages)), Layout(device_mapping=[0] * stages, **layout)
        return Trainer(model, mse, ADAM, micro_batches=4, layout=layout).plan(pairs(8, 256)).memory.device_bytes

    plain = device_bytes(1, executor="mpmd")
    assert plain < 4.2 * 12 * 257 * 256 * 4
    assert device_bytes(stages, replicas=4, shard_weights=True) <= 0.4 * plain
    assert device_bytes(stages, **PHASED) <= 0.2 * plain


@pytest.mark.thorough
@pytest.mark.parametrize("replicas", [1, 2])
def test_the_update_takes_a_stack_of_layers_a_stage_at_a_time(replicas):
    layout = Layout(**PHASED, split=8, device_mapping=[0] * 8, replicas=replicas)
    trainer = Trainer(
        nnx.eval_shape(lambda: Scanned(8, 256, hidden=256)), weighted, CLIPPED, micro_batches=4, layout=layout
    )
    memory = trainer.plan(pairs(4)).memory
    assert memory.device_bytes < 0.2 * memory.offloaded


def watched_update(trainer, batch, monkeypatch):
    """Each device's most bytes in its own memory and in the host's, and what was copied each way."""
    call, copy = Program.__call__, submeshes._in_memory
    peaks, scratch, copied = np.zeros((2, 8), int), np.zeros(8, int), Counter()
    in_use = []  # a job still reads its arguments while the next one's are fetched

    def look(results):
        np.maximum(peaks, [live_bytes() + scratch, live_bytes("pinned_host")], out=peaks)
        return results

    def watched_call(program, *arguments):
        scratch[program.device] = program.compiled.memory_analysis().temp_size_in_bytes
        in_use[:] = arguments if arguments[1:] and isinstance(arguments[1], Job) else []
        return look(call(program, *arguments))

    def watched_copy(arrays, kind):
        copied[kind] += sum(s.data.nbytes for array in arrays for s in array.addressable_shards if s.device.id == 0)
        if kind != "device":
            in_use.clear()
        return look(copy(arrays, kind))

    with monkeypatch.context() as patch:
        patch.setattr(Program, "__call__", watched_call)
        patch.setattr(submeshes, "_in_memory", watched_copy)
        trainer.step(batch)
    return peaks, copied


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("layout", "rows"),
    [
        ({"replicas": 4, "shard_weights": True}, 2),
        (PHASED, 2),
        (PHASED, 256),
        ({**SHARDED, "offload": ("weights", "optimizer"), "schedule": "sequential"}, 2),
    ],
    ids=str,
)
def test_a_plan_agrees_with_the_live_buffers_and_the_copies_of_a_running_update(layout, rows, monkeypatch):
    model, batch = twelve_layers(4, 128), pairs(4 * rows, 128)
    gc.collect()
    before = np.array([live_bytes(), live_bytes("pinned_host")])
    trainer = Trainer(model, mse, CLIPPED, micro_batches=4, layout=Layout(device_mapping=[0] * 4, **layout))
    memory = trainer.plan(batch).memory
    trainer.step(batch)
    peaks, copied = watched_update(trainer, batch, monkeypatch)
    on_device, on_host = (peaks - before)[:, 0]
    assert memory.device_bytes - memory.per_device["batch"] == pytest.approx(on_device, rel=0.03)
    assert memory.offloaded == pytest.approx(on_host, rel=0.03)
    assert memory.device_peaks == [memory.device_bytes + memory.offloaded]
    assert (memory.transfers["from host"], memory.transfers["to host"]) == (copied["device"], copied["pinned_host"])


def test_phased_fetches_a_stages_weights_once_for_each_pass():
    def transfers(schedule):
        layout = Layout(schedule=schedule, offload="weights", device_mapping=[0] * 3, replicas=2, shard_weights=True)
        trainer = Trainer(nnx.eval_shape(lambda: chain(3, 8)), mse, optax.sgd(0.1), micro_batches=8, layout=layout)
        return trainer.plan(pairs(8, 8))

    stage = 4 * 9 * 8
    plan = transfers("phased")
    # The last stage stays for both passes. Of the others, only the middle one's kernel is needed going back.
    gathered, scattered = 3 * stage + 4 * 8 * 8, 3 * stage
    assert plan.memory.transfers == {
        "from host": (gathered + 2 * 3 * stage) // 2,  # and then the weights and totals, for the optimizer
        "to host": (scattered + 3 * stage) // 2,
        "between replicas": gathered + scattered,
    }
    assert "from the host" in str(plan)
    assert transfers("sequential").memory.transfers["between replicas"] > 3 * (gathered + scattered)
