"""Small models, batches and helpers that several test files use."""

import os
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import ipujax
from ipujax import stage
from ipujax._training.batch import as_batch
from ipujax.schedules import Task

ROOT = Path(__file__).parent.parent
SCHEDULES = ("grouped", "interleaved", "sequential", "gpipe", "1f1b", "zero_bubble", "dualpipe_v", "phased")
EXECUTORS = ("spmd", "mpmd")
SUBMODULES = ("optim", "nn", "models", "data", "callbacks", "schedules", "metrics")
PUBLIC_MODULES = (ipujax, *(getattr(ipujax, name) for name in SUBMODULES))
STACKED = {nnx.PARTITION_NAME: None}


class Chain(nnx.Module):
    """One stage for each list of widths."""

    def __init__(self, *stages, marked=True, seed=0):
        rngs = nnx.Rngs(seed)
        self.marked = marked
        self.stages = nnx.List([nnx.List([nnx.Linear(a, b, rngs=rngs) for a, b in pairwise(w)]) for w in stages])

    def __call__(self, x):
        for index, layers in enumerate(self.stages):
            with stage(index if self.marked else 0):
                for layer in layers:
                    x = jnp.tanh(layer(x))
        return x


def chain(stages, width=4, **options):
    return Chain(*[[width, width]] * stages, **options)


class Noisy(nnx.Module):
    """Four layers with dropout, and BatchNorm if asked, to be cut with `split=`."""

    def __init__(self, norm=False, width=6):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(a, b, rngs=rngs) for a, b in pairwise([4, width, width, width, 4])])
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs) if norm else None
        self.dropout = nnx.Dropout(0.25, rngs=rngs)

    def __call__(self, x):
        for index, layer in enumerate(self.layers[:-1]):
            x = jnp.tanh(layer(x))
            x = self.dropout(self.norm(x) if self.norm and index == 1 else x)
        return self.layers[-1](x)


class Block(nnx.Module):
    """With `axis`, its kernels are annotated as in Megatron."""

    def __init__(self, rngs, width=4, hidden=6, dropout=0.0, norm=False, axis=None):
        def initializer(*axes):
            plain = nnx.initializers.lecun_normal()
            return nnx.with_partitioning(plain, axes, eager_sharding=False) if axis else plain

        self.up = nnx.Linear(width, hidden, kernel_init=initializer(None, axis), rngs=rngs)
        self.norm = nnx.BatchNorm(hidden, momentum=0.9, rngs=rngs) if norm else None
        self.dropout = nnx.Dropout(dropout, rngs=rngs) if dropout else None
        self.down = nnx.Linear(hidden, width, kernel_init=initializer(axis, None), rngs=rngs)

    def __call__(self, x):
        hidden = jnp.tanh(self.up(x))
        for layer in filter(None, (self.norm, self.dropout)):
            hidden = layer(hidden)
        return x + self.down(hidden)


class Scanned(nnx.Module):
    """Stacked blocks between two ordinary layers."""

    def __init__(self, layers, width=4, remat=False, **options):
        rngs, self.remat = nnx.Rngs(0), remat
        self.first = nnx.Linear(4, width, rngs=rngs)
        make = nnx.vmap(lambda key: Block(nnx.Rngs(key), width, **options), transform_metadata=STACKED)
        self.blocks = make(jax.random.split(rngs.params(), layers))
        self.last = nnx.Linear(width, 4, rngs=rngs)

    def __call__(self, x):
        def step(x, block):
            return block(x)

        through = nnx.remat(step) if self.remat else step
        scan = nnx.scan(through, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry, transform_metadata=STACKED)
        return self.last(scan(self.first(x), self.blocks))


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, gradient: (jnp.clip(gradient, -0.01, 0.01),))


def mse(model, batch):
    x, y = batch
    return ((model(x) - y) ** 2).mean()


def pairs(rows, width=4, seed=0, out=None):
    random = np.random.default_rng(seed)
    return random.normal(size=(rows, width)).astype("f4"), random.normal(size=(rows, out or width)).astype("f4")


def scalar_trainer(loss_fn, optimizer=None, w=0.0, **options):
    """One float32 weight and, by default, SGD with a rate of 1."""
    return ipujax.Trainer({"w": jnp.float32(w)}, loss_fn, optimizer or optax.sgd(1.0), **options)


def just_w(model, batch):
    return model["w"]


def executor_of(trainer, batch):
    return trainer._runner.training_executor(as_batch(batch))


def live_bytes(kind="device"):
    """By device. Arrays that share a buffer count once."""
    arrays = [array for array in jax.live_arrays() if array.sharding.memory_kind == kind]
    shards = [shard for array in jax.block_until_ready(arrays) for shard in array.addressable_shards]
    buffers = {(shard.device.id, shard.data.unsafe_buffer_pointer()): shard.data.nbytes for shard in shards}
    held = Counter()
    for (device, _), size in buffers.items():
        held[device] += size
    return np.array([held[device] for device in range(8)])


def random_schedule(seed, splits=False, forwards_in_order=True):
    """A schedule that takes, again and again, any task whose inputs have been made."""

    def drawn(mapping, micro_batches):
        random, stages = np.random.default_rng(seed), range(len(mapping))
        route = [("F", s) for s in stages] + [("B", s) for s in reversed(stages)]
        ready, orders = {(0, m) for m in range(micro_batches)}, [[] for _ in range(max(mapping) + 1)]
        late, forwards = [], [0 for _ in stages]
        while ready or late:
            in_turn = [(i, m) for i, m in sorted(ready) if not forwards_in_order or i not in stages or forwards[i] == m]
            if (choice := random.integers(len(in_turn) + len(late))) >= len(in_turn):
                task = late.pop(choice - len(in_turn))
            else:
                step, m = in_turn[choice]
                task = Task(*route[step], m)
                ready = ready - {(step, m)} | ({(step + 1, m)} if step + 1 < len(route) else set())
                forwards[task.stage] += task.kind == "F"
                late += [task._replace(kind="W")] * (splits and task.kind == "B")
            orders[mapping[task.stage]].append(task)
        return orders

    return drawn


def column(*values):
    return np.array(values, np.float32)


def logged_events(folder):
    """The step, tag and value of every scalar in a folder of TensorBoard's files."""
    from tensorboardX.proto.event_pb2 import Event

    raw, found = b"".join(path.read_bytes() for path in sorted(folder.iterdir())), []
    while raw:  # each record is a length, a checksum, the event and a checksum
        size = int.from_bytes(raw[:8], "little")
        event, raw = Event.FromString(raw[12 : 12 + size]), raw[16 + size :]
        found += [(event.step, value.tag, value.simple_value) for value in event.summary.value]
    return found


QUICK_COMPILER = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
QUICK_COMPILER["IPUJAX_TEST_RARE_GC"] = "1"  # read by sitecustomize.py
# The `env` of a program that must compile, and free memory, as a user's does.
STOCK_COMPILER = dict.fromkeys([*QUICK_COMPILER, "XLA_FLAGS"])


def start_python(*arguments, **options):
    """A new process, which has one device until it asks for more."""
    environment = os.environ | QUICK_COMPILER | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    environment = {k: v for k, v in (environment | options.pop("env", {})).items() if v is not None}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **pipes | options)


def run_python(*arguments, status=0, timeout=1200, **options):
    """Its standard output or, if it is expected to fail, its standard error."""
    with start_python(*arguments, **options) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        finally:
            process.kill()
    assert process.returncode == status, out + err
    return err if status else out
