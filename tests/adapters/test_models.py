"""Any model that JAX can trace."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from agreement import SGD, check
from flax import linen, nnx
from oracle import assert_close, assert_same, micro_batches_of
from zoo import STOCK_COMPILER, Chain, Noisy, chain, mse, pairs, run_python, scalar_trainer

import ipujax
from ipujax import Layout, Trainer, Weighted, stage


def check_pytree(params, loss_fn, batch):
    trainer = Trainer(params, loss_fn, SGD, micro_batches=2, layout=Layout(replicas=2))
    trainer.step(batch)
    grads = eqx.filter_grad(loss_fn)(params, batch)
    expected = eqx.apply_updates(params, jax.tree.map(lambda g: -0.1 * g, grads))
    assert_close(eqx.filter(trainer.model, eqx.is_array), eqx.filter(expected, eqx.is_array))
    return trainer


def test_linen():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            with stage(0):
                x = linen.relu(linen.Dense(7)(x))
            with stage(1):
                return linen.Dense(4)(x)

    batch = pairs(4)
    check_pytree(Net().init(jax.random.key(0), batch[0]), lambda p, b: mse(lambda x: Net().apply(p, x), b), batch)


def test_linen_batch_stats_point_to_the_bridge_which_works():
    module, batch = linen.BatchNorm(use_running_average=False), pairs(8)
    with pytest.raises(ValueError, match=r"nnx\.bridge"):
        Trainer(module.init(jax.random.key(0), batch[0]), mse, SGD)

    bridged = nnx.bridge.ToNNX(module, rngs=nnx.Rngs(0)).lazy_init(batch[0])
    check(bridged, lambda m, b: mse(lambda x: m(x, mutable=["batch_stats"]), b), batch)


def test_equinox_with_marks_under_vmap_and_jit():
    class Net(eqx.Module):
        first: eqx.nn.MLP
        last: eqx.nn.Linear
        order: jax.Array

        @eqx.filter_jit
        def __call__(self, x):
            with stage(0):
                x = self.first(x[self.order])
            with stage(1):
                return self.last(x)

    key = jax.random.key(0)
    net = Net(eqx.nn.MLP(4, 3, 5, 1, key=key), eqx.nn.Linear(3, 4, key=key), jnp.array([2, 0, 1, 3]))
    trainer = check_pytree(net, lambda m, b: mse(jax.vmap(m), b), pairs(4))
    assert len(trainer.plan(pairs(4)).stages) == 2
    assert isinstance(trainer.model, Net)


def test_lora_trains_only_its_adapters():
    class Adapted(nnx.Module):
        def __init__(self):
            rngs, start = nnx.Rngs(0), nnx.initializers.normal(0.1)
            self.layers = nnx.List(
                [nnx.LoRALinear(4, 4, lora_rank=2, b_initializer=start, rngs=rngs) for _ in range(3)]
            )

        def __call__(self, x):
            return self.layers[2](jnp.tanh(self.layers[1](jnp.tanh(self.layers[0](x)))))

    trainer = check(Adapted(), mse, pairs(4), Layout(split=("layers/1", "layers/2")), trainable=nnx.LoRAParam)
    assert len(jax.tree.leaves(trainer.optimizer_state)) == 6
    assert jax.tree.structure(trainer.gradients(pairs(4))) == jax.tree.structure(nnx.state(Adapted(), nnx.LoRAParam))
    assert_same(trainer.model.layers[1].kernel, Adapted().layers[1].kernel)


def test_frozen_early_stages_have_no_backward_pass():
    trainer = check(chain(3), mse, pairs(4), trainable=nnx.All(nnx.Param, nnx.PathContains(2)))
    assert [summary.backward_flops > 0 for summary in trainer.plan(pairs(4)).stages] == [False, False, True]


@pytest.mark.promotes
def test_trainable_filters_a_pytree_by_path():
    params = {"body": jnp.ones(2), "head": jnp.ones(2), "name": "net"}
    trainer = Trainer(
        params, lambda p, x: (p["body"] * p["head"] * x).sum(), optax.sgd(1.0), trainable=nnx.PathContains("head")
    )
    trainer.step(np.array([[1.0, 2.0]]))
    assert jax.tree.map(lambda x: np.asarray(x).tolist(), trainer.model) == {
        "body": [1, 1],
        "head": [0, -1],
        "name": "net",
    }


@pytest.mark.thorough
def test_a_model_called_twice_with_shared_batch_norm_and_dropout():
    class Shared(nnx.Module):
        def __init__(self):
            self.net = Noisy(norm=True)

        def __call__(self, x):
            with stage(0):
                x = self.net(x)
            with stage(1):
                return self.net(x)

    check(Shared(), lambda m, b: ((m(b[0]) - m(2 * b[1])) ** 2).mean(), pairs(16), Layout(recompute=True))


@pytest.mark.thorough
def test_stock_recurrent_attention_and_scanned_layers():
    class Stock(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.rnn = nnx.RNN(nnx.GRUCell(4, 4, rngs=rngs), rngs=rngs)
            self.attention = nnx.MultiHeadAttention(
                2, 4, dropout_rate=0.2, deterministic=False, decode=False, rngs=rngs
            )
            self.stack = nnx.split_rngs(splits=2)(
                nnx.vmap(lambda r: nnx.Sequential(nnx.Linear(4, 4, rngs=r), nnx.Dropout(0.2, rngs=r)))
            )(rngs)

        def __call__(self, x):
            with stage(0):
                x = self.attention(self.rnn(x.reshape(-1, 2, 4)))
            with stage(1):
                x = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.stack)
            return x.reshape(-1, 8)

    check(Stock(), mse, pairs(8, 8), Layout(replicas=2, schedule="zero_bubble"), count=4)


def test_a_step_counter_in_the_model_counts_every_replicas_micro_batches():
    class Annealed(nnx.Module):
        def __init__(self):
            self.net, self.calls = chain(2), nnx.Variable(jnp.float32(0))

        def __call__(self, x):
            self.calls[...] += 1
            return self.net(x) / self.calls[...]

    assert check(Annealed(), mse, pairs(8), Layout(replicas=2), count=4).model.calls[...] == 8


def test_values_that_get_no_gradient_do_not_make_nans():
    def loss_fn(model, batch):
        with stage(0):
            h = model.stages[0][0](batch[0])
            root = jnp.sqrt(h * 0)  # its derivative is infinite
            fixed = jax.lax.stop_gradient(h)
        with stage(1):
            rounds = jax.lax.while_loop(lambda x: x < 5, lambda x: x + 1, fixed.sum())  # has no reverse mode
            return (model.stages[1][0](h) * rounds + jax.lax.stop_gradient(root)).mean(), {"root": root.mean()}

    check(chain(2), loss_fn, pairs(4))


def test_a_weight_penalty_does_not_fetch_every_weight_to_the_last_stage():
    def loss_fn(model, batch):
        return mse(model, batch) + 0.1 * sum((w**2).sum() for w in jax.tree.leaves(nnx.state(model, nnx.Param)))

    plan = check(chain(3), loss_fn, pairs(4)).plan(pairs(4))
    assert [summary.layers for summary in plan.stages] == [[f"stages/{s}/0"] for s in range(3)]


def test_weights_prepared_early_do_not_become_messages():
    def loss_fn(model, batch):
        with stage(0):
            transposed = 2 * model.stages[1][0].kernel[...].T
            h = model.stages[0][0](batch[0])
        with stage(1):
            return (h @ transposed).mean()

    assert check(chain(2), loss_fn, pairs(4)).plan(pairs(4)).stages[0].sent_bytes == 2 * 4 * 4


@pytest.mark.thorough
def test_weights_that_no_axis_of_divides_and_that_share_buffers():
    model = Chain([4, 150, 130], [130, 7, 131, 5], [5, 1, 4])
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.adafactor(0.01, min_dim_size_to_factor=2))
    check(model, mse, pairs(8), Layout(device_mapping=[2, 0, 1], replicas=2, shard_optimizer_state=True), optimizer)


def test_keys_are_fresh_the_same_under_any_layout_and_may_cross_a_cut():
    def loss_fn(model, x, key, training):
        assert training is True
        with stage(0):
            key = jax.random.fold_in(key, x[0].astype(int))
        with stage(1):
            return model["w"] * 0 + jax.random.uniform(key)

    def draws(seed=0, **layout):
        trainer = scalar_trainer(loss_fn, micro_batches=4, layout=Layout(**layout), seed=seed)
        return [float(x) for _ in range(2) for x in trainer.step(np.zeros(4))["micro_losses"]]

    first = draws(split=1)
    assert len(set(first + draws(seed=1, split=1))) == 16
    assert draws(replicas=2) == first


def test_metrics_are_means_over_the_batch():
    def loss_fn(model, batch):
        x, y = batch
        with stage(0):
            positive = (x > 0).mean(0)
        metrics = {"positive": positive, "any": (x > 1).any(), "tall": Weighted(y.sum(where=y > 0), (y > 0).sum())}
        return mse(model, batch), metrics

    x, y = batch = pairs(8)
    logs = Trainer(chain(2), loss_fn, SGD, micro_batches=4, reduction="sum", layout=Layout(replicas=2)).step(batch)
    micros = micro_batches_of(batch, 4)
    expected = {
        "any": np.mean([(micro[0] > 1).any() for micro in micros]),
        "grad_norm": 4 * optax.tree.norm(nnx.grad(mse)(chain(2), batch)),
        "loss": mse(chain(2), batch),
        "micro_losses": np.array([mse(chain(2), micro) for micro in micros]),
        "positive": (x > 0).mean(0),
        "tall": y[y > 0].mean(),
    }
    assert_close(logs, expected)


def test_marks_do_nothing_outside_a_trainer():
    def marked(x):
        with stage(3):
            kept = ipujax.checkpoint({"x": jnp.sin(x), "label": "text"})
        return (kept["x"] * len(kept["label"])).sum()

    x = jnp.arange(3.0)
    assert_close(jax.jit(jax.grad(marked))(x), 4 * jnp.cos(x))
    assert marked(x) == (4 * jnp.sin(x)).sum()


def test_a_remat_of_the_whole_module_uses_only_what_it_reads():
    class Rematted(nnx.Module):
        def __init__(self):
            self.layers = nnx.List([nnx.Linear(4, 4, rngs=nnx.Rngs(i)) for i in range(2)])
            self.norms = nnx.List([nnx.BatchNorm(4, rngs=nnx.Rngs(i)) for i in range(2)])

        def __call__(self, x):
            for i in range(2):
                with stage(i):
                    x = nnx.remat(lambda net, x: net.norms[i](jnp.tanh(net.layers[i](x))))(self, x)  # noqa: B023
            return x

    for layout in (Layout(), Layout(split=["layers/1"])):
        stages = check(Rematted(), mse, pairs(16), layout).plan(pairs(16)).stages
        assert [sorted(summary.layers) for summary in stages] == [[f"layers/{i}", f"norms/{i}"] for i in range(2)]


def test_state_that_the_loss_reads_is_exact_on_one_replica_and_warns_on_more():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.SpectralNorm(nnx.Linear(4, 4, rngs=rngs), rngs=rngs), nnx.Linear(4, 4, rngs=rngs))
    trainer = Trainer(model, mse, SGD, micro_batches=2)
    assert_close(trainer.with_layout(Layout(split=["layers/1"])).gradients(pairs(4)), trainer.gradients(pairs(4)))
    assert trainer.autoplan(pairs(4), devices=2).replicas == 1
    with pytest.warns(UserWarning, match="will depend on `replicas`"):
        trainer.with_layout(Layout(replicas=2)).plan(pairs(4))


MAXIMUM_AFTER_A_NORM = """
import jax.numpy as jnp, numpy as np, optax, ipujax, oracle, zoo
from flax import nnx

