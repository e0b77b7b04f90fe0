"""Finds an operation's line in the user's code, and refuses, by that line, what cannot be pipelined."""

import os
import sysconfig
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from ipujax._compiler.tracing.equations import at_any_depth, is_ref

_OURS = f"{Path(__file__).parents[2]}{os.sep}"
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "chex", "equinox", "torch", "sympy", "keras")
_LAYERS = tuple(f"{_OURS}{name}{os.sep}" for name in ("models", "nn"))
OWN_DEVICES = (
    "runs on devices of its own choice, but a stage runs on the layout's. Write it as ordinary JAX, and split it "
    "with Layout(stage_mesh=...) and jax.lax.with_sharding_constraint"
)
UNKNOWN_LINE = "an unknown line"


class UnsuitableLayout(ValueError):
    """The model could run under another layout."""


def source_line(*equations: JaxprEqn) -> str:
    """The innermost caller that is not a library, as `file:line (function)`, of the first that has one."""
    tracebacks: list[Any] = [equation.source_info.traceback for equation in equations]  # JAX exports no such type
    for frame in (frame for traceback in tracebacks if traceback for frame in traceback.frames):
        if not is_library(frame.file_name):
            return f"{frame.file_name}:{frame.line_num} ({frame.function_name})"
    return UNKNOWN_LINE


def is_library(file: str) -> bool:
    if file.startswith(_OURS):
        return not file.startswith(_LAYERS)
    if "-packages" in file:
        return any(f"-packages{os.sep}{name}{os.sep}" in file for name in _LIBRARIES)
    return file.startswith((sysconfig.get_path("stdlib"), "<frozen"))


def refuse_unsupported(equations: Iterable[JaxprEqn]) -> None:
    for equation in at_any_depth(equations):
        name = equation.primitive.name
        if name in ("shard_map", "xla_pmap"):
            raise ValueError(f"The shard_map or pmap at {source_line(equation)} {OWN_DEVICES}.")
        if name == "check" and not equation.params["debug"]:
            raise ValueError(
                f"checkify.check at {source_line(equation)} needs checkify around the whole program, which a pipeline "
                "cannot have. Return the condition as a metric, or use Precision(traps=...)."
            )


def refuse_ordered_effects(equations: Iterable[JaxprEqn]) -> None:
    """For a program that runs on several devices."""
    for equation in reversed(list(at_any_depth(equations))):
        if any(type(effect).__name__.startswith("Ordered") for effect in equation.effects):
            raise UnsuitableLayout(
                f"The callback at {source_line(equation)} is ordered, which JAX allows only in a program for one "
                "device. Pass ordered=False, or use Layout(executor='mpmd') with one replica and no stage mesh."
            )


def refuse_callbacks(
    equations: Iterable[JaxprEqn], what: str, remedy: str, error: type[ValueError] = ValueError
) -> None:
    """For a program in which JAX supports none."""
    for equation in at_any_depth(equations):
        if "callback" in equation.primitive.name or equation.primitive.name == "debug_print":
            raise error(
                f"The callback at {source_line(equation)} cannot {what}, which JAX does not support. {remedy}, or "
                "return the value as a metric."
            )


def refuse_unfit_to_keep(equations: Iterable[JaxprEqn], kept: Collection[object]) -> None:
    """`kept` are the variables that wait for another task."""
    for equation in equations:
        for var in filter(kept.__contains__, equation.outvars):
            if is_ref(var):
                raise ValueError(
                    f"A custom derivative keeps the jax.Ref made at {source_line(equation)} for its backward pass, "
                    "which is another task. Keep the reference's contents instead."
                )
            if getattr(var.aval, "memory_space", None) == jax.memory.Space.Host:
                raise ValueError(
                    f"The value made at {source_line(equation)} is offloaded to the host, as by a jax.checkpoint "
                    "policy, but what waits for another task is kept on the device. Use a policy that saves or "
                    "recomputes it, or Layout(recompute=True)."
                )
