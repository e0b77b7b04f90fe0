"""Repeats a trapped update slowly, on one device, to name the operation at fault."""

from collections.abc import Collection, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from ipujax._compiler.traced import Input
from ipujax._compiler.tracing.equations import Rule, Values, read, variables
from ipujax._runtime.faults import Fault, Watcher, first_fault
from ipujax._runtime.micro_batches import MicroBatching, Resident, Residents, of_replica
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
    watcher, scale, exchanged = Watcher(rule.precision.traps), rule.scale_of(state), dict[Input, jax.Array]()
    micro_batches = list(zip(*(np.split(leaf, rule.micro_batches) for leaf in batch), strict=True))

    def replay(own: MicroBatching) -> tuple[Fault | None, dict[Resident, Arrays]]:
        """With no fault, each replica's tallies."""
        phases = own.program.serial_order
        tallies = own.changed_by(phases)
        first = own.first_values([*tallies, *own.only_read_by(phases)], state.program_inputs, scale, exchanged)
        replicas = [of_replica(first, replica) for replica in range(own.replicas)]
        for m, rows in enumerate(micro_batches):
            if fault := _Replay(watcher, own, replicas[m % len(replicas)], rows, m).first_fault(phases):
                return fault, {}
        return None, {tally: [residents[tally] for residents in replicas] for tally in tallies}

    if rehearsal := batching.program.rehearsal:
        fault, tallies = replay(rehearsing := batching.for_program(rehearsal.program))
        if fault:
            return fault
        heard = rehearsing.outcome(state.variables, {own: jnp.stack(each) for own, each in tallies.items()}, []).results
        watcher.place = "the loss after whole_batch"
        if fault := first_fault(watcher.call(rehearsal.exchange, jax.tree.leaves(heard), scale)):
            return fault
        exchanged |= rehearsal.exchange(jax.tree.leaves(heard), scale)
    fault, tallies = replay(batching)

    def finish(state: State, each: list[Arrays]) -> tuple[Arrays, State]:
        stacked = dict(zip(tallies, map(jnp.stack, each), strict=True))
        outcome = batching.outcome(state.variables, stacked, batching.gradients(stacked))
        gradients, loss = rule.true_gradients(state, outcome.gradients), summarise(outcome.results).figures["loss"]
        # A replay follows a line search's direction, but does not search along it.
        return gradients, rule.descend(state, gradients, loss, objective=lambda _: loss)

    watcher.place = _AFTERWARDS
    return fault or first_fault(watcher.call(finish, state._replace(frozen=[]), list(tallies.values())))


class _Replay(Workspace):
    """Runs micro-batch `m` of the batch under a watcher, so any of its values may be `Faulty`."""

    def __init__(
        self, watcher: Watcher, batching: MicroBatching, residents: Residents, rows: Sequence[np.ndarray], m: int
    ) -> None:
        super().__init__(batching, residents, dict(enumerate(rows)), m // batching.replicas, {})
        self._watcher, self._m, self._watched = watcher, m, list[jax.Array]()

    def first_fault(self, phases: Sequence[Phase]) -> Fault | None:
        self.run(phases, platform=None)
        return first_fault(self._watched)

    def compute(self, phase: Phase, values: Values, apply: Rule) -> Collection[int]:
        code, traced = self.batching.program.phases[phase], self.batching.program.traced
        derivatives = code.stash_only
        for equation in code.equations:
            direction = "forward" if phase.kind is Kind.FORWARD and id(equation) not in derivatives else "backward"
            self._watcher.place = f"stage {phase.stage}, {direction} pass of micro-batch {self._m}"
            self._watcher.run([equation], values)
        loss = code.results  # all of a rehearsal's go into it
        if code.results and traced.training:
            loss = jax.tree.leaves(traced.result_tree.unflatten(code.results)["loss"])
        self._watched += read(values, [*code.writes.values(), *code.gradients.values(), *loss])
        return ()

    def tally(self, phase: Phase, values: Values, added: Collection[int] = ()) -> None:
        code, changed = self.batching.program.phases[phase], self.batching.changed_by([phase])
        made = variables(code.tallied)

        def add_up(tallies: Arrays, arrays: Arrays) -> Arrays:
            plain = Workspace(self.batching, dict(zip(changed, tallies, strict=True)), {}, self.micro_batch, {})
            plain.tally(phase, dict(zip(made, arrays, strict=True)))
            return list(plain.residents.values())

        self._watcher.place = _AFTERWARDS
        new = self._watcher.call(add_up, list(map(self.resident, changed)), read(values, made))
        self.residents.update(zip(changed, cast(Arrays, new), strict=True))
