"""Plans for an H100 with the real compiler and no GPU. `.ci/run` shows how to start pytest on this file."""

import importlib
import json
import re
import socket
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from drawn import draw
from flax import nnx
from language_models import save_config
from zoo import EXECUTORS, Scanned, chain, executor_of, mse, pairs

import ipujax
from benchmarks.large_plan import LLAMA_2_7B, loss_fn
from experiments._common import run
from experiments._finetune.llama import Llama
from ipujax import Layout, Precision, Trainer
from ipujax._planning import search
from ipujax._planning.gpus import GPUS

assert not [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))], "Use unshare -rn"
H100, SGD, GIB = ipujax.describe_gpus("H100"), optax.sgd(0.1), 2**30


def shapes(rows, width):
    return (jax.ShapeDtypeStruct((rows, width), "float32"),) * 2


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize(
    "command",
    [
        "lstm_split",
        "imdb",
        "fashion_cnn mixed",
        "gradient_normalisation",
        "ema_regression --replicas 2",
        "transformer --layers 2",
        "finetune --split 2 --lora 4 --compute bfloat16",
    ],
)
def test_every_experiment(command, executor, tmp_path, monkeypatch):
    name, *options = command.split()
    options += ["--model", str(save_config(tmp_path / "model", dtype="bfloat16"))] if name == "finetune" else []
    options += ["--plan-for", "H100", "--executor", executor, "--json", str(tmp_path / "figures")]
    experiment = importlib.import_module(f"experiments.{name}")
    monkeypatch.setattr(sys, "argv", [name, *options])
    if name == "lstm_split":  # its search for the longest sequence would compile a dozen more
        monkeypatch.setattr(experiment, "longest_sequence", lambda *_: 0)
    run(experiment.parser, experiment.main)
    figures = json.loads((tmp_path / "figures").read_text())
    assert 0 < figures["temporary_bytes"] < figures["peak_bytes"] < GIB


@pytest.mark.parametrize("seed", range(6))
def test_random_models_and_layouts(seed, monkeypatch):
    monkeypatch.setattr(jax, "pure_callback", lambda _, like, x: jnp.cos(x))
    arguments, options, layout, batches = draw(seed)
    plan = Trainer(*arguments, **options, layout=replace(layout, devices=H100)).plan(batches[0])
    assert (plan.executor, plan.memory.fits) == (layout.executor, True)


def test_a_callback_is_refused_with_its_line():
    def loss_fn(model, batch):
        return mse(model, jax.pure_callback(lambda batch: batch, batch, batch))

    with pytest.raises(ValueError, match=r"callback at .*compile_for_gpu.py.* only described"):
        Trainer(chain(1), loss_fn, SGD, layout=Layout(devices=H100)).plan(pairs(2))
    printing = optax.stateless(lambda gradients, _: jax.debug.print("an update") or gradients)
    with pytest.raises(ValueError, match="only described"):
        Trainer(chain(1), mse, printing, layout=Layout(devices=H100)).plan(pairs(2))


@pytest.mark.parametrize(("steps", "checkpoints"), [(8, 2), (2047, 7), (5, 3), (9, 7)])
@pytest.mark.parametrize("kind", ["lstm", "scan", "reverse"])
def test_a_scan_with_a_lone_segment_of_another_length(kind, steps, checkpoints):
    def loss_fn(model, x):
        if kind == "lstm":
            return model(x).mean()

        def step(carry, row):
            return jnp.tanh(carry + row @ model.kernel[...]), None

        options = {"checkpoints": checkpoints, "reverse": kind == "reverse"}
        return ipujax.scan(step, jnp.zeros((len(x), 32)), x.swapaxes(0, 1), **options)[0].mean()

    lstm = ipujax.nn.LSTM(4, 8, checkpoints=checkpoints, rngs=nnx.Rngs(0))
    trainer = Trainer(lstm, loss_fn, SGD, micro_batches=2, layout=Layout(devices=H100, executor="spmd"))
    assert trainer.plan(jax.ShapeDtypeStruct((4, steps, 4), "float32")).memory.fits


def test_a_stage_mesh_and_half_precision():
    precision = Precision(compute="float16", weights="float16", stochastic_rounding=True, overflow="saturate")
    model = nnx.eval_shape(lambda: Scanned(2, 256, hidden=256, axis="model"))
    alone, split = (
        Trainer(model, mse, SGD, precision=precision, layout=Layout(devices=H100, stage_mesh=mesh)).plan(pairs(8))
        for mesh in (None, {"model": 2})
    )
    assert split.memory.per_device["weights"] < 0.51 * alone.memory.per_device["weights"]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_offloaded_state_is_not_counted_on_the_device(executor):
    layout = Layout(devices=H100, executor=executor, device_mapping=[0] * 8)
    trainer = Trainer(nnx.eval_shape(lambda: chain(8, 2048)), mse, optax.adam(0.1), micro_batches=2, layout=layout)
    plain = trainer.plan(shapes(8, 2048)).memory
    offloaded = trainer.with_layout(replace(layout, offload="optimizer")).plan(shapes(8, 2048)).memory
    assert offloaded.offloaded >= 256 * 2**20
    assert offloaded.device_bytes < plain.device_bytes - offloaded.offloaded / 2


