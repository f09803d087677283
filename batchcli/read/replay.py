"""A shard folder as a source of rows and a plan: its batches in the order in which `split` would have printed them.

That order is by epoch, then by split, with the ranks taking turns batch by batch. The source has the rows in just that
order, so the plan ascends, and the shards are read once from end to end.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, chain, groupby

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints, bounds_of, index_type, positions_within
from batchcli.core.arrow_types import list_parts, recast, working_type
from batchcli.core.chunk import Cells, Chunk, LazyChunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.plan import Batches, Plan
from batchcli.formats.shard import StoredRows
from batchcli.read.shard_reader import RowCursor, ShardReader, join_pieces
from batchcli.shards.manifest import ShardRecord

# The column of row numbers that some formats keep beside the schema. No real column has this name.
ROW_IDS = Column(pa.field("\0row ids", pa.int64()))
_LEAST_PIECE_BYTES = 64 << 10


@dataclass(frozen=True)
class ShardSequence:
    """The shards of one split in one epoch, from each rank's batch number `start` on."""

    epoch: int
    split: str | None
    shards: Sequence[ShardRecord]  # rank after rank
    start: int
    ranks: int | None  # how many take turns, unless the shards are those of just one

    @cached_property
    def rows(self) -> int:
        return sum(shard.rows - self._skipped_rows(shard) for shard in self.shards)

    def _skipped_rows(self, shard: ShardRecord) -> int:
        return shard.batch_bounds[max(self.start - shard.first_batch, 0)]

    def by_rank(self) -> list["ShardSequence"]:
        return [
            replace(self, shards=list(shards)) for _, shards in groupby(self.shards, lambda shard: shard.rank)
        ]

    def batches_in_turn(self) -> "BatchList":
        """Return the batches in the order in which they are printed."""
        counts = np.array([shard.batches for shard in self.shards])
        numbers = np.repeat([shard.first_batch for shard in self.shards], counts) + positions_within(counts)
        _, rank_of_shard = np.unique([shard.rank or 0 for shard in self.shards], return_inverse=True)
        ranks = np.repeat(rank_of_shard, counts)
        order = np.lexsort((ranks, numbers))
        order = order[numbers[order] >= self.start]
        tokens = None
        if self.shards[0].batch_tokens is not None:
            tokens = np.fromiter(
                chain.from_iterable(shard.batch_tokens or () for shard in self.shards), np.int64
            )[order]
        return BatchList(batch_sizes(self.shards)[order], numbers[order], ranks[order], tokens)

    def cut(self, least_rows: int) -> Iterator["ShardSequence"]:
        """Yield consecutive parts of at least so many rows. Shards that share a batch number are never parted."""
        part: list[ShardRecord] = []
        rows = stop_batch = 0
        for shard in sorted(self.shards, key=lambda shard: shard.first_batch):
            if rows >= least_rows and shard.first_batch >= stop_batch:
                yield replace(self, shards=sorted(part, key=_rank_of))
                part = []
                rows = 0
            part.append(shard)
            rows += shard.rows
            stop_batch = max(stop_batch, shard.stop_batch)
        yield replace(self, shards=sorted(part, key=_rank_of))

    def plan(self, first_row: int) -> Plan:
        """Return the plan of these batches, whose rows are the source's from `first_row` on."""
        batches = self.batches_in_turn()
        stop = first_row + self.rows
        rows = np.arange(first_row, stop, dtype=index_type(stop))
        return Plan(
            Batches(rows, bounds_of(batches.sizes)),
            self.epoch,
            total_batches=max(shard.stop_batch for shard in self.shards),
            first=int(batches.numbers[0]) * (self.ranks or 1),
            split=self.split,
            rank=None if self.ranks else self.shards[0].rank,
            ranks=self.ranks,
            tokens=batches.tokens,
        )

    def open_rows(
        self, span: range, reader: ShardReader, piece_bytes: int, context: Context, ahead: int | None
    ) -> RowCursor:
        """Return a cursor over these of the rows of a sequence that has one rank, reading only the shards with them."""
        skipped = self._skipped_rows(self.shards[0])
        starts = list(accumulate((shard.rows for shard in self.shards), initial=-skipped))
        first = bisect_right(starts, span.start) - 1
        shards = [
            shard
            for shard, start in zip(self.shards[first:], starts[first:], strict=False)
            if start < span.stop
        ]
        cursor = RowCursor(reader.read_pieces(shards, piece_bytes, context, ahead))
        cursor.skip(span.start - starts[first])
        return cursor


