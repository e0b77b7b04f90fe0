"""Counts what each stage holds, computes and sends."""

from collections.abc import Sequence

from ipujax._graph.equations import bytes_of, shape_of
from ipujax._graph.staged import StagedProgram
from ipujax._planning.cost import flops
from ipujax._reports.stages import StageSummary
from ipujax.schedules._tasks import Kind, Phase


def summarise_stages(program: StagedProgram, mapping: Sequence[int]) -> list[StageSummary]:
    summaries = []
    for stage, device in enumerate(mapping):
        own = [program.phases.get(Phase(kind, stage)) for kind in Kind]
        inputs = {var: source for code in own if code for var, source in code.inputs.items()}
        used = {name: shape_of(var) for var, name in program.traced.weight_names(inputs).items()}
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