@pytest.mark.parametrize("name", GPUS)
def test_every_named_gpu_has_its_memory_as_the_budget(name):
    trainer = Trainer(chain(1), mse, SGD, layout=Layout(devices=ipujax.describe_gpus(name, 1)))
    gigabytes = {"A100-40GB": 40, "H200": 141, "B200": 180}.get(name, 80)
    assert trainer.plan(pairs(2)).memory.budget == pytest.approx(gigabytes * GIB, rel=0.02)
    with pytest.raises(ValueError, match="only describe a machine"):
        trainer.step(pairs(2))


def test_the_figures_are_those_of_xlas_own_descriptions():
    plugin = Path(find_spec("jax_plugins.xla_cuda13").origin).with_name("xla_cuda_plugin.so").read_bytes()
    descriptions = [" ".join(text.decode().split()) for text in re.findall(rb"gpu_device_info \{[^\0]*", plugin)]
    for gpu in GPUS.values():
        [text] = [own for own in descriptions if f'description_str: "{gpu.kind}' in own and " MIG " not in own]
        names = "device_memory_size", "memory_bandwidth", "core_count", "l2_cache_size", "shared_memory_per_core"
        theirs = [int(re.search(rf"{name}: (\d+)", text)[1]) for name in names]
        tf32 = re.search(r"matrix_unit.*? key: 11 value \{ \w+: (\S+) \w+: (\d+) \w+: (\d+)", text).groups()
        chip, rate = gpu.chip, 2e9 * gpu.cores * np.prod(list(map(float, tf32)))
        ours = gpu.memory_bytes, gpu.memory_bytes_per_second, gpu.cores, chip.cache_bytes, chip.shared_bytes_per_core
        assert (*ours, gpu.flops_per_second) == pytest.approx([*theirs, rate], rel=5e-3)


def test_autoplan_keeps_within_the_devices_memory():
    """With gradients and moments the model takes 127 GiB. So many rows would otherwise make replicas the fastest."""
    model, batch = nnx.eval_shape(lambda: chain(4, 46080, marked=False)), shapes(2**18, 46080)
    trainer = Trainer(model, mse, optax.adam(0.1), micro_batches=64, layout=Layout(devices=H100[:4], executor="mpmd"))
    assert not trainer.plan(batch).memory.fits
    assert trainer.autoplan(batch, budget="1TB").replicas == 4
    memory = trainer.with_layout(layout := trainer.autoplan(batch)).plan(batch).memory
    assert layout.replicas < 4
    assert memory.device_bytes <= memory.budget < 80 * GIB


def test_autoplan_fits_a_llama_of_seven_billion_weights_into_24_gb(monkeypatch):
    measured, measure = [], search.measure_memory  # planning the result would compile it all over again
    monkeypatch.setattr(search, "measure_memory", lambda *args: measured.append(measure(*args)) or measured[-1])
    model = nnx.eval_shape(lambda: Llama(LLAMA_2_7B, rngs=nnx.Rngs(0)))
    trainer = Trainer(model, loss_fn, optax.adam(1e-4), micro_batches=8, layout=Layout(devices=H100[:1]))
    trainer.autoplan(jax.ShapeDtypeStruct((8, 2049), np.int32), budget="24GB")
    print(memory := measured[-1])
    assert memory.device_bytes <= 24e9
    assert memory.offloaded > 16 * 6.7e9


@pytest.mark.parametrize(
    "options",
    [
        {"executor": "spmd", "recompute": "layers"},
        {"shard_weights": True, "offload": ("weights", "stash"), "schedule": "phased", "stage_mesh": {"model": 2}},
    ],
    ids=str,
)
def test_long_sequences_and_a_whole_batch(options):
    def loss_fn(model, batch):
        heads = model(batch[0]).reshape(len(batch[0]), -1, 2, 2)
        hidden = ipujax.nn.attention(heads, heads, heads, is_causal=True).reshape(batch[0].shape)
        losses = ipujax.nn.linear_cross_entropy(hidden, model.first.kernel[...], batch[1])
        return losses.mean() + ipujax.whole_batch(hidden.mean(1)).var()

    layout = Layout(devices=H100, replicas=2, split=2, device_mapping=[0, 0], **options)
    trainer = Trainer(Scanned(2), loss_fn, SGD, micro_batches=8, layout=layout)
    assert trainer.plan((np.zeros((8, 600, 4), "f4"), np.zeros((8, 600), "i4"))).memory.fits


@pytest.mark.parametrize(("rows", "width", "executor"), [(64, 1024, "spmd"), (16384, 8192, "mpmd")])
def test_auto_goes_by_the_devices_speed(rows, width, executor):
    model = nnx.eval_shape(lambda: chain(2, width))
    trainer = Trainer(model, mse, SGD, micro_batches=2, layout=Layout(devices=H100))
    assert trainer.plan(shapes(2 * rows, width)).executor == executor


@pytest.mark.parametrize("executor", EXECUTORS)
def test_the_default_precision_reaches_the_compiled_products(executor):
    trainer = Trainer(chain(2, 256), mse, SGD, micro_batches=2, layout=Layout(devices=H100, executor=executor))
    for setting in (None, "highest"):
        with jax.default_matmul_precision(setting):
            trainer.plan(batch := pairs(512, 256))
            own = executor_of(trainer, batch)
        compiled = [own.compiled()] if executor == "spmd" else [each.compiled for each in own.dispatcher.programs]
        products = re.findall(r".*(?: dot\(|__cublas).*", "\n".join(each.as_text() for each in compiled))
        assert len(products) >= 5
        assert np.unique(["highest" in product.lower() for product in products]) == [setting == "highest"]
