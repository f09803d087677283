"""Arrow IPC files and streams, and Feather."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import numpy as np
import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.context import Context
from batchcli.core.errors import BatchcliError, InputError
from batchcli.core.messages import reason
from batchcli.formats.input_options import InputOptions
from batchcli.formats.typed.reader import ArrowTable, Placed, TypedReader, in_sequence
from batchcli.formats.typed.shards import TypedDecoder, TypedEncoder
from batchcli.runtime.storage.files import Payload
from batchcli.runtime.storage.origin import Origin

_OTHER_WAY = "save it in smaller record batches, or as Parquet"
_IN_PYTHON = pa.ipc.IpcReadOptions(use_threads=False)
# The one being read, and the one whose rows are still at work.
_BATCHES_AT_ONCE = 2


def open_arrow(format: str, origin: Origin, options: InputOptions, context: Context) -> TypedReader:
    if not origin.head(4).startswith(b"FEA1"):
        return ArrowFile(origin, options)
    import pyarrow.feather

    context.budget.hold(origin.size, f"{origin.name}, which must be read whole,", _OTHER_WAY)
    with _opened(origin) as source, warnings.catch_warnings(action="ignore"):
        table = pyarrow.feather.read_table(source, use_threads=False)
        table.validate(full=True)
    return ArrowTable(origin.name, "arrow", table, options)


class ArrowFile(TypedReader):
    format = "arrow"

    def __init__(self, origin: Origin, options: InputOptions) -> None:
        self._origin, self._has_footer = origin, origin.head(6) == b"ARROW1"
        self._sizes: list[tuple[int, int]] = []
        with _opened(origin) as source:
            reader = (pa.ipc.open_file if self._has_footer else pa.ipc.open_stream)(source)
            self._batch_count = reader.num_record_batches if self._has_footer else 0
            super().__init__(origin.name, reader.schema, 0, options)
        # pandas' index may be a column, but only once the rows are counted.
        self.names = None

    def scan(self, context: Context) -> None:
        budget, what = context.budget, f"{self.name}: its record batches"
        if self._batch_count:
            budget.hold_once(
                "batch", _BATCHES_AT_ONCE * self._origin.size // self._batch_count, what, _OTHER_WAY
            )
        for batch in self._read(0):
            self._sizes.append((len(batch), batch.get_total_buffer_size()))
            budget.hold_once("batch", _BATCHES_AT_ONCE * self._sizes[-1][1], what, _OTHER_WAY)
        self.declare(self.schema, sum(rows for rows, _ in self._sizes))
        super().scan(context)

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return iter(self._sizes if self._has_footer else [(self.rows, sum(size for _, size in self._sizes))])

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        starts = [0, *accumulate(rows for rows, _ in self._sizes)]
        first = sum(it < span.start for it in starts[1:]) if self._has_footer else 0
        return in_sequence((it.select(positions) for it in self._read(first)), starts[first])

    def _read(self, first: int) -> Iterator[pa.RecordBatch]:
        with _opened(self._origin) as source:
            for batch in self._from_file(source, first) if self._has_footer else self._from_streams(source):
                # The format is Arrow's memory as it stands, so a bad offset would crash a kernel.
                batch.validate(full=True)
                yield batch

    def _from_file(self, source: pa.NativeFile, first: int) -> Iterator[pa.RecordBatch]:
        return map(pa.ipc.open_file(source, options=_IN_PYTHON).get_batch, range(first, self._batch_count))

    def _from_streams(self, source: pa.NativeFile) -> Iterator[pa.RecordBatch]:
        while source.tell() < self._origin.size:
            reader = pa.ipc.open_stream(source, options=_IN_PYTHON)
            if reader.schema != self.schema:
                raise ValueError("a later stream in it has other columns")
            yield from reader


@contextmanager
def _opened(origin: Origin) -> Iterator[pa.NativeFile]:
    try:
        with origin.open_for_arrow() as source:
            yield source
    except BatchcliError:
        raise
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(
            f"{origin.name}: the Arrow file is cut short or damaged ({reason(error)})"
        ) from error


class ArrowEncoder(TypedEncoder):
    def file(self, rows: list[pa.Array], row_ids: Ints) -> Payload:
        # A slice's file would hold bits of its neighbours, which depend on the block size.
        own_rows = pa.array(np.arange(len(row_ids)))
        return super().file([it.take(own_rows) for it in rows], row_ids)

    def _write(self, table: pa.Table, sink: pa.NativeFile) -> None:
        options = pa.ipc.IpcWriteOptions(compression=self._codec, use_threads=False, unify_dictionaries=True)
        with pa.ipc.new_file(sink, table.schema, options=options) as writer:
            writer.write_table(table)


class ArrowDecoder(TypedDecoder):
    def _read(self, source: pa.NativeFile) -> pa.Table:
        table = pa.ipc.open_file(source).read_all()
        table.validate(full=True)
        return table
