"""Cuts a computation over the whole state, such as a stock optimizer's update, by the flow of its data.

An operation runs in the *place* of its largest operand, and work on scalars is repeated wherever it is needed. A place
is a device, or one part of a device's work: of D devices, place p is on device p % D. The result is a *piece* for each
place and *round*. Values cross between places only between rounds. Adam takes one round. Clipping by the global norm
takes two, and only the squared norms cross.

A result is written in the earliest round that it can be. Everything else waits for the latest round that it can,
so that few arrays have to be kept from one round to the next.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from ipujax._compiler.tracing.dataflow import place_beside_operands
from ipujax._compiler.tracing.equations import Atom, FlatJaxpr, free_variables, shape_of, variables

SMALL = 16  # elements, as in a count, a norm or a random key


class Turn(NamedTuple):
    round: int
    place: int


class Target(NamedTuple):
    """A result that is wanted in a place."""

    position: int
    value: Atom
    place: int


@dataclass
class Piece:
    """What one place computes in one round: some of the function's `targets`, and `exports` for later pieces."""

    equations: list[JaxprEqn] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    exports: list[Var] = field(default_factory=list)

    @property
    def needs(self) -> list[Var]:
        return free_variables(self.equations, [*(target.value for target in self.targets), *self.exports])


def cut_into_pieces(
    flat: FlatJaxpr, located: Mapping[Var, int], awkward: Collection[Var], targets: Sequence[Target], devices: int
) -> dict[Turn, Piece]:
    """The pieces, in the order in which they run.

    Args:
        located: The place of each input, unless every device has it.
        awkward: Inputs that cannot be sent as they are stored, so that a piece must export them.
    """
    places = place_beside_operands(flat.equations, located)
    # An effect must happen just once, so it cannot be repeated on each device.
    places = [0 if place is None and e.effects else place for e, place in zip(flat.equations, places, strict=True)]
    count = 1 + max([*located.values(), *(target.place for target in targets)], default=0)
    elsewhere = {var: np.arange(count) % devices != located[var] % devices for var in awkward}
    earliest = _earliest_rounds(flat, places, elsewhere, count)
    pieces: dict[Turn, Piece] = defaultdict(Piece)
    wanted: dict[Var, set[Turn]] = defaultdict(set)
    for target, turn in zip(targets, _turns_of(targets, earliest), strict=True):
        pieces[turn].targets.append(target)
        for var in variables([target.value]):
            wanted[var].add(turn)

    for equation, place in zip(reversed(flat.equations), reversed(places), strict=True):
        turns = {turn for var in equation.outvars for turn in wanted[var]}
        if place is not None and (turns or equation.effects):
            rounds = [turn.round - (turn.place != place) for turn in turns]
            soonest = max((earliest[var][place] for var in variables(equation.invars)), default=0)
            own = Turn(int(min(rounds, default=soonest)), place)
            pieces[own].exports += [var for var in equation.outvars if wanted[var] - {own}]
            turns = {own}
        for turn in turns:
            pieces[turn].equations.append(equation)
        for var in variables(equation.invars):
            wanted[var] |= turns

    for var in awkward:
        if any(elsewhere[var][turn.place] for turn in wanted[var]):
            pieces[Turn(0, located[var])].exports.append(var)
    for piece in pieces.values():
        piece.equations.reverse()
    return dict(sorted(pieces.items()))


def _earliest_rounds(
    flat: FlatJaxpr, places: Sequence[int | None], elsewhere: Mapping[Var, np.ndarray], count: int
) -> dict[Var, np.ndarray]:
    """For each value and place, the first round in which a piece there could use the value."""
    at_once, numbers = np.zeros(count, int), np.arange(count)
    earliest: dict[Var, np.ndarray] = defaultdict(lambda: at_once)
    earliest.update({var: at_once + is_far for var, is_far in elsewhere.items()})
    for equation, place in zip(flat.equations, places, strict=True):
        rounds = np.maximum.reduce([at_once, *(earliest[var] for var in variables(equation.invars))])
        for var in equation.outvars:
            earliest[var] = rounds if place is None else rounds[place] + (numbers != place)
    return earliest


def _turns_of(targets: Sequence[Target], earliest: Mapping[Var, np.ndarray]) -> list[Turn]:
    """A small result waits for its place's last round, rather than take a piece of its own."""
    rounds = [int(earliest[t.value][t.place]) if isinstance(t.value, Var) else 0 for t in targets]
    last: dict[int, int] = defaultdict(int)
    for target, own in zip(targets, rounds, strict=True):
        last[target.place] = max(last[target.place], own)
    return [
        Turn(last[target.place] if shape_of(target.value).size <= SMALL else own, target.place)
        for target, own in zip(targets, rounds, strict=True)
    ]
