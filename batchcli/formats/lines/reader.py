"""Reads a file that has one row on each line. A subclass for each format says what the lines hold."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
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
from batchcli.formats.text.encodings import find_undecodable
from batchcli.formats.text.records import Dialect, Fault, Records
from batchcli.formats.text.rejects import Rejected, set_aside
from batchcli.formats.text.scanning import Extent, LazyBlock, RecordFile
from batchcli.formats.typed.reader import Placed, TypedReader, place_batches

_LEAST_CHUNK_ROWS = 256
_CELL_BYTES = 8
_CHUNK_COPIES = 16


@record
class ParsedLines:
    """What a format makes of some lines."""

    arrays: list[pa.Array]  # each has a value for every line
    is_row: Mask | None = None  # false for a comment or a blank line
    errors: dict[int, str] = field(default_factory=dict)  # what is wrong with each bad line, by position


@record
class LineBlock:
    """The good rows and the bad records of a block of lines."""

    extent: Extent
    arrays: list[pa.Array]
    rejected: list[Rejected]

    @property
    def held_bytes(self) -> int:
        return sum(array.get_total_buffer_size() for array in self.arrays)


class LineFile(RecordFile[LineBlock]):
    record_dialect: Dialect = Dialect(quoting=False, lone_returns=False)

    @abstractmethod
    def parse_lines(self, lines: pa.Array) -> ParsedLines:
        """Parse lines, which are valid UTF-8 and have no line ends. Any thread may call this."""

    def observe(self, arrays: list[pa.Array]) -> None:
        """Learn from the rows of one block what `make_schema` needs to know. The blocks come in order."""

    @abstractmethod
    def make_schema(self) -> pa.Schema:
        """Return the file's columns, once all its blocks have been observed."""

    def make_batches(
        self, arrays: list[pa.Array], positions: Sequence[int], context: Context
    ) -> Iterator[pa.RecordBatch]:
        """Turn the parsed arrays of a block into the columns at these positions of the schema."""
        yield pa.record_batch([arrays[position] for position in positions], [""] * len(positions))

    @property
    def header_lines(self) -> int:
        """The number of lines above the first row."""
        return self.options.skip_rows or 0

    def block_bytes(self, context: Context) -> int:
        """Return how many bytes of the file to parse at a time."""
        return context.chunk_size(1)

    def step_bytes(self, width: int, context: Context) -> int:
        # A chunk has a cost for each column, so a chunk of a wide table needs some rows to be worth that.
        least = min(_LEAST_CHUNK_ROWS * _CELL_BYTES * width, context.budget.room // _CHUNK_COPIES)
        return max(super().step_bytes(width, context), least)

    def scan(self, context: Context) -> None:
        for block in self.scan_blocks(
            self.parse_block, self._parse_again, self.block_bytes(context), context
        ):
            self.observe(block.arrays)

    @classmethod
    def unify_columns(cls, readers: Sequence[Self], context: Context) -> None:
        for reader in readers:
            reader.declare(reader.make_schema(), reader.rows)
            TypedReader.scan(reader, context)

    def are_rows(self, records: Records) -> Mask:
        is_row = records.lines > self.header_lines
        if self.options.comment:
            is_row &= ~records.start_with(self.options.comment.encode())
        return is_row

    def parse_block(self, block: Records) -> LineBlock:
        """Parse a block of lines into arrays.

        Comments are left out, and lines that can't be decoded or parsed are rejected.
        """
        is_row = self.are_rows(block)
        undecodable = find_undecodable(block, self.source.encoding)
        faults = {position: fault for position, fault in undecodable.items() if is_row[position]}
        is_row[list(faults)] = False
        parsed_positions = np.flatnonzero(is_row)
        parsed = self.parse_lines(block.select(is_row).strip_line_ends())
        if parsed.is_row is not None:
            is_row[parsed_positions] = parsed.is_row
        for index, cause in parsed.errors.items():
            position = int(parsed_positions[index])
            faults[position] = Fault(int(block.lines[position]), cause)
            is_row[position] = False
        is_good_row = is_row[parsed_positions]
        arrays = parsed.arrays
        if not is_good_row.all():
            arrays = [array.filter(text.from_numpy(is_good_row)) for array in arrays]
        rejected = set_aside(self.name, self.source.encoding, block, faults, is_row) if faults else []
        return LineBlock(Extent.of(block, int(is_good_row.sum())), arrays, rejected)

    def _parse_again(self, block: Records, extent: Extent) -> LineBlock:
        return self.parse_block(block)

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        def load(block: LazyBlock[LineBlock]) -> tuple[int, LineBlock]:
            return block.first_row, block.load()

        blocks = self.block_index.blocks(span, context.budget)
        for first_row, block in context.map(load, blocks, lambda block: 2 * block.extent.size):
            yield from place_batches(self.make_batches(block.arrays, positions, context), first_row)


def take_only_items(lists: pa.Array) -> pa.Array:
    """Return the item of each list, for lists that have at most one. An empty list gives null."""
    bounds, items = list_parts(lists)
    return items.take(pa.array(bounds[:-1], mask=np.diff(bounds) == 0))


def would_be_rounded(numerals: pa.Array) -> Mask:
    """Return for each numeral whether it is an integer that a float can't hold exactly."""
    is_rounded = np.zeros(len(numerals), np.bool_)
    long = np.flatnonzero(text.byte_lengths(numerals) > MOST_PLAIN_DIGITS)
    if len(long):
        kinds = classify(numerals.take(long), Notation(), Kind.FLOAT)
        is_rounded[long] = kinds & np.uint32(Kind.INEXACT | Kind.HUGE) != 0
    return is_rounded
