"""Has the kernel write rows as text and join them into batches.

The kernel writes a column straight from a delimited file's records (a `Cut`), or from Arrow's buffers (`Values`).
A column that it can write neither way is encoded by the general path first, and then only copied.
"""

from collections.abc import Sequence
from dataclasses import field
from functools import cached_property
from itertools import chain, count

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import is_text
from batchcli.core.cell_kinds import BLANK, Kind
from batchcli.core.chunk import Cells, Chunk, Unparsed, convert_columns
from batchcli.core.notes import Changes
from batchcli.core.record import record
from batchcli.core.tuning import Tuning
from batchcli.formats.fast.buffers import as_texts, as_values, as_views
from batchcli.formats.fast.delimited_rows import FLOATS, INTEGERS, DelimitedRows
from batchcli.formats.text.row_text import CellStyle, PerRow, Piece, RowTemplate, RowText
from batchcli.kernel.abi import PADDING, KernelDialect, Texts
from batchcli.kernel.library import is_available
from batchcli.kernel.render import Cut, Output, Part, Step, Style, Values, ValueSource, render

# No JSON holds this character, so it can separate the cells of a row whose punctuation comes later.
_MARK = "\x1f"
_NUMBERS_OR_BLANK = BLANK | INTEGERS | FLOATS
_NUMBERS_OR_EMPTY = Kind.EMPTY | INTEGERS | FLOATS
_BOOLEANS_OR_BLANK = BLANK | Kind.BOOLEAN
# The likely length of a number's text.
_NUMBER_BYTES = 10


def create_row_text(
    names: Sequence[str],
    templates: Sequence[RowTemplate],
    style: CellStyle,
    separator: str,
    tuning: Tuning,
    joins_in_this_process: bool = False,
) -> RowText:
    """Return the fastest encoder of rows that is available.

    Pass `joins_in_this_process` if the rows will be joined into batches by the process that encodes them. They can
    then take a compact form that only the C kernel reads. Otherwise each row is encoded as its final text, since it
    may be sent to a machine that has no kernel.
    """
    if not (tuning.fast_paths and is_available()):
        return RowText(names, templates, style, separator)
    if joins_in_this_process:
        return MarkedRowText(names, templates, style, separator)
    return KernelRowText(names, templates, style, separator)


