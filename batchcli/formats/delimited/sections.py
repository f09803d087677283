"""Cuts a large text file between records, so that a cluster's workers can each scan a section.

A line break may lie inside a quoted cell, so a worker can only guess where its first record starts. The
section before it ends at the truth, and one that guessed wrong is measured again.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.record import record
from batchcli.formats.delimited.text_table import TextTable
from batchcli.formats.text.chunker import whole_records
from batchcli.formats.text.records import LF, Records, positions_of

_SAMPLE_BYTES = 1 << 16
_MOST_GUESSES = 50


@record
class Section:
    start: int
    stop: int
    line: int

    def records(self, table: TextTable, block_size: int, context: Context) -> Iterator[Records]:
        for records in table.records(block_size, context.budget, (self.start, self.line)):
            yield records.between(0, records.count_before(self.stop))
            if records.offset + records.size >= self.stop:
                return


def find_sections(table: TextTable, size: int, block_size: int, context: Context) -> list[Section]:
    first = next(table.records(_SAMPLE_BYTES, context.budget), None)
    if first is None:
        return []
    start, line, found = first.offset, int(first.lines[0]), []
    spans = [range(at, at + size) for at in range(start, table.source.size, size)]
    for span, guessed in zip(spans, context.spread(partial(_guess, table, block_size), spans), strict=True):
        if start >= span.stop:
            continue
        if guessed and guessed[0] == start:
            _, stop, lines = guessed
        else:
            (stop, lines), *_ = context.spread(
                partial(_measure, table, block_size), [Section(start, span.stop, line)]
            )
        found.append(Section(start, stop, line))
        start, line = stop, line + lines
    return [it for it in found if it.start < table.source.size]


def _measure(table: TextTable, block_size: int, rough: Section, context: Context) -> tuple[int, int]:
    """Where the first record after the section starts, and how many lines come before that."""
    for records in table.records(block_size, context.budget, (rough.start, rough.line)):
        if (inside := records.count_before(rough.stop)) < len(records):
            return records.between(inside).offset, int(records.lines[inside]) - rough.line
    return table.source.size + 1, 0


def _guess(table: TextTable, block_size: int, span: range, context: Context) -> tuple[int, int, int] | None:
    before = min(span.start, 1)
    sample = np.frombuffer(table.source.head(_SAMPLE_BYTES, span.start - before), np.uint8)
    starts = (positions_of(LF, sample)[:_MOST_GUESSES] + 1).tolist() if before else [0]
    if not starts:
        return None
    best = next((it for it in starts if _looks_like_rows(sample[it:].copy(), table)), starts[0])
    start = span.start - before + best
    with suppress(InputError):
        return start, *_measure(table, block_size, Section(start, span.stop, 1), context)
    return None


def _looks_like_rows(sample: np.ndarray, table: TextTable) -> bool:
    records = (
        whole_records(sample, table.dialect, 1, False, None)[0].without_comments(table.dialect).between(0, 10)
    )
    counts = records.tidied(table.dialect).cell_counts(table.dialect) if len(records) else np.zeros(1)
    return not records.faults and bool((counts == len(table.names)).all())
