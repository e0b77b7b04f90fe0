"""Reads the aclImdb layout, one review to a file, from an archive or from a folder."""

import re
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from ._errors import DataError
from ._files import MAX_TOTAL_BYTES, damaged, open_data, too_large

MAX_REVIEW_BYTES = 1_000_000
# The archive also holds bags of words, of tens of megabytes, which must be unzipped to be skipped.
MAX_MEMBER_BYTES = 100_000_000

# Hidden files are no reviews: macOS writes a "._" twin of every file.
_REVIEW = re.compile(r"(?:^|/)((?:train|test)/(?:pos|neg)/[^./][^/]*\.txt)$")

Splits = dict[str, list[tuple[str, int]]]


def is_archive(path: Path) -> bool:
    """Tells a tar file, gzipped or not, by its content."""
    with open_data(path) as file:
        return file.read(tarfile.BLOCKSIZE)[257:263] in (b"ustar\0", b"ustar ")


def read_archive(path: Path) -> Splits:
    """Returns `(text, label)` pairs by split, in one pass and without unpacking."""
    return _splits(path, _members(path))


def read_folder(path: Path) -> Splits:
    """Returns what `read_archive` gives for the same files."""
    return _splits(path, _files(path))


def _members(path: Path) -> Iterator[tuple[str, bytes]]:
    with open_data(path) as file:
        try:
            with tarfile.open(fileobj=file, mode="r:") as archive:
                for member in archive:
                    review = _REVIEW.search(member.name)
                    limit = MAX_REVIEW_BYTES if review else MAX_MEMBER_BYTES
                    _check_size(path, member.name, member.size, limit)
                    if member.offset_data + member.size > MAX_TOTAL_BYTES:
                        raise too_large(path)
                    if review:
                        content = archive.extractfile(member) if member.isfile() else None
                        if content is None:
                            raise _not_a_file(path, member.name)
                        yield review[1], content.read()
        except tarfile.TarError as error:
            raise damaged(path, str(error)) from error
        # tarfile takes a bad or missing header for the end, and stops short of gzip's checksum.
        rest = file.read(MAX_MEMBER_BYTES // 10)
        if not rest or rest.strip(b"\0"):
            raise damaged(path, "its members stop before the end mark")


def _files(folder: Path) -> Iterator[tuple[str, bytes]]:
    total = 0
    for path in folder.glob("*/*/*.txt"):
        name = path.relative_to(folder).as_posix()
        if _REVIEW.search(name):
            if not path.is_file():
                raise _not_a_file(folder, name)
            with open_data(path) as file:
                content = file.read(MAX_REVIEW_BYTES + 1)
            _check_size(folder, name, len(content), MAX_REVIEW_BYTES)
            total += len(content)
            if total > MAX_TOTAL_BYTES:
                raise too_large(folder)
            yield name, content


def _not_a_file(source: Path, name: str) -> DataError:
    return DataError(f"{source}: {name} is not a plain file. Replace it with the review itself.")


def _check_size(source: Path, name: str, size: int, limit: int) -> None:
    if size > limit:
        raise DataError(f"{source}: {name} is over the limit of {limit:,} bytes. Shorten or remove it.")


def _splits(source: Path, files: Iterable[tuple[str, bytes]]) -> Splits:
    texts: dict[str, str] = {}
    for name, content in files:
        if name in texts:
            raise DataError(f"{source} holds {name} twice. Keep one copy of the reviews in it.")
        try:
            texts[name] = content.decode("utf-8-sig").strip()
        except UnicodeDecodeError as error:
            raise DataError(f"{source}: {name} is not UTF-8. Save it as UTF-8.") from error
        if not texts[name]:
            raise DataError(f"{source}: {name} is empty. Remove it, or fetch the reviews again.")
    splits: Splits = {}
    for name in sorted(texts):  # Archives and file systems list in orders of their own.
        split, sentiment, _ = name.split("/")
        splits.setdefault(split, []).append((texts[name], int(sentiment == "pos")))
    if "train" not in splits:
        raise DataError(
            f"{source} holds no training reviews. Give the aclImdb archive, a folder with .txt files "
            "in train/pos and train/neg, or a CSV or TSV file."
        )
    return splits
