"""A run that is stopped and resumed ends as the uninterrupted one does, in everything that a user sees."""

import csv
import json
import os
import re
import shutil
import signal
import threading

import numpy as np
import optax
import pytest
from callbacks.mishaps import At, ctrl_c, fail
from job import everything, make_trainer
from oracle import assert_same
from zoo import EXECUTORS, column, just_w, logged_events, pairs, run_python, scalar_trainer

from ipujax import Layout
from ipujax._runtime.state.store import StateStore
from ipujax.callbacks import CSVLogger, EarlyStopping, ReduceOnPlateau, TensorBoard
from ipujax.data import Batches

pytestmark = pytest.mark.filterwarnings("ignore:This .* cannot save")
WAYS = ("signal", "kill", "stall", "data", "validation", "callback")


class Mishap:
    """Strikes once, at the n-th moment that suits its way. A kill is a copy of the files as they then are."""

    def __init__(self, folder, way=None, countdown=0):
        self.folder, self.way, self.countdown = folder, way, countdown
        self.trainer, self.over = None, threading.Event()

    def moment(self, *ways):
        self.countdown -= self.way in ways
        if self.way not in ways or self.countdown:
            return
        if self.way in ("signal", "stall"):
            os.kill(os.getpid(), signal.SIGINT)
            assert self.way == "signal" or self.over.wait(60)
            return
        if self.way == "kill":
            self.trainer._checkpoints.writer.wait()
            shutil.copytree(self.folder, self.folder.with_name("killed"))
        raise RuntimeError("mishap")

    def aftermath(self, random):
        self.over.set()
        if (killed := self.folder.with_name("killed")).exists():
            shutil.rmtree(self.folder)
            killed.rename(self.folder)
            if len(found := sorted(self.folder.glob("run/update-*"))) > 1 and random.integers(2):
                shutil.rmtree(found[-1])  # as if it had not been finished


class Source:
    def __init__(self, arrays, mishap, *ways):
        self.batches, self.mishap, self.ways = list(Batches(arrays, 8)), mishap, ways

    def __iter__(self):
        for batch in self.batches:
            self.mishap.moment(*self.ways)
            yield batch


class Diary:
    """Has heard of everything once, although it fails after it has changed its state."""

    def __init__(self, name, mishap):
        self.name, self.mishap, self.heard = name, mishap, []

    def on_update(self, trainer, update, logs):
        self._hear(update, logs["loss"])
        trainer.hyperparameters["ema"] = 0.5 + update / 100

    def on_epoch(self, trainer, epoch, logs):
        self._hear(epoch, logs["val_loss"])

    def on_end(self, trainer):
        self._hear(trainer.updates, 0)

    def _hear(self, *what):
        self.heard.append([self.name, *what])
        self.mishap.moment("signal", "kill", "callback")

    def get_state(self):
        return self.heard

    def set_state(self, state):
        self.heard = state


def script(mishap, executor, options, order=range(7)):
    folder, (x, y) = mishap.folder, pairs(40)
    optimizer = optax.inject_hyperparams(optax.adam)(0.05, eps=1e-3)
    trainer = mishap.trainer = make_trainer(optimizer=optimizer, layout=Layout(split=2, executor=executor))
    callbacks = [Diary("first", mishap), Diary("second", mishap), TensorBoard(folder / "board")]
    callbacks += [CSVLogger(folder / every, every=every) for every in ("epoch", "update")]
    callbacks += [EarlyStopping(patience=3, min_delta=0.01, restore_best=True), ReduceOnPlateau(patience=1)]
    trainer.fit(
        Source((x, y), mishap, "data", "stall"),
        epochs=9,
        validation=Source((x[:16], y[:16] * np.float32(0.1)), mishap, "validation", "stall"),
        checkpoint_dir=folder / "run",
        callbacks=[callbacks[i] for i in order],
        keep_checkpoints=2,
        progress=False,
        **options,
    )
    record = json.loads((max(folder.glob("run/update-*")) / "ipujax.json").read_text())["record"]
    states = [re.sub(r"tfevents[.\w]+", "", repr(each["state"])) for each in record["fits"][0]["callbacks"]]
    seen = [sorted(states), logged_events(folder / "board")]  # an event file's name is its own
    seen += [(folder / every).read_text() for every in ("epoch", "update")]
    return everything(trainer), [*seen, dict(trainer.hyperparameters), callbacks[0].heard, callbacks[1].heard]


