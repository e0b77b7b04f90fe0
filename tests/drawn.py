"""Seeded random models under random layouts, and their comparison with the plain loop."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import PlainLoop, assert_close
from zoo import EXECUTORS, SCHEDULES, random_schedule

import ipujax
from ipujax import Layout, Trainer, Weighted

KINDS = ("dense", "dropout", "skip", "empty", "tied", "gate", "norm", "checkpoint", "lstm", "remat", "conv")
KINDS += ("ref", "clipped", "branch", "while", "callback", "custom jvp", "stack")
WIDTH = 6


@jax.custom_vjp
def clip_gradient(x):
    """To a share of the gradient's own size, since the plain loop differentiates a Weighted loss's total."""
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -abs(g).mean(), abs(g).mean()),))


class Drawn(nnx.Module):
    def __init__(self, random, stages, batch_norm):
        rngs = nnx.Rngs(int(random.integers(1000)))
        linear = partial(
            nnx.Linear,
            kernel_init=lambda _, shape, dtype: jax.device_put(random.normal(0, 0.4, shape).astype(dtype)),
            rngs=rngs,
        )
        self.kinds = tuple(tuple(map(str, random.choice(KINDS, random.integers(1, 3)))) for _ in range(stages))
        self.shared = linear(WIDTH, WIDTH)
        self.stack = nnx.Param(jax.device_put(random.normal(0, 0.4, (2 * stages, WIDTH, WIDTH)).astype("f4")))
        self.unused = linear(3, 5)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.layers = nnx.List(
            [self._layer(kind, random, rngs, linear, batch_norm) for own in self.kinds for kind in own]
        )

    @staticmethod
    def _layer(kind, random, rngs, linear, batch_norm):
        if kind == "norm":
            return (nnx.BatchNorm if batch_norm else nnx.LayerNorm)(WIDTH, rngs=rngs)
        if kind == "lstm":
            return ipujax.nn.LSTM(2, WIDTH, dropout=0.2, checkpoints=1, rngs=rngs)
        if kind == "conv":
            return nnx.Conv(2, 2, (2,), rngs=rngs)
        hidden = int(random.integers(1, 12))
        return nnx.Sequential(linear(WIDTH, hidden), jnp.tanh, linear(hidden, WIDTH))

    def __call__(self, x):
        layers = iter(self.layers)
        clipped = clip_gradient(self.shared.kernel[...])
        with ipujax.stage(0):
            x = self.shared(x)
            early = {"value": x, "sign": x > 0, "largest": x.argmax(-1), "ref": jax.new_ref(x), "clipped": clipped}
        for index, kinds in enumerate(self.kinds):
            with ipujax.stage(index):
                for kind in kinds:
                    x = self._apply(kind, next(layers), x, early, self.stack[2 * index : 2 * index + 2])
        return x

    def _apply(self, kind, layer, x, early, stack):
        def through_ref():
            early["ref"][0] += x[1]
            return jnp.tanh(layer(early["ref"][...]) + x)

        def halved_until_small():
            return jax.lax.while_loop(lambda y: abs(y).max() > 0.5, lambda y: y / 2, jax.lax.stop_gradient(x))

        return {
            "dense": lambda: layer(x),
            "dropout": lambda: layer(self.dropout(x)),
            "skip": lambda: layer(x) + early["value"],
            "empty": lambda: x,
            "tied": lambda: jnp.tanh(x @ self.shared.kernel[...].T),
            "gate": lambda: jnp.where(early["sign"], x, -x) + jax.nn.one_hot(early["largest"], WIDTH),
            "norm": lambda: layer(jnp.sin(x) + early["value"]),
            "checkpoint": lambda: jnp.tanh(ipujax.checkpoint(layer(self.dropout(x)))),
            "lstm": lambda: layer(x.reshape(-1, 3, 2)),
            "remat": lambda: nnx.remat(lambda layer, dropout, x: dropout(layer(x)))(layer, self.dropout, x),
            "conv": lambda: layer(x.reshape(-1, 3, 2)).reshape(x.shape),
            "ref": through_ref,
            "clipped": lambda: jnp.tanh(x @ early["clipped"]),
            "branch": lambda: jax.lax.cond(x.sum() > 0, jnp.sin, jnp.tanh, layer(x)),
            "while": lambda: layer(x) + halved_until_small(),
            "callback": lambda: layer(x) + jax.pure_callback(np.cos, x, jax.lax.stop_gradient(x)),
            "custom jvp": lambda: jax.nn.softplus(layer(x)) + jax.nn.relu(x),
            "stack": lambda: jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0],
        }[kind]()


def mean_loss(model, batch):
    return ((model(batch["x"]) - batch["y"]) ** 2).mean()


def masked_loss(model, batch):
    errors = (model(batch["x"]) - batch["y"]) ** 2
    return Weighted(errors.sum(where=batch["mask"]), batch["mask"].sum())


def draw_mapping(random, stages, devices):
    shape = random.choice(["line", "any", "round", "v"]) if stages <= devices else random.choice(["any", "round", "v"])
    half = list(range(min(-(-stages // 2), devices)))
    return {
        "line": random.permutation(stages).tolist(),
        "any": random.integers(min(stages, devices), size=stages).tolist(),
        "round": (half * stages)[:stages],
        "v": ((half + half[::-1]) * stages)[:stages],
    }[shape]


def draw(seed, devices=8):
    """The arguments of a `Trainer` whose layout needs at most so many devices, and three batches."""
    random = np.random.default_rng(seed)
    replicas, stages = min(int(random.choice([1, 1, 2, 3])), devices), int(random.integers(1, 6))
    # Only BatchNorm needs the forward tasks in order.
    schedules = [*SCHEDULES, *(random_schedule(seed, splits, replicas == 1) for splits in (False, True))]
    layout = Layout(
        executor=EXECUTORS[seed % 2],
        replicas=replicas,
        schedule=schedules[(seed + seed // len(schedules)) % len(schedules)],  # each meets both executors
        device_mapping=draw_mapping(random, stages, devices // replicas),
        recompute=bool(random.integers(2)),
        shard_optimizer_state=bool(random.integers(2)),
        offload=["optimizer"] * int(random.integers(2)),
    )
    later = np.random.default_rng([seed, 1])
    if later.random() < 0.3:
        layout = replace(layout, recompute="layers")
    if layout.executor == "mpmd":
        streamed = tuple(name for name in ("weights", "stash") if later.random() < 0.4)
        layout = replace(layout, shard_weights=later.random() < 0.5, offload=(*layout.offload, *streamed))
    count = replicas * int(random.integers(1, 7))
    reduction = str(random.choice(["running_mean", "mean", "sum"]))
    loss_fn = masked_loss if reduction != "sum" and random.integers(2) else mean_loss
    model = Drawn(random, stages, batch_norm=replicas == 1)
    optimizer = [
        optax.sgd(0.01, momentum=0.9),
        optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.01, eps=1e-3)),
        optax.lamb(0.01, eps=1e-3),
    ][random.integers(3)]
    batches = []
    for _ in range(3):
        x, y = random.normal(size=(2, 5 * count, WIDTH)).astype("f4")
        batches.append({"x": x, "y": y, "mask": random.random(x.shape) < random.random((len(x), 1))})
    return (model, loss_fn, optimizer), {"micro_batches": count, "reduction": reduction}, layout, batches


def check_random_layout(seed, devices=8):
    arguments, options, layout, batches = draw(seed, devices)
    trainer, loop = Trainer(*arguments, **options, layout=layout), PlainLoop(*arguments, **options)
    for update, batch in enumerate(batches):
        if update == 1:
            assert_close(trainer.gradients(batch), loop.gradients(batch)[0], atol=1e-5)
        assert trainer.step(batch)["loss"] == pytest.approx(loop.step(batch), rel=1e-5)
    assert_close(trainer.model, loop.model)
    assert_close(trainer.optimizer_state, loop.state, atol=1e-5)
    return layout
