"""Gives each stage its own layers of a stack: as an input of its own, and as a scan over only those layers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from ipujax._compiler.stacks.axes import REDUCTIONS, operand_axes
from ipujax._compiler.stacks.bands import Banding, Bands, Window, join_bands
from ipujax._compiler.stacks.bandwise import Banded, Bandwise, new_band, windows_taken
from ipujax._compiler.traced import Input, Role, Traced
from ipujax._compiler.tracing.equations import Atom, reduces_to_scalar, scan_operands, variables
from ipujax._compiler.tracing.flattening import inlined


class Read(NamedTuple):
    stage: int
    window: Window | None  # None for all of the array


def windows_behind(equation: JaxprEqn, result: Var, window: Window | None) -> Iterable[tuple[Var, Window | None]]:
    """What of each operand it takes to compute that window of one result."""
    if taken := (window and windows_taken(equation, window.axis)) or windows_taken(equation):
        own = taken[equation.outvars.index(result)]
        if window and window.axis == own.axis:
            own = Window(own.axis, own.start + window.start, own.start + window.stop)
        return [(var, own) for var in variables(equation.invars)]
    if window is None or (axes := operand_axes(equation, window.axis)) is None:
        return [(var, None) for var in variables(equation.invars)]
    return [
        (atom, None if axis is None else window._replace(axis=axis))
        for atom, axis in zip(equation.invars, axes, strict=True)
        if isinstance(atom, Var)
    ]


def find_bands(traced: Traced, equations: list[JaxprEqn], stages: Sequence[int | None]) -> dict[Var, Bands]:
    """The arrays of which different stages read different windows, and none reads the whole."""
    reads: dict[Var, set[Read]] = defaultdict(set)
    for equation, stage in zip(reversed(equations), reversed(stages), strict=True):
        if stage is None and equation.primitive.name in REDUCTIONS and reduces_to_scalar(equation):
            continue  # a penalty is summed wherever the bands are
        if stage is not None and not windows_taken(equation):
            for var in variables(equation.invars):
                reads[var].add(Read(stage, None))
            continue
        for result in equation.outvars:
            for reader, window in reads.pop(result, ()):
                for var, own in windows_behind(equation, result, window):
                    reads[var].add(Read(reader, own))
    stacks = traced.with_role(Role.WEIGHT, Role.FROZEN, Role.RUNNING, Role.FIXED)
    return {var: bands for var in stacks if (bands := _bands_for(var, reads[var]))}


def _bands_for(array: Var, reads: set[Read]) -> Bands | None:
    windows = [(stage, window) for stage, window in reads if window]
    if len(windows) < len(reads) or len(axes := {window.axis for _, window in windows}) != 1:
        return None
    [axis] = axes
    ranges = list(pairwise(sorted({edge for _, window in windows for edge in (window.start, window.stop)})))
    readers = [({stage for stage, own in windows if own.start <= start < own.stop}, start) for start, _ in ranges]
    # Layers that no stage reads stay with the band before them.
    starts = [next(same)[1] for _, same in groupby((pair for pair in readers if pair[0]), key=lambda pair: pair[0])]
    length = array.aval.shape[axis]  # type: ignore[attr-defined]
    return Bands(axis, (0, *starts[1:], length)) if len(starts) > 1 else None


def with_bands(traced: Traced, bands: dict[Var, Bands]) -> tuple[Traced, dict[int, JaxprEqn]]:
    """The program with an input for each band and, by the id of each of its equations, the one that it came from."""
    banded = {var: Banded(own, [new_band(var, window) for window in own.windows]) for var, own in bands.items()}
    writer, sources = Bandwise(banded), dict[int, JaxprEqn]()
    for equation in traced.jaxpr.equations:
        done = len(writer.equations)
        writer.add(equation)
        sources |= dict.fromkeys(map(id, writer.equations[done:]), equation)

    inputs = {var: source for var, source in traced.inputs.items() if var not in bands}
    writes = {position: writer.whole(new) for position, new in traced.writes.items()}
    shapes, names, bandings = traced.shapes, traced.names, {}
    for field, roles in (("weights", [Role.WEIGHT]), ("frozen", [Role.FROZEN]), ("state", [Role.RUNNING, Role.FIXED])):
        stacks = {position: var for var, position in traced.with_role(*roles).items() if var in bands}
        whole_shapes, whole_names = getattr(shapes, field), getattr(names, field)
        banding = bandings[field] = Banding(len(whole_shapes), {i: bands[var] for i, var in stacks.items()})
        for position, var in stacks.items():
            own = zip(banding.members[position], variables(banded[var].members), bands[var].windows, strict=True)
            for index, member, window in own:
                inputs[member] = Input(traced.inputs[var].role, index)
                if traced.inputs[var].role is Role.RUNNING:
                    writes[index] = writer.band(traced.writes[position], window)
        origins = banding.origins
        shapes = shapes._replace(**{field: [w.shape_in(whole_shapes[i]) if w else whole_shapes[i] for i, w in origins]})
        names = names._replace(**{field: [f"{whole_names[i]}{w}" if w else whole_names[i] for i, w in origins]})
    outputs = list(map(writer.whole, traced.jaxpr.outputs))
    jaxpr = replace(traced.jaxpr, inputs=list(inputs), outputs=outputs, equations=writer.equations)
    banding_of = traced.banding._replace(**bandings)
    traced = replace(traced, jaxpr=jaxpr, inputs=inputs, shapes=shapes, names=names, writes=writes, banding=banding_of)
    return traced, sources


def window_of_steps(scan: JaxprEqn, first: int, end: int) -> Window:
    """The part of its stacked inputs that the steps from `first` up to `end` read."""
    length = scan.params["length"]
    return Window(0, length - end, length - first) if scan.params["reverse"] else Window(0, first, end)


def cut_scan(scan: JaxprEqn, steps: Sequence[int]) -> list[list[JaxprEqn]]:
    """The equations of each part. A part begins at each of `steps`, and the last one gives the scan's own results."""
    constants, carry, stacked = scan_operands(scan, scan.invars)
    carried, outputs = scan.outvars[: len(carry)], scan.outvars[len(carry) :]
    parts, made = [], []
    for first, end in pairwise([0, *steps, scan.params["length"]]):
        window = window_of_steps(scan, first, end)
        slices = [inlined(window.of, [atom], scan) for atom in stacked]
        operands: list[Atom] = [*constants, *carry, *(result for _, result in slices)]
        after = carried if end == scan.params["length"] else [Var(var.aval) for var in carried]
        made.append([new_band(var, window) for var in outputs])
        part = scan.replace(invars=operands, outvars=[*after, *made[-1]], params=scan.params | {"length": end - first})
        parts.append([*(equation for equations, _ in slices for equation in equations), part])
        carry = list(after)
    for output, bands in zip(outputs, zip(*made, strict=True), strict=True):
        in_order = bands[::-1] if scan.params["reverse"] else bands
        [*before, last], _ = inlined(lambda *each: join_bands(each, 0), in_order, scan)
        parts[-1] += [*before, last.replace(outvars=[output])]
    return parts
