"""Whatever differs between a saved run and the script that resumes it is honoured or named."""

import numpy as np
import optax
import pytest
from zoo import EXECUTORS, column, just_w, scalar_trainer

from ipujax import Layout, Precision
from ipujax._training.fit.position import FitCall
from ipujax.callbacks import EarlyStopping, ReduceOnPlateau, StateIdentity
from ipujax.data import Batches
from ipujax.optim import DynamicScale

pytestmark = pytest.mark.filterwarnings("ignore:This list cannot save")
SGD, ONE = optax.inject_hyperparams(optax.sgd), [column(0)]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("how", ["built", "assigned", "restored"])
def test_a_new_rate_wins_and_is_named(executor, how, tmp_path, capsys):
    layout = Layout(executor=executor)
    scalar_trainer(just_w, SGD(1.0), layout=layout).fit(ONE, epochs=2, checkpoint_dir=tmp_path)
    trainer = scalar_trainer(just_w, SGD(1.0 if how == "assigned" else 0.25), layout=layout)
    if how == "assigned":
        trainer.hyperparameters["learning_rate"] = 0.25
    elif how == "restored":
        trainer.restore(tmp_path)
    trainer.fit(ONE, epochs=9, max_updates=4, checkpoint_dir=tmp_path)
    assert trainer.model["w"] == -2.5
    assert "began with learning_rate=1.0. This script's 0.25 counts" in capsys.readouterr().out


def test_a_lowered_rate_stays_unless_the_scripts_own_has_changed_since(tmp_path):
    def run(rate, epochs):
        trainer = scalar_trainer(lambda m, x: m["w"] * 0, SGD(rate))
        trainer.fit(ONE, epochs=epochs, checkpoint_dir=tmp_path, callbacks=[ReduceOnPlateau("loss", patience=1)])
        return trainer.hyperparameters["learning_rate"]

    assert [run(8.0, 2), run(8.0, 3), run(6.0, 4), run(6.0, 5)] == [4, 2, 3, 1.5]


def test_a_script_that_steers_between_its_fits_ends_the_same_wherever_it_stops(tmp_path, capsys):
    class Halve:
        def __init__(self, fails_at):
            self.fails_at = fails_at

        def on_epoch(self, trainer, epoch, logs):
            if epoch == self.fails_at:
                raise RuntimeError
            trainer.hyperparameters["learning_rate"] /= 2

    def run(fails_at=None):
        trainer = scalar_trainer(just_w, SGD(4.0))
        for _ in range(3):
            trainer.fit(ONE, epochs=2, checkpoint_dir=tmp_path, callbacks=[Halve(fails_at)])
            trainer.hyperparameters["learning_rate"] *= 8
        return trainer.model["w"], trainer.hyperparameters["learning_rate"]

    for epoch in (2, 3, 6):
        with pytest.raises(RuntimeError):
            run(epoch)
    assert run() == run() == (-(4 + 2 + 8 + 4 + 16 + 8), 32)
    assert "began with" not in capsys.readouterr().out


@pytest.mark.parametrize("between", ["model", "step", "layout"])
def test_what_a_script_does_between_its_fits_counts_once(between, tmp_path, capsys):
    def run(folder, second):
        trainer = scalar_trainer(just_w)
        trainer.fit(ONE, epochs=2, checkpoint_dir=folder)
        trainer.export(folder / "first.safetensors")
        if between == "step":
            trainer.step(ONE[0])
        else:
            trainer.model = {"w": trainer.model["w"] * 10}
        trainer = trainer.with_layout(Layout()) if between == "layout" else trainer
        trainer.fit(second, checkpoint_dir=folder, prefetch=0)
        return trainer.updates, trainer.model["w"], (folder / "first.safetensors").read_bytes()

    with pytest.raises(TypeError):
        run(tmp_path / "parts", [*ONE, "bad", *ONE])
    with pytest.warns(UserWarning, match="is left as it is"):
        assert run(tmp_path / "parts", ONE * 3) == run(tmp_path / "whole", ONE * 3)
    said = capsys.readouterr().out
    assert "from a later fit" in said
    assert "2 update(s) left" in said


