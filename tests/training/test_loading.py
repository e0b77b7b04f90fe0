"""`load`, `export`, and checkpoints without the frozen weights."""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from job import everything, make_data, make_trainer
from oracle import PlainLoop, assert_close, assert_same
from safetensors import safe_open
from safetensors.numpy import load_file, save, save_file
from zoo import Noisy, chain, column, just_w, mse, pairs, scalar_trainer

from ipujax import Layout, Precision, Trainer
from ipujax.data import Batches

ADAM = optax.adam(0.01, eps=1e-3)
WIDTH, RANK = 256, 4


def by_path(model, *filters):
    flat = nnx.to_flat_state(nnx.state(model, *filters))
    raw = lambda x: jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x  # noqa: E731
    return {"/".join(map(str, path)): np.asarray(raw(variable[...])) for path, variable in flat}


def size_of(path):
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


@pytest.fixture(scope="module")
def trained():
    trainer = make_trainer(layout=Layout(split=3))
    trainer.fit(make_data(), max_updates=2)
    return trainer


def test_an_export_is_read_by_the_safetensors_library(trained, tmp_path):
    for options, expected in [
        ({}, by_path(trained.model)),
        ({"ema": True}, by_path(trained.ema_model)),
        ({"only": nnx.BatchStat}, by_path(trained.model, nnx.BatchStat)),
    ]:
        trained.export(tmp_path / "new folder" / "model.safetensors", **options)
        assert_same(load_file(tmp_path / "new folder" / "model.safetensors"), expected)
    assert len(list((tmp_path / "new folder").iterdir())) == 1


def test_every_type_and_odd_shape_survives_an_export_and_a_checkpoint(tmp_path):
    model = {name: np.arange(3).astype(jnp.dtype(name)) for name in ("bfloat16", "float16", "bool", "int8", "uint32")}
    model |= {"scalar": np.float32(2), "empty": np.zeros((0, 2), "f4"), '"<é>/..': np.ones((5, 1), "f4")}
    Trainer(model).export(tmp_path / "file")
    Trainer(model).save(tmp_path / "folder")
    assert {name: array.dtype for name, array in load_file(tmp_path / "file").items()} == {
        name: array.dtype for name, array in model.items()
    }
    for source in ("file", "folder"):
        trainer = Trainer(jax.eval_shape(lambda: model))
        trainer.load(tmp_path / source)
        assert_same(trainer.model, model)


@pytest.mark.parametrize("kind", ["model", "state", "mapping", "tuples", "npz", "safetensors", "checkpoint"])
def test_load_takes_the_models_arrays_and_changes_nothing_else(trained, kind, tmp_path):
    model, trainer = trained.model, make_trainer()
    trained.export(tmp_path / "safetensors")
    trained.save(tmp_path / "checkpoint")
    np.savez(tmp_path / "arrays.npz", **by_path(model))
    with np.load(tmp_path / "arrays.npz") as npz:
        in_memory = {"model": model, "state": nnx.state(model), "mapping": by_path(model), "npz": npz}
        in_memory["tuples"] = dict(nnx.to_flat_state(nnx.state(model)))
        assert sorted(trainer.load(in_memory.get(kind, tmp_path / kind))) == sorted(by_path(model))
    assert_same(trainer.model, model)
    fresh = make_trainer()
    assert_same(by_path(trainer.ema_model, nnx.Param), by_path(fresh.ema_model, nnx.Param))
    assert_same((trainer.optimizer_state, trainer.updates), (fresh.optimizer_state, 0))


def test_load_in_mid_run_keeps_the_optimizer_and_takes_only_what_the_filter_selects():
    trainer, loop = Trainer(chain(2), mse, ADAM), PlainLoop(chain(2), mse, ADAM)
    other = chain(2, seed=1)
    trainer.step(pairs(2))
    loop.step(pairs(2))
    assert trainer.load(other, only=nnx.PathContains("kernel")) == ["stages/0/0/kernel", "stages/1/0/kernel"]
    loop.params = nnx.merge_state(loop.params, nnx.state(other, nnx.PathContains("kernel")))
    trainer.step(pairs(2))
    loop.step(pairs(2))
    assert_close((trainer.model, trainer.optimizer_state, trainer.updates), (loop.model, loop.state, 2))