@record
class KernelRowText(RowText):
    """Gives the same encoded rows as `RowText`, for a single template."""

    # The bytes written for each byte estimated, in the last chunk. It is in a list because the record is frozen.
    _estimate_correction: list[float] = field(default_factory=lambda: [1.0])

    @cached_property
    def _kernel_style(self) -> Style:
        return Style(self.style.delimiter, *(word.encode() for word in self.style.words))

    @cached_property
    def _row_layout(self) -> tuple[list[tuple[bytes, int]], bytes]:
        """The text before each cell of an encoded row, with that cell's column; and the text after the last cell."""
        (template,) = self.templates
        columns = [(before.encode(), position) for before, position in self.punctuate(template)]
        return columns, template.end.encode()

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        if not is_available():
            return super().encode(chunk, row_ids, changes)
        rows = None
        if isinstance(chunk.raw, DelimitedRows):
            cuts = self._choose_cuts(chunk, chunk.raw)
            if cuts:
                rows = self._render_rows(chunk, chunk.raw, cuts, row_ids, changes)
        if rows is None:
            rows = self._render_rows(chunk, None, {}, row_ids, changes)
        return [rows]

    def _choose_cuts(self, chunk: Chunk, raw: DelimitedRows) -> dict[int, Cut]:
        """Return a cut for each of the chunk's columns that the kernel can write straight from the records."""
        # Where null is written as "", a blank cell that is copied as it is could leave a blank line.
        if self.style.delimiter and self.style.words[0]:
            return {}
        cuts = {}
        for position, column in enumerate(chunk.columns):
            if isinstance(column, Unparsed):
                source = self._choose_source(raw, column.position, column.type)
                if source is not None:
                    cuts[position] = Cut(source, column.position, column.position)
        return cuts

    def _choose_source(self, raw: DelimitedRows, position: int, type: pa.DataType) -> ValueSource | None:
        """Return how the kernel can write a column straight from the records, or None if it must be parsed first."""
        if not self.style.is_plain(type) or position in raw.typed:
            return None
        if position in raw.types:
            return ValueSource.CELL_FLOAT if types.is_floating(type) else ValueSource.CELL_INTEGER
        if self.style.delimiter:
            return _choose_csv_source(raw, position, type, self.style.delimiter)
        return _choose_json_source(raw, position, type)

    def _render_rows(
        self, chunk: Chunk, raw: DelimitedRows | None, cuts: dict[int, Cut], row_ids: Ints, changes: Changes
    ) -> pa.Array | None:
        """Write the chunk's rows, taking `cuts` from the records of `raw`. Return None if the kernel declines."""
        uncut_positions = [position for position in range(len(chunk.columns)) if position not in cuts]
        uncut_cells = Chunk(
            chunk.rows, [chunk.columns[position] for position in uncut_positions], chunk.raw
        ).cells()
        cells = dict(zip(uncut_positions, uncut_cells, strict=True))
        values, pre_encoded_positions = self._prepare_values(cells)
        steps, step_columns = self._make_steps({**cuts, **values}, raw)
        records = as_texts(raw.records.text) if raw else None
        if raw and records and _are_unchanged(records, raw.dialect.width, steps):
            return as_views(records)

        estimated_bytes = (records.size if records else 0) + sum(
            _likely_bytes(step, chunk.rows) for step in steps
        )
        capacity = int(estimated_bytes * self._estimate_correction[0] * 1.02)
        dialect = raw.dialect if raw else None
        output = render(
            [Part(steps, b"")], self._kernel_style, chunk.rows, capacity, text.allocate, records, dialect
        )
        if output is None:
            return None
        # Non-finite floats and empty strings may have to be counted or refused. The kernel reports where it met any.
        notable_positions = (
            position
            for position, is_notable in zip(step_columns, output.is_notable, strict=False)
            if is_notable
        )
        for position in sorted({*pre_encoded_positions, *notable_positions}):
            self.style.audit(self.names[position], cells[position], row_ids, changes)
        self._estimate_correction[0] = min(int(output.offsets[-1]) / max(estimated_bytes, 1), 2)
        return as_views(_shrink_to_fit(output))

    def _prepare_values(self, columns: dict[int, Cells]) -> tuple[dict[int, Values], list[int]]:
        """Return the kernel's buffers for each column by position, and the positions of the pre-encoded columns.

        A column that the kernel can't format is pre-encoded: Python makes its text, which the kernel only copies.
        """
        buffers_by_position = {}
        pre_encoded_positions = []
        for position, cells in columns.items():
            # With a decoder, the array has the file's unparsed text, which is the value only in a text column.
            is_parsed = not cells.decoder or is_text(cells.type)
            buffers = as_values(cells.array) if is_parsed and self.style.is_plain(cells.type) else None
            if buffers:
                buffers_by_position[position] = buffers
            else:
                pre_encoded_positions.append(position)
        cell_texts = convert_columns(
            [columns[position] for position in pre_encoded_positions], self.style.encode
        )
        for position, array in zip(pre_encoded_positions, cell_texts, strict=True):
            if buffers := as_values(array, ValueSource.ENCODED):
                buffers_by_position[position] = buffers
        return buffers_by_position, pre_encoded_positions

    def _make_steps(
        self, sources: dict[int, Cut | Values], raw: DelimitedRows | None
    ) -> tuple[list[Step], list[int]]:
        """Return the kernel's steps for one row, and the column of each. Neighbours that are copied make one step."""
        columns, end = self._row_layout
        delimiter = raw.dialect.delimiter.encode() if raw else None
        steps: list[Step] = []
        step_columns = []
        for before, position in columns:
            value = sources[position]
            previous = steps[-1].value if steps else None
            if (
                isinstance(value, Cut)
                and isinstance(previous, Cut)
                and value.source == previous.source == ValueSource.CELLS
                and value.first == previous.last + 1
                and before == delimiter
            ):
                steps[-1] = Step(steps[-1].before, Cut(ValueSource.CELLS, previous.first, value.last))
            else:
                steps.append(Step(before, value))
                step_columns.append(position)
        if end:
            steps.append(Step(end))
        return steps, step_columns

    def batches(self, pieces: Sequence[Piece], rows: Sequence[pa.Array], bounds: Ints) -> memoryview:
        """Return the text of the batches that `bounds` cuts the encoded rows into, each laid out as `pieces` says."""
        if not is_available():
            return super().batches(pieces, rows, bounds)
        parts = self._make_parts(pieces, rows)
        records, dialect = self._as_records(rows)
        capacity = records.size if records else 0
        for part in parts:
            # A part with no separator is written once for each batch, and any other part once for each row.
            repeats = len(bounds) - 1 if part.between is None else int(bounds[-1])
            capacity += repeats * len(part.between or b"")
            capacity += sum(_likely_bytes(step, repeats) for step in part.steps)
        output = render(parts, self._kernel_style, bounds, capacity, text.allocate, records, dialect)
        assert output, "an encoded row has lost its form"
        return output.data[: output.offsets[-1]].data

    def _make_parts(self, pieces: Sequence[Piece], rows: Sequence[pa.Array]) -> list[Part]:
        """Translate the pieces of a batch's text into the kernel's parts."""
        parts = []
        before = b""
        for piece in pieces:
            if isinstance(piece, str):
                before += piece.encode()
                continue
            if not isinstance(piece, PerRow):
                parts.append(Part([_number_step(before, piece)]))
            else:
                items = piece.items
                steps = (
                    self._template_steps(items, rows)
                    if isinstance(items, int)
                    else [_number_step(b"", items)]
                )
                parts += [Part([Step(before)]), Part(steps, piece.between.encode())]
            before = b""
        parts.append(Part([Step(before)]))
        return parts

    def _template_steps(self, template: int, rows: Sequence[pa.Array]) -> list[Step]:
        """Return the steps that write one row's text for the template at this position."""
        return [Step(b"", as_values(rows[template], ValueSource.ENCODED))]

    def _as_records(self, rows: Sequence[pa.Array]) -> tuple[Texts | None, KernelDialect | None]:
        """Return the records from which the steps of `_template_steps` cut, and their dialect, if they do cut."""
        return None, None


