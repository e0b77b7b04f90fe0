"""Where `split` can cut, and the reason that it gives where it cannot."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import PlainLoop, assert_close
from zoo import executor_of, mse, pairs

import ipujax
from ipujax import Layout, Trainer
from ipujax._planning.memory import summarise_stages

SGD = optax.sgd(0.1)


def layers_of(trainer):
    executor = executor_of(trainer, pairs(4))
    return [stage.layers for stage in summarise_stages(executor.program, executor.pacing.schedule.mapping)]


class AssignsLate(nnx.Module):
    def __init__(self, kind):
        self.kind, self.stat, self.previous = kind, nnx.BatchStat(jnp.ones(4)), nnx.BatchStat(jnp.zeros(4))
        self.layers = nnx.List([nnx.Linear(4, 4, rngs=nnx.Rngs(seed)) for seed in range(4)])

    def __call__(self, first):
        old = 0.9 * self.stat[...]
        new = old + 0.1 * first.mean(0)
        if self.kind == "copied":
            self.previous[...] = 2 * self.stat[...]
        x = first - self.stat[...][None] if self.kind.startswith("read") else first
        for layer in self.layers:
            x = jnp.tanh(layer(x))
        source = x if self.kind in ("from the output", "read and fed back", "copied") else first
        self.stat[...] = jax.lax.stop_gradient(new if self.kind in ("plain", "read") else old + source.max(0))
        return x


@pytest.mark.parametrize("kind", ["plain", "read", "read, and computed late", "from the output"])
def test_running_state_that_is_assigned_late_does_not_prevent_a_cut(kind):
    trainer = Trainer(AssignsLate(kind), mse, SGD, micro_batches=2, layout=Layout(split=2))
    loop = PlainLoop(AssignsLate(kind), mse, SGD, 2)
    assert all(layers_of(trainer))
    assert trainer.step(pairs(4))["loss"] == pytest.approx(loop.step(pairs(4)), rel=1e-5)
    assert_close(trainer.model, loop.model)


@pytest.mark.parametrize("kind", ["read and fed back", "copied"])
def test_running_state_that_leads_from_the_last_layer_to_the_first_is_named(kind):
    with pytest.raises(ValueError, match="running state stat is read before a layer and written after it"):
        layers_of(Trainer(AssignsLate(kind), mse, SGD, layout=Layout(split=2)))


@pytest.mark.parametrize("optimizer", [SGD, None], ids=["training", "no optimizer"])
@pytest.mark.parametrize("path", ["layers/1", "layers/3", "layers/7", "layers/0/2", "layer/2"])
def test_a_path_that_no_weight_has_is_refused_with_near_ones(path, optimizer):
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.relu, nnx.Linear(4, 4, rngs=nnx.Rngs(1)))
    trainer = Trainer(model, mse, optimizer, layout=Layout(split=(path,)))
    with pytest.raises(ValueError, match=r"no weight has that path\. The layers are layers/0, layers/2\.$"):
        trainer.plan(pairs(4))


def test_of_many_layers_the_near_ones_are_listed():
    weights = {f"block{i}": {"w": jnp.ones(())} for i in range(40)} | {"head": {"w": jnp.ones(())}}
    with pytest.raises(ValueError, match=r"The layers are .*head, \.\.\."):
        layers_of(Trainer(weights, lambda m, _: m["head"]["w"], SGD, layout=Layout(split="haed")))


def layer(x, weights):
    w, b = weights
    return jnp.tanh(x @ w + b[None]), None


SCANS = {
    "reversed": lambda m, x: jax.lax.scan(layer, x, (m["w"][::-1], m["b"])),
    "checkpoints": lambda m, x: ipujax.scan(layer, x, (m["w"], m["b"]), checkpoints=1),
    "recurrent": lambda m, x: jax.lax.scan(lambda x, b: layer(x, (m["w"].sum(0), b)), x, m["b"]),
    "closed over": lambda m, x: jax.lax.scan(lambda x, i: layer(x, (m["w"][i], m["b"][i])), x, jnp.arange(4)),
}


def scanning(kind, split):
    random = np.random.default_rng(0)
    weights = {"w": random.normal(size=(4, 4, 4)).astype("f4"), "b": random.normal(size=(4, 4)).astype("f4")}

    def loss_fn(model, batch):
        return mse(lambda x: SCANS[kind](model, x)[0], batch)

    return Trainer(weights, loss_fn, SGD, layout=Layout(split=split)), weights, loss_fn


def test_a_scan_is_cut_by_one_stack_although_another_is_reversed():
    trainer, weights, loss_fn = scanning("reversed", "b/2")
    assert [[name for name in own if name != "w"] for own in layers_of(trainer)] == [["b[0:2]"], ["b[2:4]"]]
    assert_close(trainer.gradients(pairs(4)), jax.grad(loss_fn)(weights, pairs(4)))


@pytest.mark.parametrize(
    ("kind", "split", "reason"),
    [
        ("reversed", "w/2", "a reversal.*pass reverse=True"),
        ("checkpoints", "b/2", "with checkpoints runs in segments.*checkpoints=0"),
        ("checkpoints", 2, "with checkpoints runs in segments.*checkpoints=0"),
        ("recurrent", "b/2", "counts as one recurrent layer"),
        ("closed over", "b/2", "as one of its xs"),
    ],
)
def test_a_scan_that_cannot_be_cut_gets_the_true_reason(kind, split, reason):
    with pytest.raises(ValueError, match=reason):
        layers_of(scanning(kind, split)[0])
