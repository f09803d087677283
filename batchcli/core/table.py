"""A table: its columns in their roles, and any span of its rows. `read` makes one, and each transform another."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa

from batchcli.core.arrays import Ints, Mask, bounds_of
from batchcli.core.chunk import Chunk, transformed
from batchcli.core.column import RECORD, Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.fitted import Fitted
from batchcli.core.layout import Collation, Layout
from batchcli.core.passes import RowSource, SelectedRows, each_chunk, row_ids_at
from batchcli.core.record import record

Summary = TypeVar("Summary")


@record
class Table:
    source: RowSource
    columns: Sequence[Column]  # in the order of a shard's
    features: Sequence[str]
    labels: Sequence[str]
    keys: Mapping[str, Sequence[Column]]  # by the option that names them
    row_ids: (
        Ints | None
    )  # each row's number in the source, where rejected records make it differ from its position
    stored_schema: pa.Schema | None  # that all inputs share, with its metadata
    check_unchanged: Callable[[], None]
    label_classes: dict[str, list[Any]]  # a label's code is its position here
    collation: Collation | None
    is_verbatim: bool = False  # then the output gets each row's `RECORD`, not its columns
    unwritten: Collection[str] = ()  # columns that the names of its files hold instead
    inputs: Sequence[tuple[str, int]] = ()  # each INPUT and its rows, if the files were read apart
    read_with: Mapping[str, Any] = field(default_factory=dict)  # the Input options
    encodings: Sequence[str] = ()  # those in which its text inputs were read
    training: Mask | None = None  # the rows that figures are fitted on, if not all
    training_split: str | None = None
    longest: int | None = None  # the tokens that --oversize truncate leaves of a row
    byte_cap: int | None = None  # of --max-bytes
    may_exceed_cap: bool = False  # whether --oversize alone lets a batch be larger
    is_stream: bool = False  # then `source` has only the first rows
    fitted: Sequence[Fitted] = ()
    is_sparse: bool = False  # then a numbered column that it lacks is 0 in every row
    # The entries of --types and --rename that found a column, with that column's exact name.
    column_types: Sequence[str] = ()
    renamed_columns: Sequence[str] = ()

    @property
    def encoded_columns(self) -> Sequence[Column]:
        return [RECORD] if self.is_verbatim else self.columns

    @property
    def rows(self) -> int:
        return self.source.rows

    @cached_property
    def layout(self) -> Layout:
        """Of the output."""
        if self.collation:
            return self.collation.layout.without(self.unwritten) if self.unwritten else self.collation.layout
        position_of = {column.name: at for at, column in enumerate(self.columns)}
        features, labels = ([position_of[name] for name in it] for it in (self.features, self.labels))
        layout = Layout(self.columns, features, labels, self._schema_metadata())
        return layout.without(self.unwritten) if self.unwritten else layout

    def _schema_metadata(self) -> dict[bytes, bytes]:
        """Return the inputs' metadata if the output has just their columns, since it may describe those."""
        stored = self.stored_schema
        if stored is None or not stored.metadata or any(column.steps for column in self.columns):
            return {}
        is_same = stored.equals(pa.schema(column.field for column in self.columns))
        return dict(stored.metadata) if is_same else {}

    def with_columns(self, changed: Mapping[str, Column]) -> Self:
        """Return the table with these columns in place of those that have their names."""
        if not changed:
            return self
        return replace(self, columns=[changed.get(column.name, column) for column in self.columns])

    def without_columns(self, names: Collection[str]) -> Self:
        return replace(
            self,
            columns=[column for column in self.columns if column.name not in names],
            features=[name for name in self.features if name not in names],
            labels=[name for name in self.labels if name not in names],
        )

    def with_rows(self, rows: Ints) -> Self:
        """Return the table of the rows at these ascending positions. They keep their numbers in the source."""
        input_bounds = bounds_of(np.array([count for _, count in self.inputs], np.int64))
        counts = np.diff(rows.searchsorted(input_bounds)).tolist()
        return replace(
            self,
            source=SelectedRows(self.source, rows),
            row_ids=row_ids_at(self.row_ids, rows),
            inputs=[(name, count) for (name, _), count in zip(self.inputs, counts, strict=True)],
        )

    def with_byte_cap(self, byte_cap: int | None, oversize: str) -> Self:
        return replace(self, byte_cap=byte_cap, may_exceed_cap=oversize == "alone")

    def summarise(
        self, columns: Sequence[Column], summary: Callable[[list[pa.Array]], Summary], context: Context
    ) -> Iterator[Summary]:
        """One more pass over some columns, as they are after the transforms so far, with a summary of each chunk."""
        all_ids = self.row_ids

        def task(start: int, chunk: Chunk) -> Summary:
            row_ids = row_ids_at(all_ids, np.arange(start, start + chunk.rows))
            return summary(transformed(chunk, columns, row_ids).values())

        return each_chunk(self.source, columns, task, context)


@contextmanager
def blaming_changes(check_unchanged: Callable[[], None]) -> Iterator[None]:
    """A file that changes while it is read can look malformed, and that is not the cause to report."""
    try:
        yield
    except InputError:
        check_unchanged()
        raise
