"""Compiles the kernels at first use, keeps the result in the user's cache, and calls them."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

from ipujax._util.devices import usable_cores
from ipujax.data._files import cache_folder

_SOURCES = Path(__file__).parent
_NAMES = (
    *("lstm_forward", "lstm_rebuild", "lstm_backward", "dense_product", "dense_gradient"),
    *("convolution", "kernel_gradient", "winograd_convolution", "winograd_kernel_gradient"),
)
_FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-DNDEBUG", "-fPIC", "-pthread", "-w")
_MOST_SECONDS = 300

Shape = tuple[int, ...]


class Kernels:
    """A loaded library. Up to `threads` of XLA's threads share a call; the results do not depend on how many."""

    def __init__(self, path: Path, threads: int) -> None:
        self.threads, self._library = threads, ctypes.CDLL(str(path))
        # JAX's compilation cache sees only this name, and must not give one build another's workspace.
        self._prefix = f"ipujax_{path.stem.partition('-')[0]}_"

    def register(self) -> None:
        for name in _NAMES:
            jax.ffi.register_ffi_target(self._prefix + name, jax.ffi.pycapsule(self._library[name]), platform="cpu")

    def call(
        self,
        name: str,
        sizes: Sequence[int],
        operands: Sequence[jax.Array | None],
        results: Sequence[Shape | None],
        *,
        in_place: bool = False,
    ) -> list[jax.Array]:
        """In the order of the kernel's `Sizes` and float32 `Arrays`. A result that is None is not made or returned.

        Args:
            in_place: Whether the first result takes the first operand's memory.
        """
        numbers, count_bytes = np.array(sizes, np.int64), self._library[f"{name}_workspace"]
        count_bytes.restype = ctypes.c_int64
        shapes = [jax.ShapeDtypeStruct(shape or (0,), np.float32) for shape in results]
        workspace = jax.ShapeDtypeStruct((count_bytes(numbers.ctypes),), np.uint8)
        arrays = [jnp.zeros(0, np.float32) if operand is None else operand for operand in operands]
        aliases = {0: 0} if in_place else {}
        kernel = jax.ffi.ffi_call(self._prefix + name, [*shapes, workspace], input_output_aliases=aliases)
        *made, _ = kernel(*arrays, threads=np.int64(self.threads), sizes=numbers)
        return [array for shape, array in zip(results, made, strict=True) if shape is not None]


def load_kernels() -> Kernels | None:
    """None if they are turned off or cannot be built, and then one line says why."""
    setting = os.environ.get("IPUJAX_KERNELS") or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"IPUJAX_KERNELS must be 0, to run without the CPU kernels, or 1; got {setting!r}.")
    return _load(setting == "1", os.environ.get("CXX", "").strip() or "c++", os.environ.get("CXXFLAGS", ""))


@cache
def _load(wanted: bool, compiler: str, flags: str) -> Kernels | None:
    reason = "IPUJAX_KERNELS is 0"
    if wanted:
        try:
            command = [*shlex.split(compiler), *flags_for(platform.system(), platform.machine()), *shlex.split(flags)]
            kernels = Kernels(_built(command), usable_cores())
        except _BuildError as error:
            reason = str(error)
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            reason = f"they could not be built or loaded: {error}"
        else:
            kernels.register()
            return kernels
    logging.getLogger("ipujax").warning("ipujax runs without its fused CPU kernels, so more slowly: %s.", reason)
    return None


def flags_for(system: str, machine: str) -> list[str]:
    """Compilers for ARM want -mcpu. Apple's older ones know no "native", and all its processors run an M1's code."""
    if machine.lower() not in ("arm64", "aarch64"):
        return [*_FLAGS, "-march=native"]
    return [*_FLAGS, "-mcpu=apple-m1" if system == "Darwin" else "-mcpu=native"]


class _BuildError(Exception):
    pass


def _built(command: list[str]) -> Path:
    # The predefined macros name the compiler's version, and every feature that it finds in this processor.
    macros = _compiler_output([*command, "-E", "-dM", "-x", "c++", os.devnull])
    sources = [path.read_text("utf-8") for path in sorted(_SOURCES.iterdir()) if path.suffix in (".h", ".cc")]
    key = _digest(repr((command, sorted(macros.splitlines()), sources, jaxlib.__version__)).encode())
    folder = cache_folder() / "kernels"
    for path in folder.glob(f"{key}-*.so"):
        if path.stem.endswith(_digest(path.read_bytes())):  # loading a damaged one would kill the process
            return path
    folder.mkdir(parents=True, exist_ok=True)
    # Processes that start together each build their own, and a rename never shows half a file.
    with tempfile.TemporaryDirectory(dir=folder) as own:
        fresh, source = Path(own, "kernels.so"), _SOURCES / "handlers.cc"
        _compiler_output([*command, "-shared", "-I", jax.ffi.include_dir(), str(source), "-o", str(fresh)])
        return fresh.replace(folder / f"{key}-{_digest(fresh.read_bytes())}.so")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def _compiler_output(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_MOST_SECONDS)
    except FileNotFoundError:
        raise _BuildError(f"there is no compiler {command[0]!r}. Install g++ or clang++, or name one in CXX") from None
    if done.returncode:
        lines = done.stderr.splitlines()
        cause = next((line for line in lines if "error" in line), lines[0] if lines else f"status {done.returncode}")
        raise _BuildError(f"{command[0]} failed with: {cause}")
    return done.stdout
