"""Memory claims, checked on compiled programs."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import PlainLoop, assert_close
from zoo import EXECUTORS, SCHEDULES, Chain, chain, executor_of, mse, pairs

import ipujax
from experiments import lstm_split
from ipujax import Layout, Trainer

MIB = 2**20


def plan(make_model, rows, width, optimizer=None, count=8, **layout):
    trainer = Trainer(
        nnx.eval_shape(make_model),
        lambda m, x: (m(x) ** 2).mean(),
        optimizer or optax.adam(1.0),
        micro_batches=count,
        layout=Layout(**layout),
    )
    return trainer.plan(jax.ShapeDtypeStruct((rows, width), "f4"))


def lstm_temporaries(checkpoints, steps=2048):
    args = lstm_split.parser.parse_args([])
    trainer = lstm_split.make_trainer(args, lstm_split.LAYOUT, checkpoints)
    return trainer.plan(lstm_split.make_batch(args, steps)).memory.temporary_bytes


def test_lstm_split_at_full_size():
    none, seven = lstm_temporaries(0), lstm_temporaries(7)
    assert seven <= 120 * MIB
    assert seven <= 0.4 * none
    assert lstm_temporaries(7, steps=2053) <= 1.1 * seven

    graph, params = nnx.split(ipujax.models.SplitLSTM(checkpoints=0, rngs=nnx.Rngs(0)))

    def by_hand(params, batches):
        def add(total, micro):
            grads = jax.grad(lambda p: lstm_split.loss_fn(nnx.merge(graph, p), micro))(params)
            return jax.tree.map(jnp.add, total, grads), None

        total, _ = jax.lax.scan(add, optax.tree.zeros_like(params), batches)
        return jax.tree.map(lambda w, g: w - 0.001 * g, params, total)

    shapes = jax.ShapeDtypeStruct((4, 16, 2048, 512), "f4"), jax.ShapeDtypeStruct((4, 16, 2048), "f4")
    assert none <= 1.25 * jax.jit(by_hand).lower(params, shapes).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.thorough
@pytest.mark.parametrize(("reverse", "mapping"), [(False, [0, 0]), (True, [0, 1])])
def test_a_checkpointed_scan_reads_its_segments_from_the_batch(reverse, mapping):
    def loss_fn(model, batch, scan=ipujax.scan, **options):
        first, second = (layer for (layer,) in model.stages)
        steps = batch[0][:, 4:].swapaxes(0, 1).astype("f4"), jnp.linspace(0, 1, 512)

        def step(h, inputs):
            return jnp.tanh(first(inputs[0]) + inputs[1] * h), h.mean()

        h, means = scan(step, jnp.zeros((len(batch[0]), 2)), steps, reverse=reverse, **options)
        with ipujax.stage(1):
            return mse(second, (h + means.mean(), batch[1]))

    random, model = np.random.default_rng(0), Chain([256, 2], [2, 2])
    batch = random.normal(size=(16, 516, 256)).astype("f2"), random.normal(size=(16, 2)).astype("f4")
    layout = Layout(device_mapping=mapping, replicas=2)
    trainer = Trainer(model, lambda m, b: loss_fn(m, b, checkpoints=15), optax.sgd(1.0), micro_batches=4, layout=layout)
    plain = PlainLoop(model, lambda m, b: loss_fn(m, b, jax.lax.scan), optax.sgd(1.0), 4)
    assert_close(trainer.gradients(batch), plain.gradients(batch)[0])
    assert trainer.plan(batch).memory.temporary_bytes < 0.5 * batch[0][:4].nbytes


class Deep(nnx.Module):
    def __init__(self, marked):
        self.layers, self.marked = chain(16, 256).stages, marked

    def __call__(self, x):
        for index, (layer,) in enumerate(self.layers):
            x = jnp.tanh(layer(x))
            x = ipujax.checkpoint(x) if self.marked and index % 4 == 3 else x
        return x


@pytest.mark.thorough
@pytest.mark.parametrize("schedule", ["grouped", "gpipe"])
def test_checkpoint_marks_lower_a_deep_stages_temporaries(schedule):
    plain, marked = (plan(lambda m=m: Deep(m), 8192, 256, count=2, schedule=schedule) for m in (False, True))
    assert marked.memory.temporary_bytes < 0.7 * plain.memory.temporary_bytes


@pytest.mark.thorough
@pytest.mark.parametrize("rows", [512, 8192])
def test_rewriting_matmuls_for_speed_costs_little_memory(rows, monkeypatch):
    rewritten = plan(lambda: Deep(False), rows, 256, count=2).memory.temporary_bytes
    monkeypatch.setattr("ipujax._compiler.rewrites.cpu.is_quicker_transposed", lambda _: False)
    assert rewritten <= 1.1 * plan(lambda: Deep(False), rows, 256, count=2).memory.temporary_bytes


@pytest.mark.thorough
def test_a_stage_with_checkpoints_is_not_recomputed_a_second_time():
    def backward_flops(make_model, **layout):
        return plan(make_model, 8, 256, schedule="gpipe", **layout).stages[0].backward_flops

    def recurrent():
        return nnx.Sequential(lambda x: x.reshape(-1, 32, 8), ipujax.nn.LSTM(8, 4, checkpoints=3, rngs=nnx.Rngs(0)))

    for make_model in (lambda: Deep(True), recurrent):
        assert backward_flops(make_model, recompute=True) == backward_flops(make_model)


@pytest.mark.thorough
@pytest.mark.parametrize("mapping", [[0, 1], [0, 0]])
def test_recompute_stashes_only_stage_inputs(mapping):
    options = {"schedule": "sequential" if mapping == [0, 0] else "gpipe", "device_mapping": mapping}
    kept, rebuilt = (plan(lambda: Chain([64] * 25, [64] * 25), 8192, 64, recompute=r, **options) for r in (False, True))
    assert rebuilt.memory.temporary_bytes < 0.7 * kept.memory.temporary_bytes
    assert rebuilt.memory.per_stage[0]["stash"] == 0  # its input is the batch


@pytest.mark.thorough
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_only_gpipe_and_phased_stash_more_for_more_micro_batches(schedule):
    few, many = (plan(lambda: chain(3, 64), 256 * n, 64, count=n, schedule=schedule).memory for n in (8, 64))
    if schedule in ("gpipe", "phased"):
        assert many.per_device["stash"] == 8 * few.per_device["stash"]
        assert many.temporary_bytes > 5 * few.temporary_bytes
    else:
        assert many.per_device["stash"] == few.per_device["stash"]
        assert many.temporary_bytes == pytest.approx(few.temporary_bytes, rel=0.03)


def test_accumulation_costs_one_accumulator_and_only_during_a_step():
    one, four, many = (plan(lambda: chain(1, 1000), n, 1000, count=n) for n in (1, 4, 64))
    assert many.memory.temporary_bytes == pytest.approx(four.memory.temporary_bytes, rel=0.01)
    between_steps = one.peak_bytes - one.memory.temporary_bytes
    assert between_steps == pytest.approx(3 * 4e6, rel=0.01)  # weights and two moments


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("stages", "share"),
    [
        ([[1024] * 5] * 4, 0.4),
        ([[1024, 4096], [4096, 512, 4096], [4096, 256, 4096, 256, 4096], [4096] + [512] * 9], 0.6),
        ([[1024] * 5] * 3, 0.55),  # three divides no axis
    ],
    ids=["alike", "unlike", "three"],
)
@pytest.mark.parametrize("executor", EXECUTORS)
def test_each_device_holds_only_its_share(stages, share, executor):
    whole = plan(lambda: Chain(*stages), 64, 1024, split=1).peak_bytes
    assert plan(lambda: Chain(*stages), 64, 1024, executor=executor).peak_bytes <= share * whole


def bytes_on(device, kind):
    gc.collect()
    arrays = [array for array in jax.live_arrays() if array.sharding.memory_kind == kind and device in array.devices()]
    return sum(np.prod(array.sharding.shard_shape(array.shape), dtype=int) * array.dtype.itemsize for array in arrays)


@pytest.mark.promotes
def test_sharding_and_offload_change_the_bytes_held_and_not_the_results():
    params = {"matrix": jnp.arange(64.0).reshape(8, 8) / 64, "vector": jnp.ones(7)}
    batch, device = pairs(4, 8)[0], jax.devices()[3]

    def loss_fn(params, x):
        return (((x @ params["matrix"])[:, :7] * params["vector"]) ** 2).mean()

    def train(**layout):
        before = np.array([bytes_on(device, kind) for kind in ("device", "pinned_host")])
        layout = Layout(replicas=4, executor="spmd", **layout)
        trainer = Trainer(params, loss_fn, optax.adam(0.1), micro_batches=4, ema=0.5, layout=layout)
        for _ in range(3):
            trainer.step(batch)
        held = np.array([bytes_on(device, kind) for kind in ("device", "pinned_host")]) - before
        assert trainer._store.assembled().weights[0].sharding.is_fully_replicated
        return held, (trainer.model, trainer.ema_model, trainer.optimizer_state), trainer.plan(batch).memory

    whole, quarter, counts = 4 * (64 + 7), 4 * (16 + 2), 2 * 4
    (plain, none), expected, _ = train()
    (sharded, _), results, _ = train(shard_optimizer_state=True)
    assert_close(results, expected)
    assert (plain - sharded, none) == (3 * (whole - quarter), 0)  # two moments and the average
    (offloaded, host), results, memory = train(shard_optimizer_state=True, offload=("optimizer", "ema"))
    assert_close(results, expected)
    assert host == sharded - offloaded == memory.offloaded == 3 * quarter + counts


def test_the_program_does_not_grow_with_the_micro_batches_and_moves_data_by_ppermute():
    def text(count):
        trainer = Trainer(chain(3), mse, optax.sgd(1.0), micro_batches=count, layout=Layout(executor="spmd"))
        return executor_of(trainer, pairs(count)).compiled().as_text()

    few, many = text(8), text(256)
    assert many.count("\n") == pytest.approx(few.count("\n"), rel=0.05)
    assert "collective-permute" in few


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_dropped_trainer_frees_its_programs(executor):
    """Each takes memory maps, and a process that has run out of those crashes in the compiler."""

    def programs_left_after_a_trainer(rate):
        trainer = Trainer(chain(2), mse, optax.sgd(rate), micro_batches=2, layout=Layout(executor=executor))
        trainer.step(pairs(4))
        trainer.evaluate(pairs(4))
        del trainer
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    before = programs_left_after_a_trainer(0.1)
    assert programs_left_after_a_trainer(0.2) <= before


def test_lock_step_counts_a_leaf_of_the_batch_that_the_loss_never_reads():
    trainer = Trainer(
        chain(1), lambda model, batch: mse(model, batch[:2]), optax.sgd(0.1), layout=Layout(executor="spmd")
    )
    without, with_one = (trainer.plan((*pairs(4), np.zeros((4, n), "f4"))).peak_bytes for n in (0, 1000))
    assert with_one - without == 4 * 1000 * 4


@pytest.mark.parametrize("executor", ["spmd", "mpmd"])
def test_an_embeddings_gradient_is_added_to_its_total_by_rows(executor):
    def loss_fn(table, ids):
        return (table[ids] ** 2).sum()

    table, ids = np.random.default_rng(0).normal(size=(4096, 64)).astype("f4"), np.array([3, 3, 0, 9, 3, 7, 9, 9])
    trainer = Trainer(table, loss_fn, optax.sgd(0.1), micro_batches=4, layout=Layout(executor=executor))
    assert trainer.plan(ids).memory.temporary_bytes < 1.1 * table.nbytes  # the total, and no gradient beside it
    np.testing.assert_allclose(trainer.gradients(ids), jax.grad(loss_fn)(table, ids) / 4, rtol=1e-6)
