"""Encodes each row as CSV or JSON text, and joins the rows of each batch. `fast/row_text.py` has the fast path."""

from collections.abc import Sequence
from typing import Protocol, TypeAlias

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import list_parts
from batchcli.core.chunk import Cells, Chunk, convert_columns
from batchcli.core.notes import Changes
from batchcli.core.record import record


class CellStyle(Protocol):
    """How the cells of one text format are written."""

    @property
    def may_refuse(self) -> bool:
        """Whether `audit` may raise an error for some value."""

    @property
    def delimiter(self) -> str:
        """The delimiter of CSV cells. It is empty for JSON."""

    @property
    def words(self) -> Sequence[str]:
        """What `encode` writes for null, NaN, infinity and minus infinity."""

    def is_plain(self, type: pa.DataType) -> bool:
        """Whether values of this type are written as any JSON or CSV writer would write them."""

    def audit(self, name: str, cells: Cells, row_ids: Ints, changes: Changes) -> None:
        """Count the values of a column that `encode` will change, or refuse them."""

    def encode(self, cells: Cells) -> pa.Array:
        """Return the text of each cell, with no nulls."""


@record
class RowTemplate:
    """How some columns make one text for each row: their cells, with separators between them."""

    positions: Sequence[int]
    keys: Sequence[str] | None = None  # the text before each cell, as in a JSON object
    end: str = ""
    # If each cell is a window of so many rows, the text lists those rows in JSON. Only the general path takes this.
    steps: int = 0


@record
class PerRow:
    """A piece of a batch's text that has an item for each row of the batch, with `between` between the items."""

    items: int | Ints  # the position of a template, or a number for each row
    between: str
    # Where each batch's numbers start, if there is not one for each row. Only the general path takes this.
    bounds: Ints | None = None


# A piece of a batch's text: fixed text, an array with a number for each batch, or an item for each row.
Piece: TypeAlias = str | Ints | PerRow


@record
class RowText:
    """Encodes rows as text. The encoded rows have an array for each template."""

    names: Sequence[str]
    templates: Sequence[RowTemplate]
    style: CellStyle
    separator: str

    @property
    def may_refuse(self) -> bool:
        return self.style.may_refuse

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        """Return, for each template, the text of each row.

        Values that text can't hold are counted in `changes`, or refused.
        """
        columns = chunk.cells()
        for name, cells in zip(self.names, columns, strict=True):
            self.style.audit(name, cells, row_ids, changes)
        window_positions = {
            position for template in self.templates if template.steps for position in template.positions
        }
        if window_positions:
            cell_texts = [
                self.style.encode(_list_items(cells) if position in window_positions else cells)
                for position, cells in enumerate(columns)
            ]
        else:
            cell_texts = convert_columns(columns, self.style.encode)
        return [self._fill(template, cell_texts, chunk.rows).cast(text.VIEW) for template in self.templates]

    def punctuate(self, template: RowTemplate) -> list[tuple[str, int]]:
        """Return, for each column of a template, the text that goes before its cell, and the column's position."""
        columns = []
        for index, position in enumerate(template.positions):
            separator = self.separator if index else ""
            key = template.keys[index] if template.keys else ""
            columns.append((separator + key, position))
        return columns

    def _fill(self, template: RowTemplate, encoded: Sequence[pa.Array], rows: int) -> pa.Array:
        """Return the text of each row, given the text of each column's cells."""
        if template.steps:
            # Each step of a window is written as a row of its own, and a row's steps are then joined into a list.
            step_template = RowTemplate(template.positions)
            steps = self._fill(step_template, encoded, rows * template.steps).cast(text.TEXT)
            return text.concat("[", text.join_groups(steps, np.arange(rows + 1) * template.steps, "],["), "]")
        if template.keys or template.end:
            parts = []
            for before, position in self.punctuate(template):
                parts += [before, encoded[position]]
            return text.concat(*parts, template.end)
        arrays = [encoded[position] for position in template.positions]
        if not arrays:
            return pa.repeat(text.literal(""), rows)
        return text.concat(*arrays, separator=self.separator) if len(arrays) > 1 else arrays[0]

    def batches(self, pieces: Sequence[Piece], rows: Sequence[pa.Array], bounds: Ints) -> memoryview:
        """Return the text of consecutive batches, each made of `pieces`. `bounds` divides the encoded `rows`."""
        parts = [_render_piece(piece, rows, bounds) for piece in pieces]
        return text.bytes_of(text.concat(*parts) if len(parts) > 1 else parts[0]).data


def _list_items(windows: Cells) -> Cells:
    return Cells(list_parts(windows.values())[1], windows.type.value_type)


def _render_piece(piece: Piece, rows: Sequence[pa.Array], bounds: Ints) -> pa.Array | str:
    """Return a piece's value for each batch, or its text if that is the same for all."""
    if isinstance(piece, str):
        return piece
    if not isinstance(piece, PerRow):
        return text.from_numpy(piece)
    items = rows[piece.items] if isinstance(piece.items, int) else text.from_numpy(piece.items)
    own_bounds = bounds if piece.bounds is None else piece.bounds
    return text.join_groups(items.cast(text.TEXT), own_bounds, piece.between)