@pytest.mark.parametrize(
    ("first", "updates", "message"),
    [({"epochs": 50, "max_updates": 2}, 4, "no effect"), ({"epochs": 9, "max_updates": 6}, 8, "reaches past")],
)
def test_an_earlier_fit_is_taken_up_again_only_if_it_now_reaches_past_the_run(
    first, updates, message, tmp_path, capsys
):
    for options in ({"epochs": 9, "max_updates": 2}, first):
        trainer = scalar_trainer(just_w)
        trainer.fit(ONE, checkpoint_dir=tmp_path, **options)
        trainer.fit(ONE, epochs=2, checkpoint_dir=tmp_path)
    assert trainer.updates == updates
    assert message in capsys.readouterr().out


def test_a_rate_written_as_a_whole_number_is_named():
    trainer = scalar_trainer(just_w, SGD(1))
    with pytest.raises(ValueError, match="decimal point"):
        trainer.hyperparameters["learning_rate"] = 0.5
    with pytest.raises(ValueError, match="decimal point"):
        trainer.fit(ONE, callbacks=[ReduceOnPlateau("loss")])
    assert trainer.updates == 0


class Total:
    def __init__(self, name, step):
        self.name, self.step, self.total = name, step, 0

    def on_update(self, trainer, update, logs):
        self.total += self.step

    def get_state(self):
        return self.total

    def set_state(self, state):
        self.total = state


def test_callbacks_keep_their_states_in_any_order_and_with_other_settings(tmp_path, capsys):
    def run(epochs, *callbacks):
        scalar_trainer(just_w).fit(ONE, epochs=epochs, checkpoint_dir=tmp_path, callbacks=callbacks)
        return [callback.total for callback in callbacks]

    assert run(1, Total("secret", 1), Total("b", 10)) == [1, 10]
    assert run(2, Total("new", 100), Total("b", 10), Total("secret", 2)) == [100, 20, 3]
    said = capsys.readouterr().out
    assert "Total, so it starts afresh" in said
    assert "Total goes on from its saved state, with another step." in said
    assert "secret" not in (tmp_path / "update-00000002/ipujax.json").read_text()


@pytest.mark.parametrize("names", [(["a"], ["b"]), ({"k": 1}, {"k": 2}), ({1}, {2}), (just_w, column)])
def test_callbacks_are_told_apart_by_containers_and_functions(names, tmp_path):
    first, second = [Total(name, 1) for name in names], [Total(name, 1) for name in names]
    first[1].on_start = lambda trainer: first[1].set_state(100)
    for epochs, callbacks in ((1, first), (2, second[::-1])):
        scalar_trainer(just_w).fit(ONE, epochs=epochs, checkpoint_dir=tmp_path, callbacks=callbacks)
    assert [callback.total for callback in second] == [2, 102]


@pytest.mark.parametrize("by", ["lambda", "identity"])
def test_callbacks_are_told_apart_by_a_lambda_or_by_their_identity(by, tmp_path):
    def make():
        if by == "lambda":
            return [Total(lambda logs: logs["a"], 1), Total(lambda logs: logs["b"], 1)]
        callbacks = [Total("alike", 1), Total("alike", 1)]
        for callback, subject in zip(callbacks, "ab", strict=True):
            callback.state_identity = StateIdentity(subject)
        return callbacks

    first, second = make(), make()
    first[1].on_start = lambda trainer: first[1].set_state(100)
    for epochs, callbacks in ((1, first), (2, second[::-1])):
        scalar_trainer(just_w).fit(ONE, epochs=epochs, checkpoint_dir=tmp_path, callbacks=callbacks)
    assert [callback.total for callback in second] == [2, 102]


def test_another_function_is_named(tmp_path, capsys):
    for epochs, function in enumerate((just_w, column), 1):
        scalar_trainer(just_w).fit(ONE, epochs=epochs, checkpoint_dir=tmp_path, callbacks=[Total(function, 1)])
    assert "with another name." in capsys.readouterr().out


def test_a_state_may_be_made_by_on_start(tmp_path):
    callback = Total("a", 1)
    del callback.total
    callback.on_start = lambda trainer: callback.set_state(5)
    scalar_trainer(just_w).fit(ONE, checkpoint_dir=tmp_path, callbacks=[callback])
    assert callback.total == 6