@pytest.mark.thorough
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_stops_at_random_points_and_in_random_ways_change_nothing(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("ipujax._training.fit.waiting._GRACE_SECONDS", 0.1)
    random, executor = np.random.default_rng(seed), EXECUTORS[seed % 2]
    options = {"updates_per_execution": 1 + seed // 2, "checkpoint_every": 3, "prefetch": int(random.integers(3))}
    arrays, seen = script(Mishap(tmp_path / "whole"), executor, options)
    rows = list(csv.DictReader(seen[2].splitlines()))
    assert 3 < len(rows) < 9  # it stopped early
    assert seen[4]["learning_rate"] < 0.05
    best = make_trainer(optimizer=optax.inject_hyperparams(optax.adam)(0.05, eps=1e-3))
    best.restore(tmp_path / f"whole/run/update-{int(rows[-4]['update']):08d}")
    assert_same(arrays[:2], everything(best)[:2])

    stops = 0
    for way in random.permutation(WAYS):
        mishap = Mishap(tmp_path / "parts", way, int(random.integers(1, 3 if way == "validation" else 12)))
        try:
            script(mishap, executor, options, random.permutation(7))
        except (RuntimeError, KeyboardInterrupt) as error:
            stops += str(error) in ("mishap", "")
        mishap.aftermath(random)
    assert stops >= 4
    for _ in range(2):  # the second finds it finished
        resumed_arrays, resumed_seen = script(Mishap(tmp_path / "parts"), executor, options)
        assert_same(resumed_arrays, arrays)
        assert resumed_seen == seen


@pytest.mark.slow
@pytest.mark.parametrize("prefetch", [0, 2])
def test_sigterm_while_the_source_stalls(tmp_path, prefetch):
    program = """
import os, signal, sys, threading, zoo
def source():
    yield from [zoo.column(0)] * 5
    threading.Event().wait()
class Terminate:
    def on_update(self, trainer, update, logs):
        if update == 5:
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGTERM)).start()
options = {"checkpoint_dir": sys.argv[1], "prefetch": int(sys.argv[2]), "callbacks": [Terminate()]}
zoo.scalar_trainer(zoo.just_w).fit(source(), **options)
"""
    run_python("-c", program, tmp_path, prefetch, status=-signal.SIGTERM, timeout=90)
    assert [path.name for path in tmp_path.iterdir()] == ["update-00000005"]


@pytest.mark.parametrize("by", ["max_updates", "callback"])
def test_an_epoch_whose_last_update_brought_the_stop_still_ends(by, tmp_path):
    def run(folder, way=None):
        validation = Source(np.zeros((8, 1)), Mishap(None, way, 2), "validation")
        options = {"max_updates": 4} if by == "max_updates" else {}
        callbacks = [CSVLogger(folder / "log.csv"), At("on_update", 4, lambda _: by == "callback")]
        trainer = scalar_trainer(just_w)
        trainer.fit(
            [column(0)] * 2, epochs=5, validation=validation, checkpoint_dir=folder, callbacks=callbacks, **options
        )
        return trainer.updates, (folder / "log.csv").read_text()

    with pytest.raises(RuntimeError):
        run(tmp_path / "parts", "validation")
    assert run(tmp_path / "parts") == run(tmp_path / "whole")


@pytest.mark.parametrize("first_batch", ["bad", column(0)], ids=["error", "kill"])
def test_a_fit_that_a_callback_ended_stays_ended_once_the_next_has_begun(first_batch, tmp_path):
    def run(folder, batch, *callbacks):
        trainer = scalar_trainer(just_w)
        trainer.fit([column(0)] * 9, checkpoint_dir=folder, callbacks=[At("on_update", 2, bool)])
        trainer.fit([batch] * 3, checkpoint_dir=folder, callbacks=callbacks)
        return trainer.updates

    mishap = Mishap(tmp_path / "run", "kill", 1)

    def kill(trainer):
        mishap.trainer = trainer
        mishap.moment("kill")

    with pytest.raises((RuntimeError, TypeError)):
        run(mishap.folder, first_batch, At("on_update", 3, kill))
    mishap.aftermath(np.random.default_rng(0))
    assert run(mishap.folder, column(0)) == 5


@pytest.mark.parametrize("is_live", [False, True])
def test_a_hook_that_fails_after_changing_the_trainer_does_not_change_it_twice(is_live, tmp_path):
    def make():
        return scalar_trainer(just_w, optax.inject_hyperparams(optax.sgd)(1.0))

    def halve(trainer):
        trainer.hyperparameters["learning_rate"] /= 2

    def run(trainer, action):
        trainer.fit([column(0)], epochs=3, checkpoint_dir=tmp_path, callbacks=[At("on_epoch", 2, action)])
        return trainer.model["w"]

    with pytest.raises(RuntimeError):
        run(first := make(), lambda trainer: halve(trainer) or fail(trainer))
    assert run(first if is_live else make(), halve) == -2.5


def test_a_request_to_stop_outlasts_an_error_but_not_the_end_of_its_fit(tmp_path):
    def run(*others):
        trainer = scalar_trainer(just_w)
        trainer.fit([column(0)], epochs=4, checkpoint_dir=tmp_path, callbacks=[At("on_epoch", 2, bool), *others])
        return trainer.updates

    with pytest.raises(RuntimeError):
        run(At("on_epoch", 2, fail))
    assert [run(), run()] == [2, 4]


@pytest.mark.parametrize("how", ["restore", "weights_only", "resume", "assign"])
def test_ctrl_c_just_after_the_weights_have_changed_lets_the_rest_follow(how, tmp_path, monkeypatch):
    def make():
        return scalar_trainer(just_w, optax.inject_hyperparams(optax.sgd)(1.0), ema=0.5)

    def fit(trainer, **options):
        steer = At("on_update", 1, lambda trainer: trainer.hyperparameters.update(learning_rate=2.0, ema=0.75))
        return trainer.fit(Batches(np.zeros(2), 1), epochs=2, callbacks=[steer], **options)

    fit(make(), max_updates=3, checkpoint_dir=tmp_path)
    trainer, replace = make(), StateStore.replace
    change = {
        "restore": lambda: trainer.restore(tmp_path),
        "weights_only": lambda: trainer.restore(tmp_path, weights_only=True),
        "resume": lambda: fit(trainer, checkpoint_dir=tmp_path),
        "assign": lambda: setattr(trainer, "model", {"w": np.float32(-5)}),
    }[how]
    with monkeypatch.context() as patch:
        patch.setattr(StateStore, "replace", lambda *arguments: replace(*arguments) or ctrl_c(trainer))
        with pytest.raises(KeyboardInterrupt):
            change()
    assert trainer.model["w"] == -5
    if how in ("weights_only", "assign"):
        assert trainer.ema_model["w"] == -5
        return
    assert (trainer.updates, trainer.hyperparameters) == (3, {"learning_rate": 2, "ema": 0.75})
    epochs = fit(trainer, checkpoint_dir=tmp_path).epochs
    assert (epochs, trainer.updates) == (([2], 4) if how == "resume" else ([2, 3], 6))
