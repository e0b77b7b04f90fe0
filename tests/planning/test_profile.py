"""A profile finds where the time goes, and changes nothing."""

import gzip
import json
import re
import time
from collections import Counter
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from job import everything, make_trainer
from oracle import assert_same
from zoo import EXECUTORS, Scanned, chain, executor_of, just_w, mse, pairs, scalar_trainer

import ipujax
from ipujax import Layout, Trainer, stage
from ipujax._planning.memory import summarise_stages
from ipujax._planning.plan import predicted_costs
from ipujax._planning.profiling.advice import finding
from ipujax._planning.profiling.recomputation import repeated_shares, with_recomputation
from ipujax._planning.profiling.updates import TimedUpdate, observed_bars
from ipujax._planning.reports.bars import Activity, Bar, bars_of
from ipujax._planning.reports.profile import Measured
from ipujax._runtime.stopwatch import Lap
from ipujax._training.batch import as_batch
from ipujax.schedules._lookup import make_schedule
from ipujax.schedules._tasks import Job

NAP = 0.2
SGD = optax.sgd(0.1)


def napping(x):
    """Slow in the forward pass, with no arithmetic that a cost model could see."""
    zero = jax.ShapeDtypeStruct((), x.dtype)
    return x + jax.pure_callback(lambda _: time.sleep(NAP) or np.float32(0), zero, jax.lax.stop_gradient(x))


def slow_in_the_middle(weights, x):
    for index, weight in enumerate(weights):
        with stage(index):
            x = napping(x @ weight) if index == 1 else x @ weight
    return x.sum()


def events_of(profile, folder, process=1):
    profile.save(folder / "trace.json")
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return [event for event in events if event["ph"] == "X" and event["pid"] == process]


@pytest.mark.thorough
@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_stage_that_is_slow_without_a_matmul_is_found(executor):
    weights = [np.ones(shape, "f4") for shape in ((64, 4), (4, 4), (4, 64))]
    trainer = Trainer(weights, slow_in_the_middle, SGD, micro_batches=2, layout=Layout(executor=executor))
    batch = np.ones((2, 64))
    assert np.argmin([stage.flops for stage in trainer.plan(batch).stages]) == 1
    profile = trainer.profile(batch)
    assert np.argmax(profile.stage_seconds) == 1
    assert profile.seconds >= max(2 * NAP, *profile.stage_seconds)
    assert re.match(r"The slowest stage is stage 1 .* idle for \d+% .* most likely to help", profile.finding)
    assert "move other work out of stage 1 by hand" in profile.finding
    assert ("measured alone" in " ".join(str(profile).split())) == (executor == "spmd")


def finding_as_predicted(model, layout, count=8, optimizer=SGD, loss_fn=mse, updating=0.0):
    """For an update that goes exactly as predicted, and then gives the optimizer so large a share of that time."""
    trainer, batch = Trainer(model, loss_fn, optimizer, micro_batches=count, layout=layout), pairs(256 * count, 256)
    executor = executor_of(trainer, batch)
    pacing, mapping = executor.pacing, executor.pacing.schedule.mapping
    bars = bars_of(pacing.as_run({phase: cost / 5e10 for phase, cost in predicted_costs(executor).items()}))
    end = max(bar.end for bar in bars)
    bars += [Bar(device, end, end * (1 + updating), Activity.UPDATE) for device in set(mapping)]
    measured = Measured(list(with_recomputation(bars, repeated_shares(executor))), end * (1 + updating), mapping, "")
    planner = trainer._runner.computation.planner(as_batch(batch), count, True, ())
    return finding(measured, summarise_stages(executor.program, mapping), executor, layout, planner)


@pytest.mark.parametrize(
    ("layout", "options", "words"),
    [
        (Layout(split=("stages/5",), executor="mpmd", schedule="1f1b"), {}, "help is split=('stages/3/0',), which"),
        (Layout(split=2, schedule="sequential", budget=1e9), {}, "Check with a plan that it fits"),
        (Layout(split=2, recompute=True, schedule="gpipe", executor="mpmd"), {}, "help is recompute=False"),
        (Layout(split=1), {"count": 1}, "more replicas, given spare devices and a micro-batch for each"),
        (Layout(split=1, replicas=2), {"updating": 1}, "optimizer takes 50% of it"),
        (Layout(split=1, replicas=2), {"updating": 1}, "help is more replicas"),
        (Layout(split=1, replicas=2), {"updating": 1, "optimizer": optax.adam(1.0)}, "shard_optimizer_state=True"),
    ],
)
def test_the_advice_suits_the_layout(layout, options, words):
    assert words in finding_as_predicted(chain(6, 256, marked=False), layout, **options)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("kind", ["marks", "scan", "lstm"])
