"""Batches as JSON lines, one line for each batch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count

import numpy as np
import orjson
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.chunk import Chunk
from batchcli.core.column import common_window
from batchcli.core.context import Context
from batchcli.core.encoded import Encoder, Rows, Unit
from batchcli.core.json_cells import JsonCells, json_strings
from batchcli.core.notes import Changes
from batchcli.core.plan import Plan
from batchcli.core.table import Collation, Layout
from batchcli.core.tuning import Tuning
from batchcli.formats.fast.row_text import create_row_text
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.text.row_text import PerRow, Piece, RowTemplate
from batchcli.write.parts import CollatingEncoder
from batchcli.write.sink import Job, Sink

# For each shape of a list of rows: what opens it, what stands between two rows, and what closes it.
_PUNCTUATION = {
    "bare": ("", ",", ""),
    "flat": ("[", ",", "]"),
    "values": ("[[", "],[", "]]"),
    "records": ("[{", "},{", "}]"),
}
# About what the keys that number a batch take.
_NUMBERING_BYTES = 100


class _LineMember:
    """The `features`, `labels` or `lengths` of a line."""

    def __init__(
        self, key: str, names: Sequence[str], positions: Sequence[int], shape: str, steps: int = 0
    ) -> None:
        self._key = key
        self._shape = shape
        self._column_keys = [f"{name}:" for name in json_strings(names)]
        # The texts that are made of each row for this member.
        if shape == "columns":
            self.row_texts = [RowTemplate([position]) for position in positions]
        elif shape == "records":
            self.row_texts = [RowTemplate(positions, self._column_keys)]
        else:
            self.row_texts = [RowTemplate(positions, steps=steps if shape == "values" else 0)]

    def pieces(self, text_numbers: Iterator[int]) -> Iterator[Piece]:
        """Yield the member's share of a line. `text_numbers` counts through the row texts of all members."""
        if self._shape != "columns":
            opening, between, closing = _PUNCTUATION[self._shape]
            yield from (f',"{self._key}":{opening}', PerRow(next(text_numbers), between), closing)
            return
        yield f',"{self._key}":{{'
        for position, key in enumerate(self._column_keys):
            yield from (f",{key}[" if position else f"{key}[", PerRow(next(text_numbers), ","), "]")
        yield "}"


def _list_members(layout: Layout, orient: str) -> list[_LineMember]:
    def count_steps(positions: Sequence[int]) -> int:
        return common_window(layout.columns[position].window for position in positions)

    members = [
        _LineMember(
            "features", layout.names(layout.features), layout.features, orient, count_steps(layout.features)
        )
    ]
    if layout.labels:
        shape = "flat" if len(layout.labels) == 1 else orient
        members.append(
            _LineMember(
                "labels", layout.names(layout.labels), layout.labels, shape, count_steps(layout.labels)
            )
        )
    if layout.lengths:
        shape = "flat" if len(layout.lengths) == 1 else "columns"
        padded = layout.names(list(layout.lengths))
        members.append(_LineMember("lengths", padded, list(layout.lengths.values()), shape))
    return members


class BatchLines:
    """Encodes rows as JSON, and assembles them into a line for each batch."""

    def __init__(
        self, layout: Layout, options: OutputOptions, collation: Collation | None, tuning: Tuning
    ) -> None:
        self._layout = layout
        if layout.joins_rows or any(column.window for column in layout.columns):
            tuning = replace(tuning, fast_paths=False)
        self._members = _list_members(layout, options.orient)
        feature_names = ",".join(json_strings(layout.names(layout.features)))
        self._columns_member = f',"columns":[{feature_names}]' if options.orient == "values" else ""
        self._stored_ids = _stored_ids_member(layout)
        row_texts = [
            row_text for member in [*self._stored_ids, *self._members] for row_text in member.row_texts
        ]
        style = JsonCells(options.non_finite)
        self._text = create_row_text(
            layout.names(), row_texts, style, ",", tuning, joins_in_this_process=True
        )
        self._collating = CollatingEncoder(self._text, collation)
        self.may_refuse = self._text.may_refuse
        self.unit = Unit(1, False, len(self._columns_member) + _NUMBERING_BYTES, self._collating.pads)

    @property
    def encoder(self) -> Encoder:
        return self

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        if self._collating.collation and self.may_refuse:
            # A value must be refused before any line is written, and not only when its batch is collated.
            for name, cells in zip(self._text.names, chunk.cells(), strict=False):
                self._text.style.audit(name, cells, row_ids, changes)
        return self._collating.encode(chunk, row_ids, changes)

    def assemble(self, plan: Plan, rows: list[pa.Array], row_ids: Ints, changes: Changes) -> memoryview:
        bounds = plan.batches.bounds
        rows = self._collating.finish(Rows(rows, row_ids), bounds, changes).arrays
        indices = PerRow(row_ids, ",", bounds if self._layout.joins_rows else None)
        sample_bounds = self._layout.sample_bounds(bounds)
        return self._text.batches(
            [*_list_numbering(plan, sample_bounds), *self._list_body(indices)], rows, sample_bounds
        )

    def _list_body(self, indices: PerRow) -> list[Piece]:
        """Return the pieces of a line that follow the keys which number its batch."""
        text_numbers = count()
        pieces: list[Piece] = [] if self._layout.is_replayed else [',"indices":[', indices, "]"]
        for member in self._stored_ids:
            pieces += member.pieces(text_numbers)
        pieces.append(self._columns_member)
        for member in self._members:
            pieces += member.pieces(text_numbers)
        return [*pieces, "}\n"]

    def measure_rows(self, chunk: Chunk, row_ids: Ints) -> Ints:
        """Return the bytes that each row adds to a line, with the punctuation between it and another row."""
        groups = [piece for piece in self._list_body(PerRow(row_ids, ",")) if isinstance(piece, PerRow)]
        rows = [array.cast(text.TEXT) for array in self.encode(chunk, row_ids, Changes())]
        line_for_each_row = self._text.batches([*groups, "\n"], rows, np.arange(chunk.rows + 1))
        line_ends = text.true_positions(np.frombuffer(line_for_each_row, np.uint8) == ord("\n"))
        sizes: Ints = np.diff(line_ends, prepend=-1) - 1 + sum(len(group.between) for group in groups)
        return sizes

    def measure_overhead(self, numbering: dict[str, object]) -> int:
        """Return the bytes that a line which starts with these keys takes besides its rows."""
        return len(orjson.dumps(numbering)) - len("}") + self._fixed_bytes

    @cached_property
    def _fixed_bytes(self) -> int:
        body = self._list_body(PerRow(np.empty(0, np.int64), ","))
        literal_bytes = sum(len(piece.encode()) for piece in body if isinstance(piece, str))
        # Each row was measured with a separator, and the last row of a group has none.
        return literal_bytes - sum(len(piece.between) for piece in body if isinstance(piece, PerRow))


