"""Has the kernel write rows and join them. A column that it can't write is encoded by the general path first."""

from collections.abc import Iterator, Sequence
from dataclasses import field
from functools import cached_property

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
from batchcli.formats.text.row_text import CellStyle, Group, Joined, Piece, RowText
from batchcli.kernel.abi import PADDING, Dialect, Texts
from batchcli.kernel.library import is_available
from batchcli.kernel.render import Cut, Output, Part, Source, Step, Style, Values, render

# No JSON holds it, so it can part the cells of a row whose punctuation comes later.
_MARK = "\x1f"
_NUMBERS = INTEGERS | FLOATS
_BLANK_NUMBERS, _BLANK_BOOLEANS = BLANK | _NUMBERS, BLANK | Kind.BOOLEAN
_BARE_NUMBERS = Kind.EMPTY | _NUMBERS
_VALUE_BYTES = 10


def row_text(
    names: Sequence[str],
    outputs: Sequence[Joined],
    style: CellStyle,
    separator: str,
    tuning: Tuning,
    stays_here: bool = False,
) -> RowText:
    """Rows that leave this process keep the general path's form, since the next one may have no kernel."""
    if not (tuning.fast_paths and is_available()):
        return RowText(names, outputs, style, separator)
    return (MarkedRowText if stays_here else KernelRowText)(names, outputs, style, separator)


@record
class KernelRowText(RowText):
    """It has one output."""

    # Of the last chunk: the bytes that were written for each one that was expected.
    _growth: list[float] = field(default_factory=lambda: [1.0])

    @cached_property
    def _style(self) -> Style:
        return Style(self.style.delimiter, *(it.encode() for it in self.style.words))

    @cached_property
    def _layout(self) -> tuple[list[tuple[bytes, int]], bytes]:
        """The text before each column of a row, and after the last."""
        (output,) = self.outputs
        return [(before.encode(), at) for before, at in self.punctuated(output)], output.end.encode()

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        if not is_available():
            return super().encode(chunk, row_ids, changes)
        raw = chunk.raw if isinstance(chunk.raw, DelimitedRows) else None
        cuts = {
            at: cut
            for at, it in enumerate(chunk.columns)
            if raw and isinstance(it, Unparsed) and (cut := self._cut(raw, it))
        }
        rows = self._rows(chunk, raw, cuts, row_ids, changes) if cuts else None
        if rows is None:
            rows = self._rows(chunk, None, {}, row_ids, changes)
        return [rows]

    def _rows(
        self, chunk: Chunk, raw: DelimitedRows | None, cuts: dict[int, Cut], row_ids: Ints, changes: Changes
    ) -> pa.Array | None:
        others = [at for at in range(len(chunk.columns)) if at not in cuts]
        parsed = Chunk(chunk.rows, [chunk.columns[at] for at in others], chunk.raw).cells()
        cells = dict(zip(others, parsed, strict=True))
        values = {at: own for at, it in cells.items() if (own := self._values(it))}
        general = [at for at in others if at not in values]
        encoded = convert_columns([cells[at] for at in general], self.style.encode)
        values |= {
            at: own for at, it in zip(general, encoded, strict=True) if (own := as_values(it, Source.ENCODED))
        }

        steps, positions = self._steps({**cuts, **values}, raw)
        records = as_texts(raw.records.text) if raw else None
        if raw and records and _are_the_rows(records, raw.dialect.width, steps):
            return as_views(records)
        expected = (records.size if records else 0) + sum(_likely_bytes(it, chunk.rows) for it in steps)
        likely = int(expected * self._growth[0] * 1.02)
        output = render(
            [Part(steps, b"")],
            self._style,
            chunk.rows,
            likely,
            text.allocate,
            records,
            raw.dialect if raw else None,
        )
        if output is None:
            return None
        notable = (at for at, is_notable in zip(positions, output.is_notable, strict=False) if is_notable)
        for at in sorted({*general, *notable}):
            self.style.audit(self.names[at], cells[at], row_ids, changes)
        self._growth[0] = min(int(output.offsets[-1]) / max(expected, 1), 2)
        return as_views(_fitted(output))

    def _steps(
        self, sources: dict[int, Cut | Values], raw: DelimitedRows | None
    ) -> tuple[list[Step], list[int]]:
        """Also each step's column. Neighbouring cells that are copied as they stand make one step."""
        (columns, end), delimiter = self._layout, raw.dialect.delimiter.encode() if raw else None
        steps, positions = list[Step](), list[int]()
        for before, at in columns:
            value, last = sources[at], steps[-1].value if steps else None
            if (
                isinstance(value, Cut)
                and isinstance(last, Cut)
                and value.source == last.source == Source.CELLS
                and (before, value.first) == (delimiter, last.last + 1)
            ):
                steps[-1] = Step(steps[-1].before, Cut(Source.CELLS, last.first, value.last))
            else:
                steps.append(Step(before, value))
                positions.append(at)
        return [*steps, Step(end)] if end else steps, positions

    def _values(self, cells: Cells) -> Values | None:
        is_typed = not cells.decoder or is_text(cells.type)
        return as_values(cells.array) if is_typed and self.style.is_plain(cells.type) else None

    def _cut(self, raw: DelimitedRows, column: Unparsed) -> Cut | None:
        """How the kernel writes a column straight from the records, if it can."""
        at, type = column.position, column.type
        # A cell that is copied as it stands could leave a blank line.
        quotes_blanks = self.style.delimiter and self.style.words[0]
        if not self.style.is_plain(type) or at in raw.typed or quotes_blanks:
            return None
        source: Source | None
        if at in raw.types:
            source = Source.CELL_FLOAT if types.is_floating(type) else Source.CELL_INTEGER
        else:
            source = self._as_typed(raw, at, type) if self.style.delimiter else _as_json(raw, at, type)
        return None if source is None else Cut(source, at, at)

    def _as_typed(self, raw: DelimitedRows, at: int, type: pa.DataType) -> Source | None:
        dialect = raw.dialect
        if dialect.decimal != "." and (types.is_floating(type) or types.is_decimal(type)):
            return Source.CELL_NUMERAL if raw.has_only(at, _BARE_NUMBERS) else None
        is_safe = (dialect.delimiter == self.style.delimiter and dialect.quoting) or (
            dialect.decimal == "." and raw.has_only(at, _BARE_NUMBERS)
        )
        return Source.CELLS if is_safe and not raw.findings.is_altered[at] else Source.CELL_TEXT

    def batches(self, pieces: Sequence[Piece], rows: Sequence[pa.Array], bounds: Ints) -> memoryview:
        if not is_available():
            return super().batches(pieces, rows, bounds)
        parts, before = list[Part](), b""
        for piece in pieces:
            if isinstance(piece, str):
                before += piece.encode()
                continue
            if isinstance(piece, Group):
                own = (
                    self._output_steps(piece.items, rows)
                    if isinstance(piece.items, int)
                    else [_number(b"", piece.items)]
                )
                parts += Part([Step(before)]), Part(own, piece.between.encode())
            else:
                parts.append(Part([_number(before, piece)]))
            before = b""
        parts.append(Part([Step(before)]))
        records, dialect = self._records(rows)
        likely = records.size if records else 0
        for part in parts:
            count = len(bounds) - 1 if part.between is None else int(bounds[-1])
            likely += count * len(part.between or b"") + sum(_likely_bytes(it, count) for it in part.steps)
        output = render(parts, self._style, bounds, likely, text.allocate, records, dialect)
        assert output, "an encoded row has lost its form"
        return output.data[: output.offsets[-1]].data

    def _output_steps(self, output: int, rows: Sequence[pa.Array]) -> list[Step]:
        return [Step(b"", as_values(rows[output], Source.ENCODED))]

    def _records(self, rows: Sequence[pa.Array]) -> tuple[Texts | None, Dialect | None]:
        return None, None