def test_checkpoints_show_as_recomputation_that_no_layout_would_save(kind, recompute):
    def loss_fn(model, batch):
        x = batch[0]
        for first, second in (model.stages[:2], model.stages[2:]):
            if kind == "marks":
                x = jnp.tanh(second[0](ipujax.checkpoint(jnp.tanh(first[0](x)))))
            elif kind == "scan":
                step = lambda x, _: (jnp.tanh(second[0](first[0](x))), None)  # noqa: B023, E731
                x = ipujax.scan(step, x, length=4, checkpoints=1)[0]
        return (model.lstm(x.reshape(-1, 4, 256)) if kind == "lstm" else x).mean()

    model = chain(4, 256, marked=False)
    model.lstm = ipujax.nn.LSTM(256, 256, checkpoints=1, rngs=nnx.Rngs(0))
    layout = Layout(split=1, schedule="gpipe", recompute=recompute)
    trainer = Trainer(model, loss_fn, SGD, micro_batches=2, layout=layout)
    (share,) = repeated_shares(executor_of(trainer, pairs(512, 256))).values()
    assert 0.1 < share.by_checkpoints < 0.5  # a forward pass beside a backward pass of twice the work
    assert "recompute=False" not in finding_as_predicted(model, layout, loss_fn=loss_fn)


def test_a_profiled_batch_does_not_become_predictions_batch_size():
    trainer = scalar_trainer(just_w)
    trainer.profile(np.ones(2))
    trainer.step(np.ones(6))
    assert trainer.predict(np.zeros(6), lambda _, x: x + len(x)).tolist() == [6] * 6


def test_a_host_that_waits_for_a_device_is_not_blamed():
    schedule = make_schedule("gpipe", (0,), 1)
    forward, backward = (Job((task.phase,), 0) for task in schedule.orders[0])
    laps = [Lap(0, forward, unblocked=0, handed=1, finished=3), Lap(0, backward, unblocked=7, handed=8, finished=9)]
    bars = observed_bars(TimedUpdate(9, laps), schedule, dict.fromkeys(schedule.phases, 1))
    drawn = [(bar.activity, bar.start, bar.end) for bar in bars]
    assert drawn == [("host", 0, 1), ("forward", 1, 3), ("host", 7, 8), ("backward", 8, 9)]


def test_a_task_that_is_seen_to_end_with_the_one_before_is_kept():
    schedule = make_schedule("gpipe", (0,), 1)
    laps = [Lap(0, Job((task.phase,), 0), unblocked=0, handed=0, finished=3) for task in schedule.orders[0]]
    bars = observed_bars(TimedUpdate(3, laps), schedule, dict.fromkeys(schedule.phases, 1))
    kept = [(bar.activity, bar.start, bar.end) for bar in Measured(bars, 3, (0,), "").bars]
    assert kept == [("forward", 0, 3), ("backward", 3, 3)]


@pytest.mark.parametrize(
    ("input_seen", "message_seen", "expected"),
    [
        (2, 4, [("transfer", 2, 4), ("forward", 4, 6)]),
        (2, 7, [("host", 2, 3), ("forward", 3, 6)]),
        (7, 7, [("forward", 6, 6)]),
    ],
)
def test_what_is_noticed_late_is_not_put_down_to_a_transfer(input_seen, message_seen, expected):
    schedule = make_schedule("gpipe", (0, 1), 1)
    first, second = (order[0] for order in schedule.orders)
    laps = [
        Lap(0, Job((first.phase,), 0), unblocked=0, handed=0, finished=input_seen),
        Lap(1, second, unblocked=0, handed=1, finished=message_seen),
        Lap(1, Job((second.phase,), 0), unblocked=0, handed=3, finished=6),
    ]
    bars = observed_bars(TimedUpdate(7, laps), schedule, dict.fromkeys(schedule.phases, 1))
    kept = Measured(bars, 7, (0, 1), "").bars
    assert [(bar.activity, bar.start, bar.end) for bar in kept if bar.device == 1] == expected


