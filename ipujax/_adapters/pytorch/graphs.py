"""Turns an exported graph into a `ModuleProgram`."""

import warnings
from collections.abc import Collection, Mapping
from typing import cast

import jax
import numpy as np
import torch
from torch.export.graph_signature import InputKind

from ipujax._adapters.pytorch.decomposing import decomposed
from ipujax._adapters.pytorch.functional import Purifier, ReadOnly, View
from ipujax._adapters.pytorch.origins import CallOrigin
from ipujax._adapters.pytorch.program import ModuleProgram, TensorStep, needed_steps, values_in
from ipujax._util.arrays import to_numpy

_ONLY_THE_OPTIMIZER = (
    "Only the optimizer may change it. Make it a buffer, or constrain it with an Optax transformation."
)
_LARGE_FACTOR = 2**16


def as_program(
    graph: torch.export.ExportedProgram,
    paths: Mapping[str, list[str]],
    computed: Collection[str],
    replaced: list[str],
    root: CallOrigin,
) -> ModuleProgram:
    """`computed` has the plain tensors that come from a weight, and `replaced` the buffers that follow the outputs."""
    purifier, names = Purifier(root), {path: name for name, own in paths.items() for path in own}
    inputs: list[View] = []
    buffers: dict[str, View] = {}
    arguments, constants = [], {}
    for spec, node in zip(graph.graph_signature.input_specs, graph.graph.find_nodes(op="placeholder"), strict=True):
        example, path = node.meta["val"], (spec.target or "").removeprefix("model.")
        if spec.kind is InputKind.USER_INPUT:
            arguments.append((view := purifier.take_input(example)).value)
        elif spec.kind is InputKind.PARAMETER:
            view = purifier.take_input(example, ReadOnly(f"the parameter {names[path]}", _ONLY_THE_OPTIMIZER))
            view.paths = tuple(paths[names[path]])
        elif spec.kind is InputKind.BUFFER:
            view = buffers[names[path]] = buffers.get(names[path]) or purifier.take_input(example)
            purifier.tensors[view.value] = names[path]
        else:
            view = purifier.take_input(example, ReadOnly(f"the plain tensor {path}", "Keep it with register_buffer."))
            constants[view.value] = path, graph.constants[spec.target]
        inputs.append(view)
    results = [purifier.read(cast(View, output)) for output in purifier.run(graph.graph_module, inputs)]
    outputs, assigned = results[: len(results) - len(replaced)], results[len(results) - len(replaced) :]
    written = {name: view.storage.value for name, view in buffers.items() if view.storage.value not in purifier.tensors}
    written |= dict(zip(replaced, assigned, strict=True))
    wanted = [*outputs, *written.values()]
    steps = needed_steps(decomposed(needed_steps(purifier.steps, wanted)), wanted)
    readers = {value: step.origin for step in steps for value in step.inputs}
    tensors = {value: path for value, path in purifier.tensors.items() if value in readers}
    arrays = {value: _constant(*own, computed, readers[value]) for value, own in constants.items() if value in readers}
    if not jax.config.read("jax_enable_x64"):
        _warn_of_64_bits(steps)
    return ModuleProgram(arguments, tensors, arrays, steps, outputs, written)


def _constant(path: str, tensor: torch.Tensor, computed: Collection[str], reader: CallOrigin) -> np.ndarray:
    if path in computed:
        raise reader.refusal(
            f"uses {path}, which was made from a weight beforehand, and would not follow it",
            "Make it in forward instead, or in a property.",
        )
    if tensor.is_meta:
        raise reader.refusal(
            "uses a plain tensor that was made on the meta device, so has no values",
            "Keep it with register_buffer and load it, or make it with device='cpu'.",
        )
    return to_numpy(tensor)


def _warn_of_64_bits(steps: list[TensorStep]) -> None:
    """Most int64 values are small, and most float64 ones are constants from NumPy. These signs say otherwise."""
    for step in steps:
        types = {value.dtype for value in values_in(step.results)}
        is_widened = torch.float64 in types and any(value.dtype != torch.float64 for value in step.inputs)
        is_scaled = "aten.mul" in str(step.operation) and any(
            isinstance(factor, int) and abs(factor) >= _LARGE_FACTOR for factor in step.args
        )
        if is_widened or (is_scaled and torch.int64 in types):
            what = "computes in float64" if is_widened else "multiplies int64 values by a large number"
            way_out = "JAX has only 32 bits for that. If it needs more, enable jax_enable_x64."
            warnings.warn(str(step.origin.refusal(what, way_out)), stacklevel=1)
            return
