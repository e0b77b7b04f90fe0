"""The `Executor` that runs a program for each job, and then the update in pieces."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from ipujax._executors.homes import false_and_true
from ipujax._executors.mpmd.columns import Arrays
from ipujax._executors.mpmd.flow import Flow
from ipujax._executors.mpmd.memory import Ledger
from ipujax._executors.mpmd.order import DispatchOrder
from ipujax._executors.mpmd.pipeline import Pipeline
from ipujax._executors.mpmd.programs import Program, compile_together
from ipujax._executors.mpmd.storage import MpmdStorage
from ipujax._executors.options import compiler_options
from ipujax._executors.protocol import CompiledMemory, Rows, State, WaitingBytes
from ipujax._executors.stopwatch import Stopwatch
from ipujax._graph.equations import calls_host
from ipujax._graph.flattening import flatten
from ipujax._graph.shortcuts import with_shortcuts
from ipujax._graph.staged import StagedProgram
from ipujax._hosts import meet
from ipujax._state.arrays import HeldArray, Home
from ipujax._state.banded import regrouped
from ipujax._state.figures import Report
from ipujax._state.heap import release_freed_memory
from ipujax._state.update_rule import UpdateRule
from ipujax.schedules._tasks import Link

_MUCH_BYTES = 256 * 2**20


class Ending(NamedTuple):
    """What follows the last job. The flow's outputs are arrays of the state, and then the leaves of a `tree`."""

    flow: Flow
    tree: jax.tree_util.PyTreeDef
    may_raise: bool


