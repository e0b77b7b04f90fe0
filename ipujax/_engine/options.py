"""XLA options, set for each program so that nothing global changes."""

from typing import Any

from jax.sharding import Mesh

from ipujax._engine.pipeline import Pipeline


def compiler_options(pipeline: Pipeline, mesh: Mesh) -> dict[str, Any]:
    if mesh.devices.flat[0].platform != "cpu":
        return {}
    # Without it XLA copies every carried buffer at every tick.
    options: dict[str, Any] = {"xla_cpu_copy_insertion_use_region_analysis": True}
    if any(code.rematerialises for code in pipeline.codes.values()):
        # This pass drops jax.checkpoint's barriers, and the rebuilt values are then merged with the first.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    return options