class MarkedRowText(KernelRowText):
    """Encodes a row as one record for all templates, whose fields are separated by `_MARK`.

    A row gets its keys only when it is joined into a batch, which keeps it small while it is shuffled.
    """

    @cached_property
    def _fields(self) -> list[list[tuple[bytes, Sequence[int]]]]:
        """For each template, its fields: the text that will go before a field, and the columns in that field."""
        fields: list[list[tuple[bytes, Sequence[int]]]] = []
        for template in self.templates:
            if template.keys:
                fields.append(
                    [(before.encode(), [position]) for before, position in self.punctuate(template)]
                )
            else:
                fields.append([(b"", template.positions)])
        return fields

    @cached_property
    def _row_layout(self) -> tuple[list[tuple[bytes, int]], bytes]:
        """The text before each cell, with that cell's column; and the row's end. `_MARK` goes between two fields."""
        columns = []
        pending_marks = ""
        for _, positions in chain.from_iterable(self._fields):
            for index, position in enumerate(positions):
                columns.append(((self.separator if index else pending_marks).encode(), position))
            # A field with no columns still has its mark.
            pending_marks = _MARK if positions else pending_marks + _MARK
        return columns, f"{pending_marks[1:]}\n".encode()

    @cached_property
    def _steps_by_template(self) -> list[list[Step]]:
        numbers = count()
        return [
            [
                Step(before, Cut(ValueSource.CELLS, number, number))
                for (before, _), number in zip(fields, numbers, strict=False)
            ]
            for fields in self._fields
        ]

    def _template_steps(self, template: int, rows: Sequence[pa.Array]) -> list[Step]:
        return self._steps_by_template[template]

    def _as_records(self, rows: Sequence[pa.Array]) -> tuple[Texts | None, KernelDialect | None]:
        return as_texts(rows[0]), KernelDialect(_MARK, sum(map(len, self._fields)))


