"""--window: each sample is some consecutive rows of a series, and its labels are those of the rows that follow.

The rows are stored once, transformed and in the order of their series. A window is cut from them when it is read.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view
from pyarrow import types

from batchcli.core import text
from batchcli.core.arrays import Ints, bounds_of, positions_within
from batchcli.core.chunk import Cells, Chunk, LazyChunk
from batchcli.core.column import Column, Step
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.encoded import Unit
from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag, listed, quoted
from batchcli.core.notes import Change, Changes, Reporter
from batchcli.core.passes import row_ids_at, source_bytes
from batchcli.core.plan import Batches, Plan, Schedule
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.core.timeline import FUTURE_SUFFIX
from batchcli.formats.output_options import OutputOptions
from batchcli.gather.stage import gather
from batchcli.plan.selection import Selection
from batchcli.plan.windows import WindowShape, find_windows
from batchcli.samples import Samples
from batchcli.spill.pieces import KeptColumns, Piece, PieceKeeper, hand_over
from batchcli.transform.figures import nullify_missing, value_type

# A stored piece is this share of a chunk, since each chunk of windows reads whole pieces.
_PIECES_PER_CHUNK = 4
# How finely a cluster can divide the windows among its tasks.
_BLOCK_BYTES = 4 << 20


class Reach(NamedTuple):
    """Which rows give a window its value of one column."""

    column: str  # among the stored rows
    offset: int  # from the window's first row
    rows: int  # how many are listed, or 0 for the plain value of one row


def form_windows(samples: Samples, output: OutputOptions, context: Context) -> Samples:
    """Return a table with a row for each window, and the windows of each split."""
    table = samples.table
    order = samples.order
    timeline = table.timeline
    assert timeline and order.window
    shape = WindowShape(order.window, order.label_rows if table.labels else 0)
    if not shape.horizon:
        # An earlier fit may have made the label's past a feature. These windows then have no labels.
        table = replace(table, labels=[name for name in table.labels if name not in table.features])
    starts_by_split = find_windows(timeline, samples.selection, shape, order, context)
    _report_windows(starts_by_split, shape, bool(table.labels), context)
    starts, selection, input_sizes = _select_windows(starts_by_split, samples, shape)
    rows = timeline.rows_by_series
    # A window has the id of the last row of its history.
    row_ids = row_ids_at(table.row_ids, rows[starts + shape.history - 1])
    selection = replace(selection, keys=replace(selection.keys, row_ids=row_ids))
    windows = _make_table(table, _make_futures(table, output), rows, starts, shape, context)
    provenance = replace(table.provenance, inputs=input_sizes, stored_schema=None)
    return Samples(replace(windows, row_ids=row_ids, provenance=provenance), selection, order)


def _report_windows(
    starts: Mapping[str | None, Ints], shape: WindowShape, has_labels: bool, reporter: Reporter
) -> None:
    windows = counted(sum(map(len, starts.values())), "window")
    if not has_labels:
        labels = ""
    elif shape.horizon:
        labels = f", each labelled by the {counted(shape.horizon, 'row')} after it"
    else:
        labels = ", each labelled by its last row"
    reporter.note(f"making {windows} of {counted(shape.history, 'row')}{labels}")


def _select_windows(
    starts_by_split: Mapping[str | None, Ints], samples: Samples, shape: WindowShape
) -> tuple[Ints, Selection, Sequence[tuple[str, int]]]:
    """Number the windows. Return where each starts, their selection, and for --mix, how many each input has.

    A window's class, group, weight and input are those of its first label row.
    """
    timeline = samples.table.timeline
    assert timeline
    starts = np.concatenate(list(starts_by_split.values()))
    window_numbers = np.arange(len(starts))
    places = timeline.places_by_series[starts + shape.lead]
    input_sizes = []
    if sources := samples.selection.keys.sources:
        # Planning tells a row's input by its position, so each input's windows must lie together.
        by_input = np.argsort(sources.codes[places], kind="stable")
        starts = starts[by_input]
        places = places[by_input]
        window_numbers = np.argsort(by_input)
        counts = np.bincount(sources.codes[places], minlength=len(sources.names)).tolist()
        input_sizes = list(zip(sources.names, counts, strict=True))
    split_stops = np.cumsum([len(split_starts) for split_starts in starts_by_split.values()])
    splits: dict[str | None, Ints | None] = dict(
        zip(starts_by_split, np.split(window_numbers, split_stops[:-1]), strict=True)
    )
    selection = replace(samples.selection, keys=samples.selection.keys.take(places), rows=None, splits=splits)
    return starts, selection, input_sizes


def _make_futures(table: Table, output: OutputOptions) -> dict[str, Column]:
    """Return a copy of each label that keeps its missing values, where a --fill that names no column has filled them.

    A window's targets come from that copy. A model would otherwise be trained and scored on values nobody observed.
    """
    source_of = {name: fitted.column for fitted in table.fitted for name in fitted.names}
    finder = ColumnFinder(
        list(dict.fromkeys(source_of.get(column.name, column.name) for column in table.columns))
    )
    fill_names = (
        output.earlier_fit.named_fills
        if output.earlier_fit
        else [name for name, _ in output.rules("fill").named]
    )
    explicitly_filled = {finder.one("", name) for name in fill_names if finder.has(name)}
    filled_by_default = {
        name
        for fitted in table.fitted
        if fitted.fill_rule and fitted.column not in explicitly_filled
        for name in fitted.names
    }
    return {
        column.name: replace(
            column,
            field=pa.field(column.name + FUTURE_SUFFIX, column.type),
            steps=(partial(_keep_missing, column.steps),),
        )
        for column in table.columns
        if column.name in filled_by_default and column.name in table.labels and column.stored
    }


def _keep_missing(steps: Sequence[Step], values: pa.Array, row_ids: Ints) -> pa.Array:
    """Run a column's steps, and return a null wherever the stored value is missing."""
    is_missing = text.as_mask(nullify_missing(values).is_null())
    for step in steps:
        values = step(values, row_ids)
    return values.take(pa.array(np.arange(len(values)), mask=is_missing))


