"""Where in the user's code an operation came from."""

import os
import sysconfig
from typing import Any

from jax.extend.core import JaxprEqn

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "chex", "equinox")
_LAYERS = tuple(f"{_OURS}{name}{os.sep}" for name in ("models", "nn"))


def source_line(*equations: JaxprEqn) -> str:
    """The innermost caller that is not a library, as `file:line (function)`, of the first that has one."""
    tracebacks: list[Any] = [equation.source_info.traceback for equation in equations]  # JAX exports no such type
    for frame in (frame for traceback in tracebacks if traceback for frame in traceback.frames):
        if not _is_library(frame.file_name):
            return f"{frame.file_name}:{frame.line_num} ({frame.function_name})"
    return "an unknown line"


def _is_library(file: str) -> bool:
    if file.startswith(_OURS):
        return not file.startswith(_LAYERS)
    if "-packages" in file:
        return any(f"-packages{os.sep}{name}{os.sep}" in file for name in _LIBRARIES)
    return file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
