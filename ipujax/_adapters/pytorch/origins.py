"""Where in the user's module an operation comes from, for plans and for refusals."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from types import FrameType, FunctionType
from typing import NamedTuple, TypeVar

from ipujax._compiler.tracing.refusals import is_library

Result = TypeVar("Result")

is_library_file = cache(is_library)


def is_users(frame: FrameType) -> bool:
    if frame.f_code.co_filename == "<string>":  # mostly code that a library has generated
        return frame.f_globals.get("__name__") == "__main__"
    return not is_library_file(frame.f_code.co_filename)


class Line(NamedTuple):
    file: str
    number: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}:{self.number} ({self.function})"

    def run(self, function: Callable[[], Result]) -> Result:
        """Calls it from a frame that bears this line, which is then what JAX records and what a traceback shows."""
        return _caller_at(self)(function)


class CallOrigin(NamedTuple):
    """The innermost module that was running, and the innermost line outside PyTorch itself."""

    path: str
    kind: str
    line: Line | None

    def refusal(self, what: str, way_out: str) -> ValueError:
        module = f"{self.path} ({self.kind})" if self.path else self.kind
        return ValueError(f"The module {module} {what}{f', at {self.line}' if self.line else ''}. {way_out}")


def origin_in(frames: Iterable[tuple[FrameType, int]], modules: Mapping[int, CallOrigin]) -> CallOrigin:
    """From a stack, innermost frame first. `modules` has each module by its id, and the whole model first."""
    line, module = None, None
    for frame, number in frames:
        code = frame.f_code
        if line is None and is_users(frame):
            line = Line(code.co_filename, number, code.co_name)
        if module is None and code.co_varnames[:1] == ("self",):
            module = modules.get(id(frame.f_locals.get("self")))
        if line and module:
            break
    return (module or next(iter(modules.values())))._replace(line=line)


@cache
def _caller_at(line: Line) -> Callable[[Callable[[], Result]], Result]:
    code = (lambda function: function()).__code__.replace(co_name=line.function, co_qualname=line.function)
    return FunctionType(code.replace(co_filename=line.file, co_firstlineno=line.number), {})
