"""The lines of a text file, in whichever encoding a spreadsheet or an editor saved it."""

import io
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import charset_normalizer

from ._errors import DataError
from ._files import MAX_TOTAL_BYTES, open_data, too_large

MAX_ROW_CHARACTERS = 1_000_000

# In order of preference. "utf_16" and "utf_32" need a byte-order mark.
_UNMARKED = ["utf_16_le", "utf_16_be"]
_ENCODINGS = ["utf_32", "utf_16", *_UNMARKED, "utf_8", "cp1252"]

_SAVE = "Save it as CSV in UTF-8."
_UNDECODED = re.compile("[\udc80-\udcff]")
# UTF-8 that is read as Windows-1252 shows as an accented letter followed by symbols: "Ã©" for "é".
_SYMBOLS = bytes(range(0x80, 0xC0)).decode("cp1252", "ignore")
_GARBLED = re.compile(f"[Â-ß][{_SYMBOLS}]|[à-ð][{_SYMBOLS}]{{2,3}}")


class Lines:
    """A file's decoded lines, with every kind of line end as a line feed and no byte-order marks.

    The file is read once, and each iteration starts at its first line.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._content = _read(path)
        self._encoding = _encoding(self._content)

    def __iter__(self) -> Iterator[str]:
        # With no encoding that fits, the file is read only to find the line to report.
        text = io.TextIOWrapper(io.BytesIO(self._content), self._encoding or "utf_8", "surrogateescape")
        lines = _checked(self.path, text)
        for line in _unmixed(self.path, lines) if self._encoding == "cp1252" else lines:
            # Files that were joined end to end have marks in the middle too.
            yield line.lstrip("\ufeff")


def _read(path: Path) -> bytes:
    with open_data(path) as file:
        if file.read(4) in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            raise DataError(f"{path} is a workbook or a zip file. Unpack it, or save the sheet as CSV.")
        # Seeking measures a gzipped file without holding its content.
        file.seek(MAX_TOTAL_BYTES)
        if file.read(1):
            raise too_large(path)
        file.seek(0)
        return file.read()


def _encoding(content: bytes) -> str | None:
    # The library's own ranking takes a short file, or one full of symbols, for the wrong encoding.
    # An infinite threshold stops it from leaving out an encoding for how odd the text looks.
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    readings = [reading for match in matches for reading in (match, *match.submatch)]
    # Nearly any even number of bytes decodes as UTF-16, but only real UTF-16 then has line ends.
    fitting = [r.encoding for r in readings if r.encoding not in _UNMARKED or "\n" in str(r) or "\r" in str(r)]
    return min(fitting, key=_ENCODINGS.index, default=None)


def _checked(path: Path, text: io.TextIOWrapper) -> Iterator[str]:
    number = 0
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if "\0" in line:
            raise DataError(
                f"{path}, line {number}: a zero byte shows that this is not text, or that it is "
                f"UTF-16 or UTF-32 text that is cut off or damaged. {_SAVE}"
            )
        if not line.isascii() and _UNDECODED.search(line):
            raise DataError(
                f"{path}, line {number}: the text is neither UTF-8 nor Windows-1252, or the file mixes them. {_SAVE}"
            )
        if len(line) > MAX_ROW_CHARACTERS:
            raise DataError(
                f"{path}, line {number}: the line is over the limit of {MAX_ROW_CHARACTERS:,} "
                "characters. Put each text on a row of its own, and shorten the longest."
            )
        yield line


def _unmixed(path: Path, lines: Iterable[str]) -> Iterator[str]:
    """Refuses Windows-1252 text with garbled lines: one stray byte makes a whole UTF-8 file read so."""
    garbled = other = 0
    for number, line in enumerate(lines, 1):
        if not line.isascii():
            all_garbled = _GARBLED.sub("", line).isascii()
            if all_garbled or line.startswith("ï»¿"):  # A garbled byte-order mark.
                garbled = garbled or number
            if not all_garbled:
                other = other or number
        if garbled and other:
            raise DataError(
                f"{path}, line {other}: the text is not UTF-8, though line {garbled} is, "
                f"so the encoding is ambiguous. {_SAVE}"
            )
        yield line
