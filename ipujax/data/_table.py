"""Reads labelled texts from a CSV or TSV file as people save it."""

import contextlib
import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

from ._columns import HEADER_LINES, LABEL_ADVICE, Columns, find_columns, label_value, trimmed
from ._errors import DataError
from ._text import MAX_ROW_CHARACTERS, Lines

# Below the csv module's default limit, which belongs to the whole process and so is left alone.
MAX_FIELD_CHARACTERS = 100_000

_QUOTE_ADVICE = 'Put the whole text in quotes, and write a quote inside it as "".'


class _QuoteError(DataError):
    """The file breaks the quoting rules of CSV."""


def read_table(path: Path, text_column: str | None, label_column: str | None) -> list[tuple[str, int]]:
    """Returns `(text, 0 or 1)` for each row, in the file's order."""
    lines = Lines(path)
    columns = find_columns(path, list(itertools.islice(lines, HEADER_LINES)), text_column, label_column)
    try:
        return _read(lines, columns, quoted=True)
    except _QuoteError:
        # Many programs write TSV with no quoting at all, so a quote there may be part of the text.
        if columns.delimiter == "\t":
            with contextlib.suppress(DataError):
                return _read(lines, columns, quoted=False)
        raise


def _read(lines: Lines, columns: Columns, *, quoted: bool) -> list[tuple[str, int]]:
    path = lines.path
    examples = []
    first_line: dict[int, int] = {}
    for line, cells in _rows(lines, columns, quoted=quoted):
        if not cells or cells == columns.header:  # Files that were joined end to end repeat the header.
            continue
        text, value = _example(f"{path}, line {line}", cells, columns)
        first_line.setdefault(value, line)
        if 0 in first_line and -1 in first_line:
            raise DataError(
                f"{path}, line {line}: the label -1 (line {first_line[-1]}) and the label 0 (line "
                f"{first_line[0]}) both occur, so one may mean neutral or unlabelled. Keep to two classes."
            )
        examples.append((text, max(value, 0)))
    if not examples:
        raise DataError(f"{path} has a header but no rows. Add texts and labels below it.")
    return examples


def _example(where: str, cells: list[str], columns: Columns) -> tuple[str, int]:
    if len(cells) > columns.width:
        raise DataError(
            f"{where}: the row has {len(cells)} fields but the table has {columns.width} columns. "
            f"Put a text that holds {columns.delimiter!r} in quotes, and give every column a header."
        )
    cells = cells + [""] * (columns.width - len(cells))
    text, label = cells[columns.text], cells[columns.label]
    if not label:
        raise DataError(
            f"{where}: the row has no label. Add one or delete the row. "
            "If a text runs over several lines, put it in quotes."
        )
    value = label_value(label)
    if value is None:
        raise DataError(f"{where}: {label[:40]!r} is not a label. {LABEL_ADVICE}")
    if not text:
        raise DataError(f"{where}: the row has a label but no text. Add the text or delete the row.")
    return text, value


def _rows(lines: Lines, columns: Columns, *, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Yields each row below the header, with the line on which it starts."""
    path = lines.path
    line, size = columns.skipped_lines + 1, 0

    def too_long(what: str, limit: int) -> _QuoteError:
        return _QuoteError(
            f"{path}, line {line}: {what} is over the limit of {limit:,} characters. "
            "Shorten it, or close the quote that was left open."
        )

    def counted() -> Iterator[str]:
        nonlocal size
        for text in itertools.islice(lines, columns.skipped_lines, None):
            size += len(text)
            if size > MAX_ROW_CHARACTERS:
                raise too_long("the row", MAX_ROW_CHARACTERS)
            yield text

    reader = csv.reader(
        counted(),
        delimiter=columns.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    try:
        for cells in reader:
            if any(len(cell) > MAX_FIELD_CHARACTERS for cell in cells):
                raise too_long("a field", MAX_FIELD_CHARACTERS)
            yield line, trimmed(cells)
            line, size = columns.skipped_lines + reader.line_num + 1, 0
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long("a field", min(MAX_FIELD_CHARACTERS, csv.field_size_limit())) from error
        cause = "is never closed" if "end of data" in str(error) else "closes before its field ends"
        raise _QuoteError(f"{path}, line {line}: a quote {cause}. {_QUOTE_ADVICE}") from error