class _SpooledLines(BatchLines):
    """Also makes the line of a batch that is too large for memory, by collecting each of its lists in a file."""

    def __init__(self, layout: Layout, options: OutputOptions, context: Context) -> None:
        super().__init__(layout, options, None, context.tuning)
        self.unit = replace(self.unit, grain=0)
        self._scratch = context.scratch

    def part(self, plan: Plan, span: range, rows: Rows, changes: Changes) -> list[memoryview]:
        """Return what these rows add to each of the line's lists."""
        bounds = np.array([0, len(span)])
        body = self._list_body(PerRow(rows.row_ids, ","))
        return [
            self._text.batches([piece], rows.arrays, bounds) for piece in body if isinstance(piece, PerRow)
        ]

    def assemble_parts(self, unit: Plan, parts: Iterator[list[memoryview]]) -> Iterator[memoryview]:
        """Yield the one JSON line of a batch that comes in parts.

        Each part has some items for every list in the line, so each list is collected in a spool of its own first.
        """
        from batchcli.runtime.storage.spool import Spool

        segments = [
            *_list_numbering(unit, unit.batches.bounds),
            *self._list_body(PerRow(np.empty(0, np.int64), ",")),
        ]
        row_lists = [segment for segment in segments if isinstance(segment, PerRow)]
        spools = [Spool(self._scratch) for _ in row_lists]
        for number, part in enumerate(parts):
            for row_list, spool, items in zip(row_lists, spools, part, strict=True):
                spool.extended([row_list.between.encode(), items] if number else [items])
        for segment in segments:
            if isinstance(segment, PerRow):
                spool = spools.pop(0)
                yield from (memoryview(block) for block in spool.blocks())
                spool.clear()
            else:
                yield memoryview((segment if isinstance(segment, str) else str(segment[0])).encode())


def _stored_ids_member(layout: Layout) -> list[_LineMember]:
    """Return the member `indices` of replayed rows, if a column has their numbers. A pack's are a list already."""
    if layout.id_column is None:
        return []
    is_list = pa.types.is_nested(layout.columns[layout.id_column].type)
    return [_LineMember("indices", [], [layout.id_column], "bare" if is_list else "flat")]


def _list_numbering(plan: Plan, sample_bounds: Ints) -> list[Piece]:
    """Return the pieces that start each line of a plan: the keys that name its batch and give its size."""
    return [
        "{" if plan.split is None else f'{{"split":{json_strings([plan.split])[0]},',
        f'"epoch":{plan.epoch}',
        *_number_member("rank", plan.rank_of_each),
        *_number_member("batch", plan.numbers),
        *_number_member("size", np.diff(sample_bounds)),
        *_number_member("tokens", plan.tokens),
    ]


def _number_member(key: str, values: Ints | None) -> list[Piece]:
    """Return the pieces of a member that holds one number for each batch, if the batches have such numbers."""
    return [] if values is None else [f',"{key}":', values]


class LinesSink(Sink[memoryview, memoryview]):
    """Yields the JSON lines, many at a time."""

    def open(self, job: Job, context: Context) -> BatchLines:
        self.job = job
        if job.table.layout.is_replayed:
            return _SpooledLines(job.table.layout, job.output, context)
        return BatchLines(job.table.layout, job.output, job.table.collation, context.tuning)

    def write(self, outputs: Iterator[memoryview]) -> Iterator[memoryview]:
        return outputs
