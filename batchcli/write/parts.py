"""Turns rows into the parts of files, in any shard format."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from batchcli.core import prices, text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import recast, working_type
from batchcli.core.chunk import Cells, Chunk
from batchcli.core.context import Context
from batchcli.core.encoded import Encoder, Rows, Unit
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag
from batchcli.core.notes import Changes
from batchcli.core.plan import Plan
from batchcli.core.record import record
from batchcli.core.table import Collation, Table
from batchcli.formats import FORMATS
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.shard import FileWriter, ShardEncoder
from batchcli.formats.text.shards import VerbatimEncoder


@record
class CollatingEncoder:
    """Puts off encoding until the rows have been gathered, if a collation needs whole batches first."""

    encoder: Encoder
    collation: Collation | None

    @property
    def may_refuse(self) -> bool:
        return self.encoder.may_refuse

    @property
    def pads(self) -> bool:
        return self.collation is not None and bool(self.collation.layout.lengths)

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        if not self.collation:
            return self.encoder.encode(chunk, row_ids, changes)
        values = chunk.values()
        return [pa.StructArray.from_arrays(values, [str(position) for position in range(len(values))])]

    def finish(self, rows: Rows, bounds: Ints, changes: Changes) -> Rows:
        """Collate and encode the gathered batches that `bounds` delimits. Rows that are joined keep the first id."""
        if not self.collation:
            return rows
        layout = self.collation.layout
        row_ids = rows.row_ids[bounds[:-1]] if layout.joins_rows else rows.row_ids
        values = self.collation.apply(rows.arrays[0].flatten(), bounds)
        cells = [
            Cells(recast(array, working_type(column.type)), column.type)
            for array, column in zip(values, layout.columns, strict=True)
        ]
        encoded = self.encoder.encode(Chunk(len(row_ids), cells), row_ids, changes)
        arrays = [array.cast(text.TEXT) if array.type == text.VIEW else array for array in encoded]
        return Rows(arrays, row_ids)


@record
class _SomeColumnsEncoder:
    """Encodes only the columns at these positions."""

    encoder: Encoder
    positions: Sequence[int]

    @property
    def may_refuse(self) -> bool:
        return self.encoder.may_refuse

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        columns = [chunk.columns[position] for position in self.positions]
        return self.encoder.encode(replace(chunk, columns=columns), row_ids, changes)


class FileParts:
    """Encodes a table's rows in the output's format, and makes gathered rows into what that format's writer takes."""

    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        self.layout = table.layout
        self.byte_cap = None if table.may_exceed_cap else table.byte_cap  # that no file may exceed
        self.in_folder_names = _find_columns_for_folder_names(table, options)
        kind = VerbatimEncoder if table.is_verbatim else FORMATS[options.format or ""].load("encoder")
        self.format: ShardEncoder = kind(replace(table, unwritten=self.in_folder_names), options, context)
        encoder: Encoder = self.format
        if self.in_folder_names:
            names = enumerate(table.layout.names())
            kept = [position for position, name in names if name not in self.in_folder_names]
            encoder = _SomeColumnsEncoder(encoder, kept)
        self.encoder = CollatingEncoder(encoder, table.collation)
        self._file_bytes = _measure_files(table, context)

    def describe_unit(self, batches: int, is_file: bool) -> Unit:
        """Tell the gather stage what it takes to assemble so many batches as one piece of output."""
        if self.format.is_one_array:
            grain = batches
        else:
            grain = 1 if self.encoder.collation else 0
        return Unit(
            batches,
            is_file,
            is_padded=self.encoder.pads,
            grain=grain,
            segment_bytes=self.format.segment_bytes,
            bytes_per_segment=self.format.bytes_per_segment,
            file_bytes=self._file_bytes,
            most_held=self.format.largest_held_file,
        )

    def make_part(self, plan: Plan, rows: Rows, changes: Changes, span: range | None = None) -> Any:
        """Return what the format's writer takes for a plan's rows, or for the `span` of them that `rows` holds."""
        if self.encoder.collation:
            bounds = plan.batches.bounds if span is None else plan.bounds_within(span, 1) - span.start
            rows = self.encoder.finish(rows, bounds, changes)
        return self.format.part(*rows)


def _measure_files(table: Table, context: Context) -> Ints | None:
    """Return the size of the files that each row refers to, or None if the table has no column of references."""
    columns = [column for column in table.columns if column.is_reference]
    if not columns:
        return None
    from batchcli.formats.carried import get_sizes

    context.budget.reserve(prices.file_sizes(table.rows))
    sizes = table.summarise(columns, lambda arrays: np.sum(list(map(get_sizes, arrays)), axis=0), context)
    return np.concatenate([np.empty(0, np.int64), *sizes])


def _find_columns_for_folder_names(table: Table, options: OutputOptions) -> list[str]:
    """Return the partition columns that shards leave out: Hive's readers refuse one that is in the path as well."""
    if options.output is None or table.is_verbatim or FORMATS[options.format or ""].keeps_partition_columns:
        return []
    keys = {column.name for column in table.keys.get("partition_by", ())}
    names = [name for name in table.layout.names() if name in keys]
    if len(names) == len(table.layout.columns):
        raise OutputError(
            f"the columns of {flag('--partition-by')} go into the folder names, which leaves the shards no column",
            f"use {flag('-O')}",
        )
    return names


def cut_rows(plan: Plan, rows: Rows, batches_each: int) -> Iterator[tuple[Plan, Rows]]:
    """Cut a plan and its gathered rows into pieces of so many batches."""
    start = 0
    for piece in plan.cut(batches_each):
        stop = start + len(piece.batches.rows)
        yield piece, Rows([array[start:stop] for array in rows.arrays], rows.row_ids[start:stop])
        start = stop


def write_parts(writer: FileWriter, parts: Iterable[Any]) -> Iterator[bytes | memoryview]:
    """Yield the bytes of the file that these parts make up."""
    for part in parts:
        yield from writer.add(part)
    yield from writer.close()
