"""The lines of a table's file."""

import re
from collections.abc import Iterator
from pathlib import Path

from ._errors import DataError
from ._text import read_text

MAX_ROW_CHARACTERS = 1_000_000


class Lines:
    """The file is read once, and each iteration starts at its first line."""

    def __init__(self, path: Path) -> None:
        self.path, self._text = path, read_text(path)

    def __iter__(self) -> Iterator[str]:
        for number, line in enumerate(re.finditer(".*\n|.+", self._text), 1):
            if line.end() - line.start() > MAX_ROW_CHARACTERS:
                raise DataError(
                    f"{self.path}, line {number}: the line is over the limit of {MAX_ROW_CHARACTERS:,} "
                    "characters. Put each text on a row of its own, and shorten the longest."
                )
            yield line.group()
