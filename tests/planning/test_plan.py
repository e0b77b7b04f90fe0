import re
from dataclasses import replace
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from zoo import EXECUTORS, Chain, chain, executor_of, mse, pairs

import ipujax
from experiments import ema_regression, fashion_cnn, imdb, lstm_split, transformer
from ipujax import Layout, Trainer, models
from ipujax._runtime.executable import Executable
from ipujax._runtime.spmd.executor import to_devices
from ipujax._training.batch import as_batch

SGD = optax.sgd(0.1)


def test_the_stage_summary_counts_what_a_hand_would():
    plan = Trainer(Chain([4, 8, 6], [6, 2]), mse, SGD, micro_batches=2).plan(pairs(6, out=2))
    first, second = plan.stages
    assert (plan.stages.rows, first.layers, second.device) == (3, ["stages/0/0", "stages/0/1"], 1)
    assert (first.parameters, sum(first.weights.values()), first.sent_bytes) == (94, 4 * 94, 4 * 3 * 6)
    assert (first.forward_flops, first.backward_flops) == (2 * 3 * (32 + 48), 2 * 3 * (32 + 2 * 48))


def test_flops_go_through_scans_and_convolutions_and_a_split_backward_adds_up():
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Conv(2, 4, (3,), feature_group_count=2, rngs=rngs),
        ipujax.nn.LSTM(4, 3, rngs=rngs),
        nnx.Linear(3, 2, rngs=rngs),
    )
    whole, split = (
        Trainer(
            nnx.Sequential(*layers),
            lambda m, x: m(x).sum(),
            SGD,
            layout=Layout(split=["layers/1", "layers/2"], schedule=name),
        )
        .plan(np.ones((5, 7, 2)))
        .stages
        for name in ("1f1b", "zero_bubble")
    )
    assert [s.forward_flops for s in whole] == [2 * 35 * 4 * 3, 2 * 35 * 7 * 12, 2 * 5 * 6]
    assert [s.backward_flops + s.weight_gradient_flops for s in split] == [s.backward_flops for s in whole]
    # The LSTM's is inside its scan, which stays whole.
    assert [s.weight_gradient_flops for s in split] == [whole[0].forward_flops, 0, whole[2].forward_flops]


def reference(name):
    rngs, ids = nnx.Rngs(0), np.ones((8, 6), "i4")
    return {
        "lstm_split": lambda: (
            models.SplitLSTM(rngs=rngs),
            lstm_split.loss_fn,
            (np.ones((8, 32, 512)), np.ones((8, 32))),
        ),
        "imdb": lambda: (models.SentimentLSTM(rngs=rngs), imdb.loss_fn, (ids, ids[:, 0])),
        "fashion_cnn": lambda: (
            models.FashionCNN(rngs=rngs),
            fashion_cnn.loss_fn,
            (np.ones((8, 28, 28), "u1"), ids[:, 0]),
        ),
        "ema_regression": lambda: (models.TwinLinear(), ema_regression.loss_fn, np.ones((8, 512))),
        "transformer": lambda: (models.Transformer(500, 5, features=32, layers=2, rngs=rngs), transformer.loss_fn, ids),
    }[name]()


def carried_bytes(program):
    """The bytes that the traced loop over ticks carries."""

    def find(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive.name == "shard_map":
                return [e for e in equation.params["jaxpr"].eqns if e.primitive.name == "scan"][-1]

    loop = find(program.trace_update().traced.jaxpr)
    return sum(var.aval.size * var.aval.dtype.itemsize for var in loop.outvars)


@pytest.mark.parametrize(
    "name",
    [
        "ema_regression",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("lstm_split", "imdb", "fashion_cnn", "transformer")),
    ],
)
@pytest.mark.parametrize(
    "layout",
    [
        Layout(split=1),
        Layout(split=2, replicas=2, shard_optimizer_state=True, offload="ema"),
        Layout(split=2, schedule="zero_bubble", recompute=True),
    ],
    ids=["one", "sharded", "zero_bubble"],
)
def test_counted_buffers_are_the_real_ones_and_scratch_is_not_negative(name, layout):
    model, loss_fn, batch = reference(name)
    layout = replace(layout, executor="spmd")
    trainer = Trainer(model, loss_fn, optax.adam(1e-3), micro_batches=4, ema=0.9, layout=layout)
    memory, program = trainer.plan(batch).memory, executor_of(trainer, batch)
    counted, state = memory.per_device, trainer._store.assembled(program.storage)

    def held(tree):
        return sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(tree))

    gather = jax.shard_map(
        program.pipeline.weights.gather,
        mesh=program.mesh,
        in_specs=([w.sharding.spec for w in state.weights],),
        out_specs=jax.P(),
        check_vma=False,
    )
    working = held(jax.jit(gather)(state.weights)) if layout.split > 1 else 0
    assert counted["weights"] == held(state.weights) + working
    assert counted["optimizer"] == held(state.optimizer)
    assert counted["ema"] + memory.offloaded == held(state.ema)
    assert counted["batch"] == held(jax.device_put(to_devices([as_batch(batch).leaves], program.batch_shapes())))
    losses_and_counts = carried_bytes(program) - counted["gradients"] - counted["stash"] - counted["messages"]
    assert 0 <= losses_and_counts <= 4 * (4 * 4 + 8)
    assert counted["scratch"] >= 0
    assert sum(counted.values()) + memory.offloaded == memory.peak_bytes


