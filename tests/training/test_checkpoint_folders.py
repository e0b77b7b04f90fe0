"""Where checkpoints go, who may write there, and writing while training goes on."""

import os
import signal
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
from zoo import column, just_w, run_python, scalar_trainer, start_python

from ipujax._training.checkpoints import orbax_arrays
from ipujax.callbacks import CSVLogger

pytestmark = pytest.mark.filterwarnings("ignore:This list cannot save")
ONE = [column(0)]


class At:
    def __init__(self, update, action):
        self.update, self.action = update, action

    def on_update(self, trainer, update, logs):
        if update == self.update:
            self.action()


def names(directory):
    return sorted(path.name for path in directory.iterdir())


def weight_in(path):
    trainer = scalar_trainer(just_w)
    trainer.restore(path)
    return trainer.model["w"]


@pytest.mark.parametrize("name", ["hidden=[64,64]", "a*b?", "50% #1 {é} |x", "gs:run"])
def test_any_folder_name_can_be_restored_from(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scalar_trainer(just_w, w=3.0).save(f"{name}/saved")
    assert weight_in(f"{name}/saved") == 3
    assert (tmp_path / name / "saved/arrays/manifest.ocdbt").exists()  # what stock Orbax opens
    for epochs in (2, 3):
        scalar_trainer(just_w).fit(ONE, epochs=epochs, checkpoint_dir=f"{name}/run", keep_checkpoints=1)
    assert (names(tmp_path / name / "run"), weight_in(f"{name}/run")) == (["update-00000003"], -3)


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run"), "file:///run"])
def test_a_url_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = scalar_trainer(just_w)
    fit = lambda path: trainer.fit(ONE, checkpoint_dir=path)  # noqa: E731
    for call in (fit, trainer.save, trainer.restore, trainer.export, trainer.load, CSVLogger):
        with pytest.raises(ValueError, match=r"is the URL .* only local files"):
            call(url)
    assert (names(tmp_path), trainer.updates) == ([], 0)


def test_a_second_fit_in_a_folder_is_refused_until_the_first_ends(tmp_path):
    second = scalar_trainer(just_w)

    def intrude():
        with pytest.raises(ValueError, match="in use by another fit"):
            second.fit(ONE, epochs=9, checkpoint_dir=tmp_path)
        raise RuntimeError("the first fit fails")

    with pytest.raises(RuntimeError, match="the first fit fails"):
        scalar_trainer(just_w).fit(ONE, epochs=2, checkpoint_dir=tmp_path, callbacks=[At(1, intrude)])
    assert second.updates == 0
    second.fit(ONE, epochs=3, checkpoint_dir=tmp_path)
    assert weight_in(tmp_path) == -3


@pytest.mark.slow
def test_a_killed_job_leaves_no_lock_even_if_its_workers_live_on(tmp_path):
    script = """
import os, sys, zoo
class Fork:
    def on_start(self, trainer):
        if os.fork():
            print("started", flush=True)
        sys.stdin.read()
        os._exit(0)
zoo.scalar_trainer(zoo.just_w).fit([zoo.column(0)], checkpoint_dir=sys.argv[1], callbacks=[Fork()])
"""
    with start_python("-c", script, tmp_path, stdin=-1) as job:
        assert job.stdout.readline() == "started\n"
        with pytest.raises(ValueError, match="in use by another fit"):
            scalar_trainer(just_w).fit(ONE, checkpoint_dir=tmp_path)
        job.kill()
        assert job.wait() == -signal.SIGKILL
        scalar_trainer(just_w).fit(ONE, checkpoint_dir=tmp_path)
    assert names(tmp_path) == ["update-00000001"]


@pytest.mark.thorough
def test_a_read_only_folder_is_refused_before_the_first_update(tmp_path):
    script = """
import os, sys, tempfile, zoo
trainer = zoo.scalar_trainer(zoo.just_w)
with tempfile.TemporaryDirectory() as folder:
    os.chmod(folder, 0o555)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may write anywhere
    try:
        trainer.fit([zoo.column(0)], checkpoint_dir=folder)
    except OSError as error:
        print(trainer.updates, error)
    os.seteuid(user)
"""
    assert run_python("-c", script).startswith("0 Cannot write to checkpoint_dir")


def test_a_linked_checkpoint_is_resumed_from_and_only_its_link_is_pruned(tmp_path):
    scalar_trainer(just_w).fit(ONE, checkpoint_dir=tmp_path / "old")
    (run := tmp_path / "run").mkdir()
    (run / "update-00000001").symlink_to(tmp_path / "old/update-00000001")
    scalar_trainer(just_w).fit(ONE, epochs=3, checkpoint_dir=run, keep_checkpoints=1)
    assert (names(run), weight_in(run), weight_in(tmp_path / "old")) == (["update-00000003"], -3, -1)
    (run / "update-00000002").symlink_to(tmp_path / "gone")
    with pytest.raises(ValueError, match=r"update-00000002 has a checkpoint's name.*broken link"):
        scalar_trainer(just_w).fit(ONE, epochs=9, checkpoint_dir=run)


def test_training_goes_on_while_a_snapshot_is_written(tmp_path, monkeypatch):
    write, trained_on = orbax_arrays.write_own_parts, threading.Event()

    def held_up(*arguments):
        assert trained_on.wait(60)
        return write(*arguments)

    def note():
        assert names(tmp_path) == [".update-00000003.partial"]
        trained_on.set()

    monkeypatch.setattr(orbax_arrays, "write_own_parts", held_up)
    scalar_trainer(just_w).fit(ONE * 3, epochs=2, checkpoint_dir=tmp_path, callbacks=[At(6, note)])
    assert names(tmp_path) == ["update-00000003", "update-00000006"]
    assert [weight_in(tmp_path / name) for name in names(tmp_path)] == [-3, -6]


@pytest.mark.parametrize("ending", ["finishes", "raises"])
def test_a_write_that_fails_in_the_background_is_reported_and_prunes_nothing(tmp_path, monkeypatch, ending):
    write, writes, going_on = orbax_arrays.write_own_parts, [], threading.Event()

    def second_fails(*arguments):
        writes.append(1)
        if len(writes) >= 2 and going_on.wait(60):
            raise OSError("No space left on device")
        return write(*arguments)

    def go_on():
        going_on.set()
        if ending == "raises":
            raise KeyError("the callback's own")

    monkeypatch.setattr(orbax_arrays, "write_own_parts", second_fails)
    trainer, options = scalar_trainer(just_w), {"checkpoint_dir": tmp_path, "keep_checkpoints": 1}
    warned = pytest.warns(UserWarning, match="update-00000002: No space") if ending == "raises" else nullcontext()
    with warned, pytest.raises(OSError, match=r"Could not save the checkpoint .*No space left"):
        trainer.fit(ONE, epochs=1000, callbacks=[At(3, go_on)], **options)
    assert (names(tmp_path), weight_in(tmp_path)) == (["update-00000001"], -1)
    assert trainer.model["w"] == -trainer.updates == -3
    assert not [thread for thread in threading.enumerate() if thread.name == "ipujax-checkpoint"]


def test_a_second_ctrl_c_waits_for_a_write_that_is_under_way(tmp_path, monkeypatch):
    write, pressed_once = orbax_arrays.write_own_parts, threading.Event()

    def press():
        os.kill(os.getpid(), signal.SIGINT)
        pressed_once.set()

    def slow(folder, arrays):
        if "00000001" in str(folder) and pressed_once.wait(60):
            time.sleep(0.5)  # until fit is waiting for this thread
            press()
            time.sleep(0.5)
        return write(folder, arrays)

    monkeypatch.setattr(orbax_arrays, "write_own_parts", slow)
    with pytest.raises(KeyboardInterrupt):
        scalar_trainer(just_w).fit(ONE, epochs=9, checkpoint_dir=tmp_path, callbacks=[At(2, press)])
    assert {name: weight_in(tmp_path / name) for name in names(tmp_path)} == {
        "update-00000001": -1,
        "update-00000002": -2,
    }
