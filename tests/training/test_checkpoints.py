import json
import shutil
import signal
import time
from itertools import islice
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from job import everything, make_data, make_trainer
from oracle import assert_close, assert_same
from zoo import ROOT, Noisy, column, just_w, mse, pairs, run_python, scalar_trainer, start_python

from ipujax import Layout, Precision, Trainer
from ipujax._runtime.state.arrays import Part
from ipujax._training.checkpoints import orbax_arrays
from ipujax._training.checkpoints.manifest import checksum_of_part, checksum_of_whole
from ipujax.data import Batches
from ipujax.optim import DynamicScale

JOB = ROOT / "tests/job.py"


def saved(directory):
    return sorted(int(path.name.removeprefix("update-")) for path in directory.iterdir())


def restored(path):
    trainer = make_trainer()
    trainer.restore(path)
    return everything(trainer)


@pytest.mark.slow
def test_a_run_stopped_by_signals_resumes_bit_for_bit_in_new_processes(tmp_path):
    layout = ["--layout", '{"split": 2, "replicas": 2}']
    run_python(JOB, tmp_path / "whole", *layout)
    run_python(JOB, tmp_path / "parts", *layout, "--signal", 0, 3, signal.SIGTERM.value, status=-signal.SIGTERM)
    run_python(JOB, tmp_path / "parts", *layout, "--signal", 0, 5, signal.SIGINT.value, status=-signal.SIGINT)
    assert saved(tmp_path / "parts") == [3, 5]  # in mid-epoch, and at an epoch's end
    assert "at update 5; 5 update(s) left" in run_python(JOB, tmp_path / "parts", *layout)
    assert_same(restored(tmp_path / "parts"), restored(tmp_path / "whole"))


@pytest.mark.slow
def test_twenty_kills_at_random_moments_change_nothing(tmp_path):
    options, random, directory = ["--epochs", 60, "--every", 1], np.random.default_rng(0), tmp_path / "killed"
    caught_saving = 0
    for _ in range(20):
        with start_python(JOB, directory, *options) as process:
            updates = (time.monotonic() for line in process.stdout if line.startswith("update"))
            _, second, third = islice(updates, 3)
            time.sleep(random.uniform(0, 2) * (third - second))  # anywhere in the next two updates and their saves
            process.kill()
        assert process.returncode == -signal.SIGKILL
        caught_saving += any(directory.glob(".update-*"))
    assert caught_saving
    assert "Resuming" in run_python(JOB, directory, *options[:2])
    run_python(JOB, tmp_path / "whole", *options[:2])
    assert saved(directory) == [290, 295, 300]
    assert_same(restored(directory), restored(tmp_path / "whole"))


@pytest.mark.parametrize("stop", [5, 7])
def test_resuming_at_an_epochs_end_and_in_its_middle(tmp_path, stop, capsys):
    whole, first, second = make_trainer(), make_trainer(), make_trainer()
    expected = whole.fit(make_data(), epochs=2)
    first.fit(make_data(), epochs=2, max_updates=stop, checkpoint_dir=tmp_path)
    history = second.fit(make_data(), epochs=2, checkpoint_dir=tmp_path)
    assert f"at update {stop}; {10 - stop} update(s) left" in capsys.readouterr().out
    assert_same(everything(second), everything(whole))
    assert history["loss"] == expected["loss"][1:]
    assert history.per_update["loss_scale"] == expected.per_update["loss_scale"][stop:]


@pytest.mark.slow
def test_a_checkpoint_goes_on_under_other_layouts(tmp_path):
    first = make_trainer(False, layout=Layout(split=2, replicas=2, shard_optimizer_state=True, offload="ema"))
    first.fit(make_data(), max_updates=3)
    first.save(tmp_path / "saved")
    first.fit(make_data())
    for layout in (Layout(), Layout(split=4), Layout(replicas=4)):
        other = make_trainer(False, layout=layout)
        other.restore(tmp_path / "saved")
        other.fit(make_data())
        assert_close(everything(other), everything(first))