def test_an_abstract_model_is_filled_by_several_loads_and_then_starts_its_optimizer_and_average():
    model, optimizer = Noisy(), optax.contrib.schedule_free_sgd(0.1)  # its state starts from the weights
    trainer = Trainer(nnx.eval_shape(Noisy), mse, optimizer, ema=0.5)
    trainer.load(model, only=nnx.Param)
    with pytest.raises(ValueError, match="no values for dropout/rngs/count, dropout/rngs/key"):
        trainer.step(pairs(2))
    trainer.load(model, only=nnx.RngState)
    assert_same(everything(trainer), everything(Trainer(model, mse, optimizer, ema=0.5)))


def test_load_casts_to_the_trainers_types():
    trainer = scalar_trainer(just_w, precision=Precision(weights="bfloat16"))
    for value in (np.float64(1.5), 2, np.array(3, ">f4"), jnp.float16(4)):
        assert trainer.load({"w": value}) == ["w"]
        assert (float(trainer.model["w"]), trainer.model["w"].dtype) == (float(value), jnp.bfloat16)


@pytest.mark.slow
def test_load_takes_pytorch_tensors():
    torch = pytest.importorskip("torch")
    trainer = Trainer({"w": np.zeros((2, 3), "f4")})
    trainer.load({"w": torch.arange(6.0, dtype=torch.bfloat16, requires_grad=True).reshape(3, 2).T})
    assert_same(trainer.model["w"], np.arange(6.0).reshape(3, 2).T)


def test_any_name_of_a_tied_weight_will_do_if_they_agree():
    class Tied(nnx.Module):
        def __init__(self):
            self.first = self.second = nnx.Param(jnp.zeros(2))

    trainer = Trainer(Tied)
    assert trainer.load({"second": column(1, 2)}) == trainer.load({"first": [3, 4], "second": [3, 4]}) == ["first"]
    with pytest.raises(ValueError, match="second: it is tied to first"):
        trainer.load({"first": column(1, 2), "second": column(1, 3)})
    assert list(trainer.model.second[...]) == [3, 4]
    trainer.load({"first": column(1, 2), "second": column(1, 3)}, only=nnx.PathContains("second"))
    assert list(trainer.model.first[...]) == [1, 3]


def test_a_bad_source_is_named_and_changes_nothing(tmp_path):
    trainer, good = Trainer(Noisy()), {"layers/0/bias": np.ones(6)}
    save_file({name: np.float32(array) for name, array in good.items()}, tmp_path / "whole.safetensors")
    (tmp_path / "cut").write_bytes((tmp_path / "whole.safetensors").read_bytes()[:-1])
    Trainer(Noisy(width=200), mse, ADAM).save(tmp_path / "wide")
    for source, only, message in [
        (good | {"layers/1/weight": np.ones((6, 6))}, ..., "layers/1/weight: the model has no array.*layers/1/"),
        (good | {"layer/1/kernel": np.ones((6, 6))}, nnx.Param, "layer/1/kernel: the model has no array"),
        (good | {"layers/1/bias": np.ones(7)}, ..., r"layers/1/bias: the trainer has float32\[6\].*float64\[7\]"),
        (good | {"dropout/rngs/count": 0.5}, ..., r"has uint32\[\], but the source has float64"),
        (good | {"layers/1/bias": "zeros"}, ..., "no array of numbers"),
        (good, nnx.BatchStat, "nothing to load"),
        (nnx.eval_shape(Noisy), ..., "a shape but no values"),
        (None, ..., "no arrays in this NoneType"),
        (tmp_path / "wide", ..., r"the source has float32\[200\]"),
        (tmp_path / "cut", ..., "cut is damaged, or is no safetensors file"),
        (tmp_path / "missing", ..., "There is nothing at"),
        (tmp_path, ..., "folder of safetensors files"),
    ]:
        with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
            trainer.load(source, only=only)
    assert_same(trainer.model, Noisy())
    assert trainer.load(good | {"head/bias": np.ones(1)}, only=nnx.Not(nnx.PathContains("head"))) == list(good)


