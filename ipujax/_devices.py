"""CPU devices that stand in for IPUs."""

import os
import re

import jax

from ipujax._checks import whole_number

# XLA ends the process when a device is a minute late for a collective, and a slow stage counts as
# late. The limits stay finite so that a real deadlock still ends.
_TIMEOUT_FLAGS = {
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds": 300,
    "--xla_cpu_collective_call_terminate_timeout_seconds": 1500,
}


def configure(*, ipus: int) -> None:
    """Makes at least `ipus` CPU devices in this process. Call it before JAX computes anything.

    It does nothing if enough devices exist, so a notebook cell can be run again. It also gives slow
    stages 30 minutes, rather than one, to reach a collective, unless `XLA_FLAGS` says otherwise.

    Raises:
        RuntimeError: JAX has already started with fewer devices.
    """
    ipus = whole_number("ipus", ipus)
    flags = os.environ.get("XLA_FLAGS", "")
    forced = re.findall(r"--xla_force_host_platform_device_count=(\d+)", flags)
    configured = jax.config.values["jax_num_cpu_devices"]
    if configured < 1:
        configured = int(forced[-1]) if forced else 1
    try:
        jax.config.update("jax_num_cpu_devices", max(ipus, configured))
    except RuntimeError:  # JAX's only way of saying that it has started
        found = jax.device_count()
        if found < ipus:
            raise RuntimeError(
                f"Wanted {ipus} devices, but JAX has already started with {found}. Call "
                f"ipujax.configure(ipus={ipus}) right after `import ipujax`, before any array or "
                "model is made. In a notebook, restart the kernel first."
            ) from None
        return
    added = [f"{name}={seconds}" for name, seconds in _TIMEOUT_FLAGS.items() if name not in flags]
    if added:
        os.environ["XLA_FLAGS"] = " ".join([flags, *added]).strip()
