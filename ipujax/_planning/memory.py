"""Counts what each stage holds, computes and sends, and holds an executor's memory against a budget."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import Var

from ipujax._compiler.program import StagedProgram
from ipujax._compiler.tracing.equations import bytes_of, shape_of
from ipujax._planning.budget import budget_bytes
from ipujax._planning.cost import flops
from ipujax._planning.layout import Layout, spread_of
from ipujax._planning.reports.display import in_bytes
from ipujax._planning.reports.memory import Details, Memory
from ipujax._planning.reports.plan import StageSummary
from ipujax._runtime.executors import is_one_program, pacing_for
from ipujax._runtime.protocol import CompiledMemory, Executor, Pacing
from ipujax._runtime.state.outline import StateOutline
from ipujax._util.hosts import from_each, stacked
from ipujax.schedules._lookup import make_schedule
from ipujax.schedules._tasks import Kind, Phase

IN_UPDATE = "the optimizer's work"
FOR_CONSTANTS = "put the arrays that the loss closes over into the model, and leave them out of trainable="
TiedPaths = Mapping[str, Sequence[str]]  # for a tied weight, its paths in the order in which the loss first reads them


def weight_names(program: StagedProgram, tied: TiedPaths) -> list[dict[Var, str]]:
    """For each stage, the paths of the weights that its phases read.

    The stages that share a tied weight share out its paths in order, so the first and the last have theirs.
    """
    by_stage: list[dict[Var, str]] = [{} for phase in program.phases if phase.kind is Kind.FORWARD]
    for phase in program.serial_order:
        by_stage[phase.stage] |= program.traced.weight_names(program.phases[phase].inputs)
    for name, paths in tied.items():
        readers = [own for own in by_stage if name in own.values()]
        for rank, own in enumerate(readers):
            path = paths[rank * (len(paths) - 1) // max(len(readers) - 1, 1)]
            own |= {var: path for var in own if own[var] == name}
    return by_stage


def summarise_stages(
    program: StagedProgram, mapping: Sequence[int], tied: TiedPaths | None = None
) -> list[StageSummary]:
    summaries, names = [], weight_names(program, tied or {})
    for stage, device in enumerate(mapping):
        own = [program.phases.get(Phase(kind, stage)) for kind in Kind]
        used = {name: shape_of(var) for var, name in names[stage].items()}
        stores = program.phases[Phase(Kind.FORWARD, stage)].stores
        sizes = {link: bytes_of(map(shape_of, atoms)) for link, atoms in stores.items()}
        forward, backward, late = (flops(code.equations) if code else 0 for code in own)
        summaries.append(
            StageSummary(
                device=device,
                weights={name: bytes_of([shape]) for name, shape in used.items()},
                parameters=sum(shape.size for shape in used.values()),
                forward_flops=forward,
                backward_flops=backward,
                weight_gradient_flops=late,
                sent_bytes=sum(size for link, size in sizes.items() if not link.is_stash),
                activation_bytes=sum(size for link, size in sizes.items() if link.is_stash),
            )
        )
    return summaries


def stage_needs(executor: Executor) -> list[dict[str, int]]:
    """What each stage would need by itself, with no padding to match other devices."""
    program = executor.program
    gradients = program.traced.gradient_shapes
    needs = []
    for index, stage in enumerate(summarise_stages(program, executor.pacing.schedule.mapping)):
        trained = {i for phase, code in program.phases.items() if phase.stage == index for i in code.gradients}
        waiting = executor.waiting_bytes(index)
        needs.append(
            {
                "weights": sum(stage.weights.values()),
                "gradients": bytes_of(gradients[i] for i in trained),
                "stash": waiting.stash,
                "messages": waiting.messages,
                "activations": stage.activation_bytes,
            }
        )
    return needs


def measure_memory(executor: Executor, layout: Layout, updates: int = 1, details: Details | None = None) -> Memory:
    """Where there is a budget every process must call it, and all get the same figures, so that they decide alike."""
    counted, budget = executor.count_buffers(updates), budget_bytes(layout.budget, executor.devices)
    without_scratch = [CompiledMemory(total, 0, 0, total) for total in (sum(uses.values()) for uses in counted)]
    try:
        compiled, refusal = executor.compiled_memory(updates, budget is not None), None
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        compiled, refusal = without_scratch, str(error).splitlines()[0]
    if budget is not None:  # autotuning can give each process another scratch
        if any(refused := from_each(refusal is not None)):
            compiled, refusal = without_scratch, refusal or f"RESOURCE_EXHAUSTED, in process {refused.index(True)}."
        compiled = [CompiledMemory(*own) for own in stacked(compiled).max(0).tolist()]
    fused = {phase.stage: executor.pacing.schedule.mapping[phase.stage] for phase in executor.pacing.fused}
    return Memory(compiled, counted, stage_needs(executor), budget, refusal, fused, details, executor.transfers())


def fullest_count(executor: Executor, updates: int = 1) -> dict[str, int]:
    return max(executor.count_buffers(updates), key=lambda uses: sum(uses.values()))


class Verdict(NamedTuple):
    """The fullest device's bytes by use, against a budget. There is no scratch if the rest is too much already."""

    uses: dict[str, int]
    budget: int
    refusal: str | None = None  # the compiler's
    in_optimizer: bool = False  # whether the device is fullest while the optimizer runs

    @property
    def spare_bytes(self) -> int:
        return self.budget - sum(self.uses.values())

    def culprit(self, layout: Layout) -> str:
        """The use that has to shrink. `IN_UPDATE` is the room that the optimizer takes while it runs."""
        largest = max(self.uses, key=self.uses.__getitem__)
        return IN_UPDATE if self.in_optimizer and (largest == "scratch" or "weights" in layout.offload) else largest

    @property
    def fits(self) -> bool:
        return self.refusal is None and self.spare_bytes >= 0


