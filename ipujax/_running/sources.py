"""Tells a source of batches from one batch."""

from collections.abc import Iterable, Mapping


def is_one_batch(data: object) -> bool:
    """A list is always taken for batches, and so is a tuple with no array directly in it."""
    parts = data if isinstance(data, tuple) else [data]
    return isinstance(data, Mapping) or any(hasattr(part, "shape") for part in parts)


def check_source(data: object, name: str) -> None:
    if is_one_batch(data) or isinstance(data, str) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise TypeError(
            f"{name} must be an iterable of batches, but is a {type(data).__name__}. Wrap arrays in "
            "ipujax.data.Batches(arrays, batch_size), or put ready batches in a list."
        )
