"""Computed columns that wait for later passes: in memory while they are small, and then in temporary files."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TypeAlias

import pyarrow as pa
import xxhash

from batchcli.core import prices, text
from batchcli.core.arrays import Ints
from batchcli.core.context import Context
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag
from batchcli.core.paths import display_path, join_path
from batchcli.core.record import record
from batchcli.runtime.storage import files
from batchcli.runtime.storage.scratch import spilling, unique_name

# Pieces stay in memory until they take this share of the room.
_MEMORY_SHARE = 1 / 8


@record
class SpilledPiece:
    """The values of some consecutive rows, in a temporary file."""

    path: str
    schema: pa.Schema
    num_rows: int
    nbytes: int
    checksum: int

    @classmethod
    def write(cls, batch: pa.RecordBatch, folder: str) -> "SpilledPiece":
        # A cluster may run a task twice, so each attempt has a name of its own.
        path = join_path(folder, unique_name())
        data = batch.serialize()
        with spilling(path):
            files.write_private(path, [data])
        return cls(path, batch.schema, batch.num_rows, batch.nbytes, xxhash.xxh3_64_intdigest(data))

    def read(self) -> pa.RecordBatch:
        with spilling(self.path):
            data = files.read(self.path)
        if xxhash.xxh3_64_intdigest(data) != self.checksum:
            raise OutputError(
                f"{display_path(self.path)}: the temporary file has changed since it was written",
                f"check that disk, or name another with {flag('--temp-dir')}",
            )
        return pa.ipc.read_record_batch(pa.py_buffer(data), self.schema)


Piece: TypeAlias = pa.RecordBatch | SpilledPiece


def hand_over(batch: pa.RecordBatch, shared_folder: str | None) -> Piece:
    """Return a piece as a task gives it back. A cluster's workers write theirs to the folder that they share."""
    return batch if shared_folder is None else SpilledPiece.write(batch, shared_folder)


class PieceKeeper:
    """Decides, as the pieces come from the tasks, which of them stay in memory."""

    def __init__(self, names: str, context: Context) -> None:
        """`names` lists the columns, for a message."""
        self._names = names
        self._context = context
        self._room = int(context.budget.room * _MEMORY_SHARE * context.tuning.kept_share)
        self.shared_folder = context.scratch.new_folder() if context.cluster else None
        self._folder = self.shared_folder

    def keep(self, piece: Piece) -> Piece:
        """Return the piece with its memory reserved, or else a temporary file that holds it."""
        if isinstance(piece, SpilledPiece):
            return piece
        budget = self._context.budget
        self._room -= piece.nbytes
        if self._room >= 0 and budget.fits(piece.nbytes):
            budget.reserve(prices.derived_values(self._names, piece.nbytes))
            return piece
        self._folder = self._folder or self._context.scratch.new_folder()
        return SpilledPiece.write(piece, self._folder)


class KeptColumns:
    """Columns that are stored as consecutive pieces, and can be read by any span of rows."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        self._starts = list(accumulate((piece.num_rows for piece in pieces), initial=0))

    def _overlaps(self, span: range) -> Iterator[tuple[Piece, range]]:
        """Yield each piece that has some of these rows, with their positions in that piece."""
        for number in range(bisect_right(self._starts, span.start) - 1, bisect_left(self._starts, span.stop)):
            start, stop = self._starts[number : number + 2]
            if rows := range(max(span.start, start) - start, min(span.stop, stop) - start):
                yield self._pieces[number], rows

    def piece_sizes(self, span: range) -> list[int]:
        """Return how many of these rows each piece has, for reading them a piece at a time."""
        return [len(rows) for _, rows in self._overlaps(span)]

    def bytes_in(self, span: range) -> int:
        """Return the rough size of these rows."""
        return sum(piece.nbytes * len(rows) // piece.num_rows for piece, rows in self._overlaps(span))

    def read(self, span: range) -> dict[str, pa.Array]:
        """Return the values of every column in a span that is not empty."""
        batches = []
        for piece, rows in self._overlaps(span):
            batch = piece.read() if isinstance(piece, SpilledPiece) else piece
            batches.append(batch.slice(rows.start, len(rows)))
        return {name: text.combine([batch[name] for batch in batches]) for name in batches[0].schema.names}

    def take(self, names: Sequence[str], rows: Ints) -> list[pa.Array]:
        """Return some columns at these ascending rows, of which there must be some. One piece is read at a time."""
        parts = []
        first = bisect_right(self._starts, rows[0]) - 1
        for number in range(first, bisect_right(self._starts, rows[-1])):
            start, stop = rows.searchsorted(self._starts[number : number + 2])
            if start < stop:
                piece = self._pieces[number]
                batch = piece.read() if isinstance(piece, SpilledPiece) else piece
                parts.append(
                    batch.select(names).take(text.from_numpy(rows[start:stop] - self._starts[number]))
                )
        return [text.combine([part[name] for part in parts]) for name in names]
