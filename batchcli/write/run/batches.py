"""Makes each batch into the bytes that a command is given."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.chunk import Chunk
from batchcli.core.context import Context
from batchcli.core.encoded import Encoder, Rows
from batchcli.core.notes import Changes
from batchcli.core.plan import Plan
from batchcli.core.record import record
from batchcli.runtime.storage.spool import Spool
from batchcli.write.lines import BatchLines
from batchcli.write.parts import FileParts, written
from batchcli.write.sink import Job

# Its objects, and what a binary format adds to its rows.
_BATCH_BYTES = 4000


@record
class Batch:
    plan: Plan  # of just this batch
    name: str  # in messages
    rows: int
    data: Spool
    records: Spool | None  # its rows as JSON Lines, where they are wanted and `data` is something else

    def clear(self) -> None:
        for spool in filter(None, (self.data, self.records)):
            spool.clear()


class BatchMaker:
    def __init__(self, job: Job, wants_records: bool, writes_records: bool, context: Context) -> None:
        """With `wants_records`, a batch also has its rows as JSON Lines. `writes_records` says if they are output."""
        self._writes_records = writes_records
        table, output = job.table, job.output
        self._job = job
        self._scratch = context.scratch
        self._form: FileParts | BatchLines
        if output.writes_lines:
            self._form = BatchLines(table.layout, output, table.collation, context.tuning)
            unit = self._form.unit
        else:
            self._form = FileParts.of(table, output, context)
            unit = self._form.unit(1, False)
        self.unit = replace(unit, batch_bytes=unit.batch_bytes + _BATCH_BYTES)
        self._records = None
        if wants_records and output.format != "jsonl":
            as_jsonl = replace(output, output_file="-", format="jsonl", compression="none")
            if not writes_records:
                as_jsonl = replace(as_jsonl, non_finite="string")
            self._records = FileParts.of(table, as_jsonl, context)
        self.may_refuse = any(it.encoder.may_refuse for it in filter(None, (self._form, self._records)))

    @property
    def encoder(self) -> Encoder:
        return self

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        """The records, if any, are one more array."""
        arrays = self._form.encoder.encode(chunk, row_ids, changes)
        if not self._records:
            return arrays
        # Two kinds of JSON would count each change twice.
        own = changes if self._writes_records and not isinstance(self._form, BatchLines) else Changes()
        return [*arrays, *self._records.encoder.encode(chunk, row_ids, own)]

    def assemble(self, plan: Plan, rows: list[pa.Array], row_ids: Ints, changes: Changes) -> list[Batch]:
        batches, start = list[Batch](), 0
        for own in plan.cut(1):
            stop = start + len(own.batches.rows)
            own_rows = Rows([it[start:stop] for it in rows], row_ids[start:stop])
            batches += next(
                self.assemble_parts(own, [self.part(own, range(stop - start), own_rows, changes)])
            )
            start = stop
        return batches

    def part(self, plan: Plan, span: range, rows: Rows, changes: Changes) -> tuple[Any, Any]:
        records = None
        if self._records:
            records = self._records.part(plan, span, Rows(rows.arrays[-1:], rows.row_ids), changes)
            rows = Rows(rows.arrays[:-1], rows.row_ids)
        if isinstance(self._form, BatchLines):
            return self._form.assemble(plan, *rows, changes), records
        return self._form.part(plan, span, rows, changes), records

    def assemble_parts(self, unit: Plan, parts: Iterable[tuple[Any, Any]]) -> Iterator[list[Batch]]:
        records = Spool(self._scratch) if self._records else None

        def own_parts() -> Iterator[Any]:
            for own, as_records in parts:
                if records:
                    records.extended(as_records)
                yield own

        if isinstance(self._form, BatchLines):
            data = Spool(self._scratch, ".json").extended(own_parts())
        else:
            format = self._form.format
            data = Spool(self._scratch, format.extension).extended(written(format.writer(), own_parts()))
        (plan,) = unit.by_rank()
        rows = int(self._job.table.layout.sample_bounds(plan.batches.bounds)[-1])
        yield [Batch(plan, self._name(plan), rows, data, records)]

    def _name(self, plan: Plan) -> str:
        epoch = plan.epoch if self._job.schedule.names_epochs else None
        levels = {"split": plan.split, "epoch": epoch, "rank": plan.rank, "batch": plan.first}
        return ", ".join(f"{level} {it}" for level, it in levels.items() if it is not None)
