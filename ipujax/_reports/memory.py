"""The bytes on one device."""

from ipujax._executors.protocol import CompiledMemory
from ipujax._reports.display import Displayable, Stacked, Table, in_bytes


class Memory(Stacked):
    """All devices run one program, so all allocate the same.

    Attributes:
        per_device: Bytes by use. "scratch" is the compiler's total less all the others.
        per_stage: Each stage's own need. Its "activations" are one micro-batch's, in stash or scratch.
        offloaded: Bytes in host memory, for each device.
        peak_bytes: The compiled arguments + outputs - aliased + temporaries.
        temporary_bytes: The compiled temporaries.
        device_bytes: The sum of `per_device`, which the budget is held against.
        budget: In bytes, or None.
    """

    def __init__(
        self, compiled: CompiledMemory, counted: dict[str, int], per_stage: list[dict[str, int]], budget: int | None
    ) -> None:
        self.peak_bytes, self.temporary_bytes = compiled.peak, compiled.temporary
        self.offloaded, self.device_bytes = compiled.offloaded, compiled.on_device
        self.per_device = counted | {"scratch": self.device_bytes - sum(counted.values())}
        self.per_stage, self.budget = per_stage, budget

    @property
    def fits(self) -> bool:
        return self.budget is None or self.device_bytes <= self.budget

    def _parts(self) -> list[Displayable]:
        rows = [[name, in_bytes(size), f"{size / self.device_bytes:.0%}"] for name, size in self.per_device.items()]
        rows.append(["total", in_bytes(self.device_bytes), "100%"])
        notes = [f"Offloaded to the host: {in_bytes(self.offloaded)} for each device."] if self.offloaded else []
        if self.budget is not None:
            notes.append(f"It {'fits' if self.fits else 'does not fit'} the budget of {in_bytes(self.budget)}.")
        uses = list(self.per_stage[0])
        own = [[f"stage {i}", *map(in_bytes, needs.values())] for i, needs in enumerate(self.per_stage)]
        own.append(["padded", *(in_bytes(self.per_device[use]) if use in self.per_device else "-" for use in uses)])
        note = "Padded is what every device allocates. Activations are one micro-batch's, in stash or scratch."
        return [
            Table("Memory on each device", ["use", "bytes", "share"], rows, ["use"], " ".join(notes)),
            Table("Each stage's own need", ["", *uses], own, [""], note),
        ]
