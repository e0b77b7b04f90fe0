"""`EarlyStopping` and `ReduceOnPlateau`."""

import csv

import optax
import pytest
from callbacks.mishaps import At, ctrl_c, valley
from zoo import EXECUTORS, column, just_w, scalar_trainer

from ipujax import Layout
from ipujax.callbacks import CSVLogger, EarlyStopping, ReduceOnPlateau

pytestmark = pytest.mark.filterwarnings("ignore:This .* cannot save")
SGD, ONE = optax.inject_hyperparams(optax.sgd), [column(0)]


def test_callbacks_stop_early_log_and_restore_the_best(tmp_path):
    events = []

    class Recorder:
        def on_update(self, trainer, update, logs):
            events.append(update)

        def on_end(self, trainer):
            events.append("end")

    trainer = scalar_trainer(lambda m, x, training: m["w"] if training else (m["w"] + 4) ** 2)
    loggers = [CSVLogger(tmp_path / "epochs.csv"), CSVLogger(tmp_path / "updates.csv", every="update")]
    callbacks = [EarlyStopping(patience=2, restore_best=True), Recorder(), *loggers]
    history = trainer.fit([column(0)] * 2, epochs=9, validation=[column(0)], callbacks=callbacks)
    assert history["val_loss"] == [4, 0, 4, 16]
    assert (trainer.model["w"], events) == (-4, [*range(1, 9), "end"])
    rows = list(csv.DictReader((tmp_path / "epochs.csv").read_text().splitlines()))
    assert rows[1] == {"epoch": "2", "update": "4", "loss": "-2.5", "val_loss": "0.0"}
    assert len((tmp_path / "updates.csv").read_text().splitlines()) == 9
    with pytest.raises(ValueError, match="Use another file"):
        trainer.fit([column(0)], callbacks=loggers)


@pytest.mark.thorough
@pytest.mark.parametrize("executor", EXECUTORS)
def test_the_best_epoch_and_its_average_outlast_a_restart_and_pruning(executor, tmp_path):
    def run(*others, **options):
        trainer, callbacks = (
            valley(ema=0.5, layout=Layout(executor=executor)),
            [EarlyStopping(restore_best=True), *others],
        )
        trainer.fit([column(0)], epochs=9, validation=[column(0)], callbacks=callbacks, **options)
        return trainer.updates, trainer.model["w"], trainer.ema_model["w"]

    options = {"checkpoint_dir": tmp_path, "keep_checkpoints": 1}
    with pytest.raises(KeyboardInterrupt):
        run(At("on_epoch", 3, ctrl_c), **options)
    assert run(**options) == run() == (5, -2, -1.25)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["update-00000002", "update-00000005"]


def test_going_on_from_a_restored_best_model_is_named(tmp_path, capsys):
    for patience in (1, 1, 2):
        assert "on_end" not in capsys.readouterr().out
        trainer = scalar_trainer(lambda m, x, training: m["w"] if training else m["w"] ** 2)
        callbacks = [EarlyStopping(patience=patience, restore_best=True)]
        trainer.fit(ONE, epochs=9, validation=ONE, checkpoint_dir=tmp_path, callbacks=callbacks)
    assert "has had its on_end in the saved run" in capsys.readouterr().out


def test_early_stopping_on_another_monitor_counts_afresh(tmp_path, capsys):
    def run(monitor, epochs):
        trainer = scalar_trainer(lambda m, x: (m["w"], {"other": m["w"] + 100}))
        trainer.fit(ONE, epochs=epochs, checkpoint_dir=tmp_path, callbacks=[EarlyStopping(monitor, patience=1)])
        return trainer.updates

    run("loss", 2)
    with pytest.warns(UserWarning, match=r"had the callback EarlyStopping\(min loss\)"):
        assert run("other", 6) == 6
    assert "EarlyStopping(min other), so it starts afresh" in capsys.readouterr().out


@pytest.mark.parametrize("executor", EXECUTORS)
def test_the_rate_halves_after_each_epoch_that_is_not_the_best(executor):
    def loss_fn(model, x, training):
        return model["w"] if training else (model["w"] + 2) ** 2

    trainer, weights = scalar_trainer(loss_fn, SGD(1.0), layout=Layout(executor=executor)), []

    class Watch:
        def on_epoch(self, trainer, epoch, logs):
            weights.append(trainer.model["w"])

    callbacks = [ReduceOnPlateau(patience=1, minimum=0.2), Watch()]
    trainer.fit([column(0)], epochs=7, validation=[column(0)], callbacks=callbacks)
    assert weights == pytest.approx([-1, -2, -3, -3.5, -3.75, -3.95, -4.15])


def test_a_plateau_shrinks_a_negative_step_size():
    trainer = scalar_trainer(just_w, optax.inject_hyperparams(optax.scale)(step_size=-1.0))
    lower = ReduceOnPlateau("loss", mode="max", name="step_size", patience=1, minimum=0.2)
    history = trainer.fit([column(0)], epochs=6, callbacks=[lower])
    assert history.per_update["step_size"] == pytest.approx([-1, -1, -0.5, -0.25, -0.2, -0.2])


def test_a_plateau_callback_with_nothing_to_lower_says_so_before_training():
    trainer = scalar_trainer(just_w)
    with pytest.raises(ValueError, match=r"nothing to lower.*inject_hyperparams"):
        trainer.fit([column(0)], callbacks=[ReduceOnPlateau("loss")])
    assert trainer.updates == 0


def test_a_plateau_callback_refuses_a_scheduled_rate_before_training():
    trainer = scalar_trainer(just_w, SGD(optax.constant_schedule(1.0)))
    with pytest.raises(ValueError, match=r"nothing to lower.*follows a schedule"):
        trainer.fit(ONE, callbacks=[ReduceOnPlateau("loss")])
    assert trainer.updates == 0
