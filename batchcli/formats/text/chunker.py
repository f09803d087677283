"""Cuts a file or a live stream into blocks of whole records, exactly where a strict CSV parser would.

The cells are not parsed here.
"""

import codecs
import io
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from batchcli.core import prices, text
from batchcli.core.arrays import Bytes, Ints, Mask
from batchcli.core.budget import Budget
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, format_bytes
from batchcli.core.prices import RECORD_COPIES
from batchcli.core.tuning import Tuning
from batchcli.formats.text.encodings import UTF8, convert_to_utf8
from batchcli.formats.text.records import CR, LF, QUOTE, Dialect, Fault, Quotes, Records, find_byte
from batchcli.kernel import abi
from batchcli.kernel.library import is_available
from batchcli.kernel.scan import find_records
from batchcli.runtime.storage.compression import decompress_blocks
from batchcli.runtime.storage.read_ahead import LocalFile


def longest_record(budget: Budget | None) -> int:
    """Return the most bytes that one record may have."""
    return budget.longest_record if budget else Tuning.longest_record


def record_too_long(name: str, line: int, budget: Budget | None, detail: str = "") -> InputError:
    """Return the error for a record that is longer than `longest_record` allows."""
    fixed_limit = (budget.tuning if budget else Tuning).longest_record
    limit = f"the limit of {fixed_limit >> 20} MiB"
    if budget and budget.longest_record < fixed_limit:
        enough = format_bytes(budget.limit_for(2 * RECORD_COPIES * fixed_limit))
        limit = (
            f"the {format_bytes(budget.longest_record)} that {flag('--memory-limit')} has room for ({enough} "
            f"would do for any)"
        )
    return InputError(f"{name}, line {line}: the record is longer than {limit}{detail}")


def read_records(
    stream: io.BufferedIOBase,
    name: str,
    dialect: Dialect,
    block_size: int,
    line: int = 1,
    width: int | None = None,
    offset: int = 0,
    budget: Budget | None = None,
) -> Iterator[Records]:
    """Yield the stream as blocks of whole records. A block grows past `block_size` only to fit one record.

    `line` and `offset` say where in the file the stream starts. For `width`, see `cut_records`.
    """
    longest_record_bytes = longest_record(budget)
    pending: Bytes = np.empty(0, np.uint8)
    window_bytes = block_size
    has_ended = False
    while True:
        if len(pending) < window_bytes and not has_ended:
            pending, has_ended = _read_more(pending, stream, window_bytes)
        if not len(pending):
            return
        at_end = has_ended and len(pending) <= window_bytes
        records, line_count = cut_records(pending[:window_bytes], dialect, line, at_end, width)
        if records.is_regular and not has_ended:
            records, line_count = _leave_padding(records, line_count, window_bytes)
        if len(records):
            size = records.size
            pending = pending[size:]
            line += line_count
            # A stray quote cuts a block short. With a small window after it, many such quotes still take linear time.
            window_bytes = min(block_size, 4 * size + 4096)
            yield replace(records, offset=offset)
            offset += size
        elif window_bytes < longest_record_bytes:
            # No record ends within the window, so look further.
            window_bytes = min(2 * window_bytes, longest_record_bytes)
        else:
            detail = "; a quote in it is still open" if Quotes(pending, dialect).left_open else ""
            raise record_too_long(name, line, budget, detail)


def _read_more(pending: Bytes, stream: io.BufferedIOBase, wanted: int) -> tuple[Bytes, bool]:
    """Return `pending` extended to `wanted` bytes, and whether the stream has ended. Its last line gets an LF."""
    if isinstance(stream, LocalFile) and (ready := stream.take_ready(len(pending), wanted)):
        return np.frombuffer(ready, np.uint8), False
    buffer = text.allocate(wanted)
    buffer[: len(pending)] = pending
    size = len(pending) + stream.readinto(buffer[len(pending) :].data)
    if size == wanted:
        return buffer, False
    if size and buffer[size - 1] != LF:
        buffer[size] = LF
        size += 1
    # A copy, so that a small file does not hold on to a whole block.
    return buffer[:size].copy(), True


