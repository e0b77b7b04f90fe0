"""Compiles programs ahead of their first call, each with XLA options of its own so that nothing global changes."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Self

import chex
import jax
import numpy as np
from jax.stages import Lowered

from ipujax._compiler.program import StagedProgram
from ipujax._compiler.tracing.refusals import refuse_callbacks
from ipujax._runtime.devices import only_compiles

Options = dict[str, str | bool]

_NEWEST_MEASURED = (0, 12)
_EVERY_PROGRAM: Options = {
    # Without it XLA copies every carried buffer at every tick.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    # The first pass drops barriers, and with them jax.checkpoint's savings and our hints on what to fuse. The second
    # forgets that a loop must read a buffer before it is overwritten, which region analysis relies on.
    "xla_disable_hlo_passes": "cse_barrier_expander,small-while-loop-hoisting",
}
# Leaves convolutions to Eigen: YNNPACK takes two to four times as long over a kernel's gradient.
_CONVOLUTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
}
_LEAST_MEMORY: Options = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
# Under "mpmd", other devices' programs keep the cores busy. So each program is scheduled for least memory rather than
# for parallelism, and is compiled in one part.
_OWN_PROGRAMS: Options = {
    **_LEAST_MEMORY,
    "xla_cpu_parallel_codegen_split_count": 1,  # type: ignore[dict-item]
}


class Executable:
    """A function that is traced for some shapes, and then lowered and compiled before it is first called.

    Args:
        donates: Whether its first argument is used up.
    """

    def __init__(
        self,
        function: Callable[..., chex.ArrayTree],
        arguments: Sequence[chex.ArrayTree],
        shardings: object,
        options: Options,
        donates: bool = False,
    ) -> None:
        jit = jax.jit(function, out_shardings=shardings, donate_argnums=[0] * donates, compiler_options=options)
        self.traced = jit.trace(*arguments)
        if only_compiles(next(iter(jax.tree.leaves(shardings)[0].device_set))):
            what = "be compiled for devices that are only described"
            refuse_callbacks(self.traced.jaxpr.eqns, what, remedy="Plan without it")
        # A compiled program refuses every array of fewer than 8 bits for its layout, which `jit` does not check.
        is_narrow = any(jax.dtypes.itemsize_bits(leaf.dtype) < 8 for leaf in jax.tree.leaves(arguments))
        self._jit = jit if is_narrow else None

    def compile(self, lowered: Lowered | None = None) -> Self:
        self.compiled = (lowered or self.traced.lower()).compile()
        self.call = self._jit or self.compiled
        del self.traced
        return self


def compiler_options(
    program: StagedProgram, devices: np.ndarray, lock_step: bool = True, by_layer: bool = False
) -> Options:
    """With `by_layer` the layout asks for least memory, so lock-step too is scheduled for that."""
    if devices.flat[0].platform != "cpu":
        return {}
    options = _EVERY_PROGRAM | (_LEAST_MEMORY if by_layer else {}) | ({} if lock_step else _OWN_PROGRAMS)
    if any(shape.dtype.itemsize == 2 for shape in program.traced.shapes.frozen):
        # XLA widens them for each product, and would move that out of the loops, where it holds them all in float32.
        options["xla_disable_hlo_passes"] = f"{options['xla_disable_hlo_passes']},while-loop-invariant-code-motion"
    if jax.__version_info__[:2] > _NEWEST_MEASURED:
        return {name: value for name, value in options.items() if _is_known(name, value)}
    return options | (_CONVOLUTIONS if program.convolves else {})


@cache
def _is_known(name: str, value: str | bool) -> bool:
    try:
        jax.jit(lambda: 0).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        warnings.warn(
            f"JAX {jax.__version__} refuses the compiler option {name}. Results are unaffected, but training may take "
            f"more time and memory than with JAX {'.'.join(map(str, _NEWEST_MEASURED))}.",
            stacklevel=2,
        )
        return False
    return True
