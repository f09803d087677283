"""The table that passes from stage to stage: a source of rows, its columns, and what is known about them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import field, replace
from functools import cached_property
from typing import Any, Protocol, Self, TypeVar

import numpy as np
import pyarrow as pa

from batchcli.core.arrays import Ints, Mask, bounds_of
from batchcli.core.chunk import Chunk, apply_steps
from batchcli.core.column import RECORD, Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.fitted import Fitted
from batchcli.core.notes import Changes
from batchcli.core.passes import RowSource, SelectedRows, each_chunk, row_ids_at
from batchcli.core.record import record
from batchcli.core.timeline import Timeline

Summary = TypeVar("Summary")
# Work on a table's rows that leaves its columns as they are, such as a check or a filter.
RowStep = Callable[["Table", Context], "Table"]


@record
class Layout:
    """The columns of the output, and their roles."""

    columns: Sequence[Column]  # in the order of a chunk's columns, and of a file's
    features: Sequence[int]  # positions in `columns`
    labels: Sequence[int]
    metadata: dict[bytes, bytes] = field(default_factory=dict)  # of the schema
    # These go by the position of a padded column: where its lengths are, and its width if that has a minimum.
    lengths: dict[int, int] = field(default_factory=dict)
    least_widths: dict[int, int] = field(default_factory=dict)
    null_padded: Sequence[int] = ()
    joins_rows: bool = False  # whether all the source rows of a batch become one row
    # Rows that are replayed have their numbers in the first source in a column, or else have none.
    is_replayed: bool = False
    id_column: int | None = None

    def names(self, positions: Sequence[int] | None = None) -> list[str]:
        columns = self.columns if positions is None else [self.columns[position] for position in positions]
        return [column.name for column in columns]

    def sample_bounds(self, batch_bounds: Ints) -> Ints:
        """Convert the bounds of batches from source rows to rows of the output."""
        return np.arange(len(batch_bounds)) if self.joins_rows else batch_bounds

    def without(self, names: Collection[str]) -> "Layout":
        """Return the layout without these columns, and so without the metadata, which may describe them."""
        kept_positions = [
            position for position, column in enumerate(self.columns) if column.name not in names
        ]
        moved = {old: new for new, old in enumerate(kept_positions)}

        def move(positions: Sequence[int]) -> list[int]:
            return [moved[position] for position in positions if position in moved]

        return Layout(
            [self.columns[position] for position in kept_positions],
            move(self.features),
            move(self.labels),
            lengths={moved[padded]: moved[lengths] for padded, lengths in self.lengths.items()},
            least_widths={moved[padded]: width for padded, width in self.least_widths.items()},
            null_padded=move(self.null_padded),
            joins_rows=self.joins_rows,
        )


class Collation(Protocol):
    """A transform that needs a batch's rows together, so that it can run only after they have been gathered."""

    @property
    def layout(self) -> Layout: ...

    def apply(self, values: list[pa.Array], bounds: Ints) -> list[pa.Array]:
        """Turn the table's columns into the layout's, for the batches that `bounds` divides the rows into."""


class StreamTally(Protocol):
    """Counts that are reported once a stream has ended."""

    def describe(self) -> str: ...


@record
class Provenance:
    """What the inputs were and how they were read, as far as later stages or a manifest need to know."""

    check_unchanged: Callable[[], None]  # raises an error if an input has changed since it was scanned
    inputs: Sequence[tuple[str, int]] = ()  # each INPUT and its row count, if the files were read apart
    stored_schema: pa.Schema | None = None  # that all inputs share, with its metadata
    encodings: Sequence[str] = ()  # of the text inputs
    other_origins: Sequence[
        Any
    ] = ()  # the `Origin` of each file of --not-in, whose fingerprint a manifest has too
    is_sparse: bool = False  # whether a numbered column that the inputs lack is 0 in every row
    has_passages: bool = (
        False  # whether some text is cut into rows, which have `TEXT_BEFORE` and `TEXT_AFTER`
    )
    # For each input file: the folder that paths in it start from, if it is local, and how many records it has.
    folders: Sequence[tuple[str | None, int]] = ()
    # For each folder of files, and each column of --embed: its name, its files' total size, and their fingerprint.
    listings: Sequence[tuple[str, int, str]] = ()
    source_column: str | None = None
    join_key: str | None = None  # the column of --on, unless --keep-key makes it a feature
    # The entries of --types and --rename that found a column, with that column's exact name.
    column_types: Sequence[str] = ()
    renamed_columns: Sequence[str] = ()
    date_formats: Mapping[str, str] = field(default_factory=dict)  # of --date-format, by column