def _leave_padding(records: Records, line_count: int, buffer_size: int) -> tuple[Records, int]:
    """Leave the records at the very end of the buffer to the next block. Return the others and their line count.

    The kernel reads a little past the last record, so without that room it would have to copy the block.
    """
    offsets = text.offsets_of(records.text)
    count = int(np.searchsorted(offsets, buffer_size - abi.PADDING, side="right")) - 1
    if not 0 < count < len(records):
        return records, line_count
    return records.slice(0, count), int(records.lines[count] - records.lines[0])


def cut_records(
    data: Bytes, dialect: Dialect, first_line: int, at_end: bool, width: int | None
) -> tuple[Records, int]:
    """Return the whole records at the start of `data`, and how many lines they take.

    `at_end` says that nothing follows `data`. Given the table's `width`, a stray opening quote spoils only its own
    line, and not the lines that follow. A lone CR that ends a record is overwritten in `data` by an LF.
    """
    if dialect.uses_kernel and dialect.is_standard and is_available():
        kernel_dialect = abi.KernelDialect(dialect.delimiter, quoting=dialect.quoting)
        if found := find_records(data, kernel_dialect):
            offsets, lines_before = found
            has_unclosed_quote = at_end and offsets[-1] < len(data)
            if not has_unclosed_quote:
                lines = first_line + lines_before[:-1]
                line_count = int(lines_before[-1])
                return Records(text.from_offsets(data, offsets), lines, is_regular=True), line_count

    line_ends = _find_line_ends(data, dialect)
    if not len(line_ends):
        return Records(text.from_offsets(data, np.zeros(1, np.int64)), line_ends), 0
    ends_record, quote_faults = _follow_quotes(data, line_ends, dialect, first_line, at_end, width)
    record_ends = line_ends[ends_record]
    data[record_ends] = LF
    lines_before = np.append(0, np.flatnonzero(ends_record) + 1)
    # In reverse, so that a record with several faults keeps the first.
    faults = {int(np.searchsorted(record_ends, opening)): fault for opening, fault in reversed(quote_faults)}
    records = text.from_offsets(data, np.append(0, record_ends + 1))
    return Records(records, first_line + lines_before[:-1], faults), int(lines_before[-1])


def _find_line_ends(data: Bytes, dialect: Dialect) -> Ints:
    line_feeds = find_byte(LF, data)
    if not dialect.lone_returns:
        return line_feeds
    # The block's last byte may be the first half of a CRLF.
    returns = find_byte(CR, data[:-1])
    lone_returns = returns[data[returns + 1] != LF]
    return np.sort(np.concatenate([line_feeds, lone_returns])) if len(lone_returns) else line_feeds


def _follow_quotes(
    data: Bytes, line_ends: Ints, dialect: Dialect, first_line: int, at_end: bool, width: int | None
) -> tuple[Mask, list[tuple[int, Fault]]]:
    """Return which line ends also end a record, and a fault for the opening quote of each badly quoted cell."""
    quotes = Quotes(data, dialect)
    ends_record = quotes.are_outside(line_ends)
    bad_closing_offsets = quotes.early_closings
    if at_end and quotes.left_open:
        ends_record[-1] = True
        bad_closing_offsets = np.append(bad_closing_offsets, len(data) - 1)
    # What lies after the last whole record is judged with the next block.
    bad_closing_offsets = bad_closing_offsets[bad_closing_offsets <= line_ends[ends_record].max(initial=-1)]

    faults = []
    for opening, closing in zip(quotes.find_openings(bad_closing_offsets), bad_closing_offsets, strict=True):
        opening_line = int(np.searchsorted(line_ends, opening))
        closing_line = int(np.searchsorted(line_ends, closing))
        never_closes = data[closing] != QUOTE
        fault = _quote_fault(first_line + opening_line, None if never_closes else first_line + closing_line)
        faults.append((opening, fault))
        if not width or closing_line <= opening_line:
            continue
        if never_closes or _are_two_rows(data, line_ends, opening_line, dialect, width):
            # The quote is a stray one. The block ends with its line, and the rest is cut afresh.
            ends_record[opening_line] = True
            ends_record[opening_line + 1 :] = False
            break
    return ends_record, faults


def _quote_fault(opening_line: int, closing_line: int | None) -> Fault:
    if closing_line is None:
        cause = "a quote opens here and never closes"
    elif closing_line > opening_line:
        cause = f"a quote opens here and is not closed properly: the next one is on line {closing_line}"
    else:
        cause = 'text follows a closing quote; a quote inside a quoted cell must be doubled ("")'
    return Fault(opening_line, cause, f"{flag('--quoting none')} reads quotes as ordinary characters")


