"""Times rivals in turn, since a machine's speed drifts and only ratios from one run mean anything."""

import statistics
import time
from collections.abc import Callable, Mapping

import jax


def median_seconds(steps: Mapping[str, Callable[[], object]], rounds: int, calls: int) -> dict[str, float]:
    """Each step's median time for one call, after a first call that compiles."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        jax.block_until_ready(step())
    for _ in range(rounds):
        for name, step in steps.items():
            start = time.perf_counter()
            for _ in range(calls):
                result = step()
            jax.block_until_ready(result)
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(own) for name, own in times.items()}
