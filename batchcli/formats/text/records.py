"""Blocks of whole records of text, the dialect that they are written in, and where their quotes and padding are.

A record is the text of one row. It is one line, unless a quoted cell holds a line break.
"""

import re
from dataclasses import field, replace

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Bytes, Ints, Mask
from batchcli.core.record import record

LF, CR, QUOTE, BACKSLASH = b'\n\r"\\'
# A delimiter of several bytes is overwritten in place: its first byte by STAND_IN, and the others by FILLER.
STAND_IN, FILLER = b"\x1f\x1e"
# A search takes a flag for each byte, so a very long record is searched in steps of this size.
_SEARCH_BYTES = 8 << 20


@record
class Dialect:
    """How a delimited text file is written."""

    delimiter: str = ","  # a space stands for any run of spaces and tabs
    quoting: bool = True  # false where a quote is a character like any other
    padded: bool = False  # whether the spaces around cells are ignored
    aligned: bool = (
        False  # whether it takes two spaces or a tab to separate cells, which may then hold one space
    )
    backslashes: bool = (
        False  # whether a backslash within quotes escapes a quote, a line break or a backslash
    )
    comment: str | None = None  # the start of a line that is a comment
    lone_returns: bool = True  # whether a CR with no LF ends a line
    uses_kernel: bool = True  # whether the C kernel may read the text, if it is installed

    @property
    def separators(self) -> bytes:
        """The bytes that can lie between two cells, once a long delimiter has been overwritten."""
        if self.has_long_delimiter:
            return bytes([STAND_IN, FILLER])
        return b" \t" if self.delimiter == " " else self.delimiter.encode()

    @property
    def has_long_delimiter(self) -> bool:
        return len(self.delimiter.encode()) > 1

    @property
    def is_standard(self) -> bool:
        """Whether any CSV parser would cut text in this dialect into the same records."""
        return not (self.has_long_delimiter or self.backslashes or self.comment)

    @property
    def standard(self) -> "Dialect":
        """The dialect that records are in after `Records.tidy`."""
        if self.is_standard:
            return self
        delimiter = chr(STAND_IN) if self.has_long_delimiter else self.delimiter
        return replace(self, delimiter=delimiter, backslashes=False, comment=None)

    @property
    def may_not_quote(self) -> bool:
        """Whether the delimiter is so rare in text that many writers never quote a cell."""
        return self.delimiter == "\t" or self.has_long_delimiter


# For text in which only line ends matter.
LINES = Dialect(quoting=False)
# For columns that are lined up with spaces.
ALIGNED = Dialect("\t", quoting=False, aligned=True)


@record
class Fault:
    """Why a record is malformed."""

    line: int
    cause: str
    way_out: str = ""  # an option that would read the record differently
    is_bad_byte: bool = False  # whether the record is not valid in the file's encoding


def find_byte(byte: int, data: Bytes) -> Ints:
    """Return every position at which `data` has this byte."""
    if len(data) <= _SEARCH_BYTES:
        return text.true_positions(data == byte)
    starts = range(0, len(data), _SEARCH_BYTES)
    return np.concatenate([start + find_byte(byte, data[start : start + _SEARCH_BYTES]) for start in starts])


def find_runs(positions: Ints) -> tuple[Ints, Ints]:
    """Return the starts and the stops of the runs of consecutive numbers in ascending `positions`."""
    starts = positions[np.diff(positions, prepend=-2) > 1]
    stops = positions[np.diff(positions, append=-1) != 1] + 1
    return starts, stops


class _Blanks:
    """The runs of spaces in a block of text. Tabs count as spaces, unless a tab is the delimiter."""

    def __init__(self, data: Bytes, dialect: Dialect) -> None:
        is_blank = data == ord(" ")
        if dialect.delimiter != "\t" or dialect.aligned:
            is_blank |= data == ord("\t")
        self.starts, self.stops = find_runs(np.flatnonzero(is_blank))

    def skip_backward(self, positions: Ints) -> Ints:
        """Move each position that directly follows a run to the start of that run."""
        return _translate(positions, self.stops, self.starts)

    def skip_forward(self, positions: Ints) -> Ints:
        """Move each position at which a run starts to just after that run."""
        return _translate(positions, self.starts, self.stops)


def _translate(positions: Ints, sources: Ints, targets: Ints) -> Ints:
    """Replace each position that is among the ascending `sources` by the target at the same index."""
    if not len(sources):
        return positions
    nearest = np.minimum(np.searchsorted(sources, positions), len(sources) - 1)
    return np.where(sources[nearest] == positions, targets[nearest], positions)


