"""Finds each callback's record among those of a saved run, whatever their order."""

import zlib
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import PurePath
from types import FunctionType

from ipujax._fit.calls import CallbackRecord

_PLAIN = (bool, int, float, str, PurePath, type(None))


def new_record(callback: object) -> CallbackRecord:
    """Settings are kept as checksums, since one may be a secret."""
    attributes = getattr(callback, "__dict__", {})
    settings = {
        name.lstrip("_"): zlib.crc32(", ".join(parts).encode(errors="backslashreplace"))
        for name, value in attributes.items()
        if (parts := _plain_parts(value))
    }
    subject = getattr(callback, "_subject_of_state", "")
    return CallbackRecord(type(callback).__name__, subject, settings, has_state=hasattr(callback, "get_state"))


def _plain_parts(value: object) -> list[str]:
    """What of it reads the same in every process."""
    parts: Iterable[object] = [value]
    if isinstance(value, FunctionType):
        parts = [value.__qualname__, *value.__code__.co_names, *value.__code__.co_consts]
    elif isinstance(value, dict):
        parts = [*value, *value.values()]
    elif isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, set | frozenset):
        parts = sorted(value, key=repr)
    return [repr(part) for part in parts if isinstance(part, _PLAIN)]


def other_settings(ours: CallbackRecord, saved: CallbackRecord) -> list[str]:
    return [name for name, checksum in ours.settings.items() if saved.settings.get(name, checksum) != checksum]


def match(ours: Sequence[CallbackRecord], saved: Sequence[CallbackRecord]) -> dict[int, int]:
    """Pairs their positions. Within a kind and a subject the most alike go together, and equals keep their order."""
    candidates = [
        (len(other_settings(new, old)), i, j)
        for (i, new), (j, old) in product(enumerate(ours), enumerate(saved))
        if new.kind == old.kind and old.subject in (new.subject, None)
    ]
    pairs: dict[int, int] = {}
    for _, i, j in sorted(candidates):
        if i not in pairs and j not in pairs.values():
            pairs[i] = j
    return pairs


def describe(record: CallbackRecord) -> str:
    return f"{record.kind}({record.subject})" if record.subject else record.kind