@pytest.mark.thorough
@pytest.mark.parametrize("executor", EXECUTORS)
def test_profiling_changes_no_weight_count_or_random_state(executor):
    profiled = make_trainer(layout=Layout(split=2, replicas=2, recompute=True, offload="ema", executor=executor))
    plain = profiled.with_layout(profiled.layout)
    for seed in range(2):
        profiled.profile(pairs(8))
        assert_same(*(trainer.step(pairs(8, seed=seed)) for trainer in (profiled, plain)))
        assert_same(everything(profiled), everything(plain))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_the_chrome_trace_has_every_task_once_and_in_order(executor, tmp_path):
    layout = Layout(schedule="zero_bubble", device_mapping=(0, 1, 0), recompute=True, executor=executor)
    profile = Trainer(chain(3), mse, SGD, micro_batches=3, layout=layout).profile(pairs(6))
    events, passes = events_of(profile, tmp_path), ("forward", "backward", "weight gradient")
    tasks = Counter((e["tid"], e["name"], e["args"]["micro_batch"]) for e in events if e["cat"] in passes)
    assert tasks == {(s % 2, f"stage {s} {name}", m): 1 for s in range(3) for name in passes for m in range(3)}
    assert {"recomputation", "update", "host"} <= {event["cat"] for event in events}
    for device in range(2):
        spans = sorted((e["ts"], e["ts"] + e["dur"]) for e in events if e["tid"] == device)
        assert all(end <= start for (_, end), (start, _) in pairwise([(0, 0), *spans, (profile.seconds * 1e6 + 1, 0)]))
    for index, seconds in enumerate(profile.stage_seconds):
        assert sum(e["dur"] for e in events if e["args"].get("stage") == index) == pytest.approx(seconds * 1e6, abs=1)
    assert events_of(profile, tmp_path, process=2)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "layout",
    [
        Layout(),
        Layout(split=("blocks/1",), executor="spmd"),
        *(
            pytest.param(layout, marks=pytest.mark.slow)
            for layout in (
                Layout(split=("blocks/1",), executor="mpmd", replicas=2, shard_optimizer_state=True),
                Layout(split=2, stage_mesh={"model": 2}),
                Layout(split=3, device_mapping=(0, 0, 0), schedule="sequential", executor="spmd"),
            )
        ),
    ],
)
def test_any_layout_is_profiled_printed_and_drawn(layout, tmp_path):
    trainer = Trainer(Scanned(3, dropout=0.1), mse, optax.adam(0.1), micro_batches=2, layout=layout)
    profile = trainer.profile(pairs(4))
    stages = range(len(trainer.plan(pairs(4)).stages))
    assert len(profile.stage_seconds) == len(stages)
    names = {event["name"] for event in events_of(profile, tmp_path)}
    assert names >= {f"stage {index} {name}" for index in stages for name in ("forward", "backward")}
    # A task that is watched as it runs may be seen to end before its input, unless it is the first.
    is_alone = "measured alone" in " ".join(str(profile).split())
    assert min(profile.stage_seconds if is_alone else profile.stage_seconds[:1]) > 0
    assert " ".join(str(profile).split()).endswith(profile.finding)
    assert "<img" in profile._repr_html_()
    profile.save(tmp_path / "profile.svg")
    assert "time in ms" in (tmp_path / "profile.svg").read_text()


@pytest.mark.parametrize("executor", EXECUTORS)
def test_jaxs_own_traces_name_stages_and_passes(executor, tmp_path):
    trainer = Trainer(chain(2), mse, SGD, micro_batches=2, layout=Layout(schedule="gpipe", executor=executor))
    trainer.step(pairs(4))
    with jax.profiler.trace(tmp_path):
        jax.block_until_ready(trainer.step(pairs(4)))
    (trace,) = tmp_path.rglob("*.trace.json.gz")
    names = " ".join(event.get("name", "") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"])
    assert all(f"stage_{s}_{name}" in names for s in range(2) for name in ("forward", "backward"))


def test_what_cannot_be_profiled_says_why():
    with pytest.raises(TypeError, match="shape"):
        scalar_trainer(just_w).profile(jax.ShapeDtypeStruct((2,), "f4"))
    with pytest.raises(ValueError, match="optimizer"):
        Trainer(chain(1), mse).profile(pairs(2))
    with pytest.raises(ValueError, match="budget"):
        Trainer(chain(1, 64), mse, SGD, layout=Layout(budget=1000)).profile(pairs(2, 64))


def test_autoplan_tells_its_progress_and_takes_the_quickest_that_it_timed(capsys, monkeypatch):
    trainer, timed = Trainer(chain(2, marked=False), mse, SGD, micro_batches=2), []
    monkeypatch.setattr(
        "ipujax._training.trainer.agreed_seconds", lambda _, own, batch: timed.append(own) or 1 / len(timed)
    )
    layout = trainer.autoplan(pairs(4), devices=2, timed=3)
    said = capsys.readouterr()
    assert (said.err.count("Compiling"), said.err.count("Timing"), said.out.count("measured")) == (3, 3, 3)
    assert re.search(r"chosen.*measured 333 ms", said.out)
    assert (layout.replicas, tuple(layout.device_mapping)) == (len(timed[2].devices), timed[2].pacing.schedule.mapping)
    with pytest.raises(TypeError, match="real batch"):
        trainer.autoplan((jax.ShapeDtypeStruct((4, 4), "f4"),) * 2, timed=2)


def test_timing_layouts_changes_nothing(capsys):
    trainer = Trainer(chain(2, marked=False), mse, SGD, micro_batches=2, ema=0.5)
    before = everything(trainer)
    trainer.autoplan(pairs(4), devices=2, timed=2, show=False)
    assert_same(everything(trainer), before)
    assert capsys.readouterr() == ("", "")