def test_a_second_fit_runs_more_epochs_and_a_rerun_script_only_what_is_left(tmp_path):
    def script():
        trainer = scalar_trainer(just_w)
        options = {"checkpoint_dir": tmp_path, "checkpoint_every": 2, "keep_checkpoints": 2}
        return [len(trainer.fit([column(0)] * 3, epochs=n, **options)["loss"]) for n in (1, 2)], trainer.updates

    assert script() == ([1, 2], 9)
    assert saved(tmp_path) == [8, 9]
    shutil.rmtree(tmp_path / "update-00000009")
    with pytest.warns(UserWarning, match="skipped forward"):
        assert script() == ([0, 1], 9)


class Reshuffled:
    def __init__(self):
        self.random = np.random.default_rng(0)

    def __iter__(self):
        return map(column, self.random.permutation(4))


def grain_source():
    grain = pytest.importorskip("grain")
    return grain.MapDataset.source(list(map(column, range(4)))).shuffle(1).repeat(3).to_iter_dataset()


@pytest.mark.parametrize(
    ("make", "warns"),
    [
        (lambda: (column(i) for i in range(12)), True),
        (Reshuffled, True),
        pytest.param(grain_source, False, marks=pytest.mark.slow),
    ],
)
def test_the_position_counts_consumed_batches_not_prefetched_ones(tmp_path, make, warns, recwarn):
    def losses(**options):
        trainer = scalar_trainer(lambda m, x: m["w"] * 0 + x[0])
        return trainer.fit(make(), updates_per_epoch=12, prefetch=5, **options).per_update["loss"]

    assert losses(max_updates=6, checkpoint_dir=tmp_path) + losses(checkpoint_dir=tmp_path) == losses()
    assert any("skipped forward" in str(warning.message) for warning in recwarn) == warns


def test_an_error_in_the_data_saves_what_was_trained(tmp_path):
    with pytest.raises(TypeError, match="no numeric array"):
        scalar_trainer(just_w).fit([column(0)] * 3 + ["text"], checkpoint_dir=tmp_path, updates_per_execution=2)
    assert saved(tmp_path) == [3]


@pytest.mark.parametrize(
    ("loss_fn", "what"),
    [(lambda m, x: m["w"] + jnp.log(x[0]), "the loss"), (lambda m, x: jnp.sqrt((1 - m["w"]) * x[0]), "a weight")],
)
def test_a_non_finite_run_stops_and_keeps_the_good_checkpoints(tmp_path, loss_fn, what):
    trainer = scalar_trainer(loss_fn, optax.sgd(0.01))
    with pytest.raises(FloatingPointError, match=f"{what} is not finite.* at update 3.*learning rate"):
        trainer.fit([column(x) for x in (1, 1, 0, 1)], checkpoint_dir=tmp_path, checkpoint_every=1, keep_checkpoints=1)
    assert saved(tmp_path) == [2]


def test_other_settings_warn_and_other_data_is_refused(tmp_path):
    scalar_trainer(just_w, precision=Precision(loss_scale=2)).fit(
        Batches(np.zeros(8), 2), max_updates=1, checkpoint_dir=tmp_path
    )
    for name, value in (("micro_batches", 2), ("reduction", "sum")):
        trainer = scalar_trainer(just_w, precision=Precision(loss_scale=16), **{name: value})
        with pytest.warns(UserWarning, match=f"trained with {name}="):
            trainer.restore(tmp_path)
    assert trainer.step(column(0))["loss_scale"] == 16
    for data, options, message in [
        (Batches(np.zeros(8), 4), {}, "data position does not suit"),
        (Batches(np.zeros(8), 2), {"updates_per_epoch": 2}, "middle of an epoch"),
    ]:
        with pytest.raises(ValueError, match=message):
            scalar_trainer(just_w, precision=Precision(loss_scale=2)).fit(data, checkpoint_dir=tmp_path, **options)


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    path = tmp_path_factory.mktemp("good") / "checkpoint"
    trainer = make_trainer(width=200)
    trainer.fit(make_data(), max_updates=1)
    trainer.save(path)
    return path, trainer


def flip_a_byte(path):
    """Of a weight, since the file also has index nodes that nothing reads."""
    weight = np.asarray(orbax_arrays.open_arrays(path / "arrays")["model/layers/1/kernel"])
    mark = weight[-1, -4:].tobytes()
    [file] = [own for own in (path / "arrays").rglob("*") if own.is_file() and mark in own.read_bytes()]
    file.write_bytes(file.read_bytes().replace(mark, bytes([mark[0] ^ 0x10]) + mark[1:]))


