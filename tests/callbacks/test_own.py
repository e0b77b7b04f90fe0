"""A user's callback can do all that the built-in ones do, with public names alone."""

import ast
import json
import math
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
from callbacks.mishaps import At, ctrl_c, fail, valley
from callbacks.released_run import script
from zoo import ROOT, column, just_w, scalar_trainer

from ipujax import Trainer
from ipujax.callbacks import EarlyStopping, KeptModel, ReduceOnPlateau, StateIdentity

pytestmark = pytest.mark.filterwarnings("ignore:This .* cannot save")
SGD, ONE = optax.inject_hyperparams(optax.sgd), [column(0)]


class Patience:
    def __init__(self):
        self.state_identity = StateIdentity("val_loss")
        self.best, self.waited, self.kept = math.inf, 0, KeptModel()

    def get_state(self):
        return [self.best, self.waited, self.kept.update]

    def set_state(self, state):
        self.best, self.waited, self.kept = state[0], state[1], KeptModel(state[2])

    def improves(self, logs):
        self.best, self.waited = (logs["val_loss"], 0) if logs["val_loss"] < self.best else (self.best, self.waited + 1)
        return not self.waited


class StopAtBest(Patience):
    def on_start(self, trainer):
        return self.waited >= 3

    def on_epoch(self, trainer, epoch, logs):
        if self.improves(logs):
            self.kept.keep(trainer)
        return self.waited >= 3

    def on_end(self, trainer):
        assert self.kept.restore(trainer)


class Halve(Patience):
    def on_epoch(self, trainer, epoch, logs):
        if not self.improves(logs) and self.waited >= 2:
            trainer.hyperparameters["learning_rate"] /= 2
            self.waited = 0


def run(*callbacks, **options):
    trainer = valley(optimizer=SGD(1.0), ema=0.5)
    trainer.fit(ONE, epochs=7, validation=ONE, callbacks=callbacks, **options)
    return trainer.updates, trainer.model["w"], trainer.ema_model["w"], trainer.hyperparameters["learning_rate"]


