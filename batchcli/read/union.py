"""Many inputs as one table, matched by column name."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.cells.decoder import TextDecoder
from batchcli.core.cells.kinds import Notation, type_of
from batchcli.core.cells.overrides import TYPES, misfit, read_as
from batchcli.core.cells.stats import Profiler, TableStats
from batchcli.core.chunk import Cells, Chunk, Column, LazyChunk
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import Reporter, listed, quoted
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Note, Part
from batchcli.read.selection import forced_types
from batchcli.read.widen import widened, with_text


class Partition(Part):
    """A file, with a column for each KEY=VALUE folder above it. Values are typed as a text file's cells are."""

    def __init__(self, file: Part, values: dict[str, str | None], options: InputOptions) -> None:
        super().__init__(file.name)
        self._file, self._values, self._options = file, values, options
        self._cells: dict[str, tuple[pa.Array, TextDecoder | None]] = {}
        self.names = file.names and list(dict.fromkeys([*file.names, *values]))

    def dialect(self) -> dict[str, object] | None:
        return self._file.dialect()

    def scan(self, context: Context, reporter: Reporter) -> None:
        file = self._file
        file.scan(context, reporter)
        self.format, self.rows, self.metadata, self.rejected = (
            file.format,
            file.rows,
            file.metadata,
            file.rejected,
        )
        self.fillers, self.guessed_decimal = file.fillers, file.guessed_decimal
        own = {column.name for column in file.columns}
        forced = forced_types(
            [*(it.name for it in file.columns), *(it for it in self._values if it not in own)], self._options
        )
        added = [
            self._column(key, value, forced.get(key)) for key, value in self._values.items() if key not in own
        ]
        self.columns = file.columns + added
        self.notes = file.notes + [
            Note(f"adding {listed(self._cells)} from the folder names; --exclude leaves columns out")
        ] * bool(added)

    def _column(self, key: str, value: str | None, forced: str | None) -> Column:
        cell = pa.array([value and value.encode(errors="backslashreplace").decode()], text.TEXT)
        if forced and forced != "text":
            typed, wrong = read_as(cell, forced, Notation())
            if wrong.any():
                raise InputError(f"{self.name}: {misfit(value, key, forced)}")
            self._cells[key] = typed, None
            return Column(pa.field(key, TYPES[forced]), is_forced=True)
        profiler = Profiler.after(TableStats.empty(1), self.name, Notation())
        (stats,) = profiler.profile([cell], np.ones(1, np.int64)).stats()
        self._cells[key] = cell, TextDecoder(stats.kinds, Notation())
        return Column(
            pa.field(key, pa.string() if forced else type_of(stats.kinds)),
            stats,
            is_forced=bool(forced),
        )

    @property
    def shares_its_scan(self) -> bool:
        return self._file.shares_its_scan

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return self._file.block_sizes()

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        def completed(chunk: Chunk) -> Chunk:
            own, first = iter(chunk.columns), pa.array(np.zeros(chunk.rows, np.int8))
            cells = [
                Cells(self._cells[it.name][0].take(first), it.type, self._cells[it.name][1])
                if it.name in self._cells
                else next(own)
                for it in columns
            ]
            return replace(chunk, columns=cells)

        stored = [it for it in columns if it.name not in self._cells] or self._file.columns[:1]
        return (it.then(completed) for it in self._file.chunks(stored, span, context))


