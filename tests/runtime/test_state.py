"""The state is made on its devices, stays there, and goes when its trainer does."""

import gc
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from job import everything
from oracle import PlainLoop, assert_close, assert_same
from zoo import EXECUTORS, STOCK_COMPILER, Chain, Noisy, chain, mse, pairs, run_python, start_python

import ipujax
from ipujax import Layout, Precision, Trainer
from ipujax._runtime.state.arrays import ShardedArray
from ipujax._util.arrays import is_key

ADAM = optax.adam(0.01, eps=1e-3)
FIRST_LAYER = nnx.All(nnx.Param, lambda path, _: path[:2] == ("stages", 0))


def bytes_by_device():
    """An array's shards are live arrays too once they have been looked at, so each buffer counts once."""
    shards = [shard for array in jax.live_arrays() if not is_key(array) for shard in array.addressable_shards]
    buffers = {(shard.device.id, shard.data.unsafe_buffer_pointer()): shard.data.nbytes for shard in shards}
    return np.bincount([device for device, _ in buffers], list(buffers.values()), jax.device_count())


@pytest.fixture
def grown():
    """Bytes on each device since the test began. Only reference counts free anything meanwhile."""
    gc.collect()
    gc.disable()
    before = bytes_by_device()
    yield lambda: bytes_by_device() - before
    gc.enable()


@pytest.mark.thorough
def test_a_function_gives_the_model_that_calling_it_would():
    make = lambda: Noisy(norm=True)  # noqa: E731
    trainer = Trainer(make, mse, ADAM, micro_batches=2, ema=0.5, layout=Layout(split=3))
    loop = PlainLoop(make(), mse, ADAM, 2)
    assert_close(trainer.with_layout(Layout()).ema_model, make(), rtol=1e-6, atol=0)
    trainer.step(pairs(8))
    loop.step(pairs(8))
    assert_close((trainer.model, trainer.optimizer_state), (loop.model, loop.state))


@pytest.mark.thorough
@pytest.mark.parametrize("source", ["function", "shapes"])
def test_no_device_and_no_host_ever_holds_the_whole_model(source, tmp_path, grown, monkeypatch):
    make, size, batch = lambda: chain(4, 128), 4 * 128 * 129 * 4, pairs(4, 128)
    Trainer(make).export(tmp_path / "model.safetensors")
    trainer = Trainer(make if source == "function" else nnx.eval_shape(make), mse, ADAM, ema=0.5)
    trainer.plan(batch)
    assert grown().max() < 1000
    if source == "shapes":
        trainer.load(tmp_path / "model.safetensors")
        assert grown()[:4] == pytest.approx([size / 4] * 4, abs=1000)
    trainer.step(batch)
    whole = ShardedArray.whole  # a checkpoint reads the average's decay and the seed with it
    monkeypatch.setattr(ShardedArray, "whole", lambda a: whole(a) if np.prod(a.shape) <= 2 else pytest.fail("gathered"))
    for action in (
        lambda: trainer.save(tmp_path / "saved"),
        lambda: trainer.restore(tmp_path / "saved"),
        lambda: trainer.evaluate(batch, ema=True),
        lambda: trainer.step(batch),
    ):
        action()
        assert grown()[:4] == pytest.approx([size] * 4, rel=0.02)  # a quarter of the weights, moments and average
        assert grown()[4:].max() < 1000


def test_each_frozen_weight_is_held_once_by_the_device_that_uses_it(grown):
    trainer = Trainer(lambda: chain(4, 256), mse, ADAM, trainable=nnx.All(nnx.Param, nnx.PathContains("bias")))
    trainer.step(pairs(4, 256))
    assert grown()[:4] == pytest.approx([4 * 256**2] * 4, rel=0.02)


@pytest.mark.thorough
@pytest.mark.parametrize("split", [1, 2])
def test_a_deleted_trainer_frees_its_arrays(split, tmp_path, grown):
    batch, layout = pairs(4, 256), Layout(split=split)
    trainer = Trainer(chain(2, 256), mse, ADAM, ema=0.5, trainable=FIRST_LAYER, layout=layout)
    trainer.fit([batch], epochs=2, validation=[batch], checkpoint_dir=tmp_path)
    trainer.predict(batch[0], ema=True)
    trainer.model, other = trainer.ema_model, trainer.with_layout(Layout(split=2, schedule="gpipe"))
    other.step(batch)
    del trainer, other
    gc.collect(0)  # NNX's own copy of a model has cycles; an older trainer is out of this collection's reach
    assert grown().sum() < 20_000


def test_the_trainer_and_its_models_are_independent():
    weights = {"numpy": np.ones(4, np.float32), "jax": jnp.ones(4)}
    trainer = Trainer(weights, lambda w, x: (w["numpy"] + w["jax"]).sum(), optax.sgd(1.0), layout=Layout(split=1))
    weights["numpy"][:] = 7
    weights["jax"].delete()
    before, twin = trainer.model, trainer.with_layout(Layout(split=1))
    trainer.step(np.zeros(1))
    assert_same((before, twin.model), [dict.fromkeys(weights, np.ones(4))] * 2)
    assert_same(trainer.model, dict.fromkeys(weights, np.zeros(4)))
    assert not any(array.committed for array in before.values())


