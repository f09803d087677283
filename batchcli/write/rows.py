"""Batches as the rows of one file, whose bytes are handed on as they are made: to stdout, or from a stream."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.context import Context
from batchcli.core.encoded import Encoder, Rows, Unit
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, listed
from batchcli.core.notes import Changes
from batchcli.core.plan import Plan
from batchcli.core.record import record
from batchcli.formats import FORMATS
from batchcli.write.parts import FileParts, written
from batchcli.write.sink import Job, Sink


@record
class _PartMaker:
    parts: FileParts
    unit: Unit

    @property
    def encoder(self) -> Encoder:
        return self.parts.encoder

    def assemble(self, plan: Plan, rows: list[pa.Array], row_ids: Ints, changes: Changes) -> Any:
        return self.part(plan, range(len(row_ids)), Rows(rows, row_ids), changes)

    def part(self, plan: Plan, span: range, rows: Rows, changes: Changes) -> Any:
        return self.parts.part(plan, span, rows, changes)

    def assemble_parts(self, unit: Plan, parts: Iterator[Any]) -> Iterator[Any]:
        return parts


class RowsSink(Sink[Any, memoryview]):
    def __init__(self) -> None:
        super().__init__()
        self._opened: FileParts | None = None

    def open(self, job: Job, context: Context) -> _PartMaker:
        """A stream opens it again when a column that was empty gets a type."""
        if self._opened and not FORMATS[job.output.format or ""].is_text:
            pairs = zip(self.job.table.columns, job.table.columns, strict=True)
            names = listed(it.name for it, now in pairs if it.type != now.type)
            raise InputError(
                f"the stream's first rows had no value in {names}, "
                f"and a {job.output.format} file needs each type at its start; name it with {flag('--types')}"
            )
        self.job, self.context, parts = job, context, FileParts.of(job.table, job.output, context)
        self._opened = self._opened or parts
        return _PartMaker(parts, parts.unit(1, False))

    def write(self, outputs: Iterator[Any]) -> Iterator[memoryview]:
        assert self._opened
        return map(memoryview, written(self._opened.format.writer(self.context), outputs))
