"""The work in PyTorch: oneDNN's LSTM, channels-last convolutions, fused optimizers, subnormals flushed."""

import os
import tempfile
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from benchmarks._work import LOSS_SCALE, Step, Work

State = tuple[torch.Tensor, torch.Tensor]  # an LSTM's (h, c)


def start() -> None:
    torch.set_flush_denormal(True)


def _parameters(work: Work, *names: str) -> list[torch.nn.Parameter]:
    return [torch.nn.Parameter(torch.tensor(work.weights[name])) for name in names]


def _optimizer(work: Work, parameters: Iterable[torch.Tensor]) -> Callable[[], None]:
    trained, count = [p for p in parameters if p.requires_grad], 0
    optimizer = (torch.optim.SGD if work.eps is None else torch.optim.Adam)(trained, work.learning_rate, fused=True)

    def update() -> None:
        nonlocal count
        count += 1
        if work.eps is not None:
            optimizer.param_groups[0]["eps"] = work.eps / (1 - 0.999**count) ** 0.5  # where Keras has it
        optimizer.step()
        optimizer.zero_grad()

    return update


def _accumulate(work: Work, loss_fn: Callable[..., torch.Tensor], *batch: torch.Tensor) -> torch.Tensor:
    losses = []
    for part in zip(*(x.chunk(work.micro_batches) for x in batch), strict=True):
        loss = loss_fn(*part)
        (loss / work.micro_batches if work.reduction == "mean" else loss).backward()
        losses.append(loss.detach())
    return torch.stack(losses).mean()


def _training(work: Work, parameters: Iterable[torch.Tensor], loss_fn: Callable[..., torch.Tensor]) -> Step:
    update, batch = _optimizer(work, parameters), (torch.from_numpy(work.inputs), torch.from_numpy(work.targets))

    def step() -> torch.Tensor:
        loss = _accumulate(work, loss_fn, *batch)
        update()
        return loss

    return step


def _lstm(work: Work) -> torch.nn.LSTM:
    kernel, recurrent, bias = _parameters(work, "lstm/kernel", "lstm/recurrent_kernel", "lstm/bias")
    lstm = torch.nn.LSTM(len(kernel), len(recurrent))
    weights = {"weight_ih_l0": kernel.T, "weight_hh_l0": recurrent.T, "bias_ih_l0": bias, "bias_hh_l0": 0 * bias}
    lstm.load_state_dict(weights)
    lstm.get_parameter("bias_hh_l0").requires_grad = False  # the others have one bias, not two
    return lstm


