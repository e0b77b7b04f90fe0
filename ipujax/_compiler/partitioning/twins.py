"""Lines up the calls of a model that is called more than once, so that one cut divides them all.

Equations are *twins* if they read the same weight and none needs another's result. A siamese network or a preference
loss has such a pair for every layer. Twins are moved next to each other, so the calls go through the layers side by
side. Twin scans over stacked layers become one scan.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from ipujax._compiler.partitioning.partition import live_equations
from ipujax._compiler.partitioning.reads import Use, WeightReads
from ipujax._compiler.traced import Traced
from ipujax._compiler.tracing.equations import free_variables, opened, read, scan_operands, variables
from ipujax._compiler.tracing.flattening import in_place_of

_MOST_TWINS = 16  # more are the steps of an unrolled loop, which should keep their order


class SideBySide(NamedTuple):
    traced: Traced
    followers: set[int]  # the ids of the equations that have been moved to an earlier twin


def side_by_side(traced: Traced) -> SideBySide:
    """It returns the same `traced` if there are no twins."""
    equations, floats = live_equations(traced)
    finder = _TwinFinder(traced, equations, floats)
    ordered, followers = list[JaxprEqn](), set[int]()
    for index in range(len(equations)):
        needed, twins = finder.take(index)
        ordered += [equations[i] for i in needed]
        own = [equations[i] for i in twins]
        ordered += _one_scan(own) if len(own) > 1 and finder.scans_layers(twins[0]) else own
        followers.update(map(id, own[1:]))
    return SideBySide(
        replace(traced, jaxpr=replace(traced.jaxpr, equations=ordered)) if followers else traced, followers
    )


class _TwinFinder:
    """Hands out each equation once, by its index."""

    def __init__(self, traced: Traced, equations: list[JaxprEqn], floats: list[bool]) -> None:
        reads = WeightReads(traced, equations, floats)
        self._equations, self._taken = equations, set[int]()
        self._makers = {var: index for index, equation in enumerate(equations) for var in equation.outvars}
        self._steps = [[] if own else reads.by_step(e) for e, own in zip(equations, floats, strict=True)]
        self._readers: dict[Use, list[int]] = defaultdict(list)
        for index, steps in enumerate(self._steps):
            for use in chain(*steps[:1]):
                self._readers[use].append(index)

    def scans_layers(self, index: int) -> bool:
        return len(self._steps[index]) > 1

    def take(self, index: int) -> tuple[list[int], list[int]]:
        """The later equations that its twins need, and then itself with them. Nothing if it has been taken."""
        if index in self._taken:
            return [], []
        needed, twins = set[int](), [index]
        readers = {reader for use in chain(*self._steps[index][:1]) for reader in self._readers[use]}
        for other in sorted(readers - self._taken - {index}) if len(readers) <= _MOST_TWINS else ():
            if other in needed or (own := self._needed_by(other, twins)) is None:
                break
            needed |= own
            twins.append(other)
        self._taken.update(needed, twins)
        return sorted(needed), twins

    def _needed_by(self, candidate: int, twins: Collection[int]) -> set[int] | None:
        """What has to be moved for it to join the twins, or None if it cannot."""
        equation, first = self._equations[candidate], self._equations[min(twins)]
        if equation.effects or first.effects or len(self._steps[candidate]) != len(self._steps[min(twins)]):
            return None
        waiting = variables(equation.invars)
        if self.scans_layers(candidate):
            if equation.params["reverse"] != first.params["reverse"]:
                return None
            # A layer's state may pass from one call to the next, since one scan can hand it on within a step.
            handed_on = {var for twin in twins for var in _stacked_results(self._equations[twin])}
            constants, carry, stacked = scan_operands(equation, equation.invars)
            waiting = [*variables([*constants, *carry]), *(var for var in variables(stacked) if var not in handed_on)]
        needed: set[int] = set()
        while waiting:
            if (maker := self._makers.get(waiting.pop())) is None or maker in self._taken or maker in needed:
                continue
            if maker in twins or self._equations[maker].effects:
                return None
            needed.add(maker)
            waiting += variables(self._equations[maker].invars)
        return needed


def _stacked_results(scan: JaxprEqn) -> Sequence[Var]:
    return scan.outvars[len(scan_operands(scan, scan.invars).carry) :]


def _one_scan(scans: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """Each of its steps is a step of each of the scans. Beside it, there may be casts and copies."""
    operands = [scan_operands(scan, scan.invars) for scan in scans]
    inputs, options = free_variables(scans), {name: scans[0].params[name] for name in ("length", "reverse", "unroll")}
    stacked = [var for var in dict.fromkeys(variables(chain(*(own.stacked for own in operands)))) if var in inputs]
    carried = [var for scan, own in zip(scans, operands, strict=True) for var in scan.outvars[: len(own.carry)]]
    results = [var for scan in scans for var in _stacked_results(scan)]

    def together(*arrays: jax.Array) -> list[jax.Array]:
        values = dict(zip(inputs, arrays, strict=True))

        def step(carries: list[list[jax.Array]], xs: list[jax.Array]) -> tuple[list[list[jax.Array]], list[jax.Array]]:
            slices, after = dict(zip(stacked, xs, strict=True)), []
            for scan, own, carry in zip(scans, operands, carries, strict=True):
                made = opened(scan.params["jaxpr"])(*read(values, own.constants), *carry, *read(slices, own.stacked))
                after.append(made[: len(carry)])
                slices.update(zip(_stacked_results(scan), made[len(carry) :], strict=True))
            return after, read(slices, results)

        starts = [read(values, own.carry) for own in operands]
        return jax.tree.leaves(jax.lax.scan(step, starts, read(values, stacked), **options))

    return in_place_of(together, inputs, [*carried, *results], scans[0])
