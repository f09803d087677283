"""Renders each row as text, so that a shuffle costs one random access a row, not one a cell."""

from collections.abc import Sequence
from itertools import chain, groupby
from typing import Any, Protocol

import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.changes import Changes
from batchcli.core.chunk import Cells, Chunk, Unparsed, convert, filtered
from batchcli.core.record import record
from batchcli.core.values.scalars import number_rows
from batchcli.formats.fast.plain_lines import Lines, PlainText

LEAST_ROWS_FOR_SHORTCUTS = 64


class CellStyle(Protocol):
    def is_verbatim(self, column: Unparsed, lines: Lines) -> bool:
        """Whether `encode` would leave the column's plain cells as they are, with nothing to audit."""

    def inside_quotes(self, cells: Cells) -> pa.Array | None:
        """Where `encode` would put every cell in quotes with nothing to audit, what it would put between them."""

    def audit(self, name: str, cells: Cells, row_ids: Ints, changes: Changes) -> None:
        """Counts what `encode` will change, or refuses it."""

    def encode(self, cells: Cells) -> pa.Array:
        """Each cell's text, with no nulls."""


@record
class Joined:
    """One carried column: some columns' cells with separators between them, each after its key if any."""

    positions: Sequence[int]
    keys: Sequence[str] | None = None


@record
class _Run:
    """Neighbouring cells of a plain line that can be copied as they stand."""

    first: int
    last: int


@record
class RowText:
    names: Sequence[str]
    outputs: Sequence[Joined]
    style: CellStyle
    separator: str = ","

    def render(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        lines = chunk.lines
        if lines is None or not lines.is_plain.any() or any(it.keys for it in self.outputs):
            return self._from_cells(chunk.cells(), row_ids, changes)
        pieces = [self._pieces(chunk, lines, it.positions) for it in self.outputs]
        # Cutting a piece out of a line costs about as much as parsing three cells.
        if sum(map(len, pieces)) > max(3, len(chunk.columns) // 3):
            return self._from_cells(chunk.cells(), row_ids, changes)
        plain = self._from_pieces(chunk, lines, pieces, row_ids[lines.is_plain], changes)
        if lines.is_plain.all():
            return plain
        others = self._from_cells(chunk.cells(~lines.is_plain), row_ids[~lines.is_plain], changes)
        return [text.interleave(lines.is_plain, *pair) for pair in zip(plain, others, strict=True)]

    def _from_cells(self, cells: list[Cells], row_ids: Ints, changes: Changes) -> list[pa.Array]:
        groups = [_grouped(cells, it) for it in self.outputs]
        # Two shortcuts each save a copy of the text: numbers that come joined, and quotes left to the join.
        parts: dict[int, Sequence[pa.Array | str]] = {}
        for group in chain.from_iterable(groups) if len(row_ids) >= LEAST_ROWS_FOR_SHORTCUTS else ():
            if (
                group[1:]
                and (joined := number_rows([cells[at].array for at in group], self.separator)) is not None
            ):
                parts |= dict.fromkeys(group, ()) | {group[0]: [joined]}
            elif (inside := self.style.inside_quotes(cells[group[0]])) is not None:
                parts[group[0]] = ['"', inside, '"']
        others = {at: it for at, it in enumerate(cells) if at not in parts}
        parts |= {at: [it] for at, it in self._encode(others, row_ids, changes).items()}
        return [
            self._join([parts[at] for at in it.positions if parts[at]], it.keys, len(row_ids))
            for it in self.outputs
        ]

    def _pieces(self, chunk: Chunk, lines: Lines, positions: Sequence[int]) -> list[_Run | int]:
        pieces: list[_Run | int] = []
        for at in positions:
            column = chunk.columns[at]
            if not (isinstance(column, Unparsed) and self.style.is_verbatim(column, lines)):
                pieces.append(at)
            elif pieces and isinstance(run := pieces[-1], _Run) and run.last + 1 == column.position:
                pieces[-1] = _Run(run.first, column.position)
            else:
                pieces.append(_Run(column.position, column.position))
        return pieces

    def _from_pieces(
        self, chunk: Chunk, lines: Lines, pieces: list[list[_Run | int]], row_ids: Ints, changes: Changes
    ) -> list[pa.Array]:
        plain = PlainText(lines, self.separator)
        columns = {at: chunk.columns[at] for output in pieces for at in output if isinstance(at, int)}
        cells = {
            at: it.holding(plain.cells(it.position))
            if isinstance(it, Unparsed)
            else filtered(it, lines.is_plain)
            for at, it in columns.items()
        }
        encoded = self._encode(cells, row_ids, changes)
        parts = [
            [[plain.run(it.first, it.last) if isinstance(it, _Run) else encoded[it]] for it in output]
            for output in pieces
        ]
        return [self._join(output, None, len(row_ids)) for output in parts]

    def _encode(self, cells: dict[int, Cells], row_ids: Ints, changes: Changes) -> dict[int, pa.Array]:
        for at, column in cells.items():
            self.style.audit(self.names[at], column, row_ids, changes)
        return dict(zip(cells, convert(list(cells.values()), self.style.encode), strict=True))

    def _join(
        self, parts: Sequence[Sequence[pa.Array | str]], keys: Sequence[str] | None, rows: int
    ) -> pa.Array:
        if not parts:
            return pa.repeat(text.literal(""), rows).cast(text.VIEW)
        if not keys and all(len(it) == 1 for it in parts):
            arrays: list[Any] = [it[0] for it in parts]
            return (text.concat(*arrays, separator=self.separator) if arrays[1:] else arrays[0]).cast(
                text.VIEW
            )
        # Neighbouring punctuation is joined first, since the kernel pays for each part of each row.
        merged: list[pa.Array | str] = []
        for nth, own in enumerate(parts):
            for part in (self.separator * bool(nth) + (keys[nth] if keys else ""), *own):
                if isinstance(part, str) and merged and isinstance(merged[-1], str):
                    merged[-1] += part
                elif not isinstance(part, str) or part:
                    merged.append(part)
        return text.concat(*merged).cast(text.VIEW)


def _grouped(cells: Sequence[Cells], output: Joined) -> list[list[int]]:
    """Its positions, with neighbouring columns of one type of number together."""

    def kind(at: int) -> object:
        type = cells[at].array.type
        is_number = pa.types.is_integer(type) or type in (pa.float32(), pa.float64())
        return str(type) if is_number and not output.keys else at

    return [list(group) for _, group in groupby(output.positions, kind)]