@dataclass(frozen=True)
class BatchList:
    """Some facts about each of a sequence's batches."""

    sizes: Ints
    numbers: Ints
    ranks: Ints  # as positions among the sequence's ranks
    tokens: Ints | None

    @cached_property
    def bounds(self) -> Ints:
        return bounds_of(self.sizes)

    def batch_of(self, rows: Ints) -> Ints:
        """Return the position of the batch that holds each of these rows."""
        return self.bounds.searchsorted(rows, "right") - 1

    def rows_by_rank(self, stop: int, rank_count: int) -> Ints:
        """Return how many of the first `stop` rows each rank has."""
        sizes = np.diff(np.minimum(self.bounds, stop))
        return np.bincount(self.ranks, sizes, rank_count).astype(np.int64)


def _rank_of(shard: ShardRecord) -> int:
    return shard.rank or 0


def batch_sizes(shards: Sequence[ShardRecord]) -> Ints:
    """Return the row count of each batch of these shards, in their order."""
    bounds: Ints = np.fromiter(chain.from_iterable(shard.batch_bounds for shard in shards), np.int64)
    steps = np.diff(bounds)
    # The bounds of each shard rise from 0, so a step down lies between two shards.
    return steps[steps > 0]


class ReplayedRows:
    """The rows of some sequences, one after another. It is a `RowSource`.

    With `copies_json` set to True or False, chunks have all columns, as `ShardDecoder.cells_for_json` gives them.
    """

    def __init__(
        self, reader: ShardReader, sequences: Sequence[ShardSequence], copies_json: bool | None = None
    ) -> None:
        self._reader = reader
        self._sequences = sequences
        self._copies_json = copies_json
        self.starts = list(accumulate((sequence.rows for sequence in sequences), initial=0))
        self.rows = self.starts[-1]
        self._position_of = {
            name: position for position, name in enumerate([*reader.schema.names, ROW_IDS.name])
        }
        # An array pads all its batches to one width, which must be undone for each batch as a whole.
        self._is_overpadded = reader.format.is_one_array and bool(reader.manifest.lengths)

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return (
            (sequence.rows, sum(map(self._reader.estimate_bytes, sequence.shards)))
            for sequence in self._sequences
        )

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        for number in range(bisect_right(self.starts, span.start) - 1, len(self._sequences)):
            start, stop = self.starts[number : number + 2]
            if start >= span.stop:
                return
            rows = range(max(span.start, start) - start, min(span.stop, stop) - start)
            yield from self._read_sequence(self._sequences[number], rows, columns, context)

    def _read_sequence(
        self, sequence: ShardSequence, span: range, columns: Sequence[Column], context: Context
    ) -> Iterator[LazyChunk]:
        """Yield these rows of a sequence. Each chunk takes from every rank's shards the rows that it needs next."""
        batches = sequence.batches_in_turn()
        chunk_bytes = context.chunk_size(len(self._reader.schema))
        cursors = self._open_ranks(sequence, batches, span, chunk_bytes, context)
        total_bytes = sum(map(self._reader.estimate_bytes, sequence.shards))
        row_bytes = total_bytes / sum(shard.rows for shard in sequence.shards)
        start = span.start
        while start < span.stop:
            stop = min(start + max(int(chunk_bytes / row_bytes), 1), span.stop)
            if self._is_overpadded:
                # Padding is narrowed batch by batch, so the chunk must end where a batch does.
                stop = min(int(batches.bounds[batches.bounds.searchsorted(stop)]), span.stop)
            batch_of_row = batches.batch_of(np.arange(start, stop))
            rank_of_row = batches.ranks[batch_of_row]
            rows_per_rank = np.bincount(rank_of_row, minlength=len(cursors)).tolist()
            stored_runs = [
                run
                for cursor, count in zip(cursors, rows_per_rank, strict=True)
                for run in cursor.take(count)
            ]
            size = sum(array.nbytes for run in stored_runs for array in run)
            ranks = rank_of_row if len(cursors) > 1 else None
            yield LazyChunk(
                stop - start, size, partial(self._decode, columns, stored_runs, ranks, batch_of_row)
            )
            # The rows at hand tell more about the next ones than the size of the files does.
            row_bytes = max(size / (stop - start), row_bytes / 2, 1)
            start = stop

    def _open_ranks(
        self, sequence: ShardSequence, batches: BatchList, span: range, chunk_bytes: int, context: Context
    ) -> list[RowCursor]:
        """Return, for each rank, a cursor over its share of these rows."""
        ranks = sequence.by_rank()
        starts = batches.rows_by_rank(span.start, len(ranks)).tolist()
        stops = batches.rows_by_rank(span.stop, len(ranks)).tolist()
        piece_bytes = max(chunk_bytes // len(ranks), min(_LEAST_PIECE_BYTES, chunk_bytes))
        ahead = None if len(ranks) == 1 else 1
        return [
            rank.open_rows(range(start, stop), self._reader, piece_bytes, context, ahead)
            if start < stop
            else RowCursor(iter(()))
            for rank, start, stop in zip(ranks, starts, stops, strict=True)
        ]

    def _decode(
        self,
        columns: Sequence[Column],
        pieces: list[StoredRows],
        rank_of_row: Ints | None,
        batch_of_row: Ints,
    ) -> Chunk:
        """Decode stored rows into a chunk.

        `pieces` has all the rows of one rank before those of the next. `rank_of_row` gives the order to restore.
        """
        reader = self._reader
        positions = [self._position_of[column.name] for column in columns]
        with reader.decoding():
            stored = join_pieces(pieces)
            if rank_of_row is not None:
                order = np.empty(len(rank_of_row), np.int64)
                order[np.argsort(rank_of_row, kind="stable")] = np.arange(len(order))
                stored = [array.take(text.from_numpy(order)) for array in stored]
            if self._is_overpadded:
                stored = self._narrow_padding(stored, batch_of_row)
            if self._copies_json is None:
                cells = [
                    stored_cells
                    if stored_cells.decoder
                    else Cells(recast(stored_cells.array, working_type(column.type)), column.type)
                    for stored_cells, column in zip(reader.cells(stored, positions), columns, strict=True)
                ]
                return Chunk(len(batch_of_row), cells)
            chunk = reader.cells_for_json(stored, self._copies_json)
            row_ids = reader.values(stored, [len(reader.schema)]) if reader.has_row_ids else []
            all_cells = [*chunk.columns, *(Cells(values, ROW_IDS.type) for values in row_ids)]
            return replace(chunk, columns=[all_cells[position] for position in positions])

    def _narrow_padding(self, stored: StoredRows, batch_of_row: Ints) -> StoredRows:
        """Cut the padded lists of whole batches back to the longest list of their own batch."""
        manifest = self._reader.manifest
        batch_starts = np.flatnonzero(np.diff(batch_of_row, prepend=-1))
        rows_by_batch = np.diff(batch_starts, append=len(batch_of_row))
        narrowed = list(stored)
        for name, lengths_name in manifest.lengths.items():
            lengths = stored[self._position_of[lengths_name]].to_numpy()
            longest = np.maximum(np.maximum.reduceat(lengths, batch_starts), manifest.widths.get(name, 0))
            widths = np.repeat(longest, rows_by_batch)
            starts, items = list_parts(stored[self._position_of[name]])
            kept = items.take(pa.array(np.repeat(starts[:-1], widths) + positions_within(widths)))
            narrowed[self._position_of[name]] = pa.LargeListArray.from_arrays(
                pa.array(bounds_of(widths)), kept
            )
        return narrowed
