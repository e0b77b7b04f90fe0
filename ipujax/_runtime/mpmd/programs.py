"""One compiled program for one submesh."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled, Lowered

from ipujax._runtime.executable import Executable, Options
from ipujax._runtime.mpmd.submeshes import Submeshes, absent
from ipujax._runtime.state.arrays import Placement
from ipujax._runtime.state.update_rule import Arrays
from ipujax._runtime.stopwatch import Work
from ipujax._util.devices import usable_cores


class Program:
    """A function from a list of arrays to a list of arrays, each as its placement stores it.

    Args:
        donated: So many first arguments are used up, and the same number of first results take their buffers.
        name: What a profiler's trace calls it.
    """

    def __init__(
        self,
        submeshes: Submeshes,
        device: int,
        function: Callable[[Arrays], Arrays],
        arguments: Sequence[Placement],
        results: Sequence[Placement],
        donated: int,
        options: Options,
        name: str = "update",
    ) -> None:
        self.device, self.arguments, self.results, self.donated = device, arguments, results, donated
        self._submeshes, self._function, self._options = submeshes, function, options
        self._name = name
        self.is_local, self.is_described = submeshes.is_local(device), submeshes.are_described
        self.compiled: Compiled | None = None

    def __call__(self, arguments: Sequence[jax.Array | np.ndarray], work: Work = None) -> Arrays:
        """Hands it to the submesh, and waits only if that has enough to do. It must have been compiled."""
        if not self.is_local:
            return [absent(placement.stored, placement.sharding) for placement in self.results]
        stopwatch = self._submeshes.stopwatch
        handed = stopwatch.now() if stopwatch else 0
        results, finished = self._executable.call(arguments[: self.donated], arguments[self.donated :])
        if stopwatch:
            stopwatch.watch(self.device, work, handed, finished)
        self._submeshes.started(self.device, finished)
        return results

    @property
    def scratch_bytes(self) -> int:
        """What it needs while it runs, beside its arguments and results. 0 if that is left to another process."""
        if self.compiled is None and not self.is_local:
            return 0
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
        flag = self._submeshes.placement(self.device, jax.ShapeDtypeStruct((), bool))
        shardings = [placement.sharding for placement in self.results], flag.sharding
        shapes = [placement.stored for placement in self.arguments]
        arguments = shapes[: self.donated], shapes[self.donated :]
        self._executable = Executable(program, arguments, shardings, self._options, donates=True)
        return self._executable.traced.lower()

    def compile(self, lowered: Lowered) -> None:
        self.compiled = self._executable.compile(lowered).compiled


def compile_together(programs: Iterable[Program]) -> None:
    """Python lowers one program while other threads compile the ones before.

    A program for described devices never runs, so any with the same code can tell its memory.
    """
    pool, compiling = ThreadPoolExecutor(usable_cores(), "ipujax-compile"), list[Future[None]]()
    firsts: dict[str, Program] = {}
    alike: dict[Program, Program] = {}
    try:
        for program in (program for program in programs if program.compiled is None):
            lowered = program.lower()
            code = lowered.as_text().partition("\n")[2] if program.is_described else None  # after its name
            if code is None or firsts.setdefault(code, program) is program:
                compiling.append(pool.submit(program.compile, lowered))
            else:
                alike[program] = firsts[code]
        for each in compiling:
            each.result()
    finally:
        pool.shutdown(cancel_futures=True)
    for program, first in alike.items():
        program.compiled = first.compiled
