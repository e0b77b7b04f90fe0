"""The bytes on one device: the engine's buffers counted from their shapes, and the compiler's total."""

from collections.abc import Iterable
from typing import Any

import jax

from ipujax._display import Displayable, Stacked, Table, in_bytes
from ipujax._engine.executables import Executables
from ipujax._engine.records import size_in_bytes
from ipujax._layout import Layout, budget_bytes
from ipujax._plan.stages import summarise_stages


def _bytes(shapes: Iterable[Any]) -> int:
    return sum(shape.size * shape.dtype.itemsize for shape in shapes)


def _stored(slots: Any, offloaded: bool = False) -> int:
    return sum(slot.bytes_per_device for slot in jax.tree.leaves(slots) if slot.offloaded == offloaded)


def count_buffers(program: Executables, updates: int = 1) -> dict[str, int]:
    """What every device allocates. It needs no compilation, and is a lower bound on the total."""
    pipeline, slots = program.pipeline, program.slots
    working = pipeline.weights.buffers if pipeline.schedule.devices > 1 else ()
    return {
        "weights": _stored(slots.weights) + _bytes(working) + _bytes(pipeline.frozen.buffers),
        # A single tick carries nothing to a next one, so its gradients are scratch.
        "gradients": _bytes(pipeline.gradients.buffers) if len(pipeline.schedule.ticks) > 1 else 0,
        "optimizer": _stored(slots.optimizer),
        "ema": _stored(slots.ema),
        "state": _stored((slots.model_state, slots.scale, slots.updates)),
        "stash": pipeline.links.stash_bytes,
        "messages": pipeline.links.message_bytes,
        "batch": _bytes(program.batch_shapes(updates)) // pipeline.replicas,
    }


def stage_needs(program: Executables) -> list[dict[str, int]]:
    """What each stage would need by itself, with no padding to match other devices."""
    pipeline, links = program.pipeline, program.pipeline.links
    needs = []
    for index, stage in enumerate(summarise_stages(pipeline.traced, pipeline.codes, pipeline.schedule.mapping)):
        trained = {i for phase, code in pipeline.codes.items() if phase.stage == index for i in code.gradients}
        waiting = {link: size_in_bytes(links.needs(link)) for link in links.records if link.target.stage == index}
        needs.append(
            {
                "weights": sum(stage.weights.values()),
                "gradients": _bytes(pipeline.gradients.shapes[i] for i in trained),
                "stash": sum(size for link, size in waiting.items() if link.is_stash),
                "messages": sum(size for link, size in waiting.items() if not link.is_stash),
                "activations": stage.activation_bytes,
            }
        )
    return needs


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

    def __init__(self, program: Executables, layout: Layout, updates: int = 1) -> None:
        compiled = program.update(updates).memory_analysis()
        self.temporary_bytes: int = compiled.temp_size_in_bytes
        passed = compiled.argument_size_in_bytes + compiled.output_size_in_bytes - compiled.alias_size_in_bytes
        self.peak_bytes: int = passed + self.temporary_bytes
        self.offloaded = _stored(program.slots, offloaded=True)
        # XLA's CPU backend counts host arrays among the ordinary arguments.
        self.device_bytes = self.peak_bytes - (0 if compiled.host_argument_size_in_bytes else self.offloaded)
        counted = count_buffers(program, updates)
        self.per_device = counted | {"scratch": self.device_bytes - sum(counted.values())}
        self.per_stage = stage_needs(program)
        self.budget = budget_bytes(layout)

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


def bytes_needed(program: Executables, layout: Layout, updates: int = 1) -> dict[str, int]:
    """Bytes by use, without scratch if the counted buffers already exceed the budget."""
    counted, budget = count_buffers(program, updates), budget_bytes(layout)
    over = budget is not None and sum(counted.values()) > budget
    return counted if over else Memory(program, layout, updates).per_device


def require_fit(program: Executables, layout: Layout, updates: int = 1) -> None:
    if (budget := budget_bytes(layout)) is None:
        return
    uses = bytes_needed(program, layout, updates)
    if (total := sum(uses.values())) <= budget:
        return
    needs = stage_needs(program)
    sizes = [n["weights"] + n["gradients"] + n["messages"] + max(n["stash"], n["activations"]) for n in needs]
    stage = sizes.index(max(sizes))
    largest = sorted(uses, key=lambda use: -uses[use])[:3]
    own = ", ".join(f"{use} {in_bytes(size)}" for use, size in needs[stage].items() if size)
    raise ValueError(
        f"This layout does not fit: each device needs {'' if 'scratch' in uses else 'at least '}{in_bytes(total)} "
        f"({total:,} bytes), and the budget is {in_bytes(budget)} ({budget:,} bytes). The size is set by stage {stage} "
        f"({own}). A device is mostly filled by {', '.join(f'{use} {in_bytes(uses[use])}' for use in largest)}. "
        f"To make room, {_remedy(largest[0], layout, updates)}; trainer.autoplan(batch) searches for a layout."
    )


def _remedy(use: str, layout: Layout, updates: int) -> str:
    split = "split the model over more devices with Layout(split=n)"
    smaller = "use smaller micro-batches"
    if use == "stash":
        changes = ["set Layout(recompute=True)"] * (not layout.recompute)
        changes += ["use schedule='1f1b'"] * (layout.schedule in ("gpipe", "grouped", "zero_bubble"))
        return " or ".join([*changes, smaller])
    if use in ("optimizer", "ema"):
        shard = ["set shard_optimizer_state=True"] * (layout.replicas > 1 and not layout.shard_optimizer_state)
        return " or ".join([f"set Layout(offload=({use!r},))", *shard, split])
    return {
        "batch": "lower updates_per_execution" if updates > 1 else "use more replicas or a smaller batch",
        "messages": f"cut where the activations are smaller or {smaller}",
        "scratch": f"add checkpoints (ipujax.checkpoint, or checkpoints= on a scan or LSTM), {smaller} or {split}",
    }.get(use, f"{split} or train fewer weights with trainable=")
