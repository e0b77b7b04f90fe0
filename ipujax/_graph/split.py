"""Places stages without marks: by weight path, or at chosen layer boundaries."""

import sys
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._graph.bands import Window
from ipujax._graph.equations import reduces_to_scalar, scan_operands, shape_of, variables
from ipujax._graph.placement import Placement, live_equations, settle
from ipujax._graph.scans import cut_scan, window_of_steps
from ipujax._graph.stacks import windows_behind
from ipujax._graph.traced import Role, Traced, is_under


class Cut(NamedTuple):
    """Where a stage begins: at an equation or, if that scans over stacked layers, at one of its steps."""

    equation: int
    step: int = 0


class Use(NamedTuple):
    """A weight that is read, with the layer's number if it is one layer of a stack."""

    name: str
    layer: int | None = None

    @property
    def paths(self) -> list[str]:
        """Ways to name it in `split`, the likeliest first."""
        parts = self.name.split("/")
        if self.layer is None:
            return ["/".join(parts[:-1]) or self.name, self.name]
        return [f"{'/'.join(parts[:length])}/{self.layer}" for length in range(1, len(parts) + 1)]


class Splitter:
    """Attributes:
    reads: The weights that are read at each place, for the places that read any, in order.
    """

    def __init__(self, traced: Traced, aliases: dict[str, set[str]]) -> None:
        self.traced, self.aliases = traced, aliases
        self.equations, floats = live_equations(traced)
        self._names = traced.weight_names(traced.inputs)
        self._dimensions = {name: shape_of(var).ndim for var, name in self._names.items()}
        self._makers: dict[Var, JaxprEqn] = {}  # of the values that are computed from weights alone
        self._uses: dict[tuple[Var, Window | None], list[Use]] = {}
        self.reads: dict[Cut, list[Use]] = {}
        for index, equation in enumerate(self.equations):
            if not floats[index]:
                self.reads |= {Cut(index, step): own for step, own in enumerate(self._uses_by_step(equation)) if own}
            elif not reduces_to_scalar(equation):
                self._makers |= dict.fromkeys(equation.outvars, equation)
                for var in equation.outvars:  # now, so that a long chain of them needs no deep recursion
                    self._uses_of(var, None)

    def _uses_of(self, var: Var, window: Window | None) -> list[Use]:
        if var in self._names:
            return [Use(self._names[var], window.start if window and window.stop == window.start + 1 else None)]
        if var in self._makers and (var, window) not in self._uses:
            behind = windows_behind(self._makers[var], var, window)
            self._uses[var, window] = list(dict.fromkeys(use for source in behind for use in self._uses_of(*source)))
        return self._uses.get((var, window), [])

    def _uses_by_step(self, equation: JaxprEqn) -> list[list[Use]]:
        """One list, unless the equation scans over stacked layers."""
        whole = list(dict.fromkeys(use for var in variables(equation.invars) for use in self._uses_of(var, None)))
        if equation.primitive is not primitives.scan_p:
            return [whole]
        stacked = [
            var for var in variables(scan_operands(equation, equation.invars).stacked) if self._uses_of(var, None)
        ]
        windows = [
            window_of_steps(equation, step, step + 1) for step in range(equation.params["length"] * bool(stacked))
        ]
        steps = [
            [use for var in stacked for use in self._uses_of(var, window) if use.layer is not None]
            for window in windows
        ]
        layered = {use.name for use in steps[0]} if steps else set()
        shared = [use for use in whole if use.name not in layered]
        # A recurrent layer may take a table with a row for each step, but its matrices are the same in all.
        is_recurrent = any(self._dimensions[use.name] > 1 for use in shared) and all(
            self._dimensions[name] < 3 for name in layered
        )
        return [whole] if not layered or is_recurrent else [[*steps[0], *shared], *steps[1:]]

    def place(self, cuts: Sequence[Cut], count: int) -> Placement:
        equations, stage_of = [], dict[int, int]()
        for index, equation in enumerate(self.equations):
            steps = sorted({cut.step for cut in cuts if cut.equation == index and cut.step})
            for step, part in zip([0, *steps], cut_scan(equation, steps) if steps else [[equation]], strict=True):
                equations += part
                stage_of |= dict.fromkeys(map(id, part), bisect_right(cuts, Cut(index, step)))
        traced = replace(self.traced, jaxpr=replace(self.traced.jaxpr, equations=equations))
        live, floats = live_equations(traced)
        stages = [None if own else stage_of[id(equation)] for equation, own in zip(live, floats, strict=True)]
        return settle(traced, live, stages, count)

    def layer_starts(self) -> list[Cut]:
        """Where a cut makes sense: before each use of a weight, but never between a layer and its bias."""
        starts: list[Cut] = []
        layer = None
        for cut, (first, *_) in self.reads.items():
            parent, stacked = first._replace(name=first.name.rpartition("/")[0]), first.layer is not None
            if not (parent.name and parent == layer and self._dimensions[first.name] - stacked < 2):
                starts.append(cut)
            layer = parent
        spans = self._state_spans()
        return [cut for cut in starts[1:] if not any(first < cut <= last for first, last in spans)]

    def _state_spans(self) -> list[tuple[Cut, Cut]]:
        """From the first read of each running state to its write, which must share a stage."""
        first: dict[Var, int] = {}
        made: dict[Var, int] = {}
        for index, equation in enumerate(self.equations):
            first |= {var: index for var in variables(equation.invars) if var not in first}
            made |= dict.fromkeys(equation.outvars, index)
        pairs = [(var, self.traced.writes[i]) for var, i in self.traced.with_role(Role.RUNNING).items()]
        return [
            (Cut(first[old]), Cut(made[new], sys.maxsize))
            for old, new in pairs
            if old in first and isinstance(new, Var) and new in made
            if not (first[old] == made[new] and _has_own_for_each_step(self.equations[made[new]], old, new))
        ]

    def cuts_at(self, paths: Sequence[str]) -> list[Cut]:
        cuts: list[Cut] = []
        for path in paths:
            later = [cut for cut in self.reads if not cuts or cut >= cuts[-1]]
            runs = [list(run) for hit, run in groupby(later, lambda c: self._reads_under(c, path)) if hit]  # noqa: B023
            # A tied weight is read twice. If its first use begins the previous stage, the cut goes at its second.
            if len(runs) > 1 and runs[0][0] == later[0]:
                del runs[0]
            hits = [cut for run in runs for cut in run if cut not in cuts]
            if hits:
                cuts.append(hits[0])
            elif self.traced.training or not self._may_be_skipped(path):
                raise ValueError(self._why_not(path, cuts))
            else:  # a prediction may skip layers; this stage is then empty
                cuts.append(cuts[-1] if cuts else Cut(0))
        return cuts

    def paths_of(self, cuts: Sequence[Cut]) -> list[str] | None:
        """The reverse of `cuts_at`. A weight that is used twice may leave a cut without a name."""
        spellings = [self.reads[cut][0].paths for cut in cuts]
        for rank in range(max(map(len, spellings), default=0)):
            paths = [own[min(rank, len(own) - 1)] for own in spellings]
            with suppress(ValueError):
                if self.cuts_at(paths) == list(cuts):
                    return paths
        return None

    def _reads_under(self, cut: Cut, path: str) -> bool:
        stack, _, number = path.strip("/").rpartition("/")
        uses = [(alias, layer) for name, layer in self.reads[cut] for alias in self.aliases.get(name, [name])]
        # A path that names weights as it stands, such as an entry of a list, is no layer's number.
        if stack and number.isdecimal() and not self._has_path(path):
            return any(is_under(alias, stack) and layer == int(number) for alias, layer in uses)
        return any(is_under(alias, path) for alias, _ in uses)

    @property
    def _every_name(self) -> list[str]:
        return [alias for name in self._dimensions for alias in sorted(self.aliases.get(name, [name]))]

    def _has_path(self, path: str) -> bool:
        return any(is_under(name, path) for name in self._every_name)

    def _may_be_skipped(self, path: str) -> bool:
        """Whether the model has that weight or that layer of a stack, although this function does not read it."""
        stack, _, number = path.strip("/").rpartition("/")
        shapes = [
            set(shape_of(var).shape)
            for var, name in self._names.items()
            if any(is_under(alias, stack) for alias in self.aliases.get(name, [name]))
        ]
        lengths = set.intersection(*shapes) if shapes and stack and number.isdecimal() else set()
        return self._has_path(path) or any(int(number) < length for length in lengths)

    def _why_not(self, path: str, cuts: list[Cut]) -> str:
        stack, _, number = path.strip("/").rpartition("/")
        layers = {use.layer for own in self.reads.values() for use in own if is_under(use.name, stack)} - {None}
        if layers and number.isdecimal() and int(number) not in layers and not self._has_path(path):
            numbers = sorted(filter(lambda layer: layer is not None, layers))  # type: ignore[type-var]
            return f"split names {path!r}, but the layers stacked under {stack!r} are {numbers[0]} to {numbers[-1]}."
        if not layers and not self._has_path(path) and self._may_be_skipped(path):
            return (
                f"split names {path!r}, but no scan takes its layers straight from the weights under {stack!r}. If "
                "they first pass through a mask, a custom rule or another function, move that into the scan's body. "
                "A scan that uses a jax.Ref cannot be cut, nor can one in a remat: put a remat inside the scan."
            )
        if not self._has_path(path) and not (layers and number.isdecimal()):
            known = list(dict.fromkeys(name.rpartition("/")[0] or name for name in self._every_name))
            shown = ", ".join(known[:20]) + (", ..." if len(known) > 20 else "")
            inside = [use.paths[0] for cut, uses in self.reads.items() if cut.step for use in uses]
            remedy = f" Cut a stack before one of its layers, as in {inside[0]!r}." if inside else self.stacked_remedy()
            return f"split names {path!r}, but no weight has that path. The layers are {shown}.{remedy}"
        where = "after the cut before it" if cuts else "that meets the data"
        return (
            f"split names {path!r}, but no operation {where} reads a weight there. List paths that the loss uses, "
            f"in the order that the data passes through them.{self.stacked_remedy()}"
        )

    def stacked_remedy(self) -> str:
        loops = (primitives.scan_p, primitives.while_p, primitives.cond_p, primitives.remat_p)
        if not any(
            self.equations[cut.equation].primitive in loops
            for cut in self.reads
            if Cut(cut.equation, 1) not in self.reads
        ):
            return ""
        return (
            " A scan can be cut only if each of its steps takes one layer of stacked weights. Other loops, branches "
            "and remats run as one operation, so put a remat inside the scan, not around it."
        )


def _has_own_for_each_step(equation: JaxprEqn, old: Var, new: Var) -> bool:
    """Whether it is a scan that reads and writes that state a layer at a time."""
    if equation.primitive is not primitives.scan_p:
        return False
    _, carry, stacked = scan_operands(equation, equation.invars)
    return old in variables(stacked) and new in equation.outvars[len(carry) :]
