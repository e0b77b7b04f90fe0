"""One compiled program for one column."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled, Lowered

from ipujax._devices import usable_cores
from ipujax._executors.mpmd.columns import Arrays, Columns, absent
from ipujax._executors.options import Options
from ipujax._state.arrays import Home
from ipujax.schedules._tasks import Job


class Program:
    """A function from a list of arrays to a list of arrays, each as its home stores it.

    Args:
        donated: So many first arguments are used up, and the same number of first results take their buffers.
        name: What a profiler's trace calls it.
    """

    def __init__(
        self,
        columns: Columns,
        device: int,
        function: Callable[[Arrays], Arrays],
        arguments: Sequence[Home],
        results: Sequence[Home],
        donated: int,
        options: Options,
        name: str = "update",
    ) -> None:
        self.device, self.arguments, self.results, self.donated = device, arguments, results, donated
        self._columns, self._function, self._options = columns, function, options
        self._name = name
        self.is_local = columns.is_local(device)
        self.compiled: Compiled | None = None

    def __call__(self, arguments: Sequence[jax.Array | np.ndarray], job: Job | None = None) -> Arrays:
        """Hands it to the column, and waits only if that has enough to do. It must have been compiled."""
        if not self.is_local:
            return [absent(home.stored, home.sharding) for home in self.results]
        assert self.compiled is not None
        stopwatch = self._columns.stopwatch
        handed = stopwatch.now() if stopwatch else 0
        results, finished = self.compiled(arguments[: self.donated], arguments[self.donated :])
        if stopwatch:
            stopwatch.watch(self.device, job, handed, finished)
        self._columns.started(self.device, finished)
        return results

    @property
    def scratch_bytes(self) -> int:
        """What it needs while it runs, beside its arguments and results."""
        assert self.compiled is not None
        sizes = self.compiled.memory_analysis()
        assert sizes is not None
        return sizes.temp_size_in_bytes

    def lower(self) -> Lowered:
        # It also returns a flag for the host to wait on. Waiting on a real result would keep that array in memory.
        def program(donated: Arrays, others: Arrays) -> tuple[Arrays, jax.Array]:
            # JAX drops an argument that nothing reads, whose buffer would then stay beside its successor.
            donated, flag = jax.lax.optimization_barrier((donated, jnp.asarray(True)))
            return self._function([*donated, *others]), flag

        program.__name__ = self._name
        flag = self._columns.home(self.device, jax.ShapeDtypeStruct((), bool))
        shardings = [home.sharding for home in self.results], flag.sharding
        shapes = [home.stored for home in self.arguments]
        jit = jax.jit(program, donate_argnums=0, out_shardings=shardings)
        return jit.lower(shapes[: self.donated], shapes[self.donated :])

    def compile(self, lowered: Lowered) -> None:
        self.compiled = lowered.compile(self._options)


def compile_together(programs: Iterable[Program]) -> None:
    """Python lowers one program while other threads compile the ones before."""
    waiting = (program for program in programs if program.compiled is None)
    pool = ThreadPoolExecutor(usable_cores(), "ipujax-compile")
    try:
        for compiling in [pool.submit(program.compile, program.lower()) for program in waiting]:
            compiling.result()
    finally:
        pool.shutdown(cancel_futures=True)
