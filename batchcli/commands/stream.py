"""--stream from end to end."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.changes import Changes
from batchcli.core.chunk import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.layout import Layout
from batchcli.core.messages import Reporter, counted
from batchcli.formats.input_options import InputOptions
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.text.rejects import Rejected, save_rejects
from batchcli.gather.waiting import WaitingRows
from batchcli.plan.buffer import ShuffleBuffer
from batchcli.plan.key_columns import lengths_of
from batchcli.plan.options import DEFAULT_BUFFER_SIZE, OrderOptions
from batchcli.plan.rng import Rng
from batchcli.plan.schedule import settle_order
from batchcli.plan.stream import Batcher
from batchcli.read.locator import Locator
from batchcli.read.scan import Files, Table
from batchcli.read.stream import Arrival, Source
from batchcli.runtime.storage.scratch import Scratch
from batchcli.transform.collation import Collation
from batchcli.transform.pad import Padding
from batchcli.write.formats import settle_output
from batchcli.write.lines import BatchLines

# A merge copies the pool, which may hold as many rows that have left as rows that wait.
_POOL_COPIES = 3
_LAST_ROWS_AT_A_TIME = 1 << 14


def streamed_lines(
    files: Files,
    options: InputOptions,
    order: OrderOptions,
    output: OutputOptions,
    context: Context,
    scratch: Scratch,
    reporter: Reporter,
) -> Iterator[tuple[Layout, memoryview]]:
    order, rejected = settle_order(order, reporter), 0
    buffer_size = (order.buffer_size or DEFAULT_BUFFER_SIZE) * order.shuffle
    with ExitStack() as cleanup:
        source = Source(options, order.keys, context, Locator(scratch, context), reporter)
        # No batch can leave before so many rows have arrived.
        table = source.open(files, buffer_size + (1 if order.max_tokens else order.row_cap or 1), cleanup)
        stream = _Stream(
            table, order, settle_output(output, table.format, reporter), buffer_size, context, reporter
        )
        if options.rejects is not None:
            save_rejects(options.rejects, [], "w")
        reporter.begin("streaming", None, "rows")
        for found in source.arrivals():
            if not isinstance(found, Rejected):
                yield from stream.add(found)
                if stream.batcher.is_done:
                    break
                continue
            if options.rejects is None:
                raise found.error()
            save_rejects(options.rejects, [found], "a")
            if (rejected := rejected + 1) == 1:
                reporter.note(
                    f"--rejects sets bad records aside in {options.rejects}; the first is {found.summary}"
                )
        yield from stream.end()
        if rejected > 1:
            reporter.note(f"--rejects set {counted(rejected, 'bad record')} aside in all")


class _Stream:
    def __init__(
        self,
        table: Table,
        order: OrderOptions,
        output: OutputOptions,
        buffer_size: int,
        context: Context,
        reporter: Reporter,
    ) -> None:
        self._table, self._output, self._context, self._reporter = table, output, context, reporter
        self._buffer = ShuffleBuffer(buffer_size, Rng(order.seed or 0)) if buffer_size else None
        self.batcher, self._pool, self._lengths = Batcher(order, reporter), WaitingRows(), WaitingRows()
        self._changes, self._rows = Changes(), 0
        self._lay_out(table.columns, reporter)

    def _lay_out(self, columns: Sequence[Column], reporter: Reporter) -> None:
        self._types = [it.type for it in columns]
        self._collation = Collation(
            replace(self._table, columns=columns), self._output, self._context, reporter
        )
        self._padding = Padding.of(self._collation.layout, self._output.pad, reporter)
        self._packer = BatchLines((self._padding or self._collation).layout, self._output, self._padding)

    def add(self, arrival: Arrival) -> Iterator[tuple[Layout, memoryview]]:
        width, chunk, row_ids = len(self._types), arrival.chunk, arrival.row_ids
        if [it.type for it in arrival.columns[:width]] != self._types:
            if self._output.pad:
                raise InputError(
                    f"row {row_ids[0]}: with --pad, each column needs a value in the first rows, or --types"
                )
            self._lay_out(arrival.columns[:width], Reporter())
        lengths = np.zeros(chunk.rows, np.int64)
        if arrival.columns[width:]:
            (values,) = replace(chunk, columns=chunk.columns[width:]).values()
            lengths = lengths_of(values, arrival.columns[width], row_ids)
        kept, found = np.zeros(chunk.rows, np.bool_), Changes()
        kept[self.batcher.fitting(row_ids, lengths)] = True
        chunk = replace(chunk, columns=chunk.columns[:width])
        if not kept.all():
            chunk, row_ids, lengths = chunk.select(kept), row_ids[kept], lengths[kept]
        self._reporter.advance(len(kept))
        if not chunk.rows:
            return
        self._rows += chunk.rows
        self._pool.add(
            row_ids, self._packer.render(self._collation.steps.apply(chunk, row_ids), row_ids, found)
        )
        self._lengths.add(row_ids, [pa.array(lengths)])
        self._report(found)
        what = "the rows that wait for their batch"
        size = _POOL_COPIES * self._pool.size
        self._context.budget.require(size, what, "lower --buffer-size or -b", later=2 * size)
        yield from self._emit(self._buffer.exchange(row_ids) if self._buffer else row_ids)

    def end(self) -> Iterator[tuple[Layout, memoryview]]:
        rest = self._buffer.rest() if self._buffer else np.empty(0, np.int64)
        for start in range(0, len(rest), _LAST_ROWS_AT_A_TIME):
            yield from self._emit(rest[start : start + _LAST_ROWS_AT_A_TIME])
        yield from self._emit(rest[:0], is_last=True)
        if not self._rows:
            self._reporter.note("the input has no rows, so there are no batches")
        self.batcher.report_end()

    def _emit(self, rows: Ints, is_last: bool = False) -> Iterator[tuple[Layout, memoryview]]:
        lengths = self._lengths.remove(rows)[0].to_numpy() if len(rows) else rows
        whole, plan = self.batcher.add(rows, lengths, is_last)
        if len(plan.batches):
            found, row_ids = Changes(), plan.batches.rows
            yield self._collation.layout, self._packer.pack(plan, self._pool.remove(row_ids), row_ids, found)
            self._report(found)
        if len(whole.batches) > len(plan.batches):
            self._pool.remove(whole.batches.rows)

    def _report(self, found: Changes) -> None:
        """At once, since the end may never come."""
        found.report(self._reporter, self._changes)
        self._changes.add(found)
