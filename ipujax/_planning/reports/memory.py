"""The bytes on one device."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ipujax._compiler.tracing.refusals import UNKNOWN_LINE
from ipujax._planning.reports.display import Displayable, Stacked, Table, in_bytes
from ipujax._planning.reports.memory_chart import MemoryChart
from ipujax._planning.reports.timeline import Timeline
from ipujax._runtime.protocol import CompiledMemory, Transfers
from ipujax.schedules._tasks import Link


class Activation(NamedTuple):
    size: int
    shape: str
    stage: int
    layer: str
    line: str


class Details(NamedTuple):
    """What only a plan shows. `MemoryChart` explains `waiting`."""

    timeline: Timeline
    waiting: Mapping[Link, int]
    activations: Mapping[Activation, int]
    has_stage_mesh: bool


class Memory(Stacked):
    """The bytes on the fullest device. Under "spmd" all devices run one program, so all allocate the same.

    Attributes:
        device_peaks: The peak bytes of each device of a replica, with those that it keeps in host memory.
        peak_bytes: The largest of them.
        per_device: The fullest device's bytes by use. "scratch" is its total less all the others.
        per_stage: Each stage's own need. Its "activations" are one micro-batch's, in stash or scratch.
        offloaded: Bytes that the fullest device keeps in host memory.
        transfers: The bytes that it moves in an update "from host", "to host" and, for sharded weights and their
            gradients, "between replicas".
        temporary_bytes: The part of its total that only a running update needs.
        device_bytes: The sum of `per_device`, which the budget is held against.
        budget: In bytes, or None.
        refusal: What an accelerator's compiler said if it found no room. The figures are then without scratch.

    Example:
        >>> memory = trainer.with_layout(ipujax.Layout(budget="GC2")).plan(batch).memory
        >>> memory.fits, len(memory.device_peaks)
        (True, 2)
    """

    def __init__(
        self,
        compiled: list[CompiledMemory],
        counted: list[dict[str, int]],
        per_stage: list[dict[str, int]],
        budget: int | None,
        refusal: str | None,
        fused: Mapping[int, int],
        details: Details | None,
        transfers: Sequence[Transfers] = (),
    ) -> None:
        """`fused` gives the device of each stage whose two passes run as one program."""
        # A TPU's compiler can do without some of the counted buffers.
        compiled = [
            device._replace(peak=device.peak + short, on_device=device.on_device + short)
            for device, uses in zip(compiled, counted, strict=True)
            for short in [max(sum(uses.values()) - device.on_device, 0)]
        ]
        self.device_peaks = [device.peak for device in compiled]
        self.peak_bytes = max(self.device_peaks)
        self._uses = [
            uses | {"scratch": device.on_device - sum(uses.values())}
            for device, uses in zip(compiled, counted, strict=True)
        ]
        fullest, self.per_device = max(zip(compiled, self._uses, strict=True), key=lambda pair: pair[0].on_device)
        self.temporary_bytes, self.device_bytes = fullest.temporary, fullest.on_device
        self.offloaded, self._offloaded, self._transfers = fullest.offloaded, [d.offloaded for d in compiled], transfers
        self.transfers = _by_name(transfers[compiled.index(fullest)] if transfers else Transfers())
        self._in_optimizer = bool(fullest.in_optimizer)
        self.per_stage, self.budget, self.refusal, self._details = per_stage, budget, refusal, details
        # Within one program the compiler rebuilds cheap values rather than keep them, so it may need much less.
        for device in set(fused.values()) if refusal is None else ():
            own = [per_stage[stage] for stage in fused if fused[stage] == device]
            if (traced := sum(needs["activations"] for needs in own)) > (scratch := self._uses[device]["scratch"]):
                for needs in own:
                    needs["activations"] = needs["activations"] * scratch // traced

    @property
    def fits(self) -> bool:
        return self.refusal is None and (self.budget is None or self.device_bytes <= self.budget)

    def _parts(self) -> list[Displayable]:
        alike = all(uses == self.per_device for uses in self._uses)
        whose = "each" if alike else "the fullest"
        notes = [f"Offloaded to the host: {in_bytes(self.offloaded)} for {whose} device."] if self.offloaded else []
        if self.refusal is not None:
            notes.append(f"It does not fit, so scratch is not known. The compiler said: {self.refusal}")
        elif self.budget is not None:
            notes.append(f"It {'fits' if self.fits else 'does not fit'} the budget of {in_bytes(self.budget)}.")
        header, rows = self._shares() if alike else self._by_device()
        uses = list(self.per_stage[0])
        own = [[f"stage {i}", *map(in_bytes, needs.values())] for i, needs in enumerate(self.per_stage)]
        note = "Activations are one micro-batch's, in stash or scratch."
        if alike:
            own.append(["padded", *(in_bytes(self.per_device[u]) if u in self.per_device else "-" for u in uses)])
            note = f"Padded is what every device allocates. {note}"
        if self._details is not None and self._details.has_stage_mesh:
            note += " Weights, gradients and activations are as they are before the stage mesh splits them."
        notes.append("Scratch is what running code needs: the activations in use, and the compiler's own buffers.")
        tables: list[Displayable] = [
            Table("Memory on each device", header, rows, header[:1], " ".join(notes)),
            Table("Each stage's own need", ["", *uses], own, [""], note),
        ]
        if any(map(any, self._transfers)):
            tables.append(table_of_transfers(self._transfers, self._offloaded))
        if (details := self._details) is None:
            return tables
        chart = MemoryChart(self._uses, self.budget, details.timeline, details.waiting)
        return [chart, *tables, *([_table_of(details.activations)] if details.activations else [])]

    def _shares(self) -> tuple[list[str], list[list[str]]]:
        rows = [[name, in_bytes(size), f"{size / self.device_bytes:.0%}"] for name, size in self.per_device.items()]
        return ["use", "bytes", "share"], [*rows, ["total", in_bytes(self.device_bytes), "100%"]]

    def _by_device(self) -> tuple[list[str], list[list[str]]]:
        present = [use for use in self.per_device if any(uses[use] for uses in self._uses)]
        rows = [
            [str(device), *(in_bytes(uses[use]) for use in present), in_bytes(sum(uses.values()))]
            for device, uses in enumerate(self._uses)
        ]
        return ["device", *present, "total"], rows


def _by_name(transfers: Transfers) -> dict[str, int]:
    return {name.replace("_", " "): size for name, size in transfers._asdict().items()}


def table_of_transfers(transfers: Sequence[Transfers], kept: Sequence[int] | None = None) -> Table:
    """`kept` are each device's bytes in host memory."""
    header = ["device", *["kept on the host"] * bool(kept), "from the host", "to the host", "between replicas"]
    sizes = [[*([kept[device]] if kept else []), *own] for device, own in enumerate(transfers)]
    rows = [[str(device), *map(in_bytes, own)] for device, own in enumerate(sizes)]
    return Table("Offloading and sharding", header, rows, header[:1], "Transfers are those of one update.")


def _table_of(activations: Mapping[Activation, int]) -> Table:
    rows = [
        [f"{count} x " * (count > 1) + in_bytes(size), shape, str(stage), layer, line.rpartition(os.sep)[2]]
        for (size, shape, stage, layer, line), count in activations.items()
    ]
    header, note = ["bytes", "shape", "stage", "after layer", "made at"], "For one micro-batch, as traced."
    if all(row[-1] == UNKNOWN_LINE for row in rows):  # Keras records none
        header, rows = header[:-1], [row[:-1] for row in rows]
    return Table("Largest activations", header, rows, ["shape", "after layer", "made at"], note)
