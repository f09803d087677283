"""Joins two tables: the rows of one in their own order, each beside a row that is picked from the other."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints, mask_of
from batchcli.core.chunk import Cells, Chunk, LazyChunk, clip_to_span, null_cells
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.encoded import EncodedRows
from batchcli.core.passes import RowSource, SelectedRows, source_bytes
from batchcli.core.record import record
from batchcli.formats.reader import Reader
from batchcli.spill.store import MemoryStore

# Picked rows are joined and then put in order, and some may be longer than the average.
_WINDOW_COPIES = 8


@record
class Pairing:
    """Which rows a join has, and which row of the labels each one gets. None stands for 0, 1, 2 and so on."""

    feature_rows: Ints | None = None  # for each joined row, its row in the features. These never descend
    label_rows: Ints | None = None  # for each joined row that has a label, its row in the labels
    labelled: Ints | None = None  # the joined rows that have a label. The others get nulls


class Joined:
    """The rows of the features, with columns of the labels beside them. It is a `RowSource`."""

    def __init__(
        self,
        features: RowSource,
        any_feature: Column,
        labels: Reader,
        label_columns: Mapping[str, Column],
        pairing: Pairing,
        decoded_names: Collection[str] = (),
    ) -> None:
        """`label_columns` has the labels' columns by their names in the join.

        Those that `decoded_names` lists are given as values, and not as the text of their file. `any_feature` is
        read to count the rows when only labels are wanted.
        """
        kept = pairing.feature_rows
        self._features = features if kept is None else SelectedRows(features, kept)
        self._any_feature = any_feature
        self._labels = labels
        self._label_columns = label_columns
        self._decoded_names = decoded_names
        self.pairing = pairing
        self.rows = self._features.rows

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        label_bytes = source_bytes(self._labels) / max(self._labels.rows, 1)
        for rows, size in self._features.block_sizes():
            yield rows, size + int(rows * label_bytes)

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        features = [column for column in columns if column.name not in self._label_columns]
        labels = [
            self._label_columns[column.name] for column in columns if column.name in self._label_columns
        ]
        picker = self._make_picker(labels, span, context)
        # Even if only labels are wanted, one feature is read, since its chunks set the pace.
        for feature_chunk in self._features.chunks(features or [self._any_feature], span, context):
            # Long labels come in smaller pieces than the features do.
            start = 0
            while start < feature_chunk.rows:
                label_cells = picker.take(feature_chunk.rows - start) if labels else []
                row_count = _count_rows(label_cells) if labels else feature_chunk.rows
                (feature_slice,) = clip_to_span(range(start, start + row_count), [(0, feature_chunk)])
                size = feature_slice.size + _count_bytes(label_cells)
                yield LazyChunk(
                    row_count, size, partial(self._join_chunk, columns, feature_slice, label_cells)
                )
                start += row_count

    def _join_chunk(self, columns: Sequence[Column], features: LazyChunk, labels: list[Cells]) -> Chunk:
        chunk = features.load() if len(labels) < len(columns) else Chunk(features.rows, [])
        feature_cells = iter(chunk.columns)
        label_cells = iter(labels)
        cells = [
            next(label_cells if column.name in self._label_columns else feature_cells) for column in columns
        ]
        return replace(chunk, columns=cells)

    def _make_picker(
        self, columns: Sequence[Column], span: range, context: Context
    ) -> "_LabelPicker | _GapFiller":
        """Return what gives these label columns for the joined rows in `span`, a few rows at a time."""
        labelled = self.pairing.labelled
        label_span = span if labelled is None else range(*labelled.searchsorted([span.start, span.stop]))
        picker = _LabelPicker(
            self._labels, columns, self._decoded_names, self.pairing.label_rows, label_span, context
        )
        return picker if labelled is None else _GapFiller(picker, columns, labelled, span.start)


class _LabelPicker:
    """Gives the labels in the order of the features. If that differs from their own, they are sorted."""

    def __init__(
        self,
        labels: Reader,
        columns: Sequence[Column],
        decoded_names: Collection[str],
        label_rows: Ints | None,
        span: range,
        context: Context,
    ) -> None:
        """The rows to give are `label_rows[span]`, or without `label_rows`, those of `span` itself."""
        self._labels = labels
        self._columns = columns
        self._decoded_names = decoded_names
        self._context = context
        self._row_bytes = source_bytes(labels) // max(labels.rows, 1) + 1
        # Each window is the cells of some consecutive rows of the result.
        if label_rows is None:
            self._windows = self._read_in_order(span)
        else:
            self._windows = self._read_reordered(label_rows[span.start : span.stop])
        self._window: list[Cells] = []  # what is left of the present one

    def take(self, count: int) -> list[Cells]:
        """Return the labels of the next `count` rows, or of fewer if they are long."""
        count = min(count, self._context.chunk_size(len(self._columns)) // self._row_bytes + 1)
        pieces = []
        size = 0
        while count and size <= self._context.budget.chunk_bytes:
            if not self._window or not _count_rows(self._window):
                self._window = next(self._windows)
            piece = [replace(cells, array=cells.array[:count]) for cells in self._window]
            self._window = [replace(cells, array=cells.array[count:]) for cells in self._window]
            pieces.append(piece)
            count -= _count_rows(piece)
            size += _count_bytes(piece)
        return _concatenate(pieces)

    def _read_in_order(self, span: range) -> Iterator[list[Cells]]:
        yield from self._load_all(self._labels.chunks(self._columns, span, self._context))

    def _read_reordered(self, rows: Ints) -> Iterator[list[Cells]]:
        """Yield the labels at these rows. They are sorted in memory if they fit, and else on disk."""
        budget = self._context.budget
        window_bytes = max(budget.kept_room // _WINDOW_COPIES, budget.chunk_bytes)
        window_rows = max(window_bytes // self._row_bytes, 1)
        if len(rows) > window_rows and (rows[1:] < rows[:-1]).any():
            yield from self._sort_on_disk(rows)
            return
        for start in range(0, len(rows), window_rows):
            wanted, order = np.unique(rows[start : start + window_rows], return_inverse=True)
            picked = _concatenate(list(self._load_all(self._select_rows(wanted))))
            yield _take_rows(picked, pa.array(order))

    def _sort_on_disk(self, rows: Ints) -> Iterator[list[Cells]]:
        """Yield the labels at these rows, after one pass that scatters them to spill files."""
        from batchcli.spill.files import SpilledSpan
        from batchcli.spill.sorter import InversePlan, Sorter

        context = self._context
        label_count = self._labels.rows
        inverse = InversePlan.of([rows], label_count)
        needed_label_rows = np.flatnonzero(inverse.wanted(0, label_count))
        # Only arrays are spilled, so the first cells are kept for their types and decoders.
        first_cells: list[Cells] = []

        def read_needed_labels() -> Iterator[EncodedRows]:
            start = 0
            for label_cells in self._load_all(self._select_rows(needed_label_rows)):
                if not first_cells:
                    first_cells.extend(label_cells)
                stop = start + _count_rows(label_cells)
                # The columns become one struct, since a store assumes that some types have no nulls.
                struct = pa.StructArray.from_arrays(
                    [cells.array for cells in label_cells], [""] * len(label_cells)
                )
                yield EncodedRows(needed_label_rows[start:stop], [struct])
                start = stop

        def restore_cells(positions: range, store: MemoryStore, places: Ints) -> list[Cells]:
            arrays = store.take(places)[0].flatten()
            return [replace(cells, array=array) for cells, array in zip(first_cells, arrays, strict=True)]

        sorter = Sorter.of(context.scratch.new_folder(), self._row_bytes * len(rows), context.budget)
        sorter = sorter.for_reading_in(context.budget.kept_room // 2, 0)
        spilled = SpilledSpan(
            range(len(rows)), sorter.scatter(read_needed_labels(), inverse, label_count, context)
        )
        rounds = sorter.rounds_for(spilled)
        yield from sorter.read_back(spilled, rounds, lambda _, reach: reach, restore_cells, context)

    def _select_rows(self, wanted: Ints) -> Iterator[LazyChunk]:
        """Yield chunks of just these ascending rows of the labels."""
        start = int(wanted[0])
        for lazy in self._labels.chunks(self._columns, range(start, int(wanted[-1]) + 1), self._context):
            mask = mask_of(wanted, start, start + lazy.rows)
            start += lazy.rows
            if mask.any():
                yield lazy.select(mask)

    def _load_all(self, chunks: Iterator[LazyChunk]) -> Iterator[list[Cells]]:
        return self._context.map(self._load, chunks, lambda lazy: lazy.size)

    def _load(self, lazy: LazyChunk) -> list[Cells]:
        return [
            Cells(cells.values(), column.type) if column.name in self._decoded_names else cells
            for cells, column in zip(lazy.load().cells(), self._columns, strict=True)
        ]


class _GapFiller:
    """Gives a picker's labels to the joined rows that are `labelled`, and nulls to the rows between them."""

    def __init__(
        self, picker: _LabelPicker, columns: Sequence[Column], labelled: Ints, first_row: int
    ) -> None:
        self._picker = picker
        self._columns = columns
        self._labelled = labelled
        self._next_row = first_row

    def take(self, count: int) -> list[Cells]:
        """Return the labels of the next `count` rows, or of fewer if they are long."""
        first, stop = self._labelled.searchsorted([self._next_row, self._next_row + count])
        places = self._labelled[first:stop] - self._next_row
        if len(places):
            labels = self._picker.take(len(places))
        else:
            labels = [null_cells(column, 0) for column in self._columns]
        picked = _count_rows(labels)
        if picked < len(places):
            # The result ends before the first row whose label has not been picked.
            count = int(places[picked])
        label_of_row = np.full(count, -1)
        label_of_row[places[:picked]] = np.arange(picked)
        self._next_row += count
        return _take_rows(labels, pa.array(label_of_row, mask=label_of_row < 0))


def _count_rows(columns: Sequence[Cells]) -> int:
    return len(columns[0].array)


def _count_bytes(columns: Sequence[Cells]) -> int:
    return sum(cells.array.nbytes for cells in columns)


def _take_rows(columns: Sequence[Cells], positions: pa.Array) -> list[Cells]:
    return [replace(cells, array=cells.array.take(positions)) for cells in columns]


def _concatenate(pieces: Sequence[Sequence[Cells]]) -> list[Cells]:
    """Join pieces that have the same columns, end to end."""
    return [
        replace(column[0], array=text.combine([cells.array for cells in column]))
        for column in zip(*pieces, strict=True)
    ]
