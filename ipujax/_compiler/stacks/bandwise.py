"""Rewrites a computation on stacked arrays so that it works on their bands, and seldom needs one whole.

Elementwise work and rearrangements are done for each band. A reduction over the banded axis combines each band's
result, which is how LAMB's norm stays that of the whole array. Any other operation gets the bands joined.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._compiler.stacks.axes import REDUCTIONS, operand_axes, resized, with_entry
from ipujax._compiler.stacks.bands import BANDS_SCOPE, Bands, Window
from ipujax._compiler.tracing.equations import Atom, FlatJaxpr, needed_for, shape_of, variables
from ipujax._compiler.tracing.flattening import inlined

_COMBINERS = jax.lax.add, jax.lax.mul, jax.lax.max, jax.lax.min, jax.lax.bitwise_and, jax.lax.bitwise_or
_COMBINER_OF = dict(zip(REDUCTIONS, _COMBINERS, strict=True))


class Banded(NamedTuple):
    bands: Bands
    members: Sequence[Atom]


def new_band(whole: Var, window: Window) -> Var:
    return Var(whole.aval.update(shape=window.shape_in(shape_of(whole)).shape))


def windows_taken(equation: JaxprEqn, axis: int | None = None) -> list[Window] | None:
    """For an operation that only selects ranges, that of each result. It is along `axis`, or the first that is cut."""
    parameters = equation.params
    if equation.primitive.name == "split" and axis in (None, parameters["axis"]) and all(parameters["sizes"]):
        stops = [int(sum(parameters["sizes"][: i + 1])) for i in range(len(equation.outvars))]
        return [Window(parameters["axis"], *ends) for ends in zip([0, *stops], stops, strict=False)]
    if equation.primitive is primitives.slice_p and set(parameters["strides"] or [1]) == {1}:
        ranges = zip(parameters["start_indices"], parameters["limit_indices"], strict=True)
        for i, ((start, stop), length) in enumerate(zip(ranges, shape_of(equation.invars[0]).shape, strict=True)):
            if 0 < stop - start < length and axis in (None, i):
                return [Window(i, int(start), int(stop))]
    return None


class Bandwise:
    """A rewriter that knows which values are in bands. It takes equations in order, and adds theirs to `equations`.

    Args:
        banded: The inputs that come in bands.
    """

    def __init__(self, banded: Mapping[Var, Banded]) -> None:
        self.equations: list[JaxprEqn] = []
        self._banded = dict(banded)
        self._source: JaxprEqn | None = None

    def add(self, equation: JaxprEqn, wanted: Bands | None = None) -> None:
        """With `wanted`, the result is made in those bands even from whole operands."""
        self._source = equation
        banded = [(i, self._banded[a]) for i, a in enumerate(equation.invars) if self._is_banded(a)]
        if equation.primitive is primitives.concatenate_p and BANDS_SCOPE in str(equation.source_info.name_stack):
            self._keep_apart(equation)
        elif banded and (windows := windows_taken(equation, banded[0][1].bands.axis)):
            self._select(equation, windows)
        elif bands := self._bands_of_result(equation, banded) or wanted:
            members = [self._for_band(equation, window) for window in bands.windows]
            self._banded[equation.outvars[0]] = Banded(bands, members)
        elif banded and equation.primitive.name in REDUCTIONS:
            self._reduce(equation, banded[0][1])
        else:
            operands = list(map(self.whole, equation.invars))
            self.equations.append(equation.replace(invars=operands) if banded else equation)

    def whole(self, atom: Atom) -> Atom:
        return self._joined(self._banded[atom]) if self._is_banded(atom) else atom

    def band(self, atom: Atom, window: Window) -> Atom:
        return self._joined(self._within(atom, window))

    def _is_banded(self, atom: Atom) -> TypeGuard[Var]:
        return isinstance(atom, Var) and atom in self._banded

    def _emit(self, function: Callable[..., jax.Array], *operands: Atom) -> Atom:
        equations, result = inlined(function, operands, self._source)
        self.equations += equations
        return result

    def _joined(self, value: Banded) -> Atom:
        if len(value.members) == 1:
            return value.members[0]
        return self._emit(lambda *members: jnp.concatenate(members, value.bands.axis), *value.members)

    def _within(self, atom: Atom, window: Window) -> Banded:
        """That window of a value, from as little of it as holds the window."""
        axis, start, stop = window
        if not self._is_banded(atom) or self._banded[atom].bands.axis != axis:
            return Banded(Bands(axis, (0, stop - start)), [self._emit(window.of, self.whole(atom))])
        edges, members = [0], []
        for own, member in zip(self._banded[atom].bands.windows, self._banded[atom].members, strict=True):
            first, last = max(start, own.start), min(stop, own.stop)
            if first < last:
                inner = Window(axis, first - own.start, last - own.start)
                members.append(member if (first, last) == (own.start, own.stop) else self._emit(inner.of, member))
                edges.append(last - start)
        return Banded(Bands(axis, tuple(edges)), members)

    def _keep_apart(self, equation: JaxprEqn) -> None:
        axis, edges = equation.params["dimension"], [0]
        for atom in equation.invars:
            edges.append(edges[-1] + shape_of(atom).shape[axis])
        self._banded[equation.outvars[0]] = Banded(Bands(axis, tuple(edges)), list(map(self.whole, equation.invars)))

    def _select(self, equation: JaxprEqn, windows: list[Window]) -> None:
        for result, window in zip(equation.outvars, windows, strict=True):
            bands, members = self._within(equation.invars[0], window)
            if equation.primitive is primitives.slice_p:  # it may cut other axes too
                members = [self._slice_other_axes(equation, window.axis, member) for member in members]
            self._banded[result] = Banded(bands, members)

    def _slice_other_axes(self, equation: JaxprEqn, axis: int, member: Atom) -> Atom:
        starts = with_entry(equation.params["start_indices"], axis, 0)
        limits = with_entry(equation.params["limit_indices"], axis, shape_of(member).shape[axis])
        untouched = not any(starts) and limits == shape_of(member).shape
        return member if untouched else self._emit(lambda x: jax.lax.slice(x, starts, limits), member)

    def _bands_of_result(self, equation: JaxprEqn, banded: list[tuple[int, Banded]]) -> Bands | None:
        for index, (bands, _) in sorted(banded, key=lambda pair: -len(pair[1].members)):
            for axis in range(shape_of(equation.outvars[0]).ndim if len(equation.outvars) == 1 else 0):
                if (axes := operand_axes(equation, axis)) and axes[index] == bands.axis:
                    return bands._replace(axis=axis)
        return None

    def _for_band(self, equation: JaxprEqn, window: Window) -> Var:
        axes = operand_axes(equation, window.axis)
        assert axes is not None
        operands = [
            self.whole(atom) if axis is None else self.band(atom, window._replace(axis=axis))
            for atom, axis in zip(equation.invars, axes, strict=True)
        ]
        result = new_band(equation.outvars[0], window)
        parameters = resized(equation, window.axis, window.stop - window.start)
        self.equations.append(equation.replace(invars=operands, outvars=[result], params=parameters))
        return result

    def _reduce(self, equation: JaxprEqn, operand: Banded) -> None:
        [result], combine = equation.outvars, _COMBINER_OF[equation.primitive.name]
        partials = [Var(result.aval) for _ in operand.members] if len(operand.members) > 1 else [result]
        for member, partial in zip(operand.members, partials, strict=True):
            self.equations.append(equation.replace(invars=[member], outvars=[partial]))
        if len(partials) > 1:
            self._emit(lambda *each: reduce(combine, each), *partials)
            self.equations[-1] = self.equations[-1].replace(outvars=[result])


def in_bands(flat: FlatJaxpr, inputs: Sequence[Bands | None], outputs: Sequence[Bands | None]) -> FlatJaxpr:
    """The same function, with those of its inputs and outputs that have bands each replaced by them."""
    banded = {
        var: Banded(bands, [new_band(var, window) for window in bands.windows])
        for var, bands in zip(flat.inputs, inputs, strict=True)
        if bands
    }
    ends = list(zip(flat.outputs, outputs, strict=True))
    writer, wanted = Bandwise(banded), _wanted_bands(flat.equations, ends)
    for equation in flat.equations:
        writer.add(equation, wanted.get(id(equation)))
    results: list[Atom] = []
    for atom, bands in ends:
        results += [writer.band(atom, window) for window in bands.windows] if bands else [writer.whole(atom)]
    arguments = variables(member for var in flat.inputs for member in (banded[var].members if var in banded else [var]))
    return FlatJaxpr(arguments, results, needed_for(writer.equations, results, effects=True), flat.constants)


def _wanted_bands(equations: list[JaxprEqn], ends: Iterable[tuple[Atom, Bands | None]]) -> dict[int, Bands]:
    """By their ids, the equations that lead band by band to a banded result, such as a stack's random numbers."""
    wanted = {atom: bands for atom, bands in ends if bands and isinstance(atom, Var)}
    found = {}
    for equation in reversed(equations):
        bands = wanted.get(equation.outvars[0]) if equation.outvars else None
        if bands and (axes := operand_axes(equation, bands.axis)) is not None:
            found[id(equation)] = bands
            for atom, axis in zip(equation.invars, axes, strict=True):
                if axis is not None and isinstance(atom, Var):
                    wanted.setdefault(atom, bands._replace(axis=axis))
    return found