class MpmdExecutor:
    fuses_updates = False

    def __init__(self, program: StagedProgram, pacing: DispatchOrder, rule: UpdateRule, storage: MpmdStorage) -> None:
        self.program, self.pacing, self.storage, self._rule = with_shortcuts(program), pacing, storage, rule
        self._columns, self.devices = storage.columns, storage.columns.devices
        self._options = compiler_options(program, self.devices, lock_step=False)
        self.pipeline = Pipeline(self.program, pacing, rule, storage, self._options)
        self._ledger = Ledger(self.pipeline, storage.homes)
        self._changing = storage.homes._replace(frozen=[])
        self._last = pacing.schedule.mapping[-1]
        self._has_run: set[Flow] = set()

    def compile(self, updates: int = 1) -> None:
        compile_together(program for program in self._programs() if program.is_local)

    def update(
        self, state: State, batches: Sequence[Rows], armed: bool, stopwatch: Stopwatch | None = None
    ) -> tuple[State, Report]:
        [batch], (old, tree) = batches, jax.tree.flatten(state._replace(frozen=[]))
        self._columns.stopwatch = stopwatch
        try:
            new, report = self._run(self._update, state, batch, old, self._flags[armed])
        finally:
            self._columns.stopwatch = None
        return jax.tree.unflatten(tree, new)._replace(frozen=state.frozen), report

    def gradients(self, state: State, batch: Rows) -> list[HeldArray]:
        stored, _ = self._run(self._gradients, state, batch, jax.tree.leaves(state._replace(frozen=[])))
        homes = self.storage.gradient_homes
        return [home.holding(own) for home, own in zip(homes, regrouped(homes, stored), strict=True)]

    def forward(self, state: State, batch: Rows, used: int) -> tuple[chex.ArrayTree, Arrays]:
        count = self._scalar(np.int32).fill(np.array(used)).stored
        variables, results = self._run(self._forward, state, batch, jax.tree.leaves(state.variables), count)
        return results, regrouped(self._changing.variables, variables)

    def count_buffers(self, updates: int = 1) -> list[dict[str, int]]:
        return self._ledger.count_buffers()

    def link_bytes(self) -> dict[Link, int]:
        return self._ledger.link_bytes()

    def waiting_bytes(self, stage: int) -> WaitingBytes:
        return self._ledger.waiting_bytes(stage)

    def compiled_memory(self, updates: int = 1) -> list[CompiledMemory]:
        compile_together(self._programs())  # other processes' too, so that all agree on the figures
        return self._ledger.compiled_memory(self._main.flow)

    def _programs(self) -> Iterator[Program]:
        """A generator, so that the update is traced while other threads are already compiling the jobs."""
        yield from self.pipeline.programs
        yield from self._main.flow.programs

    def _run(
        self, ending: Ending, state: State, batch: Rows, old: Arrays, *extra: jax.Array
    ) -> tuple[Arrays, chex.ArrayTree]:
        """Nothing of the state is used up before the last job has finished."""
        compile_together(program for program in (*self.pipeline.programs, *ending.flow.programs) if program.is_local)
        if ending.flow not in self._has_run:
            meet()  # each process has compiled other programs
            self._has_run.add(ending.flow)
        if self._works_on_much:
            release_freed_memory()
        try:
            outputs = ending.flow([*old, *self.pipeline.run(state, batch), *extra])
            if ending.may_raise:
                self._columns.finish()
        except BaseException:
            self._columns.abandon()
            raise
        split = len(outputs) - ending.tree.num_leaves
        return outputs[:split], jax.tree.unflatten(ending.tree, self._columns.publish(outputs[split:], self._last))

    @cached_property
    def _works_on_much(self) -> bool:
        """Each of XLA's threads keeps what it has freed, so on a CPU a large model's process would go on growing."""
        passing = sum(uses["gradients"] + uses["stash"] for uses in self.count_buffers())
        return self.devices.flat[0].platform == "cpu" and passing > _MUCH_BYTES

    @property
    def _main(self) -> Ending:
        return self._update if self.program.traced.training else self._forward

    @cached_property
    def _update(self) -> Ending:
        def update(old: State, tallies: Arrays, armed: jax.Array) -> tuple[State, Report]:
            outcome = self.pipeline.outcome(old.variables, tallies)
            return self._rule.apply(old, self.program, lambda _: outcome, armed, halted=jnp.asarray(False))

        return self._ending(update, self._changing, self._changing, self._scalar(bool), replaces_old=True, uses_up=True)

    @cached_property
    def _gradients(self) -> Ending:
        def gradients(state: State, tallies: Arrays) -> tuple[Arrays, None]:
            return self._rule.true_gradients(state, self.pipeline.outcome(state.variables, tallies).gradients), None

        return self._ending(gradients, self._changing, self.storage.gradient_homes)

    @cached_property
    def _forward(self) -> Ending:
        def forward(variables: Arrays, tallies: Arrays, used: jax.Array) -> tuple[Arrays, chex.ArrayTree]:
            return self.program.skip_clocks(variables, used), self.pipeline.outcome(variables, tallies).results

        homes = self._changing.variables
        return self._ending(forward, homes, homes, self._scalar(np.int32), replaces_old=True)

    def _ending(
        self,
        function: Callable[..., tuple[chex.ArrayTree, chex.ArrayTree]],
        old: chex.ArrayTree,
        new: chex.ArrayTree,
        *extra: Home,
        replaces_old: bool = False,
        uses_up: bool = False,
    ) -> Ending:
        """`function(old, tallies, *extra)` gives arrays for the homes `new`, and a pytree for the host."""
        inputs = old, list(map(self.pipeline.home_of, self.pipeline.tallies)), *extra
        shapes = jax.tree.map(lambda home: home.true_shape, inputs)
        jaxpr, (_, for_host) = jax.make_jaxpr(function, return_shape=True)(*shapes)
        leaves, tree = jax.tree.flatten(for_host)
        outputs = [*jax.tree.leaves(new), *(self._columns.home(self._last, leaf) for leaf in leaves)]
        # If a callback raised, donated weights would be gone.
        may_raise, count = calls_host(jaxpr), len(jax.tree.leaves(old))
        spent = range(0 if uses_up and not may_raise else count, count + len(self.pipeline.tallies))
        flat, successors = flatten(jaxpr, final=True), count if replaces_old else 0
        flow = Flow(self._columns, flat, jax.tree.leaves(inputs), outputs, self._options, successors, spent)
        return Ending(flow, tree, may_raise)

    def _scalar(self, dtype: type) -> Home:
        return self.storage.everywhere(jax.ShapeDtypeStruct((), dtype))

    @cached_property
    def _flags(self) -> Arrays:
        return false_and_true(self.storage)
