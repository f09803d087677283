"""Shortcuts from cells to a row's text."""

from collections.abc import Sequence
from itertools import chain, groupby

import numpy as np
import orjson
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import is_text
from batchcli.core.changes import Changes
from batchcli.core.chunk import Cells, Chunk, Unparsed, filtered
from batchcli.core.record import record
from batchcli.core.tuning import Tuning
from batchcli.core.values.json_cells import JsonCells, escaped
from batchcli.formats.fast.plain_lines import Lines, PlainText
from batchcli.formats.text.records import positions_of
from batchcli.formats.text.row_text import CellStyle, Joined, RowText

_LEAST_ROWS_FOR_SHORTCUTS = 64


@record
class _Run:
    """Neighbouring cells of a plain line that can be copied as they stand."""

    first: int
    last: int


class FastRowText(RowText):
    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        lines = chunk.raw
        if not isinstance(lines, Lines) or not lines.is_plain.any() or any(it.keys for it in self.outputs):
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
        for group in chain.from_iterable(groups) if len(row_ids) >= _LEAST_ROWS_FOR_SHORTCUTS else ():
            if (
                group[1:]
                and (joined := number_rows([cells[at].array for at in group], self.separator)) is not None
            ):
                parts |= dict.fromkeys(group, ()) | {group[0]: [joined]}
            elif (inside := self._inside_quotes(cells[group[0]])) is not None:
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
            if not (isinstance(column, Unparsed) and self._is_verbatim(column, lines)):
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

    def _is_verbatim(self, column: Unparsed, lines: Lines) -> bool:
        return self.style.leaves_alone(lines.dialect.delimiter) or lines.holds_numerals(
            column.position, column.type
        )

    def _inside_quotes(self, cells: Cells) -> pa.Array | None:
        """Where every cell would be put in quotes with nothing to audit, what would stand between them."""
        is_quoted = isinstance(self.style, JsonCells) and is_text(cells.type) and not cells.array.null_count
        return escaped(cells.array) if is_quoted else None


def row_text(
    names: Sequence[str], outputs: Sequence[Joined], style: CellStyle, separator: str, tuning: Tuning
) -> RowText:
    return (FastRowText if tuning.fast_paths else RowText)(names, outputs, style, separator)


def _grouped(cells: Sequence[Cells], output: Joined) -> list[list[int]]:
    """Its positions, with neighbouring columns of one type of number together."""

    def kind(at: int) -> object:
        type = cells[at].array.type
        is_number = pa.types.is_integer(type) or type in (pa.float32(), pa.float64())
        return str(type) if is_number and not output.keys else at

    return [list(group) for _, group in groupby(output.positions, kind)]


def number_rows(columns: Sequence[pa.Array], separator: str) -> pa.Array | None:
    """Columns of one type as views of joined rows, in one call. None if a value is null or not finite."""
    if any(it.null_count for it in columns):
        return None
    matrix = np.ascontiguousarray(np.stack([it.to_numpy() for it in columns]).T)
    if not np.isfinite(matrix).all():
        return None
    written = orjson.dumps(matrix, option=orjson.OPT_SERIALIZE_NUMPY)
    listing = np.frombuffer(
        written if separator == "," else written.replace(b",", separator.encode()), np.uint8
    )
    # The last bracket closes the list of rows.
    stops = positions_of(ord("]"), listing)[:-1]
    return text.spans(listing, np.append(len("[["), stops[:-1] + len("],[")), stops)
