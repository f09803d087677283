"""Encodes each row as text, and joins the rows of each batch."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.chunk import Cells, Chunk, convert_columns
from batchcli.core.notes import Changes
from batchcli.core.record import record


class CellStyle(Protocol):
    @property
    def may_refuse(self) -> bool: ...

    @property
    def delimiter(self) -> str:
        """Empty for JSON."""

    @property
    def words(self) -> Sequence[str]:
        """What `encode` writes for null, NaN, infinity and minus infinity."""

    def is_plain(self, type: pa.DataType) -> bool:
        """Whether it writes values of this type as any JSON or CSV would."""

    def audit(self, name: str, cells: Cells, row_ids: Ints, changes: Changes) -> None:
        """Counts what `encode` will change, or refuses it."""

    def encode(self, cells: Cells) -> pa.Array:
        """Each cell's text, with no nulls."""


@record
class Joined:
    """One encoded column: some columns' cells with separators between them, each after its key if any."""

    positions: Sequence[int]
    keys: Sequence[str] | None = None
    end: str = ""


@record
class Group:
    """Something of each row of a batch, with text between two rows."""

    items: int | Ints  # which of the outputs, or a number for each row
    between: str
    bounds: Ints | None = None  # of each batch's numbers, if not one a row. Only `RowText` itself takes them


# A piece of a batch's text. An array has a number for each batch.
Piece: TypeAlias = str | Ints | Group


@record
class RowText:
    names: Sequence[str]
    outputs: Sequence[Joined]
    style: CellStyle
    separator: str

    @property
    def may_refuse(self) -> bool:
        return self.style.may_refuse

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        cells = chunk.cells()
        for name, column in zip(self.names, cells, strict=True):
            self.style.audit(name, column, row_ids, changes)
        encoded = convert_columns(cells, self.style.encode)
        return [self._join(encoded, it, chunk.rows).cast(text.VIEW) for it in self.outputs]

    def punctuated(self, output: Joined) -> list[tuple[str, int]]:
        """Each of its columns, after the text that goes before it."""
        return [
            ((self.separator if nth else "") + (output.keys[nth] if output.keys else ""), at)
            for nth, at in enumerate(output.positions)
        ]

    def _join(self, encoded: Sequence[pa.Array], output: Joined, rows: int) -> pa.Array:
        if output.keys or output.end:
            parts = (it for before, at in self.punctuated(output) for it in (before, encoded[at]))
            return text.concat(*parts, output.end)
        arrays = [encoded[at] for at in output.positions] or [pa.repeat(text.literal(""), rows)]
        return text.concat(*arrays, separator=self.separator) if arrays[1:] else arrays[0]

    def batches(self, pieces: Sequence[Piece], rows: Sequence[pa.Array], bounds: Ints) -> memoryview:
        """The text of all batches, from encoded rows in plan order."""

        def of_each_batch(piece: Piece) -> pa.Array | str:
            if not isinstance(piece, Group):
                return piece if isinstance(piece, str) else text.from_numpy(piece)
            items = rows[piece.items] if isinstance(piece.items, int) else text.from_numpy(piece.items)
            return text.join_groups(
                items.cast(text.TEXT), bounds if piece.bounds is None else piece.bounds, piece.between
            )

        parts = list(map(of_each_batch, pieces))
        return text.bytes_of(text.concat(*parts) if parts[1:] else parts[0]).data
