"""The bytes and the lines of a file, compressed or not, a little at a time."""

import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from xopen import xopen

from ipujax.data import DataError, read_text

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
PIECE = 2**16  # characters
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")


def kind_of(path: Path) -> str:
    """The suffix, such as ".csv" for "Reviews.CSV.gz"."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def first_bytes(path: Path, count: int) -> bytes:
    try:
        with xopen(path, "rb", threads=0) as file:
            return file.read(count)
    except Exception as error:
        raise _unreadable(path, error) from error


def lines(path: Path) -> Iterator[str]:
    """Only a line feed or a carriage return ends a line. Each has its end, as a line feed."""
    parts = []
    for piece in pieces(path):
        parts.append(piece)
        if piece.endswith("\n"):
            yield "".join(parts)
            parts = []
    if parts:
        yield "".join(parts)


def pieces(path: Path) -> Iterator[str]:
    """The lines, with long ones in several pieces. Only UTF-8 is read as it is needed, and other encodings at once."""
    given, line, first_in_utf8 = 0, 1, None
    for piece in _as_utf8(path):
        if _NOT_UTF8.search(piece):
            break
        first_in_utf8 = first_in_utf8 or (None if piece.isascii() else line)
        # Files that were joined end to end have byte-order marks in the middle too.
        yield (piece := piece.lstrip("\ufeff"))
        given, line = given + len(piece), line + piece.endswith("\n")
    else:
        return
    if first_in_utf8 or path.suffix.lower() in COMPRESSIONS[1:]:
        though = f", though line {first_in_utf8} is, so the encoding is ambiguous" if first_in_utf8 else ""
        raise DataError(f"{path}, line {line}: the text is not UTF-8{though}. Save it as UTF-8.")
    yield from iter(partial(io.StringIO(read_text(path)[given:]).readline, PIECE), "")


def _as_utf8(path: Path) -> Iterator[str]:
    try:
        with xopen(path, "rt", encoding="utf-8", errors="surrogateescape", threads=0) as file:
            yield from iter(partial(file.readline, PIECE), "")
    except Exception as error:
        raise _unreadable(path, error) from error


def _unreadable(path: Path, error: Exception) -> DataError:
    """The errors of the decompressors share no base."""
    if isinstance(error, OSError) and error.errno:
        return DataError(f"Could not read {path}: {error.strerror}. Check the path.")
    return DataError(f"{path} is cut off or damaged, or not compressed as its name says ({error}). Fetch it again.")
