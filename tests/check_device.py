"""Checks ipujax on the devices at hand, and prints a short report. `sh test.sh --device gpu` starts it.

Each check has a process of its own, so that a crash or a hang ends only that one, and a memory peak is its own.
"""

import argparse
import math
import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

CHECKS = ("devices", "one_device", "all_devices", "precision", "transfers", "resuming")
CHECKS += ("memory_in_lock_step", "memory_under_mpmd", "offloading", "streaming", "main_job")
MOST_FOR_ONE = 240  # seconds
MOST_FOR_ALL = {"gpu": 570, "cpu": math.inf}  # a GPU may be rented by the minute, and a slow CPU is no failure
TESTS = Path(__file__).resolve().parent


def run_check(name, device, seconds):
    """Whether it passed, and what it says."""
    program = f"import device_checks; device_checks.start({device!r}); print(device_checks.{name}())"
    # JAX's cache of programs would hide the compiler's faults.
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "0"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(TESTS), str(TESTS.parent), os.getenv("PYTHONPATH")]))
    try:
        done = subprocess.run(
            [sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return False, f"It was stopped after {max(seconds, 0):.0f} s."
    if done.returncode:
        return False, "\n".join([f"Exit status {done.returncode}:", *done.stderr.strip().splitlines()[-15:]])
    return True, done.stdout.splitlines()[-1]


def main():
    parser = argparse.ArgumentParser("sh test.sh", description=__doc__)
    parser.add_argument("--device", choices=["gpu", "cpu"], required=True)
    parser.add_argument("--only", nargs="+", choices=CHECKS[1:], default=CHECKS[1:], help="default: all")
    args, start, failed = parser.parse_args(), time.monotonic(), []
    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "flax", "optax"))
    system = f"{platform.system()} {platform.machine()}, Python {platform.python_version()}"
    print(f"ipujax's device check: {system}, {versions}")
    for name in (CHECKS[0], *args.only):
        began = time.monotonic()
        passed, said = run_check(name, args.device, min(MOST_FOR_ONE, start + MOST_FOR_ALL[args.device] - began))
        print(f"{'ok' if passed else 'FAILED':6} {name:19} {time.monotonic() - began:3.0f} s  {said}", flush=True)
        failed += [] if passed else [name]
        if CHECKS[0] in failed:
            break
    print(f"{'Failed: ' + ', '.join(failed) if failed else 'All passed'}, in {time.monotonic() - start:.0f} s.")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
