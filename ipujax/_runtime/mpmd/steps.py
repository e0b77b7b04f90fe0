"""Turns the pieces of a function into programs and transfers."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from ipujax._compiler.tracing.equations import FlatJaxpr, read, run, shape_of, variables
from ipujax._runtime.executable import Options
from ipujax._runtime.mpmd.parts import Located, parts_of
from ipujax._runtime.mpmd.pieces import SMALL, Piece, Target, Turn, cut_into_pieces
from ipujax._runtime.mpmd.programs import Program
from ipujax._runtime.mpmd.submeshes import Submeshes, inherited_splits, without_replicas
from ipujax._runtime.records import Record
from ipujax._runtime.state.arrays import Placement
from ipujax._runtime.state.update_rule import Arrays
from ipujax._util.arrays import is_key, split_of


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
        given = dict(zip(flat.inputs, inputs, strict=True))
        self._splits = inherited_splits(flat.equations, {v: split_of(own.sharding.spec) for v, own in given.items()})
        self._from_host = _large_descendants(flat.equations, [var for var, own in given.items() if own.offloaded])
        self._devices_needing: dict[Var, set[int]] = defaultdict(set)
        self._leaving: dict[int, list[int]] = {}  # each device's latest eviction: the copies, and the originals

    def finish(self, parts: int) -> list[int]:
        """The numbers of the outputs."""
        pieces, count = self._cut(parts), self._submeshes.count
        rounds = [dict(turns) for _, turns in groupby(pieces.items(), key=lambda item: item[0].round)]
        needs = {turn: [v for v in piece.needs if v not in self._flat.constants] for turn, piece in pieces.items()}
        last_turn = {(var, turn.place % count): turn for turn in pieces for var in needs[turn]}
        last_round = {var: turn.round for turn in pieces for var in needs[turn]}
        for var, device in last_turn:
            self._devices_needing[var].add(device)
        for turns in rounds:
            self._send([(var, turn.place % count) for turn in turns for var in needs[turn]])
            for turn, piece in turns.items():
                device = turn.place % count
                # A value that a later round may yet send away cannot be overwritten.
                done = {v for v in needs[turn] if last_turn[v, device] == turn and last_round[v] == turn.round}
                self._run(device, piece, needs[turn], done)
        for device in list(self._leaving):
            self._release(device)
        return [i if i in self._unchanged else self._join(i, own) for i, own in enumerate(self._output_placements)]

    def _cut(self, parts: int) -> dict[Turn, Piece]:
        submeshes, flat = self._submeshes, self._flat
        inputs = zip(flat.inputs, self.placements, strict=True)
        placed = {var: own for var, own in inputs if submeshes.device_of(own) is not None}
        wanted = [
            (index, Located(value, device, placement.bytes_per_device))
            for index, (value, placement) in enumerate(zip(flat.outputs, self._output_placements, strict=True))
            for device in submeshes.devices_of(placement)
            if index not in self._unchanged
        ]
        arrays = [Located(var, submeshes.devices_of(own)[0], own.bytes_per_device) for var, own in placed.items()]
        arrays += [own for _, own in wanted]
        places = (
            p * submeshes.count + own.device for own, p in zip(arrays, parts_of(flat, arrays, parts), strict=True)
        )
        located = {var: next(places) for var in placed}
        targets = [Target(index, own.value, next(places)) for index, own in wanted]
        awkward = [var for var, own in placed.items() if own.offloaded or submeshes.differs_by_replica(own)]
        return cut_into_pieces(flat, located, awkward, targets, submeshes.count)

    def _add(
        self, action: Callable[[Arrays], Arrays], takes: list[int], placements: list[Placement], allocates: bool = True
    ) -> list[int]:
        makes = list(range(len(self.placements), len(self.placements) + len(placements)))
        self.placements += placements
        self.steps.append(Step(action, takes, makes, allocates))
        return makes

    def _send(self, wanted: list[tuple[Var, int]]) -> None:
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
        stored = list(dict.fromkeys(self._sources[var][device] for var in needs))
        sources = self._fetch(stored, device)
        done = done | {new.values[0] for new, old in zip(sources, stored, strict=True) if new is not old}
        small = [var for var in piece.exports if shape_of(var).size <= SMALL or is_key(shape_of(var))]
        large, record = [var for var in piece.exports if var not in set(small)], Record(map(shape_of, small))
        wanted = [self._placement_on(device, target) for target in piece.targets]
        wanted += [self._between_rounds(var, device) for var in large]
        wanted += [
            submeshes.placement(device, jax.ShapeDtypeStruct((size,), dtype)) for dtype, size in record.sizes.items()
        ]
        made = [placement.moved(to_host=False) for placement in wanted]

        spare = {s.values[0]: s.arrays[0] for s in sources if not s.record and s.values[0] in done}
        reused = self._reuse(piece, large, made, {v: a for v, a in spare.items() if a not in self._kept})
        order = [*reused, *(index for index in range(len(made)) if index not in reused)]
        takes = list(dict.fromkeys([*reused.values(), *(array for source in sources for array in source.arrays)]))
        code = _PieceCode(
            self._flat, piece, sources, {a: placements[a] for a in takes}, large, small, record, made, order
        )
        ordered = [made[index] for index in order]
        program = Program(submeshes, device, code, [placements[a] for a in takes], ordered, len(reused), self._options)
        results = [number for _, number in sorted(zip(order, self._add(program, takes, ordered), strict=True))]
        numbers = iter(self._evict(results, wanted, device))

        for target in piece.targets:
            self._written[target.position].append(next(numbers))
        exported = [Source((var,), (next(numbers),)) for var in large]
        for source in [*exported, Source(tuple(small), tuple(numbers), record)]:
            for var in source.values:
                self._sources[var].setdefault(device, source)
                self._exported[var] = device, source

    def _fetch(self, sources: list[Source], device: int) -> list[Source]:
        """With a copy on the device, for one piece alone, in place of each that is in host memory."""
        away = [array for source in sources for array in source.arrays if self.placements[array].offloaded]
        if not away:
            return sources
        placements = [self.placements[array].moved(to_host=False) for array in away]
        copies = dict(
            zip(away, self._add(partial(self._submeshes.fetch, device=device), away, placements), strict=True)
        )
        return [
            s._replace(arrays=(copies[s.arrays[0]],)) if not copies.keys().isdisjoint(s.arrays) else s for s in sources
        ]

    def _evict(self, results: list[int], wanted: list[Placement], device: int) -> list[int]:
        """The results in their wanted placements. What the piece before has evicted makes room for the piece after."""
        self._release(device)
        if not (leaving := {array: own for array, own in zip(results, wanted, strict=True) if own.offloaded}):
            return results
        copies = dict(
            zip(leaving, self._add(self._submeshes.evict, list(leaving), list(leaving.values())), strict=True)
        )
        self._leaving[device] = [*copies.values(), *leaving]
        return [copies.get(array, array) for array in results]

    def _release(self, device: int) -> None:
        if device in self._leaving:
            self._add(self._submeshes.arrive, self._leaving.pop(device), [])

    def _between_rounds(self, var: Var, device: int) -> Placement:
        """A large value is sharded and offloaded like those that it comes from, unless it has to be sent."""
        split, stays = self._splits.get(var, ()), self._devices_needing[var] <= {device}
        placement = self._submeshes.placement(device, shape_of(var), split if stays else without_replicas(split))
        return placement.moved(stays and var in self._from_host)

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


def _large_descendants(equations: Sequence[JaxprEqn], roots: Collection[Var]) -> set[Var]:
    """A norm of all the weights goes into every result, so small values are not followed."""
    reached = set(roots)
    for equation in equations if roots else ():
        if any(var in reached and shape_of(var).size > SMALL for var in variables(equation.invars)):
            reached.update(equation.outvars)
    return reached


def _view(submeshes: Submeshes, device: int, arrays: Arrays) -> Arrays:
    return [submeshes.view(arrays[0], device)]


def _join(submeshes: Submeshes, placement: Placement, copies: Arrays) -> Arrays:
    return [submeshes.join(copies, placement)]