class Union(Part):
    def __init__(self, parts: Sequence[Part]) -> None:
        super().__init__(parts[0].name if len(parts) == 1 else f"{parts[0].name} and the other inputs")
        self.parts = parts
        self.names = parts[0].names

    def scan(self, context: Context, reporter: Reporter) -> None:
        self._scan_parts(context, reporter)
        first = self.parts[0]
        # For each column, what the text files say of it and what the others do, each with a file to name.
        merged: dict[str, dict[bool, tuple[Column, str]]] = {}
        _check_decimal_marks(self.parts)
        real = {
            column.name for part in self.parts for column in part.columns if column.name not in part.fillers
        }
        columns_of = {part: [it for it in part.columns if it.name in real] for part in self.parts}
        for part in self.parts:
            _check_names(first.name, columns_of[first], part.name, columns_of[part])
            self.rejected += (it.after(self.rows) for it in part.rejected)
            self.rows += part.rows
            for column in columns_of[part]:
                views, is_text = merged.setdefault(column.name, {}), column.stats is not None
                if is_text in views:
                    column = widened(views[is_text][0], column) or _conflict(
                        views[is_text], (column, part.name)
                    )
                views[is_text] = column, views[is_text][1] if is_text in views else part.name
        for views in merged.values():
            if len(views) == 2:
                self.columns.append(
                    with_text(views[False][0], views[True][0]) or _conflict(views[False], views[True])
                )
            else:
                self.columns += (column for column, _ in views.values())
        self.format = first.format if all(it.format == first.format for it in self.parts) else "csv"
        self.metadata = {
            key: value
            for key, value in first.metadata.items()
            if all(key in it.metadata for it in self.parts)
        }
        types = {column.name: column.type for column in self.columns}
        for part in self.parts:
            for column in columns_of[part]:
                if not column.stats and column.type not in (types[column.name], pa.null()):
                    part.notes.append(
                        Note(
                            f"reading column {quoted(column.name)} as {types[column.name]}, "
                            f"not {column.type}, to match the other inputs"
                        )
                    )

    def _scan_parts(self, context: Context, reporter: Reporter) -> None:
        is_sent = [bool(context.cluster) and not it.shares_its_scan for it in self.parts]
        sent = context.spread(_scanned, compress(self.parts, is_sent))
        self.parts = [
            next(sent) if elsewhere else _scanned(part, context, reporter)
            for part, elsewhere in zip(self.parts, is_sent, strict=True)
        ]

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return (it for part in self.parts for it in part.block_sizes())

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        start = 0
        for part in self.parts:
            if own := range(max(span.start - start, 0), min(span.stop - start, part.rows)):
                yield from part.chunks(columns, own, context)
            start += part.rows


def _scanned(part: Part, context: Context, reporter: Reporter | None = None) -> Part:
    part.scan(context, reporter or Reporter())
    return part


def _check_decimal_marks(parts: Sequence[Part]) -> None:
    """Among files that are written alike, a point may be a thousands separator if the others have commas."""
    with_floats = {
        it.guessed_decimal: it
        for it in parts
        if it.guessed_decimal and any(c.type == pa.float64() for c in it.columns)
    }
    for (delimiter, mark), part in with_floats.items():
        if mark == "," and (other := with_floats.get((delimiter, "."))):
            raise InputError(
                f"{other.name} has decimal points, but {part.name} has decimal commas; pass --decimal"
            )


def _check_names(first: str, first_columns: Sequence[Column], name: str, columns: Sequence[Column]) -> None:
    wanted, found = (dict.fromkeys(column.name for column in it) for it in (first_columns, columns))
    differences = [
        f"{verb} {listed(names)}"
        for verb, names in (
            ("lacks", [it for it in wanted if it not in found]),
            ("adds", [it for it in found if it not in wanted]),
        )
        if names
    ]
    if differences:
        hint = (
            "; --header or --no-header reads them alike"
            if ("column_0" in wanted) != ("column_0" in found)
            else ""
        )
        raise InputError(
            f"{name}: its columns differ from those of {first}: it {' and '.join(differences)}{hint}"
        )


def _conflict(earlier: tuple[Column, str], later: tuple[Column, str]) -> Column:
    (first, first_file), (second, second_file) = earlier, later
    raise InputError(
        f"{second_file}: column {quoted(second.name)} is {second.type}, but {first.type} in {first_file}, "
        "and no type holds both; --types reads them as one"
    )