def edit(old, new):
    return lambda path: (path / "ipujax.json").write_text((path / "ipujax.json").read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_byte, "is damaged"),
        (lambda path: shutil.rmtree(path / "arrays"), "is damaged"),
        (lambda path: shutil.rmtree(path / "arrays/ocdbt.process_0"), "is damaged"),
        (lambda path: (path / "ipujax.json").write_text("{"), "is damaged"),
        (edit('"taken": 1', '"taken": 2'), "is damaged"),
        (edit('"format": 2', '"format": 3'), "has format 3.*Upgrade"),
        (shutil.rmtree, "Give a path"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_changes_nothing(good, tmp_path, damage, message):
    path, trainer = good
    before = everything(trainer)
    damage(shutil.copytree(path, tmp_path / "copy"))
    with pytest.raises((ValueError, FileNotFoundError), match=f"copy.*{message}"):
        trainer.restore(tmp_path / "copy")
    assert_same(everything(trainer), before)


def test_load_finds_damage_before_it_overwrites_anything(tmp_path):
    Trainer(Noisy(width=200)).save(tmp_path / "saved")
    flip_a_byte(tmp_path / "saved")
    trainer = Trainer(Noisy(width=200))
    trainer.load({"layers/0/bias": np.ones(200)})
    before = trainer.model
    with pytest.raises(ValueError, match=r"is damaged.*fails its checksum"):
        trainer.load(tmp_path / "saved")
    assert_same(trainer.model, before)


def test_stock_orbax_reads_the_arrays_by_name_and_in_their_true_shapes(tmp_path):
    import orbax.checkpoint as ocp

    layout = Layout(split=3, replicas=2, shard_optimizer_state=True)  # 7 divides by neither
    trainer = make_trainer(width=7, layout=layout, trainable=nnx.All(nnx.Param, nnx.Not(nnx.PathContains(2))))
    trainer.step(pairs(8))
    trainer.save(tmp_path / "saved")
    arrays, model = ocp.PyTreeCheckpointer().restore(tmp_path / "saved/arrays"), trainer.model
    expected = {f"model/layers/{i}/kernel": layer.kernel[...] for i, layer in enumerate(model.layers)}
    expected["optimizer/0/mu/layers/1/kernel"] = trainer.optimizer_state[0].mu["layers"][1]["kernel"][...]
    expected |= {"ema/layers/1/bias": trainer.ema_model.layers[1].bias[...], "updates": 1}
    assert_same({name: arrays[name] for name in expected}, expected)


def test_a_part_that_is_too_large_for_one_chunk_is_divided(tmp_path, monkeypatch):
    monkeypatch.setattr(orbax_arrays, "_LARGEST_CHUNK_BYTES", 64)
    model = {"w": np.arange(105, dtype="f4").reshape(15, 7)}
    Trainer(model, layout=Layout(split=1)).save(tmp_path / "saved")
    stored = orbax_arrays.open_arrays(tmp_path / "saved/arrays")["model/w"]
    assert stored.chunk_layout.read_chunk.shape == (5, 1)
    assert_same(np.asarray(stored), model["w"])


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float32", "float64", "complex64"])
def test_a_checksum_ignores_the_cut_but_sees_every_bit_and_the_order(dtype):
    array = np.random.default_rng(0).normal(size=(5, 3)).clip(0).astype(jnp.dtype(dtype))
    whole = checksum_of_whole(array)
    regions = [(slice(a, b), slice(c, d)) for a, b in ((0, 2), (2, 5)) for c, d in ((0, 1), (1, 3))]
    assert sum(checksum_of_part(Part(region, array[region])) for region in regions) % 2**64 == whole
    others = [array[::-1], array.T.reshape(5, 3)]
    for bit in range(array.nbytes * 8):
        others.append(changed := array.copy())
        changed.reshape(-1).view(np.uint8)[bit // 8] ^= 1 << bit % 8
    assert whole not in map(checksum_of_whole, others)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"width": 7}, r"float32\[200\] for model/layers/0/bias, but this trainer has float32\[7\]"),
        ({"norm": False}, "for model/norm/.* has nothing"),
        ({"precision": Precision(weights="bfloat16")}, "this trainer has bfloat16"),
        ({"optimizer": optax.sgd(1.0)}, "optimizer/.*weights_only=True"),
        ({"ema": None}, "ema.*weights_only=True"),
    ],
)
def test_another_trainers_checkpoint_is_refused(good, changes, message):
    with pytest.raises(ValueError, match=message):
        make_trainer(**{"width": 200} | changes).restore(good[0])


