"""--stream from end to end."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchcli.errors import InputError
from batchcli.executors import Workers
from batchcli.key_columns import lengths_of
from batchcli.options.input import InputOptions
from batchcli.options.order import DEFAULT_BUFFER_SIZE, OrderOptions
from batchcli.options.output import OutputOptions
from batchcli.plan.buffer import ShuffleBuffer
from batchcli.plan.schedule import settle_order
from batchcli.plan.streams import Chance
from batchcli.read.chunk import Column
from batchcli.read.locator import Locator
from batchcli.read.rejects import Rejected, save_rejects
from batchcli.read.table import Files, Table
from batchcli.report import Reporter, counted
from batchcli.storage.scratch import Scratch
from batchcli.stream.batcher import Batcher
from batchcli.stream.pool import Pool
from batchcli.stream.source import Arrival, Source
from batchcli.text import Ints
from batchcli.write.batch_lines import BatchLines
from batchcli.write.changes import Changes
from batchcli.write.collation import Collation
from batchcli.write.formats import settle_output
from batchcli.write.layout import Layout
from batchcli.write.padding import Padding

# A merge copies the pool, which may hold as many rows that have left as rows that wait.
_POOL_COPIES = 3
_LAST_ROWS_AT_A_TIME = 1 << 14


def streamed_lines(
    files: Files,
    options: InputOptions,
    order: OrderOptions,
    output: OutputOptions,
    workers: Workers,
    scratch: Scratch,
    reporter: Reporter,
) -> Iterator[tuple[Layout, memoryview]]:
    order, rejected = settle_order(order, reporter), 0
    buffer_size = (order.buffer_size or DEFAULT_BUFFER_SIZE) * order.shuffle
    with ExitStack() as cleanup:
        source = Source(options, order.keys, workers, Locator(scratch, workers), reporter)
        # No batch can leave before so many rows have arrived.
        table = source.open(files, buffer_size + (1 if order.max_tokens else order.row_cap or 1), cleanup)
        stream = _Stream(
            table, order, settle_output(output, table.format, reporter), buffer_size, workers, reporter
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
        workers: Workers,
        reporter: Reporter,
    ) -> None:
        self._table, self._output, self._workers, self._reporter = table, output, workers, reporter
        self._buffer = ShuffleBuffer(buffer_size, Chance(order.seed or 0)) if buffer_size else None
        self.batcher, self._pool, self._lengths = Batcher(order, reporter), Pool(), Pool()
        self._changes, self._rows = Changes(), 0
        self._lay_out(table.columns, reporter)

    def _lay_out(self, columns: Sequence[Column], reporter: Reporter) -> None:
        self._types = [it.type for it in columns]
        self._collation = Collation(
            replace(self._table, columns=columns), self._output, self._workers, reporter
        )
        self._padding = Padding.of(self._collation.layout, self._output.pad, reporter)
        self._packer = BatchLines((self._padding or self._collation).layout, self._output, self._padding)

    def add(self, arrival: Arrival) -> Iterator[tuple[Layout, memoryview]]:
        width, chunk, numbers = len(self._types), arrival.chunk, arrival.numbers
        if [it.type for it in arrival.columns[:width]] != self._types:
            if self._output.pad:
                raise InputError(
                    f"row {numbers[0]}: with --pad, each column needs a value in the first rows, or --types"
                )
            self._lay_out(arrival.columns[:width], Reporter())
        lengths = np.zeros(chunk.rows, np.int64)
        if arrival.columns[width:]:
            (values,) = replace(chunk, columns=chunk.columns[width:]).values()
            lengths = lengths_of(values, arrival.columns[width], numbers)
        kept, found = np.zeros(chunk.rows, np.bool_), Changes()
        kept[self.batcher.fitting(numbers, lengths)] = True
        chunk = replace(chunk, columns=chunk.columns[:width])
        if not kept.all():
            chunk, numbers, lengths = chunk.select(kept), numbers[kept], lengths[kept]
        self._reporter.advance(len(kept))
        if not chunk.rows:
            return
        self._rows += chunk.rows
        self._pool.add(
            numbers, self._packer.render(self._collation.steps.apply(chunk, numbers), numbers, found)
        )
        self._lengths.add(numbers, [pa.array(lengths)])
        self._report(found)
        what = "the rows that wait for their batch"
        size = _POOL_COPIES * self._pool.size
        self._workers.budget.require(size, what, "lower --buffer-size or -b", later=2 * size)
        yield from self._emit(self._buffer.exchange(numbers) if self._buffer else numbers)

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
            found, numbers = Changes(), plan.batches.rows
            yield self._collation.layout, self._packer.pack(plan, self._pool.remove(numbers), numbers, found)
            self._report(found)
        if len(whole.batches) > len(plan.batches):
            self._pool.remove(whole.batches.rows)

    def _report(self, found: Changes) -> None:
        """At once, since the end may never come."""
        found.report(self._reporter, self._changes)
        self._changes.add(found)
