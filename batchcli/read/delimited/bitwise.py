"""Checks a whole block of integers and decimals at once, with a bit for each byte.

It takes under half the time of the line pattern, and accepts only blocks in which every line would match that.
Any other block, such as one with exponents or a gap, goes to the pattern.
"""

import sys
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from batchcli.read.cells.kinds import MOST_PLAIN_DIGITS
from batchcli.read.delimited.records import Records
from batchcli.text import Bytes, Ints, Mask

Bits: TypeAlias = NDArray[np.uint64]

# The flags of so many bytes stay in the processor's cache.
_STEP = 256 << 10
_ALL = np.uint64(2**64 - 1)


def are_plain_numbers(
    records: Records, delimiter: int, is_float: Sequence[bool], may_be_negative: Sequence[bool]
) -> bool:
    data, starts, stops = records.layout()
    if not len(records) or sys.byteorder != "little" or not _is_below_letters(data, delimiter):
        return False
    digit, zero, minus, point, between = _flags(data, delimiter)
    line_end = _at(stops, len(digit))
    line_feed = _at(np.append(starts[1:], len(data)) - 1, len(digit))
    known = digit | minus | point | between | line_end | line_feed
    if _count(known) != len(data) or (digit == _ALL).any():
        return False

    cell_start = _next(between | line_feed)
    cell_start[0] |= 1
    cell_start[len(data) // 64] &= ~np.uint64(1 << len(data) % 64)
    after_minus, after_point, cell_end = _next(minus), _next(point), between | line_end
    first_digit = cell_start & ~minus | after_minus
    past_whole, float_end = _past(first_digit, digit), _past(after_point, digit) & ~digit
    wrong = minus & ~cell_start | (first_digit | after_point) & ~digit | _next(first_digit & zero) & digit
    if (wrong | float_end & ~cell_end).any() or _has_long_run(digit & ~past_whole):
        return False

    width, floats, negatives = len(is_float), np.array(is_float), np.array(may_be_negative)
    columns = _Columns(cell_end, width)
    # Placing the rarer kind settles the other.
    rarer_end, is_rarer = (
        (float_end, floats) if 2 * floats.sum() < width else (past_whole & cell_end, ~floats)
    )
    return (
        columns.cells == width * len(records)
        and bool((columns.before(stops) == np.arange(width - 1, columns.cells, width)).all())
        and _count(rarer_end) == is_rarer.sum() * len(records)
        and columns.are_all(rarer_end, is_rarer)
        and (
            bool((negatives | floats).all())
            or columns.are_all(_past(after_minus, digit) & cell_end, negatives)
        )
    )


class _Columns:
    """Tells a cell's column by counting the cells before its end."""

    def __init__(self, cell_end: Bits, width: int) -> None:
        self._ends, self._width = cell_end, width
        self._through = np.cumsum(np.bitwise_count(cell_end), dtype=np.int64)
        self.cells = int(self._through[-1])

    def before(self, positions: Ints) -> Ints:
        words = positions >> 6
        later = np.bitwise_count(self._ends[words] >> (positions & 63).view(np.uint64))
        cells: Ints = self._through[words] - later
        return cells

    def are_all(self, marked: Bits, is_allowed: Mask) -> bool:
        words = np.flatnonzero(marked != 0)
        marks, ends, through = marked[words], self._ends[words], self._through[words]
        while len(marks):
            # Each round takes the lowest mark of every word.
            cells = through - np.bitwise_count(ends & (marks | -marks))
            if not is_allowed[cells - cells // self._width * self._width].all():
                return False
            marks &= marks - 1
            left = np.flatnonzero(marks != 0)
            marks, ends, through = marks[left], ends[left], through[left]
        return True


def _is_below_letters(data: Bytes, delimiter: int) -> bool:
    """Whether no byte comes after 9, but for the delimiter."""
    if delimiter <= ord("9"):
        return bool(data.max() <= ord("9"))
    return bool(np.count_nonzero(data > ord("9")) == np.count_nonzero(data == delimiter))


def _flags(data: Bytes, delimiter: int) -> Bits:
    packed = np.zeros((5, len(data) // 64 + 1), np.uint64)
    for start in range(0, len(data), _STEP):
        step = data[start : start + _STEP]
        tests = [(np.greater_equal, ord("0")), *((np.equal, it) for it in (*b"0-.", delimiter))]
        for row, (test, byte) in zip(packed.view(np.uint8), tests, strict=True):
            row[start // 8 : (start + len(step) + 7) // 8] = np.packbits(test(step, byte), bitorder="little")
    packed[0] &= ~packed[4]
    return packed


def _at(positions: Ints, words: int) -> Bits:
    bits = np.zeros(words, np.uint64)
    np.add.at(bits, positions >> 6, np.uint64(1) << (positions & 63).view(np.uint64))
    return bits


def _count(bits: Bits) -> int:
    return int(np.bitwise_count(bits).sum(dtype=np.uint32))


def _next(bits: Bits, by: int = 1) -> Bits:
    moved = bits << np.uint64(by)
    moved[1:] |= bits[:-1] >> np.uint64(64 - by)
    return moved


def _past(marks: Bits, runs: Bits) -> Bits:
    """Adding a mark to a run of ones clears the run, and sets the bit after it. No run fills a word."""
    total = marks + runs
    total[1:] += total[:-1] < runs[:-1]
    return total


def _has_long_run(bits: Bits) -> bool:
    # Such a run fills a byte.
    if not (bits.view(np.uint8) == 0xFF).any():
        return False
    length = 1
    while length <= MOST_PLAIN_DIGITS:
        step = min(length, MOST_PLAIN_DIGITS + 1 - length)
        bits, length = bits & _next(bits, step), length + step
    return bool(bits.any())
