"""Which of JAX's devices a layout gets."""

from itertools import zip_longest

import jax
import numpy as np


def require_devices(replicas: int, devices: int) -> None:
    if (wanted := replicas * devices) > jax.device_count():
        raise ValueError(
            f"This layout needs {wanted} devices ({replicas} replica(s) of {devices}), but JAX has "
            f"{jax.device_count()}. Call ipujax.configure(ipus={wanted}) before JAX starts, use fewer "
            "replicas, or let stages share devices by repeating them in Layout(device_mapping=...)."
        )


def choose_devices(replicas: int, devices: int) -> np.ndarray:
    """By replica and device. Takes equally many from each process, and keeps a replica's devices together."""
    require_devices(replicas, devices)
    wanted, processes = replicas * devices, jax.process_count()
    if wanted < processes:
        raise ValueError(
            f"This layout uses {wanted} device(s), which leaves some of the {processes} processes with none. "
            "Use more replicas or stages, or fewer processes."
        )
    by_process = [[device for device in jax.devices() if device.process_index == p] for p in range(processes)]
    in_turn = [device for devices in zip_longest(*by_process) for device in devices if device is not None]
    chosen = sorted(in_turn[:wanted], key=lambda device: (device.process_index, device.id))
    return np.array(chosen).reshape(replicas, devices)
