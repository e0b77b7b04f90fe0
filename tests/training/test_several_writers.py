"""Several writers and readers on one path, and writers that are stopped or killed."""

import errno
import os
import select
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest
from zoo import column, just_w, run_python, scalar_trainer, start_python

from ipujax import Trainer
from ipujax._runtime.state.arrays import Placement
from ipujax._training.checkpoints import folders, orbax_arrays

pytestmark = pytest.mark.filterwarnings("ignore:This list cannot save")
both_writes = pytest.mark.parametrize("method", ["save", "export"])
ONE = [column(0)]


def filled(value):
    return Trainer({name: np.full(5000, value, np.float32) for name in "abc"})


def value_in(path, method="load", trainer=None):
    """All of its arrays must be one writer's."""
    getattr(trainer := trainer or filled(0), method)(path)
    (value,) = np.unique(list(trainer.model.values()))
    return value


def names(directory):
    return sorted(os.listdir(directory))


def once_before(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def first_call(*arguments):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*arguments)

    monkeypatch.setattr(owner, name, first_call)


@pytest.mark.slow
def test_killed_writers_in_threads_and_processes_always_leave_one_whole_result(tmp_path):
    reader = filled(0)
    with start_python(Path(__file__).with_name("writers.py"), tmp_path, stdin=-1, stderr=None) as writers:
        for method, read in [("save", "restore"), ("export", "load")]:
            path, seen, left_over = tmp_path / method, set(), 0
            getattr(filled(-1), method)(path)
            for seed in range(8):
                print(method, seed, file=writers.stdin, flush=True)
                while not select.select([writers.stdout], [], [], 0.05)[0]:
                    seen.add(value_in(path, read, reader))
                assert writers.stdout.readline().split() == [str(-signal.SIGKILL)] * 2
                seen |= {value_in(path, read, reader), value_in(path, "load", reader)}
                left_over += any(tmp_path.glob(".*"))
            assert len(seen) > 1
            assert left_over
            getattr(filled(-2), method)(path)
            assert (value_in(path), list(tmp_path.glob(".*"))) == (-2, [])


@pytest.fixture
def after_kills(tmp_path, monkeypatch):
    """Runs an action, and gives copies of a folder as a kill just before each rename, or at the end, would leave it."""

    def run(folder, action):
        copies = []

        def copying(original):
            def call(*arguments):
                copies.append(shutil.copytree(folder, tmp_path / f"kill-{len(copies)}"))
                return original(*arguments)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", copying(Path.rename))
            patch.setattr(Path, "replace", copying(Path.replace))
            patch.setattr(folders, "_discard", copying(folders._discard))
            action()
        return copies

    return run


@pytest.mark.parametrize(("method", "values"), [("save", {1, 2}), ("export", {1})])
def test_a_kill_at_any_step_leaves_one_whole_result_and_the_next_writer_cleans_up(
    tmp_path, after_kills, method, values
):
    getattr(filled(1), method)(tmp_path / "folder/path")
    copies = after_kills(tmp_path / "folder", lambda: getattr(filled(2), method)(tmp_path / "folder/path"))
    assert {value_in(copy / "path") for copy in copies} == values
    for copy in copies:
        getattr(filled(3), method)(copy / "path")
        assert (names(copy), value_in(copy / "path")) == (["path"], 3)


def test_a_failed_save_after_a_kill_between_two_renames_keeps_the_checkpoint(tmp_path, monkeypatch):
    filled(1).save(tmp_path / "path")
    (tmp_path / "path").rename(tmp_path / ".path.previous")
    once_before(monkeypatch, orbax_arrays, "write_own_parts", lambda: 1 / 0)
    with pytest.raises(OSError, match="Could not save"):
        filled(2).save(tmp_path / "path")
    assert (names(tmp_path), value_in(tmp_path / "path")) == (["path"], 1)


