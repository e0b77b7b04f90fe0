"""How time grows with the size of the work, and compilation with the size of the program."""

import argparse
import time
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import optax

import ipujax
from benchmarks import _work
from benchmarks._rivals import with_ipujax
from benchmarks._rivals.jax_parts import residual_blocks, squared_error
from benchmarks._timing import median_seconds

Job = Callable[[], object]


def sequence(steps: int) -> Job:
    return with_ipujax.lstm_split(_work.lstm_split(steps), schedule="sequential", device_mapping=[0, 0])


def micro_batches(count: int) -> Job:
    return with_ipujax.blocks(_work.blocks(count, rows=32), split=2)


def data(updates: int) -> Job:
    trainer = with_ipujax.blocks(_work.blocks(4, rows=16, count=2), split=2).trainer  # type: ignore[attr-defined]
    rows = np.random.default_rng(0).standard_normal((64 * updates, 256), "f4")
    return partial(trainer.fit, ipujax.data.Batches((rows, rows), 64, shuffle=True), progress=False)


def first_update(blocks: int, stages: int, count: int) -> Job:
    """Tracing, compiling and one tiny update, from empty caches. A block has four weight arrays."""
    model, rows = residual_blocks(blocks, features=64, hidden=128), np.ones((8 * count, 64), "f4")
    cuts = [f"layers/{stage * blocks // stages}" for stage in range(1, stages)]
    layout = ipujax.Layout(split=cuts or None, executor="spmd")

    def job() -> object:
        jax.clear_caches()
        trainer = ipujax.Trainer(model, squared_error, optax.adam(1e-3), micro_batches=count, layout=layout)
        return trainer.step((rows, rows))

    return job


RUNNING: dict[str, tuple[Callable[[int], Job], list[int]]] = {
    "sequence length": (sequence, [128, 1280]),
    "micro-batches": (micro_batches, [8, 80]),
    "updates in an epoch": (data, [20, 200]),
}
COMPILING: dict[str, tuple[Callable[[int], Job], list[int]]] = {
    "micro-batches, compiling": (lambda count: first_update(4, 4, count), [8, 80, 800]),
    "stages, compiling": (lambda stages: first_update(stages, stages, 32), [2, 4, 8, 16]),
    "arrays on one device, compiling": (lambda arrays: first_update(arrays // 4, 1, 8), [100, 1000]),
    "arrays on four stages, compiling": (lambda arrays: first_update(arrays // 4, 4, 8), [100, 1000]),
}


def cold_seconds(job: Job) -> float:
    start = time.perf_counter()
    jax.block_until_ready(job())
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.growth", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="measure only the rows that have this in their name")
    only = parser.parse_args().only
    ipujax.configure(ipus=16)
    jax.config.update("jax_enable_compilation_cache", False)
    first_update(1, 1, 1)()  # pays for the imports that happen on first use
    print(f"jax {jax.__version__}; size: seconds (against the first size)")
    for name, (make, sizes) in (RUNNING | COMPILING).items():
        if only in name:
            jobs = {str(size): make(size) for size in sizes}
            seconds = median_seconds(jobs, 5, 1) if name in RUNNING else {n: cold_seconds(jobs[n]) for n in jobs}
            base = seconds[str(sizes[0])]
            print(
                f"{name:33}", *(f"{size}: {own:.2f} ({own / base:.1f}x) " for size, own in seconds.items()), flush=True
            )


if __name__ == "__main__":
    main()