@pytest.mark.parametrize("how", ["no folder", "folder", pytest.param("resumed", marks=pytest.mark.thorough)])
def test_stopping_at_the_best_model_and_lowering_the_rate(how, tmp_path):
    options = {} if how == "no folder" else {"checkpoint_dir": tmp_path, "keep_checkpoints": 1}
    if how == "resumed":
        with pytest.raises(KeyboardInterrupt):
            run(StopAtBest(), Halve(), At("on_epoch", 3, ctrl_c), **options)
        run(Halve(), StopAtBest(), **options)  # the next finds it finished
    built_in = run(EarlyStopping(restore_best=True), ReduceOnPlateau())
    assert run(StopAtBest(), Halve(), **options) == built_in == (5, -2, -1.25, 0.5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["update-00000002", "update-00000005"] * bool(options)


@pytest.mark.parametrize("has_folder", [False, True])
@pytest.mark.parametrize("kept_at", [0, 1])
def test_a_kept_model_can_be_gone_back_to_again_and_again(has_folder, kept_at, tmp_path):
    class GoBack:
        kept = KeptModel()

        def on_start(self, trainer):
            assert not self.kept.restore(trainer)
            self.kept.keep(trainer)

        def on_update(self, trainer, update, logs):
            if update == kept_at:
                self.kept.keep(trainer)
            assert self.kept.restore(trainer)

    trainer = scalar_trainer(just_w)
    history = trainer.fit(ONE * 4, callbacks=[GoBack()], checkpoint_dir=tmp_path if has_folder else None)
    assert history.per_update["loss"] == [0] + [-kept_at] * 3


@pytest.mark.parametrize("has_folder", [False, True])
@pytest.mark.parametrize("hook", ["on_update", "on_end"])
def test_a_kept_model_outlasts_a_load_at_the_same_update(has_folder, hook, tmp_path):
    kept, trainer = KeptModel(), scalar_trainer(just_w)

    class TryOthers:
        def on_update(self, trainer, update, logs):
            if update == 1:
                assert kept.keep(trainer) == has_folder
                trainer.load({"w": np.float32(50)})
                assert hook == "on_end" or kept.restore(trainer)

        def on_end(self, trainer):
            assert hook == "on_update" or kept.restore(trainer)

    trainer.fit(ONE * 2, callbacks=[TryOthers()], checkpoint_dir=tmp_path if has_folder else None)
    assert trainer.model["w"] == {"on_update": -2, "on_end": -1}[hook]


def test_a_hook_that_keeps_a_model_and_then_raises_still_has_the_earlier_one(tmp_path):
    class Fails(StopAtBest):
        def on_epoch(self, trainer, epoch, logs):
            super().on_epoch(trainer, epoch, logs)
            return epoch == 2 and fail(trainer)

    with pytest.raises(RuntimeError):
        run(Fails(), checkpoint_dir=tmp_path, keep_checkpoints=1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["update-00000001", "update-00000002"]


class Lines:
    state_identity = StateIdentity(is_log=True)

    def __init__(self, path):
        self.path = path

    def get_state(self):
        return len(self.path.read_text())

    def set_state(self, state):
        self.path.write_text(self.path.read_text()[:state])

    def on_update(self, trainer, update, logs):
        self.path.write_text(f"{self.path.read_text()} {update}")


@pytest.mark.parametrize("killed_at", [2, 4], ids=["before any checkpoint", "after one"])
def test_a_log_is_rewound_after_a_kill(killed_at, tmp_path):
    def fit(folder, *others):
        callbacks = [Lines(folder / "log"), *others]
        scalar_trainer(just_w).fit(ONE * 2, epochs=2, checkpoint_dir=folder / "run", callbacks=callbacks)

    def kill(trainer):
        """Leaves a copy of the files as they now are."""
        trainer.save(tmp_path / "waits for the checkpoint that is being written")
        shutil.copytree(tmp_path / "first", tmp_path / "killed")

    (tmp_path / "first").mkdir()
    (tmp_path / "first/log").write_text("earlier")
    fit(tmp_path / "first", At("on_update", killed_at, kill))
    assert (tmp_path / "killed/log").read_text().endswith(str(killed_at))
    fit(tmp_path / "killed")
    assert (tmp_path / "killed/log").read_text() == "earlier 1 2 3 4"


def test_the_built_in_callbacks_touch_nothing_private_of_the_trainer_or_of_fit():
    for path in (ROOT / "ipujax/callbacks").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__"):
                assert ast.unparse(node.value) == "self", (path.name, ast.unparse(node))
            if isinstance(node, ast.ImportFrom) and node.module.startswith("ipujax._") and "_util" not in node.module:
                assert {alias.name for alias in node.names} <= {"Trainer", "KeptModel", "StateIdentity"}, path.name


def test_attributes_that_a_program_has_for_itself_mean_nothing_to_fit(tmp_path, capsys):
    class Own(Trainer):
        keep = restore_best = kept = hooks = None

    for epochs in (1, 2):
        callback, trainer = Count(), Own({"w": column(0)[0]}, just_w, optax.sgd(1.0))
        callback.state_identity = callback.is_log = callback.subject = object()
        callbacks = [callback, EarlyStopping("loss", mode="max", restore_best=True)]
        trainer.fit(ONE, epochs=epochs, checkpoint_dir=tmp_path, callbacks=callbacks)
    assert trainer.model["w"] == -1
    assert "callback" not in capsys.readouterr().out.replace(str(tmp_path), "")


def test_a_subject_is_text():
    with pytest.raises(TypeError, match=r"subject is text.*got \('min', 'loss'\)"):
        StateIdentity(("min", "loss"))


@pytest.mark.thorough
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("order", [1, -1])
def test_a_run_of_an_earlier_release_resumes_with_no_notice(order, tmp_path, monkeypatch, capsys):
    shutil.copytree(Path(__file__).with_name("released-run"), tmp_path / "parts")
    (tmp_path / "whole").mkdir()
    results = []
    for folder in ("whole", "parts"):
        monkeypatch.chdir(tmp_path / folder)
        results.append([script(order), Path("epochs.csv").read_text(), Path("updates.csv").read_text()])
    assert results[0] == results[1]
    assert results[0][0] == (5, -2, {"learning_rate": 0.5}, [-10, 12.25])
    assert capsys.readouterr().out == "Resuming from run/update-00000003 at update 3; 6 update(s) left.\n"


class Count:
    def __init__(self, after=lambda trainer, update: None):
        self.after, self.heard, self.asked = after, 0, 0

    def on_update(self, trainer, update, logs):
        self.heard += 1
        self.after(trainer, update)

    def get_state(self):
        self.asked += 1
        return self.heard

    def set_state(self, state):
        self.heard = state

    def close(self):
        self.at_close, self.heard = self.heard, 0


def test_a_state_is_asked_for_after_each_hook_only_if_there_is_a_folder(tmp_path):
    def asked(updates, **options):
        scalar_trainer(just_w).fit(ONE * updates, callbacks=[count := Count()], **options)
        return count.asked

    assert asked(2) == asked(9) <= 3
    assert asked(9, checkpoint_dir=tmp_path) == 1 + 9


@pytest.mark.parametrize("when", ["in a hook", "in a hook, from a copy", "after fit"])
def test_save_has_the_states_of_a_fit_with_no_folder(when, tmp_path):
    def save(trainer, update=2):
        if update == 2:
            (trainer.with_layout(trainer.layout) if "copy" in when else trainer).save(tmp_path / "update-00000002")

    trainer = scalar_trainer(just_w)
    if when == "after fit":
        trainer.fit(ONE * 3, max_updates=2, callbacks=[Count(), Count(), Count()])
        save(trainer)
    else:
        trainer.fit(ONE * 3, callbacks=[Count(), Count(save), Count()])
    scalar_trainer(just_w).fit(ONE * 3, checkpoint_dir=tmp_path, callbacks=(counts := [Count(), Count(), Count()]))
    assert [count.at_close for count in counts] == [3, 3, 3]


@pytest.mark.parametrize("has_folder", [True, False])
def test_the_state_that_a_hook_left_when_it_raised_is_never_saved(has_folder, tmp_path):
    trainer, counts = scalar_trainer(just_w), [Count(), Count(lambda trainer, update: update == 2 and fail(trainer))]
    with pytest.raises(RuntimeError):
        trainer.fit(ONE * 3, callbacks=counts, checkpoint_dir=tmp_path / "run" if has_folder else None)
    trainer.save(tmp_path / "saved")
    (call,) = json.loads((tmp_path / "saved/ipujax.json").read_text())["record"]["fits"]
    assert [each["state"] for each in call["callbacks"]] == [2, 1 if has_folder else None]
