"""The error for bad data, and the check shared by whole-number options."""

from numbers import Integral


class DataError(ValueError):
    """Data is missing, damaged or ambiguous.

    The message gives the cause and the way out, so a program can print it without a traceback.

    Example:
        >>> try:
        ...     ipujax.data.imdb_reviews("missing.csv")
        ... except ipujax.data.DataError as error:
        ...     print("missing.csv" in str(error))
        True
    """


def whole_number(name: str, value: object, *, least: int) -> int:
    """Returns `value` as a Python int, or raises an error naming the option."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, but got {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, but got {value}.")
    return int(value)
