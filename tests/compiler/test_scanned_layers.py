"""Cuts inside a scan over stacked layers, and slices of a stacked weight under marks."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import PlainLoop, assert_close, assert_same, micro_batches_of, promoting
from safetensors.numpy import load_file
from zoo import EXECUTORS, Block, Scanned, executor_of, mse, pairs

import ipujax
from ipujax import Layout, Trainer
from ipujax._planning.memory import summarise_stages

both_executors = pytest.mark.parametrize("executor", EXECUTORS)
LAMB = optax.lamb(0.01, eps=1e-3)  # its trust ratio is over the whole stacked array


def train_both(model, layout, optimizer=LAMB, **options):
    trainer = Trainer(model, mse, optimizer, micro_batches=4, layout=layout, **options)
    loop = PlainLoop(model, mse, optimizer, 4, **options)
    for seed in range(2):
        assert trainer.step(pairs(32, seed=seed))["loss"] == pytest.approx(loop.step(pairs(32, seed=seed)), rel=1e-5)
    assert_close(trainer.model, loop.model)
    assert_close(trainer.optimizer_state, loop.state, atol=1e-5)
    return trainer, loop


def layers_by_stage(trainer, batch):
    executor = executor_of(trainer, batch)
    return [stage.layers for stage in summarise_stages(executor.program, executor.pacing.schedule.mapping)]


def descends_like_grad(params, loss_fn, layout):
    trainer = Trainer(params, loss_fn, LAMB, micro_batches=2, layout=layout)
    each = [jax.jit(jax.grad(loss_fn))(params, micro) for micro in micro_batches_of(pairs(6), 2)]
    with promoting():
        updates, _ = jax.jit(LAMB.update)(jax.tree.map(lambda a, b: (a + b) / 2, *each), LAMB.init(params), params)
    trainer.step(pairs(6))
    assert_close(trainer.model, optax.apply_updates(params, updates))
    return trainer


def stacked(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.5, shape).astype("f4")


@pytest.mark.thorough
@both_executors
@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ({"dropout": 0.3, "remat": True}, {"split": ("blocks/1", "blocks/4"), "schedule": "zero_bubble"}),
        ({"dropout": 0.3}, {"split": 2, "replicas": 2, "shard_optimizer_state": True, "recompute": True}),
        ({"norm": True}, {"split": ("blocks/0", "blocks/2", "blocks/3"), "device_mapping": (0, 1, 1, 0)}),
    ],
    ids=["remat and dropout", "replicas", "BatchNorm"],
)
def test_nnx_scan(options, layout, executor):
    trainer, loop = train_both(Scanned(5, **options), Layout(**layout, executor=executor))
    (expected := loop.model).eval()
    assert_close(trainer.predict(pairs(5)[0]), expected(pairs(5)[0]), atol=1e-5)


@pytest.mark.thorough
@both_executors
def test_frozen_layers_and_a_factored_optimizer(executor):
    optimizer = optax.adafactor(0.01, min_dim_size_to_factor=2)
    trainable = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("up")))
    train_both(Scanned(4), Layout(split=("blocks/3",), executor=executor), optimizer, trainable=trainable)


@pytest.mark.promotes
@both_executors
@pytest.mark.parametrize("reverse", [False, True])
def test_lax_scan_with_outputs_a_shared_weight_and_a_penalty(reverse, executor):
    def loss_fn(params, batch):
        def layer(x, inputs):
            kernel, depth = inputs
            x = jnp.tanh(x @ kernel.T + params["shared"]) * depth
            return x, x.mean()

        x, means = jax.lax.scan(layer, batch[0], (params["layers"], jnp.arange(1.0, 6) / 3), reverse=reverse)
        return ((x - batch[1]) ** 2).mean() + means @ jnp.arange(5.0) + 0.01 * (params["layers"] ** 2).sum()

    params = {"layers": stacked(5, 4, 4), "shared": stacked(4)}
    trainer = descends_like_grad(params, loss_fn, Layout(split=("layers/1",), executor=executor))
    first, second = ("layers[2:5]", "layers[0:2]") if reverse else ("layers[0:1]", "layers[1:5]")
    assert list(map(set, layers_by_stage(trainer, pairs(6)))) == [{first, "shared"}, {second, "shared"}]


@both_executors
@pytest.mark.parametrize("axis", [0, 1])
def test_linen_scan(axis, executor):
    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return x + linen.Dropout(0.2, deterministic=False)(jnp.tanh(linen.Dense(4)(x))), None

    split = {"params": True, "dropout": True}
    module = linen.scan(linen.remat(Layer), variable_axes={"params": axis}, split_rngs=split, length=6)()
    params = jax.jit(module.init)(jax.random.key(0), pairs(1)[0], None)

    def loss_fn(params, batch):
        return ((module.apply(params, batch[0], None, rngs={"dropout": jax.random.key(1)})[0] - batch[1]) ** 2).mean()

    trainer = descends_like_grad(params, loss_fn, Layout(split=3, executor=executor))
    before = ":, " * axis
    assert layers_by_stage(trainer, pairs(6)) == [[f"params/Dense_0[{before}{i}:{i + 2}]"] for i in (0, 2, 4)]


@both_executors
@pytest.mark.parametrize("scans", [False, True])
def test_slices_under_marks(scans, executor):
    def loss_fn(params, batch):
        x = batch[0]
        for stage, (first, end) in enumerate([(0, 1), (1, 4)]):
            with ipujax.stage(stage):
                if scans:
                    x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"][first:end])
                for layer in () if scans else range(first, end):
                    x = jnp.tanh(x @ params["layers"][layer])
        return ((x - batch[1]) ** 2).mean()

    trainer = descends_like_grad({"layers": stacked(4, 4, 4)}, loss_fn, Layout(executor=executor))
    assert layers_by_stage(trainer, pairs(6)) == [["layers[0:1]"], ["layers[1:4]"]]


@pytest.mark.thorough
def test_files_and_other_layouts_see_whole_arrays(tmp_path):
    def make(**layout):
        return Trainer(lambda: Scanned(4, dropout=0.2), mse, LAMB, micro_batches=2, ema=0.5, layout=Layout(**layout))

    cut, other, whole = make(split=3, executor="mpmd"), make(split=("blocks/3",), executor="mpmd"), make()
    cut.step(pairs(6))
    whole.step(pairs(6))
    cut.save(tmp_path / "saved")
    cut.export(tmp_path / "exported")
    assert_same(load_file(tmp_path / "exported")["blocks/up/kernel"], cut.model.blocks.up.kernel[...])
    other.plan(pairs(6))
    other.restore(tmp_path / "saved")
    assert_same(other.model, cut.model)
    whole.step(pairs(6, seed=1))
    for trainer in (other, cut.with_layout(Layout(split=2, executor="spmd")), cut):
        assert_close(trainer.gradients(pairs(6, seed=1)), cut.gradients(pairs(6, seed=1)))
        trainer.step(pairs(6, seed=1))
        assert_close((trainer.model, trainer.ema_model), (whole.model, whole.ema_model))
        assert_close(trainer.optimizer_state, whole.optimizer_state, atol=1e-5)
    assert_close(cut.evaluate(pairs(5), ema=True), whole.evaluate(pairs(5), ema=True))


def wide(**layout):
    model = nnx.eval_shape(lambda: Scanned(8, width=512, hidden=512))
    return Trainer(model, mse, optax.adam(1e-3), micro_batches=4, layout=Layout(**layout))


@both_executors
def test_eight_layers_on_four_devices_need_two_fifths_of_one_devices_bytes(executor):
    plan = wide(split=4, executor=executor).plan(pairs(8))
    assert plan.peak_bytes <= 0.4 * wide().plan(pairs(8)).peak_bytes
    assert [[name for name in stage.layers if "up" in name] for stage in plan.stages] == [
        [f"blocks/up[{i}:{i + 2}]"] for i in (0, 2, 4, 6)
    ]


def test_a_table_names_the_layers_of_a_stack_once():
    stages = Trainer(Scanned(4), mse, LAMB, layout=Layout(split=["blocks/1"])).plan(pairs(2)).stages
    assert "first, blocks[0:1] " in str(stages)
    assert "blocks[1:4], last " in str(stages)


@pytest.mark.slow
def test_autoplan_cuts_a_scan_and_names_the_cuts():
    trainer = wide()
    budget = int(0.6 * trainer.plan(pairs(8)).peak_bytes)
    layout = trainer.autoplan(pairs(8), devices=2, budget=budget, show=False)
    assert layout.split in (("blocks/4",), ("blocks/2", "blocks/4", "blocks/6"))  # one stage on a device, or two
    assert trainer.with_layout(layout).plan(pairs(8)).memory.fits


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (["blocks/4"], "stacked under 'blocks' are 0 to 3"),
        (["blocks/2", "blocks/1"], "in the order"),
        (["blocks[2]"], "as in 'blocks/1'"),
    ],
)
def test_a_layer_that_is_not_there(split, message):
    with pytest.raises(ValueError, match=message):
        Trainer(Scanned(4), mse, LAMB, layout=Layout(split=split)).plan(pairs(2))


@pytest.mark.promotes
def test_a_recurrent_layer_with_a_row_for_each_step_is_not_cut():
    def loss_fn(params, batch):
        x, _ = jax.lax.scan(lambda x, row: (jnp.tanh(x @ params["same"] + row), None), batch[0], params["table"])
        return (x @ params["last"]).mean()

    params = {"same": stacked(4, 4), "table": stacked(64, 4), "last": stacked(4, 4)}
    trainer = Trainer(params, loss_fn, optax.sgd(1.0), layout=Layout(split=2))
    assert list(map(set, layers_by_stage(trainer, pairs(2)))) == [{"same", "table"}, {"last"}]


@pytest.mark.promotes
def test_a_stack_that_passes_through_a_function_first():
    def loss_fn(params, batch):
        stacks = params["layers"], jax.nn.softplus(params["gates"])
        return jax.lax.scan(lambda x, own: (jnp.tanh(x @ own[0]) * own[1], None), batch[0], stacks)[0].mean()

    params = {"layers": stacked(4, 4, 4), "gates": stacked(4, 4)}
    trainer = descends_like_grad(params, loss_fn, Layout(split=2, executor="mpmd"))
    assert "layers[2:4]" in layers_by_stage(trainer, pairs(6))[1]
    with pytest.raises(ValueError, match="move that into the scan's body"):
        trainer.with_layout(Layout(split=("gates/2",))).plan(pairs(6))


def test_running_state_that_the_layers_share_keeps_them_together():
    class Shared(nnx.Module):
        def __init__(self):
            self.layers, self.last = nnx.Param(stacked(8, 4, 4)), nnx.Linear(4, 4, rngs=nnx.Rngs(0))
            self.level = nnx.BatchStat(jnp.zeros(4))

        def __call__(self, x):
            def layer(carry, kernel):
                return (jnp.tanh(carry[0] @ kernel), carry[1] + carry[0].mean(0)), None

            (x, self.level[...]), _ = jax.lax.scan(layer, (x, self.level[...]), self.layers[...])
            return self.last(x)

    trainer = Trainer(Shared(), mse, optax.sgd(1.0), layout=Layout(split=2))
    assert layers_by_stage(trainer, pairs(2)) == [["layers"], ["last"]]


@pytest.mark.parametrize("kind", ["rbg", "unsafe_rbg"])
def test_a_stack_is_made_the_same_with_any_kind_of_key(kind):
    def make():
        return {
            "layers": jax.vmap(lambda key: jax.random.normal(key, (4, 4)))(
                jax.random.split(jax.random.key(0, impl=kind), 4)
            )
        }

    def loss_fn(params, batch):
        return jax.lax.scan(lambda x, kernel: (x @ kernel, None), batch[0], params["layers"])[0].mean()

    trainer = Trainer(make, loss_fn, optax.sgd(0.0), layout=Layout(split=2, executor="mpmd"))
    trainer.step(pairs(2))
    assert_close(trainer.model, make())


@pytest.mark.parametrize("path", ["blokcs/2", "blocks/9"])
def test_a_trainer_that_only_evaluates_refuses_a_path_that_is_not_there(path):
    with pytest.raises(ValueError, match=f"split names '{path}'"):
        Trainer(Scanned(4), mse, layout=Layout(split=(path,))).evaluate(pairs(2))


def test_a_scan_over_time_is_not_cut():
    def loss_fn(block, batch):
        return jax.lax.scan(lambda x, _: (block(x), None), batch[0], length=4)[0].sum()

    with pytest.raises(ValueError, match="each of its steps takes one layer"):
        Trainer(Block(nnx.Rngs(0)), loss_fn, LAMB, layout=Layout(split=2)).plan(pairs(2))
