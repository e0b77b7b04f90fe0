"""Which weights each equation reads."""

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var, primitives

from ipujax._compiler.partitioning.layers import window_of_steps, windows_behind
from ipujax._compiler.stacks.bands import Window
from ipujax._compiler.traced import Traced
from ipujax._compiler.tracing.equations import reduces_to_scalar, scan_operands, shape_of, variables
from ipujax._util.names import parent_of


class Use(NamedTuple):
    """A weight that is read, with the layer's number if it is one layer of a stack."""

    name: str
    layer: int | None = None

    @property
    def paths(self) -> list[str]:
        """Ways to name it in `split`, the likeliest first."""
        if self.layer is None:
            return [parent_of(self.name) or self.name, self.name]
        parts = self.name.split("/")
        return [f"{'/'.join(parts[:length])}/{self.layer}" for length in range(1, len(parts) + 1)]


class WeightReads:
    """Work on weights alone, which `floats`, counts as part of the equation that combines its result with the data.

    Attributes:
        names, dimensions: Each weight's name by its variable, and its number of axes by its name.
    """

    def __init__(self, traced: Traced, equations: Sequence[JaxprEqn], floats: Sequence[bool]) -> None:
        self.names = traced.weight_names(traced.inputs)
        self.dimensions = {name: shape_of(var).ndim for var, name in self.names.items()}
        self._makers: dict[Var, JaxprEqn] = {}  # of the values that are computed from weights alone
        self._uses: dict[tuple[Var, Window | None], list[Use]] = {}
        for equation, is_floating in zip(equations, floats, strict=True):
            if is_floating and not reduces_to_scalar(equation):
                self._makers |= dict.fromkeys(equation.outvars, equation)
                for var in equation.outvars:  # now, so that a long chain of them needs no deep recursion
                    self.uses_of(var, None)

    def uses_of(self, var: Var, window: Window | None) -> list[Use]:
        if var in self.names:
            return [Use(self.names[var], window.start if window and window.stop == window.start + 1 else None)]
        if var in self._makers and (var, window) not in self._uses:
            behind = windows_behind(self._makers[var], var, window)
            self._uses[var, window] = list(dict.fromkeys(use for source in behind for use in self.uses_of(*source)))
        return self._uses.get((var, window), [])

    def by_step(self, equation: JaxprEqn) -> list[list[Use]]:
        """One list, unless the equation scans over stacked layers."""
        whole = list(dict.fromkeys(use for var in variables(equation.invars) for use in self.uses_of(var, None)))
        if equation.primitive is not primitives.scan_p:
            return [whole]
        stacked = [
            var for var in variables(scan_operands(equation, equation.invars).stacked) if self.uses_of(var, None)
        ]
        windows = [
            window_of_steps(equation, step, step + 1) for step in range(equation.params["length"] * bool(stacked))
        ]
        steps = [
            [use for var in stacked for use in self.uses_of(var, window) if use.layer is not None] for window in windows
        ]
        layered = {use.name for use in steps[0]} if steps else set()
        shared = [use for use in whole if use.name not in layered]
        # A recurrent layer may take a table with a row for each step, but its matrices are the same in all.
        tables = {use.name for var in stacked for use in self.uses_of(var, None)}
        is_recurrent = any(self.dimensions[use.name] > 1 for use in shared if use.name not in tables) and all(
            self.dimensions[name] < 3 for name in layered
        )
        return [whole] if not layered or is_recurrent else [[*steps[0], *shared], *steps[1:]]

    def scans_weights(self, equation: JaxprEqn) -> bool:
        """Whether it is a scan whose steps each take a matrix of their own, or else are layers."""
        if equation.primitive is not primitives.scan_p:
            return False
        stacked = variables(scan_operands(equation, equation.invars).stacked)
        matrices = any(self.dimensions[use.name] > 2 for var in stacked for use in self.uses_of(var, None))
        return matrices or len(self.by_step(equation)) > 1
