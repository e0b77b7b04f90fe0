"""Tells a file's format, and reads it a passage or a record at a time."""

import json
import re
from collections.abc import Iterator
from enum import Enum, auto
from itertools import groupby, islice
from pathlib import Path

from experiments._common import needing
from experiments._data.files import COMPRESSIONS, first_bytes, kind_of, lines, pieces
from experiments._data.records import Example, Passage, example_in
from experiments._data.tables import table_records
from ipujax.data import DataError

Records = Iterator[tuple[str, object]]  # each after its place in the file


class Format(Enum):
    TEXT = auto()
    JSON = auto()
    TABLE = auto()
    PARQUET = auto()


SUFFIXES = {
    **dict.fromkeys(("", ".txt", ".text", ".md", ".rst"), Format.TEXT),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), Format.JSON),
    **dict.fromkeys((".csv", ".tsv"), Format.TABLE),
    ".parquet": Format.PARQUET,
}
_OTHER_FORMATS = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a zip file or a document. Unpack it, or save it as text or CSV",
    (b"ARROW1", b"\xff\xff\xff\xff"): "an Arrow file. Write the data set with its to_parquet or to_json",
    (b"%PDF-",): "a PDF file. Save its text as a text file",
}


def format_of(path: Path, text_column: str | None, texts: str | None) -> Format:
    """By the name. Where that suggests plain text, the options or the first characters may say otherwise."""
    start = first_bytes(path, 8)
    for marks, remedy in _OTHER_FORMATS.items():
        if start.startswith(marks):
            raise DataError(f"{path} is {remedy}.")
    if start.startswith(b"PAR1\x15"):
        return Format.PARQUET
    if (named := SUFFIXES.get(kind_of(path), Format.TEXT)) is not Format.TEXT or texts is not None:
        return named
    if re.match(r"""(\[\s*)?\{\s*["']""", _beginning(path)):
        return Format.JSON
    return Format.TEXT if text_column is None else Format.TABLE


def examples_in(path: Path, form: Format, text_column: str | None, texts: str | None) -> Iterator[Example]:
    if form is Format.TEXT:
        return (Passage(text) for text in _passages(path, texts) if text.strip())
    if form is Format.TABLE:
        records = table_records(path, text_column)
    else:
        records = _json_records(path) if form is Format.JSON else _parquet_records(path)
    return (example_in(record, where, text_column) for where, record in records)


def _passages(path: Path, texts: str | None) -> Iterator[str]:
    if texts == "files":
        return iter(["".join(pieces(path)).strip("\n")])
    parts = ("".join(own) for _, own in groupby(lines(path), str.isspace)) if texts == "paragraphs" else lines(path)
    return (part.removesuffix("\n") for part in parts)


def _beginning(path: Path) -> str:
    return "".join(islice(filter(str.strip, pieces(path)), 3)).lstrip()


def _json_records(path: Path) -> Records:
    """JSONL is often named .json, and the reverse."""
    first = _beginning(path).partition("\n")[0].strip()
    goes_on = first.startswith("[") or first == "{" or (kind_of(path) == ".json" and not first.endswith("}"))
    return _json_values(path, "item" if first.startswith("[") else "") if goes_on and first else _json_lines(path)


def _json_lines(path: Path) -> Records:
    for number, line in enumerate(lines(path), 1):
        try:
            if line.strip():
                yield f"{path}, line {number}", json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else str(error)
            raise _not_json(path, number, cause) from error


def _json_values(path: Path, prefix: str) -> Records:
    """The items of a list, or values that follow each other. The parser is fed by lines, so that the line is known."""
    with needing("finetune", "Reading a JSON file that has no record on each line"):
        import ijson

    found = ijson.sendable_list()
    parser, line, count = ijson.items_coro(found, prefix, multiple_values=not prefix, use_float=True), 1, 0
    try:
        for piece in pieces(path):
            if piece:
                parser.send(piece.encode())
            for record in found:
                yield f"{path}, line {line}, where record {(count := count + 1)} ends", record
            found.clear()
            line += piece.endswith("\n")
        parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        raise _not_json(path, line, str(error).splitlines()[0].strip()) from error


def _not_json(path: Path, line: int, cause: str) -> DataError:
    as_text = "" if SUFFIXES.get(kind_of(path)) is Format.JSON else " If the file is plain text, give --texts lines."
    return DataError(f"{path}, line {line}: this is not valid JSON ({cause}). Mend or delete the record.{as_text}")


def _parquet_records(path: Path) -> Records:
    with needing("finetune", "Reading Parquet"):
        import pyarrow.parquet

    if path.suffix.lower() in COMPRESSIONS:
        raise DataError(f"{path} is compressed as a whole, so it cannot be read a part at a time. Unpack it.")
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            records = (record for batch in file.iter_batches(256, use_threads=False) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield f"{path}, record {number}", {name: _without_nulls(value) for name, value in record.items()}
    except (pyarrow.ArrowException, OSError) as error:
        raise DataError(f"{path} is cut off, damaged or no Parquet file ({error}). Fetch it again.") from error


def _without_nulls(value: object) -> object:
    """Parquet gives each object of a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
