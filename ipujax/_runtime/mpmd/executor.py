"""The `Executor` that runs a program for each job, and then the update in pieces."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from ipujax._compiler.phases.shortcuts import with_shortcuts
from ipujax._compiler.program import StagedProgram
from ipujax._compiler.tracing.equations import at_any_depth, calls_host
from ipujax._compiler.tracing.flattening import flatten
from ipujax._runtime.devices import false_and_true
from ipujax._runtime.executable import compiler_options
from ipujax._runtime.mpmd.dispatcher import Dispatcher, DispatchOrder
from ipujax._runtime.mpmd.distributed import DistributedFunction
from ipujax._runtime.mpmd.memory import Ledger
from ipujax._runtime.mpmd.programs import Program, compile_together
from ipujax._runtime.mpmd.storage import MpmdStorage
from ipujax._runtime.protocol import BatchLeaves, CompiledMemory, Transfers, WaitingBytes
from ipujax._runtime.state.arrays import Placement, StateArray
from ipujax._runtime.state.banded import regrouped
from ipujax._runtime.state.figures import Report
from ipujax._runtime.state.update_rule import Arrays, State, UpdateRule
from ipujax._runtime.stopwatch import Stopwatch
from ipujax._util.devices import release_freed_memory
from ipujax._util.hosts import meet
from ipujax.schedules._tasks import Link

_MUCH_BYTES = 256 * 2**20


class Ending(NamedTuple):
    """What follows the last job. Its function's outputs are arrays of the state, and then the leaves of a `tree`."""

    function: DistributedFunction
    tree: jax.tree_util.PyTreeDef
    may_raise: bool


