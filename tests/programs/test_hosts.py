"""Real processes, over gloo on loopback."""

import json
import signal

import pytest
from job import everything, make_data, make_trainer
from oracle import assert_close
from zoo import ROOT, pairs, run_python

from ipujax import Layout
from ipujax.launch import _parse

JOB = ROOT / "tests/job.py"
LAUNCH = ["-m", "ipujax.launch", "-n", 2, "--ipus", 2]


def restored(path, norm=False):
    trainer = make_trainer(norm)
    trainer.restore(path)
    return everything(trainer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "foreign"),
    [({"split": 4}, 0), ({"split": 2, "replicas": 2, "shard_optimizer_state": True, "offload": "ema"}, 8)],
    ids=["stages across processes", "replicas across processes"],
)
def test_two_processes_of_two_devices_equal_one_of_four(tmp_path, layout, foreign):
    lines = run_python(*LAUNCH, JOB, tmp_path, "--layout", json.dumps(layout), "--own-rows").splitlines()
    alone = make_trainer(layout=Layout(**layout))
    alone.fit(list(make_data()), epochs=2)
    assert_close(restored(tmp_path, norm=True), everything(alone))
    assert lines.count(f"foreign rows {foreign}") == lines.count("update 1") == 1
    assert_close(
        json.loads(lines[-1]), [alone.evaluate(pairs(7))["loss"], alone.predict(pairs(7)[0], ema=True).tolist()]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("process", "number", "restart"), [(1, signal.SIGKILL, LAUNCH), (0, signal.SIGKILL, []), (1, signal.SIGTERM, [])]
)
def test_a_killed_process_ends_the_job_and_a_restart_resumes(tmp_path, process, number, restart):
    job = [JOB, tmp_path, "--no-norm", "--layout", '{"split": 2, "replicas": 2}']
    error = run_python(*LAUNCH, *job, "--signal", process, 7, number.value, status=1, timeout=120)
    # Processes agree on a SIGTERM, save, and all end by it, so either may be seen to end first.
    named = (0, 1) if number == signal.SIGTERM else (process,)
    assert any(f"process {index} was killed by {number.name}" in error for index in named), error
    assert f"at update {7 if number == signal.SIGTERM else 5};" in run_python(*restart, *job)
    whole = make_trainer(False)
    whole.fit(make_data(), epochs=2)
    assert_close(restored(tmp_path), everything(whole))


@pytest.mark.slow
def test_an_experiment_runs_unchanged_and_speaks_once():
    out = run_python(*LAUNCH, "-m", "experiments.ema_regression", "--replicas", 4)
    assert out.count("Losses of update 1") == 1
    assert "leaves some of the 2 processes with none" in run_python(
        *LAUNCH, "-m", "experiments.ema_regression", status=1
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("job.py", "say how many processes"),
        ("--cluster -n 2 job.py", "leave out -n"),
        ("-n 2 --process-id 0 job.py", "go together"),
        ("-n 2 --coordinator 127.0.0.1:1 --process-id 2 job.py", "from 0 to 1"),
        ("-n 2 --ipus 0 job.py", "at least 1"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit):
        _parse(arguments.split())
    assert message in capsys.readouterr().err
