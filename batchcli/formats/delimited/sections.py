"""Cuts a large text file between records, so that a cluster's workers can each scan a section.

A line break may lie inside a quoted cell, so a worker can only guess where its first record starts. The section
before it shows where that record really starts, and a section whose guess was wrong is measured again.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from batchcli.core.arrays import Bytes
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.record import record
from batchcli.formats.delimited.text_table import TextTable
from batchcli.formats.text.chunker import cut_records
from batchcli.formats.text.records import LF, Records, find_byte

_SAMPLE_BYTES = 1 << 16
_MOST_GUESSES = 50


@record
class Section:
    """The records of a file that start at or after the offset `start`, and before `stop`."""

    start: int
    stop: int
    line: int  # of the first record

    def records(self, table: TextTable, block_size: int, context: Context) -> Iterator[Records]:
        for records in table.records_from(self.start, self.line, block_size, context.budget):
            yield records.slice(0, records.count_before(self.stop))
            if records.offset + records.size >= self.stop:
                return


@record
class _Measured:
    """The offsets of a section's first record and of the record after its last, and the lines between them."""

    start: int
    stop: int
    line_count: int


def find_sections(table: TextTable, size: int, block_size: int, context: Context) -> list[Section]:
    """Return sections of about `size` bytes that hold all the table's records, measured on the cluster."""
    first = next(table.records(_SAMPLE_BYTES, context.budget), None)
    if first is None:
        return []
    start = first.offset
    line = int(first.lines[0])
    spans = [range(offset, offset + size) for offset in range(start, table.source.size, size)]
    guesses = context.spread(partial(_guess_and_measure, table, block_size), spans)
    sections = []
    for span, measured in zip(spans, guesses, strict=True):
        if start >= span.stop:
            # One long record covers the whole span.
            continue
        # Each worker guessed where the first record of its span starts. After a wrong guess, measure again.
        if measured is None or measured.start != start:
            (measured,) = context.spread(
                partial(_measure, table, block_size), [Section(start, span.stop, line)]
            )
        sections.append(Section(start, measured.stop, line))
        start = measured.stop
        line += measured.line_count
    return [section for section in sections if section.start < table.source.size]


def _measure(table: TextTable, block_size: int, section: Section, context: Context) -> _Measured:
    """Read through a section whose `stop` may lie within a record, to find where the next record starts."""
    for records in table.records_from(section.start, section.line, block_size, context.budget):
        count = records.count_before(section.stop)
        if count < len(records):
            line_count = int(records.lines[count]) - section.line
            return _Measured(section.start, records.slice(count).offset, line_count)
    return _Measured(section.start, table.source.size + 1, 0)


def _guess_and_measure(table: TextTable, block_size: int, span: range, context: Context) -> _Measured | None:
    """Guess where the first record in a span of bytes starts, and measure from there. Return None if that fails."""
    # The byte before the span shows whether a line starts with it.
    sample_start = max(span.start - 1, 0)
    sample = np.frombuffer(table.source.head(_SAMPLE_BYTES, sample_start), np.uint8)
    line_starts = (find_byte(LF, sample)[:_MOST_GUESSES] + 1).tolist() if span.start else [0]
    if not line_starts:
        return None
    likely_starts = (start for start in line_starts if _starts_with_rows(sample[start:].copy(), table))
    start = sample_start + next(likely_starts, line_starts[0])
    try:
        return _measure(table, block_size, Section(start, span.stop, 1), context)
    except InputError:
        return None


def _starts_with_rows(sample: Bytes, table: TextTable) -> bool:
    """Whether the first records in the sample are well quoted, and have as many cells as the table has columns."""
    dialect = table.dialect
    records, _ = cut_records(sample, dialect, 1, False, None)
    records = records.drop_comments(dialect).slice(0, 10)
    if not len(records) or records.faults:
        return False
    return bool((records.tidy(dialect).count_cells(dialect) == len(table.names)).all())
