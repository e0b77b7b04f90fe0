"""Divides a stage into *stretches*, which its backward pass rebuilds one at a time from their inputs."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from enum import Enum, auto
from itertools import accumulate, groupby
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn, primitives

from ipujax._compiler.marks import CHECKPOINT, runs_in_segments
from ipujax._compiler.partitioning.reads import Use, WeightReads
from ipujax._compiler.tracing.equations import (
    Atom,
    bytes_of,
    is_named,
    opened,
    scan_operands,
    shape_of,
    variables,
)
from ipujax._util.names import parent_of

# The end of a block's path: an entry of a list, as in "blocks/3/", or else a numbered name, as in "block_3/".
_NUMBERS = re.compile(r"(?<![^/.])\d+[/.]"), re.compile(r"\d+[/.]")


class Rebuilt(Enum):
    NEVER = auto()
    WHOLE = auto()
    BY_STEP = auto()  # it is a scan over stacked layers


class Stretch(NamedTuple):
    equations: list[JaxprEqn]
    rebuilt: Rebuilt


def between_marks(equations: Sequence[JaxprEqn]) -> list[Stretch]:
    """None at all if there is no mark."""
    groups = groupby(equations, lambda equation: is_named(equation, CHECKPOINT))
    stretches = [Stretch(list(own), Rebuilt.NEVER if are_marks else Rebuilt.WHOLE) for are_marks, own in groups]
    return stretches if any(own.rebuilt is Rebuilt.NEVER for own in stretches) else []


class LayerFinder:
    """Finds a model's layers from the paths of its weights, for `recompute="layers"`."""

    def __init__(self, reads: WeightReads) -> None:
        self._reads, self._layer_of = reads, _layers_by_name(reads.dimensions)

    def stretches(self, equations: Sequence[JaxprEqn], outputs: Iterable[Atom]) -> list[Stretch]:
        """One for each layer. Marks and effects divide them further."""
        starts = set(self._starts(equations, _live_bytes(equations, outputs)))
        stretches: list[Stretch] = []
        for index, equation in enumerate(equations):
            rebuilt = self._rebuilt(equation)
            if not stretches or index in starts or rebuilt is not Rebuilt.WHOLE or stretches[-1].rebuilt is not rebuilt:
                stretches.append(Stretch([], rebuilt))
            stretches[-1].equations.append(equation)
        return stretches

    def _rebuilt(self, equation: JaxprEqn) -> Rebuilt:
        if equation.effects or is_named(equation, CHECKPOINT) or runs_in_segments(equation):
            return Rebuilt.NEVER
        # An embedding keeps only its indices, and outside a remat its gradient is added by rows.
        if equation.primitive is primitives.gather_p and self._reads.by_step(equation)[0]:
            return Rebuilt.NEVER
        return Rebuilt.BY_STEP if self._reads.scans_weights(equation) else Rebuilt.WHOLE

    def _starts(self, equations: Sequence[JaxprEqn], live_bytes: Sequence[int]) -> Iterable[int]:
        """Between one layer's last weight and the next one's first, the latest place where least has to be kept."""
        latest: tuple[Use, int] | None = None  # the layer whose weight was read last, and where
        for index, equation in enumerate(equations):
            if uses := self._reads.by_step(equation)[0]:
                layer = self._layer(uses[0])
                if latest and layer != latest[0]:
                    yield min(range(index, latest[1], -1), key=live_bytes.__getitem__)
                latest = layer, index

    def _layer(self, use: Use) -> Use:
        """The layers of a stack go by their numbers, whichever module holds the weight."""
        return Use(self._layer_of[use.name]) if use.layer is None else Use("", use.layer)


def step_by_step(equation: JaxprEqn, operands: list[jax.Array]) -> list[jax.Array]:
    """For `run`: a scan whose backward pass rebuilds one step at a time."""
    body, options = opened(equation.params["jaxpr"]), equation.params
    constants, start, stacked = scan_operands(equation, operands)

    def step(carry: list[jax.Array], xs: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        outputs = body(*constants, *carry, *xs)
        return outputs[: len(carry)], outputs[len(carry) :]

    rebuilt = jax.checkpoint(step, prevent_cse=False)
    last, ys = jax.lax.scan(rebuilt, start, stacked, options["length"], options["reverse"], options["unroll"])
    return [*last, *ys]


def _live_bytes(equations: Sequence[JaxprEqn], outputs: Iterable[Atom]) -> list[int]:
    """Before each equation, the bytes that earlier ones have made and that are still needed."""
    last_read = {var: index for index, equation in enumerate(equations) for var in variables(equation.invars)}
    last_read |= dict.fromkeys(variables(outputs), len(equations) - 1)
    changes = [0] * (len(equations) + 1)
    for index, equation in enumerate(equations):
        for var in equation.outvars:
            changes[index + 1] += (size := bytes_of([shape_of(var)]))
            changes[last_read.get(var, index) + 1] -= size
    return list(accumulate(changes))


def _layers_by_name(names: Collection[str]) -> dict[str, str]:
    """Each weight's outermost block that has a like sibling, or else the module that holds it."""
    layers = {name: parent_of(name) or name for name in names}
    for pattern in reversed(_NUMBERS):
        ends = {name: list(pattern.finditer(name)) for name in names}
        siblings: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        for name, found in ends.items():
            for end in found:
                siblings[name[: end.start()]][name[: end.end()]].add(name[end.end() :])
        repeated = {
            block
            for blocks in siblings.values()
            for block, own in blocks.items()
            if any(other is not own and 2 * len(own & other) >= len(own) for other in blocks.values())
        }
        for name, found in ends.items():
            layers[name] = next((name[: end.end()] for end in found if name[: end.end()] in repeated), layers[name])
    return layers
