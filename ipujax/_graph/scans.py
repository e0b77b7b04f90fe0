"""Cuts a scan over stacked layers into consecutive scans, each over some of the layers."""

from collections.abc import Sequence
from itertools import pairwise

from jax.extend.core import JaxprEqn, Var

from ipujax._graph.bands import Window, join_bands
from ipujax._graph.bandwise import new_band
from ipujax._graph.equations import Atom, scan_operands
from ipujax._graph.flattening import inlined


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