def test_a_failed_export_keeps_the_older_file(tmp_path, monkeypatch):
    scalar_trainer(just_w, w=1.0).export(tmp_path / "w")
    trainer = scalar_trainer(just_w, w=2.0)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=r"Could not export.*No space left"):
        trainer.export(tmp_path / "w")
    assert ([path.name for path in tmp_path.iterdir()], load_file(tmp_path / "w")) == (["w"], {"w": 1})
    for call, message in [
        (lambda: trainer.export(tmp_path / "w", only=nnx.LoRAParam), "nothing to export"),
        (lambda: trainer.export(tmp_path / "w", ema=True), "keeps no average"),
        (lambda: Trainer(jnp.zeros(1, jnp.int4)).export(tmp_path / "w"), "as it is int4"),
        (lambda: Trainer({"__metadata__": column(0)}).export(tmp_path / "w"), "reserves that key"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def two_arrays(value):
    return {name: np.full(2048, value, "f4") for name in "ab"}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda raw: raw[:-4096] + bytes(4096), "is damaged, or was edited after its export: b fails its checksum"),
        (lambda raw: raw.replace(b"F32", b"I32"), "a fails its checksum"),
        (lambda raw: raw.replace(b'"{', b'"?', 1), "is damaged, or is no safetensors file"),
        (lambda _: save(two_arrays(1), {"ipujax.crc32": "[1]"}), "is damaged, or is no safetensors file"),
    ],
)
def test_damage_to_an_export_is_found_before_anything_changes(tmp_path, damage, message):
    Trainer(two_arrays(1)).export(path := tmp_path / "file")
    path.write_bytes(damage(path.read_bytes()))
    trainer, abstract = Trainer(two_arrays(2)), Trainer(jax.eval_shape(lambda: two_arrays(2)))
    for each in (trainer, abstract):
        with pytest.raises(ValueError, match=message):
            each.load(path)
    assert_same(trainer.model, two_arrays(2))
    with pytest.raises(ValueError, match="no values for a, b"):
        abstract.export(path)


def test_an_export_that_another_tool_has_edited_loads_as_the_error_says(tmp_path):
    Trainer(two_arrays(1)).export(path := tmp_path / "file")
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    assert metadata["format"] == "pt"  # Transformers 4 refuses any metadata without it
    save_file(load_file(path) | {"b": np.full(2048, 3, jnp.bfloat16)}, path, metadata)
    trainer = Trainer(two_arrays(2))
    assert trainer.load(path, only=nnx.PathContains("a")) == ["a"]
    with pytest.raises(ValueError, match=r"b fails its checksum.*load safetensors\.numpy\.load_file\(path\)"):
        trainer.load(path)
    trainer.load(load_file(path))
    assert (trainer.model["a"][0], trainer.model["b"][0]) == (1, 3)


def test_an_export_of_the_first_release_loads_without_checksums(tmp_path):
    header = b'{"w": {"dtype": "F32", "shape": [], "data_offsets": [0, 4]}}    '
    (tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header + np.float32(3).tobytes())
    trainer = scalar_trainer(just_w)
    assert (trainer.load(tmp_path / "file"), trainer.model["w"]) == (["w"], 3)


def test_an_assigned_model_is_checked_as_a_loaded_one_is():
    trainer = scalar_trainer(just_w, precision=Precision(weights="float16"))
    trainer.model = {"w": np.float32(2)}
    for target, w, message in [
        (trainer, np.float32(1e6), "values that do not fit float16"),
        (trainer, jax.ShapeDtypeStruct((), "f4"), "a shape but no values. Use a real model"),
        (scalar_trainer(just_w), np.float16(1), r"has float32\[\], but this model has float16\[\]. Make a new Trainer"),
    ]:
        with pytest.raises(ValueError, match=message):
            target.model = {"w": w}
    assert trainer.model["w"] == 2


