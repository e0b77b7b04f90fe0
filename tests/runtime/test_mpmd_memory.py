"""What each device holds under `executor="mpmd"`, checked on the live buffers and on the process."""

import gc
import sys

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from zoo import SCHEDULES, STOCK_COMPILER, Chain, chain, executor_of, live_bytes, mse, pairs, run_python

from ipujax import Layout, Trainer
from ipujax._runtime.mpmd.programs import Program

ADAM = optax.adam(0.01)


def test_a_device_holds_its_own_stages_once_and_unpadded():
    model, layout = Chain([7, 301], [301, 13], [13, 1001]), Layout(executor="mpmd")
    gc.collect()
    before = live_bytes()
    trainer = Trainer(model, mse, ADAM, micro_batches=2, ema=0.9, layout=layout)
    trainer.step(pairs(2, 7, out=1001))
    own = 4 * np.array([8 * 301, 302 * 13, 14 * 1001, 0, 0, 0, 0, 0])
    gc.collect()
    assert live_bytes() - before == pytest.approx(4 * own, abs=64)  # weights, two moments and the average


def test_sharded_and_offloaded_state_stays_with_its_stage():
    layout = Layout(executor="mpmd", replicas=2, shard_optimizer_state=True, offload="ema")
    model = Chain([8, 300], [300, 40])
    gc.collect()
    before = live_bytes(), live_bytes("pinned_host")
    trainer = Trainer(model, mse, ADAM, micro_batches=2, ema=0.9, layout=layout)
    trainer.step(pairs(2, 8, out=40))
    own = 4 * np.array([9 * 300, 301 * 40] * 2 + [0] * 4)
    gc.collect()
    assert live_bytes() - before[0] == pytest.approx(2 * own, abs=64)
    assert list(live_bytes("pinned_host") - before[1]) == list(own // 2)


def measured_peaks(trainer, batch, monkeypatch):
    """The most that is alive on each device as a program returns, with that program's scratch."""
    trainer.step(batch)
    call, peaks = Program.__call__, np.zeros(8, int)

    def watched(program, *arguments):
        results = call(program, *arguments)
        held = live_bytes()
        held[program.device] += program.compiled.memory_analysis().temp_size_in_bytes
        np.maximum(peaks, held, out=peaks)
        return results

    with monkeypatch.context() as patch:
        patch.setattr(Program, "__call__", watched)
        trainer.step(batch)
    return peaks


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("layout", "count", "rows"),
    [
        ({"schedule": "1f1b"}, 6, 512),
        ({"schedule": "gpipe", "recompute": True}, 6, 512),
        ({"schedule": "dualpipe_v", "device_mapping": [0, 1, 1, 0]}, 6, 512),
        ({"schedule": "grouped"}, 6, 1),
        ({"schedule": "grouped"}, 1, 1),  # a single gradient replaces its total without reading it
    ],
    ids=lambda value: value["schedule"] if isinstance(value, dict) else None,
)
def test_device_peaks_agree_with_the_live_buffers_of_a_running_update(layout, count, rows, monkeypatch):
    model = Chain([2, 128, 128], [128, 256, 128], [128, 64, 128], [128, 128, 2])
    optimizer, batch = optax.chain(optax.clip_by_global_norm(1.0), ADAM), pairs(count * rows, 2)
    gc.collect()
    before = live_bytes()
    trainer = Trainer(model, mse, optimizer, micro_batches=count, layout=Layout(executor="mpmd", **layout))
    memory = trainer.plan(batch).memory
    measured = measured_peaks(trainer, batch, monkeypatch) - before
    assert memory.device_peaks == pytest.approx(list(measured[: len(memory.device_peaks)]), rel=0.03)
    assert memory.peak_bytes == max(memory.device_peaks)


@pytest.mark.thorough
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_from_8_to_64_micro_batches_only_gpipe_and_phased_need_more(schedule):
    def peaks(count):
        layout = Layout(executor="mpmd", schedule=schedule)
        trainer = Trainer(nnx.eval_shape(lambda: chain(3, 64)), mse, ADAM, micro_batches=count, layout=layout)
        return np.array(trainer.plan((jax.ShapeDtypeStruct((256 * count, 64), "f4"),) * 2).memory.device_peaks)

    growth = peaks(64) / peaks(8)
    stashes_all = schedule in ("gpipe", "phased")
    assert min(growth) > 4 if stashes_all else max(growth) < 1.002  # each micro-batch's loss is kept


def test_a_backward_pass_does_not_keep_every_layers_gradient():
    def scratch(layers):
        model = nnx.eval_shape(lambda: Chain([4, 4], [4] + [256] * layers + [4], [4, 4]))
        layout = Layout(executor="mpmd")
        executor = executor_of(Trainer(model, mse, ADAM, micro_batches=4, layout=layout), pairs(1024))
        executor.compile()
        return executor.dispatcher.jobs[(("B", 1),)].program.scratch_bytes

    assert scratch(12) <= 1.1 * scratch(4)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_a_model_of_distilgpt2s_shape_grows_the_process_to_at_most_3000_mib():
    out = run_python("-m", "benchmarks.language_model_memory", env=STOCK_COMPILER)
    assert out.startswith("mpmd")
    assert 4 * 312 < int(out.split()[-1]) <= 3000


PROCESS_GROWTH = """
import sys, jax.numpy as jnp, numpy as np, optax, ipujax, zoo
from benchmarks.state_memory import peak_mib

ipujax.configure(ipus=3)
loss_fn = lambda model, x: model(x * jnp.linspace(0, 1, 600_000)[:, None]).mean()
layout, count = ipujax.Layout(executor="mpmd", schedule="1f1b"), int(sys.argv[1])
trainer = ipujax.Trainer(zoo.chain(3, 16), loss_fn, optax.sgd(0.1), micro_batches=count, layout=layout)
trainer.step(np.ones((count, 16)))
print(peak_mib())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_the_host_does_not_run_so_far_ahead_that_more_micro_batches_grow_the_process():
    few, many = (float(run_python("-c", PROCESS_GROWTH, count, env=STOCK_COMPILER)) for count in (8, 64))
    assert many < few + 5 * 37  # MiB for one activation, of which 56 more micro-batches make hundreds