@record
class Table:
    """A table holds no rows itself. Each pass reads them from `source`, and applies the steps of each column."""

    # What the source stage gives.
    source: RowSource
    columns: Sequence[Column]
    provenance: Provenance
    row_ids: Ints | None = None  # each row's number in the input, where that differs from its position
    is_verbatim: bool = False  # whether the output gets each row's `RECORD` in place of its columns
    is_stream: bool = False  # whether more rows follow those of `source`

    # Until `choose_columns` has run, `columns` has all that an option can name, and `labels` those of a labels file.
    features: Sequence[str] = ()
    labels: Sequence[str] = ()
    keys: Mapping[str, Sequence[Column]] = field(default_factory=dict)  # by the option that names them
    identity: Sequence[Column] = ()  # what --dedupe compares, if that is not a row's features and labels
    hidden: Collection[str] = ()  # columns that are left out unless an option names them
    unnumbered: Collection[str] = ()  # added columns that have no position, and no role unless they are named
    # For a column that others were derived from: those that take its place among the default features.
    stand_ins: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # For each of those stand-ins, once the columns are chosen: the columns that it was derived from.
    originals: Mapping[str, Sequence[Column]] = field(default_factory=dict)
    exact_names: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of --label and the like
    needed: Collection[str] = ()  # the columns that a stream must parse
    row_steps: Sequence[RowStep] = ()
    # Counts over all of a stream's arrivals, by topic. Every table that comes from one source shares this dict.
    tallies: dict[str, StreamTally] = field(default_factory=dict)

    # What the select and fit stages add.
    training: Mask | None = None  # the rows that figures are fitted on, if not all
    training_split: str | None = None
    timeline: Timeline | None = None  # with --time, until the samples have been formed
    fitted: Sequence[Fitted] = ()
    label_classes: dict[str, list[Any]] = field(default_factory=dict)  # a label's code is its position here

    # What shapes the output.
    collation: Collation | None = None
    stored_layout: Layout | None = None  # of rows that were collated before they were stored
    unwritten: Collection[str] = ()  # columns that the names of the files hold instead
    byte_cap: int | None = None  # of --max-bytes
    may_exceed_cap: bool = False  # whether --oversize alone lets a batch be larger

    @property
    def rows(self) -> int:
        return self.source.rows

    @property
    def encoded_columns(self) -> Sequence[Column]:
        return [RECORD] if self.is_verbatim else self.columns

    @property
    def features_and_labels(self) -> list[Column]:
        """The columns that make up a row's content, in the table's order.

        Texts count in place of their tokens, so that no tokeniser or cap changes which rows are equal, or held out.
        """
        names = {*self.features, *self.labels}
        content = {
            original.name: original
            for column in self.columns
            if column.name in names
            for original in self.originals.get(column.name, [column])
        }
        return list(content.values())

    @cached_property
    def layout(self) -> Layout:
        """The columns that are written, after any collation, and which of them are features and labels."""
        if self.collation:
            layout = self.collation.layout
        elif self.stored_layout:
            layout = self.stored_layout
        else:
            position_of = {column.name: position for position, column in enumerate(self.columns)}
            features = [position_of[name] for name in self.features]
            labels = [position_of[name] for name in self.labels]
            layout = Layout(self.columns, features, labels, self._schema_metadata())
        return layout.without(self.unwritten) if self.unwritten else layout

    def _schema_metadata(self) -> dict[bytes, bytes]:
        """Return the inputs' metadata if the output has just their columns, since it may describe those."""
        stored = self.provenance.stored_schema
        if stored is None or not stored.metadata or any(column.steps for column in self.columns):
            return {}
        is_same = stored.equals(pa.schema(column.field for column in self.columns))
        return dict(stored.metadata) if is_same else {}

    def check_unchanged(self) -> None:
        self.provenance.check_unchanged()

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
        names = [name for name, _ in self.provenance.inputs]
        input_bounds = bounds_of(np.array([count for _, count in self.provenance.inputs], np.int64))
        counts = np.diff(rows.searchsorted(input_bounds)).tolist()
        return replace(
            self,
            source=SelectedRows(self.source, rows),
            row_ids=row_ids_at(self.row_ids, rows),
            provenance=replace(self.provenance, inputs=list(zip(names, counts, strict=True))),
        )

    def with_byte_cap(self, byte_cap: int | None, oversize: str) -> Self:
        return replace(self, byte_cap=byte_cap, may_exceed_cap=oversize == "alone")

    def apply(self, step: RowStep, context: Context) -> "Table":
        """Apply a step to the rows, and remember it for those that a stream has yet to bring."""
        return replace(step(self, context), row_steps=(*self.row_steps, step))

    def with_later_rows(self, source: RowSource, row_ids: Ints, context: Context) -> "Table":
        """Return the table of a stream's next rows, which undergo all that the first rows did."""
        table: Table = replace(self, source=source, row_ids=row_ids)
        for step in self.row_steps:
            table = step(table, context)
        return table

    def summarise(
        self,
        columns: Sequence[Column],
        summary: Callable[[list[pa.Array]], Summary],
        context: Context,
        changes: Changes | None = None,
    ) -> Iterator[Summary]:
        """Pass over some columns, as the transforms so far leave them, and yield a summary of each chunk.

        `changes` counts the values that those transforms could not keep.
        """
        all_ids = self.row_ids

        def summarise_chunk(start: int, chunk: Chunk) -> tuple[Summary, Changes]:
            row_ids = row_ids_at(all_ids, np.arange(start, start + chunk.rows))
            chunk_changes = Changes()
            return summary(apply_steps(chunk, columns, row_ids, chunk_changes).values()), chunk_changes

        for chunk_summary, chunk_changes in each_chunk(self.source, columns, summarise_chunk, context):
            if changes:
                changes.add(chunk_changes)
            yield chunk_summary


@contextmanager
def blaming_changes(check_unchanged: Callable[[], None]) -> Iterator[None]:
    """If reading fails because a file has changed meanwhile, report the change and not the malformed data."""
    try:
        yield
    except InputError:
        check_unchanged()
        raise
