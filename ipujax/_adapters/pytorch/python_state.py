"""Refuses a call that depends on Python state which it also changes. An export would freeze that state."""

import gc
import inspect
import pickle
import random
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from types import FrameType, FunctionType

import numpy as np
import torch
from torch.fx.node import map_aggregate

from ipujax._adapters.pytorch.origins import Origin, is_library_file, origin_in
from ipujax._adapters.pytorch.watching import DRAW_IN_TORCH, HOST_DRAW, TorchCall

Repeat = Callable[[], list[TorchCall]]  # calls the module again
Attributes = dict[tuple[int, str], object]  # by a module's id and a path within it

_PLAIN = (bool, int, float, str, type(None))
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_SEEN_ELSEWHERE = ("_modules", "_flat_weights", "_flat_weight_refs")  # the last two are an RNN's list of its weights
_DEEPEST = 4


class HostGenerators:
    """Python's and NumPy's random generators, as they were before a call."""

    def __init__(self) -> None:
        self._others = [each for each in gc.get_objects() if type(each) in _GENERATORS]
        self._before = self._states()

    def _states(self) -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(legacy=False), self._others))

    def refuse_draws(self, repeat: Repeat, modules: Mapping[int, Origin]) -> None:
        """Another thread may have drawn, such as one that loads data. Only the module draws at the same point twice."""
        if self._states() != self._before:
            first, second = self._draws_in(repeat, modules), self._draws_in(repeat, modules)
            if both := first.keys() & second.keys():
                raise first[min(both)].refusal(HOST_DRAW, DRAW_IN_TORCH)

    def _draws_in(self, repeat: Repeat, modules: Mapping[int, Origin]) -> dict[int, Origin]:
        """The lines of the user's during which a generator moved, by their turn among all that ran."""
        draws: dict[int, Origin] = {}
        turns = count()
        running: tuple[int, Origin, bytes] | None = None

        def trace(frame: FrameType, event: str, _: object) -> Callable | None:
            nonlocal running
            if frame.f_code.co_filename == random.__file__:
                return None  # it counts as part of the line that called it
            if running and self._states() != running[2]:
                draws[running[0]] = running[1]
            running, user = None, frame.f_back if event == "return" else frame
            if event != "call" and user and not is_library_file(user.f_code.co_filename):
                running = next(turns), origin_in(traceback.walk_stack(user), modules), self._states()
            # A library's frame is followed only if it returns to the user's line, which may then go on to draw.
            is_near = any(own and not is_library_file(own.f_code.co_filename) for own in (frame, frame.f_back))
            return trace if is_near else None

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            repeat()
        finally:
            sys.settrace(before)
        return draws


def attributes_of(model: torch.nn.Module) -> Attributes:
    """The numbers, texts and plain tensors that its modules hold, and that their hooks and `forward` can name."""
    registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    functions: set[FunctionType] = set()

    def within(path: str, value: object, depth: int) -> Iterator[tuple[str, object]]:
        if isinstance(value, _PLAIN) or (isinstance(value, torch.Tensor) and id(value) not in registered):
            yield path, value
        elif isinstance(value, dict | list | tuple) and depth < _DEEPEST:
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from within(f"{path}[{key!r}]", inner, depth + 1)
        elif isinstance(value, FunctionType) and value not in functions:
            functions.add(value)
            if not is_library_file(value.__code__.co_filename):
                for name, inner in _named_by(value).items():
                    yield from within(name, inner, depth + 1)

    return {
        (id(layer), path): value
        for layer in model.modules()
        for name, held in (vars(layer) | {"forward()": type(layer).forward}).items()
        if name not in _SEEN_ELSEWHERE
        for path, value in within(name, held, 0)
    }


def _named_by(function: FunctionType) -> dict[str, object]:
    try:
        named = inspect.getclosurevars(function)
    except ValueError:  # an empty cell
        return {}
    return {name: value for name, value in {**named.globals, **named.nonlocals}.items() if not callable(value)}


def refuse_carried_attributes(
    model: torch.nn.Module, before: Attributes, calls: list[TorchCall], repeat: Repeat, modules: Mapping[int, Origin]
) -> set[tuple[str, str]]:
    """A call may set attributes, so long as the next would do just the same. It returns the module and name of each."""
    after = attributes_of(model)
    if not (changed := _differences(before, after, same_tensors=True)):
        return set()
    again, left = repeat(), {id(after[key]): key for key in changed if isinstance(after.get(key), torch.Tensor)}
    carried = [(left[id(x)], call.origin) for call in again for x in _leaves(call) if id(x) in left]
    carried += [(key, None) for key in _differences(after, attributes_of(model), same_tensors=False)]
    if list(map(_summary, calls)) != list(map(_summary, again)):
        carried.append((changed[0], None))
    for (module, name), reader in carried[:1]:
        line = (
            reader.line if reader else next((c.origin.line for c in calls if c.origin[:2] == modules[module][:2]), None)
        )
        raise (
            modules[module]
            ._replace(line=line)
            .refusal(
                f"keeps {name} from one call to the next, but its Python code runs only once",
                "Keep that state in a tensor from register_buffer, or compute it anew in every call.",
            )
        )
    return {(modules[module].path, name.partition("[")[0]) for module, name in changed}


def _differences(old: Attributes, new: Attributes, same_tensors: bool) -> list[tuple[int, str]]:
    def is_same(one: object, other: object) -> bool:
        if isinstance(one, torch.Tensor) or isinstance(other, torch.Tensor):
            return one is other if same_tensors else type(one) is type(other)
        return one is other or one == other

    return [key for key in old | new if key not in old or key not in new or not is_same(old[key], new[key])]


def _leaves(call: TorchCall) -> list[object]:
    leaves: list[object] = []
    map_aggregate((tuple(call.args), dict(call.kwargs)), leaves.append)
    return leaves


def _summary(call: TorchCall) -> tuple[object, ...]:
    return call.function, *(repr(leaf) if isinstance(leaf, _PLAIN) else type(leaf) for leaf in _leaves(call))
