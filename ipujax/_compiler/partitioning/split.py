"""Places stages without marks: by weight path, or at chosen layer boundaries."""

import re
import sys
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._compiler.marks import runs_in_segments
from ipujax._compiler.partitioning.layers import cut_scan, window_of_steps
from ipujax._compiler.partitioning.partition import Partition, live_equations, settle, unseen_equations
from ipujax._compiler.partitioning.reads import Use, WeightReads
from ipujax._compiler.partitioning.twins import side_by_side
from ipujax._compiler.traced import Role, Traced
from ipujax._compiler.tracing.equations import Atom, scan_operands, shape_of, variables
from ipujax._util.names import is_under, parent_of

_LOOPS = (primitives.scan_p, primitives.while_p, primitives.cond_p, primitives.remat_p)
_MOST_LISTED = 20


class Cut(NamedTuple):
    """Where a stage begins: at an equation or, if that scans over stacked layers, at one of its steps."""

    equation: int
    step: int = 0


class StateSpan(NamedTuple):
    """The equations, by index, that must share a stage because the next micro-batch reads what this one writes."""

    first_read: int
    last_source: int  # of the new value, among the equations that the results need too
    movable: set[int]  # those that only the new value needs, however late in the model they were written


class Splitter:
    """Finds the places where a program can be cut, by following which weights each equation reads.

    Args:
        as_written: Whether the calls of a model that is called twice stay one after the other.

    Attributes:
        followers: The ids of the equations that have been moved to an earlier call's.
        reads: The weights that are read at each place, for the places that read any, in order.
    """

    def __init__(self, traced: Traced, aliases: Mapping[str, set[str]], as_written: bool = False) -> None:
        self.traced, self.followers = (traced, set[int]()) if as_written else side_by_side(traced)
        self.aliases, (self.equations, floats) = aliases, live_equations(self.traced)
        weights = WeightReads(self.traced, self.equations, floats)
        self._names, self._dimensions, self._uses_of = weights.names, weights.dimensions, weights.uses_of
        self.reads: dict[Cut, list[Use]] = {}
        for index, equation in enumerate(self.equations):
            if not floats[index] and id(equation) not in self.followers:
                self.reads |= {Cut(index, step): own for step, own in enumerate(weights.by_step(equation)) if own}

    def partition(self, cuts: Sequence[Cut], count: int) -> Partition:
        equations, stage_of = [], dict[int, int]()
        for index, equation in enumerate(self.equations):
            steps = sorted({cut.step for cut in cuts if cut.equation == index and cut.step})
            for step, part in zip([0, *steps], cut_scan(equation, steps) if steps else [[equation]], strict=True):
                equations += part
                stage_of |= dict.fromkeys(map(id, part), bisect_right(cuts, Cut(index, step)))
        traced = replace(self.traced, jaxpr=replace(self.traced.jaxpr, equations=equations))
        live, floats = live_equations(traced)
        stages = [None if own else stage_of[id(equation)] for equation, own in zip(live, floats, strict=True)]
        for first_read, last_source, movable in _state_spans(traced, live).values():
            reader = stages[first_read] or 0
            for index in movable if (stages[last_source] or 0) <= reader else ():
                stages[index] = None if (stage := stages[index]) is None else min(stage, reader)
        return settle(traced, live, stages, count)

    def layer_starts(self) -> list[Cut]:
        """Where a cut makes sense, and running state allows one."""
        return [cut for cut in self._boundaries() if not self._states_across(cut)]

    def can_make(self, split: int | Sequence[str], as_written: "Splitter") -> bool:
        """Whether the calls can stay side by side. A path may name a later call, or cut across some running state."""
        if isinstance(split, int):
            return split <= len(self.layer_starts()) + 1
        try:
            meant, cuts = as_written.cuts_at(split), self.cuts_at(split)
        except ValueError:
            return False
        is_in_later_call = any(id(as_written.equations[cut.equation]) in self.followers for cut in meant)
        return not (is_in_later_call or any(map(self._states_across, cuts)))

    def why_so_few_layers(self) -> str:
        states = [name for cut in self._boundaries() for name in self._states_across(cut)]
        ties = (f" The running state {name} is read before a layer and written after it." for name in states[:1])
        return "".join(ties) + self.why_loops_are_whole()

    def _boundaries(self) -> list[Cut]:
        """Before each use of a weight, but never between a layer and its bias."""
        starts: list[Cut] = []
        layer = None
        for cut, (first, *_) in self.reads.items():
            parent, stacked = first._replace(name=parent_of(first.name)), first.layer is not None
            if not (parent.name and parent == layer and self._dimensions[first.name] - stacked < 2):
                starts.append(cut)
            layer = parent
        return starts[1:]

    def _states_across(self, cut: Cut) -> list[str]:
        return [name for name, first, last in self._uncuttable if first < cut <= last]

    @cached_property
    def _uncuttable(self) -> list[tuple[str, Cut, Cut]]:
        """From the first read of each running state to the making of its new value."""
        traced, running = self.traced, self.traced.with_role(Role.RUNNING)
        return [
            (traced.names.state[running[old]], Cut(first), Cut(last, sys.maxsize))
            for old, (first, last, _) in _state_spans(traced, self.equations).items()
            if not (first == last and _has_own_for_each_step(self.equations[last], old, traced.writes[running[old]]))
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
        return self._has_path(path) or self._may_be_layer(path)

    def _may_be_layer(self, path: str) -> bool:
        """Whether it ends in a number, and what comes before that may be a stack of so many layers."""
        stack, _, number = path.strip("/").rpartition("/")
        under = {var: name for var, name in self._names.items() if self._is_under(name, stack)}
        if not (stack and number.isdecimal() and under):
            return False
        is_list = any(re.match(rf"{re.escape(stack)}/\d+(/|$)", name) for name in self._every_name)
        reads = [(cut, use) for cut, uses in self.reads.items() for use in uses if use.name in under.values()]
        is_plain = reads and all(
            use.layer is None and self.equations[cut.equation].primitive not in _LOOPS for cut, use in reads
        )
        lengths = set.intersection(*(set(shape_of(var).shape) for var in under))
        return not (is_list or is_plain) and any(int(number) < length for length in lengths)

    def _is_under(self, name: str, path: str) -> bool:
        return any(is_under(alias, path) for alias in self.aliases.get(name, [name]))

    def _why_not(self, path: str, cuts: list[Cut]) -> str:
        stack, _, number = path.strip("/").rpartition("/")
        layers = {use.layer for own in self.reads.values() for use in own if is_under(use.name, stack)} - {None}
        if layers and number.isdecimal() and int(number) not in layers and not self._has_path(path):
            numbers = sorted(filter(lambda layer: layer is not None, layers))  # type: ignore[type-var]
            return f"split names {path!r}, but the layers stacked under {stack!r} are {numbers[0]} to {numbers[-1]}."
        if not layers and not self._has_path(path) and self._may_be_layer(path):
            reasons = self.why_loops_are_whole(stack) or " The loss does not read them."
            return (
                f"split names {path!r}, but no scan can be cut between layers of the weights under {stack!r}.{reasons}"
            )
        if not self._has_path(path) and not (layers and number.isdecimal()):
            known = list(dict.fromkeys(parent_of(name) or name for name in self._every_name))
            near = set(get_close_matches(path, known, _MOST_LISTED, cutoff=0))
            shown = ", ".join(name for name in known if name in near) + ", ..." * (len(known) > len(near))
            inside = [use.paths[0] for cut, uses in self.reads.items() if cut.step for use in uses]
            remedy = (
                f" Cut a stack before one of its layers, as in {inside[0]!r}." if inside else self.why_loops_are_whole()
            )
            return f"split names {path!r}, but no weight has that path. The layers are {shown}.{remedy}"
        where = "after the cut before it" if cuts else "that meets the data"
        return (
            f"split names {path!r}, but no operation {where} reads a weight there. List paths that the loss uses, "
            f"in the order that the data passes through them.{self.why_loops_are_whole()}"
        )

    def why_loops_are_whole(self, path: str | None = None) -> str:
        """A sentence for each kind of operation that reads several layers' weights at once, or those under `path`."""
        reasons = (
            self._why_whole(self.equations[cut.equation])
            for cut, uses in self.reads.items()
            if self.equations[cut.equation].primitive in _LOOPS
            if (any(self._is_under(use.name, path) for use in uses) if path else Cut(cut.equation, 1) not in self.reads)
        )
        return "".join(f" {reason}" for reason in dict.fromkeys(reasons))

    def _why_whole(self, loop: JaxprEqn) -> str:
        if loop.primitive is not primitives.scan_p:
            return (
                "A scan can be cut only if each of its steps takes one layer of stacked weights. Other loops, branches "
                "and remats run as one operation, so put a remat inside the scan, not around it. A scan that uses a "
                "jax.Ref runs as one too."
            )
        stacked = variables(scan_operands(loop, loop.invars).stacked)
        if not any(self._uses_of(var, None) for var in stacked):
            return "A scan can be cut only if each of its steps takes one layer of stacked weights, as one of its xs."
        if runs_in_segments(loop):
            return (
                "A scan with checkpoints runs in segments, and cannot be cut. Use checkpoints=0, and save the memory "
                "with jax.checkpoint around its body, or with Layout(recompute='layers')."
            )
        if all(use.layer is not None for var in stacked for use in self._uses_of(var, window_of_steps(loop, 0, 1))):
            return (
                "A scan whose steps all use the same matrix, and take no matrix of their own, counts as one recurrent "
                "layer. To cut it, write two scans, each in a `with ipujax.stage(i):`."
            )
        return (
            "A scan must take its layers straight from the weights. If they first pass through a mask, a reversal, a "
            "custom rule or another function, move that into the scan's body, or pass reverse=True."
        )


def _state_spans(traced: Traced, equations: list[JaxprEqn]) -> dict[Var, StateSpan]:
    """State that is read only to update itself has none, since `settle` can move that reading to its writing."""
    unseen, spans = unseen_equations(traced, equations), {}
    makers = {var: index for index, equation in enumerate(equations) for var in equation.outvars}
    sources: dict[Var, set[int]] = {}
    for old, position in traced.with_role(Role.RUNNING).items():
        sources[old], waiting = set(), variables([traced.writes[position]])
        while waiting:
            if (index := makers.get(waiting.pop())) is not None and index not in sources[old]:
                sources[old].add(index)
                waiting += variables(equations[index].invars) if index in unseen else []
    for index, equation in enumerate(equations):
        for old in (var for var in variables(equation.invars) if var in sources and var not in spans):
            if index not in unseen or any(index in own for other, own in sources.items() if other is not old):
                spans[old] = StateSpan(index, max(sources[old] - unseen, default=0), sources[old] & unseen)
    return spans


def _has_own_for_each_step(equation: JaxprEqn, old: Var, new: Atom) -> bool:
    """Whether it is a scan that reads and writes that state a layer at a time."""
    if equation.primitive is not primitives.scan_p:
        return False
    _, carry, stacked = scan_operands(equation, equation.invars)
    return old in variables(stacked) and new in equation.outvars[len(carry) :]
