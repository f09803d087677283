"""Reads a file line by line. A format says what its lines hold."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field
from typing import Self

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Mask
from batchcli.core.arrow_types import list_parts
from batchcli.core.cell_kinds import MOST_PLAIN_DIGITS, Kind, Notation, classify
from batchcli.core.context import Context
from batchcli.core.record import record
from batchcli.formats.text.dialect import Dialect
from batchcli.formats.text.extents import Extent
from batchcli.formats.text.records import Fault, Records
from batchcli.formats.text.rejects import Rejected, set_aside
from batchcli.formats.text.scanned import RecordFile
from batchcli.formats.text.validation import undecodable
from batchcli.formats.typed.reader import Placed, TypedReader, in_sequence

_LEAST_ROWS, _CELL_BYTES, _CHUNK_COPIES = 256, 8, 16


@record
class Parsed:
    arrays: list[pa.Array]  # each has a value for every line
    is_row: Mask | None = None  # false for a comment or a blank line
    causes: dict[int, str] = field(default_factory=dict)  # of the bad lines, by position


@record
class LineBlock:
    extent: Extent
    arrays: list[pa.Array]
    rejected: list[Rejected]

    @property
    def held_bytes(self) -> int:
        return sum(it.get_total_buffer_size() for it in self.arrays)


class LineFile(RecordFile[LineBlock]):
    record_dialect: Dialect = Dialect(quoting=False, lone_returns=False)

    @property
    def header_lines(self) -> int:
        return self.options.skip_rows or 0

    @abstractmethod
    def parse(self, lines: pa.Array) -> Parsed:
        """They are valid UTF-8, and have no line ends."""

    def learn(self, arrays: list[pa.Array]) -> None:
        """Sees each block's rows, in order."""

    @abstractmethod
    def fields(self) -> pa.Schema:
        """Once it has seen them all."""

    def block_bytes(self, context: Context) -> int:
        return context.chunk_size(1)

    def step_bytes(self, width: int, context: Context) -> int:
        """A chunk has a cost for each column, so one of a wide table needs some rows to be worth it."""
        least = min(_LEAST_ROWS * _CELL_BYTES * width, context.budget.room // _CHUNK_COPIES)
        return max(super().step_bytes(width, context), least)

    def as_batches(
        self, arrays: list[pa.Array], positions: Sequence[int], context: Context
    ) -> Iterator[pa.RecordBatch]:
        yield pa.record_batch([arrays[at] for at in positions], [""] * len(positions))

    def scan(self, context: Context) -> None:
        for block in self.scan_blocks(self.block, self._again, self.block_bytes(context), context):
            self.learn(block.arrays)

    @classmethod
    def settle(cls, readers: Sequence[Self], context: Context) -> None:
        for reader in readers:
            reader.declare(reader.fields(), reader.rows)
            TypedReader.scan(reader, context)

    def are_rows(self, records: Records) -> Mask:
        is_row = records.lines > self.header_lines
        return (
            is_row & ~records.starting_with(self.options.comment.encode()) if self.options.comment else is_row
        )

    def block(self, raw: Records) -> LineBlock:
        is_row = self.are_rows(raw)
        faults = {at: it for at, it in undecodable(raw, self.source.encoding).items() if is_row[at]}
        is_row[list(faults)] = False
        positions, found = np.flatnonzero(is_row), self.parse(raw.select(is_row).bare())
        if found.is_row is not None:
            is_row[positions] = found.is_row
        for nth, cause in found.causes.items():
            at = int(positions[nth])
            faults[at], is_row[at] = Fault(int(raw.lines[at]), cause), False
        kept = is_row[positions]
        arrays = found.arrays if kept.all() else [it.filter(text.from_numpy(kept)) for it in found.arrays]
        rejected = set_aside(self.name, self.source.encoding, raw, faults, is_row) if faults else []
        return LineBlock(Extent.of(raw, int(kept.sum())), arrays, rejected)

    def _again(self, raw: Records, extent: Extent) -> LineBlock:
        return self.block(raw)

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        def load(found: tuple[int, Extent, Callable[[], LineBlock]]) -> tuple[int, LineBlock]:
            return found[0], found[2]()

        blocks = context.map(load, self.rereader.blocks(span, context.budget), lambda it: 2 * it[1].size)
        return (
            it
            for start, own in blocks
            for it in in_sequence(self.as_batches(own.arrays, positions, context), start)
        )


def only_items(lists: pa.Array) -> pa.Array:
    """Of lists that each have one item, or none."""
    bounds, items = list_parts(lists)
    return items.take(pa.array(bounds[:-1], mask=np.diff(bounds) == 0))


def rounded(words: pa.Array) -> Mask:
    """Which are whole numbers that a float can't hold."""
    is_rounded = np.zeros(len(words), np.bool_)
    if len(long := np.flatnonzero(text.byte_lengths(words) > MOST_PLAIN_DIGITS)):
        is_rounded[long] = (
            classify(words.take(long), Notation(), Kind.FLOAT) & np.uint32(Kind.INEXACT | Kind.HUGE) != 0
        )
    return is_rounded
