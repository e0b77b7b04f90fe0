"""Runs a function of arrays that live on different submeshes, as a series of programs and transfers."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from ipujax._compiler.stacks.bandwise import in_bands
from ipujax._compiler.tracing.dataflow import without_branches
from ipujax._compiler.tracing.equations import FlatJaxpr, read, run, shape_of, variables
from ipujax._runtime.executable import Options
from ipujax._runtime.mpmd.pieces import SMALL, Piece, Target, Turn, cut_into_pieces
from ipujax._runtime.mpmd.programs import Program, compile_together
from ipujax._runtime.mpmd.submeshes import Submeshes, inherited_splits
from ipujax._runtime.records import Record
from ipujax._runtime.state.arrays import Placement
from ipujax._runtime.state.banded import AnyPlacement, members_of
from ipujax._runtime.state.update_rule import Arrays
from ipujax._util.arrays import is_key


class DistributedFunction:
    """A traced function of arrays in their true shapes, with a placement for each input and output.

    It takes and returns the JAX arrays that those placements store: one for each band of a stacked array.

    Args:
        successors: How many of the first outputs are new values of the inputs in the same positions. Each may reuse
            its input's buffer, if that input is `spent`.
        spent: The inputs that the caller gives up.

    Attributes:
        placements: Of every array that it handles, beginning with the inputs.
    """

    def __init__(
        self,
        submeshes: Submeshes,
        flat: FlatJaxpr,
        inputs: Sequence[AnyPlacement],
        outputs: Sequence[AnyPlacement],
        options: Options,
        successors: int = 0,
        spent: Collection[int] = (),
    ) -> None:
        flat = without_branches(flat)
        given, wanted = ([getattr(placement, "bands", None) for placement in own] for own in (inputs, outputs))
        if any(given) or any(wanted):
            flat = in_bands(flat, given, wanted)
        origins = [index for index, placement in enumerate(inputs) for _ in members_of(placement)]
        successors = sum(index < successors for index in origins)
        spent = [number for number, index in enumerate(origins) if index in spent]
        builder = StepBuilder(submeshes, flat, members_of(inputs), members_of(outputs), options, successors, spent)
        self._outputs = builder.finish()
        self.placements, self.steps = builder.placements, builder.steps
        self._submeshes = submeshes
        last_use = {array: index for index, step in enumerate(self.steps) for array in (*step.takes, *step.makes)}
        self._freed: list[list[int]] = [[] for _ in self.steps]
        for array in last_use.keys() - set(self._outputs):
            self._freed[last_use[array]].append(array)
        self._kept = set(range(len(origins))).difference(spent)

    @property
    def programs(self) -> list[Program]:
        return [step.action for step in self.steps if isinstance(step.action, Program)]

    def __call__(self, inputs: Arrays) -> Arrays:
        """It empties `inputs`, so that each array can be freed at its last use. It does not wait for the results."""
        compile_together(program for program in self.programs if program.is_local)
        arrays = dict(enumerate(inputs))
        inputs.clear()
        for step, freed in zip(self.steps, self._freed, strict=True):
            arrays.update(zip(step.makes, step.action([arrays[array] for array in step.takes]), strict=True))
            for array in freed:
                del arrays[array]
        return [arrays[array] for array in self._outputs]

    def growth(self) -> list[int]:
        """For each device, the most bytes that it needs beyond its inputs. Every program must have been compiled."""
        live, most = [0] * self._submeshes.count, [0] * self._submeshes.count
        views = {array for step in self.steps if not step.allocates for array in step.makes}

        def count(arrays: Collection[int], sign: int) -> None:
            for array in set(arrays) - views - self._kept:
                if (device := self._submeshes.device_of(self.placements[array])) is not None:
                    live[device] += sign * self.placements[array].bytes_per_device

        for step, freed in zip(self.steps, self._freed, strict=True):
            program = step.action if isinstance(step.action, Program) else None
            donated = step.takes[: program.donated] if program else []
            count(donated, -1)
            count(step.makes, 1)
            most = list(map(max, most, live))
            if program:
                most[program.device] = max(most[program.device], live[program.device] + program.scratch_bytes)
            count(set(freed).difference(donated), -1)
        return most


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
    """Turns a function's pieces into steps: it fetches what each piece needs, and chooses the buffers that it reuses.

    `DistributedFunction` explains the arguments.

    Attributes:
        placements: Of every array, by its number. The inputs come first.
    """

    def __init__(
        self,
        submeshes: Submeshes,
        flat: FlatJaxpr,
        inputs: Sequence[Placement],
        outputs: Sequence[Placement],
        options: Options,
        successors: int,
        spent: Collection[int],
    ) -> None:
        self.placements, self.steps = list(inputs), list[Step]()
        self._submeshes, self._flat, self._output_placements, self._options = submeshes, flat, outputs, options
        self._successors, self._kept = successors, set(range(len(inputs))).difference(spent)
        self._unchanged = {i for i in range(successors) if flat.outputs[i] is flat.inputs[i]}
        self._kept |= self._unchanged
        self._written: dict[int, list[int]] = defaultdict(list)
        # By value and device. A value's first entry is the one that is sent to other devices.
        self._sources: dict[Var, dict[int | None, Source]] = defaultdict(dict)
        for number, (var, placement) in enumerate(zip(flat.inputs, inputs, strict=True)):
            self._sources[var][submeshes.device_of(placement)] = Source((var,), (number,))
        self._exported: dict[Var, tuple[int, Source]] = {}
        splits = dict(zip(flat.inputs, map(submeshes.split_in, inputs), strict=True))
        self._splits = inherited_splits(flat.equations, splits)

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
        return [i if i in self._unchanged else self._join(i, own) for i, own in enumerate(self._output_placements)]

    def _cut(self) -> dict[Turn, Piece]:
        submeshes, flat = self._submeshes, self._flat
        inputs = zip(flat.inputs, self.placements, strict=True)
        placed = {var: own for var, own in inputs if submeshes.device_of(own) is not None}
        targets = [
            Target(index, value, device)
            for index, (value, placement) in enumerate(zip(flat.outputs, self._output_placements, strict=True))
            for device in submeshes.devices_of(placement)
            if index not in self._unchanged
        ]
        places = {var: submeshes.devices_of(placement)[0] for var, placement in placed.items()}
        awkward = [var for var, own in placed.items() if own.offloaded or submeshes.differs_by_replica(own)]
        return cut_into_pieces(flat, places, awkward, targets, submeshes.count)

    def _add(
        self, action: Callable[[Arrays], Arrays], takes: list[int], placements: list[Placement], allocates: bool = True
    ) -> list[int]:
        makes = list(range(len(self.placements), len(self.placements) + len(placements)))
        self.placements += placements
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
                view = partial(_view, self._submeshes, device)
                made = self._add(view, list(source.arrays), [self._submeshes.placement(device, shape_of(var))], False)
                known[device] = Source((var,), tuple(made))
                self._kept.update(made)
            else:
                transfers[sender, device][source] = None
        for (sender, receiver), sources in transfers.items():
            takes = [array for source in sources for array in source.arrays]
            sent = [self.placements[array] for array in takes]
            placements = [self._submeshes.placement(receiver, a.true_shape, self._submeshes.split_in(a)) for a in sent]
            copies = iter(self._add(partial(self._submeshes.send, sender=sender, receiver=receiver), takes, placements))
            for source in sources:
                copy = source._replace(arrays=tuple(next(copies) for _ in source.arrays))
                for var in source.values:
                    self._sources[var][receiver] = copy

    def _run(self, device: int, piece: Piece, needs: list[Var], done: set[Var]) -> None:
        submeshes, placements = self._submeshes, self.placements
        sources = list(dict.fromkeys(self._sources[var][device] for var in needs))
        small = [var for var in piece.exports if shape_of(var).size <= SMALL or is_key(shape_of(var))]
        large, record = [var for var in piece.exports if var not in set(small)], Record(map(shape_of, small))
        made = [self._placement_on(device, target) for target in piece.targets]
        made += [submeshes.placement(device, shape_of(var), self._splits.get(var, ())) for var in large]
        made += [
            submeshes.placement(device, jax.ShapeDtypeStruct((size,), dtype)) for dtype, size in record.sizes.items()
        ]

        spare = {s.values[0]: s.arrays[0] for s in sources if not s.record and s.values[0] in done}
        reused = self._reuse(piece, large, made, {v: a for v, a in spare.items() if a not in self._kept})
        order = [*reused, *(index for index in range(len(made)) if index not in reused)]
        takes = list(dict.fromkeys([*reused.values(), *(array for source in sources for array in source.arrays)]))
        code = _PieceCode(
            self._flat, piece, sources, {a: placements[a] for a in takes}, large, small, record, made, order
        )
        ordered = [made[index] for index in order]
        program = Program(submeshes, device, code, [placements[a] for a in takes], ordered, len(reused), self._options)
        numbers = iter(number for _, number in sorted(zip(order, self._add(program, takes, ordered), strict=True)))

        for target in piece.targets:
            self._written[target.position].append(next(numbers))
        exported = [Source((var,), (next(numbers),)) for var in large]
        for source in [*exported, Source(tuple(small), tuple(numbers), record)]:
            for var in source.values:
                self._sources[var].setdefault(device, source)
                self._exported[var] = device, source

    def _placement_on(self, device: int, target: Target) -> Placement:
        placement = self._output_placements[target.position]
        is_everywhere = self._submeshes.device_of(placement) is None
        return self._submeshes.placement(device, placement.stored) if is_everywhere else placement

    def _reuse(self, piece: Piece, large: list[Var], made: list[Placement], spare: dict[Var, int]) -> dict[int, int]:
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
            if index not in reused and var in spare and self.placements[spare[var]] == made[index]:
                reused[index] = spare.pop(var)
        return reused

    def _join(self, index: int, placement: Placement) -> int:
        if self._submeshes.device_of(placement) is not None:
            return self._written[index][0]
        return self._add(partial(_join, self._submeshes, placement), self._written[index], [placement], False)[0]


@dataclass(frozen=True)
class _PieceCode:
    """Runs one piece on stored arrays.

    It returns the piece's targets, its `large` exports, and its `small` ones packed into one vector for each type.
    `order` puts those that reuse a buffer first.
    """

    flat: FlatJaxpr
    piece: Piece
    sources: list[Source]
    takes: Mapping[int, Placement]
    large: list[Var]
    small: list[Var]
    record: Record
    placements: list[Placement]
    order: list[int]

    def __call__(self, stored: Arrays) -> Arrays:
        arrays = {number: own.read(array) for (number, own), array in zip(self.takes.items(), stored, strict=True)}
        values = dict(self.flat.constants)
        for source in self.sources:
            own = [arrays[number] for number in source.arrays]
            if source.record:
                own = source.record.read(dict(zip(source.record.sizes, own, strict=True)))
            values.update(zip(source.values, own, strict=True))
        run(self.piece.equations, values)
        results = read(values, [*(target.value for target in self.piece.targets), *self.large])
        results += self.record.pack(read(values, self.small)).values()
        return [self.placements[index].write(jnp.asarray(results[index])) for index in self.order]


def _view(submeshes: Submeshes, device: int, arrays: Arrays) -> Arrays:
    return [submeshes.view(arrays[0], device)]


def _join(submeshes: Submeshes, placement: Placement, copies: Arrays) -> Arrays:
    return [submeshes.join(copies, placement)]
