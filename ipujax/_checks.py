"""Checks of arguments, so that every option fails in the same words."""

from collections.abc import Collection, Iterable
from numbers import Integral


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