def _make_table(
    table: Table,
    futures: Mapping[str, Column],
    rows: Ints,
    starts: Ints,
    shape: WindowShape,
    context: Context,
) -> Table:
    """Store these rows of the table, and return the table of the windows that start at `starts` among them.

    `futures` has the columns that give a label's following values, where those differ from its past.
    """
    partition_keys = table.keys.get("partition_by", ())
    stored_by_name = {column.name: column for column in [*partition_keys, *table.columns]}
    label_names = _name_labels(table, stored_by_name)
    stored_by_name |= {column.name: column for column in futures.values()}
    label_sources = {name: futures.get(name, stored_by_name[name]).name for name in table.labels}
    stored_rows, null_counts = _store_rows(
        replace(table, columns=list(stored_by_name.values())), rows, context
    )
    _report_missing(table, null_counts, label_sources, context)
    # By default a window has the value of its history's last row. Labels list the rows ahead instead, and features
    # list the whole history.
    reaches = {name: Reach(name, shape.history - 1, 0) for name in stored_by_name}
    reaches |= {
        label_names[name]: Reach(source, shape.lead, shape.horizon) for name, source in label_sources.items()
    }
    reaches |= {name: Reach(name, 0, shape.history) for name in table.features}
    columns = {
        name: _describe_column(name, stored_by_name[reach.column], reach.rows, not null_counts[reach.column])
        for name, reach in reaches.items()
    }
    output_names = dict.fromkeys([*(column.name for column in table.columns), *label_names.values()])
    row_columns = [
        _describe_column(name, stored_by_name[reaches[name].column], rows=0, is_complete=False)
        for name in output_names
    ]
    future_classes = {
        label_names[name]: classes for name, classes in table.label_classes.items() if name in label_names
    }
    return replace(
        table,
        source=WindowRows(stored_rows, len(rows), row_columns, reaches, starts, shape.rows),
        columns=[columns[name] for name in output_names],
        labels=list(label_names.values()),
        keys={"partition_by": [columns[key.name] for key in partition_keys]} if partition_keys else {},
        label_classes={**table.label_classes, **future_classes},
        training=None,
    )


