"""XLA options, set for each program so that nothing global changes."""

import warnings
from functools import cache

import jax
import numpy as np

from ipujax._graph.staged import StagedProgram

Options = dict[str, str | bool]

_NEWEST_MEASURED = (0, 12)
_EVERY_PROGRAM: Options = {
    # Without it XLA copies every carried buffer at every tick.
    "xla_cpu_copy_insertion_use_region_analysis": True,
    # This pass drops barriers, and with them jax.checkpoint's savings and our hints on what to fuse.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}
# Leaves convolutions to Eigen: YNNPACK takes two to four times as long over a kernel's gradient.
_CONVOLUTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
}
# Under "mpmd", other devices' programs keep the cores busy. So each program is scheduled for least memory rather than
# for parallelism, and is compiled in one part.
_OWN_PROGRAMS: Options = {
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    "xla_cpu_parallel_codegen_split_count": 1,  # type: ignore[dict-item]
}


def compiler_options(program: StagedProgram, devices: np.ndarray, lock_step: bool = True) -> Options:
    if devices.flat[0].platform != "cpu":
        return {}
    options = _EVERY_PROGRAM | ({} if lock_step else _OWN_PROGRAMS)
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
