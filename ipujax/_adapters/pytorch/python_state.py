"""Refuses a call that depends on Python state which it also changes. An export would freeze that state."""

import gc
import inspect
import linecache
import pickle
import random
import re
import sys
import time
import traceback
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import chain, count
from types import FrameType, FunctionType, SimpleNamespace
from typing import NamedTuple, cast

import numpy as np
import sympy.core.random
import torch
from torch.fx.node import map_aggregate

from ipujax._adapters.pytorch.origins import CallOrigin, Line, is_library_file, is_users, origin_in
from ipujax._adapters.pytorch.watching import DRAW_IN_TORCH, HOST_DRAW, TorchCall

_PLAIN = (bool, int, float, str, type(None))
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_SEEN_ELSEWHERE = ("_modules", "_flat_weights", "_flat_weight_refs")  # the last two are an RNN's list of its weights
_DEEPEST = 4
_NO_SWITCHES, _WATCHED = 10.0, 0.5  # seconds


class Attribute(NamedTuple):
    """A number, a text or a plain tensor that a module holds, such as "history[0]"."""

    layer: torch.nn.Module
    path: str


class PythonState:
    """The random generators outside PyTorch, and a model's attributes, as they were before a call.

    Most calls change neither. One that does is repeated, to see whether the change matters and which line makes it.

    Args:
        repeat: Calls the model again, and gives its calls of PyTorch.
    """

    def __init__(
        self, model: torch.nn.Module, origins: Mapping[int, CallOrigin], repeat: Callable[[], list[TorchCall]]
    ) -> None:
        self._model, self._origins, self._repeat = model, origins, repeat
        # The collector lists nothing that gc.freeze has set aside, so the classes' own globals are searched too.
        scopes = {type(layer).__module__: _forward_of(layer).__globals__ for layer in model.modules()}
        objects = chain(gc.get_objects(), [value for scope in scopes.values() for value in scope.values()])
        for_shapes = set(map(id, vars(sympy.core.random).values()))  # the export's own algebra draws from these
        self._generators = [each for each in objects if type(each) in _GENERATORS and id(each) not in for_shapes]
        self._draws, self._attributes = self._generator_states(), _attributes_of(model)

    @property
    def has_drawn(self) -> bool:
        return self._generator_states() != self._draws

    def refuse_draws(self) -> None:
        """Another thread may have drawn, such as one that loads data. Only the model draws at the same point twice."""
        if self.has_drawn:
            first, second = (self._lines_that_change(self._generator_states) for _ in range(2))
            suspects = [first[turn] for turn in sorted(first.keys() & second.keys())]
            if suspects and self._draw_unaided():  # so often, perhaps, that it hit one point twice
                suspects = [origin for origin in suspects if origin.line and _names_a_draw(origin.line)]
            if suspects:
                raise suspects[0].refusal(HOST_DRAW, DRAW_IN_TORCH)

    def _draw_unaided(self) -> bool:
        before = self._generator_states()
        time.sleep(_WATCHED)
        return self._generator_states() != before

    def refuse_carried_attributes(self, calls: list[TorchCall]) -> set[tuple[str, str]]:
        """A call may set attributes, if the next would do just the same. It gives the module and the name of each."""
        after = _attributes_of(self._model)
        if not (changed := _differences(self._attributes, after, same_tensors=True)):
            return set()
        again = self._repeat()
        left = {id(after[own]): own for own in changed if isinstance(after.get(own), torch.Tensor)}
        for call in again:
            for attribute in filter(None, (left.get(id(leaf)) for leaf in _leaves(call))):
                raise self._carried(attribute, call.origin.line)
        for attribute in _differences(after, _attributes_of(self._model), same_tensors=False):
            line = self.line_that_changes(lambda: _outline(_attributes_of(self._model)))
            raise self._carried(attribute, line)
        for first, second in zip(calls, again, strict=False):
            if _summary(first) != _summary(second) or (first is calls[-1]) != (second is again[-1]):
                raise self._carried(changed[0], first.origin.line)
        return {(self._origins[id(layer)].path, re.split(r"[.[]", path)[0]) for layer, path in changed}

    def _carried(self, attribute: Attribute, line: Line | None) -> ValueError:
        origin = self._origins[id(attribute.layer)]._replace(line=line)
        return origin.refusal(
            f"keeps {attribute.path} from one call to the next, but its Python code runs only once",
            "Keep that state in a tensor from register_buffer, or compute it anew in every call.",
        )

    def line_that_changes(self, snapshot: Callable[[], object]) -> Line | None:
        return next((origin.line for origin in self._lines_that_change(snapshot).values()), None)

    def _generator_states(self) -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(legacy=False), self._generators))

    def _lines_that_change(self, snapshot: Callable[[], object]) -> dict[int, CallOrigin]:
        """The user's lines that change the snapshot in a repeat, by their turn. Time in a library does not count."""
        found: dict[int, CallOrigin] = {}
        turns = count()
        running: tuple[int, CallOrigin, object] | None = None

        def trace(frame: FrameType, event: str, _: object) -> Callable | None:
            nonlocal running
            if not (is_users(frame) or (frame.f_back and is_users(frame.f_back))):
                return None
            if frame.f_code.co_filename == random.__file__ or frame.f_code.co_name == "__setattr__":
                return None  # these count as part of the line that called them
            if running and snapshot() != running[2]:
                found[running[0]] = running[1]
            running, user = None, frame.f_back if event == "return" else frame
            if event != "call" and user and is_users(user):
                running = next(turns), origin_in(traceback.walk_stack(user), self._origins), snapshot()
            return trace

        tracer, interval = sys.gettrace(), sys.getswitchinterval()
        sys.setswitchinterval(_NO_SWITCHES)  # so other threads run only while a library lets them
        sys.settrace(trace)
        try:
            self._repeat()
        finally:
            sys.settrace(tracer)
            sys.setswitchinterval(interval)
        return found