def _name_labels(table: Table, taken: Mapping[str, Column]) -> dict[str, str]:
    """Return each label's name among the windows. One whose past is a feature leaves its own name to that."""
    names = {name: name + FUTURE_SUFFIX if name in table.features else name for name in table.labels}
    for label, name in names.items():
        if name != label and name in taken:
            raise OptionError(
                f"{flag('--window')}: the following values of {quoted(label)} would be named {quoted(name)}, "
                "as another column is",
                f"{flag('--rename')} that one",
            )
    return names


def _describe_column(name: str, stored: Column, rows: int, is_complete: bool) -> Column:
    """Return the column that lists so many rows of a stored one, or for 0 rows, has the value of one."""
    type = value_type(stored.type)
    return Column(
        pa.field(name, pa.list_(type, rows) if rows else type),
        has_long_floats=(stored.stored or stored).has_long_floats,
        window=rows,
        is_complete=is_complete,
    )


def _report_missing(
    table: Table, null_counts: Mapping[str, int], label_sources: Mapping[str, str], reporter: Reporter
) -> None:
    """Count the missing values that windows will hold, unless the transform that left them has counted them."""
    changes = Changes()
    for name, source in label_sources.items():
        if name not in table.label_classes or source != name:
            changes.count(Change.MISSING_LABEL, name, null_counts[source])
    changes.report(reporter)
    reported_names = {
        fitted.column for fitted in table.fitted if fitted.scale_rule or fitted.fill_rule
    }.union(table.labels)
    if counts := {
        name: null_counts[name] for name in table.features if null_counts[name] and name not in reported_names
    }:
        reporter.note(
            f"{counted(sum(counts.values()), 'missing value')} in {listed(counts)}: each window that reaches one "
            f"has it too; {flag('--fill previous')} replaces them"
        )


# Storing the rows


@record
class _PieceAssembler:
    """Has the gather stage put rows in order, and makes a record batch of each batch of them."""

    names: Sequence[str]
    shared_folder: str | None  # of a cluster's workers
    unit: Unit
    may_refuse: bool = False

    @property
    def encoder(self) -> "_PieceAssembler":
        return self

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        return [pa.StructArray.from_arrays(chunk.values(), self.names)]

    def assemble(
        self, plan: Plan, rows: list[pa.Array], row_ids: Ints, changes: Changes
    ) -> tuple[dict[int, Piece], dict[str, int]]:
        """Return the pieces by their numbers, and how many values each column lacks in them."""
        whole = pa.RecordBatch.from_struct_array(rows[0])
        bounds = pairwise(plan.batches.bounds.tolist())
        pieces = [hand_over(whole[start:stop], self.shared_folder) for start, stop in bounds]
        return dict(enumerate(pieces, plan.first)), {name: _count_missing(whole[name]) for name in self.names}


