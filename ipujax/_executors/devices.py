"""Which of JAX's devices a layout gets."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest

import jax
import numpy as np

from ipujax._devices import cpu_devices
from ipujax._executors.spread import Spread

# GiB on a device, which one that only compiles cannot be asked for.
_TPU_MEMORY = {"TPU v2": 8, "TPU v3": 16, "TPU v4": 32, "TPU v5 lite": 16, "TPU v5": 95, "TPU v6 lite": 32}


def available_devices(spread: Spread, depth: int) -> Sequence[jax.Device]:
    """Those to choose from for a pipeline of `depth` devices: the given ones, JAX's default ones, or else CPU ones."""
    wanted = spread.replicas * depth * spread.mesh_size
    if spread.devices is not None:
        pool, remedy = spread.devices, f"Layout(devices=...) has {len(spread.devices)}. Give more"
    else:
        pool = jax.devices() if len(jax.devices()) >= wanted else max(jax.devices(), cpu_devices(), key=len)
        remedy = f"JAX has {len(pool)}. Call ipujax.configure(ipus={wanted}) before JAX starts"
    if wanted > len(pool):
        each = f"{depth} stage mesh(es) of {spread.mesh_size}" if spread.stage_mesh else depth
        raise ValueError(
            f"This layout needs {wanted} devices ({spread.replicas} replica(s) of {each}), but {remedy}, use fewer "
            "replicas, or let stages share devices by repeating them in Layout(device_mapping=...)."
        )
    return pool


def choose_devices(spread: Spread, depth: int) -> np.ndarray:
    """By replica, device of the pipeline, and the axes of the stage mesh.

    Unless they are given, it takes equally many from each process, and keeps a replica's devices together.
    """
    pool, shape = available_devices(spread, depth), (spread.replicas, depth, *dict(spread.stage_mesh).values())
    wanted, processes = int(np.prod(shape)), jax.process_count()
    chosen = pool[:wanted]
    if spread.devices is None:
        by_process = [[device for device in pool if device.process_index == p] for p in range(processes)]
        in_turn = [device for devices in zip_longest(*by_process) for device in devices if device is not None]
        chosen = sorted(in_turn[:wanted], key=lambda device: (device.process_index, device.id))
    if len({device.process_index for device in chosen}) < processes and not only_compiles(chosen[0]):
        raise ValueError(
            f"This layout uses {wanted} device(s), which leaves some of the {processes} processes with none. "
            "Use more replicas or stages, or fewer processes."
        )
    return np.array(chosen).reshape(shape)


def only_compiles(device: jax.Device) -> bool:
    """Whether it belongs to the description of a topology, rather than to this job."""
    with suppress(RuntimeError):  # JAX has not started that platform
        return device not in jax.devices() and device not in jax.devices(device.platform)
    return True


def memory_of_described(device: jax.Device) -> int | None:
    """The bytes on a device that only compiles, if its kind is known."""
    known = device.device_kind in _TPU_MEMORY and only_compiles(device)
    return _TPU_MEMORY[device.device_kind] * 2**30 if known else None
