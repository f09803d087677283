"""Blocks of whole records of delimited text, and where their quotes and padding are."""

import re
from dataclasses import field, replace

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Bytes, Ints, Mask
from batchcli.core.record import record
from batchcli.formats.text.dialect import FILLER, STAND_IN, Dialect

# A very long record must not cost its size again in flags.
_STEP = 8 << 20
LF, CR, QUOTE, BACKSLASH = b'\n\r"\\'


@record
class Fault:
    line: int
    cause: str
    way_out: str = ""  # an option that would read the record differently
    is_bad_byte: bool = False


def positions_of(byte: int, data: Bytes) -> Ints:
    if len(data) > _STEP:
        return np.concatenate(
            [at + positions_of(byte, data[at : at + _STEP]) for at in range(0, len(data), _STEP)]
        )
    return text.true_positions(data == byte)


def runs(positions: Ints) -> tuple[Ints, Ints]:
    """Where each run of consecutive positions starts and stops."""
    return positions[np.diff(positions, prepend=-2) > 1], positions[np.diff(positions, append=-1) != 1] + 1


class Blanks:
    """The runs of spaces and tabs in a block that are padding, not delimiters."""

    def __init__(self, data: Bytes, dialect: Dialect) -> None:
        is_blank = data == ord(" ")
        if dialect.delimiter != "\t" or dialect.aligned:
            is_blank |= data == ord("\t")
        self.starts, self.stops = runs(np.flatnonzero(is_blank))

    def back_from(self, positions: Ints) -> Ints:
        return _jump(positions, self.stops, self.starts)

    def on_from(self, positions: Ints) -> Ints:
        return _jump(positions, self.starts, self.stops)


def _jump(positions: Ints, sources: Ints, targets: Ints) -> Ints:
    if not len(sources):
        return positions
    nearest = np.minimum(np.searchsorted(sources, positions), len(sources) - 1)
    return np.where(sources[nearest] == positions, targets[nearest], positions)


class Quotes:
    """Which bytes of a block lie inside quoted cells. The block starts at a record's start.

    Quotes can't simply be counted, because one in the middle of an unquoted cell (5" disk) is literal.
    But of the runs of adjacent quotes, an even one changes nothing, an odd one at a cell's start flips
    the state, and any other odd one leaves us outside, whether it closes a cell or is literal.
    """

    def __init__(self, data: Bytes, dialect: Dialect) -> None:
        data = _plainly(data, dialect) if dialect.quoting and not dialect.is_standard else data
        quotes = positions_of(QUOTE, data) if dialect.quoting else np.empty(0, np.int64)
        is_edge = np.zeros(256, np.bool_)
        is_edge[[LF, CR, *dialect.separators]] = True
        self._starts, stops = runs(quotes)
        odd = (stops - self._starts) % 2 == 1
        starts = self._starts
        if dialect.padded and len(starts):
            blanks = Blanks(data, dialect)
            starts, stops = blanks.back_from(starts), blanks.on_from(stops)
        at_cell_start = is_edge[data[starts - 1]] | (starts == 0)
        at_cell_end = is_edge[data.take(stops, mode="clip")] | (stops == len(data))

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


def _plainly(data: Bytes, dialect: Dialect) -> Bytes:
    """A copy in which each quote that is left counts, and each delimiter is of `separators`."""
    data = _with_stand_ins(data, dialect)
    if dialect.backslashes:
        escaped = _escapes(data) + 1
        data[escaped[data[escaped] == QUOTE]] = ord("'")
    if not dialect.comment:
        return data
    # A line within a quoted cell is no comment, and a comment's quote opens no cell: so they go one by one.
    pattern = rb'(?<![^\r\n])%s[^\r\n"]*+"[^\r\n]*' % re.escape(dialect.comment.encode())
    start, is_inside, plain = 0, False, replace(dialect, backslashes=False, comment=None)
    for found in re.finditer(pattern, data.tobytes()):
        before = np.append(np.frombuffer(b'"x' if is_inside else b"", np.uint8), data[start : found.start()])
        is_inside, start = Quotes(before, plain).left_open, found.start()
        if not is_inside:
            data[start : found.end()] = ord("#")
    return data


