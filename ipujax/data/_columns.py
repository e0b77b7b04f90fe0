"""Works out a table's delimiter, header and columns from its first lines, and what its labels mean."""

import contextlib
import csv
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ._errors import DataError

HEADER_LINES = 50
DELIMITERS = ",;\t|"
TEXT_HEADERS = ("text", "review", "review text", "sentence", "comment", "content", "body")
LABEL_HEADERS = ("label", "sentiment", "polarity", "class", "target")
LABEL_ADVICE = "Use 0/1, -1/1, neg/pos, negative/positive, false/true or no/yes."

_LABEL_WORDS = {"neg": 0, "negative": 0, "false": 0, "no": 0, "pos": 1, "positive": 1, "true": 1, "yes": 1}
# 1, 1.0, 1,00 and 1.000e+00, but not 1,000, which may be a thousand.
_LABEL_NUMBER = re.compile(r"([+-]?[01])(?:[.,]00?|(?:[.,]0+)?e[+-]?0+)?")


class Columns(NamedTuple):
    """How to read a table."""

    delimiter: str
    text: int
    label: int
    width: int
    header: list[str] | None
    skipped_lines: int  # Titles and the header.


def label_value(cell: str) -> int | None:
    """Returns -1, 0 or 1, or None if the cell is no label."""
    cell = unicodedata.normalize("NFKC", cell).strip().casefold()
    number = _LABEL_NUMBER.fullmatch(cell)
    return int(number[1]) if number else _LABEL_WORDS.get(cell)


def trimmed(cells: list[str]) -> list[str]:
    """Drops the spaces around cells, and the empty cells with which spreadsheets fill a row."""
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def find_columns(path: Path, head: list[str], text_column: str | None, label_column: str | None) -> Columns:
    """Finds the header in `head`, the file's first lines; or two columns that need none."""
    if text_column is not None and label_column is not None and _key(text_column) == _key(label_column):
        raise DataError(f"The text column and the label column are both {text_column!r}. Name two columns.")
    rows = sorted((row for d in DELIMITERS for row in _rows(head, d)), key=lambda row: row.line)
    if not any(line.strip(DELIMITERS + " \n") for line in head):
        raise DataError(f"{path} has no rows in its first {HEADER_LINES} lines. Give it texts and labels.")
    for row in rows:
        texts = _matches(row.cells, text_column, TEXT_HEADERS, taken=label_column)
        labels = _matches(row.cells, label_column, LABEL_HEADERS, taken=text_column)
        if texts and labels:
            text, label = _only(path, row, texts, "text"), _only(path, row, labels, "label")
            columns = Columns(row.delimiter, text, label, len(row.cells), row.cells, row.last_line)
            _check_titles(path, [above for above in rows if above.line < row.line], columns)
            return columns
    if text_column is None and label_column is None and (headless := _without_header(path, rows)):
        return headless
    raise _no_header(path, rows, text_column, label_column)


class _Row(NamedTuple):
    line: int
    last_line: int
    delimiter: str
    cells: list[str]


def _rows(head: list[str], delimiter: str) -> Iterator[_Row]:
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    line = 1
    # With the wrong delimiter an error means nothing; with the right one the full read reports it.
    with contextlib.suppress(csv.Error):
        for cells in reader:
            if any(cell.strip(DELIMITERS + " ") for cell in cells):
                yield _Row(line, reader.line_num, delimiter, trimmed(cells))
            line = reader.line_num + 1


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _matches(cells: list[str], chosen: str | None, known: tuple[str, ...], *, taken: str | None) -> list[int]:
    if chosen is not None:
        exact = [index for index, cell in enumerate(cells) if cell == chosen]
        return exact or [index for index, cell in enumerate(cells) if _key(cell) == _key(chosen)]
    keys = {_key(name) + plural for name in known for plural in ("", "s")} - {_key(taken or "")}
    return [index for index, cell in enumerate(cells) if _key(cell) in keys]


def _only(path: Path, row: _Row, candidates: list[int], role: str) -> int:
    if len(candidates) > 1:
        names = " and ".join(repr(row.cells[index]) for index in candidates)
        raise DataError(
            f"{path}, line {row.line}: the columns {names} could each hold the {role}. "
            f"Rename one, or choose with {role}_column."
        )
    return candidates[0]


def _check_titles(path: Path, above: list[_Row], columns: Columns) -> None:
    for row in above:
        fits = row.delimiter == columns.delimiter and len(row.cells) == columns.width
        if fits and label_value(row.cells[columns.label]) is not None:
            raise DataError(
                f"{path}, line {row.line}: this looks like data, but the header is below it, on line "
                f"{columns.skipped_lines}. Move the header to the top, or delete this line."
            )


def _without_header(path: Path, rows: list[_Row]) -> Columns | None:
    readings = []
    for row in rows:
        is_label = [label_value(cell) is not None for cell in row.cells]
        if row.line == rows[0].line and sorted(is_label) == [False, True]:
            readings.append(Columns(row.delimiter, is_label.index(False), is_label.index(True), 2, None, 0))
    if len(readings) > 1:
        raise DataError(
            f"{path}, line {rows[0].line}: the delimiter could be "
            f"{' or '.join(repr(reading.delimiter) for reading in readings)}. Add a header row."
        )
    return readings[0] if readings else None


def _no_header(path: Path, rows: list[_Row], text_column: str | None, label_column: str | None) -> DataError:
    text = "/".join(TEXT_HEADERS) if text_column is None else repr(text_column)
    label = "/".join(LABEL_HEADERS) if label_column is None else repr(label_column)
    seen = ""
    if row := next((row for row in rows if len(row.cells) > 1), rows[0] if rows else None):
        seen = f" Line {row.line} has {', '.join(f'{cell[:40]!r}' for cell in row.cells[:12])}."
    return DataError(
        f"{path} has no header with a text column ({text}) and a label column ({label}) in its first "
        f"{HEADER_LINES} lines.{seen} Add such a header, or name the file's own columns with text_column "
        "and label_column. Separate columns with commas, semicolons, tabs or bars."
    )