@pytest.mark.thorough
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))])
def test_every_array_survives_moves_between_random_layouts(seed, tmp_path):
    """Widths that divide by nothing, so that arrays are padded and frozen ones are packed in pieces."""
    random = np.random.default_rng(seed)
    widths = [7, *random.choice([3, 13, 131, 149], 4).tolist(), 7]
    frozen = set(random.choice(5, 3, replace=False).tolist())
    trainable = nnx.All(nnx.Param, lambda path, _: path[2] not in frozen)

    def layout():
        shape = {"split": int(random.integers(1, 5)), "replicas": int(random.integers(1, 3))}
        return Layout(**shape, shard_optimizer_state=bool(random.integers(2)), offload=["ema"] * random.integers(2))

    def make(model):
        return Trainer(model, mse, ADAM, micro_batches=2, ema=0.5, trainable=trainable, layout=layout())

    trainer, loop = make(Chain(widths)), PlainLoop(Chain(widths), mse, ADAM, 2, trainable=trainable)
    for update in range(2):
        trainer.step(pairs(4, 7, update))
        loop.step(pairs(4, 7, update))
        expected = everything(trainer)
        trainer.save(tmp_path / "saved")
        other = make(nnx.eval_shape(lambda: Chain(widths)))
        other.restore(tmp_path / "saved")
        assert_same(everything(other), expected)
        trainer = trainer.with_layout(layout())
        assert_same(everything(trainer), expected)
    assert_close((trainer.model, trainer.optimizer_state), (loop.model, loop.state))


def test_frozen_weights_follow_the_cuts_of_each_program():
    model, (x, y) = Chain([4, 150, 150, 4, 150, 4]), pairs(4)
    trainable = nnx.All(nnx.Param, lambda path, _: path[2] == 3)
    trainer = Trainer(model, mse, ADAM, trainable=trainable, layout=Layout(split=2))
    loop = PlainLoop(model, mse, ADAM, trainable=trainable)
    for scale in (2.0, 0.5):
        trainer.step((x, y))
        loop.step((x, y))
        first_two = lambda model, x: model.stages[0][1](model.stages[0][0](x))  # noqa: E731
        assert_close(trainer.predict(x, first_two), first_two(loop.model, x))
        kernel = loop.rest["stages"][0][1]["kernel"]
        kernel[...] *= scale
        trainer.load({"stages/0/1/kernel": kernel[...]})
    assert_close(trainer.model, loop.model)


