"""The experiments, as their users start them."""

import json
import os
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from zoo import STOCK_COMPILER, run_python

from experiments import _common, ema_regression, lstm_split, transformer

slow = pytest.mark.slow


def run(tmp_path, name, *arguments, **options):
    out = run_python("-m", f"experiments.{name}", *arguments, "--json", tmp_path / "out.json", cwd=tmp_path, **options)
    return out, json.loads((tmp_path / "out.json").read_text())


@pytest.fixture
def run_here(tmp_path, monkeypatch, capsys):
    """Like `run`, but quicker. Only a new process shows that an experiment makes the devices that it needs."""

    def in_this_process(name, *arguments):
        experiment = import_module(f"experiments.{name}")
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments), "--json", "out.json"])
        _common.run(experiment.parser, experiment.main)
        return capsys.readouterr().out, json.loads((tmp_path / "out.json").read_text())

    return in_this_process


@pytest.fixture
def reviews(tmp_path):
    random = np.random.default_rng(0)
    rows = [f"a {['dull', 'great'][i % 2]} film {random.integers(9)};{['neg', 'pos'][i % 2]}" for i in range(100)]
    (tmp_path / "reviews.csv").write_text("\n".join(["Review;Sentiment", *rows]))
    return tmp_path / "reviews.csv"


@pytest.fixture
def real_images():
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        pytest.skip("needs real data: install dataset-fashion-mnist")


@slow
def test_lstm_split_with_uneven_slices(tmp_path):
    out, results = run(
        tmp_path, "lstm_split", "--seq-len", 20, "--checkpoints", 2, "--updates", 3, "--device-mapping", "1,0"
    )
    assert "20 steps do not split evenly into 3 slices" in out
    none, two = results["runs"]
    assert len(results["losses"]) == 3
    assert none["losses"][0] == pytest.approx(two["losses"][0], rel=1e-5)
    assert results["peak_bytes"] > results["seconds_per_update"] > 0


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("lstm_split", ["--seq-len", 8]),
        ("imdb", ["--data", "reviews.csv", "--micro-batches", 1]),
        ("fashion_cnn", ["mixed"]),
        ("gradient_normalisation", []),
        ("ema_regression", ["--updates", 2]),
        ("transformer", ["--data", "reviews.csv", "--layers", 1, "--seq-len", 4, "--split", 2, "--executor", "mpmd"]),
    ],
)
def test_every_experiment_profiles_and_trains_only_if_asked(name, options, tmp_path, reviews, real_images, run_here):
    out, results = run_here(name, *options, "--profile", "trace.json")
    assert "The slowest stage is" in out
    assert len(results["losses"]) == (2 if "--updates" in options else 0)
    assert "stage 0 forward" in (tmp_path / "trace.json").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--profile", "--plan"], "--profile has no effect with --plan"),
        (["--profile", "trace.txt"], "must end in .json"),
        (["--profile", "nowhere/trace.json"], "a folder that exists"),
        (["--profile", "a.json", "--json", "a.json"], "the same file"),
    ],
)
def test_a_profile_that_could_not_be_kept_is_refused(options, message, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["ema_regression", *options])
    monkeypatch.setattr("jax.config.update", lambda *_: None)
    with pytest.raises(SystemExit) as error:
        _common.run(ema_regression.parser, ema_regression.main)
    assert message in capsys.readouterr().err + str(error.value)


@slow
def test_lstm_split_at_full_size(tmp_path):
    none, seven = run(tmp_path, "lstm_split", env=STOCK_COMPILER)[1]["runs"]
    assert none["losses"] == pytest.approx(seven["losses"], rel=1e-5)


@slow
def test_lstm_split_sweep_with_graphcores_readout(tmp_path, run_here):
    out, results = run_here("lstm_split", "--seq-len", 8, "--readout", "slices", "--sweep", "--epochs", 2)
    assert "Every row is the model that reads 8 slice(s)" in out
    runs = results["runs"]
    assert [row["checkpoints"] for row in runs] == [0, 1, 3, 7]
    assert [row["losses"][0] for row in runs] == pytest.approx([runs[0]["losses"][0]] * 4, rel=1e-4)
    assert (tmp_path / "lstm_split_sweep.png").stat().st_size


