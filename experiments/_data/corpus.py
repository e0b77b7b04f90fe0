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
_NO_DATA = re.compile(r"readme|licen[sc]e|dataset_(infos?|dict)", re.IGNORECASE)


def add_data_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=user_path, help="text, JSON, JSONL, CSV or Parquet, or a folder of them; default: film reviews")
    add("--text-column", metavar="NAME", help="the field of each record that holds its text or its messages")
    add("--texts", choices=("lines", "paragraphs", "files"), help="what one text of a text file is; default: lines")


class Corpus:
    """The files that a path stands for. Each iteration reads their examples, in order.

    Attributes:
        options: Those of --text-column and --texts that have an effect on these files.
    """

    def __init__(self, path: Path | None, text_column: str | None = None, texts: str | None = None) -> None:
        self._path, self._text_column, self._texts = path, text_column, texts
        self._formats: dict[Path, Format] = {}
        if path is not None and not path.exists():
            raise DataError(f"{path} does not exist. Check the path.")
        if path is not None and not path.is_dir() and not path.is_file():
            self._path = path = self._copy_of_pipe(path)
        if path is not None and not _holds_reviews(path):
            files = _files_in(path) if path.is_dir() else [path]
            self._formats = {file: format_of(file, text_column, texts) for file in files}
        self.options = {"--texts" if form is Format.TEXT else "--text-column" for form in self._formats.values()}

    def _copy_of_pipe(self, pipe: Path) -> Path:
        """A file is opened more than once."""
        self._folder = tempfile.TemporaryDirectory()
        with pipe.open("rb") as source, (copy := Path(self._folder.name, pipe.name)).open("wb") as target:
            shutil.copyfileobj(source, target)
        return copy

    def __iter__(self) -> Iterator[Example]:
        if (reviews := self._reviews()) is not None:
            return map(Passage, reviews)
        return self._examples()

    def in_the_files_order(self) -> Iterator[Example]:
        """Reviews are shuffled, and a fifth of those in a table is left out. This avoids both where it can."""
        is_plain_table = self._path in self._formats and find_header(self._path, None)
        return self._examples() if is_plain_table else iter(self)

    def _examples(self) -> Iterator[Example]:
        for file, form in self._formats.items():
            yield from examples_in(file, form, self._text_column, self._texts)

    def _reviews(self) -> list[str] | None:
        """The training texts, if this is what experiments.imdb reads."""
        path = self._path
        if path is None or not self._formats:
            return imdb_reviews(path)[0].texts
        is_table = kind_of(path) in (".csv", ".tsv") or (kind_of(path), path.suffix.lower()) == ("", ".gz")
        if is_table and path.is_file() and self._text_column is None and self._texts is None:
            header = find_header(path, None)
            if self._formats[path] is not Format.JSON and (header is None or _LABELS.intersection(header.names)):
                with suppress(DataError):
                    texts = imdb_reviews(path)[0].texts
                    print(f"{path} is read as labelled reviews, less a fifth. For all its rows, give --text-column.")
                    return texts
        return None


def open_corpora(args: argparse.Namespace, *paths: Path | None) -> list[Corpus]:
    corpora = [Corpus(path, args.text_column, args.texts) for path in paths]
    for option, value, needs in (
        ("--text-column", args.text_column, "JSON, CSV or Parquet"),
        ("--texts", args.texts, "plain text"),
    ):
        if value is not None and not any(option in corpus.options for corpus in corpora):
            raise ValueError(f"{option} has no effect, since --data has no file of {needs}. Leave it out.")
    return corpora


def _holds_reviews(path: Path) -> bool:
    if path.is_dir():
        return any(
            (path / name).exists() for name in ("train/pos", "aclImdb", "aclImdb_v1.tar.gz", "imdb-train.csv.gz")
        )
    if is_archive := first_bytes(path, 512)[257:263] in (b"ustar\0", b"ustar "):
        try:
            imdb_reviews(path)
        except DataError as error:
            raise DataError(f"{error} If it is an archive of other files, unpack it and give the folder.") from error
    return is_archive


def _files_in(folder: Path) -> list[Path]:
    """At any depth, by name. Hidden files are no data: macOS writes a "._" twin of every file."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    files = sorted(file for file in found if kind_of(file) in SUFFIXES and not _NO_DATA.fullmatch(file.stem))
    if not files:
        kinds = ", ".join(filter(None, SUFFIXES))
        raise DataError(f"{folder} has no file of data. Those end in {kinds}. Give another file by its own path.")
    if others := sorted(set(found) - set(files)):
        print(f"Passed over {len(others):,} file(s) in {folder} that are not named as data, such as {others[0].name}.")
    words = {word: file for file in files for word in re.findall("[a-z]+", str(file.relative_to(folder)).lower())}
    if "train" in words and (held := sorted(words.keys() & {"test", "validation", "valid", "val", "dev", "eval"})):
        raise DataError(
            f"{folder} has {words[held[0]]} as well as {words['train']}, and would train on both. Give --data a file "
            "or a folder with only what is to be trained on."
        )
    return files
