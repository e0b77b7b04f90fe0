"""What `autoplan` reaches for as the budget shrinks, and what it says when nothing is left."""

import re

import jax
import optax
import pytest
from flax import nnx
from zoo import EXECUTORS, chain, mse, pairs

from ipujax import Layout, Trainer

MIB = 2**20
BATCH = pairs(8, 512)
pytestmark = pytest.mark.thorough


def eight_layers(**layout):
    """They have 8 MiB of weights."""
    model = nnx.eval_shape(lambda: chain(8, 512, marked=False))
    return Trainer(model, mse, optax.adam(0.01), micro_batches=4, layout=Layout(**layout))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_sharded_optimizer_state_keeps_its_saving(executor):
    memory = eight_layers(replicas=2, shard_optimizer_state=True, executor=executor).plan(BATCH).memory
    assert 24 * MIB < memory.device_bytes < 26.5 * MIB


@pytest.mark.parametrize(
    ("given", "mebibytes", "offload"),
    [
        ({}, 24, ("optimizer",)),
        ({"executor": "spmd"}, 24, ("optimizer",)),
        ({"offload": "optimizer"}, 9, ("optimizer", "weights")),
    ],
    ids=str,
)
def test_it_offloads_no_more_than_it_must(given, mebibytes, offload):
    trainer = eight_layers(**given)
    layout = trainer.autoplan(BATCH, devices=1, budget=mebibytes * MIB, show=False)
    assert layout.offload == offload
    assert (layout.schedule == "phased") == (len(layout.device_mapping) > 1) == ("weights" in offload)
    assert trainer.with_layout(layout).plan(BATCH).memory.device_bytes <= mebibytes * MIB


def test_it_recomputes_by_layer_before_it_offloads():
    batch = pairs(4096, 64)

    def wide(model, batch):
        x = batch[0]
        for [layer] in model.stages:
            x = (layer(x)[..., None] * x[:, None, :8]).max(-1)
        return x.mean()

    trainer = Trainer(nnx.eval_shape(lambda: chain(12, 64, marked=False)), wide, optax.sgd(0.1))
    need = trainer.with_layout(Layout(recompute="layers", executor="mpmd")).plan(batch).memory.device_bytes
    layout = trainer.autoplan(batch, devices=1, budget=need, show=False)
    assert (layout.recompute, layout.offload) == ("layers", ())


@pytest.mark.parametrize(("given", "mebibytes"), [({"offload": "optimizer", "executor": "spmd"}, 7), ({}, 2)], ids=str)
def test_a_refusal_names_a_budget_that_is_enough_and_no_option_that_it_has_tried(given, mebibytes):
    trainer = eight_layers(**given)
    with pytest.raises(ValueError, match=r"No layout on 1 device\(s\) fits") as refusal:
        trainer.autoplan(BATCH, devices=1, budget=mebibytes * MIB, show=False)
    words = str(refusal.value)
    assert "at least" not in words
    assert "Layout(offload" not in words
    assert ("executor='auto'" if given else "an optimizer with less state") in words
    assert given or "micro-batches" not in words  # the optimizer's work is the same for any
    need = int(re.search(r"\(([\d,]+) bytes\)", words)[1].replace(",", ""))
    layout = trainer.autoplan(BATCH, devices=1, budget=need, show=False)
    assert trainer.with_layout(layout).plan(BATCH).memory.device_bytes == need


@pytest.mark.parametrize(
    ("layout", "advised", "not_advised"),
    [
        ({"offload": "optimizer"}, r"offload=\('optimizer', 'weights'\)", "more stages"),
        ({"offload": "optimizer", "executor": "spmd"}, "split the model", "offload"),
        ({"offload": ("optimizer", "weights")}, "give each device more stages", "offload"),
    ],
    ids=str,
)
def test_a_layout_that_is_over_budget_is_advised_only_what_it_lacks(layout, advised, not_advised):
    trainer = Trainer(chain(1, 512), mse, optax.adam(0.01), micro_batches=4, layout=Layout(budget=MIB, **layout))
    with pytest.raises(ValueError, match=advised) as refusal:
        trainer.step(BATCH)
    assert not_advised not in str(refusal.value)


def test_a_line_search_is_not_advised_to_stream():
    trainer = Trainer(chain(2, 512), mse, optax.lbfgs(), layout=Layout(budget=MIB, offload="optimizer"))
    with pytest.raises(ValueError, match="does not fit") as refusal:
        trainer.step(BATCH)
    assert not re.search("offload|mpmd", str(refusal.value))


def test_it_passes_over_layouts_that_the_model_cannot_have():
    def loss_fn(model, batch):
        jax.debug.callback(lambda: None, ordered=True)
        return mse(model, batch)

    trainer = Trainer(nnx.eval_shape(lambda: chain(4, 512, marked=False)), loss_fn, optax.sgd(0.1), micro_batches=2)
    layout = trainer.autoplan(BATCH, devices=2, budget=3.5 * MIB, show=False)
    assert (layout.replicas, layout.stage_mesh, layout.offload) == (1, None, ("weights",))
