"""Exports calls of a module, and keeps the programs. The module here has shapes but no values."""

import traceback
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar, cast
from unittest.mock import patch

import jax
import numpy as np
import torch
from jax.extend import source_info_util
from torch.fx.traceback import preserve_node_meta

from ipujax._adapters.pytorch.graphs import as_program
from ipujax._adapters.pytorch.modules import computed_attributes, copy_with, paths_of, tensors_of
from ipujax._adapters.pytorch.origins import CallOrigin, origin_in
from ipujax._adapters.pytorch.outputs import as_pytree
from ipujax._adapters.pytorch.program import ModuleProgram
from ipujax._adapters.pytorch.python_state import PythonState
from ipujax._adapters.pytorch.watching import DRAW_IN_TORCH, CallWatcher, TorchCall
from ipujax._compiler.marks import mark_other_leaf
from ipujax._util.key_orders import KeyOrders, in_key_orders, key_orders_in

Result = TypeVar("Result")

_MOST_PROGRAMS = 48
_MORE_ROWS = (
    "The module sees one micro-batch at a time. Use fewer micro_batches or, if this is an epoch's short last batch, "
    "leave that out with drop_last=True."
)
_NEEDS_VALUES = ("GuardOnDataDependentSymNode", "DataDependentOutputException", "DynamicOutputShapeException")


class Request(NamedTuple):
    """A call of `method` of the module at `path`. Its arguments' leaves are constants, or the shapes of arrays."""

    path: str
    method: str
    training: bool
    tree: jax.tree_util.PyTreeDef
    key_orders: KeyOrders
    leaves: tuple[Hashable, ...]


class Exported(NamedTuple):
    """A program, and the form of its result, whose leaves are constants, or None for its outputs in turn.

    Attributes:
        assigned: The path of the module and the name of each attribute that the call sets.
    """

    program: ModuleProgram
    tree: jax.tree_util.PyTreeDef
    key_orders: KeyOrders
    leaves: list[object]
    assigned: set[tuple[str, str]]


