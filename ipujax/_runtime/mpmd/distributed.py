"""Runs a function of arrays that live on different submeshes, as a series of programs and transfers."""

from collections.abc import Collection, Sequence

from ipujax._compiler.stacks.bandwise import in_bands
from ipujax._compiler.tracing.dataflow import without_branches
from ipujax._compiler.tracing.equations import FlatJaxpr
from ipujax._runtime.executable import Options
from ipujax._runtime.mpmd.programs import Program, compile_together
from ipujax._runtime.mpmd.steps import Step, StepBuilder
from ipujax._runtime.mpmd.submeshes import Submeshes
from ipujax._runtime.protocol import Transfers
from ipujax._runtime.state.banded import AnyPlacement, members_of
from ipujax._runtime.state.update_rule import Arrays


class DistributedFunction:
    """A traced function of arrays in their true shapes, with a placement for each input and output.

    It takes and returns the JAX arrays that those placements store: one for each band of a stacked array.

    Args:
        parts: Into how many each device's work is divided, at least.
        successors: How many of the first outputs are new values of the inputs in the same positions. Each may reuse
            its input's buffer, if that input is `spent`.
        spent: The inputs that the caller gives up.

    Attributes:
        placements: Of every array that it handles, beginning with the inputs.
    """

    def __init__(
        self,
        submeshes: Submeshes,
        flat: FlatJaxpr,
        inputs: Sequence[AnyPlacement],
        outputs: Sequence[AnyPlacement],
        options: Options,
        parts: int = 1,
        successors: int = 0,
        spent: Collection[int] = (),
    ) -> None:
        flat = without_branches(flat)
        given, wanted = ([getattr(placement, "bands", None) for placement in own] for own in (inputs, outputs))
        if any(given) or any(wanted):
            flat = in_bands(flat, given, wanted)
        origins = [index for index, placement in enumerate(inputs) for _ in members_of(placement)]
        successors = sum(index < successors for index in origins)
        spent = [number for number, index in enumerate(origins) if index in spent]
        builder = StepBuilder(submeshes, flat, members_of(inputs), members_of(outputs), options, successors, spent)
        self._outputs = builder.finish(parts)
        self.placements, self.steps = builder.placements, builder.steps
        self._submeshes = submeshes
        last_use = {array: index for index, step in enumerate(self.steps) for array in (*step.takes, *step.makes)}
        self._freed: list[list[int]] = [[] for _ in self.steps]
        for array in last_use.keys() - set(self._outputs):
            self._freed[last_use[array]].append(array)
        self._kept = set(range(len(origins))).difference(spent)
        # The caller still refers to these, and no program takes their buffers.
        self._deleted = {number for number in spent if self.placements[number].offloaded}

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
                if array in self._deleted:
                    arrays[array].delete()
                del arrays[array]
        return [arrays[array] for array in self._outputs]

    def growth(self, on_host: bool = False) -> list[int]:
        """For each device, the most bytes that it needs beyond its inputs. Every program must have been compiled."""
        live, most = [0] * self._submeshes.count, [0] * self._submeshes.count
        views = {array for step in self.steps if not step.allocates for array in step.makes}
        running = [0] * self._submeshes.count  # the scratch of each device's latest program

        def count(arrays: Collection[int], sign: int) -> None:
            for placement in (self.placements[array] for array in set(arrays) - views - self._kept):
                if (device := self._submeshes.device_of(placement)) is not None and placement.offloaded == on_host:
                    live[device] += sign * placement.bytes_per_device

        for step, freed in zip(self.steps, self._freed, strict=True):
            program = step.action if isinstance(step.action, Program) else None
            donated = step.takes[: program.donated] if program else []
            count(donated, -1)
            count(step.makes, 1)
            most = list(map(max, most, live))
            if program and not on_host:
                running[program.device] = program.scratch_bytes
            for device in [program.device] if program else self._fetching(step):
                most[device] = max(most[device], live[device] + running[device])
            count(set(freed).difference(donated), -1)
        return most

    def transfers(self, device: int) -> Transfers:
        """Between that device and its host."""
        made = (self.placements[array] for step in self.steps for array in step.makes)
        fetched = (self.placements[a] for step in self.steps if device in self._fetching(step) for a in step.makes)
        evicted = (own for own in made if own.offloaded and self._submeshes.device_of(own) == device)
        return Transfers(*(sum(own.bytes_per_device for own in each) for each in (fetched, evicted)))

    def _fetching(self, step: Step) -> Sequence[int]:
        """The device to which the step brings arrays from the host, if it does."""
        is_fetch = step.makes and step.takes and self.placements[step.takes[0]].offloaded
        return self._submeshes.devices_of(self.placements[step.makes[0]]) if is_fetch else []
