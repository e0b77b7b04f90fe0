"""Tables and charts that print as text, show in a notebook and save as pictures."""

import base64
import html
import io
import os
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ipujax._util.checks import local_path

if TYPE_CHECKING:  # matplotlib is slow to import, and only pictures need it
    from matplotlib.figure import Figure, FigureBase

_ROW_INCHES, _CHARACTER_INCHES = 0.19, 0.076


def byte_unit(count: float) -> tuple[str, int]:
    """The unit in which to show so many bytes, and its size."""
    units = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
    return next(((unit, size) for unit, size in units if abs(count) >= size), ("B", 1))


def in_bytes(count: float) -> str:
    unit, size = byte_unit(count)
    return f"{count / size:.{int(size > 1)}f} {unit}"


def time_unit(seconds: float) -> tuple[str, float]:
    return ("s", 1.0) if seconds >= 10 else ("ms", 1e-3)


def in_seconds(seconds: float) -> str:
    unit, size = time_unit(seconds)
    return f"{seconds / size:.{0 if seconds / size >= 100 else 1 if seconds / size >= 1 else 2}f} {unit}"


def abbreviated(count: float) -> str:
    for unit, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return f"{count:.0f}"


def _escape(text: str) -> str:
    """A dollar sign alone in its element starts no formula."""
    return html.escape(text).replace("$", "<span>$</span>")


class Displayable(ABC):
    """Something with three forms: text, HTML for a notebook, and a matplotlib figure."""

    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def _repr_html_(self) -> str: ...

    @abstractmethod
    def _size(self) -> tuple[float, float]:
        """Width and height in inches."""

    @abstractmethod
    def _draw(self, figure: "FigureBase") -> None: ...

    def __repr__(self) -> str:
        return str(self)

    def figure(self) -> "Figure":
        """A matplotlib figure."""
        from matplotlib.figure import Figure  # not pyplot, which picks a backend for the whole process

        figure = Figure(figsize=self._size(), dpi=120, layout="constrained")
        self._draw(figure)
        return figure

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a picture, in the format of the path's suffix: .png or .svg, say."""
        if not os.path.splitext(path)[1]:
            raise ValueError(f"{os.fspath(path)!r} has no suffix to choose a format by. End it with .png or .svg.")
        self.figure().savefig(local_path("path", path))


class Picture(Displayable):
    """It shows in a notebook as its figure. Unless it has a text form, printing leaves it out."""

    @abstractmethod
    def _title(self) -> str: ...

    def __str__(self) -> str:
        return ""

    def _repr_html_(self) -> str:
        self.figure().savefig(picture := io.BytesIO(), format="png", dpi=90)
        encoded = base64.b64encode(picture.getvalue()).decode()
        return f'<img alt="{html.escape(self._title())}" src="data:image/png;base64,{encoded}">'


class _Text(Displayable):
    """Its figure is its lines, of which the first is a heading."""

    def _size(self) -> tuple[float, float]:
        lines = str(self).splitlines()
        return 0.3 + _CHARACTER_INCHES * max(map(len, lines)), 0.2 + _ROW_INCHES * len(lines)

    def _draw(self, figure: "FigureBase") -> None:
        lines = str(self).splitlines()
        for row, line in enumerate(lines):
            figure.text(
                0.01,
                1 - (row + 1) / (len(lines) + 1),
                line.replace(" ", "\N{NO-BREAK SPACE}"),
                va="center",
                family="monospace",
                size=9,
                weight="normal" if row else "bold",
                parse_math=False,
            )


@dataclass(frozen=True, repr=False)
class Words(_Text):
    title: str
    text: str

    def __str__(self) -> str:
        return "\n".join([self.title, *textwrap.wrap(self.text, 100, break_on_hyphens=False, break_long_words=False)])

    def _repr_html_(self) -> str:
        return f"<p><b>{_escape(self.title)}</b></p><p>{_escape(self.text)}</p>"


@dataclass(frozen=True, repr=False)
class Table(_Text):
    """Cells are plain text everywhere. Columns named in `left` are words; the others are figures."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: Sequence[str] = ()
    note: str = ""

    def __str__(self) -> str:
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]

        def line(cells: Sequence[str]) -> str:
            columns = zip(cells, widths, self.header, strict=True)
            return "  ".join(c.ljust(w) if name in self.left else c.rjust(w) for c, w, name in columns).rstrip()

        lines = [self.title, line(self.header), line(["-" * width for width in widths]), *map(line, self.rows)]
        return "\n".join([*lines, *textwrap.wrap(self.note, 100)])

    def _repr_html_(self) -> str:
        def line(cells: Sequence[str], tag: str) -> str:
            sides = ["left" if name in self.left else "right" for name in self.header]
            pairs = zip(cells, sides, strict=True)
            row = "".join(f'<{tag} style="text-align:{side}">{_escape(c)}</{tag}>' for c, side in pairs)
            return f"<tr>{row}</tr>"

        rows = line(self.header, "th") + "".join(line(row, "td") for row in self.rows)
        return f"<p><b>{_escape(self.title)}</b></p><table>{rows}</table><p>{_escape(self.note)}</p>"


class Stacked(Displayable):
    """Several displays, one above the other."""

    @abstractmethod
    def _parts(self) -> Sequence[Displayable]: ...

    def __str__(self) -> str:
        return "\n\n".join(filter(None, map(str, self._parts())))

    def _repr_html_(self) -> str:
        return "".join(part._repr_html_() for part in self._parts())

    def _size(self) -> tuple[float, float]:
        widths, heights = zip(*(part._size() for part in self._parts()), strict=True)
        return max(widths), sum(heights)

    def _draw(self, figure: "FigureBase") -> None:
        parts = self._parts()
        panels = figure.subfigures(len(parts), squeeze=False, height_ratios=[part._size()[1] for part in parts])
        for part, panel in zip(parts, panels.flat, strict=True):
            part._draw(panel)
