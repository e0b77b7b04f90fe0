"""What a call of fit has left to do, after other calls, errors and restarts."""

import itertools

import jax
import numpy as np
import optax
import pytest
from zoo import column, just_w, run_python, scalar_trainer

from ipujax import Layout
from ipujax.callbacks import EarlyStopping
from ipujax.data import Batches

pytestmark = pytest.mark.filterwarnings("ignore:This list cannot save")
SIX = list(map(column, range(6)))


def summing():
    """Its loss shows the batch, and its weight is minus the sum of all batches."""
    return scalar_trainer(lambda m, x: x[0] + x[0] * (m["w"] - jax.lax.stop_gradient(m["w"])))


class CrashAt:
    def __init__(self, update):
        self.update = update

    def on_update(self, trainer, update, logs):
        if update == self.update:
            raise RuntimeError("crash")


@pytest.mark.parametrize("make", [lambda: SIX, lambda: itertools.cycle(SIX), lambda: Batches(np.arange(6.0), 1)])
def test_with_layout_carries_on_in_the_data(make):
    trainer, data = summing(), make()
    trainer.fit(data, updates_per_epoch=6, max_updates=3)
    assert trainer.with_layout(Layout()).fit(data, updates_per_epoch=6).per_update["loss"] == [3, 4, 5]


def test_a_live_trainer_carries_on_after_an_error(tmp_path):
    trainer, data = summing(), [*SIX[:5], "bad"]
    with pytest.raises(RuntimeError):
        trainer.fit(data, checkpoint_dir=tmp_path, callbacks=[CrashAt(2)], prefetch=0)
    with pytest.raises(TypeError):
        trainer.fit(data, checkpoint_dir=tmp_path)
    data[5] = SIX[5]
    assert trainer.fit(data, checkpoint_dir=tmp_path).per_update["loss"] == [5]
    assert (trainer.updates, trainer.model["w"]) == (6, -15)


def test_a_script_of_several_fits_ends_the_same_however_often_it_is_run(tmp_path):
    def script(*callbacks):
        trainer, options = summing(), {"checkpoint_dir": tmp_path, "callbacks": callbacks}
        trainer.fit(Batches(np.ones(3), 1), epochs=100, max_updates=3, **options)
        trainer.fit(SIX, **options)
        trainer.fit(Batches(np.full(4, 10.0), 2), epochs=2, **options)
        return trainer.updates, trainer.model["w"]

    for update in (2, 7, 10):
        with pytest.raises(RuntimeError):
            script(CrashAt(update))
    assert script() == script() == (13, -58)


def test_an_unfinished_fit_does_not_count_against_one_in_another_folder(tmp_path, capsys):
    trainer = summing()
    with pytest.raises(RuntimeError):
        trainer.fit(SIX[:1], epochs=10, checkpoint_dir=tmp_path / "a", callbacks=[CrashAt(4)])
    assert len(trainer.fit(SIX[:1], epochs=2, checkpoint_dir=tmp_path / "b")["loss"]) == 2
    trainer.fit(SIX, max_updates=1)
    assert "nothing left to do at update 6" in capsys.readouterr().out


def test_an_early_stopped_run_stays_stopped_with_its_best_weights(tmp_path):
    def script(*callbacks):
        trainer = scalar_trainer(lambda m, x, training: m["w"] if training else (m["w"] + 2) ** 2)
        callbacks = [EarlyStopping(patience=2, restore_best=True), *callbacks]
        trainer.fit(SIX[:1], epochs=9, validation=SIX[:1], checkpoint_dir=tmp_path, callbacks=callbacks)
        return trainer.updates, trainer.model["w"]

    with pytest.raises(RuntimeError):
        script(CrashAt(2))
    assert script() == script() == (4, -2)


def test_a_folder_that_saving_would_spoil_is_refused(tmp_path):
    scalar_trainer(just_w).fit(SIX[:1], epochs=3, checkpoint_dir=tmp_path / "run")
    ahead, back = scalar_trainer(just_w), scalar_trainer(just_w)
    ahead.fit(SIX)
    ahead.save(tmp_path / "one")
    back.restore(tmp_path / "run/update-00000001")
    for trainer, folder, message in [
        (ahead, "run", "another run's"),
        (back, "run", "To branch"),
        (back, "one", "one checkpoint"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer.fit(SIX, checkpoint_dir=tmp_path / folder)
    assert len(list((tmp_path / "run").iterdir())) == 3


@pytest.mark.slow
def test_a_source_that_blocks_does_not_keep_the_process_alive():
    script = """
import threading, zoo
def source():
    yield from [zoo.column(0)] * 2
    threading.Event().wait()
print(len(zoo.scalar_trainer(zoo.just_w).fit(source(), max_updates=2).per_update["loss"]))
"""
    assert run_python("-c", script, timeout=60) == "2\n"


def test_a_fit_with_nothing_left_does_not_blank_the_plot(tmp_path):
    trainer = summing()
    trainer.fit(SIX)
    history = trainer.fit(SIX, max_updates=6)
    with pytest.warns(UserWarning, match="nothing to plot"):
        history.save(tmp_path / "history.png")
    assert not (tmp_path / "history.png").exists()
    with pytest.raises(KeyError, match="finished no epoch"):
        history["val_loss"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This DataLoader cannot save")
@pytest.mark.parametrize("stop", [8, 10])
def test_a_shuffled_data_loader_resumes_exactly_beside_one_for_validation(stop, tmp_path):
    torch = pytest.importorskip("torch")

    def script(**options):
        torch.manual_seed(0)
        training, held_out = (torch.utils.data.DataLoader(torch.arange(8.0), 2, shuffle=own) for own in (True, False))
        trainer = scalar_trainer(lambda model, x: ((model["w"] - x) ** 2).mean(), optax.sgd(0.1))
        trainer.fit(training, epochs=4, validation=held_out, **options)
        return trainer.model["w"]

    script(checkpoint_dir=tmp_path, max_updates=stop)
    assert script(checkpoint_dir=tmp_path) == script()
