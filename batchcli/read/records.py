"""Cuts delimited text into records, exactly where a strict CSV parser would, without parsing the cells."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from batchcli import text
from batchcli.errors import InputError
from batchcli.read.dialect import Dialect
from batchcli.text import Bytes, Ints, Mask

LONGEST_RECORD = 256 << 20

LF, CR, QUOTE = b'\n\r"'
UNCLOSED = "a quote opens here and never closes"
AFTER_QUOTE = 'text follows a closing quote; a quote inside a quoted cell must be doubled ("")'


@dataclass(frozen=True)
class Fault:
    line: int
    cause: str


class Quotes:
    """Which bytes of a block lie inside quoted cells. The block starts at a record's start.

    Quotes can't simply be counted, because one in the middle of an unquoted cell (5" disk) is literal.
    But of the runs of adjacent quotes, an even one changes nothing, an odd one at a cell's start flips
    the state, and any other odd one leaves us outside, whether it closes a cell or is literal.
    """

    def __init__(self, data: Bytes, dialect: Dialect) -> None:
        quotes = positions_of(QUOTE, data) if dialect.quoting else np.empty(0, np.int64)
        self._starts = quotes[np.diff(quotes, prepend=-2) > 1]
        stops = quotes[np.diff(quotes, append=len(data) + 1) > 1] + 1
        is_edge = np.zeros(256, np.bool_)
        is_edge[[LF, CR, ord(dialect.delimiter)]] = True
        at_cell_start = is_edge[data[self._starts - 1]] | (self._starts == 0)
        at_cell_end = is_edge[data.take(stops, mode="clip")] | (stops == len(data))

        odd = (stops - self._starts) % 2 == 1
        flips = np.cumsum(odd & at_cell_start)
        flips_at_reset = np.maximum.accumulate(np.where(odd & ~at_cell_start, flips, 0))
        self._inside = np.append(False, (flips - flips_at_reset) % 2 == 1)
        before, after = self._inside[:-1], self._inside[1:]
        self._openings = self._starts[~before & at_cell_start]
        self.early_closings = self._starts[~after & (before | at_cell_start) & ~at_cell_end]

    @property
    def left_open(self) -> bool:
        return bool(self._inside[-1])

    def outside(self, positions: Ints) -> Mask:
        if not len(self._starts):
            return np.ones(len(positions), np.bool_)
        return ~self._inside[np.searchsorted(self._starts, positions)]

    def opening_before(self, positions: Ints) -> Ints:
        openings: Ints = self._openings[np.searchsorted(self._openings, positions, side="right") - 1]
        return openings


@dataclass(frozen=True)
class Records:
    """Whole records, each with its line end: LF or CRLF."""

    text: pa.Array
    lines: Ints  # the line on which each starts, counting from 1
    faults: dict[int, Fault] = field(default_factory=dict)  # by position in this block

    def __len__(self) -> int:
        return len(self.lines)

    def select(self, mask: Mask) -> "Records":
        if mask.all():
            return self
        new_position = np.cumsum(mask) - 1
        faults = {int(new_position[old]): fault for old, fault in self.faults.items() if mask[old]}
        return Records(self.text.filter(pa.array(mask)), self.lines[mask], faults)

    def between(self, start: int, stop: int | None = None) -> "Records":
        kept = range(len(self))[start:stop]
        faults = {old - kept.start: fault for old, fault in self.faults.items() if old in kept}
        return Records(self.text[start:stop], self.lines[start:stop], faults)

    def layout(self) -> tuple[Bytes, Ints, Ints]:
        """The records' bytes, where each starts, and where its line end begins."""
        data, offsets = text.bytes_of(self.text), text.offsets_of(self.text)
        starts, line_feeds = offsets[:-1] - offsets[0], offsets[1:] - offsets[0] - 1
        return data, starts, line_feeds - ((data[line_feeds - 1] == CR) & (line_feeds > starts))

    def cell_counts(self, dialect: Dialect) -> Ints:
        data, starts, _ = self.layout()
        delimiters = positions_of(ord(dialect.delimiter), data)
        delimiters = delimiters[Quotes(data, dialect).outside(delimiters)]
        return np.diff(np.searchsorted(delimiters, starts), append=len(delimiters)) + 1


def positions_of(byte: int, data: Bytes) -> Ints:
    found = data == byte
    return np.flatnonzero(found) if found.any() else np.empty(0, np.int64)


def read_records(
    stream: io.BufferedIOBase, name: str, dialect: Dialect, block_size: int
) -> Iterator[Records]:
    """The stream as blocks of whole records. A block grows past `block_size` only to fit one record."""
    rest: Bytes = np.empty(0, np.uint8)
    line, at_end = 1, False
    while not at_end:
        # Growing by doubling keeps a long record's cost linear.
        wanted = min(max(block_size, len(rest)), LONGEST_RECORD + 1 - len(rest))
        buffer = np.empty(len(rest) + wanted + 1, np.uint8)
        buffer[: len(rest)] = rest
        size = len(rest) + stream.readinto(buffer[len(rest) : -1].data)
        at_end = size < len(rest) + wanted
        if at_end and size and buffer[size - 1] != LF:
            buffer[size] = LF
            size += 1
        records, lines_taken = _whole_records(buffer[:size], dialect, line, at_end)
        rest = buffer[len(text.bytes_of(records.text)) : size]
        line += lines_taken
        if len(records):
            yield records
        if len(rest) > LONGEST_RECORD:
            cause = "; a quote in it is still open" if Quotes(rest, dialect).left_open else ""
            raise InputError(
                f"{name}, line {line}: the record is longer than the limit of {LONGEST_RECORD >> 20} MiB{cause}"
            )


def _whole_records(data: Bytes, dialect: Dialect, first_line: int, at_end: bool) -> tuple[Records, int]:
    """The whole records at the start of `data`, and how many lines they take."""
    line_ends = positions_of(LF, data)
    # The block's last byte may be the first half of a CRLF.
    returns = positions_of(CR, data[:-1])
    lone_returns = returns[data[returns + 1] != LF]
    if len(lone_returns):
        line_ends = np.sort(np.concatenate([line_ends, lone_returns]))
    quotes = Quotes(data, dialect)
    ends_record = quotes.outside(line_ends)
    unclosed = at_end and quotes.left_open
    ends_record[-1:] |= unclosed
    data[lone_returns[quotes.outside(lone_returns)]] = LF
    lines_before = np.append(0, np.flatnonzero(ends_record) + 1)
    offsets = np.append(0, line_ends[ends_record] + 1)

    faults: dict[int, Fault] = {}
    closings = quotes.early_closings[quotes.early_closings < offsets[-1]]
    if unclosed:
        closings = np.append(closings, len(data) - 1)
    for opening, closing in zip(quotes.opening_before(closings), closings, strict=True):
        opened, closed = (first_line + int(np.searchsorted(line_ends, at)) for at in (opening, closing))
        if data[closing] != QUOTE:
            cause = UNCLOSED
        elif closed > opened:
            cause = f"a quote opens here and is not closed properly: the next one is on line {closed}"
        else:
            cause = AFTER_QUOTE
        faults.setdefault(int(np.searchsorted(offsets, closing, side="right")) - 1, Fault(opened, cause))
    return Records(text.from_offsets(data, offsets), first_line + lines_before[:-1], faults), int(
        lines_before[-1]
    )