ipujax.configure(ipus=2)
random, rngs = np.random.default_rng(1), nnx.Rngs(0)
model = nnx.List([nnx.Linear(8, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs), nnx.Linear(32, 8, rngs=rngs)])
model[1].scale[...], model[1].bias[...] = jnp.float32(random.normal([[1], [0]], 0.3, (2, 32)))
batch = np.float32(random.normal(size=(16, 12, 8)))

def loss_fn(model, x):
    x = model[2](model[1](model[0](x)).max(1))
    with ipujax.stage(1):
        return (jnp.tanh(x) ** 2).mean()

eager = [nnx.grad(loss_fn)(nnx.clone(model), half) for half in np.split(batch, 2)]
for layout in ({}, {"device_mapping": [0, 0]}, {"executor": "mpmd"}):
    trainer = ipujax.Trainer(model, loss_fn, optax.sgd(1.0), micro_batches=2, layout=ipujax.Layout(**layout))
    oracle.assert_close(trainer.gradients(batch), optax.tree.scale(0.5, optax.tree.add(*eager)))
print("same")
"""


@pytest.mark.thorough
def test_a_maximum_after_a_norm_sends_its_gradient_to_the_right_element():
    """In a process of its own, since the fault needs the optimizations that these tests turn off."""
    assert run_python("-c", MAXIMUM_AFTER_A_NORM, env=STOCK_COMPILER) == "same\n"


class Quantised(nnx.Module):
    def __init__(self, dtype):
        self.layers = chain(2, marked=False)
        self.codes = nnx.Param(jnp.asarray(np.arange(20).reshape(4, 5) % 4 - 1, dtype))

    def __call__(self, x):
        first, second = (stage[0] for stage in self.layers.stages)
        return second(first(x) @ self.codes[...].astype("f4")[:, 1:])


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        (jnp.int4, Layout()),
        (jnp.int4, Layout(split="codes", executor="mpmd")),
        pytest.param(jnp.int4, Layout(split="codes", executor="spmd", replicas=2), marks=pytest.mark.thorough),
        pytest.param(jnp.float4_e2m1fn, Layout(split="codes", executor="spmd"), marks=pytest.mark.thorough),
    ],
)
def test_a_frozen_array_of_four_bits(dtype, layout, tmp_path):
    trainable = nnx.All(nnx.Param, nnx.PathContains("layers"))
    trainer = check(Quantised(dtype), mse, pairs(4), layout, trainable=trainable)
    before = trainer.evaluate([pairs(4)])
    trainer.save(tmp_path / "saved")
    trainer.fit([pairs(4)], progress=False)
    trainer.restore(tmp_path / "saved")
    assert trainer.evaluate([pairs(4)]) == before
