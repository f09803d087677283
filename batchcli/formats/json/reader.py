"""Reads JSON Lines, a JSON array of records, and a table inside one JSON object."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Self

import pyarrow as pa

from batchcli.core.arrow_types import JSON, recast
from batchcli.core.budget import Budget
from batchcli.core.chunk import LazyChunk
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, listed, quoted
from batchcli.formats import FORMATS
from batchcli.formats.fast.json_blocks import KernelJsonParser
from batchcli.formats.input_options import InputOptions
from batchcli.formats.json.cursor import JsonCursor, group_into_blocks, read_top_level_records
from batchcli.formats.json.document import JsonTable, find_json_table
from batchcli.formats.json.scanner import JsonScanner
from batchcli.formats.json.shapes import JsonBlock, Shape, merge_shapes
from batchcli.formats.reader import MOST_COLUMNS, Note, reserve_columns
from batchcli.formats.text.encodings import EncodedText
from batchcli.formats.text.records import Records
from batchcli.formats.text.scanning import Extent, LazyBlock, RecordFile
from batchcli.formats.typed.reader import Placed

_HEAD_RECORDS = 200
# The kernel's parser takes several kB for each key.
_MOST_KERNEL_KEYS = 2000
_CELL_BYTES = 8


class JsonFile(RecordFile[JsonBlock]):
    kept_column_bytes = 3000
    working_column_bytes = 2500

    def __init__(self, format: str, source: EncodedText, options: InputOptions, context: Context) -> None:
        super().__init__(format, source, options, context)
        self._is_document = not FORMATS[format].is_line_by_line
        self._starts_with_object = self._is_document and source.head(1 << 12).lstrip().startswith(b"{")
        self._table: JsonTable | None = None
        self._spare_path: str | None = None
        self._most_keys = 0
        if self._is_document:
            self.record_dialect = None
        if self._starts_with_object and not source.is_seekable:
            # The path is chosen now, because the scan may run on a cluster's worker, which can't choose one.
            self._spare_path = context.scratch.new_path()

    def records(self, block_size: int, budget: Budget | None = None) -> Iterator[Records]:
        if not self._is_document:
            yield from super().records(block_size, budget)
        elif self._table:
            yield from group_into_blocks(self._table.records(block_size, budget), block_size)
        else:
            with self.source.open() as stream:
                cursor = JsonCursor(stream.read, self.name, block_size, budget)
                yield from group_into_blocks(read_top_level_records(cursor), block_size)

    def scan(self, context: Context) -> None:
        if self._is_document:
            self._table = find_json_table(self.source, self.options, self._spare_path, context)
        if self._table and self.options.records is None:
            self.notes.append(Note(f"reading {self._table.description}"))
        self.scanner = self._make_scanner(context)
        self.shapes, absent_keys = self._scan_shapes(context)
        self.scanner = replace(self.scanner, on_key_count=None)
        if not self.shapes:
            raise InputError(f"{self.name}: the input is empty: no record in it has a key")
        self.declare(pa.schema({key: shape.column_type for key, shape in self.shapes.items()}), self.rows)
        super().scan(context)
        if note := self._one_row_note():
            self.notes.append(note)
        if absent_keys and not self.options.is_verbatim:
            self.notes.append(Note(f"some records lack {listed(absent_keys)}; that is read as null"))

    def _make_scanner(self, context: Context) -> JsonScanner:
        """Return a scanner, with the kernel's parser if the first records are neither very wide nor sparse."""
        scanner = JsonScanner(
            self.name, self.source.encoding, on_key_count=partial(self._hold_keys, context.budget)
        )
        first = next(self.records(1 << 16, context.budget), None)
        if not (first and context.tuning.fast_paths):
            return scanner
        head = scanner.scan(first.slice(0, _HEAD_RECORDS))
        if self._most_keys > _MOST_KERNEL_KEYS or head.sparse_rows:
            return scanner
        return replace(scanner, kernel=KernelJsonParser(head.shapes))

    def _hold_keys(self, budget: Budget, count: int) -> None:
        self._most_keys = max(self._most_keys, count)
        reserve_columns(
            self.name, min(count, MOST_COLUMNS), budget, self.kept_column_bytes, self.working_column_bytes
        )

    def _scan_shapes(self, context: Context) -> tuple[dict[str, Shape], list[str]]:
        """Scan all the records. Return the shape under each key, and the keys that some records lack."""
        # Python's objects take several times the room of Arrow's arrays.
        block_size = min(context.tuning.chunk_size(1), context.budget.chunk_bytes // 2)
        shapes: dict[str, Shape] = {}
        in_every_record: set[str] | None = None
        for block in self.scan_blocks(self.scanner.scan, self._parse_again, block_size, context):
            merge_shapes(shapes, block.shapes)
            self._hold_keys(context.budget, len(shapes))
            if block.extent.rows:
                in_block = block.shapes.keys() - block.absent_keys
                in_every_record = in_block if in_every_record is None else in_every_record & in_block
        return shapes, [key for key in shapes if key not in (in_every_record or ())]

    def _one_row_note(self) -> Note | None:
        """Return a note for an input that is one object, and is not known to be JSON Lines."""
        is_named = self.options.input_format or re.search(r"\.(?:jsonl|ndjson)\b", self.name.lower())
        if self.rows != 1 or self._table or is_named:
            return None
        lists = [key for key, shape in self.shapes.items() if shape.items and dict in shape.items.kinds]
        if lists and not self._is_document:
            return Note(
                f"reading its one line as one row; {flag('--records', quoted(lists[0]))} reads that list"
            )
        # One line may be the start of a stream of JSON Lines, but keys that are ids show a mapping.
        if self._starts_with_object or all(key.isdigit() for key in self.shapes):
            return Note("it is one JSON object, which is read as one row with a column for each key")
        return None

    @classmethod
    def unify_columns(cls, readers: Sequence[Self], context: Context) -> None:
        """Give each column the type that it would have if all the records were in one file."""
        merged: dict[str, Shape] = {}
        for reader in readers:
            merge_shapes(merged, dict(zip(reader._names, reader.shapes.values(), strict=True)))
        place = f"{readers[0].name} and the other inputs" if len(readers) > 1 else readers[0].name
        for reader in readers:
            shapes = [merged[name] for name in reader._names]
            reader.widen_shapes(dict(zip(reader.shapes, shapes, strict=True)))
            reader.columns = list(map(partial(_apply_shape, place), reader.columns, shapes))

    def widen_shapes(self, shapes: dict[str, Shape]) -> None:
        """Take wider shapes than the scan found, as other files or the later records of a stream have."""
        self.shapes = shapes
        self.schema = pa.schema({key: shape.column_type for key, shape in shapes.items()})

    def keep_digits(self, columns: Sequence[Column]) -> None:
        """From now on, give the long numbers of these columns in the columns' types, which may be exact."""
        long_columns = [column for column in columns if column.has_long_floats]
        if not long_columns:
            return
        shapes = dict(self.shapes)
        for column, position in zip(long_columns, self.positions_of(long_columns), strict=True):
            key = self.schema[position].name
            exact_type = None if column.type == pa.float64() else column.type
            shapes[key] = replace(shapes[key], exact_type=exact_type)
        self.widen_shapes(shapes)

    def _parse_again(self, records: Records, extent: Extent) -> JsonBlock:
        return self.reparse_if_lossy(records, self.scanner.scan(records))

    def reparse_if_lossy(self, records: Records, block: JsonBlock) -> JsonBlock:
        """Parse a block again in the whole file's types, if its own types have lost something that those keep."""
        if self._can_be_cast(block):
            return block
        return replace(self.scanner, kernel=None, final_shapes=self.shapes).scan(records)

    def _can_be_cast(self, block: JsonBlock) -> bool:
        return all(shape.can_be_cast_to(self.shapes.get(key, shape)) for key, shape in block.shapes.items())

    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        self.keep_digits(columns)
        return super().chunks(columns, span, context)

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        # A row takes a cell in each column, however few keys its record has.
        step = max(self.step_bytes(len(positions), context) // (_CELL_BYTES * len(positions)), 1)

        def load(lazy: LazyBlock[JsonBlock]) -> Iterator[Placed]:
            block = lazy.load()
            starts = range(0, lazy.extent.rows, step)
            placed = (
                (lazy.first_row + start, self.make_batch(block, positions, start, start + step))
                for start in starts
            )
            # A single batch is made now, on this thread. Several are made one at a time, to save memory.
            return iter(list(placed)) if len(starts) == 1 else placed

        blocks = self.block_index.blocks(span, context.budget, self._can_be_cast)
        return chain.from_iterable(context.map(load, blocks, lambda block: 2 * block.extent.size))

    def make_batch(self, block: JsonBlock, positions: Sequence[int], start: int, stop: int) -> pa.RecordBatch:
        """Return the rows `start:stop` of a block, with the columns at these positions of `schema`."""
        stop = min(stop, block.extent.rows)
        fields = [self.schema[position] for position in positions]
        nulls_of_type = cache(partial(pa.nulls, stop - start))
        arrays = []
        for field in fields:
            array = block.column(field.name, start, stop)
            arrays.append(nulls_of_type(field.type) if array is None else recast(array, field.type))
        return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))


def _apply_shape(place: str, column: Column, shape: Shape) -> Column:
    """Return the column with the type of its shape in all the files, and with a note if that type is JSON."""
    if column.is_forced:
        return column
    column = replace(column, field=column.field.with_type(shape.column_type))
    if column.type != JSON:
        has_long_floats = shape.has_long_floats and column.type == pa.float64()
        return replace(column, is_respelled=shape.mixes_numbers, has_long_floats=has_long_floats)
    note = (
        f"{place}: no one type holds all values of column {quoted(column.name)}, so they stay JSON, "
        f"which is text in all but JSON output; {flag('--types')} changes that"
    )
    return replace(column, note=note)
