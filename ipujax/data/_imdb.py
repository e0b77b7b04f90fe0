"""IMDB reviews (Maas, Daly, Pham, Huang, Ng and Potts, ACL 2011), or the user's own labelled texts."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ipujax._util.checks import whole_number

from ._batches import permutation
from ._errors import DataError
from ._files import PathLike, cache_folder, download, environment_folder, existing_path
from ._review_files import is_archive, read_archive, read_folder
from ._table import read_table

URL = "https://ai.stanford.edu/~amaas/data/sentiment/aclImdb_v1.tar.gz"
SHA256 = "c40f74a18d3b61f90feba1e17730e0d38e8b97c05fde7008942e91923d1658fe"

_ARCHIVE = "aclImdb_v1.tar.gz"
_NAMES = (_ARCHIVE, "aclImdb", "imdb-train.csv.gz")


class LabelledTexts(NamedTuple):
    """Texts, and an int32 label for each: 0 is negative and 1 is positive.

    Example:
        >>> texts, labels = ipujax.data.LabelledTexts(["Dull", "Loved it"], np.array([0, 1], np.int32))
        >>> texts[labels.argmax()]
        'Loved it'
    """

    texts: list[str]
    labels: np.ndarray


def imdb_reviews(
    path: PathLike | None = None, *, seed: int = 0, text_column: str | None = None, label_column: str | None = None
) -> tuple[LabelledTexts, LabelledTexts]:
    """Loads the IMDB reviews, or a table of texts with two classes.

    Args:
        path: The aclImdb archive, its unpacked folder, or a CSV or TSV file, gzipped or not. By default
            the reviews are looked for in `$IPUJAX_DATA` and the user's cache, and else downloaded.
        seed: Shuffles both splits, and chooses the fifth that is held out where there is no test split.
        text_column: The header of a table's texts, where it is not a usual one such as `review`.
        label_column: The header of a table's labels, where it is not a usual one such as `sentiment`.

    Returns:
        `(train, test)`.

    Raises:
        DataError: The data is missing, damaged or ambiguous, or a column is named for data without any.

    Example:
        >>> rows = ["review,sentiment", "Good,pos", "Bad,neg", "Great,pos", "Dull,neg", "Fine,pos"]
        >>> size = Path("reviews.csv").write_text("\\n".join(rows))
        >>> train, test = ipujax.data.imdb_reviews("reviews.csv")
        >>> len(train.texts), len(test.texts)
        (4, 1)
    """
    seed = whole_number("seed", seed, minimum=0)
    for option, name in (("text_column", text_column), ("label_column", label_column)):
        if name is not None and not (isinstance(name, str) and name.strip()):
            raise DataError(f"{option} must be the name in a column's header, but got {name!r}.")
    source = _default_source() if path is None else _given_source(path)
    if source is not None and not source.is_dir() and not is_archive(source):
        splits = {"train": read_table(source, text_column, label_column)}
    elif text_column is not None or label_column is not None:
        raise DataError(
            f"text_column and label_column apply to a CSV or TSV file, but {source or _ARCHIVE} "
            "holds one review to a file. Leave them out, or give the path of a table."
        )
    else:
        source = source or _download()
        splits = read_folder(source) if source.is_dir() else read_archive(source)

    for split, examples in splits.items():
        if len({label for _, label in examples}) < 2:
            raise DataError(
                f"{source}: every {split} label is {'positive' if examples[0][1] else 'negative'}. "
                "Add texts of the other class, and check that the data is whole."
            )
    # The sources are sorted by label, so unshuffled their first rows would all be of one class.
    train = _shuffled(splits["train"], seed, 0)
    if "test" in splits:
        test = _shuffled(splits["test"], seed, 1)
    else:
        held_out = max(1, len(train) // 5)
        train, test = train[held_out:], train[:held_out]
    return _labelled(train), _labelled(test)


def _look_in(folder: Path) -> Path | None:
    return next((folder / name for name in _NAMES if os.path.exists(folder / name)), None)


def _given_source(path: PathLike) -> Path:
    source = existing_path(path)
    return source if os.path.isdir(source / "train") else _look_in(source) or source


def _default_source() -> Path | None:
    folder = environment_folder()
    return (_look_in(folder) if folder else None) or _look_in(cache_folder())


def _download() -> Path:
    target = cache_folder() / _ARCHIVE
    advice = (
        f"To get the reviews, fetch {URL} on another machine and give it as the data path, or put it in "
        "the folder that IPUJAX_DATA names. Your own CSV or TSV file of text and label works too."
    )
    download(URL, SHA256, target, advice=advice)
    return target


def _shuffled(examples: list[tuple[str, int]], seed: int, draw: int) -> list[tuple[str, int]]:
    return [examples[index] for index in permutation(len(examples), seed, draw)]


def _labelled(examples: list[tuple[str, int]]) -> LabelledTexts:
    return LabelledTexts([text for text, _ in examples], np.array([label for _, label in examples], np.int32))
