"""The lines of a text file, in whichever encoding a spreadsheet or an editor saved it."""

import codecs
import io
import re
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from ._errors import DataError
from ._files import open_data

MAX_ROW_CHARACTERS = 1_000_000

_SAVE = "Save it as CSV in UTF-8."
_UNDECODED = re.compile("[\udc80-\udcff]")
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def read_lines(path: Path) -> Generator[str, None, None]:
    """Yields decoded lines, with every kind of line end as a line feed and no byte-order marks."""
    with open_data(path) as file:
        start = file.read(512)
        file.seek(0)
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise DataError(f"{path} is a workbook or a zip file. Unpack it, or save the sheet as CSV.")
        wide = _wide_encoding(start)
        with io.TextIOWrapper(file, wide or "utf-8", "strict" if wide else "surrogateescape") as text:
            lines = _checked(path, text)
            for line in lines if wide else _utf8_or_windows(path, lines):
                # Files that were joined end to end have marks in the middle too.
                yield line.lstrip("\ufeff")


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero half of each Latin letter.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) // 4 > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _checked(path: Path, text: io.TextIOWrapper) -> Iterator[str]:
    number = 0
    try:
        while line := text.readline(MAX_ROW_CHARACTERS + 1):
            number += 1
            if "\0" in line:
                raise DataError(f"{path}, line {number}: a zero byte shows that this is not text. {_SAVE}")
            if len(line) > MAX_ROW_CHARACTERS:
                raise DataError(
                    f"{path}, line {number}: the line is over the limit of {MAX_ROW_CHARACTERS:,} "
                    "characters. Put each text on a row of its own, and shorten the longest."
                )
            yield line
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path}, line {number + 1} or later: the {text.encoding} text is cut off or damaged. {_SAVE}"
        ) from error


def _utf8_or_windows(path: Path, lines: Iterable[str]) -> Iterator[str]:
    first_line: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        if line.isascii():
            pass
        elif not _UNDECODED.search(line):
            first_line.setdefault("UTF-8", number)
        else:
            first_line.setdefault("other", number)
            if line.startswith("\ufeff"):
                first_line.setdefault("UTF-8", number)
            try:
                line = line.encode("utf-8", "surrogateescape").decode("cp1252")
            except UnicodeDecodeError as error:
                raise DataError(
                    f"{path}, line {number}: the text is neither UTF-8 nor Windows-1252. {_SAVE}"
                ) from error
        if len(first_line) == 2:
            raise DataError(
                f"{path}, line {first_line['other']}: the text is not UTF-8, though line "
                f"{first_line['UTF-8']} is, so the encoding is ambiguous. {_SAVE}"
            )
        yield line
