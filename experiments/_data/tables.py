"""The records of a CSV or TSV file."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from experiments._data.files import kind_of, lines
from experiments._data.records import FORMS, key_of
from ipujax.data import DataError

HEADER_LINES = 50
DELIMITERS = ",;\t|"
MAX_FIELD_CHARACTERS = 10_000_000  # so that a quote that is left open does not take the whole file into memory
_QUOTE_ADVICE = 'Put the whole text in quotes, and write a quote inside it as "".'
_NO_DELIMITER = "\0"  # which no text has


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    has_spaces: bool  # after each delimiter. Otherwise a space there belongs to the text


def find_header(path: Path, text_column: str | None) -> Header | None:
    """The first line that names the columns of a record. Only titles, which have fewer cells, may be above it."""
    forms = FORMS if text_column is None else [(key_of(text_column),)]
    head = list(islice(lines(path), HEADER_LINES))
    for number, line in enumerate(head, 1):
        if line.startswith("```"):
            raise DataError(f"{path}, line {number}: the table is in a Markdown fence. Delete the lines with ```.")
        for delimiter in DELIMITERS:
            names = _names_in(line, delimiter)
            if not any(set(form) <= set(names) for form in forms):
                continue
            fullest_above = max(
                (sum(map(bool, _names_in(above, delimiter))) for above in head[: number - 1]), default=0
            )
            if len(names) == 1 or fullest_above < max(sum(map(bool, names)), 2):
                return Header(number, names, delimiter if len(names) > 1 else _NO_DELIMITER, f"{delimiter} " in line)
    return None


def _names_in(line: str, delimiter: str) -> list[str]:
    return list(map(key_of, next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])))


def table_records(path: Path, text_column: str | None) -> Iterator[tuple[str, object]]:
    if (header := find_header(path, text_column)) is None:
        first = next(filter(str.strip, lines(path)), "").strip()
        wanted = "text, messages, prompt and completion, or instruction and output"
        raise DataError(
            f"{path}, line 1: no header names {wanted if text_column is None else repr(text_column)}. The file begins "
            f"{first[:80]!r}. Name the column to train on with --text-column. If there is no header, add one."
        )
    used = {name for form in FORMS for name in form} if text_column is None else {key_of(text_column)}
    if twice := [name for name in used if header.names.count(name) > 1]:
        raise DataError(f"{path}, line {header.line}: two columns are named {twice[0]!r}. Rename one.")
    is_tsv = header.delimiter == "\t" or kind_of(path) == ".tsv"
    for line, cells in _rows(path, header, quoted=not is_tsv or _has_valid_quotes(path, header)):
        if not "".join(cells).strip() or list(map(key_of, cells)) == header.names:  # joined files repeat it
            continue
        parts = "\t".join(cells).split("\n") if header.delimiter == "\t" else []
        if len(parts) > 1 and all(part.count("\t") + 1 == len(header.names) for part in parts):
            raise DataError(
                f"{path}, line {line}: the next lines could be rows, or a part of a quoted text. Save the table as CSV."
            )
        if len(cells) < max(i for i, name in enumerate(header.names, 1) if name) or any(cells[len(header.names) :]):
            raise DataError(
                f"{path}, line {line}: the row has {len(cells)} field(s), but the header has {len(header.names)}. Put "
                f"a text that holds {header.delimiter!r} or a line break in quotes, and give each row every field."
            )
        yield f"{path}, line {line}", dict(zip(header.names, cells, strict=False))


def _has_valid_quotes(path: Path, header: Header) -> bool:
    """Many programs write TSV with no quoting at all, and then a quote is a part of the text."""
    with suppress(DataError):
        return all(True for _ in _rows(path, header, quoted=True))
    return False


def _rows(path: Path, header: Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Each with the line on which it starts."""
    reader = csv.reader(
        islice(lines(path), header.line, None),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=header.has_spaces,
        strict=True,
    )
    line, earlier_limit = header.line + 1, csv.field_size_limit(MAX_FIELD_CHARACTERS)
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"{path}, line {line}: a quote closes too early, or not within {MAX_FIELD_CHARACTERS:,} characters. "
            + _QUOTE_ADVICE
        ) from error
    finally:
        csv.field_size_limit(earlier_limit)