@slow
def test_the_longest_sequence_fits_and_the_next_does_not():
    args = lstm_split.parser.parse_args(["--budget", "GC200"])
    layout = lstm_split.choose_layout(args, lstm_split.LAYOUT, 2)
    longest = lstm_split.longest_sequence(args, layout, 7)
    trainer = lstm_split.make_trainer(args, layout, 7)
    assert [trainer.plan(lstm_split.make_batch(args, n)).memory.fits for n in (longest, longest + 8)] == [True, False]
    assert longest > 1.5 * lstm_split.longest_sequence(args, layout, 0)


@pytest.mark.parametrize(("options", "decay"), [([], 0.9), (["--replicas", "2", "--ema-factor", "0.5"], 0.5)])
def test_ema_regression_equals_its_closed_form(options, decay, capsys):
    results = ema_regression.main(ema_regression.parser.parse_args([*options, "--batch-size", "4"]))
    x = np.random.default_rng(0).random((64, 512), np.float32).astype(float)
    assert results["micro_losses"] == pytest.approx(4 * x.sum(1).reshape(16, 4).mean(1), rel=1e-5)
    assert len(capsys.readouterr().out.splitlines()[0].split(":")[1].split()) == 16
    gradient = x.sum(0) / 1024
    for name, expected in (("weights", 1 - gradient), ("ema_weights", 1 - (1 - decay) * gradient)):
        summary = pytest.approx({"mean": expected.mean(), "min": expected.min(), "max": expected.max()}, rel=1e-6)
        assert results[f"{name}1"] == results[f"{name}2"] == summary


@slow
def test_the_gradient_normalisation_table(tmp_path):
    table, stages = run(tmp_path, "gradient_normalisation")[0].split("\n\n")
    errors, weights = zip(*(line.split()[-2:] for line in table.splitlines()[1:]), strict=True)
    assert (errors, weights) == (("1",) * 21, ("1.9999995",) * 19 + ("NaN", "1.0"))
    assert [line.split()[:3] for line in stages.splitlines()[3:]] == [["0", "0", "first"], ["1", "1", "second"]]


@slow
@pytest.mark.parametrize(
    "name", ["lstm_split", "gradient_normalisation", "ema_regression", "fashion_cnn", "imdb", "transformer"]
)
def test_every_experiment_takes_the_common_options(name, tmp_path, reviews, request, run_here):
    own = {"lstm_split": ["--seq-len", 8], "fashion_cnn": ["float32"], "imdb": ["--data", reviews]}.get(name, [])
    own += ["--data", reviews, "--layers", 1, "--seq-len", 8] * (name == "transformer")
    if name == "fashion_cnn":
        request.getfixturevalue("real_images")
    assert "--device-mapping" in import_module(f"experiments.{name}").parser.format_help()
    common = [*own, "--seed", 1, "--micro-batches", 2]
    alone = run_here(name, *common, "--updates", 3, "--split", 1)[1]
    spread = run(
        tmp_path, name, *common, "--updates", 3, "--split", 2, "--replicas", 2, "--schedule", "1f1b", "--recompute"
    )[1]
    assert len(alone["losses"]) == 3
    assert spread["losses"] == pytest.approx(alone["losses"], rel=1e-3)
    assert spread["seconds_per_update"] > 0
    start = partial(run, tmp_path) if name == "transformer" else run_here  # its search makes devices of its own
    assert "Memory on each device" in start(name, *common, "--plan")[0]


@slow
@pytest.mark.parametrize("layout", [["--executor", "mpmd"], ["--stage-mesh", "model=2"]])
def test_an_experiment_takes_an_executor_and_a_stage_mesh(layout, tmp_path):
    assert run(tmp_path, "gradient_normalisation", *layout)[1]["weight"] == pytest.approx(1.9999995, abs=1e-7)