def _are_two_rows(data: Bytes, line_ends: Ints, line: int, dialect: Dialect, width: int) -> bool:
    """Whether a line and the next each have a row's delimiters, and so are not two halves of one record."""
    start = line_ends[line - 1] if line else 0
    two_lines = data[start : line_ends[line]], data[line_ends[line] : line_ends[line + 1]]
    return all(
        line_bytes.tobytes().count(dialect.delimiter.encode()) >= width - 1 for line_bytes in two_lines
    )


class Arrivals:
    """The bytes of a live stream. Its start can be looked at again, and no method waits for more than it needs."""

    def __init__(self, blocks: Iterator[bytes], name: str, budget: Budget) -> None:
        self.name = name
        self.has_ended = False
        self._blocks = blocks
        self._budget = budget
        self._seen = bytearray()

    def _wait_for_block(self) -> None:
        block = next(self._blocks, b"")
        self._seen += block
        self.has_ended = not block

    def first_bytes(self, count: int) -> bytes:
        """Return the first `count` bytes, or fewer if a whole line has arrived or the stream has ended."""
        while len(self._seen) < count and LF not in self._seen and not self.has_ended:
            self._wait_for_block()
        return bytes(self._seen[:count])

    def first_lines(self, count: int) -> tuple[bytes, bool]:
        """Return the first `count` lines, and whether they are the whole input."""
        line_count = 0
        searched_bytes = 0
        while True:
            data = np.frombuffer(self._seen[searched_bytes:], np.uint8)
            is_line_end = data == LF
            is_line_end[:-1] |= (data[:-1] == CR) & (data[1:] != LF)
            line_ends = searched_bytes + np.flatnonzero(is_line_end)
            if line_count + len(line_ends) >= count:
                return bytes(self._seen[: line_ends[count - line_count - 1] + 1]), False
            if self.has_ended:
                return bytes(self._seen), True
            if len(line_ends):
                line_count += len(line_ends)
                searched_bytes = int(line_ends[-1]) + 1
            if len(self._seen) - searched_bytes > longest_record(self._budget):
                raise record_too_long(self.name, line_count + 1, self._budget)
            self._require_room(count, line_count)
            self._wait_for_block()

    def _require_room(self, wanted_lines: int, seen_lines: int) -> None:
        self._budget.check(prices.stream_head(self.name, len(self._seen), seen_lines, wanted_lines))

    def blocks(self) -> Iterator[bytes]:
        """Return the whole stream from its start, in blocks. This uses the stream up."""
        seen = bytes(self._seen)
        self._seen = bytearray()
        step = min(1 << 20, self._budget.chunk_bytes)
        blocks = chain([seen], self._blocks)
        return (block[start : start + step] for block in blocks for start in range(0, len(block), step))

    def decompressed(self, codec: str) -> "Arrivals":
        return Arrivals(decompress_blocks(self.blocks(), codec, self.name), self.name, self._budget)

    def convert_from(self, encoding: str) -> None:
        """From now on, give the stream in UTF-8, without a byte order mark."""
        if encoding != UTF8:
            self._blocks = convert_to_utf8(self.blocks(), encoding)
            self.has_ended = False
        if self.first_bytes(3) == codecs.BOM_UTF8:
            del self._seen[:3]

    def records(
        self, dialect: Dialect, width: int | None = None, offset: int = 0, line: int = 1
    ) -> Iterator[Records]:
        """Yield each record as soon as it is whole, starting at a byte `offset`, which is on `line`."""
        del self._seen[:offset]
        pending = np.empty(0, np.uint8)
        for block in chain(self.blocks(), [b""]):
            at_end = not block
            if at_end and len(pending) and pending[-1] != LF:
                block = b"\n"
            pending = np.append(pending, np.frombuffer(block, np.uint8))
            may_end_record = at_end or LF in block or CR in block
            while may_end_record and len(pending):
                records, line_count = cut_records(pending, dialect, line, at_end, width)
                if not len(records):
                    break
                yield records
                pending = pending[records.size :]
                line += line_count
            if len(pending) > longest_record(self._budget):
                raise record_too_long(self.name, line, self._budget)