def test_a_model_too_big_to_allocate():
    model = nnx.eval_shape(lambda: chain(8, 2**15))
    trainer = Trainer(model, mse, optax.adam(1.0), micro_batches=8, layout=Layout(budget="GC200"))
    memory = trainer.plan((jax.ShapeDtypeStruct((8, 2**15), "f4"),) * 2).memory
    assert memory.per_device["optimizer"] == pytest.approx(2 * 4 * 2**30, rel=1e-3)
    assert (memory.fits, memory.budget) == (False, 940_572_672)
    assert "does not fit" in str(memory)


def test_a_layout_over_budget_is_refused_with_the_stage_the_bytes_and_a_remedy(monkeypatch):
    trainer = Trainer(Chain([4, 8], [8, 1000, 1000]), mse, SGD, micro_batches=2, layout=Layout(budget=1_000_000))
    monkeypatch.setattr(Executable, "compile", lambda *_: pytest.fail("compiled"))
    with pytest.raises(ValueError, match=r"at least .* MiB.*1,000,000 bytes.*stage 1 \(weights 3.9 MiB.*split=n"):
        trainer.fit([pairs(2, out=1000)])
    assert trainer.updates == 0


@pytest.mark.thorough
@pytest.mark.parametrize("executor", EXECUTORS)
def test_the_budget_holds_the_compiled_total_and_its_remedy_helps(executor):
    batch, layout = pairs(4096, 16), Layout(schedule="gpipe", executor=executor)
    trainer = Trainer(Chain([16] * 5, [16] * 5), mse, SGD, micro_batches=16, layout=layout)
    need = trainer.plan(batch).peak_bytes
    with pytest.raises(ValueError, match=r"mostly filled by stash.*recompute=True"):
        trainer.with_layout(replace(layout, budget=need - 1)).step(batch)
    smaller = trainer.with_layout(replace(layout, budget=need - 1, recompute=True))
    assert np.isfinite(smaller.step(batch)["loss"])
    if executor == "mpmd":  # its batches wait on the host
        assert len(smaller.fit([batch] * 8, updates_per_execution=8).per_update["loss"]) == 8
        return
    with pytest.raises(ValueError, match="lower updates_per_execution"):
        smaller.fit([batch] * 8, updates_per_execution=8)


@pytest.mark.promotes
def test_names_stay_plain_text_everywhere(tmp_path):
    name = "<b>$x_$&[red]"
    plan = Trainer({name: jnp.ones(2)}, lambda p, x: (p[name] * x).sum(), SGD).plan(np.ones((1, 2)))
    assert name in str(plan)
    assert str(plan).split()[-2:] == ["Executor", plan.executor]
    assert name in "".join(ElementTree.fromstring(f"<p>{plan.stages._repr_html_()}</p>").itertext())
    assert "<img" in plan._repr_html_()
    for part, file in ((plan, "a.png"), (plan.stages, "b.svg"), (plan.memory, "c.png"), (plan.timeline, "d.svg")):
        part.save(tmp_path / file)
        assert re.match(rb"\x89PNG" if file.endswith("png") else rb"<\?xml", (tmp_path / file).read_bytes())
    with pytest.raises(ValueError, match=r"\.png or \.svg"):
        plan.save(tmp_path / "plan")


def test_the_text_timeline_shows_every_task_in_place():
    lines = str(Layout(schedule="gpipe").timeline(stages=2, micro_batches=2)).splitlines()
    assert [line.split()[-1] for line in lines[2:4]] == ["F0-F1-.........B0----B1----", "...F0-F1-B0----B1----......"]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint], ids=["plain", "jit", "remat"])
def test_an_array_that_the_loss_closes_over_is_counted(executor, wrap):
    teacher = np.random.default_rng(0).normal(size=(1024, 1024)).astype("f4")
    target, batch = wrap(lambda x: (x @ teacher)[:, :4]), np.ones((2, 1024))
    layout = Layout(budget=2**20, executor=executor)
    trainer = Trainer(Chain([1024, 4]), lambda m, x: mse(m, (x, target(x))), SGD, micro_batches=2, layout=layout)
    memory = trainer.plan(batch).memory
    assert (memory.per_device["constants"], memory.fits) == (teacher.nbytes, False)
    assert teacher.nbytes < memory.peak_bytes < 2.1 * teacher.nbytes
    with pytest.raises(ValueError, match=r"constants.*leave them out of trainable"):
        trainer.step(batch)


