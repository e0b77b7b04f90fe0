"""Notes `stage` and `checkpoint` marks on a Keras model while it is built, for `staging.py` to apply.

Nothing is computed then, so there is no trace to mark. The notes are attributes that Keras itself never reads. This
module is loaded with ipujax, and does nothing unless the user has imported Keras.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import wraps
from threading import Lock
from traceback import walk_stack
from typing import NamedTuple

from ipujax._adapters.pytorch.origins import Line, is_library_file

STAGE_NOTE, CHECKPOINT_NOTE = "_ipujax_stage", "_ipujax_checkpoint"


class StageNote(NamedTuple):
    """The stage of a layer or of a call in a graph, and the user's line that made it, for plans and refusals."""

    number: int
    line: Line | None


class _OpenStage(NamedTuple):
    number: int
    depth: int


_open_stage: ContextVar[_OpenStage | None] = ContextVar("open_stage", default=None)


class KerasMarks:
    """The `MarkListener` for Keras.

    Keras has no hook for the making or calling of a layer, so three of its methods are watched while a stage is open.
    """

    def __init__(self) -> None:
        self._lock, self._blocks, self._watching = Lock(), 0, ExitStack()  # blocks may be open in several threads

    @contextmanager
    def stage(self, index: int) -> Iterator[None]:
        with ExitStack() as closing:
            if _has_keras():
                closing.callback(_open_stage.reset, _open_stage.set(_OpenStage(index, _depth())))
                self._watch()
                closing.callback(self._stop_watching)
            yield

    def _watch(self) -> None:
        import keras
        from keras.src.ops.node import Node

        with self._lock:
            self._blocks += 1
            if self._blocks == 1:
                self._watching.enter_context(_noting(Node, "__init__", lambda node, *_, **__: node))
                self._watching.enter_context(_noting(keras.Layer, "__init__", lambda layer, *_, **__: layer))
                self._watching.enter_context(_noting(keras.Sequential, "add", lambda _, layer, *__, **___: layer))

    def _stop_watching(self) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                self._watching.close()

    def checkpoint(self, given: object, marked: object) -> None:
        if _has_keras():
            import keras
            from keras.src.backend.common.masking import get_keras_mask, set_keras_mask

            if isinstance(given, keras.KerasTensor):
                setattr(given, CHECKPOINT_NOTE, True)
            elif (mask := get_keras_mask(given)) is not None:  # Keras keeps it with the array object, which is new
                set_keras_mask(marked, mask)


def _has_keras() -> bool:
    return "keras.src.ops.node" in sys.modules  # which Keras 2 lacks


def _depth() -> int:
    """How many layers are in the middle of their own building or calling."""
    from keras.src.backend.common import global_state

    return sum(scope.caller is not None for scope in global_state.get_global_attribute("name_scope_stack") or ())


def _users_line() -> Line | None:
    frames = walk_stack(sys._getframe())
    lines = (Line(frame.f_code.co_filename, number, frame.f_code.co_name) for frame, number in frames)
    return next((line for line in lines if not is_library_file(line.file)), None)


@contextmanager
def _noting(kind: type, method: str, subject: Callable[..., object]) -> Iterator[None]:
    """What a layer makes for itself gets no note, since it goes wherever that layer is called."""
    original = getattr(kind, method)

    @wraps(original)
    def watched(*arguments: object, **keywords: object) -> None:
        original(*arguments, **keywords)
        if (stage := _open_stage.get()) is not None and stage.depth == _depth():
            vars(subject(*arguments, **keywords)).setdefault(STAGE_NOTE, StageNote(stage.number, _users_line()))

    setattr(kind, method, watched)
    try:
        yield
    finally:
        setattr(kind, method, original)
