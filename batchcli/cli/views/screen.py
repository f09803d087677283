"""Lays out text for a terminal: aligned, within its width, and with nothing in it that the terminal obeys."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from batchcli.core.arrays import Floats
from batchcli.core.messages import counted

GAP = "  "
_NARROWEST = 40
_EIGHTHS = " ▏▎▍▌▋▊▉█"
_LEVELS = " ▁▂▃▄▅▆▇█"
_ASCII_LEVELS = " ..::++##"
_STYLE_CODES = {"bold": "1", "dim": "2", "bar": "36"}


def escape(text: str, can_show: Callable[[str], bool]) -> str:
    """Replace each character that can't be shown by its Python escape."""
    if can_show(text):
        return text
    return "".join(character if can_show(character) else ascii(character)[1:-1] for character in text)


def width_of(text: str) -> int:
    """Return how many columns of a terminal the text takes."""
    if text.isascii():
        return len(text)
    from wcwidth import wcswidth

    return int(wcswidth(text))


def truncate(text: str, width: int, ellipsis: str) -> str:
    """Shorten the text to at most `width` columns, ending it with `ellipsis` if anything is lost."""
    # Combining marks take no room, so they are limited by their number.
    if len(text) <= 4 * width and width_of(text) <= width:
        return text
    text = text[: 2 * width]
    while text and width_of(text + ellipsis) > width:
        text = text[:-1]
    return text + ellipsis


def wrap_words(words: Iterable[str], width: int) -> list[str]:
    """Return lines of as many words as fit. A long word, such as a path, runs over the edge and keeps its end."""
    lines: list[str] = []
    for word in words:
        if lines and width_of(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


@dataclass(frozen=True)
class TextColumn:
    """One column of a table on the screen."""

    heading: str
    cells: Sequence[str]
    width: int = 24  # at most
    align_right: bool = False
    style: str | None = None


class Screen:
    """Collects the `lines` of a report for a terminal of some width and encoding."""

    def __init__(self, width: int, color: bool, encoding: str) -> None:
        self.width = max(width, _NARROWEST)
        self.encoding = encoding
        self.lines: list[str] = []
        self.ellipsis = "…" if self.can_show("…") else "..."
        self._has_color = color
        self._has_blocks = self.can_show(_EIGHTHS + _LEVELS)

    def can_show(self, text: str) -> bool:
        return text.isprintable() and text.encode(self.encoding, "replace").decode(self.encoding) == text

    def fit(self, text: str, width: int) -> str:
        """Return a user's text, made safe to show and at most `width` columns wide."""
        return truncate(escape(text[: 4 * width + 1], self.can_show), width, self.ellipsis)

    def _style(self, text: str, style: str | None) -> str:
        if self._has_color and style and text.strip():
            return f"\x1b[{_STYLE_CODES[style]}m{text}\x1b[0m"
        return text

    def _wrap(self, text: str, width: int) -> list[str]:
        return wrap_words(escape(text, self.can_show).split(" "), width)

    def add_heading(self, text: str) -> None:
        if self.lines:
            self.lines.append("")
        self.lines += (self._style(line, "bold") for line in self._wrap(text, self.width))

    def add_fact(self, name: str, text: str) -> None:
        """Add a name, and beside it some text on as many lines as that needs."""
        lead = f"{name:<9}{GAP}"
        for line in self._wrap(text, self.width - len(lead)):
            self.lines.append(self._style(lead, "dim") + line)
            lead = " " * len(lead)

    def add_remark(self, text: str) -> None:
        self.lines += (self._style(line, "dim") for line in self._wrap(text, self.width))

    def add_omitted(self, count: int, noun: str, way_out: str = "") -> None:
        """Say how many items of a list were left out, if `count` is above 0."""
        if count > 0:
            self.add_remark(f"and {counted(count, f'more {noun}')}{way_out}")

    def add_table(self, columns: Iterable[TextColumn]) -> int:
        """Add a table with as many of the columns as fit, and return their number."""
        drawn: list[list[str]] = []
        used = -len(GAP)
        for column in columns:
            cells = [self.fit(cell, column.width) for cell in (column.heading, *column.cells)]
            width = max(map(width_of, cells))
            used += len(GAP) + width
            if used > self.width:
                break
            drawn.append(self._align(cells, width, column))
        self.lines += (GAP.join(row).rstrip() for row in zip(*drawn, strict=True))
        return len(drawn)

    def _align(self, cells: Sequence[str], width: int, column: TextColumn) -> list[str]:
        """Style a column's cells, the first of which is its heading, and pad them to one width."""
        aligned = []
        for row, cell in enumerate(cells):
            padding = " " * (width - width_of(cell))
            styled = self._style(cell, column.style if row else "dim")
            aligned.append(padding + styled if column.align_right else styled + padding)
        return aligned

    def draw_bar(self, share: float, width: int) -> str:
        """Return a bar that fills this share of `width` columns. Any share above 0 is visible."""
        if not self._has_blocks:
            return "#" * max(round(share * width), share > 0)
        whole, eighths = divmod(max(round(share * width * 8), share > 0), 8)
        return _EIGHTHS[-1] * whole + _EIGHTHS[eighths].strip()

    def draw_sparkline(self, heights: Floats) -> str:
        """Return a character for each height from 0 to 1. Only 0 itself is blank."""
        characters = _LEVELS if self._has_blocks else _ASCII_LEVELS
        levels = np.clip(np.rint(heights * 8), heights > 0, 8).astype(int)
        return "".join(characters[level] for level in levels)
