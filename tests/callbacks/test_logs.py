"""`CSVLogger` and `TensorBoard`."""

import csv
import shutil
import signal

import pytest
from zoo import column, just_w, logged_events, run_python, scalar_trainer

from ipujax.callbacks import CSVLogger, TensorBoard

pytestmark = pytest.mark.filterwarnings("ignore:This .* cannot save")


def test_tensorboard(tmp_path):
    scalar_trainer(lambda m, x: m["w"] * 0 + x.mean()).fit([column(3), column(5)], callbacks=[TensorBoard(tmp_path)])
    found = [event for event in logged_events(tmp_path) if event[1].endswith("loss")]
    assert found == [(1, "update/loss", 3), (2, "update/loss", 5), (2, "epoch/loss", 4)]


def logging_run(folder, updates, *others):
    loggers = [CSVLogger(folder / "log.csv", every="update"), TensorBoard(folder / "board"), *others]
    options = {"checkpoint_dir": folder / "run", "checkpoint_every": 2, "max_updates": updates}
    scalar_trainer(just_w).fit([column(0)] * 9, callbacks=loggers, **options)
    rows = csv.DictReader((folder / "log.csv").read_text("utf-8-sig").splitlines())
    steps = [step for step, tag, _ in logged_events(folder / "board") if tag == "update/loss"]
    return [int(row["update"]) for row in rows], steps


@pytest.mark.parametrize(
    "edit",
    [
        lambda raw: raw,
        lambda raw: raw[:-5],
        lambda raw: b"\xef\xbb\xbf" + raw.replace(b"\r\n", b"\n").rstrip(),
    ],
    ids=["untouched", "torn", "saved by an editor"],
)
def test_logs_have_each_update_once_when_a_checkpoint_is_lost(tmp_path, edit):
    logging_run(tmp_path, 4)
    shutil.rmtree(tmp_path / "run/update-00000004")
    (tmp_path / "log.csv").write_bytes(edit((tmp_path / "log.csv").read_bytes()))
    assert logging_run(tmp_path, 4) == ([1, 2, 3, 4], [1, 2, 3, 4])


@pytest.mark.slow
def test_a_kill_before_the_first_checkpoint_takes_back_only_this_runs_rows(tmp_path):
    logging_run(tmp_path, 2)
    shutil.rmtree(tmp_path / "run")
    program = """
import os, pathlib, sys, callbacks.test_logs as tests
from callbacks.mishaps import At
tests.logging_run(pathlib.Path(sys.argv[1]), 3, At("on_update", 2, lambda _: os.kill(os.getpid(), 9)))
"""
    run_python("-c", program, tmp_path, status=-signal.SIGKILL)
    assert logging_run(tmp_path, 3) == ([1, 2, 1, 2, 3], [1, 2, 1, 2, 3])


def test_another_runs_rows_are_never_removed(tmp_path):
    logging_run(tmp_path, 2)
    scalar_trainer(just_w).fit([column(0)], callbacks=[CSVLogger(tmp_path / "log.csv", every="update")])
    with pytest.warns(UserWarning, match="rows of another run"):
        assert logging_run(tmp_path, 3)[0] == [1, 2, 1, 3]


def test_rows_that_are_not_logged_again_are_set_aside(tmp_path):
    logging_run(tmp_path, 2)
    logs = {"loss": 77.0, "grad_norm": 1.0}
    CSVLogger(tmp_path / "log.csv", every="update").on_update(None, 5, logs)
    with pytest.warns(UserWarning, match="have moved to"):
        assert logging_run(tmp_path, 3)[0] == [1, 2, 3]
    (row,) = csv.DictReader((tmp_path / "log.csv.superseded").read_text().splitlines())
    assert row == {"update": "5", "loss": "77.0", "grad_norm": "1.0"}


def test_another_runs_event_file_is_never_cut(tmp_path):
    logging_run(tmp_path, 2)
    shutil.rmtree(tmp_path / "board")
    scalar_trainer(just_w).fit([column(0)] * 4, callbacks=[TensorBoard(tmp_path / "board")])
    with pytest.warns(UserWarning, match="lacks events"):
        assert logging_run(tmp_path, 3)[1] == [1, 2, 3, 4, 3]


def test_a_fit_that_logged_nothing_lays_no_claim_to_later_rows(tmp_path):
    logger = CSVLogger(tmp_path / "log.csv", every="update")
    with pytest.raises(TypeError):
        scalar_trainer(just_w).fit(["bad"], checkpoint_dir=tmp_path / "run", callbacks=[logger])
    scalar_trainer(just_w).fit([column(0)] * 2, callbacks=[logger])
    assert logging_run(tmp_path, 1)[0] == [1, 2, 1]
