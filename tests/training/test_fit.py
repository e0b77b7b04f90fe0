import collections
import gc
import itertools
import threading
import tracemalloc
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import PlainLoop, assert_close, assert_same
from zoo import EXECUTORS, Noisy, chain, column, just_w, mse, pairs, scalar_trainer

from ipujax import Layout, Trainer, Weighted
from ipujax._runtime.executable import Executable
from ipujax.callbacks import EarlyStopping
from ipujax.data import Batches
from ipujax.metrics import Sum

ADAM = optax.adam(0.01, eps=1e-3)


def echo():
    """A trainer whose loss is the mean of its batch, so that its history shows what it was fed."""
    return scalar_trainer(lambda m, x: m["w"] * 0 + jax.tree.leaves(x)[0].mean())


def test_fit_equals_the_plain_loop_whatever_the_execution_length_and_prefetch():
    data = lambda: Batches(pairs(40), 8, shuffle=True, seed=1)  # noqa: E731
    loop, batches = PlainLoop(Noisy(norm=True), mse, ADAM, 2), data()
    losses = [[loop.step(batch) for batch in batches] for _ in range(2)]
    models = []
    for options in ({"prefetch": 0}, {"updates_per_execution": 2}, {"updates_per_execution": 100}):
        trainer = Trainer(Noisy(norm=True), mse, ADAM, micro_batches=2, layout=Layout(split=2))
        history = trainer.fit(data(), epochs=2, **options)
        assert_close(history.per_update["loss"], losses[0] + losses[1])
        assert_close(history["loss"], list(np.mean(losses, 1)))
        models.append(trainer.model)
        assert_same(models[-1], models[0])
    assert_close(models[0], loop.model)


@pytest.mark.parametrize(
    "make",
    [
        lambda: map(column, itertools.cycle(range(5))),
        lambda: list(map(column, range(5))),
        lambda: Batches(np.arange(5.0), 1, repeat=True),
    ],
)
def test_the_data_carries_on_across_epochs_and_fits(make):
    trainer, data = echo(), make()
    first = trainer.fit(data, epochs=2, updates_per_epoch=2)
    stopped = trainer.fit(data, epochs=2, updates_per_epoch=2, max_updates=5, updates_per_execution=2)
    last = trainer.fit(data, epochs=2, updates_per_epoch=2)
    assert [h.per_update["loss"] for h in (first, stopped, last)] == [[0, 1, 2, 3], [4], [0, 1, 2]]
    assert (last.epochs, last["loss"]) == ([3, 4], [2, 1.5])


def test_a_short_last_batch_is_trimmed_or_skipped_and_said_once():
    trainer = scalar_trainer(just_w, micro_batches=4)
    with pytest.warns(UserWarning, match="drops 2 row") as warned:
        history = trainer.fit(Batches(np.zeros(6), 4), epochs=2)
    assert (len(warned), history.dropped_rows, trainer.model["w"]) == (1, 4, -2)
    trainer = scalar_trainer(lambda m, x: m["w"] * 0 + x.mean(), micro_batches=2)
    with pytest.warns(UserWarning, match="drops 1 row"):
        history = trainer.fit(Batches(np.arange(7.0), 4))
    assert (history.per_update["loss"], history["loss"]) == ([1.5, 4.5], [2.5])


def test_an_epochs_weighted_figures_are_totals_over_counts():
    trainer = scalar_trainer(lambda m, x: Weighted(m["w"] * 0 + x.sum(), (x > 0).sum()))
    assert trainer.fit([column(8, 0, 0), column(1, 1, 2)])["loss"] == [pytest.approx(3)]


@pytest.mark.real_auto
def test_each_batch_shape_compiles_once(monkeypatch):
    compiled, original = [], Executable.compile
    monkeypatch.setattr(Executable, "compile", lambda *args: compiled.append(1) or original(*args))
    echo().fit([np.zeros((2, n)) for n in (1, 2, 1, 2, 1)], epochs=2)
    assert len(compiled) == 2


def test_a_generator_that_refills_one_array_and_mappings_of_int64():
    def refilling():
        buffer = np.zeros(2, np.int64)
        for value in range(6):
            buffer[:] = value
            yield collections.UserDict(x=buffer)

    assert echo().fit(refilling(), updates_per_execution=3).per_update["loss"] == list(range(6))


