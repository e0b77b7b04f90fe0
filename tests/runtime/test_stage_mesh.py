"""Tensor parallelism inside a stage, and models that speak of a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import Mesh, NamedSharding
from oracle import PlainLoop, assert_close, assert_same
from zoo import EXECUTORS, SCHEDULES, Block, Scanned, mse, pairs

import ipujax
from ipujax import Layout, Trainer

TWO_WAYS = {"model": 2}
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(0.01, eps=1e-3))


def train_both(model, layout, rows=12):
    batch = pairs(rows)
    trainer = Trainer(model, mse, OPTIMIZER, micro_batches=4, layout=layout)
    loop = PlainLoop(model, mse, OPTIMIZER, 4)
    for _ in range(2):
        assert trainer.step(batch)["loss"] == pytest.approx(loop.step(batch), rel=1e-5)
    assert_close(trainer.model, loop.model)
    assert_close(trainer.optimizer_state, loop.state, atol=1e-5)
    return trainer, loop


def shard_shapes(trainer):
    """For each weight, the shape of what one device really holds."""
    weights = trainer._store.assembled().weights
    return {
        name: jax.tree.leaves(stored)[0].addressable_shards[0].data.shape
        for name, stored in zip(trainer._adapter.names.weights, weights, strict=True)
    }


def two_blocks(**options):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(Block(rngs, **options), Block(rngs, **options))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "schedule",
    [name if name in ("1f1b", "zero_bubble") else pytest.param(name, marks=pytest.mark.slow) for name in SCHEDULES],
)
def test_scanned_layers_with_replicas(schedule):
    layout = Layout(
        split=("blocks/2",),
        replicas=2,
        stage_mesh=TWO_WAYS,
        schedule=schedule,
        shard_optimizer_state=schedule == "1f1b",
    )
    trainer, loop = train_both(Scanned(4, dropout=0.2, axis="model"), layout)
    shapes = shard_shapes(trainer)
    assert (shapes["blocks/up/kernel"], shapes["blocks/down/kernel"]) == ((2, 4, 3), (2, 3, 4))
    (expected := loop.model).eval()
    assert_close(trainer.predict(pairs(5)[0]), expected(pairs(5)[0]), atol=1e-5)


def test_an_axis_that_does_not_divide_is_padded_and_files_do_not_show_it(tmp_path):
    model = two_blocks(hidden=7, norm=True, axis="model")
    # Over three rows, BatchNorm magnifies float32's rounding to the size of the tolerance.
    trainer, _ = train_both(model, Layout(split=2, stage_mesh={"model": 4}, offload=["optimizer"]), rows=48)
    assert shard_shapes(trainer)["layers/1/up/kernel"] == (4, 2)
    trainer.save(tmp_path / "saved")
    (other := Trainer(model, mse, OPTIMIZER, micro_batches=4)).restore(tmp_path / "saved")
    assert_same((other.model, other.optimizer_state), (trainer.model, trainer.optimizer_state))


def test_large_weights_without_annotations_are_split_by_the_rule():
    trainer, _ = train_both(two_blocks(hidden=1024), Layout(stage_mesh={"a": 2, "b": 4}))
    shapes = shard_shapes(trainer)
    assert [shapes[f"layers/0/{name}"] for name in ("up/kernel", "up/bias", "down/kernel")] == [
        (4, 128),
        (1024,),
        (256, 2),
    ]


def test_an_arrays_own_sharding_is_its_annotation():
    sharding = NamedSharding(Mesh(jax.devices()[:2], "model"), jax.P("model"))
    params = {"w": jax.device_put(np.arange(16, dtype="f4").reshape(4, 4), sharding)}
    trainer = Trainer(params, lambda p, x: (x @ p["w"]).sum(), optax.sgd(1.0), layout=Layout(stage_mesh=TWO_WAYS))
    trainer.step(np.ones((1, 4), "f4"))
    assert shard_shapes(trainer) == {"w": (2, 4)}
    assert_same(trainer.model, {"w": np.asarray(params["w"]) - 1})


class Fused(nnx.Module):
    """Splitting its one projection into q, k and v makes the compiler move shards between devices."""

    def __init__(self, rngs):
        initializer = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"), eager_sharding=False)
        self.qkv = nnx.Linear(4, 12, kernel_init=initializer, rngs=rngs)

    def __call__(self, x):
        q, k, v = jnp.split(self.qkv(x), 3, axis=-1)
        best, _ = jax.lax.top_k(k, 2)
        return jax.nn.softmax(q @ k.T) @ v + jnp.sort(q) * best.sum(-1, keepdims=True)


@pytest.mark.thorough
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_fused_projection_does_not_hang(replicas):
    model = nnx.Sequential(Fused(nnx.Rngs(0)), Fused(nnx.Rngs(1)))
    train_both(model, Layout(split=2, replicas=replicas, stage_mesh=TWO_WAYS))


@pytest.mark.parametrize(
    "layout",
    [{}, *({"split": 2, "replicas": 2, "executor": e} for e in EXECUTORS), {"split": 2, "stage_mesh": TWO_WAYS}],
    ids=["one device", *EXECUTORS, "stage mesh"],
)
def test_annotations_constraints_and_an_ambient_mesh_work_under_every_layout(layout):
    mesh = Mesh(np.reshape(jax.devices()[4:], (2, 2)), ("data", "model"))

    def constrained(model, batch):
        x = jax.lax.with_sharding_constraint(model.layers[0](batch[0]), jax.P("data", "model"))
        x = jax.lax.with_sharding_constraint(model.layers[1](x), NamedSharding(mesh, jax.P(None, "model")))
        return ((x - batch[1]) ** 2).mean()

    def make(initializer):
        rngs = nnx.Rngs(0)
        return nnx.Sequential(*(nnx.Linear(4, 4, kernel_init=initializer, rngs=rngs) for _ in range(2)))

    loop = PlainLoop(make(plain := nnx.initializers.lecun_normal()), mse, OPTIMIZER, 2)
    losses = [loop.step(pairs(8)) for _ in range(2)]
    with jax.set_mesh(mesh):
        model = make(nnx.with_partitioning(plain, ("data", "model")))
        trainer = Trainer(model, constrained, OPTIMIZER, micro_batches=2, layout=Layout(**layout))
        batch = jax.device_put(pairs(8), jax.P("data"))
        assert trainer.step(batch)["loss"] == pytest.approx(losses[0], rel=1e-5)
        assert trainer.evaluate(batch)["loss"] == pytest.approx(losses[1], rel=1e-5)
    assert trainer.step(pairs(8))["loss"] == pytest.approx(losses[1], rel=1e-5)
    assert_close(trainer.model, loop.model)


@pytest.mark.thorough
@pytest.mark.parametrize("executor", EXECUTORS)
def test_fit_inside_a_mesh_of_explicit_axes(executor, tmp_path):
    loop = PlainLoop(two_blocks(dropout=0.2), mse, OPTIMIZER, 2)
    loop.step(pairs(8))
    with jax.set_mesh(jax.make_mesh((8,), ("model",))):
        layout = Layout(split=2, executor=executor)
        trainer = Trainer(two_blocks(dropout=0.2), mse, OPTIMIZER, micro_batches=2, layout=layout)
        trainer.fit([pairs(8)], validation=[pairs(3)], checkpoint_dir=tmp_path, progress=False)
        trained = trainer.model
    assert_close(trained, loop.model)


def test_the_callers_own_code_keeps_its_mesh():
    @jax.custom_vjp
    def pinned(x):
        return x

    pinned.defvjp(lambda x: (x, None), lambda _, g: (jax.lax.with_sharding_constraint(g, jax.P(None, "model")),))

    def loss_fn(model, batch):
        return pinned(model(batch[0])).mean() * jax.sharding.get_abstract_mesh().shape["data"]

    class Shards:
        def __iter__(self):
            yield jax.device_put(pairs(4), jax.P("data"))

        def on_update(self, trainer, update, logs):
            next(iter(self))

    model = two_blocks()
    loop = PlainLoop(model, lambda model, batch: model(batch[0]).mean(), OPTIMIZER)
    trainer, losses = (
        Trainer(model, loss_fn, OPTIMIZER, layout=Layout(split=2)),
        [loop.step(pairs(4)) for _ in range(3)],
    )
    with jax.set_mesh(Mesh(np.reshape(jax.devices()[4:], (2, 2)), ("data", "model"))):
        history = trainer.fit(Shards(), validation=Shards(), callbacks=[Shards()])
        total = sum(trainer.step(pairs(4))["loss"] for _ in range(2))
    assert history["loss"][0] + float(total) == pytest.approx(sum(losses), rel=1e-5)


def test_other_ways_to_ask_for_devices_are_refused_with_the_way_out():
    mesh = Mesh(np.array(jax.devices()[:2]), ("model",))
    explicit = NamedSharding(
        jax.make_mesh((2,), ("model",), axis_types=(jax.sharding.AxisType.Explicit,)), jax.P("model")
    )
    in_the_gradient = jax.custom_vjp(lambda x: x)
    mapped = jax.shard_map(jnp.sin, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    in_the_gradient.defvjp(lambda x: (x, None), lambda _, g: (mapped(g),))
    constrained = optax.stateless(lambda g, _: jax.lax.with_sharding_constraint(g, jax.P("model")))
    for function, optimizer, message in [
        (jax.shard_map(jnp.sin, in_specs=jax.P("model"), out_specs=jax.P("model")), OPTIMIZER, "stage_mesh="),
        (in_the_gradient, OPTIMIZER, "stage_mesh="),
        (lambda x: jax.lax.with_sharding_constraint(x, explicit), OPTIMIZER, "PartitionSpec alone"),
        (jnp.sin, constrained, "annotate the weights"),
    ]:
        with jax.set_mesh(mesh), pytest.raises(ValueError, match=message):
            Trainer({"w": np.ones(2, "f4")}, lambda m, x, f=function: f(m["w"]).sum(), optimizer).step(pairs(2))


def test_linens_logical_axes_follow_its_rules():
    dense = linen.Dense(6, kernel_init=linen.with_logical_partitioning(linen.initializers.ones, ("embed", "mlp")))
    variables, layout = dense.init(jax.random.key(0), np.ones((1, 4))), Layout(stage_mesh=TWO_WAYS)
    with linen.logical_axis_rules((("mlp", "model"), ("embed", None))):
        trainer = Trainer(variables, lambda v, x: dense.apply(v, x).sum(), OPTIMIZER, layout=layout)
    assert trainer.step(np.ones((1, 4), "f4"))["loss"] == 24
    assert shard_shapes(trainer)["params/kernel"] == (4, 3)


def test_autoplan_does_not_take_the_axis_of_stacked_layers_for_its_mesh():
    def make():
        make_block = nnx.vmap(
            lambda key: Block(nnx.Rngs(key), axis="model"), transform_metadata={nnx.PARTITION_NAME: "layers"}
        )
        return make_block(jax.random.split(jax.random.key(0), 2))

    with pytest.warns(UserWarning, match=r"stage_mesh=\{'model': 2\}"):
        Trainer(nnx.eval_shape(make), mse, OPTIMIZER, layout=Layout(stage_mesh={"other": 2}))


def test_a_function_may_make_an_annotated_model_without_a_mesh():
    def make():
        initializer = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
        return nnx.Linear(4, 6, kernel_init=initializer, rngs=nnx.Rngs(0))

    trainer = Trainer(make, lambda m, x: m(x).sum(), optax.sgd(1.0), layout=Layout(stage_mesh=TWO_WAYS))
    assert trainer.step(np.ones((1, 4), "f4"))["loss"] == 24
    assert shard_shapes(trainer)["kernel"] == (4, 3)


def heavy(axis=None, **layout):
    model = nnx.eval_shape(lambda: Block(nnx.Rngs(0), width=1024, hidden=1024, axis=axis))
    return Trainer(model, mse, optax.adam(1e-3), micro_batches=2, layout=Layout(**layout))


@pytest.mark.parametrize("axis", ["model", None])
def test_two_ways_need_at_most_65_percent_of_a_heavy_stage(axis):
    split, whole = (heavy(axis, executor="mpmd", stage_mesh=m).plan(pairs(4, 1024)) for m in (TWO_WAYS, None))
    assert split.peak_bytes <= 0.65 * whole.peak_bytes


@pytest.mark.thorough
def test_autoplan_takes_a_stage_mesh_only_when_nothing_else_fits():
    trainer, batch = heavy("tensor"), pairs(4, 1024)
    alone = trainer.plan(batch).peak_bytes
    assert trainer.autoplan(batch, devices=4, budget=alone, show=False).stage_mesh is None
    layout = trainer.autoplan(batch, devices=4, budget=int(0.4 * alone), show=False)
    assert list(layout.stage_mesh) == ["tensor"]
    assert trainer.with_layout(layout).plan(batch).memory.fits


def test_annotations_that_name_no_axis_of_the_stage_mesh_draw_a_warning():
    with pytest.warns(UserWarning, match="name 'tensor', but stage_mesh is"):
        heavy("tensor", stage_mesh=TWO_WAYS)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"stage_mesh": 2}, "maps the names of axes"),
        ({"stage_mesh": {"model": 0}}, r"stage_mesh\['model'\]"),
        ({"stage_mesh": {"replica": 2}}, "the pipeline's own"),
        ({"stage_mesh": {"a": 4096, "b": 2}}, "4,096"),
        ({"stage_mesh": TWO_WAYS, "executor": "spmd"}, "cannot run in lock-step"),
        ({"stage_mesh": {"model": 8}, "split": 2}, "needs 16 devices"),
    ],
)
def test_bad_stage_meshes(layout, message):
    with pytest.raises(ValueError, match=message):
        heavy(**layout)


@pytest.mark.thorough
def test_traps_and_a_loss_scale():
    precision = ipujax.Precision(compute="bfloat16", loss_scale=4.0, traps=("invalid",))
    layout = Layout(split=2, stage_mesh=TWO_WAYS)
    trainer = Trainer(
        Scanned(2, axis="model"),
        lambda m, x: jnp.log(0.01 * m(x) + x).mean(),
        OPTIMIZER,
        layout=layout,
        precision=precision,
    )
    assert np.isfinite(trainer.step(np.ones((2, 4), "f4"))["loss"])
    with pytest.raises(FloatingPointError, match="log"):
        trainer.step(-np.ones((2, 4), "f4"))
