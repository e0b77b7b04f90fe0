"""Words to ids, by the rules of Keras's IMDB data set and `pad_sequences`."""

import json
import os
import re
import unicodedata
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np

from ipujax._util.checks import local_path, whole_number

from ._errors import DataError
from ._files import PathLike

PADDING, START, UNKNOWN = 0, 1, 2
FIRST_WORD = 4  # Keras ranks words from 1 and adds 3, so id 3 never occurs.

_FORMAT = "ipujax.data.Vocabulary"
_VERSION = 1
_LINE_BREAK = re.compile(r"<br\s*/?>")
# Keras's filter is ASCII punctuation without the apostrophe. Word processors and phones replace some of
# it with dashes, curly quotes and an ellipsis, which must not change the ids.
_PUNCTUATION = re.compile(r'[!"#$%&()*+,\-./:;<=>?@\[\\\]^_`{|}~\u2013\u2014\u201c\u201d\u2026]')


class Vocabulary:
    """Gives words ids: 0 is padding, 1 starts a text, 2 is an unknown word, and words count from 4.

    Make one with `build` or `load`. `len(vocabulary)` is the number of rows an embedding needs.

    Example:
        >>> vocabulary = ipujax.data.Vocabulary.build(["Good film.", "Bad film!"])
        >>> vocabulary.encode(["A good film"], length=5).tolist()
        [[0, 1, 2, 6, 4]]
    """

    def __init__(self, words: Iterable[str]) -> None:
        self._words = tuple(_strings("words", words))
        self._ids = {word: index for index, word in enumerate(self._words, FIRST_WORD)}
        if len(self._ids) != len(self._words):
            word = Counter(self._words).most_common(1)[0][0]
            raise DataError(f"The word {word!r} occurs more than once. List each word once.")

    @classmethod
    def build(cls, texts: Iterable[str], size: int = 20000) -> Self:
        """Keeps the commonest words of `texts` whose ids fit below `size`. Ties go by code point."""
        size = whole_number("size", size, minimum=FIRST_WORD + 1)
        counts: Counter[str] = Counter()
        for text in _strings("texts", texts):
            counts.update(_tokens(text))
        if not counts:
            raise DataError("The texts hold no words to build a vocabulary from. Check the text column.")
        return cls(sorted(counts, key=lambda word: (-counts[word], word))[: size - FIRST_WORD])

    @property
    def words(self) -> tuple[str, ...]:
        """The words, commonest first: `words[i]` has id `i + 4`."""
        return self._words

    def encode(self, texts: Iterable[str], length: int = 80) -> np.ndarray:
        """Returns int32 [n, length]: the start id and each text's words, padded or cut at the front."""
        length = whole_number("length", length, minimum=1)
        texts = list(_strings("texts", texts))
        encoded = np.full((len(texts), length), PADDING, np.int32)
        for row, text in zip(encoded, texts, strict=True):
            ids = [START, *(self._ids.get(word, UNKNOWN) for word in _tokens(text)[-length:])][-length:]
            row[-len(ids) :] = ids
        return encoded

    def save(self, path: PathLike) -> None:
        """Writes JSON, creating the folder. A failed write leaves any older file whole."""
        path = local_path("path", path)
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
        try:
            with temporary.open("x", encoding="utf-8") as file:
                json.dump({"format": _FORMAT, "version": _VERSION, "words": self._words}, file)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from error
        finally:
            temporary.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Reads a file that `save` wrote. Raises `DataError` if it is missing or damaged."""
        advice = "Restore it from a copy, or build it again from the same texts."
        try:
            saved = json.loads(Path(os.path.expanduser(path)).read_bytes())
        except OSError as error:
            raise DataError(f"Could not read the vocabulary {path}: {error.strerror}. {advice}") from error
        except (ValueError, RecursionError) as error:
            raise DataError(f"The vocabulary {path} is cut off or damaged ({error}). {advice}") from error
        if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
            raise DataError(f"{path} is not a vocabulary. Give a file that Vocabulary.save wrote.")
        if saved.get("version") != _VERSION:
            raise DataError(
                f"The vocabulary {path} has format version {saved.get('version')!r}, but this ipujax "
                f"reads version {_VERSION}. Upgrade ipujax."
            )
        words = saved.get("words")
        listed = isinstance(words, list) and all(isinstance(word, str) for word in words)
        if not listed or not words or len(set(words)) != len(words):
            raise DataError(f"The vocabulary {path} is damaged (it has no list of distinct words). {advice}")
        return cls(words)

    def __len__(self) -> int:
        return FIRST_WORD + len(self._words)

    def __eq__(self, other: object) -> bool:
        return self._words == other._words if isinstance(other, Vocabulary) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._words)

    def __repr__(self) -> str:
        return f"Vocabulary({len(self)} ids)"


def _tokens(text: str) -> list[str]:
    text = unicodedata.normalize("NFC", text).lower().replace("\u2018", "'").replace("\u2019", "'")
    return _PUNCTUATION.sub(" ", _LINE_BREAK.sub(" ", text)).split()


def _strings(name: str, values: Iterable[str]) -> Iterator[str]:
    if isinstance(values, str):
        raise TypeError(f"{name} is one string, which would be read letter by letter. Put it in a list.")
    for index, value in enumerate(values):
        if not isinstance(value, str):
            raise TypeError(f"{name}[{index}] is of type {type(value).__name__}. Pass a list of strings.")
        yield value
