"""Turns gathered rows into the parts of files in a shard format."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.chunk import Chunk
from batchcli.core.context import Context
from batchcli.core.encoded import Encoder, Rows, Unit
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag
from batchcli.core.notes import Changes
from batchcli.core.plan import Plan
from batchcli.core.record import record
from batchcli.core.table import Layout, Table
from batchcli.formats import FORMATS
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.shard import FileWriter, ShardEncoder
from batchcli.formats.text.verbatim import VerbatimEncoder
from batchcli.write.collating import Collating


def unwritten_columns(table: Table, options: OutputOptions) -> list[str]:
    """Hive's readers refuse a column that is both in a folder's name and in its files."""
    if options.output is None or options.format in ("npz", "lines") or table.is_verbatim:
        return []
    keys = {it.name for it in table.keys.get("partition_by", ())}
    names = [it for it in table.layout.names() if it in keys]
    if len(names) == len(table.layout.columns):
        raise OutputError(
            f"the folder names of {flag('--partition-by')} would leave the shards no column; use {flag('-O')}"
        )
    return names


@record
class _Narrowed:
    encoder: Encoder
    positions: Sequence[int]

    @property
    def may_refuse(self) -> bool:
        return self.encoder.may_refuse

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        return self.encoder.encode(
            replace(chunk, columns=[chunk.columns[at] for at in self.positions]), row_ids, changes
        )


@record
class FileParts:
    format: ShardEncoder
    encoder: Collating
    layout: Layout
    byte_cap: int | None  # that no file may exceed

    @classmethod
    def of(cls, table: Table, options: OutputOptions, context: Context) -> Self:
        unwritten = unwritten_columns(table, options)
        kind = VerbatimEncoder if table.is_verbatim else FORMATS[options.format or ""].load("encoder")
        format = kind(replace(table, unwritten=unwritten), options, context)
        kept = [at for at, it in enumerate(table.layout.names()) if it not in unwritten]
        encoder = Collating(_Narrowed(format, kept) if unwritten else format, table.collation)
        return cls(format, encoder, table.layout, None if table.may_exceed_cap else table.byte_cap)

    def unit(self, batches: int, is_file: bool) -> Unit:
        grain = batches if self.format.is_one_array else int(bool(self.encoder.collation))
        return Unit(
            batches,
            is_file,
            0,
            self.encoder.pads,
            grain,
            self.format.segment_bytes,
            self.format.bytes_per_segment,
        )

    def part(self, plan: Plan, span: range, rows: Rows, changes: Changes) -> Any:
        """`span` says which of the plan's rows these are."""
        if self.encoder.collation:
            bounds = plan.bounds_within(span, 1) - span.start
            rows = self.encoder.finish(rows, bounds, changes)
        return self.format.part(*rows)

    def each_file(self, plan: Plan, batches: int, rows: Rows, changes: Changes) -> Iterator[tuple[Plan, Any]]:
        """For a plan of whole files of so many batches: each one's plan, and its one part."""
        start = 0
        for own in plan.cut(batches):
            stop = start + len(own.batches.rows)
            own_rows = Rows([it[start:stop] for it in rows.arrays], rows.row_ids[start:stop])
            yield own, self.part(own, range(stop - start), own_rows, changes)
            start = stop


def written(writer: FileWriter, parts: Iterable[Any]) -> Iterator[bytes | memoryview]:
    for part in parts:
        yield from writer.add(part)
    yield from writer.close()
