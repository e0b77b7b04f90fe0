"""Plans for a TPU v5e with the real compiler and no TPU. `.ci/run` shows how to start it."""

import socket
from dataclasses import replace

import jax
import optax
import pytest
from flax import nnx
from jax.experimental import topologies
from zoo import EXECUTORS, Scanned, mse, pairs

from ipujax import Layout, Trainer

# Given a network, libtpu asks a cloud's metadata server about the machine.
assert not [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))], "Use unshare -rn"
SLICE = Layout(devices=topologies.get_topology_desc("v5e:2x2", "tpu").devices, schedule="1f1b")
BATCH = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), pairs(32))


def trainer_of(width, layers=4, **layout):
    model = nnx.eval_shape(lambda: Scanned(layers, width, hidden=width, dropout=0.1, axis="model"))
    return Trainer(model, mse, optax.adam(1e-3), micro_batches=4, layout=replace(SLICE, **layout))


alone = trainer_of(1024).plan(BATCH).peak_bytes
layouts = [{"split": 4, "executor": executor} for executor in EXECUTORS] + [{"split": 2, "stage_mesh": {"model": 2}}]
for layout in layouts:
    plan = trainer_of(1024, **layout).plan(BATCH)
    print(layout, f"{plan.peak_bytes / alone:.0%} of one device's bytes")
    assert plan.executor == layout.get("executor", "mpmd")
    assert plan.memory.fits
    assert plan.peak_bytes < 0.6 * alone

for executor in EXECUTORS:
    big = trainer_of(8192, layers=12, executor=executor)  # 24 GiB with gradients and moments, and a device has 16
    assert not (memory := big.plan(BATCH).memory).fits
    assert "does not fit" in str(memory)
chosen = big.with_layout(big.autoplan(BATCH))
assert chosen.plan(BATCH).memory.fits

with pytest.raises(ValueError, match="only describe a machine"):
    Trainer(Scanned(2), mse, optax.sgd(0.1), layout=replace(SLICE, split=2)).step(pairs(2))
