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
from batchcli.formats import FORMATS
from batchcli.formats.file_names import STDOUT
from batchcli.runtime.storage.spool import Spool
from batchcli.write.lines import BatchLines
from batchcli.write.parts import FileParts, cut_rows, write_parts
from batchcli.write.sink import Job

# The memory that a batch's objects take, and what a binary format adds to its rows.
_BATCH_BYTES = 4000


@record
class CommandBatch:
    """One batch, as a command is given it."""

    plan: Plan  # of just this batch
    name: str  # in messages
    rows: int
    data: Spool
    records: Spool | None  # its rows as JSON Lines, if --attach needs them and `data` is in another format

    def clear(self) -> None:
        self.data.clear()
        if self.records:
            self.records.clear()


class BatchAssembler:
    """Assembles each batch in the format of --batch-format, and for --attach as JSON Lines too."""

    def __init__(self, job: Job, needs_records: bool, writes_records: bool, context: Context) -> None:
        """`writes_records` says whether the JSON Lines become part of the output, or only serve to check results."""
        table = job.table
        output = job.output
        self._job = job
        self._scratch = context.scratch
        self._form: FileParts | BatchLines
        if output.writes_lines:
            self._form = BatchLines(table.layout, output, table.collation, context.tuning)
            unit = self._form.unit
        else:
            self._form = FileParts(table, output, context)
            unit = self._form.describe_unit(1, is_file=False)
        self.unit = replace(unit, batch_bytes=unit.batch_bytes + _BATCH_BYTES)
        self.may_refuse = self._form.encoder.may_refuse
        self._records = None
        if needs_records and (output.writes_lines or not FORMATS[output.format or ""].has_json_records):
            as_records = replace(output, output_file=STDOUT, format="jsonl", compression="none")
            if not writes_records:
                as_records = replace(as_records, non_finite="string")
            self._records = FileParts(table, as_records, context)
            self.may_refuse |= self._records.encoder.may_refuse
        # Two kinds of JSON would count each change twice.
        self._counts_changes_in_records = writes_records and not output.writes_lines

    @property
    def encoder(self) -> Encoder:
        return self

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        """Encode the rows for the command. Their JSON records, if those are needed, are one more array."""
        arrays = self._form.encoder.encode(chunk, row_ids, changes)
        if not self._records:
            return arrays
        record_changes = changes if self._counts_changes_in_records else Changes()
        return [*arrays, *self._records.encoder.encode(chunk, row_ids, record_changes)]

    def assemble(
        self, plan: Plan, rows: list[pa.Array], row_ids: Ints, changes: Changes
    ) -> list[CommandBatch]:
        return [
            self._make_batch(batch, [self.part(batch, range(len(batch_rows.row_ids)), batch_rows, changes)])
            for batch, batch_rows in cut_rows(plan, Rows(rows, row_ids), 1)
        ]

    def part(self, plan: Plan, span: range, rows: Rows, changes: Changes) -> tuple[Any, Any]:
        """Return a part of the command's input, and the JSON records of the same rows if those are needed."""
        records = None
        if self._records:
            records = self._records.make_part(plan, Rows(rows.arrays[-1:], rows.row_ids), changes, span)
            rows = Rows(rows.arrays[:-1], rows.row_ids)
        if isinstance(self._form, BatchLines):
            return self._form.assemble(plan, *rows, changes), records
        return self._form.make_part(plan, rows, changes, span), records

    def assemble_parts(self, unit: Plan, parts: Iterable[tuple[Any, Any]]) -> Iterator[list[CommandBatch]]:
        yield [self._make_batch(unit, parts)]

    def _make_batch(self, plan: Plan, parts: Iterable[tuple[Any, Any]]) -> CommandBatch:
        """Spool one batch for a command.

        Each part is a pair: some of the command's input, and the same rows' records.
        """
        records = Spool(self._scratch) if self._records else None

        def set_records_aside() -> Iterator[Any]:
            for input_part, records_part in parts:
                if records:
                    records.extended(records_part)
                yield input_part

        if isinstance(self._form, BatchLines):
            data = Spool(self._scratch, ".json").extended(set_records_aside())
        else:
            format = self._form.format
            pieces = write_parts(format.writer(), set_records_aside())
            data = Spool(self._scratch, format.extension).extended(pieces)
        (plan,) = plan.by_rank()
        rows = int(self._job.table.layout.sample_bounds(plan.batches.bounds)[-1])
        return CommandBatch(plan, self._name_batch(plan), rows, data, records)

    def _name_batch(self, plan: Plan) -> str:
        epoch = plan.epoch if self._job.schedule.names_epochs else None
        levels = {"split": plan.split, "epoch": epoch, "rank": plan.rank, "batch": plan.first}
        return ", ".join(f"{level} {value}" for level, value in levels.items() if value is not None)
