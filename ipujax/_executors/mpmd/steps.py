"""Turns the pieces of a computation into programs, and the transfers between them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from ipujax._executors.mpmd.columns import Arrays, Columns
from ipujax._executors.mpmd.pieces import SMALL, Piece, Target, Turn, cut_into_pieces
from ipujax._executors.mpmd.programs import Program
from ipujax._executors.mpmd.splits import inherited_splits
from ipujax._executors.options import Options
from ipujax._executors.records import Record
from ipujax._graph.equations import FlatJaxpr, is_key, read, run, shape_of, variables
from ipujax._state.arrays import Home


class Step(NamedTuple):
    """A program, a transfer or a regrouping. Arrays go by their numbers."""

    action: Callable[[Arrays], Arrays]
    takes: list[int]
    makes: list[int]
    allocates: bool = True


class Source(NamedTuple):
    """The arrays that hold some values: one value as it is stored, or several small ones packed in a record."""

    values: tuple[Var, ...]
    arrays: tuple[int, ...]
    record: Record | None = None


class StepBuilder:
    """`Flow` explains the arguments.

    Attributes:
        homes: Of every array, by its number. The inputs come first.
    """

    def __init__(
        self,
        columns: Columns,
        flat: FlatJaxpr,
        inputs: Sequence[Home],
        outputs: Sequence[Home],
        options: Options,
        successors: int,
        spent: Collection[int],
    ) -> None:
        self.homes, self.steps = list(inputs), list[Step]()
        self._columns, self._flat, self._output_homes, self._options = columns, flat, outputs, options
        self._successors, self._kept = successors, set(range(len(inputs))).difference(spent)
        self._unchanged = {i for i in range(successors) if flat.outputs[i] is flat.inputs[i]}
        self._kept |= self._unchanged
        self._written: dict[int, list[int]] = defaultdict(list)
        # By value and device. A value's first entry is the one that is sent to other devices.
        self._sources: dict[Var, dict[int | None, Source]] = defaultdict(dict)
        for number, (var, home) in enumerate(zip(flat.inputs, inputs, strict=True)):
            self._sources[var][columns.device_of(home)] = Source((var,), (number,))
        self._exported: dict[Var, tuple[int, Source]] = {}
        self._splits = inherited_splits(
            flat.equations, dict(zip(flat.inputs, map(columns.split_in, inputs), strict=True))
        )

    def finish(self) -> list[int]:
        """The numbers of the outputs."""
        pieces = self._cut()
        rounds = [dict(turns) for _, turns in groupby(pieces.items(), key=lambda item: item[0].round)]
        needs = {turn: [v for v in piece.needs if v not in self._flat.constants] for turn, piece in pieces.items()}
        last_turn = {(var, turn.device): turn for turn in pieces for var in needs[turn]}
        last_round = {var: turn.round for turn in pieces for var in needs[turn]}
        for turns in rounds:
            self._fetch([(var, turn.device) for turn in turns for var in needs[turn]])
            for turn, piece in turns.items():
                # A value that a later round may yet send away cannot be overwritten.
                done = {v for v in needs[turn] if last_turn[v, turn.device] == turn and last_round[v] == turn.round}
                self._run(turn.device, piece, needs[turn], done)
        return [i if i in self._unchanged else self._join(i, home) for i, home in enumerate(self._output_homes)]

    def _cut(self) -> dict[Turn, Piece]:
        columns, flat = self._columns, self._flat
        homed = {
            var: home for var, home in zip(flat.inputs, self.homes, strict=True) if columns.device_of(home) is not None
        }
        targets = [
            Target(index, value, device)
            for index, (value, home) in enumerate(zip(flat.outputs, self._output_homes, strict=True))
            for device in columns.devices_of(home)
            if index not in self._unchanged
        ]
        places = {var: columns.devices_of(home)[0] for var, home in homed.items()}
        awkward = [var for var, home in homed.items() if home.offloaded or columns.differs_by_replica(home)]
        return cut_into_pieces(flat, places, awkward, targets, columns.count)

    def _add(
        self, action: Callable[[Arrays], Arrays], takes: list[int], homes: list[Home], allocates: bool = True
    ) -> list[int]:
        makes = list(range(len(self.homes), len(self.homes) + len(homes)))
        self.homes += homes
        self.steps.append(Step(action, takes, makes, allocates))
        return makes

    def _fetch(self, wanted: list[tuple[Var, int]]) -> None:
        """Brings values to the devices that need them, with one transfer for each pair of devices."""
        transfers: dict[tuple[int, int], dict[Source, None]] = defaultdict(dict)
        for var, device in wanted:
            if device in (known := self._sources[var]):
                continue
            sender, source = self._exported.get(var) or next(iter(known.items()))
            if sender is None:
                view = partial(_view, self._columns, device)
                made = self._add(view, list(source.arrays), [self._columns.home(device, shape_of(var))], False)
                known[device] = Source((var,), tuple(made))
                self._kept.update(made)
            else:
                transfers[sender, device][source] = None
        for (sender, receiver), sources in transfers.items():
            takes = [array for source in sources for array in source.arrays]
            sent = [self.homes[array] for array in takes]
            homes = [self._columns.home(receiver, home.true_shape, self._columns.split_in(home)) for home in sent]
            copies = iter(self._add(partial(self._columns.send, sender=sender, receiver=receiver), takes, homes))
            for source in sources:
                copy = source._replace(arrays=tuple(next(copies) for _ in source.arrays))
                for var in source.values:
                    self._sources[var][receiver] = copy

    def _run(self, device: int, piece: Piece, needs: list[Var], done: set[Var]) -> None:
        columns, homes = self._columns, self.homes
        sources = list(dict.fromkeys(self._sources[var][device] for var in needs))
        small = [var for var in piece.exports if shape_of(var).size <= SMALL or is_key(shape_of(var))]
        large, record = [var for var in piece.exports if var not in set(small)], Record(map(shape_of, small))
        made = [self._home_on(device, target) for target in piece.targets]
        made += [columns.home(device, shape_of(var), self._splits.get(var, ())) for var in large]
        made += [columns.home(device, jax.ShapeDtypeStruct((size,), dtype)) for dtype, size in record.sizes.items()]

        spare = {s.values[0]: s.arrays[0] for s in sources if not s.record and s.values[0] in done}
        reused = self._reuse(piece, large, made, {v: a for v, a in spare.items() if a not in self._kept})
        order = [*reused, *(index for index in range(len(made)) if index not in reused)]
        takes = list(dict.fromkeys([*reused.values(), *(array for source in sources for array in source.arrays)]))
        code = _PieceCode(self._flat, piece, sources, {a: homes[a] for a in takes}, large, small, record, made, order)
        ordered = [made[index] for index in order]
        program = Program(columns, device, code, [homes[a] for a in takes], ordered, len(reused), self._options)
        numbers = iter(number for _, number in sorted(zip(order, self._add(program, takes, ordered), strict=True)))

        for target in piece.targets:
            self._written[target.position].append(next(numbers))
        exported = [Source((var,), (next(numbers),)) for var in large]
        for source in [*exported, Source(tuple(small), tuple(numbers), record)]:
            for var in source.values:
                self._sources[var].setdefault(device, source)
                self._exported[var] = device, source

    def _home_on(self, device: int, target: Target) -> Home:
        home = self._output_homes[target.position]
        return home if self._columns.device_of(home) is not None else self._columns.home(device, home.stored)

    def _reuse(self, piece: Piece, large: list[Var], made: list[Home], spare: dict[Var, int]) -> dict[int, int]:
        """Chooses the buffers to donate, as a map from a result's index to an array's number.

        A result prefers the input that it replaces, and then a spare array that it is computed from.
        """
        origins = {var: var for var in spare}
        for equation in piece.equations:
            if found := [origins[var] for var in variables(equation.invars) if var in origins]:
                origins |= dict.fromkeys(equation.outvars, max(found, key=lambda var: shape_of(var).size))
        values = [*(target.value for target in piece.targets), *large]
        positions = enumerate(target.position for target in piece.targets)
        wishes = [(i, self._flat.inputs[position]) for i, position in positions if position < self._successors]
        wishes += [(i, origins[value]) for i, value in enumerate(values) if isinstance(value, Var) and value in origins]
        reused: dict[int, int] = {}
        for index, var in wishes:
            if index not in reused and var in spare and self.homes[spare[var]] == made[index]:
                reused[index] = spare.pop(var)
        return reused

    def _join(self, index: int, home: Home) -> int:
        if self._columns.device_of(home) is not None:
            return self._written[index][0]
        return self._add(partial(_join, self._columns, home), self._written[index], [home], False)[0]


@dataclass(frozen=True)
class _PieceCode:
    """Runs one piece on stored arrays.

    It returns the piece's targets, its `large` exports, and its `small` ones packed into one vector for each type.
    `order` puts those that reuse a buffer first.
    """

    flat: FlatJaxpr
    piece: Piece
    sources: list[Source]
    takes: Mapping[int, Home]
    large: list[Var]
    small: list[Var]
    record: Record
    homes: list[Home]
    order: list[int]

    def __call__(self, stored: Arrays) -> Arrays:
        arrays = {number: home.read(array) for (number, home), array in zip(self.takes.items(), stored, strict=True)}
        values = dict(self.flat.constants)
        for source in self.sources:
            own = [arrays[number] for number in source.arrays]
            if source.record:
                own = source.record.read(dict(zip(source.record.sizes, own, strict=True)))
            values.update(zip(source.values, own, strict=True))
        run(self.piece.equations, values)
        results = read(values, [*(target.value for target in self.piece.targets), *self.large])
        results += self.record.pack(read(values, self.small)).values()
        return [self.homes[index].write(jnp.asarray(results[index])) for index in self.order]


def _view(columns: Columns, device: int, arrays: Arrays) -> Arrays:
    return [columns.view(arrays[0], device)]


def _join(columns: Columns, home: Home, copies: Arrays) -> Arrays:
    return [columns.join(copies, home)]