def test_a_state_that_is_no_json_is_refused_before_training(tmp_path):
    callback = Total("a", 1)
    callback.total = np.zeros(1)
    with pytest.raises(TypeError, match=r"Total\.get_state\(\) must return JSON"):
        scalar_trainer(just_w).fit(ONE, checkpoint_dir=tmp_path, callbacks=[callback])
    assert not list(tmp_path.iterdir())


def test_callback_states_of_the_first_release_go_on(tmp_path, monkeypatch):
    def as_released(call):
        states = {"0:Total": 7, "1:EarlyStopping": [0.0, 0, True]}
        return {"first_epoch": 0, "last_epoch": 2, "max_updates": None, "callbacks": states}

    def run(epochs, *callbacks):
        trainer = scalar_trainer(lambda m, x, training: m["w"] if training else (m["w"] + 2) ** 2, SGD(1.0))
        trainer.fit(ONE, epochs=epochs, validation=ONE, checkpoint_dir=tmp_path, callbacks=callbacks)
        return trainer.updates, trainer.model["w"]

    with monkeypatch.context() as patch:
        patch.setattr(FitCall, "as_json", as_released)
        run(2)
    assert run(9, EarlyStopping(restore_best=True), total := Total("a", 1)) == (5, -2)
    assert total.total == 10


class Positioned:
    """A source whose position counts batches."""

    def __init__(self, rows):
        self.rows, self.taken = rows, 0

    def __iter__(self):
        return self

    def __next__(self):
        self.taken += 1
        return np.zeros(self.rows)

    def get_state(self):
        return self.taken

    def set_state(self, state):
        self.taken = state


X = np.arange(8.0)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (Batches(X, 2), Batches(X + 1, 2), "Batches have other values"),
        (np.split(X, 4), np.split(X[::-1], 4), "data is not the saved run's"),
        (np.split(X, 4), np.split(X, 8), "batch size is 1, but was 2"),
        (Positioned(2), Positioned(4), "last batch had 2 rows, and the next has 4"),
        (Batches(X, 2), Batches(X.copy(), 2), None),
        (np.split(X, 4), np.split(X, 4), None),
    ],
)
def test_other_data_in_the_middle_of_a_pass_is_named(first, second, message, tmp_path, recwarn, capsys):
    for data, updates in ((first, 2), (second, 3)):
        scalar_trainer(just_w).fit(data, max_updates=updates, checkpoint_dir=tmp_path)
    said = capsys.readouterr().out + " ".join(str(warning.message) for warning in recwarn)
    assert message in said if message else "saved run" not in said


@pytest.mark.parametrize(
    ("second", "differs"),
    [(Batches((X, X), 3, shuffle=True), False), (Batches((X + 1, X), 2), True), (Batches((X, X[::-1]), 2), True)],
)
def test_other_validation_data_is_named(second, differs, tmp_path, recwarn):
    for epochs, validation in enumerate((Batches((X, X), 2), second), 1):
        options = {"validation": validation, "checkpoint_dir": tmp_path, "callbacks": [EarlyStopping()]}
        scalar_trainer(just_w).fit(ONE, epochs=epochs, **options)
    assert any("validation data is not" in str(warning.message) for warning in recwarn) == differs


def test_a_finished_fits_place_in_its_data_is_not_given_to_the_next(tmp_path):
    def run(*sources):
        trainer = scalar_trainer(lambda m, x: m["w"] * 0 + x[0])
        fits = [trainer.fit(data, updates_per_epoch=2, checkpoint_dir=tmp_path) for data in sources]
        return [history.per_update["loss"] for history in fits]

    assert run(Batches(X, 1)) == [[0, 1]]
    assert run(Batches(X, 1), np.split(X + 10, 4)) == [[], [10, 12]]


def test_settings_that_come_too_late_are_named(tmp_path, capsys):
    def run(seed, initial, epochs):
        trainer = scalar_trainer(just_w, seed=seed, precision=Precision(loss_scale=DynamicScale(initial=initial)))
        for each in (epochs, 2):
            trainer.fit(ONE, epochs=each, checkpoint_dir=tmp_path)
        return capsys.readouterr().out

    assert "no effect" not in run(0, 4, 1) + run(0, 4, 1)
    said = run(1, 8, 2)
    assert all(part in said for part in ("seed=1 has no", "scale of 8 has no", "new epochs or max_updates have no"))
