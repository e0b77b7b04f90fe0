"""Copies a Keras model, or any part of one, with other values in its variables.

Keras's own ways go through `get_config`, which many subclassed models lack. They also make new weights, and advance
its name counters and Python's random state. So the objects are copied as they stand, and no constructor runs.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from enum import Enum
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import keras
import numpy as np
from keras.src.backend.common import global_state

Root = TypeVar("Root")
Value = jax.Array | np.ndarray | None
ValueOf = Callable[[keras.Variable], Value]

# What earlier calls have left on an object, and what a copy has in its place.
_LEFT_OVER: dict[str, object] = dict.fromkeys(("train_function", "test_function", "predict_function", "_jax_state"))
_LEFT_OVER |= {"_losses": [], "_losses_override": [], "_loss_ids": set(), "_outbound_nodes": []}
_NODE_KEY = re.compile(r"(\d+)(_ib-\d+)")


def copy_of(root: Root, value_of: ValueOf, known: Mapping[int, object] | None = None) -> Root:
    """Every Keras object that `root` reaches is copied, except those whose ids have a `known` copy already."""
    copier = _Copier(known or {})
    originals = copier.make_shells(root)
    for original in originals:
        attributes = vars(copier.made[id(original)])
        attributes.update({name: copier.copied(value) for name, value in _attributes(original).items()})
        attributes.update({name: copy(_LEFT_OVER[name]) for name in _LEFT_OVER.keys() & vars(original).keys()})
        if isinstance(original, keras.Variable):
            attributes["_value"] = value_of(original)
    return cast(Root, copier.copied(root))


def with_values(root: Root, variables: Iterable[keras.Variable], values: Iterable[Value]) -> Root:
    """A copy in which those variables have those values, and any others a copy of their own."""
    given = dict(zip(map(id, variables), values, strict=True))
    return copy_of(root, lambda variable: given[id(variable)] if id(variable) in given else _on_device(variable))


def without_values(root: Root, variables: Iterable[keras.Variable], known: Mapping[int, object] | None = None) -> Root:
    """A copy in which those variables are empty. Others are copied to the host, as Keras's training deletes arrays."""
    empty = set(map(id, variables))
    return copy_of(root, lambda own: None if id(own) in empty or own._value is None else np.array(own._value), known)


def _on_device(variable: keras.Variable) -> Value:
    return None if variable._value is None else jnp.array(variable._value)


@contextmanager
def keeping_names() -> Iterator[None]:
    """What Keras makes in this block has no effect on the automatic names of what the user makes later."""
    counters = global_state.get_global_attribute("object_name_uids")
    global_state.set_global_attribute("object_name_uids", copy(counters))
    try:
        yield
    finally:
        global_state.set_global_attribute("object_name_uids", counters)


class _Copier:
    """It first makes an empty shell for each object, so that a deep graph of layers needs no deep recursion."""

    def __init__(self, known: Mapping[int, object]) -> None:
        self.made = dict(known)

    def make_shells(self, root: object) -> list[object]:
        """Returns the objects that they stand for."""
        waiting, seen, originals = [root], set(self.made), []
        while waiting:
            if id(value := waiting.pop()) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, dict):
                waiting += [*value, *value.values()]
            elif isinstance(value, list | tuple | set):
                waiting += value
            elif _is_copied(type(value)) and hasattr(value, "__dict__"):
                self.made[id(value)] = object.__new__(type(value))
                originals.append(value)
                waiting += _attributes(value).values()
        return originals

    def copied(self, value: object) -> object:
        """Objects of other libraries are shared."""
        if id(value) in self.made:
            return self.made[id(value)]
        if isinstance(value, tuple):
            return getattr(value, "_make", type(value))(map(self.copied, value))
        if isinstance(value, dict | list | set):
            return self._container(value)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.copied(value.__self__))
        if isinstance(value, partial):
            keywords = {name: self.copied(each) for name, each in value.keywords.items()}
            return partial(cast(Callable, self.copied(value.func)), *map(self.copied, value.args), **keywords)
        return self._function(value) if isinstance(value, FunctionType) else value

    def _container(self, old: dict | list | set) -> object:
        """Keras's own containers track what is put in them, so they get their attributes last."""
        new = self.made[id(old)] = type(old)() if _is_copied(type(old)) else copy(old)
        new.clear()
        if isinstance(old, dict):
            cast(dict, new).update({self._key(key): self.copied(each) for key, each in old.items()})
        elif isinstance(old, set):
            cast(set, new).update(map(self._key, old))
        else:
            cast(list, new).extend(map(self.copied, old))
        if hasattr(old, "__dict__"):
            vars(new).update({name: self.copied(each) for name, each in vars(old).items()})
        return new

    def _key(self, key: object) -> object:
        """Optimizers and trackers know a variable by its id, and a graph knows a layer by it."""
        if type(key) is int and key in self.made:
            return id(self.made[key])
        if isinstance(key, str) and (match := _NODE_KEY.fullmatch(key)):
            return f"{self._key(int(match[1]))}{match[2]}"
        return self.copied(key)

    def _function(self, old: FunctionType) -> FunctionType:
        """One that uses a part of the model, as a `Lambda` may to tie weights, must use the copy's."""
        self.made[id(old)] = old  # it may refer to itself
        cells = tuple(map(self._cell, old.__closure__ or ()))
        used = {name: old.__globals__[name] for name in old.__code__.co_names if name in old.__globals__}
        changed = {name: new for name, each in used.items() if (new := self.made.get(id(each), each)) is not each}
        if not changed and all(new is cell for new, cell in zip(cells, old.__closure__ or (), strict=True)):
            return old
        names = old.__globals__ | changed if changed else old.__globals__
        new = self.made[id(old)] = FunctionType(old.__code__, names, old.__name__, old.__defaults__, cells)
        new.__kwdefaults__ = old.__kwdefaults__
        vars(new).update({name: self.copied(each) for name, each in vars(old).items()})
        return new

    def _cell(self, cell: CellType) -> CellType:
        with suppress(ValueError):  # it is empty
            old = cell.cell_contents
            new = self.copied(old) if isinstance(old, FunctionType | MethodType) else self.made.get(id(old), old)
            return cell if new is old else CellType(new)
        return cell


def _attributes(value: object) -> dict[str, object]:
    return {name: each for name, each in vars(value).items() if name not in _LEFT_OVER}


def _is_copied(kind: type) -> bool:
    """A member of an enumeration, such as AUC's curve, is told by its identity, and so must not be copied."""
    return not issubclass(kind, Enum) and any(base.__module__.startswith("keras.") for base in kind.__mro__)
