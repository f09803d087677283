"""A table: its columns in their roles, and any span of its rows. `read` makes one, and each transform another."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa

from batchcli.core.arrays import Ints, Mask
from batchcli.core.chunk import Chunk, transformed
from batchcli.core.column import RECORD, Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.fitted import Fitted
from batchcli.core.layout import Collation, Layout
from batchcli.core.passes import RowSource, each_chunk, row_ids_at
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
    metadata: dict[bytes, bytes]
    check_unchanged: Callable[[], None]
    label_classes: dict[str, list[Any]]  # a label's code is its position here
    collation: Collation | None
    is_verbatim: bool = False  # then the output gets each row's `RECORD`, not its columns
    unwritten: Collection[str] = ()  # columns that the names of its files hold instead
    inputs: Sequence[tuple[str, int]] = ()  # each INPUT and its rows, if the files were read apart
    read_with: Mapping[str, Any] = field(default_factory=dict)  # the Input options
    training: Mask | None = None  # the rows that figures are fitted on, if not all
    training_split: str | None = None
    longest: int | None = None  # the tokens that --oversize truncate leaves of a row
    is_stream: bool = False  # then `source` has only the first rows
    fitted: Sequence[Fitted] = ()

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
        layout = Layout(self.columns, features, labels, self.metadata)
        return layout.without(self.unwritten) if self.unwritten else layout

    def with_columns(self, changed: Mapping[str, Column]) -> Self:
        """The metadata goes, since it may describe what they were."""
        if not changed:
            return self
        return replace(self, columns=[changed.get(it.name, it) for it in self.columns], metadata={})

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