class Exporter:
    """Has a copy of a module on the meta device, and exports each different call of it once.

    Attributes:
        paths_by_id: Of the copy's parameters and buffers.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self.skeleton = copy_with(module, lambda _, old: torch.empty_like(old, device="meta"))
        self.paths_by_id = {id(tensor): path for path, tensor in tensors_of(self.skeleton).items()}
        self._computed = computed_attributes(module)
        self._originals = weakref.WeakValueDictionary({id(tensor): tensor for tensor in tensors_of(module).values()})
        self._known: dict[Hashable, Exported] = {}

    def exported(self, request: Request) -> Exported:
        key = request, tuple(map(type, request.leaves))  # 1 and True are equal
        if key not in self._known:
            if len(self._known) == _MOST_PROGRAMS:
                del self._known[next(iter(self._known))]
            with _apart_from_the_caller():
                self._known[key] = self._export(request)
        return self._known[key]

    def _export(self, request: Request) -> Exported:
        # The module must see CPU tensors. These are never touched, so the system gives them no memory.
        model = copy_with(self.skeleton, lambda _, old: torch.empty_like(old, device="cpu"))
        recording = _Recording(model, request, self._originals)
        examples = [_example(leaf) for leaf in request.leaves if isinstance(leaf, jax.ShapeDtypeStruct)]
        graph = torch.export.export(_Holder(model, recording.run), tuple(examples), strict=False)
        program = as_program(graph, paths_of(model), self._computed, recording.replaced, recording.origins[id(model)])
        return Exported(program, recording.tree, recording.key_orders, recording.leaves, recording.assigned)


@contextmanager
def _apart_from_the_caller() -> Iterator[None]:
    """Out of JAX's trace and its stage marks, and out of any mode that the caller has set for PyTorch."""
    with (
        jax.core.eval_context(),
        source_info_util.reset_name_stack(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(),
        patch.object(torch.fx.config, "do_not_emit_stack_traces", True),  # slow, and we note the lines ourselves
    ):
        warnings.filterwarnings("ignore", ".*(LeafSpec|assigned during export)")  # neither is the user's concern
        yield


def _example(like: jax.ShapeDtypeStruct) -> torch.Tensor:
    """A batch's int64 has become int32 by now, and PyTorch wants it back."""
    dtype = torch.int64 if like.dtype == np.int32 else getattr(torch, like.dtype.name)
    return torch.empty(like.shape, dtype=dtype, device="cpu", requires_grad=dtype.is_floating_point)


class _Holder(torch.nn.Module):
    """Export takes only a module, whose tensors it then stands in for."""

    def __init__(self, model: torch.nn.Module, function: Callable[[Sequence[torch.Tensor]], object]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *tensors: torch.Tensor) -> object:
        return self.function(tensors)


class _Recording:
    """Makes the call inside the export, with flat arguments and results, and checks it.

    Attributes:
        tree, key_orders, leaves, assigned: As in `Exported`.
        replaced: The buffers that the call assigns to. Their new values follow its outputs.
    """

    tree: jax.tree_util.PyTreeDef
    key_orders: KeyOrders
    leaves: list[object]
    replaced: list[str]
    assigned: set[tuple[str, str]]

    def __init__(self, model: torch.nn.Module, request: Request, originals: Mapping[int, torch.Tensor]) -> None:
        self.origins = {
            id(layer): CallOrigin(path, type(layer).__name__, None) for path, layer in model.named_modules()
        }
        self._model, self._request, self._originals = model, request, originals

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        def repeat() -> list[TorchCall]:
            return self._watch(partial(self._call, tensors), counts=False)[1]

        model = self._model
        if not self._request.training:
            self._watch(model.eval)  # a module may do more there than set its flag
        state, before = PythonState(model, self.origins, repeat), tensors_of(model)
        try:
            result, calls = self._watch(partial(self._call, tensors))
        except RuntimeError as error:
            if type(error).__name__ not in _NEEDS_VALUES:
                raise
            raise self._refusal_to_decide(error, state.has_drawn) from None
        except ValueError as error:
            if "more than 1" in str(error):  # a norm's own complaint
                error.add_note(_MORE_ROWS)
            raise
        result = as_pytree(result)
        (leaves, self.tree), self.key_orders = jax.tree.flatten(result), key_orders_in(result)
        self.leaves = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        buffers = self._replaced_buffers(before, state)
        self.replaced = list(buffers)
        outputs = [*(leaf for leaf in leaves if isinstance(leaf, torch.Tensor)), *buffers.values()]
        copies, _ = self._watch(lambda: [output.clone() for output in outputs])  # which no repeat can change
        state.refuse_draws()
        self.assigned = state.refuse_carried_attributes(calls)
        return copies

    def _call(self, tensors: Sequence[torch.Tensor]) -> object:
        request, given = self._request, (tensor.clone() for tensor in tensors)  # which the module may change in place
        leaves = [next(given) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf for leaf in request.leaves]
        args, kwargs = cast(tuple[tuple, dict], in_key_orders(request.tree.unflatten(leaves), request.key_orders))
        member = getattr(self._model.get_submodule(request.path), request.method)
        return member(*args, **kwargs) if callable(member) else member

    def _watch(self, function: Callable[[], Result], counts: bool = True) -> tuple[Result, list[TorchCall]]:
        watcher = CallWatcher(self.origins, self._originals, self._request.training, counts)
        token = mark_other_leaf.set(watcher.mark_checkpoint)
        try:
            with preserve_node_meta():
                return watcher.run(function), watcher.calls
        finally:
            mark_other_leaf.reset(token)

    def _refusal_to_decide(self, error: RuntimeError, has_drawn: bool) -> ValueError:
        frames = [*reversed(list(traceback.walk_tb(error.__traceback__))), *traceback.walk_stack(None)]
        if "BatchNorm" in (origin := origin_in(frames, self.origins)).kind:
            return origin.refusal("has momentum=None, so reads its count of batches as a number", "Give it a momentum.")
        return origin.refusal(
            "decides what to do from a tensor's values, but every update runs the same operations",
            "Compute both sides and choose with torch.where, or decide from shapes and settings alone. If that line "
            "is for the module's own loss, pass it no labels, and compute the loss in loss_fn."
            + f" It also drew random numbers outside PyTorch. {DRAW_IN_TORCH}"
            * has_drawn,
        )

    def _replaced_buffers(self, before: Mapping[str, torch.Tensor], state: PythonState) -> dict[str, torch.Tensor]:
        after = tensors_of(self._model) | dict(self._model.named_buffers(remove_duplicate=False))
        known = {id(tensor) for tensor in before.values()}
        changed = {
            name: new for name, new in after.items() if new is not before.get(name, new if id(new) in known else None)
        }
        for name, new in changed.items():
            old, path = before.get(name), name.rpartition(".")[0]
            if old is None or isinstance(old, torch.nn.Parameter) or (old.shape, old.dtype) != (new.shape, new.dtype):
                line = state.line_that_changes(lambda: list(map(id, tensors_of(self._model).values())))
                origin = self.origins[id(self._model.get_submodule(path))]._replace(line=line)
                raise origin.refusal(
                    f"makes {name} anew in its forward pass",
                    "Register it in __init__, with its final shape and type. Only a buffer may be assigned to.",
                )
        return changed
