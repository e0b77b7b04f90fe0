"""Checks of arguments, so that every option fails in the same words."""

import os
import re
from collections.abc import Collection, Iterable
from numbers import Integral
from pathlib import Path

MOST_DEVICES = 4096  # also the most stages, and the most processes that the launcher starts
MOST_TASKS = 1_000_000  # a replica's micro-batches times its stages
MOST_READ_AHEAD = 100_000  # batches
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # one slash, as `Path` drops the second; one letter is a drive


def whole_number(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    if maximum is not None and int(value) > maximum:
        raise ValueError(f"{name} is limited to at most {maximum:,}, got {int(value):,}. Use a smaller number.")
    return int(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return value


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Choose from {', '.join(map(repr, choices))}.")
    return value


def some_of(name: str, values: object, choices: Collection[str]) -> tuple[str, ...]:
    """The given choices in their standard order. A lone string is one choice."""
    given = [values] if isinstance(values, str) or not isinstance(values, Iterable) else values
    chosen = {one_of(name, value, choices) for value in given}
    return tuple(choice for choice in choices if choice in chosen)


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def local_path(name: str, path: str | os.PathLike[str]) -> Path:
    """Refuses a URL, which `Path` would take for a local folder named "gs:"."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path, but is a {type(path).__name__}.")
    if is_url(text := os.fspath(path)):
        raise ValueError(
            f"{name} is the URL {text}, but ipujax reads and writes only local files. Mount the storage as a "
            "folder, or use a local one and copy it."
        )
    return Path(os.path.expanduser(text))  # `Path.expanduser` raises for a name such as "~draft"
