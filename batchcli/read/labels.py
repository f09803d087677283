"""Labels from a second table, matched by position or by key."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchcli import text
from batchcli.errors import InputError, OptionError
from batchcli.executors import Workers
from batchcli.options.input import InputOptions
from batchcli.read.arrow_types import working_type
from batchcli.read.chunk import Cells, Chunk, Column
from batchcli.read.names import positional_name
from batchcli.read.part import Part, read_values
from batchcli.read.rejects import row_numbers
from batchcli.read.selection import ColumnFinder, find_column
from batchcli.read.widen import common_type
from batchcli.report import Reporter, counted, listed, quoted


class Labelled:
    """Two scanned tables as one. A row whose label was rejected leaves with it."""

    def __init__(
        self,
        features: Part,
        labels: Part,
        options: InputOptions,
        keys: Mapping[str, str],
        workers: Workers,
        reporter: Reporter,
    ) -> None:
        self._features, self._labels, self._workers, self._reporter = features, labels, workers, reporter
        own_keys = {
            role: find_column(labels.columns, f"--{role}", name)
            for role, name in keys.items()
            if _is_only_in(labels, features, name)
        }
        self._stored = self._choose_labels(options, own_keys.get("weights"))
        self.label_names = list(self._stored)
        # Columns that serve only as keys are neither labels nor features.
        self.hidden = [it.name for it in own_keys.values() if it.name not in self._stored]
        self._stored |= {it.name: it for it in own_keys.values()}
        if options.on is not None:
            self.hidden.append(find_column(features.columns, f"--on, in {features.name}", options.on).name)
        self.columns = features.columns + [
            replace(it, field=it.field.with_name(name)) for name, it in self._stored.items()
        ]
        matched = self._by_position() if options.on is None else self._by_key(options.on)
        self.has_label = matched >= 0
        self._label_rows = matched[self.has_label]
        self.rows = len(self._label_rows)
        if unlabelled := features.rows - self.rows:
            reporter.note(
                f"{features.name}: leaving out {counted(unlabelled, 'row')} whose label was rejected"
            )

    def _choose_labels(self, options: InputOptions, weights: Column | None) -> dict[str, Column]:
        by_name = {column.name: column for column in self._labels.columns}
        finder = ColumnFinder(list(by_name))
        key = None if options.on is None else finder.one(f"--on, in {self._labels.name}", options.on)
        taken = {column.name for column in self._features.columns}
        # Beside named columns, an unnamed first one in both files is the index that pandas wrote.
        is_named = not all(it.startswith("column_") for it in by_name)
        index = positional_name(0) if is_named and positional_name(0) in taken else None
        passed_over = (key, index, weights and weights.name)
        wanted = finder.all(f"--label, in {self._labels.name}", options.label) or [
            it for it in by_name if it not in passed_over
        ]
        if not wanted:
            raise OptionError(f"--labels-file: {self._labels.name} has no column but the key")
        if (
            key is None
            and is_named
            and (shared := [it for it in by_name if it in taken and it not in wanted])
        ):
            self._reporter.note(
                f"labels are matched by position, though both files have {listed(shared)}; --on matches by key"
            )
        chosen = {}
        for name in wanted:
            # Unnamed columns go on counting where the features end.
            is_unnamed = name in taken and name == positional_name(list(by_name).index(name))
            new_name = positional_name(len(taken) + list(by_name).index(name)) if is_unnamed else name
            if new_name in taken or new_name in chosen:
                raise OptionError(
                    f"column {quoted(new_name)} is in both {self._features.name} and {self._labels.name}; "
                    "match rows by it with --on, or choose the labels with --label"
                )
            chosen[new_name] = by_name[name]
        return chosen

    def _by_position(self) -> text.Ints:
        """For each row of the features, its row in the labels, or -1."""
        features, labels = self._features, self._labels
        counts = [it.rows + len(it.rejected) for it in (features, labels)]
        if counts[0] != counts[1]:
            hint = (
                "check that each has a header line, or neither"
                if abs(counts[0] - counts[1]) == 1
                else "match them by a key with --on"
            )
            raise InputError(
                f"{features.name} has {counted(counts[0], 'row')} but {labels.name} has {counts[1]:,}, "
                f"so labels can't be matched by position; {hint}"
            )
        by_number = np.full(counts[1], -1, np.int64)
        by_number[row_numbers(labels.rows, labels.rejected)] = np.arange(labels.rows)
        return by_number[row_numbers(features.rows, features.rejected)]

    def _by_key(self, wanted: str) -> text.Ints:
        features, labels = parts = self._features, self._labels
        columns = [find_column(it.columns, f"--on, in {it.name}", wanted) for it in parts]
        type = common_type(*(working_type(it.type) for it in columns))
        if type is not None and pa.types.is_nested(type):
            raise OptionError(f"--on: column {quoted(columns[0].name)} holds {type}, which can't be a key")
        keys = [self._keys(part, column, type) for part, column in zip(parts, columns, strict=True)]
        found = pc.index_in(keys[0], keys[1])
        missing = keys[0].filter(found.is_null())
        if len(missing) <= len(labels.rejected):
            # Those that appear in a rejected label record are accounted for.
            words = {word for it in labels.rejected for word in _words(it.record)}
            missing = missing.filter(
                pa.array([not words.issuperset(_words(str(it))) for it in _shown(missing)], pa.bool_())
            )
        if len(missing):
            raise InputError(
                f"{labels.name} has no label for {counted(len(missing), 'key')} of {features.name}, "
                f"such as {listed(_shown(missing[:3]))}"
            )
        if unused := labels.rows - (len(found) - found.null_count):
            spare = keys[1].filter(pc.invert(pc.is_in(keys[1], keys[0])))
            self._reporter.note(
                f"{labels.name}: no row has {counted(unused, 'key')} of it, such as {listed(_shown(spare[:3]))}"
            )
        matched: text.Ints = found.cast(pa.int64()).fill_null(-1).to_numpy()
        return matched

    def _keys(self, part: Part, column: Column, type: pa.DataType | None) -> pa.Array:
        """Keys of unlike types are compared as they are written."""
        as_written = type is None and column.evidence is not None
        (keys,) = read_values(
            part,
            [replace(column, field=column.field.with_type(pa.string())) if as_written else column],
            self._workers,
        )
        try:
            keys = getattr(keys, "storage", keys).cast(
                text.TEXT if type is None else getattr(type, "storage_type", type)
            )
        except pa.ArrowException as error:
            raise InputError(
                f"{part.name}: the keys in {quoted(column.name)} are {column.type}, "
                "unlike the other file's; use --types"
            ) from error
        if keys.null_count:
            row = row_numbers(part.rows, part.rejected)[text.as_mask(keys.is_null()).argmax()]
            raise InputError(
                f"{part.name}, row {row}: the key {quoted(column.name)} is missing "
                f"({counted(keys.null_count, 'row')} in all)"
            )
        counts = pc.value_counts(keys)
        if len(counts) < len(keys):
            repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
            raise InputError(
                f"{part.name}: column {quoted(column.name)} has {counted(len(repeated), 'duplicate key')}, "
                f"such as {listed(_shown(repeated[:3]))}; --on needs each key once"
            )
        return keys

    def chunks(self, columns: Sequence[Column], last_pass: bool) -> Iterator[Chunk]:
        names = [it.name for it in columns if it.name in self._stored]
        labels = dict(zip(names, self._whole_labels([self._stored[name] for name in names]), strict=True))
        own = [it for it in columns if it.name not in labels] or self._features.columns[:1]
        seen = done = 0
        for chunk in self._features.chunks(own, last_pass):
            kept = self.has_label[seen : (seen := seen + chunk.rows)]
            if not kept.any():
                continue
            chunk = chunk if kept.all() else chunk.select(kept)
            rows, features = (
                pa.array(self._label_rows[done : (done := done + chunk.rows)]),
                iter(chunk.columns),
            )
            cells = [
                replace(labels[it.name], array=labels[it.name].array.take(rows))
                if it.name in labels
                else next(features)
                for it in columns
            ]
            yield replace(chunk, columns=cells)

    def _whole_labels(self, columns: list[Column]) -> list[Cells]:
        """Still as they were typed, unless the labels come from several files that type them differently."""
        chunks = [chunk.cells() for chunk in self._labels.chunks(columns, last_pass=False)] if columns else []
        whole = []
        for column, pieces in zip(
            columns, zip(*chunks, strict=True) if chunks else [()] * len(columns), strict=True
        ):
            if len({it.spelling for it in pieces}) == 1:
                whole.append(replace(pieces[0], array=text.combined([it.array for it in pieces])))
            else:
                empty = pa.nulls(0, working_type(column.type))
                whole.append(Cells(text.combined([empty, *(it.values() for it in pieces)]), column.type))
        return whole


def _is_only_in(part: Part, other: Part, name: str) -> bool:
    return [ColumnFinder([it.name for it in table.columns]).has(name) for table in (part, other)] == [
        True,
        False,
    ]


def _shown(keys: pa.Array) -> list[object]:
    """Python's own times have no nanoseconds."""
    return list((keys.cast(text.TEXT) if pa.types.is_temporal(keys.type) else keys).to_pylist())


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text)