@pytest.mark.thorough
@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("split", [1, 2])
def test_a_stages_activations_fit_in_what_its_device_holds(executor, split):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(layer for _ in range(16) for layer in (nnx.Linear(64, 64, rngs=rngs), jax.nn.gelu)))
    trainer = Trainer(model, mse, SGD, micro_batches=2, layout=Layout(split=split, executor=executor))
    plan = trainer.plan(pairs(1024, 64))
    for stage, needs, uses in zip(plan.stages, plan.memory.per_stage, plan.memory._uses, strict=True):
        assert 0 < stage.activation_bytes == needs["activations"] <= uses["stash"] + uses["scratch"]


def test_the_largest_activation_is_listed_with_its_shape_layer_and_line():
    memory = Trainer(Chain([4, 8, 300], [300, 2]), mse, SGD, micro_batches=2).plan(pairs(6, out=2)).memory
    first = str(memory).partition("Largest activations\n")[2].splitlines()[2]
    assert re.search(r"3.5 KiB +float32\[3, 300\] +0 +stages/0/1 +zoo\.py:\d+", first)


@pytest.mark.parametrize(("schedule", "most"), [("gpipe", 8), ("1f1b", 2)])
def test_the_memory_chart_shows_the_budget_and_a_hill_or_a_plateau(schedule, most):
    layout = Layout(schedule=schedule, recompute=True, executor="mpmd", budget=20_000)
    memory = Trainer(chain(3, 16), mse, SGD, micro_batches=8, layout=layout).plan(pairs(128, 16)).memory
    bars, course = memory.figure().axes
    assert (bars.get_xlabel(), course.get_ylabel()) == ("KiB", "KiB")
    assert bars.lines[0].get_xdata()[0] == 20_000 / 1024
    widths = [sum(bar.get_width() for bar in own) * 1024 for own in zip(*bars.containers, strict=True)]
    assert widths == pytest.approx(memory.device_peaks)
    live = course.lines[1].get_ydata()  # each input of the middle stage is 1 KiB, and so is each gradient
    assert (live[0], live[-1]) == (0, 0)
    assert most <= max(live) <= most + 2


def test_the_live_bytes_under_a_stage_mesh_are_one_devices():
    layout = Layout(schedule="gpipe", stage_mesh={"model": 2})
    memory = Trainer(chain(2, 256), mse, SGD, micro_batches=8, layout=layout).plan(pairs(1024, 256)).memory
    course = memory.figure().axes[1]
    peaks = [max(line.get_ydata()) * {"KiB": 2**10, "MiB": 2**20}[course.get_ylabel()] for line in course.lines]
    assert peaks == pytest.approx([uses["stash"] + uses["messages"] for uses in memory._uses], rel=0.3)


def test_a_timeline_that_is_ideal_is_drawn_once():
    panels = [
        len(Layout(schedule="1f1b", executor=e).timeline(stages=4, micro_batches=8).figure().axes) for e in EXECUTORS
    ]
    assert panels == [2, 1]


def test_a_plan_counts_the_devices_of_a_stage_mesh():
    layout = Layout(split=2, stage_mesh={"expert": 2})
    plan = Trainer(chain(2), mse, optax.sgd(0.1), layout=layout).plan(pairs(4))
    for shown in (plan, layout.timeline(micro_batches=1)):
        assert "2 stage(s) on 4 device(s) in 2 stage mesh(es) of {'expert': 2}" in str(shown)


class TiedHead(nnx.Module):
    def __init__(self, whole_module):
        rngs = nnx.Rngs(0)
        self.wte, self.middle = nnx.Embed(8, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
        self.lm_head = self.wte if whole_module else nnx.Embed(8, 4, rngs=rngs)
        self.lm_head.embedding = self.wte.embedding

    def __call__(self, ids):
        return self.lm_head.attend(self.middle(self.wte(ids)))


@pytest.mark.parametrize("whole_module", [False, True])
def test_a_tied_weight_has_the_name_under_which_each_stage_uses_it(whole_module):
    def loss_fn(model, ids):
        return model(ids).mean() + sum((w**2).sum() for w in jax.tree.leaves(nnx.state(model)))

    model = nnx.eval_shape(lambda: TiedHead(whole_module))
    plan = Trainer(model, loss_fn, optax.sgd(0.1), layout=Layout(split="middle")).plan(np.arange(4))
    assert [stage.layers for stage in plan.stages] == [["wte"], ["middle", "lm_head"]]