@pytest.mark.parametrize(("replicas", "size"), [(1, 2**16), (2, 2**16), (1, 2**23)])
def test_a_batch_may_be_refilled_as_soon_as_step_returns(replicas, size):
    # JAX would use an array that is aligned like this one without copying it.
    room = np.zeros(size + 16, "f4")
    buffer = room[-room.ctypes.data % 64 // 4 :][:size]
    loss_fn = lambda m, x: m["w"] * 0 + (x.min() + x.max()) / 2  # noqa: E731
    trainer = scalar_trainer(loss_fn, micro_batches=2, layout=Layout(replicas=replicas))
    losses = []
    for value in range(20):
        buffer[:] = value
        losses.append(trainer.step(buffer)["loss"])
    assert losses == list(range(20))


@pytest.mark.parametrize("executor", EXECUTORS)
def test_fit_copies_a_batch_once_and_step_reuses_its_room_for_a_large_one(executor):
    batch = np.ones(2**23, "f4")[:, None]
    trainer = scalar_trainer(lambda m, x: m["w"] * x.max(), micro_batches=2, layout=Layout(executor=executor))
    trainer.step(batch)

    def batches_allocated(work):
        tracemalloc.start()
        try:
            work()
            return tracemalloc.get_traced_memory()[1] / batch.nbytes
        finally:
            tracemalloc.stop()

    assert 1 <= batches_allocated(lambda: trainer.fit([batch], prefetch=0, progress=False)) < 1.2
    if executor == "spmd":
        assert batches_allocated(lambda: trainer.step(batch)) < 0.1
        assert batches_allocated(lambda: trainer.fit([np.broadcast_to(batch[:1], batch.shape)], progress=False)) < 0.1


def test_batches_are_read_ahead_on_another_thread_but_not_past_the_end():
    threads = []

    def source():
        while True:
            threads.append(threading.current_thread())
            yield column(0)

    echo().fit(source(), updates_per_epoch=4)
    assert len(threads) == 4
    assert threading.main_thread() not in threads


@pytest.mark.slow
def test_a_pytorch_data_loader():
    torch = pytest.importorskip("torch")
    rows = [{"x": torch.tensor([i]), "y": torch.ones(1, dtype=torch.bfloat16)} for i in range(6)]
    assert echo().fit(torch.utils.data.DataLoader(rows, 2), epochs=2).per_update["loss"] == [0.5, 2.5, 4.5] * 2
    with pytest.raises(TypeError, match=r"batch\['name'\]\[0\] is no numeric array"):
        echo().fit(torch.utils.data.DataLoader([{"name": "a"}]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": (x for x in [column(0, 0)]), "epochs": 2}, "ran dry"),
        ({"data": (x for x in [column(0, 0)]), "updates_per_epoch": 2}, "ran dry, 1 update"),
        ({"data": []}, "yields no batches"),
        ({"data": [column(0)]}, "No batch of the data has the 2 rows"),
        ({"data": pairs(4)}, r"ipujax\.data\.Batches"),
        ({"data": Batches(np.zeros(2), 2, repeat=True)}, "updates_per_epoch="),
        ({"validation": Batches(np.zeros(2), 2, repeat=True)}, "validation is endless"),
        ({"validation": (x for x in []), "epochs": 2}, "validation is a generator"),
        ({"validation": []}, "nothing to evaluate"),
        ({"checkpoint_every": 5}, "checkpoint_dir="),
        ({"epochs": 0}, "epochs must be at least 1"),
        ({"callbacks": [print]}, "on_epoch"),
        ({"callbacks": [EarlyStopping()]}, "monitors 'val_loss'"),
    ],
)
@pytest.mark.filterwarnings("ignore:A batch of")
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        scalar_trainer(just_w, micro_batches=2).fit(**{"data": [column(0, 0)]} | options)


def test_progress_is_a_bar_in_a_terminal_and_plain_lines_in_a_log(capsys, monkeypatch):
    trainer = scalar_trainer(lambda m, x: (m["w"] * 0 + 2, {"[/bold]": 1}))
    trainer.fit([column(0)] * 3, epochs=2)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2
    assert lines[0].startswith("epoch 1/2  update 3/3  loss 2 (epoch mean)  [/bold] 1  grad_norm 0  ")
    assert lines[0].endswith(" left")
    assert " rows/s  " in lines[0]
    assert "updates/s" in lines[0]
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    trainer.fit([column(0)] * 3)
    assert "━" in capsys.readouterr().out
    trainer.fit([column(0)], progress=False)
    assert not capsys.readouterr().out


def test_the_history_prints_and_plots(tmp_path):
    history = scalar_trainer(lambda m, x: (m["w"], {"$a_$": 1})).fit([column(0)] * 2, epochs=2, validation=[column(0)])
    assert str(history).splitlines()[-1].split() == ["2", "-2.5", "1", "1", "-4"]
    loss, metric, *_ = history.figure().axes
    assert [list(line.get_ydata()) for line in loss.lines] == [[0, -1, -2, -3], [-0.5, -2.5], [-2, -4]]
    assert metric.get_ylabel() == "$a_$"
    assert "image/png" in history._repr_html_()


def test_the_rate_the_norm_and_the_throughput_are_shown(capsys, monkeypatch):
    def loss_fn(model, x):
        return (model["w"] * x).mean(), {"tokens": Sum(jnp.int32(50))}

    ticks = itertools.count()  # each look at a clock takes a second
    for module in ("progress", "loop"):
        clock = SimpleNamespace(monotonic=ticks.__next__, perf_counter=ticks.__next__)
        monkeypatch.setattr(f"ipujax._training.fit.{module}.time", clock)
    optimizer = optax.inject_hyperparams(optax.sgd)(lambda update: 0.5**update)
    trainer = Trainer({"w": jnp.float32(0)}, loss_fn, optimizer, micro_batches=2)
    history = trainer.fit([column(1, 1), column(2, 2), column(3, 3)], throughput="tokens")
    assert "(epoch mean)  learning_rate 0.25  grad_norm 3  33.3 tokens/s  0.333 updates/s" in capsys.readouterr().out
    drawn = {axis.get_ylabel(): list(axis.lines[0].get_ydata()) for axis in history.figure().axes}
    assert drawn == {
        "loss": [0, -2, -6],
        "learning_rate": [1, 0.5, 0.25],
        "grad_norm": [1, 2, 3],
        "tokens/s": [100] * 3,
    }
    trainer.fit([column(1, 1)] * 2, epochs=100, max_updates=trainer.updates + 3)
    assert "0:00:03 left" in capsys.readouterr().out
    in_rows = trainer.fit([column(1, 1)]).figure().axes[-1]
    assert (in_rows.get_ylabel(), list(in_rows.lines[0].get_ydata())) == ("rows/s", [2])
    with pytest.raises(ValueError, match=r"throughput='words' needs loss_fn to report.*\['tokens'\]"):
        trainer.fit([column(1, 1)], throughput="words")


def test_values_taken_from_a_trainer_are_independent_of_it():
    original, batch = chain(2), pairs(4)
    trainer = Trainer(original, mse, ADAM, micro_batches=2)
    trainer.step(batch)
    model, state, other = trainer.model, trainer.optimizer_state, trainer.with_layout(Layout(replicas=2, split=1))
    copies = jax.tree.map(np.array, (model, state))
    trainer.model.stages[0][0].bias[...] += 1
    trainer.step(batch)
    assert_same((model, state), copies)
    assert_same(original, chain(2))
    assert_same(other.model, model)
    other.step(batch)
    assert_close(other.model, trainer.model)
    assert model(jnp.ones((1, 4))).devices() == {jax.devices()[0]}
    for wrong, message in (
        (chain(3), "only one of them has"),
        (chain(2, 5), r"float32\[4\].*float32\[5\]"),
        ({}, "dict"),
    ):
        with pytest.raises(ValueError, match=message):
            trainer.model = wrong


@pytest.mark.slow
def test_host_memory_stays_flat_over_ten_thousand_updates():
    sizes = []

    class Meter:
        def on_epoch(self, trainer, epoch, logs):
            gc.collect()
            sizes.append((tracemalloc.get_traced_memory()[0], len(jax.live_arrays())))

    trainer = Trainer(chain(2, 32), mse, ADAM, micro_batches=2)
    trainer.step(pairs(64, 32))
    tracemalloc.start()
    try:
        trainer.fit(
            Batches(pairs(640, 32), 64, shuffle=True, repeat=True),
            epochs=10,
            updates_per_epoch=1000,
            callbacks=[Meter()],
        )
    finally:
        tracemalloc.stop()
    assert sizes[-1][1] <= sizes[0][1]
    assert (sizes[-1][0] - sizes[0][0]) / 9000 < 150  # the history's three numbers for each update
