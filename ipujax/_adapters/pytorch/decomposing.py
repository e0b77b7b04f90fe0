"""Replaces each operation that has no JAX rule by PyTorch's own decomposition of it.

A model's layers repeat the same few operations on the same shapes. So one of each is put into a small module, and only
that module is decomposed.
"""

import operator
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple, cast

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from ipujax._adapters.aten.rules import INEXPRESSIBLE, RULES
from ipujax._adapters.pytorch.program import TensorStep, Value, needed_steps, replace_values, values_in


class Decomposition(NamedTuple):
    inputs: list[Value]
    steps: list[TensorStep]
    outputs: list[Value]


def decomposed(steps: Sequence[TensorStep]) -> list[TensorStep]:
    """Steps that all have a rule, and give the same values. It refuses an operation that leads to none."""
    forms = {index: _form_of(step) for index, step in enumerate(steps) if _lacks_rule(step)}
    samples = {form: steps[index] for index, form in forms.items()}
    for step in samples.values():
        _refuse_if_inexpressible(step)
    known = dict(zip(samples, _decompose(list(samples.values())), strict=True)) if samples else {}
    whole: list[TensorStep] = []
    for index, step in enumerate(steps):
        whole += _in_place_of(step, known[forms[index]]) if index in forms else [step]
    return whole


def _lacks_rule(step: TensorStep) -> bool:
    return step.is_aten and (bool(step.written) or str(step.operation) not in RULES)


def _form_of(step: TensorStep) -> str:
    return repr((step.operation, step.args, step.kwargs))


def _refuse_if_inexpressible(step: TensorStep) -> None:
    if step.operation is torch.ops.aten.item.default:
        raise step.origin.refusal(
            "reads a number out of a tensor, as item() and tolist() do, and goes on to compute with it",
            "Keep it as a tensor.",
        )
    if reason := INEXPRESSIBLE.get(str(step.operation)):
        raise step.origin.refusal(f"uses {step.operation}, which JAX cannot express", reason)


class _Samples(torch.nn.Module):
    """Applies each step to tensors of its own."""

    def __init__(self, steps: Sequence[TensorStep]) -> None:
        super().__init__()
        self.steps = steps

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        given, outputs = iter(tensors), []
        for step in self.steps:
            args, kwargs = replace_values((step.args, step.kwargs), lambda _: next(given))
            by_place = dict(enumerate(args)) | dict(kwargs)
            by_place |= {place: by_place[place].clone() for place in step.written}
            made = step.operation(*(by_place[i] for i in range(len(args))), **{key: by_place[key] for key in kwargs})
            results = [*(made if isinstance(made, tuple | list) else [made]), *map(by_place.get, step.written)]
            outputs += [result for result in results if result is not None]
        return outputs


def _decompose(samples: list[TensorStep]) -> Iterator[Decomposition]:
    examples = [torch.empty(value.shape, dtype=value.dtype) for step in samples for value in step.inputs]
    table = torch.export.default_decompositions().materialize()
    table = {operation: rule for operation, rule in table.items() if str(operation) not in RULES}
    graph = torch.export.export(_Samples(samples), tuple(examples), strict=False).run_decompositions(table).graph
    known: dict[Node, object] = {}
    steps = []
    for node in graph.nodes:
        args, kwargs = map_arg((node.args, node.kwargs), known.get)
        if node.target is operator.getitem:
            known[node] = args[0][args[1]]
        elif node.op != "output":
            known[node] = results = map_aggregate(node.meta.get("val"), _as_value)
            if node.op == "call_function":
                several = tuple(results) if isinstance(results, list) else results
                steps.append(TensorStep(node.target, args, kwargs, several, samples[0].origin))
    placeholders = graph.find_nodes(op="placeholder")[-len(examples) :] if examples else []
    inputs, outputs = (cast(Value, known[node]) for node in placeholders), iter(args[0])
    for sample in samples:
        own = list(islice(outputs, len(values_in(sample.results))))
        yield Decomposition(list(islice(inputs, len(sample.inputs))), needed_steps(steps, own), own)


def _as_value(example: object) -> Value | None:
    if isinstance(example, torch.Tensor):
        return Value(tuple(example.shape), example.dtype)
    return None if example is None else Value((), torch.float32)


def _in_place_of(step: TensorStep, decomposition: Decomposition) -> Iterator[TensorStep]:
    ours = dict(zip(decomposition.inputs, step.inputs, strict=True))
    for part in decomposition.steps:
        if not part.is_aten or _lacks_rule(part):
            within = "" if part.operation is step.operation else f", as part of {step.operation}"
            raise step.origin.refusal(
                f"uses {part.operation}{within}, which has no JAX rule",
                INEXPRESSIBLE.get(str(part.operation), "Write it with other operations, or do that part in loss_fn."),
            )
        args, kwargs = replace_values((part.args, part.kwargs), ours.__getitem__)
        ours |= {value: Value(value.shape, value.dtype) for value in values_in(part.results)}
        yield TensorStep(part.operation, args, kwargs, replace_values(part.results, ours.get), step.origin, step.stage)
    for made, result in zip(decomposition.outputs, values_in(step.results), strict=True):
        yield TensorStep(_same, (ours[made],), {}, result, step.origin, step.stage)


def _same(array: object) -> object:
    return array