@slow
def test_imdb_resumes_and_scores_text(tmp_path, reviews, run_here):
    options = ["--checkpoint-dir", tmp_path / "run", "--micro-batches", 1]
    run_here("imdb", *options, "--data", reviews, "--updates", 8)
    out, results = run(tmp_path, "imdb", *options, "--data", reviews, "--updates", 20)
    assert "at update 8; 12 update(s) left" in out
    assert (len(results["losses"]), results["accuracy"]) == (12, 1)
    good, bad = run(tmp_path, "imdb", *options, "--predict", "A GREAT film 1!", "a dull film 1")[1]["scores"]
    assert bad < 0.5 < good
    reviews.write_text(reviews.read_text().replace("film", "play"))
    assert "other reviews" in run_python("-m", "experiments.imdb", *options, "--data", reviews, status=1)


@slow
def test_imdb_accuracy_on_the_real_reviews(tmp_path):
    if not (path := Path(os.environ.get("IPUJAX_DATA", "")) / "imdb-train.csv.gz").is_file():
        pytest.skip("needs real data: set IPUJAX_DATA to a folder with imdb-train.csv.gz")
    results = run(tmp_path, "imdb", "--data", path.resolve(), env=STOCK_COMPILER)[1]
    assert len(results["losses"]) == 96
    assert results["accuracy"] >= 0.78


@slow
@pytest.mark.parametrize("precision", ["mixed", "float32"])
def test_fashion_cnn_accuracy_after_one_epoch(tmp_path, precision, real_images):
    assert run(tmp_path, "fashion_cnn", precision, "--epochs", 1, env=STOCK_COMPILER)[1]["accuracy"] >= 0.83


def test_the_transformer_cuts_texts_into_rows_of_words():
    rows = transformer.encode(["one two one three one", "...", "two"], 3)
    assert rows.tolist() == [[1, 4, 5, 4], [1, 6, 4, 0], [1, 5, 0, 0]]
    with pytest.raises(ValueError, match="no words"):
        transformer.encode([""], 3)


def test_the_transformer_trains_on_what_records_say(tmp_path, monkeypatch):
    def stop(texts, length):
        raise StopIteration(texts)

    monkeypatch.setattr(transformer, "encode", stop)
    messages = [{"role": "user", "content": "c"}, {"role": "assistant", "content": "d"}]
    (tmp_path / "text").write_text('{"text": "ab"}\n' + json.dumps({"messages": messages}))
    with pytest.raises(StopIteration) as stopped:
        transformer.main(transformer.parser.parse_args(["--data", str(tmp_path / "text"), "--layers", "1"]))
    assert stopped.value.value == ["ab", "c\nd"]


@slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lstm_split", "--schedule", "fast"], "Unknown schedule"),
        (["lstm_split", "--epochs", 2, "--updates", 2], "Give one of them"),
        (["lstm_split", "--budget", "GC2"], "does not fit"),
        (["ema_regression", "--plan", "--updates", 2], "--updates has no effect with --plan"),
        (["fashion_cnn", "float32", "--use-float16-partials"], "Use it with `mixed`"),
        (["fashion_cnn", "mixed", "--data", "nowhere"], "nowhere"),
        (["imdb", "--predict", "fine"], "--checkpoint-dir"),
    ],
)
def test_errors_are_one_line_without_a_traceback(arguments, message):
    error = run_python("-m", f"experiments.{arguments[0]}", *arguments[1:], status=1)
    assert message in error
    assert "Traceback" not in error


@slow
def test_a_second_run_compiles_nothing_new(tmp_path):
    environment = STOCK_COMPILER | {"XDG_CACHE_HOME": str(tmp_path), "JAX_COMPILATION_CACHE_DIR": None}
    entries = []
    for _ in range(2):
        run_python("-m", "experiments.ema_regression", env=environment)
        entries.append({path.name for path in (tmp_path / "ipujax/compiled").iterdir()})
    assert any("update" in name for name in entries[0])
    assert entries[0] == entries[1]