def lstm_split(work: Work) -> Step:
    lstm, (kernel, bias) = _lstm(work), _parameters(work, "dense/kernel", "dense/bias")

    def segment(steps: torch.Tensor, state: State | None) -> tuple[torch.Tensor, State]:
        outputs, state = lstm(steps.transpose(0, 1), state)
        return (outputs @ kernel + bias)[..., 0], state

    def loss_fn(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        state, outputs = None, []
        for steps in inputs.chunk(work.checkpoints + 1, dim=1):
            output, state = checkpoint(segment, steps, state, use_reentrant=False)
            outputs.append(output)
        return functional.mse_loss(torch.cat(outputs).T, targets)

    return _training(work, [*lstm.parameters(), kernel, bias], loss_fn)


def imdb(work: Work) -> Step:
    lstm, (table, kernel, bias) = _lstm(work), _parameters(work, "embed/embedding", "dense/kernel", "dense/bias")
    total = torch.zeros_like(table)
    update, ids, labels = _optimizer(work, [*lstm.parameters(), table, kernel, bias]), work.inputs, work.targets

    def loss_fn(ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        # Autograd would make a gradient of the whole table for each micro-batch.
        def add_rows(gradient: torch.Tensor) -> None:
            total.index_add_(0, ids.T.flatten(), gradient.flatten(0, 1))

        words = functional.embedding(ids.T, table.detach()).requires_grad_()
        words.register_hook(add_rows)
        _, (last, _) = lstm(words * functional.dropout(torch.ones(words.shape[1:]), work.dropout))
        return functional.binary_cross_entropy_with_logits((last[0] @ kernel + bias)[:, 0], labels)

    def step() -> torch.Tensor:
        table.grad = total.zero_()
        loss = _accumulate(work, loss_fn, torch.from_numpy(ids).long(), torch.from_numpy(labels).float())
        update()
        return loss

    return step


def fashion_cnn(work: Work) -> Step:
    kernels = [torch.tensor(work.weights[f"conv{i}/kernel"]).permute(3, 2, 0, 1) for i in (1, 2)]
    first, second = (torch.nn.Parameter(k.clone(memory_format=torch.channels_last)) for k in kernels)
    dense = torch.nn.Parameter(torch.tensor(work.weights["dense/kernel"]).T.contiguous())
    parameters = [first, second, dense, *_parameters(work, "dense/bias")]
    update, scale = _optimizer(work, parameters), LOSS_SCALE if work.half else 1
    images, labels = torch.from_numpy(work.inputs), torch.from_numpy(work.targets).long()

    def step() -> torch.Tensor:
        with torch.autocast("cpu", torch.float16, enabled=work.half):
            x = (images[..., None] / 255).permute(0, 3, 1, 2)
            x = functional.conv2d(functional.conv2d(x, first, padding=1).relu_(), second, padding=1)
            logits = functional.linear(x.permute(0, 2, 3, 1).flatten(1), dense, parameters[-1])
        loss = functional.cross_entropy(logits.float(), labels)
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss * scale, parameters), strict=True):
            parameter.grad = gradient.div_(scale) if work.half else gradient
        update()
        return loss.detach()

    return step


class _Block(torch.nn.Module):
    def __init__(self, work: Work, index: int) -> None:
        super().__init__()
        self.up, self.down = torch.nn.Linear(256, 1024), torch.nn.Linear(1024, 256)
        for name, layer in self.named_children():
            kernel, bias = _parameters(work, f"layers/{index}/{name}/kernel", f"layers/{index}/{name}/bias")
            layer.load_state_dict({"weight": kernel.T, "bias": bias})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.up(x).relu_())


def blocks(work: Work, ranks: int = 1) -> Step:
    if ranks == 1:
        model = torch.nn.Sequential(*(_Block(work, i) for i in range(len(work.weights) // 4)))
        return _training(work, model.parameters(), lambda x, y: functional.mse_loss(model(x), y))
    context, folder = torch.multiprocessing.get_context("spawn"), tempfile.TemporaryDirectory()
    ours, theirs = context.Pipe()
    context.Process(target=_first_rank, args=(work, folder.name, theirs), daemon=True).start()
    own_step = _rank(work, 1, folder.name)

    def step(_keep: object = folder) -> torch.Tensor:
        ours.send(None)
        loss = own_step()
        ours.recv()
        assert loss is not None  # the last rank has the loss
        return loss

    return step


def _first_rank(work: Work, folder: str, connection: Connection) -> None:
    start()
    step = _rank(work, 0, folder)
    while True:
        connection.recv()
        connection.send(step())


def _rank(work: Work, rank: int, folder: str) -> Callable[[], torch.Tensor | None]:
    """One of two processes in a 1F1B pipeline, with half the cores."""
    torch.set_num_threads(max(torch.get_num_threads() // 2, 1))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    half = len(work.weights) // 8
    model = torch.nn.Sequential(*(_Block(work, rank * half + i) for i in range(half)))
    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, work.micro_batches, loss_fn=functional.mse_loss)
    update, inputs, targets = _optimizer(work, model.parameters()), *map(torch.from_numpy, (work.inputs, work.targets))

    def step() -> torch.Tensor | None:
        losses: list[torch.Tensor] = []
        if rank:
            schedule.step(target=targets, losses=losses, return_outputs=False)
        else:
            schedule.step(inputs)
        update()
        return torch.stack(losses).detach().mean() if rank else None

    return step
