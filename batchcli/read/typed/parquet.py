"""Reads Parquet."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchcli.errors import InputError
from batchcli.executors import Workers
from batchcli.options.input import InputOptions
from batchcli.read.arrow_types import leaves
from batchcli.read.chunk import chunk_bytes
from batchcli.read.origin import Origin
from batchcli.read.part import Note
from batchcli.read.typed.columnar import ColumnarFile
from batchcli.report import Reporter, quoted, reason


class ParquetFile(ColumnarFile):
    format = "parquet"

    def __init__(self, origin: Origin, options: InputOptions) -> None:
        self._int96_unit = "ns"
        self._origin, self._options = origin, options
        with self._open() as file:
            self._footer = file.metadata
            groups = [self._footer.row_group(at) for at in range(self._footer.num_row_groups)]
            # Some writers leave the footer's own row count at 0.
            super().__init__(origin.name, file.schema_arrow, sum(group.num_rows for group in groups), options)
        self._bytes = sum(group.total_byte_size for group in groups)

    def scan(self, workers: Workers, reporter: Reporter) -> None:
        if any(column.physical_type == "INT96" for column in self._footer.schema):
            self._choose_int96_unit()
        for column in self._footer.schema:
            if column.logical_type.type == "INTERVAL":
                message = (
                    "Arrow has no such interval, so it is read as its 12 bytes: months, days and milliseconds"
                )
                self.notes.append(Note(f"column {quoted(column.path)}: {message}"))
        super().scan(workers, reporter)

    def batches(self, positions: Sequence[int]) -> Iterator[pa.RecordBatch]:
        # Encoded pages can be far smaller than the values in them.
        row_bytes = max(self._bytes // max(self.rows, 1), 8 * self._footer.num_columns, 1)
        batch_size = max(1, 2 * chunk_bytes(len(positions)) // row_bytes)
        with self._open() as file:
            # By leaf number, because a name may be repeated, or be the path of another column's field.
            owners = np.repeat(np.arange(len(self.schema)), [_leaf_count(it.type) for it in self.schema])
            stored = sorted(set(positions))
            order = np.searchsorted(stored, positions).tolist()
            for batch in file.reader.iter_batches(
                batch_size,
                range(file.num_row_groups),
                column_indices=np.flatnonzero(np.isin(owners, stored)).tolist(),
                use_threads=self.threaded,
            ):
                yield batch.select(order)

    def _choose_int96_unit(self) -> None:
        """Nanoseconds reach only from 1677 to 2262, and Arrow wraps other dates round without a word."""
        positions = [at for at, field in enumerate(self.schema) if "timestamp" in str(field.type)]
        coarse = ParquetFile(self._origin, self._options)
        coarse._int96_unit = "us"
        wraps, finer = False, set()
        for in_nanos, in_micros in zip(self.batches(positions), coarse.batches(positions), strict=True):
            for name, *pair in zip(in_nanos.schema.names, in_nanos.columns, in_micros.columns, strict=True):
                for fine, rough in zip(*(leaves(it, pa.types.is_timestamp) for it in pair), strict=True):
                    if fine.type != rough.type:
                        nanos, micros = (it.drop_null().cast(pa.int64()).to_numpy() for it in (fine, rough))
                        wraps |= bool((nanos // 1000 != micros).any())
                        finer |= {name} if (nanos != micros * 1000).any() else set()
        if wraps:
            self._int96_unit = "us"
            with self._open() as file:
                self.schema = file.schema_arrow
            for name in sorted(finer):
                cause = "the file has dates that nanoseconds can't reach"
                self.notes.append(
                    Note(f"column {quoted(name)} is read in microseconds, and loses digits: {cause}")
                )

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            with self._origin.open_for_arrow() as source:
                yield pq.ParquetFile(
                    source,
                    # The defaults hold a whole row group in memory, and ignore the pages' checksums.
                    pre_buffer=False,
                    buffer_size=1 << 16,
                    page_checksum_verification=True,
                    coerce_int96_timestamp_unit=self._int96_unit,
                )
        except MemoryError:
            raise
        except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
            if "magic bytes" in str(error) or "file size is" in str(error):
                problem = "the Parquet file is cut short: its footer is missing; copy or write it again"
            else:
                problem = (
                    f"the Parquet file is damaged, or uses something that Arrow can't read ({reason(error)})"
                )
            raise InputError(f"{self._origin.name}: {problem}") from error


def _leaf_count(type: pa.DataType) -> int:
    if isinstance(type, pa.BaseExtensionType):
        return _leaf_count(type.storage_type)
    return sum(_leaf_count(type.field(at).type) for at in range(type.num_fields)) if type.num_fields else 1
