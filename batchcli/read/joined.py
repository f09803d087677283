"""Rows of one table, in their order, each beside a row picked from another."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.chunk import Cells, Chunk, LazyChunk, clip_to_span, null_cells
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.passes import RowSource, SelectedRows, source_bytes
from batchcli.formats.reader import Reader
from batchcli.read.label_picker import LabelPicker


class Joined:
    def __init__(
        self,
        features: RowSource,
        any_feature: Column,
        labels: Reader,
        stored: Mapping[str, Column],
        feature_rows: Ints | None,
        label_rows: Ints | None,
        has_label: Ints | None = None,
        as_values: Collection[str] = (),
    ) -> None:
        """`stored` has the labels' columns by their names here. Each array is None where it would be 0, 1, 2...

        `feature_rows` never descends. `has_label` lists the rows that `label_rows` is for, and the others get nulls.
        """
        self._features = features if feature_rows is None else SelectedRows(features, feature_rows)
        self._any_feature = any_feature
        self._labels = labels
        self._stored = stored
        self._label_rows = label_rows
        self._has_label = has_label
        self._as_values = as_values
        self.feature_rows = feature_rows
        self.rows = self._features.rows

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        label_bytes = source_bytes(self._labels) / max(self._labels.rows, 1)
        for rows, size in self._features.block_sizes():
            yield rows, size + int(rows * label_bytes)

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        names = [it.name for it in columns if it.name in self._stored]
        own = [it for it in columns if it.name not in self._stored]
        stored = [self._stored[name] for name in names]
        picker = self._picker(stored, span, context)

        def joined(features: LazyChunk, labels: list[Cells]) -> Chunk:
            chunk = features.load() if own else Chunk(features.rows, [])
            ours, theirs = iter(chunk.columns), iter(labels)
            return replace(
                chunk, columns=[next(theirs if it.name in self._stored else ours) for it in columns]
            )

        for features in self._features.chunks(own or [self._any_feature], span, context):
            done = 0
            while done < features.rows:
                labels = picker(features.rows - done) if stored else []
                count = len(labels[0].array) if stored else features.rows
                (piece,) = clip_to_span(range(done, done := done + count), [(0, features)])
                size = piece.size + sum(it.array.nbytes for it in labels)
                yield LazyChunk(count, size, partial(joined, piece, labels))

    def _picker(
        self, stored: Sequence[Column], span: range, context: Context
    ) -> Callable[[int], list[Cells]]:
        """Gives the labels of the next rows: as many as it is asked for, or fewer."""
        has_label, done = self._has_label, span.start
        own = span if has_label is None else range(*has_label.searchsorted([span.start, span.stop]))
        picker = LabelPicker(self._labels, stored, self._as_values, self._label_rows, own, context)
        if has_label is None:
            return picker.next

        def with_gaps(most: int) -> list[Cells]:
            nonlocal done
            places = has_label[slice(*has_label.searchsorted([done, done + most]))] - done
            labels = picker.next(len(places)) if len(places) else [null_cells(it, 0) for it in stored]
            picked = len(labels[0].array)
            sources = np.full(most if picked == len(places) else places[picked], -1)
            sources[places[:picked]] = np.arange(picked)
            done += len(sources)
            return [replace(it, array=it.array.take(pa.array(sources, mask=sources < 0))) for it in labels]

        return with_gaps
