"""The text of a file, in whichever encoding a spreadsheet or an editor saved it."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from ._errors import DataError
from ._files import MAX_TOTAL_BYTES, PathLike, existing_path, open_data, too_large

# In order of preference. "utf_32" and "utf_16" need a byte-order mark.
_UNMARKED = ["utf_16_le", "utf_16_be"]
_ENCODINGS = ["utf_32", "utf_16", *_UNMARKED, "utf_8", "cp1252"]
_SAVE = "Save it as UTF-8."
MAX_ROW_CHARACTERS = 1_000_000


def read_text(path: PathLike, *, replace_stray_bytes: bool = False) -> str:
    """Returns a file's text, with every kind of line end as a line feed and no byte-order marks.

    The file may be gzipped, and may be in UTF-8, UTF-16, Windows-1252, or UTF-32 with a byte-order mark.

    Args:
        replace_stray_bytes: Reads UTF-8 that is cut off or has stray bytes, with U+FFFD in their place.

    Raises:
        DataError: It is not text, mixes encodings, or holds over 500,000,000 bytes.

    Example:
        >>> size = Path("notes.txt").write_text("Café", encoding="utf-16")
        >>> ipujax.data.read_text("notes.txt")
        'Café'
    """
    path = existing_path(path)
    content = _read_bytes(path)
    # With a finite threshold, the library takes many a short file for the wrong encoding by how odd it looks.
    found = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    readings = {reading.encoding: str(reading) for match in found for reading in (match, *match.submatch)}
    # Nearly any even number of bytes decodes as UTF-16, but only real UTF-16 then has line ends.
    fitting = [name for name, text in readings.items() if name not in _UNMARKED or "\n" in text or "\r" in text]
    encoding = min(fitting, key=_ENCODINGS.index, default="")
    text = readings[encoding] if encoding else content.decode("utf-8", "replace")
    if encoding in ("", "cp1252") and "\0" not in text and (fault := _mixture(content, is_cp1252=bool(encoding))):
        if not replace_stray_bytes:
            raise DataError(f"{path}, {fault}. {_SAVE}")
        text = content.decode("utf-8", "replace")
    # Files that were joined end to end have marks in the middle too.
    text = re.sub("\n\ufeff+", "\n", text.replace("\r\n", "\n").replace("\r", "\n")).lstrip("\ufeff")
    if (zero := text.find("\0")) >= 0:
        line = text.count("\n", 0, zero) + 1
        raise DataError(
            f"{path}, line {line}: a zero byte shows that this is not text, or that it is UTF-16 or UTF-32 text that "
            f"is cut off or damaged. {_SAVE}"
        )
    return text


def _read_bytes(path: Path) -> bytes:
    with open_data(path) as file:
        if path.is_file():  # seeking measures even a gzipped file without holding its content
            file.seek(MAX_TOTAL_BYTES)
            if file.read(1):
                raise too_large(path)
            file.seek(0)
        content = file.read() if path.is_file() else file.read(MAX_TOTAL_BYTES + 1)
    if len(content) > MAX_TOTAL_BYTES:
        raise too_large(path)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise DataError(f"{path} is a workbook or a zip file. Unpack it, or save the sheet as CSV.")
    return content


def _mixture(content: bytes, is_cp1252: bool) -> str | None:
    """What is wrong with text that is not UTF-8, if anything: one stray byte makes UTF-8 decode as Windows-1252."""
    utf8 = other = 0
    for number, line in enumerate(content.splitlines(), 1):
        valid = line.decode("utf-8", "ignore")
        if valid.encode() != line:
            other = other or number
        if not valid.isascii() and (valid.encode() == line or valid.startswith("\ufeff")):
            utf8 = utf8 or number
    if utf8:
        return f"line {other}: the text is not UTF-8, though line {utf8} is, so the encoding is ambiguous"
    return None if is_cp1252 else f"line {other}: the text is neither UTF-8 nor Windows-1252"


class Lines:
    """The file is read once, and each iteration starts at its first line."""

    def __init__(self, path: Path) -> None:
        self.path, self._text = path, read_text(path)

    def __iter__(self) -> Iterator[str]:
        for number, line in enumerate(re.finditer(".*\n|.+", self._text), 1):
            if line.end() - line.start() > MAX_ROW_CHARACTERS:
                raise DataError(
                    f"{self.path}, line {number}: the line is over the limit of {MAX_ROW_CHARACTERS:,} "
                    "characters. Put each text on a row of its own, and shorten the longest."
                )
            yield line.group()
