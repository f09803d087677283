"""Cuts a stream into records, exactly where a strict CSV parser would, without parsing the cells."""

import io
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from batchcli.core import text
from batchcli.core.arrays import Bytes, Ints
from batchcli.core.budget import RECORD_COPIES, Budget
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, format_bytes
from batchcli.core.tuning import Tuning
from batchcli.formats.text.dialect import Dialect
from batchcli.formats.text.records import CR, LF, QUOTE, Fault, Quotes, Records, positions_of
from batchcli.kernel import abi
from batchcli.kernel.library import is_available
from batchcli.kernel.scan import find_records


def longest_record(budget: Budget | None) -> int:
    return budget.longest_record if budget else Tuning.longest_record


def too_long(name: str, line: int, budget: Budget | None, detail: str = "") -> InputError:
    most = (budget.tuning if budget else Tuning).longest_record
    limit = f"the limit of {most >> 20} MiB"
    if budget and budget.longest_record < most:
        enough = format_bytes(budget.limit_for(2 * RECORD_COPIES * most))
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
    """The stream as blocks of whole records. A block grows past `block_size` only to fit one record.

    Given the table's `width`, a stray opening quote spoils its own line and not those that follow.
    """
    pending: Bytes = np.empty(0, np.uint8)
    window, exhausted, longest = block_size, False, longest_record(budget)
    while True:
        if len(pending) < window and not exhausted:
            pending, exhausted = _fill(pending, stream, window)
        if not len(pending):
            return
        at_end = exhausted and len(pending) <= window
        records, lines_taken = whole_records(pending[:window], dialect, line, at_end, width)
        if records.is_regular and not exhausted:
            records, lines_taken = _leaving_room(records, lines_taken, window)
        if len(records):
            taken = records.size
            # After a block that a stray quote cut short, a small one keeps the cost of many such linear.
            pending, line, window = pending[taken:], line + lines_taken, min(block_size, 4 * taken + 4096)
            yield replace(records, offset=offset)
            offset += taken
        elif window >= longest:
            detail = "; a quote in it is still open" if Quotes(pending, dialect).left_open else ""
            raise too_long(name, line, budget, detail)
        else:
            window = min(2 * window, longest)


def _leaving_room(records: Records, lines: int, size: int) -> tuple[Records, int]:
    """The kernel reads a little past the last record. Leaving that one to the next block saves copying this block."""
    count = int(np.searchsorted(text.offsets_of(records.text), size - abi.PADDING, side="right")) - 1
    if not 0 < count < len(records):
        return records, lines
    return records.between(0, count), int(records.lines[count] - records.lines[0])


def _fill(pending: Bytes, stream: io.BufferedIOBase, wanted: int) -> tuple[Bytes, bool]:
    """Reads on to `wanted` bytes, and says whether the stream has ended. Its last line gets a line end."""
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


def whole_records(
    data: Bytes, dialect: Dialect, first_line: int, at_end: bool, width: int | None
) -> tuple[Records, int]:
    """The whole records at the start of `data`, and how many lines they take."""
    if dialect.uses_kernel and dialect.is_standard and is_available():
        found = find_records(data, abi.Dialect(dialect.delimiter, quoting=dialect.quoting))
        # What is left at the end has a quote that never closes.
        if found and not (at_end and found[0][-1] < len(data)):
            offsets, lines = found
            return Records(text.from_offsets(data, offsets), first_line + lines[:-1], is_regular=True), int(
                lines[-1]
            )
    line_ends = positions_of(LF, data)
    # The block's last byte may be the first half of a CRLF.
    returns = positions_of(CR, data[:-1])
    lone_returns = returns[data[returns + 1] != LF]
    if len(lone_returns) and dialect.lone_returns:
        line_ends = np.sort(np.concatenate([line_ends, lone_returns]))
    if not len(line_ends):
        return Records(text.from_offsets(data, np.zeros(1, np.int64)), line_ends), 0
    quotes = Quotes(data, dialect)
    ends_record = quotes.outside(line_ends)
    closings = quotes.early_closings
    if at_end and quotes.left_open:
        ends_record[-1] = True
        closings = np.append(closings, len(data) - 1)
    closings = closings[closings <= line_ends[ends_record].max(initial=-1)]

    faults = []
    for opening, closing in zip(quotes.opening_before(closings), closings, strict=True):
        opened, closed = (int(np.searchsorted(line_ends, at)) for at in (opening, closing))
        never_closes = data[closing] != QUOTE
        faults.append(
            (opening, _quote_fault(first_line + opened, None if never_closes else first_line + closed))
        )
        if width and closed > opened and (never_closes or _are_rows(data, line_ends, opened, dialect, width)):
            ends_record[opened], ends_record[opened + 1 :] = True, False
            break

    record_ends = line_ends[ends_record]
    data[record_ends] = LF
    lines_before = np.append(0, np.flatnonzero(ends_record) + 1)
    by_record = {int(np.searchsorted(record_ends, opening)): fault for opening, fault in reversed(faults)}
    records = Records(
        text.from_offsets(data, np.append(0, record_ends + 1)), first_line + lines_before[:-1], by_record
    )
    return records, int(lines_before[-1])


def _quote_fault(opened: int, closed: int | None) -> Fault:
    if closed is None:
        cause = "a quote opens here and never closes"
    elif closed > opened:
        cause = f"a quote opens here and is not closed properly: the next one is on line {closed}"
    else:
        cause = 'text follows a closing quote; a quote inside a quoted cell must be doubled ("")'
    return Fault(opened, cause, f"{flag('--quoting none')} reads quotes as they stand")


def _are_rows(data: Bytes, line_ends: Ints, line: int, dialect: Dialect, width: int) -> bool:
    """Whether a line and the next each have a row's delimiters, and so are not one cell's two halves."""
    bounds = [line_ends[line - 1] if line else 0, line_ends[line], line_ends[line + 1]]
    counts = (data[bounds[at] : bounds[at + 1]].tobytes().count(dialect.delimiter.encode()) for at in (0, 1))
    return all(count >= width - 1 for count in counts)
