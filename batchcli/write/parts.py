"""Turns gathered rows into the parts of files in a shard format."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

from batchcli.core.changes import Changes
from batchcli.core.context import Context
from batchcli.core.encoded import Rows, Unit
from batchcli.core.plan import Plan
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.formats import FORMATS
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.shard import FileWriter, ShardEncoder
from batchcli.write.collating import Collating


@record
class FileParts:
    format: ShardEncoder
    encoder: Collating

    @classmethod
    def of(cls, table: Table, options: OutputOptions, context: Context) -> Self:
        format = FORMATS[options.format or ""].load("encoder")(table, options, context)
        return cls(format, Collating(format, table.collation))

    def unit(self, batches: int, is_file: bool) -> Unit:
        is_padded = bool(self.encoder.collation)
        grain = batches if self.format.is_one_array else int(is_padded)
        return Unit(batches, is_file, 0, is_padded, grain, self.format.segment_bytes)

    def part(self, plan: Plan, span: range, rows: Rows, changes: Changes) -> Any:
        """`span` says which of the plan's rows these are."""
        arrays = rows.arrays
        if self.encoder.collation:
            bounds = plan.bounds_within(span, 1) - span.start
            bounds = bounds[[0, -1]] if self.format.is_one_array else bounds
            arrays = self.encoder.finish(arrays, bounds, rows.row_ids, changes)
        return self.format.part(arrays, rows.row_ids)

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
