"""Turns an exported graph, whose tensors share memory and change in place, into pure steps.

PyTorch can do that too, but it drops `detach` and `no_grad` on the way, and takes longer than the export itself. Here
the graph's example tensors tell which share a storage. Writing to a view gives the storage a new value, and any other
view of it is read from that value when it is next used.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, cast

import jax
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from ipujax._adapters.pytorch.origins import CallOrigin
from ipujax._adapters.pytorch.program import TensorStep, Value
from ipujax._adapters.pytorch.strides import Strides, read_view, write_view
from ipujax._adapters.pytorch.watching import Circumstances, circumstances_of
from ipujax._compiler import marks
from ipujax._util.names import parent_of

aten, higher_order = torch.ops.aten, torch.ops.higher_order

_STATISTICS = ("running_mean", "running_var")  # norms change them in place, though their schemas do not say so
_OPEN_ENDED = (aten.resize_, aten.resize_as_, aten.set_)


class ReadOnly(NamedTuple):
    """For the refusal of a change to it."""

    what: str
    way_out: str


@dataclass(eq=False)
class TensorMemory:
    """Some memory, whose present `value` is that of the first tensor that was seen in it."""

    strides: Strides
    value: Value
    read_only: ReadOnly | None = None


@dataclass(eq=False)
class View:
    """One of the graph's tensors.

    Attributes:
        value: What it held when its storage held `seen`.
        detached: Whether no gradient passes between it and its storage.
        paths: For a parameter, all that reach it.
    """

    storage: TensorMemory
    strides: Strides
    value: Value
    seen: Value | None
    detached: bool = False
    via_data: bool = False
    paths: tuple[str, ...] = ()


class Purifier:
    """Goes through a graph in order, and collects its `steps`.

    Attributes:
        tensors: The path by which each parameter or buffer is read.
    """

    def __init__(self, root: CallOrigin) -> None:
        self.steps: list[TensorStep] = []
        self.tensors: dict[Value, str] = {}
        self._storages: dict[torch.UntypedStorage, TensorMemory] = {}
        self._now = Circumstances(root)
        self._last_read = root  # where a number was last read out of a tensor

    def take_input(self, example: torch.Tensor, read_only: ReadOnly | None = None) -> View:
        value, strides = _value_like(example), Strides.of(example)
        self._storages[example.untyped_storage()] = storage = TensorMemory(strides, value, read_only)
        return View(storage, strides, value, value)

    def run(self, module: GraphModule, inputs: Iterable[object]) -> list[object]:
        """The graph's outputs, from what its placeholders stand for."""
        given, known = iter(inputs), dict[Node, object]()
        for node in module.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), known.get)
            if node.op == "output":
                return list(args[0])
            if node.op == "placeholder":
                known[node] = next(given)
            elif node.op == "get_attr":
                known[node] = getattr(module, node.target)
            elif node.target is operator.getitem:
                known[node] = args[0] and args[0][args[1]]
            elif node.target is higher_order.wrap_with_set_grad_enabled:  # each operation has its own record of that
                known[node] = self.run(args[1], args[2:])
            elif node.target is higher_order.wrap_with_autocast:  # likewise
                known[node] = self.run(args[4], args[5:])
            elif now := circumstances_of(node):
                self._now = now
                known[node] = self._apply(node, args, kwargs)
        raise AssertionError("a graph ends with its output")

    def read(self, view: View) -> Value:
        if view.paths:
            return self._by_nearest_path(view)
        if view.seen is not (storage := view.storage).value:
            value = storage.value
            if not self._is_whole(view):
                value = self._emit(read_view, value, storage.strides, view.strides, like=view.value)
            view.value, view.seen = self._stopped(value) if view.detached else value, storage.value
        return view.value

    def _by_nearest_path(self, view: View) -> Value:
        """A tied weight is read by the path of the module that reads it, so that plans can name it so."""
        path = next((path for path in view.paths if parent_of(path) == self._now.origin.path), view.paths[0])
        self.tensors[value := Value(view.value.shape, view.value.dtype)] = path
        return value

    def _apply(self, node: Node, args: tuple, kwargs: Mapping[str, object]) -> object:
        operation, example, now = node.target, node.meta.get("val"), self._now
        if not hasattr(operation, "overloadpacket"):
            return self._unknown(operation, example)
        if operation.overloadpacket in _OPEN_ENDED:
            raise now.origin.refusal(f"gives a tensor other memory with {operation}", "Make a new tensor instead.")
        if torch.Tag.inplace_view in operation.tags:  # later nodes use this one's result, so it is like any view
            operation = _pure(operation)
        if operation.overloadpacket is aten.detach or now.is_checkpoint:
            function = marks.checkpoint if now.is_checkpoint else jax.lax.stop_gradient
            old = self.read(args[0])
            return self._view(example, self._emit(function, old, like=old), args[0], detaches=not now.is_checkpoint)
        if operation is aten.item.default:
            self._last_read = now.origin
        written = _written_arguments(operation._schema, args, kwargs)
        targets = [cast(View, args[place] if isinstance(place, int) else kwargs[place]) for place in written]
        plain_args, plain_kwargs = map_aggregate((args, kwargs), lambda x: self.read(x) if isinstance(x, View) else x)
        is_several = isinstance(example, tuple | list)
        examples = list(example) if is_several else [example]
        own = tuple(map(self._result_like, examples))
        changed = tuple(Value(view.value.shape, view.value.dtype) for view in targets)
        results = (*own, *changed) if is_several or written or own[0] is None else own[0]
        self.steps.append(TensorStep(operation, plain_args, plain_kwargs, results, now.origin, now.stage, written))
        for view, new in zip(targets, changed, strict=True):
            self._write(view, new)
        if targets and operation._schema.returns and operation._schema.returns[0].alias_info:
            return targets if is_several else targets[0]
        source = args[0] if args and isinstance(args[0], View) else None
        made = [self._result(each, value, source) for each, value in zip(examples, own, strict=True)]
        if operation is aten.as_strided.default:  # it reads the storage, not its argument
            cast(View, made[0]).seen = None
        return made if is_several else made[0]

    def _unknown(self, operation: Callable[..., object], example: object) -> object:
        """Arithmetic on numbers that were read from tensors is refused later, and only if something needs it."""
        if not isinstance(example, torch.SymInt | torch.SymFloat | torch.SymBool | None):
            raise self._now.origin.refusal(
                f"uses torch.{getattr(operation, '__name__', operation)}, which has no JAX rule",
                "Write it with ordinary operations. For a choice, compute both sides and use torch.where.",
            )
        value = Value((), torch.float32)
        self.steps.append(TensorStep(aten.item.default, (), {}, value, self._last_read))
        return value

    def _result_like(self, example: object) -> Value | None:
        if not isinstance(example, torch.Tensor):
            return None if example is None else Value((), torch.float32)
        if not all(isinstance(size, int) for size in example.shape):
            raise self._now.origin.refusal(
                "makes a tensor whose shape depends on the data, as x[mask] and nonzero do",
                "Keep the shape and mask the values with torch.where, or do that part in loss_fn.",
            )
        return _value_like(example)

    def _result(self, example: object, value: Value | None, source: View | None) -> View | Value | None:
        if value is None or not isinstance(example, torch.Tensor):
            return value
        stops = not self._now.has_gradient
        return self._view(example, self._stopped(value) if stops else value, source, stops)

    def _view(self, example: torch.Tensor, value: Value, source: View | None, detaches: bool) -> View:
        strides = Strides.of(example)
        storage = self._storages.setdefault(example.untyped_storage(), TensorMemory(strides, value))
        view = View(storage, strides, value, storage.value)
        if storage.value is not value and source is not None:
            view.detached, view.via_data = detaches or source.detached, self._now.via_data or source.via_data
        return view

    def _write(self, view: View, new: Value) -> None:
        storage, origin = view.storage, self._now.origin
        if storage.read_only:
            raise origin.refusal(f"changes {storage.read_only.what} in place", storage.read_only.way_out)
        if view.via_data:
            raise origin.refusal(
                "changes a tensor through .data, which in PyTorch also changes what its backward pass reads",
                "For a straight-through estimate, write x + (changed - x).detach().",
            )
        if view.detached or not self._now.has_gradient:
            old = storage.value
            if not self._is_whole(view):
                old = self._emit(read_view, old, storage.strides, view.strides, like=new)
            new = self._emit(_with_gradient_of, old, new, like=new)
        if not self._is_whole(view):
            new = self._emit(write_view, storage.value, storage.strides, view.strides, new, like=storage.value)
        storage.value = new

    def _is_whole(self, view: View) -> bool:
        """Whether it is its storage's first tensor all over again. It refuses a view that `Strides` cannot follow."""
        storage = view.storage
        if view.value.dtype != storage.value.dtype or not (view.strides == storage.strides or storage.strides.is_dense):
            raise self._now.origin.refusal(
                "changes in place a tensor that shares its memory with one of another type, or with gaps",
                "Change a clone of it instead.",
            )
        return view.strides == storage.strides

    def _stopped(self, value: Value) -> Value:
        return self._emit(jax.lax.stop_gradient, value, like=value) if _is_inexact(value) else value

    def _emit(self, function: Callable[..., jax.Array], *args: object, like: Value) -> Value:
        result = Value(like.shape, like.dtype)
        self.steps.append(TensorStep(function, args, {}, result, self._now.origin, self._now.stage))
        return result


