"""Repeats a trapped update slowly, on one device, to name the operation at fault."""

from collections.abc import Collection, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from ipujax._compiler.tracing.equations import Rule, Values, read, variables
from ipujax._runtime.faults import Fault, Watcher, first_fault
from ipujax._runtime.micro_batches import MicroBatching, Residents, of_replica
from ipujax._runtime.state.figures import summarise
from ipujax._runtime.state.update_rule import Arrays, State, UpdateRule
from ipujax._runtime.workspace import Workspace
from ipujax.schedules._tasks import Kind, Phase

_KINDS = {"invalid": "invalid operation", "overflow": "overflow", "divide": "divide by zero"}
_AFTERWARDS = "after the last stage, in accumulation or the optimizer"


def describe(fault: Fault, update: int) -> str:
    return (
        f"Floating-point trap: {_KINDS[fault.kind]} in update {update}, {fault.place}: {fault.operation} at "
        f"{fault.line}. The trainer keeps the weights from before this update. Check the data and the "
        "learning rate; in float16, lower the loss scale or use ipujax.optim.DynamicScale()."
    )


def find_fault(batching: MicroBatching, rule: UpdateRule, state: State, batch: Sequence[np.ndarray]) -> Fault | None:
    """The first fault of a trapped kind that reaches the loss, a gradient or the new state."""
    watcher, phases = Watcher(rule.precision.traps), batching.program.serial_order
    tallies = batching.changed_by(phases)
    first = batching.first_values(
        [*tallies, *batching.only_read_by(phases)], state.program_inputs, rule.scale_of(state)
    )
    replicas = [of_replica(first, replica) for replica in range(batching.replicas)]
    for m, rows in enumerate(zip(*(np.split(leaf, rule.micro_batches) for leaf in batch), strict=True)):
        if fault := _Replay(watcher, batching, replicas[m % len(replicas)], rows, m).first_fault(phases):
            return fault

    def finish(state: State, each: list[Arrays]) -> tuple[Arrays, State]:
        stacked = dict(zip(tallies, map(jnp.stack, each), strict=True))
        outcome = batching.outcome(state.variables, stacked, batching.gradients(stacked))
        gradients, loss = rule.true_gradients(state, outcome.gradients), summarise(outcome.results).figures["loss"]
        # A replay follows a line search's direction, but does not search along it.
        return gradients, rule.descend(state, gradients, loss, objective=lambda _: loss)

    watcher.place = _AFTERWARDS
    each = [[residents[own] for residents in replicas] for own in tallies]
    return first_fault(watcher.call(finish, state._replace(frozen=[]), each))


class _Replay(Workspace):
    """Runs micro-batch `m` of the batch under a watcher, so any of its values may be `Faulty`."""

    def __init__(
        self, watcher: Watcher, batching: MicroBatching, residents: Residents, rows: Sequence[np.ndarray], m: int
    ) -> None:
        super().__init__(batching, residents, dict(enumerate(rows)), m // batching.replicas, {})
        self._watcher, self._m, self._watched = watcher, m, list[jax.Array]()

    def first_fault(self, phases: Sequence[Phase]) -> Fault | None:
        self.run(phases, lambda rule: rule)
        return first_fault(self._watched)

    def compute(self, phase: Phase, values: Values, apply: Rule) -> Collection[int]:
        code, traced = self.batching.program.phases[phase], self.batching.program.traced
        derivatives = code.stash_only
        for equation in code.equations:
            direction = "forward" if phase.kind is Kind.FORWARD and id(equation) not in derivatives else "backward"
            self._watcher.place = f"stage {phase.stage}, {direction} pass of micro-batch {self._m}"
            self._watcher.run([equation], values)
        loss = jax.tree.leaves(traced.result_tree.unflatten(code.results)["loss"]) if code.results else []
        self._watched += read(values, [*code.writes.values(), *code.gradients.values(), *loss])
        return ()

    def tally(self, phase: Phase, values: Values, added: Collection[int] = ()) -> None:
        code, changed = self.batching.program.phases[phase], self.batching.changed_by([phase])
        made = variables([*code.tallied, *(atom for own in code.sparse_gradients.values() for atom in own.invars)])

        def add_up(tallies: Arrays, arrays: Arrays) -> Arrays:
            plain = Workspace(self.batching, dict(zip(changed, tallies, strict=True)), {}, self.micro_batch, {})
            plain.tally(phase, dict(zip(made, arrays, strict=True)))
            return list(plain.residents.values())

        self._watcher.place = _AFTERWARDS
        new = self._watcher.call(add_up, list(map(self.resident, changed)), read(values, made))
        self.residents.update(zip(changed, cast(Arrays, new), strict=True))
