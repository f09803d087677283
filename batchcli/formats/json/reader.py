"""Reads JSON Lines, a JSON array of records, and a table inside one JSON object."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import TYPE_CHECKING, Self

import pyarrow as pa

from batchcli.core.arrow_types import JSON, recast
from batchcli.core.budget import Budget
from batchcli.core.chunk import LazyChunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.formats.fast.json_blocks import JsonParser
from batchcli.formats.input_options import InputOptions
from batchcli.formats.json.array import in_blocks, top_values
from batchcli.formats.json.block import JsonBlock
from batchcli.formats.json.cursor import Cursor
from batchcli.formats.json.document import Table, find_table
from batchcli.formats.json.scanner import JsonScanner
from batchcli.formats.json.shapes import Shape
from batchcli.formats.reader import MOST_COLUMNS, Note, hold_columns
from batchcli.formats.text.encodings import EncodedText
from batchcli.formats.text.extents import Extent
from batchcli.formats.text.records import Records
from batchcli.formats.text.scanned import RecordFile
from batchcli.formats.typed.reader import Placed

if TYPE_CHECKING:
    from batchcli.formats.text.stream_parser import StreamParser

_HEAD_RECORDS = 200
# The kernel's parser takes several kB for each.
_MOST_FAST_KEYS = 2000
_CELL_BYTES = 8


class JsonFile(RecordFile[JsonBlock]):
    column_bytes = 3000, 2500

    def __init__(self, format: str, source: EncodedText, options: InputOptions, context: Context) -> None:
        super().__init__(format, source, options, context)
        self._table: Table | None = None
        self._spare_path: str | None = None
        self._most_keys = 0
        self._is_object = format == "json" and source.head(1 << 12).lstrip().startswith(b"{")
        if format == "json":
            self.record_dialect = None
        if self._is_object and not source.is_seekable:
            # A cluster's worker can't choose one.
            self._spare_path = context.scratch.new_path()

    def records(self, block_size: int, budget: Budget | None = None) -> Iterator[Records]:
        if self.format == "jsonl":
            yield from super().records(block_size, budget)
        elif self._table:
            yield from in_blocks(self._table.values(block_size, budget), block_size)
        else:
            with self.source.open() as stream:
                yield from in_blocks(
                    top_values(Cursor(stream.read, self.name, block_size, budget)), block_size
                )

    def scan(self, context: Context) -> None:
        if self.format == "json":
            self._table = find_table(self.source, self.options, self._spare_path, context)
        if self._table and self.options.records is None:
            self.notes.append(Note(f"reading {self._table.reading}"))
        scanner = JsonScanner(
            self.name, self.source.encoding, counted_keys=partial(self._hold_keys, context.budget)
        )
        first = next(self.records(1 << 16, context.budget), None)
        head = scanner.scan(first.between(0, _HEAD_RECORDS)) if first and context.tuning.fast_paths else None
        is_usual = head and self._most_keys <= _MOST_FAST_KEYS and not head.places
        self.scanner = replace(scanner, parser=JsonParser(head.shapes) if is_usual and head else None)
        shapes = self.shapes = self._scan(context)
        self.scanner = replace(self.scanner, counted_keys=None)
        if not shapes:
            raise InputError(f"{self.name}: the input is empty: no record in it has a key")
        self.declare(pa.schema({key: shape.column_type for key, shape in shapes.items()}), self.rows)
        super().scan(context)
        if note := self._one_row_note():
            self.notes.append(note)
        if self._absent and not self.options.is_verbatim:
            self.notes.append(Note(f"some records lack {listed(self._absent)}; that is read as null"))

    @classmethod
    def settle(cls, readers: Sequence[Self], context: Context) -> None:
        """Give each column the type that it would have if all the records were in one file."""
        merged: dict[str, Shape] = {}
        for reader in readers:
            for name, shape in zip(reader._names, reader.shapes.values(), strict=True):
                merged[name] = merged[name] | shape if name in merged else shape
        for reader in readers:
            reader.reshape(
                {key: merged[name] for key, name in zip(reader.shapes, reader._names, strict=True)}
            )
            reader.columns = list(map(partial(_describe, readers), reader.columns, reader.shapes.values()))

    def _hold_keys(self, budget: Budget, count: int) -> None:
        self._most_keys = max(self._most_keys, count)
        hold_columns(self.name, min(count, MOST_COLUMNS), budget, *self.column_bytes)

    def _scan(self, context: Context) -> dict[str, Shape]:
        # Python's objects take several times the room of Arrow's arrays.
        size = min(context.tuning.chunk_size(1), context.budget.chunk_bytes // 2)
        shapes, in_all = dict[str, Shape](), None
        for block in self.scan_blocks(self.scanner.scan, self._again, size, context):
            for name, shape in block.shapes.items():
                shapes[name] = shapes[name] | shape if name in shapes else shape
            self._hold_keys(context.budget, len(shapes))
            if block.extent.rows:
                in_all = (set(block.shapes) if in_all is None else in_all & set(block.shapes)) - block.absent
        self._absent = [name for name in shapes if name not in (in_all or ())]
        return shapes

    def _again(self, records: Records, extent: Extent) -> JsonBlock:
        return self.in_final_shapes(records, self.scanner.scan(records))

    def in_final_shapes(self, records: Records, block: JsonBlock) -> JsonBlock:
        """A block's own types may have lost what those of the whole file keep."""
        return (
            block
            if self._can_be_cast(block)
            else replace(self.scanner, parser=None, final=self.shapes).scan(records)
        )

    def reshape(self, shapes: dict[str, Shape]) -> None:
        """Take wider shapes than the scan found, as other files or the later records of a stream have."""
        self.shapes = shapes
        self.schema = pa.schema({name: shape.column_type for name, shape in shapes.items()})

    def _can_be_cast(self, block: JsonBlock) -> bool:
        return all(own.can_be_cast_to(self.shapes.get(name, own)) for name, own in block.shapes.items())

    def _one_row_note(self) -> Note | None:
        """Return a note for an input that is one object, and is not known to be JSON Lines."""
        is_named = self.options.input_format or re.search(r"\.(?:jsonl|ndjson)\b", self.name.lower())
        if self.rows != 1 or self._table or is_named:
            return None
        lists = [key for key, shape in self.shapes.items() if shape.items and dict in shape.items.kinds]
        if self.format == "jsonl" and lists:
            return Note(
                f"reading its one line as one row; {flag('--records', quoted(lists[0]))} reads that list"
            )
        # One line may be the start of a stream of JSON Lines, but keys that are ids show a mapping.
        if self._is_object or all(key.isdigit() for key in self.shapes):
            return Note("it is one JSON object, which is read as one row with a column for each key")
        return None

    def keep_digits(self, columns: Sequence[Column]) -> None:
        """From now on, give the long numbers of these columns in the columns' types, which may be exact."""
        long_columns = [column for column in columns if column.has_long_floats]
        if not long_columns:
            return
        shapes = dict(self.shapes)
        for column, position in zip(long_columns, self.positions_of(long_columns), strict=True):
            key = self.schema[position].name
            shapes[key] = replace(
                shapes[key], exact_type=None if column.type == pa.float64() else column.type
            )
        self.reshape(shapes)

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        self.keep_digits(columns)
        return super().chunks(columns, span, context)

    def stream_parser(self, columns: Sequence[Column], reporter: Reporter) -> "StreamParser":
        from batchcli.formats.json.stream import JsonStreamParser

        return JsonStreamParser(self, columns, reporter)

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        # A row takes a cell in each column, however few keys its record has.
        step = max(self.step_bytes(len(positions), context) // (_CELL_BYTES * len(positions)), 1)

        def load(found: tuple[int, Extent, Callable[[], JsonBlock]]) -> Iterator[Placed]:
            block, rows = found[2](), found[1].rows
            if rows <= step:
                return iter([(found[0], self.as_batch(block, positions))])
            return (
                (found[0] + at, self.as_batch(block, positions, at, at + step)) for at in range(0, rows, step)
            )

        blocks = self.rereader.blocks(span, context.budget, self._can_be_cast)
        return chain.from_iterable(context.map(load, blocks, lambda it: 2 * it[1].size))

    def as_batch(
        self, block: JsonBlock, positions: Sequence[int], start: int = 0, stop: int | None = None
    ) -> pa.RecordBatch:
        fields, stop = (
            [self.schema[at] for at in positions],
            min(stop or block.extent.rows, block.extent.rows),
        )
        nulls = cache(partial(pa.nulls, stop - start))
        found = ((block.array(it.name, start, stop), it.type) for it in fields)
        arrays = [nulls(type) if it is None else recast(it, type) for it, type in found]
        return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))


def _describe(readers: Sequence[JsonFile], column: Column, shape: Shape) -> Column:
    """Return the column with the type of its shape in all the files, and with what there is to say of that."""
    if column.is_forced:
        return column
    column = replace(column, field=column.field.with_type(shape.column_type))
    if column.type != JSON:
        has_long_floats = shape.has_long_floats and column.type == pa.float64()
        return replace(column, is_respelled=shape.mixes_numbers, has_long_floats=has_long_floats)
    place = f"{readers[0].name} and the other inputs" if len(readers) > 1 else readers[0].name
    note = (
        f"{place}: no one type holds all values of column {quoted(column.name)}, so they stay JSON, "
        f"which is text in all but JSON output; {flag('--types')} changes that"
    )
    return replace(column, note=note)
