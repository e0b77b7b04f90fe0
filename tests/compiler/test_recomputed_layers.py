"""`recompute="layers"`, and what a plan says of long sequences."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from oracle import PlainLoop, assert_close
from zoo import EXECUTORS, STACKED, Block, Noisy, Scanned, executor_of, mse, pairs

import ipujax
from ipujax import Layout, Trainer
from ipujax._compiler.partitioning.stretches import _layers_by_name


class Blocks(nnx.Module):
    def __init__(self, count, hidden=6, **options):
        rngs = nnx.Rngs(0)
        self.blocks = nnx.List([Block(rngs, hidden=hidden, **options) for _ in range(count)])

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    "make",
    [
        lambda: Scanned(4, dropout=0.3, norm=True),
        pytest.param(lambda: Blocks(4, dropout=0.3, norm=True), marks=pytest.mark.thorough),
        pytest.param(lambda: Noisy(norm=True), marks=pytest.mark.thorough),
    ],
)
def test_the_weights_are_the_plain_loops(make, executor):
    arguments, layout = (make(), mse, optax.sgd(0.1)), Layout(split=2, recompute="layers", executor=executor)
    trainer, loop = Trainer(*arguments, micro_batches=2, layout=layout), PlainLoop(*arguments, 2)
    for seed in range(2):
        assert trainer.step(pairs(8, seed=seed))["loss"] == pytest.approx(loop.step(pairs(8, seed=seed)), rel=1e-5)
    assert_close(trainer.model, loop.model)


def test_an_effect_happens_once():
    heard = []

    def loss_fn(model, batch):
        hidden = model.blocks[0](batch[0])
        jax.debug.callback(heard.append, hidden)
        return (model.blocks[1](hidden) ** 2).mean()

    Trainer(Blocks(2), loss_fn, optax.sgd(0.1), micro_batches=2, layout=Layout(recompute="layers")).step(pairs(4))
    jax.effects_barrier()
    assert len(heard) == 2


@pytest.mark.parametrize(
    "make",
    [lambda: Blocks(6, 64), lambda: Scanned(6, hidden=64)],
    ids=["list", "scan"],
)
def test_only_each_layers_input_is_stashed(make):
    def loss_fn(model, batch):
        with ipujax.stage(0):
            output = model(batch[0])
        with ipujax.stage(1):
            return (output**2).mean()

    layout, batch = Layout(recompute="layers", executor="mpmd"), pairs(128)
    executor = executor_of(Trainer(nnx.eval_shape(make), loss_fn, optax.sgd(0.1), layout=layout), batch)
    inputs = executor.link_bytes()[("F", 0), ("B", 0)] / batch[0].nbytes
    assert inputs == (7 if isinstance(make(), Scanned) else 5)  # the first reads the batch again


@pytest.mark.parametrize(
    ("names", "layers"),
    [
        ("embed/table blocks/0/fc1/w blocks/0/fc2/w blocks/1/fc1/w blocks/1/fc2/w", "embed blocks/0/ blocks/1/"),
        ("h.0.mlp.experts.0.w h.0.mlp.experts.1.w h.1.mlp.experts.0.w h.1.mlp.experts.1.w ln.w", "h.0. h.1. ln"),
        ("Block_0/Dense_0/w Block_0/Dense_1/w Block_1/Dense_0/w Block_1/Dense_1/w", "Block_0/ Block_1/"),
        ("net/0/table net/1/0/a/w net/1/0/b/w net/1/1/a/w net/1/1/b/w gain", "net/0 net/1/0/ net/1/1/ gain"),
        ("tower1/0/a/w tower1/1/a/w tower2/0/a/w tower2/1/a/w", "tower1/0/ tower1/1/ tower2/0/ tower2/1/"),
    ],
)
def test_a_layer_is_the_outermost_repeated_block(names, layers):
    assert list(dict.fromkeys(_layers_by_name(names.split()).values())) == layers.split()


def test_an_embedding_needs_no_second_table_for_its_gradient():
    def peak(recompute):
        model = nnx.eval_shape(lambda: nnx.Sequential(nnx.Embed(50_000, 4, rngs=nnx.Rngs(0)), Blocks(2)))
        layout = Layout(recompute=recompute, executor="mpmd")
        trainer = Trainer(model, lambda m, ids: m(ids).mean(), optax.sgd(0.1), micro_batches=2, layout=layout)
        return trainer.plan(np.zeros(4, "i4")).peak_bytes

    assert peak("layers") < 1.01 * peak(False)


def test_other_words_are_refused():
    with pytest.raises(TypeError, match="recompute must be True or False, or 'layers'; got 'layer'"):
        Layout(recompute="layer")


class Attending(nnx.Module):
    def __init__(self, attend, rngs):
        self.norm = nnx.LayerNorm(32, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 32, attention_fn=attend, decode=False, keep_rngs=False, rngs=rngs)
        self.mlp = nnx.Linear(32, 32, rngs=rngs)

    def __call__(self, x):
        x = x + self.attention(self.norm(x))
        return x + jnp.tanh(self.mlp(x))


@pytest.mark.thorough
@pytest.mark.promotes
def test_at_4096_tokens_the_plan_names_attention_and_both_remedies_help():
    def memory(recompute, attend=nnx.dot_product_attention):
        def make():
            return nnx.vmap(lambda key: Attending(attend, nnx.Rngs(key)), transform_metadata=STACKED)(
                jax.random.split(jax.random.key(0), 4)
            )

        def loss_fn(blocks, x):
            through = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry, transform_metadata=STACKED)
            return (through(x, blocks) ** 2).mean()

        trainer = Trainer(nnx.eval_shape(make), loss_fn, optax.sgd(0.1), layout=Layout(recompute=recompute))
        return trainer.plan(np.zeros((1, 4096, 32), "f4")).memory

    whole, by_layer = memory(True), memory("layers")
    for each in (whole, by_layer):
        largest = next(iter(each._details.activations))
        assert largest.shape.count("4096") == 2
        assert largest.layer.startswith("attention/")
        assert largest.line.endswith("(Attending.__call__)")
    assert by_layer.device_bytes < 0.5 * whole.device_bytes
    blockwise = memory(True, lambda q, k, v, **_: ipujax.nn.attention(q, k, v))
    assert blockwise.device_bytes < 0.1 * whole.device_bytes
