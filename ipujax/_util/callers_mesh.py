"""Sets aside a mesh that the caller has set, and brings it back for the caller's own code."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, TypeVar

import jax
from jax.sharding import Mesh

Result = TypeVar("Result")
Given = ParamSpec("Given")
_CALLERS_MESH: ContextVar[Mesh | None] = ContextVar("callers_mesh", default=None)


def outside_any_mesh(function: Callable[Given, Result]) -> Callable[Given, Result]:
    """The layout chooses the devices, so a mesh that the caller has set must not."""

    @wraps(function)
    def wrapped(*arguments: Given.args, **keywords: Given.kwargs) -> Result:
        if jax.sharding.get_abstract_mesh().empty:
            return function(*arguments, **keywords)
        token = _CALLERS_MESH.set(jax.sharding.get_mesh())
        try:
            with jax.set_mesh(None):
                return function(*arguments, **keywords)
        finally:
            _CALLERS_MESH.reset(token)

    return wrapped


def callers_mesh() -> Mesh | None:
    """The one that `outside_any_mesh` has set aside on this thread."""
    return _CALLERS_MESH.get()


def back_in(mesh: Mesh | None) -> AbstractContextManager[object]:
    """For the caller's own code, such as a data source or a callback."""
    return nullcontext() if mesh is None else jax.set_mesh(mesh)


def read_within(context: Callable[[], AbstractContextManager[object]], source: Iterable[Result]) -> Iterator[Result]:
    """The source's own code runs in that context, and the reader's outside it."""
    with context():
        items = iter(source)
    while True:
        with context():
            try:
                item = next(items)
            except StopIteration:
                return
        yield item