def _store_rows(table: Table, rows: Ints, context: Context) -> tuple[KeptColumns, Counter[str]]:
    """Keep the transformed values of these rows, in this order. Also return each column's count of missing values."""
    names = [column.name for column in table.columns]
    row_bytes = max(source_bytes(table.source) // max(table.rows, 1), 8 * len(names))
    piece_rows = max(context.chunk_size(len(names)) // _PIECES_PER_CHUNK // row_bytes, 1)
    # `gather` puts rows in order within the memory budget, so each piece is planned as a batch of one epoch.
    batches = Batches.of_size(rows, piece_rows)
    schedule = Schedule(iter([[Plan(batches, 0, len(batches))]]), range(1))
    keeper = PieceKeeper(listed(names), context)
    assembler = _PieceAssembler(names, keeper.shared_folder, Unit(1, is_file=False))
    pieces: dict[int, Piece] = {}
    null_counts = Counter[str]()
    for new_pieces, new_null_counts in gather(table, schedule, assembler, lambda _: assembler, context):
        pieces |= {number: keeper.keep(piece) for number, piece in new_pieces.items()}
        null_counts.update(new_null_counts)
    return KeptColumns([pieces[number] for number in range(len(batches))]), null_counts


def _count_missing(values: pa.Array) -> int:
    if types.is_floating(values.type):
        return int(np.count_nonzero(np.isnan(values.to_numpy(zero_copy_only=False))))
    count: int = values.null_count
    return count


# Cutting windows from them


def _list_windows(values: pa.Array, starts: Ints, rows: int) -> pa.Array:
    """Return a list of so many consecutive values for each start, or for 0 rows, just the value there."""
    if not rows:
        return values.take(text.from_numpy(starts))
    if (types.is_floating(values.type) or types.is_integer(values.type)) and not values.null_count:
        items = text.from_numpy(sliding_window_view(values.to_numpy(), rows)[starts].ravel())
    else:
        items = values.take(text.from_numpy((starts[:, None] + np.arange(rows)).ravel()))
    return pa.FixedSizeListArray.from_arrays(items, rows)


@dataclass(eq=False)
class WindowRows:
    """A source with a row for each window."""

    stored: KeptColumns
    stored_rows: int
    row_columns: Sequence[Column]  # the columns of the windows, as they are in a single row
    reaches: Mapping[str, Reach]  # by the name of a column of the windows
    starts: Ints  # each window's first row among the stored ones
    span: int  # the rows of one window, with those of its labels

    def __post_init__(self) -> None:
        self.rows = len(self.starts)
        row_bytes = self.stored.bytes_in(range(self.stored_rows)) / max(self.stored_rows, 1)
        self._window_bytes = max(int(row_bytes * self.span), 1)

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        step = max(_BLOCK_BYTES // self._window_bytes, 1)
        for start in range(0, self.rows, step):
            count = min(step, self.rows - start)
            yield count, count * self._window_bytes

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        step = max(context.chunk_size(len(columns)) // self._window_bytes, 1)
        for start in range(span.start, span.stop, step):
            starts = self.starts[start : min(start + step, span.stop)]
            yield LazyChunk(
                len(starts), len(starts) * self._window_bytes, partial(self._cut, columns, starts)
            )

    def _cut(self, columns: Sequence[Column], starts: Ints) -> Chunk:
        """Read each row that these windows have once, and cut the windows from those rows."""
        distinct, which = np.unique(starts, return_inverse=True)
        new_rows = np.append(np.minimum(np.diff(distinct), self.span), self.span)
        reaches = [self.reaches[column.name] for column in columns]
        names = list(dict.fromkeys(reach.column for reach in reaches))
        rows = np.repeat(distinct, new_rows) + positions_within(new_rows)
        values = dict(zip(names, self.stored.take(names, rows), strict=True))
        starts = bounds_of(new_rows)[which]
        cells = [
            Cells(_list_windows(values[reach.column], starts + reach.offset, reach.rows), column.type)
            for column, reach in zip(columns, reaches, strict=True)
        ]
        return Chunk(len(starts), cells)

    def without_windows(self, table: Table) -> Table:
        """Return the stored rows of a table of these windows, for a reader that cuts the windows itself."""
        return replace(table, source=_StoredRows(self), columns=self.row_columns, row_ids=None)


class _StoredRows:
    """The rows that windows are cut from, under the names of the windows' columns."""

    def __init__(self, windows: WindowRows) -> None:
        self._stored = windows.stored
        self._reaches = windows.reaches
        self.rows = windows.stored_rows

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        for span in self._cut_at_pieces(range(self.rows)):
            yield len(span), self._stored.bytes_in(span)

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        for rows in self._cut_at_pieces(span):
            yield LazyChunk(len(rows), self._stored.bytes_in(rows), partial(self._read, columns, rows))

    def _cut_at_pieces(self, span: range) -> Iterator[range]:
        return starmap(range, pairwise(accumulate(self._stored.piece_sizes(span), initial=span.start)))

    def _read(self, columns: Sequence[Column], span: range) -> Chunk:
        values = self._stored.read(span)
        return Chunk(
            len(span), [Cells(values[self._reaches[column.name].column], column.type) for column in columns]
        )
