"""Lays out text for a terminal: aligned, within its width, and with nothing in it that the terminal obeys."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from batchcli.core.arrays import Floats
from batchcli.core.messages import counted

GAP = "  "
_NARROWEST = 40
_EIGHTHS, _LEVELS = " ▏▎▍▌▋▊▉█", " ▁▂▃▄▅▆▇█"
_ASCII_LEVELS = " ..::++##"
_STYLES = {"bold": "1", "dim": "2", "bar": "36"}


def escaped(text: str, can_show: Callable[[str], bool]) -> str:
    return text if can_show(text) else "".join(it if can_show(it) else ascii(it)[1:-1] for it in text)


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    from wcwidth import wcswidth

    return int(wcswidth(text))


def cut(text: str, most: int, mark: str) -> str:
    """At most so wide, ending in `mark` if anything is lost."""
    # Combining marks take no room, so they are limited by their number.
    if len(text) <= 4 * most and width_of(text) <= most:
        return text
    text = text[: 2 * most]
    while text and width_of(text + mark) > most:
        text = text[:-1]
    return text + mark


@dataclass(frozen=True)
class Strip:
    """One column of a table."""

    heading: str
    cells: Sequence[str]
    most: int = 24
    right: bool = False
    style: str | None = None


@dataclass
class Screen:
    width: int
    color: bool
    encoding: str
    lines: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.width = max(self.width, _NARROWEST)
        self._has_blocks = self.can_show(_EIGHTHS + _LEVELS)
        self.more = "…" if self.can_show("…") else "..."

    def can_show(self, text: str) -> bool:
        return text.isprintable() and text.encode(self.encoding, "replace").decode(self.encoding) == text

    def fitted(self, text: str, most: int) -> str:
        return cut(escaped(text[: 4 * most + 1], self.can_show), most, self.more)

    def styled(self, text: str, style: str | None) -> str:
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if self.color and style and text.strip() else text

    def heading(self, text: str) -> None:
        if self.lines:
            self.lines.append("")
        self.lines += (self.styled(it, "bold") for it in self._wrapped(text, self.width))

    def fact(self, name: str, text: str) -> None:
        """A name, and beside it some text on as many lines as it needs."""
        lead = f"{name:<9}{GAP}"
        for line in self._wrapped(text, self.width - len(lead)):
            self.lines.append(self.styled(lead, "dim") + line)
            lead = " " * len(lead)

    def remark(self, text: str) -> None:
        self.lines += (self.styled(it, "dim") for it in self._wrapped(text, self.width))

    def others(self, count: int, noun: str, way_out: str = "") -> None:
        """Says how many of a list were left out, if any."""
        if count > 0:
            self.remark(f"and {counted(count, f'more {noun}')}{way_out}")

    def _wrapped(self, text: str, most: int) -> list[str]:
        """A long path runs over the edge rather than lose its end."""
        return filled(escaped(text, self.can_show).split(" "), most)

    def table(self, strips: Iterable[Strip]) -> int:
        """Draws as many of the columns as fit, and returns their number."""
        drawn, used = list[list[str]](), -len(GAP)
        for strip in strips:
            cells = [self.fitted(it, strip.most) for it in (strip.heading, *strip.cells)]
            widest = max(map(width_of, cells))
            if (used := used + len(GAP) + widest) > self.width:
                break
            column = []
            for at, cell in enumerate(cells):
                room, cell = " " * (widest - width_of(cell)), self.styled(cell, strip.style if at else "dim")
                column.append(room + cell if strip.right else cell + room)
            drawn.append(column)
        self.lines += (GAP.join(row).rstrip() for row in zip(*drawn, strict=True))
        return len(drawn)

    def bar(self, share: float, most: int) -> str:
        """Anything above nothing shows."""
        if not self._has_blocks:
            return "#" * max(round(share * most), share > 0)
        whole, part = divmod(max(round(share * most * 8), share > 0), 8)
        return _EIGHTHS[-1] * whole + _EIGHTHS[part].strip()

    def sparkline(self, heights: Floats) -> str:
        """Heights from 0 to 1. Only 0 itself is blank."""
        levels = _LEVELS if self._has_blocks else _ASCII_LEVELS
        return "".join(levels[it] for it in np.clip(np.rint(heights * 8), heights > 0, 8).astype(int))


def filled(words: Iterable[str], most: int) -> list[str]:
    """Lines of as many words as fit."""
    lines: list[str] = []
    for word in words:
        if lines and width_of(f"{lines[-1]} {word}") <= most:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines
