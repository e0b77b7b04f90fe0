"""What --data means to the language models: a file, a folder of files, or the reviews."""

import argparse
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from experiments._common import user_path
from experiments._data.files import first_bytes, kind_of
from experiments._data.formats import SUFFIXES, Format, examples_in, format_of
from experiments._data.records import Example, Passage
from experiments._data.tables import find_header
from ipujax.data import DataError, imdb_reviews

_LABELS = {name + plural for name in ("label", "sentiment", "polarity", "class", "target") for plural in ("", "s")}
_NO_DATA = re.compile(r"readme|licen[sc]e|dataset_(info|dict)", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|training|test|testing|val|valid|validation|dev|eval)(?![a-z])")


def add_data_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=user_path, help="text, JSON, JSONL, CSV or Parquet, or a folder of them; default: film reviews")
    add("--text-column", metavar="NAME", help="the field of each record that holds its text or its messages")
    add("--texts", choices=("lines", "paragraphs", "files"), help="what one text of a text file is; default: lines")


class Corpus:
    """The files that a path stands for. Each iteration reads their examples, in order.

    Attributes:
        files: With the format of each. There are none for the reviews' archive, folder or default sources.
    """

    def __init__(self, path: Path | None, text_column: str | None = None, texts: str | None = None) -> None:
        if path is not None and not path.exists():
            raise DataError(f"{path} does not exist. Check the path.")
        if path is not None and not path.is_dir() and not path.is_file():
            path = self._copy_of_pipe(path)
        self._text_column, self._texts = text_column, texts
        self.files: dict[Path, Format] = {}
        if path is None or _holds_reviews(path):
            self._reviews = _training_reviews(path)
            return
        self.files = {file: format_of(file, text_column, texts) for file in _files_in(path)}
        self._reviews = _labelled_reviews(path) if path.is_file() and text_column is None and texts is None else []

    def _copy_of_pipe(self, pipe: Path) -> Path:
        """A file is opened more than once."""
        self._folder = tempfile.TemporaryDirectory()
        with pipe.open("rb") as source, (copy := Path(self._folder.name, pipe.name)).open("wb") as target:
            shutil.copyfileobj(source, target)
        return copy

    def __iter__(self) -> Iterator[Example]:
        return map(Passage, self._reviews) if self._reviews else self._examples()

    def whole(self) -> Iterator[Example]:
        """The same, but a table of reviews that has a `text` column gives all its rows, in order."""
        if self._reviews and any(find_header(file, None) for file in self.files):
            return self._examples()
        return iter(self)

    def _examples(self) -> Iterator[Example]:
        for file, form in self.files.items():
            yield from examples_in(file, form, self._text_column, self._texts)


def open_corpora(args: argparse.Namespace, data: Path | None, validation: Path | None = None) -> list[Corpus]:
    corpora = [Corpus(path, args.text_column, args.texts) for path in (data, *filter(None, [validation]))]
    formats = {form for corpus in corpora for form in corpus.files.values()}
    if args.text_column is not None and not formats - {Format.TEXT}:
        raise ValueError("--text-column has no effect, since --data has no file of JSON, CSV or Parquet. Leave it out.")
    if args.texts is not None and Format.TEXT not in formats:
        raise ValueError("--texts has no effect, since --data has no file of plain text. Leave it out.")
    if data and validation and data.is_dir() and validation.resolve() != data.resolve():
        trained, scored = ({file.resolve() for file in corpus.files} for corpus in corpora)
        if shared := sorted(trained & scored):
            raise ValueError(f"{shared[0]} is in the folder of --data, so it would be trained on too. Move it out.")
    return corpora


def _training_reviews(path: Path | None) -> list[str]:
    try:
        return imdb_reviews(path)[0].texts
    except DataError as error:
        if path is None or path.is_dir():
            raise
        raise DataError(f"{error} If it is an archive of other files, unpack it and give the folder.") from error


def _labelled_reviews(file: Path) -> list[str]:
    """The training texts of a table that experiments.imdb accepts, and none for any other file."""
    is_nameless = file.suffix.lower() == ".gz" and not kind_of(file)
    if not is_nameless and SUFFIXES.get(kind_of(file)) is not Format.TABLE:
        return []
    with suppress(DataError):
        header = find_header(file, None)
        if header is None or _LABELS.intersection(header.names):  # so that no other table is read whole
            texts = imdb_reviews(file)[0].texts
            print(f"{file} has labelled reviews, of which four fifths train. For all its rows, give --text-column.")
            return texts
    return []


def _holds_reviews(path: Path) -> bool:
    if path.is_dir():
        return any(
            (path / name).exists() for name in ("train/pos", "aclImdb", "aclImdb_v1.tar.gz", "imdb-train.csv.gz")
        )
    return first_bytes(path, 512)[257:263] in (b"ustar\0", b"ustar ")


def _files_in(path: Path) -> list[Path]:
    """At any depth, by name. Hidden files are no data: macOS writes a "._" twin of every file."""
    if not path.is_dir():
        return [path]
    found = []
    for parent, folders, names in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    files = sorted(file for file in found if kind_of(file) in SUFFIXES and not _NO_DATA.match(file.name))
    if not files:
        kinds = ", ".join(filter(None, SUFFIXES))
        raise DataError(f"{path} has no file of data. Those end in {kinds}. Give another file by its own path.")
    _refuse_several_splits(path, files)
    others = sorted(set(found) - set(files))
    print(f"Reading {_named(files)} in {path}." + (f" Passed over {_named(others)}." if others else ""))
    return files


def _named(files: list[Path]) -> str:
    return f"{len(files):,} file(s) ({', '.join(file.name for file in files[:8])}{', ...' * (len(files) > 8)})"


def _refuse_several_splits(folder: Path, files: list[Path]) -> None:
    """Their names agree up to the word for the split."""
    named = [(found, file) for file in files if (found := _SPLIT.search(file.relative_to(folder).as_posix().lower()))]
    training = {found.string[: found.start()]: file for found, file in named if found[0].startswith("train")}
    for found, file in named:
        if not found[0].startswith("train") and (other := training.get(found.string[: found.start()])):
            raise DataError(
                f"{folder} has {file} as well as {other}, and would train on both. Give --data a file or a folder "
                "with only what is to be trained on."
            )