def test_fit_resumes_from_a_checkpoint_that_was_being_replaced_and_cleans_up(tmp_path):
    scalar_trainer(just_w).fit(ONE, epochs=2, checkpoint_dir=tmp_path, keep_checkpoints=1)
    (tmp_path / "update-00000002").rename(tmp_path / ".update-00000002.previous")
    (tmp_path / ".update-00000009.partial/arrays").mkdir(parents=True)
    (tmp_path / "..since-last-checkpoint.json.partial").write_text("{")
    (tmp_path / ".update-00000001.partial").symlink_to(tmp_path / ".update-00000002.previous")
    trainer = scalar_trainer(just_w)
    trainer.restore(tmp_path)
    assert trainer.updates == 2
    assert scalar_trainer(just_w).fit(ONE, epochs=2, checkpoint_dir=tmp_path)["loss"] == []
    assert names(tmp_path) == ["update-00000002"]


def test_a_kill_at_any_step_of_fit_leaves_a_checkpoint_to_resume_from(tmp_path, after_kills):
    def fit(folder, epochs):
        return scalar_trainer(just_w).fit(ONE, epochs=epochs, checkpoint_dir=folder, keep_checkpoints=1)

    fit(tmp_path / "run", 1)
    for copy in after_kills(tmp_path / "run", lambda: fit(tmp_path / "run", 2)):
        assert fit(copy, 3)["loss"] in ([-1, -2], [-2])
        assert names(copy) == ["update-00000003"]


@both_writes
def test_a_second_writer_waits_for_the_first(tmp_path, monkeypatch, method):
    second, started = getattr(filled(2), method), []
    with ThreadPoolExecutor() as pool:

        def intrude():
            started.append(pool.submit(second, tmp_path / "path"))
            assert wait(started, 0.3).not_done

        once_before(monkeypatch, os, "fsync", intrude)
        getattr(filled(1), method)(tmp_path / "path")
        started[0].result()
    assert (names(tmp_path), value_in(tmp_path / "path")) == (["path"], 2)


@pytest.mark.parametrize(("write", "read"), [("save", "restore"), ("save", "load"), ("export", "load")])
def test_a_reader_gets_all_of_what_it_began_with(tmp_path, monkeypatch, write, read):
    getattr(filled(1), write)(tmp_path / "path")
    reader, second, started = filled(0), getattr(filled(2), write), []
    with ThreadPoolExecutor() as pool:

        def replace():
            started.append(pool.submit(second, tmp_path / "path"))
            wait(started, 0.5)

        once_before(monkeypatch, Placement, "fill", replace)
        assert value_in(tmp_path / "path", read, reader) == 1
        started[0].result()
    assert value_in(tmp_path / "path") == 2


@pytest.mark.parametrize(
    ("method", "owner", "name"), [("load", Placement, "fill"), ("save", orbax_arrays, "join_parts")]
)
def test_a_signal_handler_does_not_wait_for_the_call_that_it_interrupted(tmp_path, monkeypatch, method, owner, name):
    filled(1).save(path := tmp_path / "path")
    first, second = filled(1), filled(2)

    def handler():
        with pytest.raises(RuntimeError, match=r"from a signal handler.*set a flag"):
            second.save(path)

    once_before(monkeypatch, owner, name, handler)
    getattr(first, method)(path)
    assert value_in(path) == 1
    second.save(path)
    assert value_in(path) == 2


def test_a_failed_read_keeps_no_writer_waiting(tmp_path):
    scalar_trainer(just_w).save(tmp_path / "path")
    errors = []  # their tracebacks keep the readers alive
    for read in (filled(0).load, filled(0).restore, scalar_trainer(just_w, ema=0.5).restore):
        with pytest.raises(ValueError, match=r"no array with that path|but this trainer has") as error:
            read(tmp_path / "path")
        errors.append(error)
    with folders._locked(tmp_path / "path/ipujax.json", wait=False):
        pass


def test_pruning_passes_over_what_is_being_read_or_written(tmp_path):
    trainer, options = scalar_trainer(just_w), {"checkpoint_dir": tmp_path, "keep_checkpoints": 1}
    trainer.fit(ONE, **options)
    with folders.reading(tmp_path), folders.staging(tmp_path / "update-00000001.safetensors") as partial:
        trainer.fit(ONE, **options)
        assert names(tmp_path) == [partial.name, "update-00000001", "update-00000002"]
    trainer.fit(ONE, **options)
    assert names(tmp_path) == ["update-00000003"]


