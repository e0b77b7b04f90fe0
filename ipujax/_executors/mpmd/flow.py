"""Runs a function of arrays that live on different columns, as a series of programs and transfers."""

from collections.abc import Collection, Sequence

from ipujax._executors.mpmd.columns import Arrays, Columns
from ipujax._executors.mpmd.programs import Program, compile_together
from ipujax._executors.mpmd.steps import StepBuilder
from ipujax._executors.options import Options
from ipujax._graph.bandwise import in_bands
from ipujax._graph.branches import without_branches
from ipujax._graph.equations import FlatJaxpr
from ipujax._state.banded import AnyHome, BandedHome, members_of


class Flow:
    """A traced function of arrays in their true shapes, with a home for each input and output.

    It takes and returns the JAX arrays that those homes store: one for each band of a stacked array.

    Args:
        successors: How many of the first outputs are new values of the inputs in the same positions. Each may reuse
            its input's buffer, if that input is `spent`.
        spent: The inputs that the caller gives up.

    Attributes:
        homes: Of every array that it handles, beginning with the inputs.
    """

    def __init__(
        self,
        columns: Columns,
        flat: FlatJaxpr,
        inputs: Sequence[AnyHome],
        outputs: Sequence[AnyHome],
        options: Options,
        successors: int = 0,
        spent: Collection[int] = (),
    ) -> None:
        flat = without_branches(flat)
        if any(isinstance(home, BandedHome) for home in (*inputs, *outputs)):
            flat = in_bands(flat, *([getattr(home, "bands", None) for home in homes] for homes in (inputs, outputs)))
        origins = [index for index, home in enumerate(inputs) for _ in members_of(home)]
        successors = sum(index < successors for index in origins)
        spent = [number for number, index in enumerate(origins) if index in spent]
        builder = StepBuilder(columns, flat, members_of(inputs), members_of(outputs), options, successors, spent)
        self._outputs = builder.finish()
        self.homes, self.steps = builder.homes, builder.steps
        self._columns = columns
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
        live, most = [0] * self._columns.count, [0] * self._columns.count
        views = {array for step in self.steps if not step.allocates for array in step.makes}

        def count(arrays: Collection[int], sign: int) -> None:
            for array in set(arrays) - views - self._kept:
                if (device := self._columns.device_of(self.homes[array])) is not None:
                    live[device] += sign * self.homes[array].bytes_per_device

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
