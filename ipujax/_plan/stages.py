"""What each stage holds, computes and sends."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ipujax._display import Displayable, Stacked, Table, abbreviated, in_bytes
from ipujax._graph.cost import bytes_of, flops
from ipujax._graph.phases import PhaseCode
from ipujax._graph.program import shape_of
from ipujax._graph.traced import Role, Traced
from ipujax._schedule.tasks import Kind, Phase


@dataclass(frozen=True)
class StageSummary:
    """FLOPs, those of matmuls and convolutions, and bytes are for one micro-batch.

    Attributes:
        weights: The bytes of each weight it uses, frozen ones too, by path.
        backward_flops: Including recomputation, but not `weight_gradient_flops`.
        weight_gradient_flops: What "zero_bubble" puts off; 0 under other schedules.
        activation_bytes: What its backward pass needs from its forward pass.
    """

    device: int
    weights: dict[str, int]
    parameters: int
    forward_flops: int
    backward_flops: int
    weight_gradient_flops: int
    sent_bytes: int
    activation_bytes: int

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(name.rpartition("/")[0] or name for name in self.weights))

    @property
    def flops(self) -> int:
        return self.forward_flops + self.backward_flops + self.weight_gradient_flops


def summarise_stages(traced: Traced, codes: dict[Phase, PhaseCode], mapping: Sequence[int]) -> list[StageSummary]:
    names = {Role.WEIGHT: traced.names.weights, Role.FROZEN: traced.names.frozen}
    summaries = []
    for stage, device in enumerate(mapping):
        own = [codes.get(Phase(kind, stage)) for kind in Kind]
        inputs = [item for code in own if code for item in code.inputs.items()]
        used = {names[role][position]: var for var, (role, position) in inputs if role in names}
        stores = {link.is_stash: bytes_of(atoms) for link, atoms in codes[Phase(Kind.FORWARD, stage)].stores.items()}
        forward, backward, late = (flops(code.equations) if code else 0 for code in own)
        weights = {name: bytes_of([var]) for name, var in used.items()}
        parameters = sum(shape_of(var).size for var in used.values())
        summaries.append(
            StageSummary(
                device,
                weights,
                parameters,
                forward,
                backward,
                late,
                stores.get(False, 0),
                stores.get(True, 0),
            )
        )
    return summaries


class Stages(Stacked):
    """A sequence of `StageSummary`, and the `rows` of a micro-batch."""

    def __init__(self, stages: list[StageSummary], rows: int, replicas: int) -> None:
        self._stages, self.rows, self._replicas = stages, rows, replicas

    def __len__(self) -> int:
        return len(self._stages)

    def __getitem__(self, index: int) -> StageSummary:
        return self._stages[index]

    def __iter__(self) -> Iterator[StageSummary]:
        return iter(self._stages)

    def _parts(self) -> list[Displayable]:
        header = [
            "stage",
            "device",
            "layers",
            "parameters",
            "weights",
            "forward FLOPs",
            "backward FLOPs",
            "sends",
        ]
        rows = [
            [
                str(index),
                str(stage.device),
                _few(stage.layers),
                f"{stage.parameters:,}",
                in_bytes(sum(stage.weights.values())),
                abbreviated(stage.forward_flops),
                abbreviated(stage.flops - stage.forward_flops),
                in_bytes(stage.sent_bytes),
            ]
            for index, stage in enumerate(self)
        ]
        return [
            Table(
                f"Stages of {self._replicas} replica(s), for a micro-batch of {self.rows} row(s)",
                header,
                rows,
                left=["layers"],
            )
        ]


def _few(layers: list[str]) -> str:
    return ", ".join(layers) or "-" if len(layers) <= 3 else f"{layers[0]} ... {layers[-1]} ({len(layers)} layers)"