def network(adapted, seed=0):
    rngs = nnx.Rngs(seed)
    layer = lambda: (  # noqa: E731
        nnx.LoRALinear(WIDTH, WIDTH, lora_rank=RANK, rngs=rngs) if adapted else nnx.Linear(WIDTH, WIDTH, rngs=rngs)
    )
    return nnx.Sequential(layer(), nnx.tanh, layer(), nnx.tanh, layer())


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    path = tmp_path_factory.mktemp("base") / "checkpoint"
    Trainer(network(False, seed=5), mse, ADAM).save(path)
    return path


def adapter(base, split=2):
    trainer = Trainer(network(True), mse, ADAM, trainable=nnx.LoRAParam, layout=Layout(split=split))
    if base is not None:
        trainer.load(base)
    return trainer


def test_an_adapter_trains_on_a_base_checkpoint_and_is_saved_at_its_own_size(base, tmp_path):
    trainer, batch, size = adapter(base), pairs(2, WIDTH), 3 * 2 * WIDTH * RANK * 4
    assert_same(by_path(trainer.model, nnx.Not(nnx.LoRAParam)), by_path(network(False, seed=5)))
    trainer.step(batch)
    trainer.export(tmp_path / "adapter.safetensors", only=nnx.LoRAParam)
    trainer.save(tmp_path / "small", frozen=False)
    assert size < size_of(tmp_path / "adapter.safetensors") < 1.05 * size
    assert 3 * size < size_of(tmp_path / "small") < 3 * size + 10_000  # Adam's two moments, and the lists of names
    other = adapter(base, split=3)
    other.restore(tmp_path / "small")
    assert_same((other.model, other.optimizer_state), (trainer.model, trainer.optimizer_state))
    server = Trainer(nnx.eval_shape(lambda: network(True)), layout=Layout(split=2))
    server.load(base)
    server.load(tmp_path / "adapter.safetensors")
    assert_close(server.predict(batch[0]), trainer.model(batch[0]))


def test_a_checkpoint_without_frozen_weights_refuses_other_ones(base, tmp_path):
    trainer = adapter(base)
    trainer.save(tmp_path / "small", frozen=False)
    kernel = np.array(trainer.model.layers[2].kernel[...])
    kernel[[0, 1]] = kernel[[1, 0]]
    trainer.load({"layers/2/kernel": kernel})
    for weights_only in (False, True):
        with pytest.raises(ValueError, match=r"model/layers/2/kernel is not the one.*same base model"):
            trainer.restore(tmp_path / "small", weights_only)
    abstract = Trainer(nnx.eval_shape(lambda: network(True)), mse, ADAM, trainable=nnx.LoRAParam)
    with pytest.raises(ValueError, match="no values for layers/0/bias"):
        abstract.restore(tmp_path / "small")
    assert len(trainer.load(tmp_path / "small")) == 6


def test_frozen_weights_may_be_narrower_than_the_saved_ones_if_their_values_are_the_same(tmp_path):
    def trainer(frozen):
        model = {"frozen": frozen, "w": jnp.ones(())}
        return Trainer(model, lambda m, x: (m["w"] * x).mean(), ADAM, trainable=nnx.PathContains("w"))

    wide = trainer(jnp.float32([1.5, -3]))
    wide.step(np.ones(2))
    wide.save(tmp_path / "small", frozen=False)
    (narrow := trainer(jnp.bfloat16([1.5, -3]))).restore(tmp_path / "small")
    assert_same(narrow.model, {"frozen": jnp.bfloat16([1.5, -3]), "w": wide.model["w"]})
    with pytest.raises(ValueError, match="frozen is not the one"):
        trainer(jnp.bfloat16([1.5, 3])).restore(tmp_path / "small")


def test_fit_resumes_from_checkpoints_without_frozen_weights(base, tmp_path):
    def run(**options):
        trainer = adapter(base, split=1)
        trainer.fit(Batches(pairs(4, WIDTH), 2), epochs=2, **options)
        return trainer.model, trainer.optimizer_state

    run(checkpoint_dir=tmp_path, checkpoint_frozen=False, max_updates=3)
    assert_same(run(checkpoint_dir=tmp_path, checkpoint_frozen=False), run())
    assert size_of(tmp_path) < size_of(base) / 8
    with pytest.raises(ValueError, match="needs somewhere to save"):
        run(checkpoint_frozen=False)