def _value_like(example: torch.Tensor) -> Value:
    return Value(tuple(example.shape), example.dtype)


def _is_inexact(value: Value) -> bool:
    return value.dtype.is_floating_point or value.dtype.is_complex


def _pure(operation: Callable[..., object]) -> Callable[..., object]:
    name, _, overload = operation.__name__.partition(".")
    packet = getattr(aten, name.removesuffix("_"))
    return getattr(packet, overload if overload in packet.overloads() else packet.overloads()[0])


def _written_arguments(
    schema: torch.FunctionSchema, args: tuple, kwargs: Mapping[str, object]
) -> tuple[int | str, ...]:
    formals = schema.arguments
    places = {own.name: index if index < len(args) else own.name for index, own in enumerate(formals)}
    given = dict(zip(places, args, strict=False)) | dict(kwargs)
    updates = given.get("training") or given.get("use_input_stats")
    names = [
        own.name
        for own in formals
        if (own.alias_info and own.alias_info.is_write) or (updates and own.name in _STATISTICS)
    ]
    return tuple(places[name] for name in names if isinstance(given.get(name), View))


@jax.custom_jvp
def _with_gradient_of(old: jax.Array, new: jax.Array) -> jax.Array:
    """A change that autograd does not see leaves the tensor's place in the backward pass as it was."""
    return new


_with_gradient_of.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