class Quotes:
    """Tells which bytes of a block lie inside quoted cells. The block must start at the start of a record.

    Quotes can't simply be counted, because a quote in the middle of an unquoted cell (5" disk) is literal. So
    adjacent quotes are taken as a run. A run of even length changes nothing. An odd run at the start of a cell flips
    the state. Any other odd run leaves us outside, whether it closes a cell or is literal.
    """

    def __init__(self, data: Bytes, dialect: Dialect) -> None:
        if dialect.quoting and not dialect.is_standard:
            data = _hide_literal_quotes(data, dialect)
        quotes = find_byte(QUOTE, data) if dialect.quoting else np.empty(0, np.int64)
        starts, stops = find_runs(quotes)
        self._run_starts = starts
        is_odd_run = (stops - starts) % 2 == 1
        if dialect.padded and len(starts):
            blanks = _Blanks(data, dialect)
            starts = blanks.skip_backward(starts)
            stops = blanks.skip_forward(stops)
        is_cell_edge = np.zeros(256, np.bool_)
        is_cell_edge[[LF, CR, *dialect.separators]] = True
        at_cell_start = is_cell_edge[data[starts - 1]] | (starts == 0)
        at_cell_end = is_cell_edge[data.take(stops, mode="clip")] | (stops == len(data))

        # We are inside quotes after an odd number of flips since the last run that left us outside.
        flip_count = np.cumsum(is_odd_run & at_cell_start)
        flip_count_at_last_reset = np.maximum.accumulate(np.where(is_odd_run & ~at_cell_start, flip_count, 0))
        # The state before the first run, and then after each run.
        self._is_inside = np.append(False, (flip_count - flip_count_at_last_reset) % 2 == 1)
        inside_before = self._is_inside[:-1]
        inside_after = self._is_inside[1:]
        self._openings = self._run_starts[~inside_before & at_cell_start]
        # The closing quotes that more text follows within the same cell.
        self.early_closings = self._run_starts[~inside_after & (inside_before | at_cell_start) & ~at_cell_end]

    @property
    def left_open(self) -> bool:
        """Whether the block ends inside a quoted cell."""
        return bool(self._is_inside[-1])

    def are_outside(self, positions: Ints) -> Mask:
        """Return for each position whether it lies outside all quoted cells."""
        if not len(self._run_starts):
            return np.ones(len(positions), np.bool_)
        return ~self._is_inside[np.searchsorted(self._run_starts, positions)]

    def find_openings(self, positions: Ints) -> Ints:
        """Return the position of the last opening quote at or before each of these positions."""
        openings: Ints = self._openings[np.searchsorted(self._openings, positions, side="right") - 1]
        return openings


def _hide_literal_quotes(data: Bytes, dialect: Dialect) -> Bytes:
    """Return a copy in which escaped quotes, the quotes of comments, and long delimiters are overwritten."""
    data = _overwrite_long_delimiters(data, dialect)
    if dialect.backslashes:
        escaped = _find_escapes(data) + 1
        data[escaped[data[escaped] == QUOTE]] = ord("'")
    if not dialect.comment:
        return data
    # A line within a quoted cell is no comment, and a comment's quote opens no cell. Each depends on the text
    # before it, so the comments that have a quote are looked at one by one.
    comment_with_quote = rb'(?<![^\r\n])%s[^\r\n"]*+"[^\r\n]*' % re.escape(dialect.comment.encode())
    plain_dialect = replace(dialect, backslashes=False, comment=None)
    start = 0
    is_inside = False
    for comment in re.finditer(comment_with_quote, data.tobytes()):
        open_quote_prefix = np.frombuffer(b'"x' if is_inside else b"", np.uint8)
        is_inside = Quotes(
            np.append(open_quote_prefix, data[start : comment.start()]), plain_dialect
        ).left_open
        start = comment.start()
        if not is_inside:
            data[start : comment.end()] = ord("#")
    return data


def _overwrite_long_delimiters(data: Bytes, dialect: Dialect) -> Bytes:
    """Return a copy in which each delimiter of several bytes is STAND_IN and FILLERs."""
    if not dialect.has_long_delimiter:
        return data.copy()
    delimiter = dialect.delimiter.encode()
    replacement = bytes([STAND_IN, *[FILLER] * (len(delimiter) - 1)])
    return np.frombuffer(bytearray(data).replace(delimiter, replacement), np.uint8)


