"""Labels from a second table, matched by position or by key."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from batchcli.core.arrays import mask_of
from batchcli.core.chunk import Cells, Chunk, LazyChunk, null_cells, within
from batchcli.core.column import Column
from batchcli.core.column_finder import ColumnFinder, KeyNames, find_column
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.messages import counted, flag, flag_of, listed, quoted
from batchcli.core.names import positional_name
from batchcli.core.notes import Reporter
from batchcli.core.passes import bytes_in, placed
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Reader
from batchcli.read.label_picker import LabelPicker, differently_spelled
from batchcli.read.matching import by_key, by_position
from batchcli.read.union import Union


class Labelled:
    """Two scanned tables as one. A row whose label was rejected leaves with it."""

    def __init__(
        self,
        features: Reader,
        labels: Union,
        options: InputOptions,
        keys: KeyNames,
        context: Context,
    ) -> None:
        self._features, self._labels = features, labels
        both = ColumnFinder([it.name for table in (features, labels) for it in table.columns])
        own_keys = {
            (role, nth): find_column(labels.columns, flag_of(role), name)
            for role, wanted in keys.items()
            for nth, name in enumerate(both.parts(wanted))
            if _is_only_in(labels, features, name)
        }
        self._stored = self._choose_labels(options, own_keys.get(("weights", 0)), context)
        self.label_names = list(self._stored)
        # Columns that serve only as keys are neither labels nor features.
        self.hidden = [it.name for it in own_keys.values() if it.name not in self._stored]
        self._stored |= {it.name: it for it in own_keys.values()}
        self.key = None
        if options.on is not None and not options.keep_key:
            self.key = find_column(features.columns, f"{flag('--on')}, in {features.name}", options.on).name
            self.hidden.append(self.key)
        matched = (
            by_position(features, labels, context)
            if options.on is None
            else by_key(features, labels, options.on, options.unmatched, context)
        )
        # With --unmatched null, the rows that have a label. None where that is all of them.
        self._has_label = None
        if matched is not None and options.unmatched == "null" and matched.min(initial=0) < 0:
            self._has_label = np.flatnonzero(matched >= 0)
            matched = matched[self._has_label]
        nulls = 0 if self._has_label is None else features.rows - len(self._has_label)
        self.columns = features.columns + [
            replace(
                it.with_nulls(nulls) if nulls else it,
                field=it.field.with_name(name).with_nullable(it.field.nullable or bool(nulls)),
            )
            for name, it in self._stored.items()
        ]
        # Each is None where it would be 0, 1, 2...
        self.feature_rows = (
            None if matched is None or matched.min(initial=0) >= 0 else np.flatnonzero(matched >= 0)
        )
        self._label_rows = (
            matched if matched is None or self.feature_rows is None else matched[self.feature_rows]
        )
        self.rows = features.rows if self._label_rows is None else len(self._label_rows) + nulls
        self._as_values = differently_spelled(labels, list(self._stored.values()), context)
        if options.unmatched == "error" and (unlabelled := features.rows - self.rows):
            context.note(
                f"{features.name}: leaving out {counted(unlabelled, 'row')} whose label was rejected"
            )

    def _choose_labels(
        self, options: InputOptions, weights: Column | None, reporter: Reporter
    ) -> dict[str, Column]:
        by_name = {column.name: column for column in self._labels.columns}
        finder = ColumnFinder(list(by_name))
        key = (
            None if options.on is None else finder.one(f"{flag('--on')}, in {self._labels.name}", options.on)
        )
        taken = {column.name for column in self._features.columns}
        # Beside named columns, an unnamed first one in both files is the index that pandas wrote.
        is_named = not all(it.startswith("column_") for it in by_name)
        index = positional_name(0) if is_named and positional_name(0) in taken else None
        passed_over = (key, index, weights and weights.name)
        wanted = finder.all(f"{flag('--label')}, in {self._labels.name}", options.label) or [
            it for it in by_name if it not in passed_over
        ]
        if not wanted:
            raise OptionError(f"{flag('--labels-file')}: {self._labels.name} has no column but the key")
        if (
            key is None
            and is_named
            and (shared := [it for it in by_name if it in taken and it not in wanted])
        ):
            reporter.note(
                f"labels are matched by position, though both files have {listed(shared)}; "
                f"{flag('--on')} matches by key"
            )
        chosen = {}
        for name in wanted:
            # Unnamed columns go on counting where the features end.
            is_unnamed = name in taken and name == positional_name(list(by_name).index(name))
            new_name = positional_name(len(taken) + list(by_name).index(name)) if is_unnamed else name
            if new_name in taken or new_name in chosen:
                raise OptionError(
                    f"column {quoted(new_name)} is in both {self._features.name} and {self._labels.name}; "
                    f"match rows by it with {flag('--on')}, choose the labels with {flag('--label')}, "
                    f"or rename the input's by its position, as in {flag('--rename 0=NAME')}"
                )
            chosen[new_name] = by_name[name]
        return chosen

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        share, start, stop = bytes_in(self._labels) / max(self._labels.rows, 1), 0, 0
        for rows, size in self._features.block_sizes():
            stop += rows
            own = (stop if self.feature_rows is None else int(self.feature_rows.searchsorted(stop))) - start
            yield own, size + int(own * share)
            start += own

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

        for features in self._labelled(own or self._features.columns[:1], span, context):
            done = 0
            while done < features.rows:
                labels = picker(features.rows - done) if stored else []
                count = len(labels[0].array) if stored else features.rows
                (piece,) = within(range(done, done := done + count), [(0, features)])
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

    def _labelled(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        if self.feature_rows is None or not span:
            yield from self._features.chunks(columns, span, context)
            return
        rows = self.feature_rows[span.start : span.stop]
        for start, lazy in placed(self._features, columns, range(rows[0], rows[-1] + 1), context):
            yield lazy.select(mask_of(rows, start, start + lazy.rows))


def _is_only_in(reader: Reader, other: Reader, name: str) -> bool:
    return [ColumnFinder([it.name for it in table.columns]).has(name) for table in (reader, other)] == [
        True,
        False,
    ]