def test_with_no_optimizer_it_evaluates_predicts_and_plans():
    model, (x, y), layout = Noisy(norm=True, width=64), pairs(8), Layout(split=2, replicas=2)
    scorer = Trainer(model, mse, micro_batches=2, layout=layout)
    predictor = Trainer(model, micro_batches=2, layout=layout)
    model.eval()
    assert_close(scorer.evaluate((x, y))["loss"], mse(model, (x, y)))
    assert_close((scorer.predict(x), predictor.predict(x)), (model(x), model(x)))
    plan = scorer.plan((x, y))
    assert [stage.flops == stage.forward_flops > 0 for stage in plan.stages] == [True, True]
    assert plan.memory.per_device["gradients"] == plan.memory.per_device["optimizer"] == 0
    assert plan.memory.per_device["weights"] == pytest.approx(max(sum(s.weights.values()) for s in plan.stages), 0.01)
    assert "forward" in str(plan)
    for call, message in [
        (lambda: scorer.step((x, y)), "no optimizer, so it cannot train"),
        (lambda: scorer.fit([(x, y)]), "no optimizer"),
        (lambda: scorer.gradients((x, y)), "no optimizer"),
        (lambda: scorer.optimizer_state, "no optimizer"),
        (lambda: predictor.evaluate((x, y)), "no loss_fn, so it can predict but not evaluate"),
        (lambda: predictor.plan(x), "not plan"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_with_no_optimizer_the_budget_is_about_the_forward_pass():
    batch, budget = pairs(4, 256), 700_000  # for a model of 1,052,672 bytes
    trainer = Trainer(chain(4, 256, marked=False), mse, layout=Layout(budget=budget))
    assert not trainer.plan(batch).memory.fits
    with pytest.raises(ValueError, match="does not fit"):
        trainer.evaluate(batch)
    smaller = trainer.with_layout(trainer.autoplan(batch, show=False))
    assert smaller.plan(batch).memory.device_bytes <= budget
    assert_close(smaller.evaluate(batch)["loss"], mse(chain(4, 256), batch))


OUTER = nnx.Rngs(0)


def closing_over_a_traced_value():
    scale = jnp.sqrt(3.0)
    return nnx.Sequential(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), lambda x: x / scale)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Trainer(chain(1), None, ADAM), "loss_fn must be a function"),
        (lambda: Trainer(chain(1), mse, ema=0.9), "no updates for ema"),
        (lambda: Trainer(chain(1), mse, precision=Precision(loss_scale=2, traps="divide")), "loss_scale and traps"),
        (lambda: Trainer(chain(1), mse, layout=Layout(offload="optimizer")), "there is none"),
        (lambda: Trainer(chain, mse, ADAM), "cannot be called without arguments"),
        (lambda: Trainer(linen.Dense(1), mse, ADAM), "for Linen, the result of init"),
        (lambda: Trainer(lambda: nnx.Linear(1, 1, rngs=OUTER), mse, ADAM), "Make the nnx.Rngs inside it"),
        (lambda: Trainer(lambda: np.asarray(jnp.ones(1)), mse, ADAM), "call it yourself"),
        (lambda: Trainer(closing_over_a_traced_value).predict(np.ones((1, 1))), "Keep it in an nnx.Variable"),
        (lambda: Trainer(lambda: None), "no arrays"),
        (lambda: Trainer("model.safetensors"), "no arrays"),
    ],
)
def test_bad_trainers(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_every_returned_type_can_be_imported():
    trainer = Trainer(chain(1), mse, ADAM)
    plan, history = trainer.plan(pairs(1)), trainer.fit([pairs(1)])
    returned = [history, plan, plan.stages, plan.stages[0], plan.memory, plan.timeline]
    assert [getattr(ipujax, type(each).__name__) for each in returned] == list(map(type, returned))
    iterator = ipujax.data.Batches(np.zeros(1), 1).epoch(0)
    assert getattr(ipujax.data, type(iterator).__name__) is type(iterator)


def growth(line):
    return {
        name: int(mib) for name, mib in re.findall(r"(?:after |, )(build|step again|restore|save|step) (\d+)", line)
    }


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
@pytest.mark.parametrize("source", ["function", "model"])
def test_a_state_of_768_mib_grows_the_process_by_at_most_1700(source):
    mib = growth(run_python("-m", "benchmarks.state_memory", "--source", source, env=STOCK_COMPILER))
    assert 768 < mib["step again"] <= 1700
    assert mib["save"] <= mib["step"] + 100


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
@pytest.mark.parametrize("executor", EXECUTORS)
def test_of_two_processes_neither_holds_the_others_part(tmp_path, executor):
    launch = ["-m", "ipujax.launch", "-n", 2, "--ipus", 1, "-m", "benchmarks.state_memory", "--folder", tmp_path]
    with start_python(*launch, "--executor", executor, env=STOCK_COMPILER) as job:
        lines = re.findall("process .*", "".join(job.communicate(timeout=600)))
    assert len(lines) == 2, lines
    for mib in map(growth, lines):
        assert mib["step again"] <= 0.6 * 1700
        # Each has 288 MiB of weights and moments, and a restore holds its own twice.
        if executor == "spmd":  # there the step's working copies had made room for that
            assert mib["step again"] - mib["step"] < 288
        else:
            assert mib["step again"] < 3 * 288
    sizes = [sum(f.stat().st_size for f in folder.rglob("*")) for folder in tmp_path.glob("saved/arrays/ocdbt.proc*")]
    assert sizes == pytest.approx([288 * 2**20] * 2, rel=0.01)


class CutShort(dict):
    """Raises at its second array, once both have been checked."""

    def __init__(self, error, **arrays):
        super().__init__(arrays)
        self.error, self.reads = error, 0

    def __getitem__(self, name):
        self.reads += name == "b"
        if self.reads == 2:
            raise self.error
        return super().__getitem__(name)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("mend", ["load", "restore", "assign"])
def test_a_load_that_is_cut_short_stops_everything_until_the_model_is_whole(error, mend, tmp_path):
    old, new, x = {"a": np.float32(1), "b": np.float32(2)}, {"a": np.float32(3), "b": np.float32(4)}, np.ones(1)
    trainer = Trainer(old, lambda model, _: model["a"] * model["b"], ADAM)
    trainer.save(tmp_path / "old")
    trainer.step(x)
    with pytest.raises(error):
        trainer.load(CutShort(error, **new))
    for use in [
        lambda: trainer.step(x),
        lambda: trainer.fit([x]),
        lambda: trainer.evaluate([x]),
        lambda: trainer.model,
        lambda: trainer.save(tmp_path / "old"),
        lambda: trainer.export(tmp_path / "mixed.safetensors"),
        lambda: trainer.with_layout(Layout()).gradients(x),
    ]:
        with pytest.raises(ValueError, match=r"load was cut short.*lacks b\. Call load again"):
            use()
    if mend == "load":
        trainer.load(new)
    elif mend == "restore":
        trainer.restore(tmp_path / "old")
    else:
        trainer.model = new
    assert trainer.step(x)["loss"] == (2 if mend == "restore" else 12)
