"""Fetches a labels file's rows in the order of the features, without holding more than fits."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints, mask_of
from batchcli.core.chunk import Cells, LazyChunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.encoded import EncodedRows
from batchcli.core.passes import source_bytes
from batchcli.formats.reader import Reader
from batchcli.read.union import Union
from batchcli.spill.store import MemoryStore

# Picked rows are joined and then put in order, and some may be longer than the average.
_WINDOW_COPIES = 8


def differently_spelled(labels: Union, columns: Sequence[Column], context: Context) -> set[str]:
    """Labels stay as they were typed, unless they come from several files that type them differently."""
    readers = [it for it in labels.readers if it.rows]
    if len(readers) < 2:
        return set()
    firsts = [next(it.chunks(columns, range(1), context)).load().columns for it in readers]
    return {it.name for at, it in enumerate(columns) if len({cells[at].decoder for cells in firsts}) > 1}


class LabelPicker:
    """Labels in another order than the features' are sorted: in memory if they fit, and else on disk."""

    def __init__(
        self,
        labels: Reader,
        columns: Sequence[Column],
        as_values: Collection[str],
        label_rows: Ints | None,
        span: range,
        context: Context,
    ) -> None:
        self._labels, self._columns, self._as_values, self._context = labels, columns, as_values, context
        self._span = span
        self._rows = None if label_rows is None else label_rows[span.start : span.stop]
        self._windows = self._in_turn() if self._rows is None else self._reordered(self._rows)
        self._window: list[Cells] = []
        self._row_bytes = source_bytes(labels) // max(labels.rows, 1) + 1

    def next(self, most: int) -> list[Cells]:
        """The labels of the next rows: `most` of them, or fewer if they are long."""
        most = min(most, self._context.chunk_size(len(self._columns)) // self._row_bytes + 1)
        pieces = []
        while most:
            if not self._window or not len(self._window[0].array):
                self._window = next(self._windows)
            pieces.append([replace(it, array=it.array[:most]) for it in self._window])
            self._window = [replace(it, array=it.array[most:]) for it in self._window]
            most -= len(pieces[-1][0].array)
            if sum(it.array.nbytes for piece in pieces for it in piece) > self._context.budget.chunk_bytes:
                break
        return _joined(pieces)

    def _in_turn(self) -> Iterator[list[Cells]]:
        chunks = self._labels.chunks(self._columns, self._span, self._context)
        return self._context.map(self._cells, chunks, lambda it: it.size)

    def _reordered(self, rows: Ints) -> Iterator[list[Cells]]:
        step = self._context.budget.kept_room // _WINDOW_COPIES // self._row_bytes
        step = max(step, self._context.budget.chunk_bytes // self._row_bytes, 1)
        if len(rows) > step and (rows[1:] < rows[:-1]).any():
            yield from self._through_files(rows)
            return
        for start in range(0, len(rows), step):
            wanted, order = np.unique(rows[start : start + step], return_inverse=True)
            picked = _joined(list(self._context.map(self._cells, self._holding(wanted), lambda it: it.size)))
            yield [replace(it, array=it.array.take(pa.array(order))) for it in picked]

    def _through_files(self, rows: Ints) -> Iterator[list[Cells]]:
        from batchcli.spill.files import SpilledSpan
        from batchcli.spill.sorter import InversePlan, Sorter

        context, count, folder = self._context, self._labels.rows, self._context.scratch.new_folder()
        inverse, models = InversePlan.of([rows], count), list[Cells]()
        wanted = np.flatnonzero(inverse.wanted(0, count))

        def picked() -> Iterator[EncodedRows]:
            done = 0
            for cells in context.map(self._cells, self._holding(wanted), lambda it: it.size):
                models[:] = models or cells
                own = wanted[done : (done := done + len(cells[0].array))]
                # As one struct, since a store takes some types by themselves to have no nulls.
                arrays = [it.array for it in cells]
                yield EncodedRows(own, [pa.StructArray.from_arrays(arrays, [""] * len(arrays))])

        def taken(positions: range, store: MemoryStore, places: Ints) -> list[Cells]:
            arrays = store.take(places)[0].flatten()
            return [replace(it, array=array) for it, array in zip(models, arrays, strict=True)]

        sorter = Sorter.of(folder, self._row_bytes * len(rows), context.budget)
        sorter = sorter.for_reading_in(context.budget.kept_room // 2, 0)
        whole = SpilledSpan(range(len(rows)), sorter.scatter(picked(), inverse, count, context))
        yield from sorter.read_back(whole, sorter.rounds_for(whole), lambda _, reach: reach, taken, context)

    def _holding(self, wanted: Ints) -> Iterator[LazyChunk]:
        start = int(wanted[0])
        for lazy in self._labels.chunks(self._columns, range(start, int(wanted[-1]) + 1), self._context):
            mask = mask_of(wanted, start, start := start + lazy.rows)
            if mask.any():
                yield lazy.select(mask)

    def _cells(self, lazy: LazyChunk) -> list[Cells]:
        return [
            Cells(cells.values(), column.type) if column.name in self._as_values else cells
            for cells, column in zip(lazy.load().cells(), self._columns, strict=True)
        ]


def _joined(pieces: list[list[Cells]]) -> list[Cells]:
    return [
        replace(own[0], array=text.combine([it.array for it in own])) for own in zip(*pieces, strict=True)
    ]
