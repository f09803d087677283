"""The flow's stages under --stream: one pass in constant memory, in which each batch leaves as soon as it can."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from batchcli.commands.call import Call
from batchcli.core.arrays import Ints
from batchcli.core.changes import Changes
from batchcli.core.chunk import Chunk, stored_for, transformed
from batchcli.core.column import RECORD, Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.fitted import EarlierFit
from batchcli.core.messages import flag
from batchcli.core.options import refuse_in_a_stream
from batchcli.core.plan import Schedule
from batchcli.formats.output_options import OutputOptions
from batchcli.gather.encode import encode
from batchcli.gather.waiting import WaitingRows
from batchcli.plan.columns.key import row_lengths
from batchcli.plan.stream import StreamPlanner
from batchcli.read.scan import Files
from batchcli.read.stream import Arrival, Stream
from batchcli.transform import fit
from batchcli.write.sink import Job, Sink
from batchcli.write.sizes import Scale

# A merge copies the waiting rows, among which may be as many that have left.
_WAITING_COPIES = 3
_LAST_ROWS_AT_A_TIME = 1 << 14

Output = TypeVar("Output")
Result = TypeVar("Result")


def stream(
    call: Call, files: Files, sink: Sink[Any, Result], context: Context
) -> Generator[Result, None, None]:
    call = call.with_earlier_fit()
    order = call.order.settled(context)
    planner = StreamPlanner(order, context)
    with ExitStack() as cleanup:
        source = Stream(files, call.reading, order.keys, planner.first_rows, cleanup, context)
        output = call.output.settled(source.head.format, context)
        refuse_in_a_stream(output.format == "npz", flag("--format npz"))
        yield from sink.write(_Batching(source, planner, output, sink, context).outputs())


class _Batching(Generic[Output]):
    def __init__(
        self,
        source: Stream,
        planner: StreamPlanner,
        output: OutputOptions,
        sink: Sink[Output, Any],
        context: Context,
    ) -> None:
        self._source, self._planner, self._output, self._sink, self._context = (
            source,
            planner,
            output,
            sink,
            context,
        )
        self._waiting, self._measures, self._changes = WaitingRows(), WaitingRows(), Changes()
        self._has_reported_unseen = False
        self._lay_out(source.head.table.columns, context)

    def _lay_out(self, columns: Sequence[Column], context: Context) -> None:
        table = fit(replace(self._source.head.table, columns=columns, is_stream=True), self._output, context)
        place_of = {it.name: at for at, it in enumerate(columns)} | {RECORD.name: 0}
        self._places = [place_of[it.name] for it in stored_for(table.encoded_columns)]
        self._types = [it.type for it in (table.encoded_columns if table.is_verbatim else columns)]
        table = table.with_byte_cap(self._planner.options.byte_cap, self._planner.options.oversize)
        self._scale = Scale(table, self._output, context) if table.byte_cap else None
        self._planner.overhead = self._scale.overhead if self._scale else None
        assembler = self._sink.open(
            Job(
                table,
                Schedule(iter(()), range(1), ranks=self._planner.ranks),
                self._output,
                {},
                [],
                0,
                self._source.head.format,
            ),
            context,
        )
        assert assembler
        self._assembler, self._rows = assembler, encode(table, assembler.encoder)

    def outputs(self) -> Iterator[Output]:
        self._context.begin("streaming", None, "rows")
        for arrival in self._source.arrivals():
            if len(row_ids := self._add(arrival)):
                yield from self._emit(self._planner.shuffled(row_ids))
            if self._planner.is_done:
                break
        rest = self._planner.rest()
        for start in range(0, len(rest), _LAST_ROWS_AT_A_TIME):
            yield from self._emit(rest[start : start + _LAST_ROWS_AT_A_TIME])
        yield from self._emit(rest[:0], is_last=True)
        self._planner.end()
        self._source.end()

    def _add(self, arrival: Arrival) -> Ints:
        """Encodes the rows that stay, and returns their ids."""
        width, chunk, row_ids = len(self._types), arrival.chunk, arrival.row_ids
        if [it.type for it in arrival.columns[:width]] != self._types:
            if self._output.pad:
                raise InputError(
                    f"row {row_ids[0]}: with {flag('--pad')}, "
                    f"each column needs a value in the first rows, or {flag('--types')}"
                )
            self._lay_out(arrival.columns[:width], self._context.without_notes())
        if self._output.earlier_fit:
            chunk, row_ids = self._screen_labels(arrival, self._output.earlier_fit)
        lengths = np.zeros(chunk.rows, np.int64)
        if arrival.columns[width:]:
            (values,) = replace(chunk, columns=chunk.columns[width:]).values()
            lengths = row_lengths(values, arrival.columns[width], row_ids)
        self._context.advance(chunk.rows)
        chunk, found = replace(chunk, columns=[chunk.columns[at] for at in self._places]), Changes()
        measures = np.stack([lengths, self._scale.row_bytes(chunk, row_ids) if self._scale else lengths])
        if (kept := self._planner.fitting(row_ids, measures)) is not None:
            chunk, row_ids, measures = chunk.select(kept), row_ids[kept], measures[:, kept]
        if chunk.rows:
            self._waiting.add(row_ids, self._rows.encode(chunk, row_ids, found))
            self._measures.add(row_ids, list(map(pa.array, measures)))
            self._report(found)
            size, other_way = (
                _WAITING_COPIES * self._waiting.size,
                f"lower {flag('--buffer-size')} or {flag('-b')}",
            )
            self._context.budget.require(
                size, "the rows that wait for their batch", other_way, later=2 * size
            )
        return row_ids

    def _screen_labels(self, arrival: Arrival, earlier: EarlierFit) -> tuple[Chunk, Ints]:
        """Apply --unmatched to the rows whose label the earlier run did not see. Only the first are reported."""
        from batchcli.transform.labels import KnownLabels

        chunk, row_ids = arrival.chunk, arrival.row_ids
        known = KnownLabels.of(
            arrival.columns[: len(self._types)], earlier, self._source.head.options.unmatched
        )
        if not known.columns:
            return chunk, row_ids
        names = [column.name for column in arrival.columns]
        labels = replace(chunk, columns=[chunk.columns[names.index(column.name)] for column in known.columns])
        has_unseen, unseen = known.find_unseen(transformed(labels, known.columns, row_ids).values())
        if has_unseen.any() and not self._has_reported_unseen:
            self._has_reported_unseen = True
            known.report(int(has_unseen.sum()), unseen, self._context)
        if known.rule == "drop":
            return chunk.select(~has_unseen), row_ids[~has_unseen]
        return chunk, row_ids

    def _emit(self, rows: Ints, is_last: bool = False) -> Iterator[Output]:
        measures = [it.to_numpy() for it in self._measures.remove(rows)] if len(rows) else [rows, rows]
        if done := self._planner.passed_over(np.stack(measures)):
            self._waiting.remove(rows[:done])
        whole, plan = self._planner.add(rows[done:], np.stack(measures)[:, done:], is_last)
        if len(plan.batches):
            self._sink.counted([plan])
            found, row_ids = Changes(), plan.batches.rows
            yield self._assembler.assemble(plan, self._waiting.remove(row_ids), row_ids, found)
            self._report(found)
        if len(whole.batches) > len(plan.batches):
            self._waiting.remove(whole.batches.rows)

    def _report(self, found: Changes) -> None:
        """At once, since the end may never come."""
        found.report(self._context, self._changes)
        self._changes.add(found)
