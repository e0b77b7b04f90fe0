"""Runs the phases of one micro-batch on one replica's residents."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import cast

import chex
import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ipujax._compiler.phases.in_place import InPlace, Total
from ipujax._compiler.phases.streaming import streaming
from ipujax._compiler.phases.terms import find_terms
from ipujax._compiler.program import PhaseCode
from ipujax._compiler.rewrites.cpu import running_on
from ipujax._compiler.traced import Role
from ipujax._compiler.tracing.equations import Rule, Values, read, run
from ipujax._compiler.tracing.meshes import constrain, is_constraint
from ipujax._compiler.tracing.walk import replacing
from ipujax._runtime.micro_batches import MicroBatching, Resident, Residents
from ipujax.schedules._tasks import Link, Phase, label_of

Links = dict[Link, Sequence[jax.Array]]
Merge = Callable[[jax.Array, jax.Array], jax.Array]


class Workspace:
    """Fetches each phase's inputs, computes it, and adds what it makes to the tallies.

    As it stands, every array is an entry of a dictionary. An executor that keeps some in another way overrides
    `resident`, `rows`, `merge` and `is_whole`. One that computes in another way overrides `compute`, or its hooks.

    Attributes:
        residents: It replaces the tallies among them.
        batch: What `rows` takes the micro-batch's rows from.
        micro_batch: Its number among the replica's.
        links: The stashes and messages that it is given, and those that it makes.
    """

    def __init__(
        self,
        batching: MicroBatching,
        residents: Residents,
        batch: chex.ArrayTree,
        micro_batch: jax.Array | int,
        links: Links,
    ) -> None:
        self.batching, self.residents, self.links = batching, residents, links
        self.batch, self.micro_batch = batch, micro_batch
        self._may_use_kernels = False

    def resident(self, resident: Resident) -> jax.Array:
        return self.residents[resident]

    def rows(self, position: int, batch: chex.ArrayTree) -> jax.Array:
        """One leaf of the micro-batch. A checkpointed scan calls it again for each segment, inside its loop."""
        return cast(dict[int, jax.Array], batch)[position]

    def merge(self, total: Resident, array: jax.Array, how: Merge) -> None:
        """Replaces a gradient total by `how(total, array)`, which works element by element."""
        self.residents[total] = how(self.residents[total], array)

    def is_whole(self, total: Resident) -> bool:
        """Whether `resident` gives that total without a copy."""
        return True

    def compute(self, phase: Phase, values: Values, apply: Rule) -> Collection[int]:
        """Runs the equations. It returns the positions of any gradients that it has added on the way."""
        code = self.batching.program.phases[phase]
        equations, terms = find_terms(code.equations, code.outputs, code.gradients)
        in_place, begun = InPlace(equations, apply, self._may_use_kernels, {}), set[int]()
        totals = {total.position: total for total in self.batching.totals_of(phase)}

        def adder(total: Resident) -> Merge:
            add = self.adder(code, total, values)
            return partial(_add_further_term, add) if total.position in begun else add

        for equation in equations:
            own = {var: totals[terms[var]] for var in equation.outvars if var in terms}
            self.before(equation, values)
            if own and in_place.saves_a_copy(equation, all(map(self.is_whole, own.values()))):
                places = {total: Total.of(self.resident(total), adder(total)) for total in own.values()}
                run([equation], values, in_place.rule({var: places[total] for var, total in own.items()}))
                for total, place in places.items():
                    self.merge(total, place.layer.read(), lambda _, new: new)
                    begun.add(total.position)
            else:
                run([equation], values, in_place.rule({}))
                for var, total in own.items():
                    self.merge(total, jnp.asarray(values[var]), adder(total))
                    begun.add(total.position)
            self.after(equation, values, own.values())
        return begun

    def before(self, equation: JaxprEqn, values: Values) -> None:
        """`compute` calls it for each equation."""

    def after(self, equation: JaxprEqn, values: Values, totals: Collection[Resident]) -> None:
        """Likewise, with the totals that the equation has added to."""

    def run(self, phases: Iterable[Phase], platform: str | None, axes: Collection[str] = ()) -> None:
        """With no `platform`, every operation runs as written. `axes` are those of any stage mesh."""
        self._may_use_kernels = platform == "cpu" and not axes
        for phase in phases:
            code = self.batching.program.phases[phase]
            batch = {var: partial(self.rows, i) for var, (role, i) in code.inputs.items() if role is Role.BATCH}
            with jax.named_scope(label_of([phase])):
                values = self.fetch(phase)
                rule = running_on(platform, streaming(batch, self.batch, code.equations), is_split=bool(axes))
                added = self.compute(phase, values, _constraining(axes, rule) if axes else rule)
                self.links |= {link: read(values, atoms) for link, atoms in code.stores.items()}
                self.tally(phase, values, added)

    def fetch(self, phase: Phase) -> Values:
        """Everything that the phase reads."""
        code, device = self.batching.program.phases[phase], self.batching.mapping[phase.stage]
        values = dict(code.constants)
        for var, (role, position) in code.inputs.items():
            if role is Role.BATCH:
                values[var] = self.rows(position, self.batch)
            else:
                array = self.resident(resident := Resident(device, role, position))
                values[var] = at_index(array, self.micro_batch) if resident.is_stacked else array
        for link, loaded in code.loads.items():
            values.update(zip(loaded, self.links[link], strict=True))
        return values

    def tally(self, phase: Phase, values: Values, added: Collection[int] = ()) -> None:
        """Takes in what a phase has computed: its gradients but for those `added`, its running state and results."""
        batching, residents = self.batching, self.residents
        code, totals = batching.program.phases[phase], batching.totals_of(phase)
        for total in totals:
            if total.position not in added:
                [gradient] = read(values, [code.gradients[total.position]])
                self.merge(total, jnp.asarray(gradient), self.adder(code, total, values))
        for seen in dict.fromkeys(batching.seen_by[total] for total in totals):
            residents[seen] += _weight_of(code, values)
        for position, new in zip(code.writes, read(values, code.writes.values()), strict=True):
            residents[Resident(batching.mapping[phase.stage], Role.RUNNING, position)] = jnp.asarray(new)
        results = read(values, jax.tree.leaves((code.results, code.weighting)))
        for key, new in zip(batching.results, results, strict=False):
            # The index is clamped, so a steady result has the one entry.
            residents[key] = jax.lax.dynamic_update_index_in_dim(residents[key], jnp.asarray(new), self.micro_batch, 0)

    def adder(self, code: PhaseCode, total: Resident, values: Values) -> Merge:
        """How this micro-batch's gradient joins that total. It is linear in both."""
        seen = self.batching.seen_by[total]
        return partial(self.batching.add, seen, seen=self.residents[seen], weight=_weight_of(code, values))


def _constraining(axes: Collection[str], otherwise: Rule) -> Rule:
    return replacing(is_constraint, lambda: lambda mark, operands: constrain(mark, operands[0], axes), otherwise)


def _add_further_term(add: Merge, total: jax.Array, term: jax.Array) -> jax.Array:
    """A running mean has made room for the gradient at its first term."""
    return total + add(jnp.zeros_like(total), term)


def at_index(stacked: jax.Array, index: jax.Array | int) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(stacked, index, 0, keepdims=False, allow_negative_indices=False)


def _weight_of(code: PhaseCode, values: Values) -> jax.Array | float:
    """How much the micro-batch counts."""
    return 1.0 if code.gradient_weight is None else jnp.asarray(read(values, [code.gradient_weight])[0], float)