def test_weights_only_suits_another_optimizer_and_an_abstract_model(good):
    head = nnx.All(nnx.Param, nnx.PathContains(3))
    trainer = Trainer(nnx.eval_shape(lambda: Noisy(True, 200)), mse, optax.sgd(0.1), trainable=head, ema=0.5)
    trainer.restore(good[0], weights_only=True)
    assert_same((trainer.model, trainer.ema_model, trainer.updates), (good[1].model, good[1].model, 0))
    assert np.isfinite(trainer.step(pairs(4))["loss"])


def test_saving_replaces_a_checkpoint_but_no_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for w in (1.0, 2.0):
        scalar_trainer(just_w, w=w).save("relative")
    trainer = scalar_trainer(just_w)
    Path("relative").rename(".relative.previous")  # as a kill between the two renames would leave it
    trainer.restore("relative")
    assert trainer.model["w"] == 2
    with pytest.raises(OSError, match="holds other files"):
        trainer.save(tmp_path)


@pytest.mark.thorough
def test_a_full_disk_leaves_the_trainer_and_the_old_checkpoint_whole(tmp_path):
    script = """
import resource, signal, sys, job, oracle
trainer, other = job.make_trainer(width=200), job.make_trainer(width=200, seed=1)
trainer.save(sys.argv[1])
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
try:
    other.save(sys.argv[1])
except OSError as error:
    print(error)
other.restore(sys.argv[1])
oracle.assert_same(job.everything(other), job.everything(trainer))
"""
    assert f"Could not save the checkpoint {tmp_path / 'saved'}" in run_python("-c", script, tmp_path / "saved")
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


class Fixture(nnx.Module):
    """The model in the committed checkpoint. Neither may change."""

    def __init__(self):
        self.w = nnx.Param(jnp.zeros(2))
        self.frozen = nnx.LoRAParam(jnp.array([3], jnp.bfloat16))
        self.empty = nnx.Variable(jnp.zeros(0))
        self.mean = nnx.BatchStat(jnp.float32(0))
        self.rngs = nnx.Rngs(7)


def fixture_trainer():
    def loss_fn(model, x):
        model.mean[...] += x[0] + 0 * jax.random.uniform(model.rngs())
        return model.w[...].sum() * x[0]

    precision = Precision(loss_scale=DynamicScale(initial=2, growth_interval=2))
    return Trainer(
        Fixture(), loss_fn, optax.sgd(1.0, momentum=0.5), ema=0.5, precision=precision, trainable=nnx.PathContains("w")
    )


@pytest.mark.parametrize(("version", "joined"), [(1, True), (1, False), (2, True)])
def test_a_checkpoint_of_every_released_format_always_loads(version, joined, tmp_path):
    fixture = Path(__file__).parent / f"checkpoint-v{version}"  # after the batches 1, 2 and 3 of the four below
    path = shutil.copytree(fixture, tmp_path / "hidden=[64,64]")
    assert json.loads((path / "ipujax.json").read_text())["format"] == version
    if not joined:  # format 1 was left so under such a name
        (path / "arrays/manifest.ocdbt").unlink()
        shutil.rmtree(path / "arrays/d")
    trainer = fixture_trainer()
    trainer.restore(path)
    history = trainer.fit(Batches(column(1, 2, 3, 4), 1))
    model = trainer.model
    assert list(model.w[...]) == [-(1 + 2.5 + 4.25 + 6.125)] * 2
    assert list(trainer.ema_model.w[...]) == [-1 / 16 - 3.5 / 8 - 7.75 / 4 - 13.875 / 2] * 2
    assert (model.mean[...], model.rngs.default.count[...], model.frozen[0], trainer.updates) == (10, 4, 3, 4)
    assert (history.per_update["loss_scale"], history["loss"]) == ([8], [(0 - 4 - 21 - 62) / 4])