def _with_stand_ins(data: Bytes, dialect: Dialect) -> Bytes:
    """A copy."""
    if not dialect.is_long:
        return data.copy()
    mark = dialect.delimiter.encode()
    return np.frombuffer(
        bytearray(data).replace(mark, bytes([STAND_IN, *[FILLER] * (len(mark) - 1)])), np.uint8
    )


def _escapes(data: Bytes) -> Ints:
    """The backslashes that escape the next byte: every other one of a run."""
    found = positions_of(BACKSLASH, data[:-1])
    starts, stops = runs(found)
    escapes: Ints = found[(found - np.repeat(starts, stops - starts)) % 2 == 0]
    return escapes


@record
class Records:
    """Whole records, each with its line end: LF or CRLF."""

    text: pa.Array
    lines: Ints  # the line on which each starts, counting from 1
    faults: dict[int, Fault] = field(default_factory=dict)  # by position in this block
    offset: int = 0  # where a block of consecutive records starts in its text
    # Whether the kernel found them, and so each quote is known to open a cell, close one or be doubled.
    is_regular: bool = False

    def __len__(self) -> int:
        return len(self.lines)

    def select(self, mask: Mask) -> "Records":
        if mask.all():
            return self
        new_position = np.cumsum(mask) - 1
        faults = {int(new_position[old]): fault for old, fault in self.faults.items() if mask[old]}
        return Records(self.text.filter(text.from_numpy(mask)), self.lines[mask], faults, 0, self.is_regular)

    def between(self, start: int, stop: int | None = None) -> "Records":
        kept = range(len(self))[start:stop]
        faults = {old - kept.start: fault for old, fault in self.faults.items() if old in kept}
        offsets = text.offsets_of(self.text)
        skipped = int(offsets[kept.start] - offsets[0])
        return Records(
            self.text[start:stop], self.lines[start:stop], faults, self.offset + skipped, self.is_regular
        )

    @property
    def size(self) -> int:
        return len(text.bytes_of(self.text))

    def count_before(self, offset: int) -> int:
        """How many of them start before an offset of the text."""
        offsets = text.offsets_of(self.text)
        return int(np.searchsorted(offsets[:-1], offset - self.offset + offsets[0]))

    def layout(self) -> tuple[Bytes, Ints, Ints]:
        """The records' bytes, where each starts, and where its line end begins."""
        data, offsets = text.bytes_of(self.text), text.offsets_of(self.text)
        starts, line_feeds = offsets[:-1] - offsets[0], offsets[1:] - offsets[0] - 1
        return data, starts, line_feeds - ((data[line_feeds - 1] == CR) & (line_feeds > starts))

    def cell_counts(self, dialect: Dialect) -> Ints:
        """For records that are already tidy."""
        (data, starts, _), dialect = self.layout(), dialect.standard
        if len(self) == 1 and not (data == QUOTE).any():
            # The header may be millions of delimiters, whose positions would take eight times its size.
            return np.array([np.count_nonzero(data == ord(dialect.delimiter)) + 1])
        delimiters = positions_of(ord(dialect.delimiter), data)
        delimiters = delimiters[Quotes(data, dialect).outside(delimiters)]
        return np.diff(np.searchsorted(delimiters, starts), append=len(delimiters)) + 1

    def tidied(self, dialect: Dialect) -> "Records":
        """In the `standard` dialect, without padding, and with one delimiter for a run of blanks."""
        if (dialect.is_long or dialect.backslashes) and len(self):
            return self._standardised(dialect).tidied(dialect.standard)
        if not (dialect.padded or dialect.aligned or dialect.delimiter == " ") or not len(self):
            return self
        data = text.bytes_of(self.text)
        blanks = Blanks(data, dialect)
        outside = Quotes(data, dialect).outside(blanks.starts)
        starts, stops = blanks.starts[outside], blanks.stops[outside]
        edges = [LF, CR, ord(dialect.delimiter)]
        at_edge = np.isin(data[starts - 1], edges) | np.isin(data[stops], edges)
        separates = np.full(len(starts), dialect.delimiter == " ")
        if dialect.aligned:
            separates = (stops - starts > 1) | (data[starts] == ord("\t"))
        data = data.copy()
        data[starts[separates]] = ord(dialect.delimiter)
        starts, stops = (starts + ~at_edge)[separates | at_edge], stops[separates | at_edge]
        steps = np.zeros(len(data), np.int8)
        steps[starts] += 1
        steps[stops] -= 1
        return self._with_bytes(data, np.cumsum(steps, dtype=np.int8) == 0)

    def _standardised(self, dialect: Dialect) -> "Records":
        original = text.bytes_of(self.text)
        data, quotes = _with_stand_ins(original, dialect), Quotes(original, dialect)
        marks = np.flatnonzero(data != original)
        quoted = marks[~quotes.outside(marks)]
        data[quoted] = original[quoted]
        kept = (data != FILLER) | (original == FILLER)
        if dialect.backslashes:
            escapes = _escapes(original)
            escapes = escapes[~quotes.outside(escapes)]
            data[escapes[original[escapes + 1] == QUOTE]] = QUOTE
            kept[escapes[np.isin(original[escapes + 1], [BACKSLASH, LF])]] = False
        return self._with_bytes(data, kept)

    def _with_bytes(self, data: Bytes, kept: Mask) -> "Records":
        offsets = np.append(0, np.cumsum(np.add.reduceat(kept, self.layout()[1], dtype=np.int64)))
        return Records(text.from_offsets(data[kept], offsets), self.lines, self.faults)

    def bare(self) -> pa.Array:
        """Their text without the line ends."""
        data, starts, stops = self.layout()
        bounds = np.append(np.stack([starts, stops], axis=1), len(data))
        return text.from_offsets(data, bounds).take(text.from_numpy(np.arange(0, 2 * len(self), 2)))

    def starting_with(self, start: bytes) -> Mask:
        data, starts, _ = self.layout()
        found = np.ones(len(self), np.bool_)
        for at, byte in enumerate(start):
            found &= data.take(starts + at, mode="clip") == byte
        return found

    def equal_to(self, line: bytes) -> list[int]:
        """Their positions."""
        data, starts, stops = self.layout()
        found = np.flatnonzero(stops - starts == len(line))
        for at, byte in enumerate(line[:32]):
            found = found[data[starts[found] + at] == byte] if len(found) else found
        return [at for at in found.tolist() if self.raw(at) == line]

    def without_comments(self, dialect: Dialect) -> "Records":
        return self.select(~self.starting_with(dialect.comment.encode())) if dialect.comment else self

    def blank(self, dialect: Dialect) -> Mask:
        """The records of nothing but spaces, or DOS's end-of-file mark."""
        data, starts, _ = self.layout()
        blank = data[starts] <= ord(" ")
        if blank.any():
            spaces = " \x1a" if dialect.delimiter == "\t" else " \t\x1a"
            blank &= text.matches(self.text.view(pa.large_binary()), f"[{spaces}]*\r?\n")
        return blank

    def without(self, faults: dict[int, Fault]) -> "Records":
        good = np.ones(len(self), np.bool_)
        good[list(faults)] = False
        return self.select(good)

    def raw(self, at: int) -> bytes:
        """One record, without its line end."""
        return text.bytes_of(self.text[at : at + 1]).tobytes().removesuffix(b"\n").removesuffix(b"\r")


def owned_copy(data: Bytes) -> pa.BufferReader:
    """Arrow's readers may let go of their input on a thread of their own, which must not need the GIL."""
    buffer = pa.allocate_buffer(len(data))
    np.frombuffer(buffer, np.uint8)[:] = data
    return pa.BufferReader(buffer)
