"""Hive's partitions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.cells.decoder import TextDecoder
from batchcli.core.cells.kinds import Notation, type_of
from batchcli.core.cells.overrides import TYPES, misfit, read_as
from batchcli.core.cells.stats import Profiler, TableStats
from batchcli.core.chunk import Cells, Chunk, LazyChunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, listed
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Note, Reader, forced_types


class Partition(Reader):
    """A file, with a column for each KEY=VALUE folder above it. Values are typed as a text file's cells are."""

    def __init__(self, file: Reader, values: dict[str, str | None], options: InputOptions) -> None:
        super().__init__(file.name)
        self._file, self._values, self._options = file, values, options
        self._cells: dict[str, tuple[pa.Array, TextDecoder | None]] = {}
        self.names = file.names and list(dict.fromkeys([*file.names, *values]))

    def dialect(self) -> dict[str, object] | None:
        return self._file.dialect()

    def scan(self, context: Context) -> None:
        file = self._file
        if not file.is_scanned:
            file.scan(context)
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
        self.notes = file.notes
        if added:
            self.notes.append(
                Note(
                    f"adding {listed(self._cells)} from the folder names; {flag('--exclude')} leaves columns out"
                )
            )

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
