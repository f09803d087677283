"""Fetches a labels file's rows in the order of the features, without holding more than fits."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchcli import text
from batchcli.executors import Workers
from batchcli.read.chunk import Cells, Column, Unread, chunk_bytes
from batchcli.read.part import Part
from batchcli.read.passes import size_of
from batchcli.read.union import Union

# Picked rows are joined and then put in order, and some may be longer than the average.
_WINDOW_COPIES = 8


def differently_spelled(labels: Union, columns: Sequence[Column], workers: Workers) -> set[str]:
    """Labels stay as they were typed, unless they come from several files that type them differently."""
    parts = [it for it in labels.parts if it.rows]
    if len(parts) < 2:
        return set()
    firsts = [next(it.chunks(columns, range(1), workers)).load().columns for it in parts]
    return {it.name for at, it in enumerate(columns) if len({cells[at].spelling for cells in firsts}) > 1}


class LabelPicker:
    """Labels in the features' order take one pass. Others take a pass for each window of them that fits."""

    def __init__(
        self,
        labels: Part,
        columns: Sequence[Column],
        as_values: Collection[str],
        label_rows: text.Ints | None,
        span: range,
        workers: Workers,
    ) -> None:
        self._labels, self._columns, self._as_values, self._workers = labels, columns, as_values, workers
        self._span = span
        self._rows = None if label_rows is None else label_rows[span.start : span.stop]
        self._windows = self._in_turn() if self._rows is None else self._by_passes(self._rows)
        self._window: list[Cells] = []
        self._row_bytes = size_of(labels) // max(labels.rows, 1) + 1

    def next(self, most: int) -> list[Cells]:
        """The labels of the next rows: `most` of them, or fewer if they are long."""
        most = min(most, chunk_bytes(len(self._columns), self._workers.budget) // self._row_bytes + 1)
        pieces = []
        while most:
            if not self._window or not len(self._window[0].array):
                self._window = next(self._windows)
            pieces.append([replace(it, array=it.array[:most]) for it in self._window])
            self._window = [replace(it, array=it.array[most:]) for it in self._window]
            most -= len(pieces[-1][0].array)
            if sum(it.array.nbytes for piece in pieces for it in piece) > self._workers.budget.chunk_bytes:
                break
        return _joined(pieces)

    def _in_turn(self) -> Iterator[list[Cells]]:
        chunks = self._labels.chunks(self._columns, self._span, self._workers)
        return self._workers.map(self._cells, chunks, lambda it: it.size)

    def _by_passes(self, rows: text.Ints) -> Iterator[list[Cells]]:
        step = self._workers.budget.kept_room // _WINDOW_COPIES // self._row_bytes
        step = max(step, self._workers.budget.chunk_bytes // self._row_bytes, 1)
        for start in range(0, len(rows), step):
            wanted, order = np.unique(rows[start : start + step], return_inverse=True)
            picked = _joined(list(self._workers.map(self._cells, self._holding(wanted), lambda it: it.size)))
            yield [replace(it, array=it.array.take(pa.array(order))) for it in picked]

    def _holding(self, wanted: text.Ints) -> Iterator[Unread]:
        start = int(wanted[0])
        for unread in self._labels.chunks(self._columns, range(start, int(wanted[-1]) + 1), self._workers):
            mask = np.zeros(unread.rows, np.bool_)
            mask[wanted[wanted.searchsorted(start) : wanted.searchsorted(start + unread.rows)] - start] = True
            start += unread.rows
            if mask.any():
                yield unread.select(mask)

    def _cells(self, unread: Unread) -> list[Cells]:
        return [
            Cells(cells.values(), column.type) if column.name in self._as_values else cells
            for cells, column in zip(unread.load().cells(), self._columns, strict=True)
        ]


def _joined(pieces: list[list[Cells]]) -> list[Cells]:
    return [
        replace(own[0], array=text.combined([it.array for it in own])) for own in zip(*pieces, strict=True)
    ]
