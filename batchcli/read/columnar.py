"""What all inputs with typed columns share: working types, categories, and pandas' index."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchcli.errors import InputError
from batchcli.executors import Workers
from batchcli.read.arrow_types import is_text, leaves, recast, working_type
from batchcli.read.chunk import Cells, Chunk, Column, chunk_bytes
from batchcli.read.names import unique_names
from batchcli.read.origin import Origin
from batchcli.report import Reporter, quoted

_UNNAMED_INDEX = "__index_level_0__"
# An unordered dictionary larger than this is cut down to each shard's own values.
_SHARED_DICTIONARY_BYTES = 16 << 10


class ColumnarFile(ABC):
    format: str

    def __init__(self, origin: Origin, schema: pa.Schema, rows: int) -> None:
        self.origin = origin
        self.schema = schema
        self.rows = rows
        self.threaded = False
        self.columns: list[Column] = []
        index = _range_index(schema, rows)
        self._index = index[1] if index else None
        self.names, self._renamed = unique_names(schema.names + ([index[0]] if index else []))

    @abstractmethod
    def batches(self, positions: Sequence[int]) -> Iterator[pa.RecordBatch]:
        """The stored columns at these positions of `schema`, in order."""

    @property
    def metadata(self) -> dict[bytes, bytes]:
        """pandas' entry is left out: it would give each shuffled shard the first rows' index."""
        return {key: value for key, value in (self.schema.metadata or {}).items() if key != b"pandas"}

    def scan(self, workers: Workers, reporter: Reporter) -> None:
        self.threaded = workers.count > 1
        if self._renamed:
            reporter.note(f"{self.origin.name}: {self._renamed}")
        fields = [*self.schema, *([] if self._index is None else [pa.field("", pa.int64())])]
        self.columns = [Column(field.with_name(name)) for field, name in zip(fields, self.names, strict=True)]
        for at, column in enumerate(self.columns):
            if at == len(self.schema) or column.name.startswith("__index_level_"):
                note = f"column {quoted(column.name)} is the index that pandas saved; --exclude leaves it out"
                self.columns[at] = replace(column, note=note)
        self._find_categories()

    def _find_categories(self) -> None:
        """One dictionary for all shards, so that a category keeps its code and its rank."""
        found = {
            at: pa.array([], working_type(field.type))
            for at, field in enumerate(self.schema)
            if pa.types.is_dictionary(field.type)
        }
        for batch in self.batches(list(found)) if found else ():
            for at, array in zip(found, batch.columns, strict=True):
                if array.type.ordered or found[at].nbytes <= _SHARED_DICTIONARY_BYTES:
                    values = recast(array.dictionary, found[at].type).drop_null()
                    found[at] = pc.unique(pa.concat_arrays([found[at], values]))
        for at, categories in found.items():
            self.columns[at] = with_categories(self.columns[at], categories)

    def chunks(self, columns: Sequence[Column], last_pass: bool) -> Iterator[Chunk]:
        position_of = {name: at for at, name in enumerate(self.names)}
        positions = [position_of[column.name] for column in columns]
        done = 0
        for batch in self.batches([at for at in positions if at < len(self.schema)] or [0]):
            step = max(1, len(batch) * 8 * chunk_bytes(len(columns)) // max(batch.nbytes, 1))
            for start in range(0, len(batch), step):
                piece = batch.slice(start, step)
                stored = iter(piece.columns)
                arrays = [
                    next(stored) if at < len(self.schema) else self._index_values(done, len(piece))
                    for at in positions
                ]
                yield Chunk(len(piece), list(map(self._cells, arrays, columns)))
                done += len(piece)
        if done != self.rows:
            raise InputError(
                f"{self.origin.name}: the file is damaged: it lists {self.rows:,} rows but holds {done:,}"
            )

    def _index_values(self, start: int, count: int) -> pa.Array:
        assert self._index is not None
        return pa.array(
            self._index.start + self._index.step * np.arange(start, start + count, dtype=np.int64)
        )

    def _cells(self, array: pa.Array, column: Column) -> Cells:
        array = recast(array, working_type(column.type))
        try:
            for strings in leaves(array, is_text):
                strings.validate(full=True)
        except pa.ArrowInvalid as error:
            raise InputError(
                f"{self.origin.name}: column {quoted(column.name)} is declared as text but is not valid UTF-8"
            ) from error
        return Cells(array, column.type)


def with_categories(column: Column, categories: pa.Array) -> Column:
    type = column.type
    shared = type.ordered or categories.nbytes <= _SHARED_DICTIONARY_BYTES
    # Row groups may each have a dictionary that fits the index type, while their union does not.
    if len(categories) - 1 > np.iinfo(str(type.index_type)).max:
        type = pa.dictionary(pa.int32(), type.value_type, type.ordered)
    return replace(column, field=column.field.with_type(type), categories=categories if shared else None)


def _range_index(schema: pa.Schema, rows: int) -> tuple[str, range] | None:
    """pandas keeps a RangeIndex only in the metadata. It is data if it is named or is not 0, 1, 2..."""
    try:
        (index,) = json.loads(schema.metadata[b"pandas"])["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
    except (KeyError, TypeError, ValueError):
        return None
    if len(values) != rows or (name is None and values == range(rows)) or name in schema.names:
        return None
    return _UNNAMED_INDEX if name is None else str(name), values