def _names_a_draw(line: Line) -> bool:
    words = re.findall(r"\b[a-z]\w*", linecache.getline(line.file, line.number))
    return any(hasattr(kind, word) for kind in _GENERATORS for word in words)


def _forward_of(layer: torch.nn.Module) -> FunctionType:
    forward = inspect.unwrap(type(layer).forward)
    return forward if isinstance(forward, FunctionType) else cast(FunctionType, torch.nn.Module.forward)


def _attributes_of(model: torch.nn.Module) -> dict[Attribute, object]:
    """Also those of its classes and of the user's objects in it, and what hooks and `forward` name from outside."""
    registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    seen: set[int] = set()

    def within(path: str, value: object, depth: int) -> Iterator[tuple[str, object]]:
        if isinstance(value, _PLAIN) or (isinstance(value, torch.Tensor) and id(value) not in registered):
            yield path, value
        elif isinstance(value, np.ndarray | np.generic):
            yield path, hash(value.tobytes())
        elif isinstance(value, dict | list | tuple | deque) and depth < _DEEPEST:
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from within(f"{path}[{key!r}]", inner, depth + 1)
        elif isinstance(value, FunctionType) and id(value) not in seen:
            seen.add(id(value))
            for name, inner in _named_by(value).items():
                yield from within(name, inner, depth + 1)
        elif _is_helper(value) and depth < _DEEPEST and id(value) not in seen:
            seen.add(id(value))
            for name, inner in _held_by(value).items():
                yield from within(f"{path}.{name}", inner, depth + 1)

    return {
        Attribute(layer, path): value
        for layer in model.modules()
        for name, held in (_held_by(layer) | {"forward()": _forward_of(layer)}).items()
        if name not in _SEEN_ELSEWHERE
        for path, value in within(name, held, 0)
    }


def _is_helper(value: object) -> bool:
    """An object of the user's, such as a configuration or a schedule."""
    is_own = isinstance(value, SimpleNamespace | Namespace) or _is_users_class(type(value))
    return is_own and hasattr(value, "__dict__") and not isinstance(value, torch.nn.Module | type)


def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return not is_library_file(file) if file else kind.__module__ == "__main__"


def _held_by(value: object) -> dict[str, object]:
    classes = filter(_is_users_class, reversed(type(value).__mro__))
    shared = {name: held for kind in classes for name, held in vars(kind).items() if not name.startswith("__")}
    return {name: held for name, held in shared.items() if not callable(held)} | vars(value)


def _named_by(function: FunctionType) -> dict[str, object]:
    if is_library_file(function.__code__.co_filename):
        return {}
    try:
        named = inspect.getclosurevars(function)
    except ValueError:  # an empty cell
        return {}
    return {name: value for name, value in {**named.globals, **named.nonlocals}.items() if not callable(value)}


def _outline(attributes: Mapping[Attribute, object]) -> dict[Attribute, str]:
    return {own: "tensor" if isinstance(value, torch.Tensor) else repr(value) for own, value in attributes.items()}


def _differences(
    old: Mapping[Attribute, object], new: Mapping[Attribute, object], same_tensors: bool
) -> list[Attribute]:
    before, after = _outline(old), _outline(new)
    return [
        own
        for own in before | after
        if before.get(own) != after.get(own) or (same_tensors and after[own] == "tensor" and old[own] is not new[own])
    ]


def _leaves(call: TorchCall) -> list[object]:
    leaves: list[object] = []
    map_aggregate((tuple(call.args), dict(call.kwargs)), leaves.append)
    return leaves


def _summary(call: TorchCall) -> tuple[object, ...]:
    return call.function, *(repr(leaf) if isinstance(leaf, _PLAIN) else type(leaf) for leaf in _leaves(call))