class MarkedRowText(KernelRowText):
    """A row is one record for all outputs, and gets its keys only when it is joined. That keeps it small."""

    @cached_property
    def _fields(self) -> list[list[tuple[bytes, Sequence[int]]]]:
        """For each output, the stretches of its columns that have only separators between them, each after its text."""
        return [
            [(before.encode(), [at]) for before, at in self.punctuated(it)]
            if it.keys
            else [(b"", it.positions)]
            for it in self.outputs
        ]

    @cached_property
    def _layout(self) -> tuple[list[tuple[bytes, int]], bytes]:
        columns, before = [], ""
        for _, positions in (it for output in self._fields for it in output):
            for nth, at in enumerate(positions):
                columns.append(((self.separator if nth else before).encode(), at))
            before = _MARK if positions else before + _MARK
        return columns, f"{before[1:]}\n".encode()

    @cached_property
    def _cuts(self) -> list[list[Step]]:
        cells: Iterator[int] = iter(range(sum(map(len, self._fields))))
        return [
            [Step(before, Cut(Source.CELLS, at, at)) for (before, _), at in zip(output, cells, strict=False)]
            for output in self._fields
        ]

    def _output_steps(self, output: int, rows: Sequence[pa.Array]) -> list[Step]:
        return self._cuts[output]

    def _records(self, rows: Sequence[pa.Array]) -> tuple[Texts | None, Dialect | None]:
        return as_texts(rows[0]), Dialect(_MARK, sum(map(len, self._fields)))


def _are_the_rows(records: Texts, width: int, steps: Sequence[Step]) -> bool:
    if steps != [Step(b"", Cut(Source.CELLS, 0, width - 1)), Step(b"\n")]:
        return False
    return not (records.data[records.offsets[1:] - 2] == ord("\r")).any()


def _as_json(raw: DelimitedRows, at: int, type: pa.DataType) -> Source | None:
    if is_text(type):
        return Source.CELL_TEXT
    if types.is_boolean(type):
        return Source.CELL_BOOLEAN if raw.has_only(at, _BLANK_BOOLEANS) else None
    is_float = types.is_floating(type)
    if not (
        (is_float or types.is_integer(type) or types.is_decimal(type) or types.is_null(type))
        and raw.has_only(at, _BLANK_NUMBERS)
    ):
        return None
    is_standard = (
        raw.has_only(at, FLOATS) and raw.dialect.decimal == "." if is_float else raw.has_only(at, INTEGERS)
    )
    if is_standard and not raw.findings.is_altered[at]:
        return Source.CELLS
    return (
        Source.CELL_FLOAT_NUMERAL
        if is_float and raw.findings.kinds[at] & Kind.INTEGER
        else Source.CELL_NUMERAL
    )


def _number(before: bytes, values: Ints) -> Step:
    return Step(before, Values(Source.SIGNED, np.ascontiguousarray(values, np.int64)))


def _likely_bytes(step: Step, rows: int) -> int:
    """Besides the records' own."""
    size, value = rows * len(step.before), step.value
    while isinstance(value, Values):
        rows = rows if value.offsets is None else int(value.offsets[-1] - value.offsets[0])
        if not value.items:
            return size + rows * (_VALUE_BYTES if value.offsets is None else 1)
        value = value.items
    return size


def _fitted(output: Output) -> Texts:
    """These rows may be kept for long, so they keep little room that they don't use."""
    size, data = int(output.offsets[-1]) + PADDING, output.data
    if len(data) > size + size // 8:
        data = text.allocate(size)
        data[:] = output.data[:size]
    return Texts(data, output.offsets)