def _choose_csv_source(
    raw: DelimitedRows, position: int, type: pa.DataType, delimiter: str
) -> ValueSource | None:
    """Return how the kernel can write a column of these records as CSV cells, or None if it can't."""
    dialect = raw.dialect
    if dialect.decimal != "." and (types.is_floating(type) or types.is_decimal(type)):
        return ValueSource.CELL_NUMERAL if raw.has_only(position, _NUMBERS_OR_EMPTY) else None
    needs_no_quotes = (dialect.delimiter == delimiter and dialect.quoting) or (
        dialect.decimal == "." and raw.has_only(position, _NUMBERS_OR_EMPTY)
    )
    return (
        ValueSource.CELLS
        if needs_no_quotes and not raw.findings.is_altered[position]
        else ValueSource.CELL_TEXT
    )


def _choose_json_source(raw: DelimitedRows, position: int, type: pa.DataType) -> ValueSource | None:
    """Return how the kernel can write a column of these records as JSON values, or None if it can't."""
    if is_text(type):
        return ValueSource.CELL_TEXT
    if types.is_boolean(type):
        return ValueSource.CELL_BOOLEAN if raw.has_only(position, _BOOLEANS_OR_BLANK) else None
    is_float = types.is_floating(type)
    is_numeric = is_float or types.is_integer(type) or types.is_decimal(type) or types.is_null(type)
    if not is_numeric or not raw.has_only(position, _NUMBERS_OR_BLANK):
        return None
    if is_float:
        is_json_already = raw.has_only(position, FLOATS) and raw.dialect.decimal == "."
    else:
        is_json_already = raw.has_only(position, INTEGERS)
    if is_json_already and not raw.findings.is_altered[position]:
        return ValueSource.CELLS
    if is_float and raw.findings.kinds[position] & Kind.INTEGER:
        return ValueSource.CELL_FLOAT_NUMERAL
    return ValueSource.CELL_NUMERAL


def _are_unchanged(records: Texts, width: int, steps: Sequence[Step]) -> bool:
    """Whether the steps would only copy each record whole, and no record ends in CRLF."""
    if steps != [Step(b"", Cut(ValueSource.CELLS, 0, width - 1)), Step(b"\n")]:
        return False
    return not (records.data[records.offsets[1:] - 2] == ord("\r")).any()


def _number_step(before: bytes, numbers: Ints) -> Step:
    """Return a step that writes the text `before`, and then the next of the integers."""
    return Step(before, Values(ValueSource.SIGNED, np.ascontiguousarray(numbers, np.int64)))


def _likely_bytes(step: Step, rows: int) -> int:
    """Estimate the bytes that a step writes for so many rows, apart from what it cuts from records."""
    size = rows * len(step.before)
    values = step.value
    item_count = rows
    while isinstance(values, Values):
        if values.offsets is None:
            return size + item_count * _NUMBER_BYTES
        item_count = int(values.offsets[-1] - values.offsets[0])
        if not values.items:
            # The items of text are its bytes.
            return size + item_count
        values = values.items
    return size


def _shrink_to_fit(output: Output) -> Texts:
    """Return the rendered rows, copied to a smaller buffer if theirs has much room left. They may be kept for long."""
    size = int(output.offsets[-1]) + PADDING
    data = output.data
    if len(data) > size + size // 8:
        data = text.allocate(size)
        data[:] = output.data[:size]
    return Texts(data, output.offsets)
