"""Paths that ipujax writes to."""

import os
import re
from pathlib import Path

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # one slash, as `Path` drops the second; one letter is a drive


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