def _find_escapes(data: Bytes) -> Ints:
    """Return the positions of the backslashes that escape the next byte: the first, third, ... of each run."""
    backslashes = find_byte(BACKSLASH, data[:-1])
    starts, stops = find_runs(backslashes)
    place_in_run = backslashes - np.repeat(starts, stops - starts)
    escapes: Ints = backslashes[place_in_run % 2 == 0]
    return escapes


@record
class Records:
    """A block of whole records, each with its line end, which is LF or CRLF."""

    text: pa.Array
    lines: Ints  # the line on which each record starts, counting from 1
    faults: dict[int, Fault] = field(default_factory=dict)  # by the record's position in this block
    offset: int = 0  # where the block starts in the file's text, as long as its records are consecutive
    # Whether the kernel found the records. Then each quote is known to open a cell, close one or be doubled.
    is_regular: bool = False

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def size(self) -> int:
        """The number of bytes in all the records."""
        return len(text.bytes_of(self.text))

    def select(self, mask: Mask) -> "Records":
        """Return the records for which `mask` is true."""
        if mask.all():
            return self
        new_position = np.cumsum(mask) - 1
        faults = {int(new_position[old]): fault for old, fault in self.faults.items() if mask[old]}
        return Records(self.text.filter(text.from_numpy(mask)), self.lines[mask], faults, 0, self.is_regular)

    def slice(self, start: int, stop: int | None = None) -> "Records":
        """Return the records at the positions `start:stop`, without copying them."""
        positions = range(len(self))[start:stop]
        faults = {
            position - positions.start: fault
            for position, fault in self.faults.items()
            if position in positions
        }
        offsets = text.offsets_of(self.text)
        offset = self.offset + int(offsets[positions.start] - offsets[0])
        return Records(self.text[start:stop], self.lines[start:stop], faults, offset, self.is_regular)

    def drop(self, faults: dict[int, Fault]) -> "Records":
        """Return the records whose positions are not among the keys of `faults`."""
        is_good = np.ones(len(self), np.bool_)
        is_good[list(faults)] = False
        return self.select(is_good)

    def drop_comments(self, dialect: Dialect) -> "Records":
        if not dialect.comment:
            return self
        return self.select(~self.start_with(dialect.comment.encode()))

    def count_before(self, offset: int) -> int:
        """Return how many of the records start before an offset in the file's text."""
        offsets = text.offsets_of(self.text)
        return int(np.searchsorted(offsets[:-1], offset - self.offset + offsets[0]))

    def locate_starts(self) -> tuple[Bytes, Ints]:
        """Return the block's bytes, and where each record starts in them."""
        offsets = text.offsets_of(self.text)
        return text.bytes_of(self.text), offsets[:-1] - offsets[0]

    def locate(self) -> tuple[Bytes, Ints, Ints]:
        """Return what `locate_starts` does, and where each record's line end starts, which is slower to find."""
        data, starts = self.locate_starts()
        line_feeds = starts + text.byte_lengths(self.text) - 1
        ends_in_crlf = (data[line_feeds - 1] == CR) & (line_feeds > starts)
        return data, starts, line_feeds - ends_in_crlf

    def bytes_at(self, position: int) -> bytes:
        """Return one record, without its line end."""
        with_line_end = text.bytes_of(self.text[position : position + 1]).tobytes()
        return with_line_end.removesuffix(b"\n").removesuffix(b"\r")

    def strip_line_ends(self) -> pa.Array:
        """Return the text of each record, without its line end."""
        data, starts, stops = self.locate()
        bounds = np.append(np.stack([starts, stops], axis=1), len(data))
        records_and_line_ends = text.from_offsets(data, bounds)
        return records_and_line_ends.take(text.from_numpy(np.arange(0, 2 * len(self), 2)))

    def start_with(self, prefix: bytes) -> Mask:
        """Return for each record whether it starts with `prefix`."""
        data, starts = self.locate_starts()
        matches = np.ones(len(self), np.bool_)
        for index, byte in enumerate(prefix):
            matches &= data.take(starts + index, mode="clip") == byte
        return matches

    def find_equal(self, line: bytes) -> list[int]:
        """Return the positions of the records that equal `line`, apart from their line ends."""
        data, starts = self.locate_starts()
        # Most records are ruled out by their sizes, which is much quicker than looking at a byte of each.
        sizes = text.byte_lengths(self.text)
        candidates = np.flatnonzero((sizes == len(line + b"\n")) | (sizes == len(line + b"\r\n")))
        for index, byte in enumerate(line[:32]):
            if not len(candidates):
                break
            candidates = candidates[data[starts[candidates] + index] == byte]
        return [position for position in candidates.tolist() if self.bytes_at(position) == line]

    def are_blank(self, dialect: Dialect) -> Mask:
        """Return for each record whether it holds nothing but spaces, or DOS's end-of-file mark."""
        data, starts = self.locate_starts()
        is_blank = data[starts] <= ord(" ")
        if is_blank.any():
            spaces = " \x1a" if dialect.delimiter == "\t" else " \t\x1a"
            is_blank &= text.matches(self.text.view(pa.large_binary()), f"[{spaces}]*\r?\n")
        return is_blank

    def count_cells(self, dialect: Dialect) -> Ints:
        """Return the number of cells in each record. The records must have been through `tidy`."""
        data, starts = self.locate_starts()
        dialect = dialect.standard
        if len(self) == 1 and not (data == QUOTE).any():
            # A header may be millions of delimiters, whose positions would take eight times its size.
            return np.array([np.count_nonzero(data == ord(dialect.delimiter)) + 1])
        delimiters = find_byte(ord(dialect.delimiter), data)
        delimiters = delimiters[Quotes(data, dialect).are_outside(delimiters)]
        return np.diff(np.searchsorted(delimiters, starts), append=len(delimiters)) + 1

    def tidy(self, dialect: Dialect) -> "Records":
        """Return the records rewritten so that any CSV parser can read them in `dialect.standard`."""
        records = self
        if len(self) and (dialect.has_long_delimiter or dialect.backslashes):
            records = records._standardize(dialect)
            dialect = dialect.standard
        if len(self) and (dialect.padded or dialect.aligned or dialect.delimiter == " "):
            records = records._squeeze_blanks(dialect)
        return records

    def _standardize(self, dialect: Dialect) -> "Records":
        """Shorten each long delimiter to one byte, and turn backslash escapes into those of standard CSV."""
        original = text.bytes_of(self.text)
        data = _overwrite_long_delimiters(original, dialect)
        quotes = Quotes(original, dialect)
        overwritten = np.flatnonzero(data != original)
        within_quotes = overwritten[~quotes.are_outside(overwritten)]
        data[within_quotes] = original[within_quotes]
        is_kept = (data != FILLER) | (original == FILLER)
        if dialect.backslashes:
            escapes = _find_escapes(original)
            escapes = escapes[~quotes.are_outside(escapes)]
            data[escapes[original[escapes + 1] == QUOTE]] = QUOTE
            is_kept[escapes[np.isin(original[escapes + 1], [BACKSLASH, LF])]] = False
        return self._keep_bytes(data, is_kept)

    def _squeeze_blanks(self, dialect: Dialect) -> "Records":
        """Remove the runs of blanks that pad cells, and make one delimiter of each run that separates cells."""
        data = text.bytes_of(self.text)
        blanks = _Blanks(data, dialect)
        is_outside = Quotes(data, dialect).are_outside(blanks.starts)
        starts = blanks.starts[is_outside]
        stops = blanks.stops[is_outside]
        edges = [LF, CR, ord(dialect.delimiter)]
        is_padding = np.isin(data[starts - 1], edges) | np.isin(data[stops], edges)
        if dialect.aligned:
            separates = (stops - starts > 1) | (data[starts] == ord("\t"))
        else:
            separates = np.full(len(starts), dialect.delimiter == " ")
        data = data.copy()
        data[starts[separates]] = ord(dialect.delimiter)

        # A run that separates cells keeps its first byte. The running sum of `steps` is 1 over the bytes that go.
        is_cut = separates | is_padding
        steps = np.zeros(len(data), np.int8)
        steps[(starts + ~is_padding)[is_cut]] += 1
        steps[stops[is_cut]] -= 1
        return self._keep_bytes(data, np.cumsum(steps, dtype=np.int8) == 0)

    def _keep_bytes(self, data: Bytes, is_kept: Mask) -> "Records":
        """Return records made of the kept bytes of `data`, which is an edited copy of this block's bytes."""
        _, starts = self.locate_starts()
        sizes = np.add.reduceat(is_kept, starts, dtype=np.int64)
        offsets = np.append(0, np.cumsum(sizes))
        return Records(text.from_offsets(data[is_kept], offsets), self.lines, self.faults)