class Attention(NamedTuple):
    query: np.ndarray
    value: np.ndarray


def test_a_pytree_models_paths_are_its_fields_and_its_settings_are_passed_over(tmp_path):
    model = {"attention": Attention(column(1), column(2)), "eps": 1e-5, "name": "small", "sizes": [1, 2], "bias": None}
    trainer = Trainer(model)
    trainer.export(tmp_path / "file")
    assert trainer.load(model) == sorted(load_file(tmp_path / "file")) == ["attention/query", "attention/value"]
    with pytest.raises(TypeError, match="bais: it is None"):
        trainer.load({"attention/value": column(3), "bais": None})


def test_a_linen_box_adds_nothing_to_a_path():
    boxed = {"kernel": linen.Partitioned(column(1), ("model",))}
    assert Trainer(boxed).load({"kernel": column(2)}) == ["kernel"]


def test_format_1_named_a_field_called_value_after_its_parent():
    class Wrapped(NamedTuple):
        value: np.ndarray

    trainer = Trainer({"w": Wrapped(column(0, 0))})
    fixture = Path(__file__).parent / "checkpoint-v1"  # has "model/w", as format 1 would for this model
    assert trainer.load(fixture, only=nnx.PathContains("w")) == ["w/value"]
    assert list(trainer.model["w"].value) == [-7.75] * 2


def test_values_that_overflow_the_trainers_type_are_refused():
    trainer = Trainer({"codes": np.zeros(1, "i1"), "w": np.zeros(1, "f2")})
    for source in ({"codes": [300]}, {"w": column(1e6)}):
        with pytest.raises(ValueError, match="values that do not fit"):
            trainer.load(source)
    assert trainer.load({"codes": [-3], "w": column(-np.inf)}) == ["w", "codes"]


def test_a_checkpoint_folder_may_hold_an_export_too(tmp_path):
    trainer = scalar_trainer(just_w)
    trainer.fit([column(0)], checkpoint_dir=tmp_path)
    scalar_trainer(just_w, w=5.0).export(tmp_path / "other.safetensors")
    assert (trainer.load(tmp_path), trainer.model["w"]) == (["w"], -1)


@pytest.mark.parametrize(
    ("optimizer", "ema", "warns"),
    [(ADAM, None, False), (ADAM, 0.9, True), (optax.contrib.schedule_free_sgd(0.1), None, True)],
)
def test_loading_over_a_functions_weights_warns_if_anything_starts_from_those(optimizer, ema, warns, recwarn):
    Trainer(lambda: {"w": jnp.zeros(())}, just_w, optimizer, ema=ema).load({"w": 1.0})
    assert any("nnx.eval_shape" in str(warning.message) for warning in recwarn) == warns


def test_weights_in_other_formats_are_not_called_damaged(tmp_path):
    trainer, state = Trainer(nnx.eval_shape(lambda: chain(1))), nnx.state(chain(1))
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "orbax", state)
        orbax.wait_until_finished()
        with pytest.raises(ValueError, match="Restore it with Orbax, and pass the state"):
            trainer.load(tmp_path / "orbax")
        trainer.load(orbax.restore(tmp_path / "orbax", state))
    assert_same(nnx.state(trainer.model), state)
    trainer.export(tmp_path / "weights.safetensors")
    with pytest.raises(ValueError, match=r"is a safetensors file.*trainer\.load"):
        trainer.restore(tmp_path / "weights.safetensors")


def test_random_state_is_filled_as_the_error_says():
    trainer = Trainer(nnx.eval_shape(Noisy), mse, ADAM)
    trainer.load(nnx.state(Noisy(), nnx.Param))
    with pytest.raises(ValueError, match=r"nnx\.RngState"):
        trainer.step(pairs(4))
    trainer.load(jax.jit(lambda: nnx.state(Noisy(), nnx.RngState))())
    assert trainer.step(pairs(4))["loss"] == Trainer(Noisy(), mse, ADAM).step(pairs(4))["loss"]