class MpmdExecutor:
    """The `Executor` under which each device compiles and runs only its own stages.

    A device thus needs memory only for those, and waits only for inputs. The price is Python's time: the host hands out
    every job, and then the update in pieces.
    """

    def __init__(self, program: StagedProgram, pacing: DispatchOrder, rule: UpdateRule, storage: MpmdStorage) -> None:
        self.program, self.pacing, self.storage, self._rule = with_shortcuts(program), pacing, storage, rule
        self._submeshes, self.devices = storage.submeshes, storage.submeshes.devices
        self._options = compiler_options(program, self.devices, lock_step=False)
        self.dispatcher = Dispatcher(self.program, pacing, rule, storage, self._options)
        self.batching = self.dispatcher.batching
        self._ledger = Ledger(self.dispatcher, storage.placements)
        self._changing = storage.placements._replace(frozen=[])
        self._last = pacing.schedule.mapping[-1]
        self._has_run: set[DistributedFunction] = set()

    def compile(self, updates: int = 1) -> None:
        compile_together(program for program in self._programs() if program.is_local)

    def upload(self, batches: Sequence[BatchLeaves]) -> Arrays:
        [batch] = batches
        return self.dispatcher.upload(batch)

    def update(
        self,
        state: State,
        batches: Sequence[BatchLeaves],
        armed: bool,
        stopwatch: Stopwatch | None = None,
        uploaded: Arrays | None = None,
    ) -> tuple[State, Report]:
        [batch], (old, tree) = batches, jax.tree.flatten(state._replace(frozen=[]))
        self._submeshes.stopwatch = stopwatch
        try:
            new, report = self._run(self._update, state, batch, old, self._flags[armed], uploaded=uploaded)
        finally:
            self._submeshes.stopwatch = None
        return jax.tree.unflatten(tree, new)._replace(frozen=state.frozen), report

    def gradients(self, state: State, batch: BatchLeaves) -> list[StateArray]:
        stored, _ = self._run(self._gradients, state, batch, jax.tree.leaves(state._replace(frozen=[])))
        placements = self.storage.gradient_placements
        return [own.holding(array) for own, array in zip(placements, regrouped(placements, stored), strict=True)]

    def forward(self, state: State, batch: BatchLeaves, used: int) -> tuple[chex.ArrayTree, Arrays]:
        count = self._scalar(np.int32).fill(np.array(used)).stored
        variables, results = self._run(self._forward, state, batch, jax.tree.leaves(state.variables), count)
        return results, regrouped(self._changing.variables, variables)

    def count_buffers(self, updates: int = 1) -> list[dict[str, int]]:
        return self._ledger.count_buffers()

    def transfers(self) -> list[Transfers]:
        return self._ledger.transfers(self._main.function)

    def link_bytes(self) -> dict[Link, int]:
        return self._ledger.link_bytes()

    def waiting_bytes(self, stage: int) -> WaitingBytes:
        return self._ledger.waiting_bytes(stage)

    def compiled_memory(self, updates: int = 1, only_local: bool = False) -> list[CompiledMemory]:
        compile_together(program for program in self._programs() if program.is_local or not only_local)
        return self._ledger.compiled_memory(self._main.function)

    def _programs(self) -> Iterator[Program]:
        """A generator, so that the update is traced while other threads are already compiling the jobs."""
        yield from self.dispatcher.programs
        yield from self._main.function.programs

    def _run(
        self,
        ending: Ending,
        state: State,
        batch: BatchLeaves,
        old: Arrays,
        *extra: jax.Array,
        uploaded: Arrays | None = None,
    ) -> tuple[Arrays, chex.ArrayTree]:
        """The ending is handed out while the last jobs run, unless they could fail, since it uses up the state."""
        compile_together(own for own in (*self.dispatcher.programs, *ending.function.programs) if own.is_local)
        if is_first := ending.function not in self._has_run:
            meet()  # each process has compiled other programs
        if self._works_on_much:
            release_freed_memory()
        try:
            inputs = [*old, *self.dispatcher.run(state, batch, uploaded), *extra]
            if is_first or self._jobs_may_raise:  # a first run shows whether the memory suffices
                self._submeshes.finish()
                self._has_run.add(ending.function)
            outputs = ending.function(inputs)
            if ending.may_raise:
                self._submeshes.finish()
        except BaseException:
            self._submeshes.abandon()
            raise
        split = len(outputs) - ending.tree.num_leaves
        return outputs[:split], jax.tree.unflatten(ending.tree, self._submeshes.publish(outputs[split:], self._last))

    @cached_property
    def _jobs_may_raise(self) -> bool:
        """The user's Python or foreign code can fail on some batches and not on others."""
        equations = [equation for code in self.program.phases.values() for equation in code.equations]
        return calls_host(equations) or any(own.primitive.name == "ffi_call" for own in at_any_depth(equations))

    @cached_property
    def _works_on_much(self) -> bool:
        """Each of XLA's threads keeps what it has freed, so on a CPU a large model's process would go on growing."""
        passing = sum(uses["gradients"] + uses["stash"] for uses in self.count_buffers())
        passing += sum(own.to_host for own in self.transfers())
        return self.devices.flat[0].platform == "cpu" and passing > _MUCH_BYTES

    @property
    def _main(self) -> Ending:
        return self._update if self.program.traced.training else self._forward

    @cached_property
    def _update(self) -> Ending:
        def update(old: State, tallies: Arrays, armed: jax.Array) -> tuple[State, Report]:
            outcome = self.dispatcher.outcome(old.variables, tallies)
            return self._rule.apply(old, self.program, lambda _: outcome, armed, halted=jnp.asarray(False))

        return self._ending(update, self._changing, self._changing, self._scalar(bool), replaces_old=True, uses_up=True)

    @cached_property
    def _gradients(self) -> Ending:
        def gradients(state: State, tallies: Arrays) -> tuple[Arrays, None]:
            return self._rule.true_gradients(state, self.dispatcher.outcome(state.variables, tallies).gradients), None

        return self._ending(gradients, self._changing, self.storage.gradient_placements)

    @cached_property
    def _forward(self) -> Ending:
        def forward(variables: Arrays, tallies: Arrays, used: jax.Array) -> tuple[Arrays, chex.ArrayTree]:
            return self.program.skip_counters(variables, used), self.dispatcher.outcome(variables, tallies).results

        placements = self._changing.variables
        return self._ending(forward, placements, placements, self._scalar(np.int32), replaces_old=True)

    def _ending(
        self,
        function: Callable[..., tuple[chex.ArrayTree, chex.ArrayTree]],
        old: chex.ArrayTree,
        new: chex.ArrayTree,
        *extra: Placement,
        replaces_old: bool = False,
        uses_up: bool = False,
    ) -> Ending:
        """`function(old, tallies, *extra)` gives arrays for the placements `new`, and a pytree for the host."""
        inputs = old, self.dispatcher.tally_placements, *extra
        shapes = jax.tree.map(lambda placement: placement.true_shape, inputs)
        jaxpr, (_, for_host) = jax.make_jaxpr(function, return_shape=True)(*shapes)
        leaves, tree = jax.tree.flatten(for_host)
        outputs = [*jax.tree.leaves(new), *(self._submeshes.placement(self._last, leaf) for leaf in leaves)]
        # If a callback raised, donated weights would be gone.
        may_raise, count = calls_host(jaxpr.eqns), len(jax.tree.leaves(old))
        spent = range(0 if uses_up and not may_raise else count, count + len(self.dispatcher.tallies))
        flat, successors = flatten(jaxpr, final=True), count if replaces_old else 0
        distributed = DistributedFunction(
            self._submeshes,
            flat,
            jax.tree.leaves(inputs),
            outputs,
            self._options,
            self.storage.parts,
            successors,
            spent,
        )
        return Ending(distributed, tree, may_raise)

    def _scalar(self, dtype: type) -> Placement:
        return self.storage.everywhere(jax.ShapeDtypeStruct((), dtype))

    @cached_property
    def _flags(self) -> Arrays:
        return false_and_true(self.storage)
