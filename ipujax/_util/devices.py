"""The machine: the CPU devices that stand in for IPUs, its cores and its memory."""

import ctypes
import gc
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax

from ipujax._util.checks import MOST_DEVICES, flag, whole_number

# XLA ends the process when a device is a minute late for a collective, and a slow stage counts as
# late. The limits stay finite so that a real deadlock still ends.
_TIMEOUT_FLAGS = {
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds": 300,
    "--xla_cpu_collective_call_terminate_timeout_seconds": 1500,
}


def configure(*, ipus: int, spare_thread: bool = False) -> None:
    """Makes at least `ipus` CPU devices in this process. Call it before JAX computes anything.

    It does nothing if enough devices exist, so a notebook cell can be run again. It also gives slow
    stages 30 minutes, rather than one, to reach a collective, unless `XLA_FLAGS` says otherwise.

    Args:
        spare_thread: Makes sure that XLA has more threads than devices. A device that waits for
            another holds a thread, so only a spare one lets its core help. Lock-step pipelines gain
            by it. Other layouts lose, as threads then outnumber cores.

    Raises:
        RuntimeError: JAX has already started with fewer devices or threads.

    Example:
        >>> ipujax.configure(ipus=2)
        >>> len(jax.devices("cpu")) >= 2
        True
    """
    ipus, spare_thread = whole_number("ipus", ipus, maximum=MOST_DEVICES), flag("spare_thread", spare_thread)
    flags = os.environ.get("XLA_FLAGS", "")
    forced = re.findall(r"--xla_force_host_platform_device_count=(\d+)", flags)
    configured = jax.config.values["jax_num_cpu_devices"]
    if configured < 1:
        configured = int(forced[-1]) if forced else 1
    devices = max(ipus, configured)
    try:
        if spare_thread:  # only a change shows whether it is too late
            jax.config.update("jax_num_cpu_devices", devices + 1)
        jax.config.update("jax_num_cpu_devices", devices)
    except RuntimeError:  # JAX's only way of saying that it has started
        found = max(jax.device_count(), len(cpu_devices()))
        if found < ipus:
            raise RuntimeError(
                f"Wanted {ipus} devices, but JAX has already started with {found}. Call "
                f"ipujax.configure(ipus={ipus}) right after `import ipujax`, before any array or "
                "model is made. In a notebook, restart the kernel first."
            ) from None
        if spare_thread and _threads() <= jax.local_device_count():
            raise RuntimeError(
                "JAX has already started with no spare thread. Pass spare_thread=True to the first call of "
                "ipujax.configure, before any array or model is made. In a notebook, restart the kernel first."
            ) from None
        return
    if spare_thread and _threads() <= devices:
        os.environ["PJRT_NPROC"] = str(devices + 1)
    added = [f"{name}={seconds}" for name, seconds in _TIMEOUT_FLAGS.items() if name not in flags]
    if added:
        os.environ["XLA_FLAGS"] = " ".join([flags, *added]).strip()


def cpu_devices() -> list[jax.Device]:
    """Those that `configure` made, also where JAX's default devices are accelerators."""
    try:
        return jax.devices("cpu")
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        return []


def _threads() -> int:
    """The size of XLA's thread pool, unless there are more devices than that."""
    for name in ("PJRT_NPROC", "NPROC"):
        if os.environ.get(name, "").isdecimal():
            return int(os.environ[name])
    return usable_cores()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def release_freed_memory() -> None:
    """glibc keeps freed arrays of up to 32 MiB for reuse, so a CPU state that has been replaced would still count."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def pausing_collection() -> Iterator[None]:
    """Tracing makes millions of objects that stay, and Python's collector would look through them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def share_of_maps_in_use() -> float:
    """Linux limits a process's memory maps. Compiled code takes many, and XLA crashes when there are none left."""
    try:
        return Path("/proc/self/maps").read_bytes().count(b"\n") / int(Path("/proc/sys/vm/max_map_count").read_text())
    except OSError:
        return 0
