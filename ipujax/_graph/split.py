"""Places stages without marks: by weight path, or at chosen layer boundaries."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import groupby

from jax.extend.core import Var, primitives

from ipujax._graph.equations import shape_of, variables
from ipujax._graph.placement import Placement, live_equations, reduces_to_scalar, settle
from ipujax._graph.traced import Role, Traced, is_under


class Splitter:
    """A cut is the index of the equation that begins a stage.

    Attributes:
        reads: The names of the weights that each equation reads, for those that read any.
    """

    def __init__(self, traced: Traced, aliases: dict[str, set[str]]) -> None:
        self.traced, self.aliases = traced, aliases
        self.equations, self.floats = live_equations(traced)
        names = {var: traced.names.weights[i] for var, i in traced.with_role(Role.WEIGHT).items()}
        names |= {var: traced.names.frozen[i] for var, i in traced.with_role(Role.FROZEN).items()}
        self._dimensions = {name: shape_of(var).ndim for var, name in names.items()}
        made_of: dict[Var, list[str]] = {var: [name] for var, name in names.items()}
        self.reads: dict[int, list[str]] = {}
        for index, equation in enumerate(self.equations):
            weights = list(dict.fromkeys(n for var in variables(equation.invars) for n in made_of.get(var, ())))
            if not self.floats[index]:
                self.reads |= {index: weights} if weights else {}
            elif not reduces_to_scalar(equation):
                made_of |= dict.fromkeys(equation.outvars, weights)

    def place(self, cuts: Sequence[int], count: int) -> Placement:
        stages = [None if floats else bisect_right(cuts, i) for i, floats in enumerate(self.floats)]
        return settle(self.traced, self.equations, stages, count)

    def layer_starts(self) -> list[int]:
        """Where a cut makes sense: before each use of a weight, but never between a layer and its bias."""
        starts: list[int] = []
        layer = None
        for index, names in self.reads.items():
            parent = names[0].rpartition("/")[0]
            if not (parent and parent == layer and self._dimensions[names[0]] < 2):
                starts.append(index)
            layer = parent
        spans = self._state_spans()
        return [start for start in starts[1:] if not any(first < start <= last for first, last in spans)]

    def _state_spans(self) -> list[tuple[int, int]]:
        """From the first read of each running state to its write, which must share a stage."""
        first: dict[Var, int] = {}
        made: dict[Var, int] = {}
        for index, equation in enumerate(self.equations):
            first |= {var: index for var in variables(equation.invars) if var not in first}
            made |= dict.fromkeys(equation.outvars, index)
        pairs = [(var, self.traced.writes[i]) for var, i in self.traced.with_role(Role.RUNNING).items()]
        return [(first[old], made[new]) for old, new in pairs if old in first and isinstance(new, Var) and new in made]

    def cuts_at(self, paths: Sequence[str]) -> list[int]:
        cuts: list[int] = []
        for path in paths:
            later = [index for index in self.reads if index >= (cuts[-1] if cuts else 0)]
            runs = [list(run) for hit, run in groupby(later, lambda i: self._reads_under(i, path)) if hit]  # noqa: B023
            if len(runs) > 1 and runs[0][0] == later[0]:  # a tied weight that opens the stage before, too
                del runs[0]
            hits = [index for run in runs for index in run if index not in cuts]
            if hits:
                cuts.append(hits[0])
            elif self.traced.training:
                raise ValueError(self._why_not(path, cuts))
            else:  # a prediction may skip layers; this stage is then empty
                cuts.append(cuts[-1] if cuts else 0)
        return cuts

    def _reads_under(self, index: int, path: str) -> bool:
        return any(is_under(alias, path) for name in self.reads[index] for alias in self.aliases.get(name, [name]))

    def _why_not(self, path: str, cuts: list[int]) -> str:
        names = [alias for name in self._dimensions for alias in sorted(self.aliases.get(name, [name]))]
        if not any(is_under(name, path) for name in names):
            layers = list(dict.fromkeys(name.rpartition("/")[0] or name for name in names))
            shown = ", ".join(layers[:20]) + (", ..." if len(layers) > 20 else "")
            return f"split names {path!r}, but no weight has that path. The layers are {shown}.{self.stacked_remedy()}"
        where = "after the cut before it" if cuts else "that meets the data"
        return (
            f"split names {path!r}, but no operation {where} reads a weight there. List paths that the loss uses, "
            f"in the order that the data passes through them.{self.stacked_remedy()}"
        )

    def stacked_remedy(self) -> str:
        if not any(self.equations[index].primitive is primitives.scan_p for index in self.reads):
            return ""
        return " A scan cannot be cut: to split stacked layers, keep them in a list, or use one scan for each stage."