def hold_against_budget(executor: Executor, layout: Layout, updates: int = 1) -> Verdict | None:
    """None if there is no budget. It compiles only if it must."""
    if (budget := budget_bytes(layout.budget, executor.devices)) is None:
        return None
    if not (counted := Verdict(fullest_count(executor, updates), budget)).fits:
        return counted
    return verdict_on(measure_memory(executor, layout, updates), budget)


def verdict_on(memory: Memory, budget: int) -> Verdict:
    return Verdict(memory.per_device, budget, memory.refusal, memory._in_optimizer)


def require_fit(executor: Executor, layout: Layout, outline: StateOutline, updates: int = 1) -> Verdict | None:
    if (verdict := hold_against_budget(executor, layout, updates)) is None or verdict.fits:
        return verdict
    uses, budget, refusal, _ = verdict
    needs = stage_needs(executor)
    sizes = [n["weights"] + n["gradients"] + n["messages"] + max(n["stash"], n["activations"]) for n in needs]
    stage = sizes.index(max(sizes))
    largest = sorted(uses, key=lambda use: -uses[use])[:3]
    own = ", ".join(f"{use} {in_bytes(size)}" for use, size in needs[stage].items() if size)
    searches_line = outline.searches_line  # such an optimizer cannot leave lock-step
    may_stream = not (is_one_program(layout.executor) or searches_line)
    remedy = _remedy(verdict.culprit(layout), layout, executor.pacing, updates, may_stream)
    if executor.pacing.is_one_program and executor.pacing.schedule.devices > 1 and not searches_line:
        remedy += ", or leave lock-step with Layout(executor='mpmd')"
    total, is_exact = sum(uses.values()), "scratch" in uses and refusal is None
    limit = "the budget is" if layout.budget is not None else "JAX may use"
    said = "" if refusal is None else f" The compiler found no room ({refusal})."
    if layout.budget is None and executor.devices.flat[0].platform == "gpu":
        remedy += ", or give JAX more of the GPU than its usual 0.75 with XLA_PYTHON_CLIENT_MEM_FRACTION"
    raise ValueError(
        f"This layout does not fit: a device needs {'' if is_exact else 'at least '}{in_bytes(total)} ({total:,} "
        f"bytes), and {limit} {in_bytes(budget)} ({budget:,} bytes).{said} The size is set by stage {stage} "
        f"({own}). That device is mostly filled by {', '.join(f'{use} {in_bytes(uses[use])}' for use in largest)}. "
        f"To make room, {remedy}; trainer.autoplan(batch) searches for a layout."
    )


def _remedy(use: str, layout: Layout, pacing: Pacing, updates: int, may_stream: bool) -> str:
    """It names no option that is set already, or that the layout's executor would refuse."""
    split, smaller = "split the model over more devices with Layout(split=n)", "use smaller micro-batches"
    spread = spread_of(layout)

    def offload(name: str) -> list[str]:
        return [f"set Layout(offload={(*layout.offload, name)!r})"] * (name not in layout.offload)

    if use == "stash":
        changes = ["set Layout(recompute=True)"] * (not layout.recompute)
        thrifty = make_schedule("1f1b", pacing.schedule.mapping, pacing.schedule.micro_batches)
        depths = pacing_for(pacing.executor, thrifty, layout.recompute).stash_depths
        changes += ["use schedule='1f1b'"] * (max(depths) < max(pacing.stash_depths))
        return " or ".join([*changes, smaller, *offload("stash") * (may_stream and max(pacing.stash_depths) > 2)])
    if use in ("optimizer", "ema"):
        shard = ["set shard_optimizer_state=True"] * (layout.replicas > 1 and not spread.sharded)
        return " or ".join([*offload(use), *shard, split])
    if use in ("weights", "gradients"):
        changes = [split, *["train fewer weights with trainable="] * pacing.schedule.training]
        if "weights" in (*spread.sharded, *spread.offload):
            changes.append("give each device more stages, by repeating it in device_mapping")
        elif may_stream:
            changes.append(f"{offload('weights')[0]} with schedule='phased' and several stages on each device")
        return " or ".join(changes)
    by_layer = "set Layout(recompute='layers'), " * (layout.recompute != "layers" and pacing.schedule.training)
    return {
        "batch": "lower updates_per_execution" if updates > 1 else "use more replicas or a smaller batch",
        "constants": FOR_CONSTANTS,
        IN_UPDATE: "use an optimizer with less state, or split the largest weights over a stage mesh, over sharding "
        "replicas or, if they are stacked layers, into more stages",
        "gathered": "give whole_batch smaller arrays",
        "messages": f"cut where the activations are smaller or {smaller}",
        "scratch": f"{by_layer}add checkpoints (ipujax.checkpoint, or checkpoints= on a scan or LSTM), "
        f"{smaller} or {split}",
    }.get(use, split)
