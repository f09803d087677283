"""Columns that have one value in a whole file: Hive's and Delta's partitions, and --source-column."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrow_types import recast, working_type
from batchcli.core.cell_kinds import Notation, TextDecoder, infer_type
from batchcli.core.cell_stats import Profiler, TableStats
from batchcli.core.chunk import Cells, Chunk
from batchcli.core.column import Column
from batchcli.core.errors import InputError, OptionError
from batchcli.core.forced_types import describe_misfit, forced_column, read_as
from batchcli.core.messages import flag, listed, quoted
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Note, Reader, forced_types
from batchcli.read.entry import Entry
from batchcli.read.wrapper import Wrapper


class Constants(Wrapper):
    def __init__(self, file: Reader, entry: Entry, options: InputOptions) -> None:
        super().__init__(file)
        self._cells: dict[str, tuple[pa.Array, TextDecoder | None]] = {}
        values = dict(entry.partition) | {field.name: value for field, value in entry.declared}
        types = {field.name: field.type for field, _ in entry.declared}
        # A position counts the file's own columns.
        names = self.renamed_columns(list(values), options.by_name_only())
        by_name = {column.name: column for column in file.columns}
        for key in entry.delta_partitions:
            by_name.pop(names.get(key, key), None)
        keys = {name: key for key in values if (name := names.get(key, key)) not in by_name}
        forced = forced_types([*by_name, *keys], options)
        for name, key in keys.items():
            by_name[name] = self._column(name, values[key], types.get(key), forced.get(name))
        if entry.declared:
            by_name = {name: by_name[name] for name in (names.get(it, it) for it in types)}
        elif keys:
            self.notes.append(
                Note(f"adding {listed(keys)} from the folder names; {flag('--exclude')} leaves columns out")
            )
        if (name := options.source_column) is not None:
            if name in by_name:
                raise OptionError(
                    f"{flag('--source-column')}: {self.name} has a column {quoted(name)} already"
                )
            by_name[name] = self._column(name, entry.argument, pa.string(), None)
        self.columns = list(by_name.values())

    def _column(self, name: str, value: object, type: pa.DataType | None, forced: str | None) -> Column:
        """With no type, the value is typed as a text file's cells are."""
        if isinstance(value, str):
            value = value.encode(errors="backslashreplace").decode()
        cell = pa.array([value], text.TEXT if type is None else type)
        if forced and forced != "text":
            typed, wrong = read_as(cell.cast(text.TEXT), forced, Notation())
            if wrong.any():
                raise InputError(f"{self.name}: {describe_misfit(value, name, forced)}")
            self._cells[name] = typed, None
            return forced_column(name, forced)
        if type is not None:
            self._cells[name] = cell, None
            return Column(pa.field(name, pa.string() if forced else type), is_forced=bool(forced))
        profiler = Profiler.after(TableStats.empty(1), self.name, Notation())
        (stats,) = profiler.profile([cell], np.ones(1, np.int64)).stats()
        self._cells[name] = cell, TextDecoder(stats.kinds, Notation())
        return Column(
            pa.field(name, pa.string() if forced else infer_type(stats.kinds)), stats, is_forced=bool(forced)
        )

    def stored(self, columns: Sequence[Column]) -> list[Column]:
        return [it for it in columns if it.name not in self._cells]

    def completed(self, columns: Sequence[Column], chunk: Chunk) -> Chunk:
        own, first = iter(chunk.columns), pa.array(np.zeros(chunk.rows, np.int8))

        def repeated(column: Column) -> Cells:
            cell, decoder = self._cells[column.name]
            return Cells(
                (cell if decoder else recast(cell, working_type(column.type))).take(first),
                column.type,
                decoder,
            )

        return replace(
            chunk, columns=[repeated(it) if it.name in self._cells else next(own) for it in columns]
        )