def test_a_save_replaces_neither_the_folder_of_a_fit_nor_what_has_appeared_meanwhile(tmp_path, monkeypatch):
    (run := tmp_path / "run").mkdir()
    with folders.claimed(run), pytest.raises(OSError, match=r"a fit is using it.*another place"):
        filled(1).save(run)
    once_before(monkeypatch, orbax_arrays, "write_own_parts", (run / "notes.txt").touch)
    with pytest.raises(OSError, match="holds other files"):
        filled(1).save(run)
    assert (names(tmp_path), names(run)) == (["run"], ["notes.txt"])


def test_what_a_killed_jobs_other_processes_still_write_gets_into_no_checkpoint(tmp_path, monkeypatch):
    write, earlier = orbax_arrays.write_own_parts, []

    def with_stragglers(folder, arrays):
        checksums = write(folder, arrays)
        for other in earlier:
            (other / "ocdbt.process_1").mkdir(parents=True)
        earlier.append(folder)
        return checksums

    monkeypatch.setattr(orbax_arrays, "write_own_parts", with_stragglers)
    for value in (1, 2):
        filled(value).save(tmp_path / "path")
    assert (names(tmp_path), list(tmp_path.rglob("*process_1")), value_in(tmp_path / "path")) == (["path"], [], 2)


@both_writes
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_takes_effect_once_nothing_is_left_over(tmp_path, monkeypatch, method, number):
    found = []
    once_before(monkeypatch, os, "fsync", lambda: signal.raise_signal(number))
    handler = signal.signal(number, lambda *_: found.append(names(tmp_path)))
    try:
        getattr(filled(1), method)(tmp_path / "path")
    finally:
        signal.signal(number, handler)
    assert (found, value_in(tmp_path / "path")) == ([["path"]], 1)


def test_a_second_ctrl_c_gives_up_an_export(tmp_path, monkeypatch):
    filled(1).export(tmp_path / "path")
    once_before(monkeypatch, os, "fsync", lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        filled(2).export(tmp_path / "path")
    assert (names(tmp_path), value_in(tmp_path / "path")) == (["path"], 1)


@both_writes
def test_ctrl_c_ends_the_wait_for_another_writer(tmp_path, monkeypatch, method):
    write = getattr(filled(1), method)
    press = threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    with folders.staging(tmp_path / "path"):
        once_before(monkeypatch, folders.fcntl, "flock", press.start)
        with pytest.raises(KeyboardInterrupt):
            write(tmp_path / "path")
    assert names(tmp_path) == []


def test_a_file_system_without_locks_serves_one_writer(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(folders.fcntl, "flock", unsupported)
    with pytest.warns(UserWarning, match=r"Cannot lock .* \(No locks available\), so see that no other run"):
        scalar_trainer(just_w).fit(ONE, epochs=2, checkpoint_dir=tmp_path, keep_checkpoints=1)
    assert names(tmp_path) == ["update-00000002"]
    assert scalar_trainer(just_w).load(tmp_path) == ["w"]


TWO_PROCESSES = """
import sys, jax, numpy as np, pytest, ipujax

def filled(value):
    return ipujax.Trainer({name: np.full(5000, value, np.float32) for name in "abc"})

trainer = filled(0)
for value in (1, 2, 3):
    filled(value).save(sys.argv[1] + "/path")
    trainer.restore(sys.argv[1] + "/path")
    assert len(np.unique(list(trainer.model.values()))) == 1
for method in ("save", "export"):
    with pytest.raises(ValueError, match="The processes found different weights at .*Give all the same"):
        trainer.load(f"{sys.argv[1]}/{method}-{jax.process_index()}")
"""


@pytest.mark.slow
def test_a_job_of_two_processes_takes_turns_with_another_writer_and_reads_one_source(tmp_path):
    (script := tmp_path / "two.py").write_text(TWO_PROCESSES)
    for index in range(2):
        filled(index).save(tmp_path / f"save-{index}")
        filled(index).export(tmp_path / f"export-{index}")
    other = filled(9)
    with ThreadPoolExecutor() as pool:
        job = pool.submit(run_python, "-m", "ipujax.launch", "-n", 2, "--ipus", 1, script, tmp_path)
        while wait([job], 0.05).not_done:
            if (tmp_path / "path").exists():
                other.save(tmp_path / "path")
        job.result()
    assert value_in(tmp_path / "path") in (3, 9)
    assert list(tmp_path.glob(".*")) == []
