"""Reads JSON Lines, and a JSON array of records."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from batchcli.core.arrow_types import JSON, recast
from batchcli.core.budget import Budget
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import flag, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.formats.fast.json_blocks import JsonParser
from batchcli.formats.input_options import InputOptions
from batchcli.formats.json.array import read_json_records
from batchcli.formats.json.block import JsonBlock
from batchcli.formats.json.scanner import JsonScanner
from batchcli.formats.json.shapes import Shape
from batchcli.formats.reader import Note
from batchcli.formats.text.chunker import read_records
from batchcli.formats.text.dialect import LINES
from batchcli.formats.text.encodings import UTF8, EncodedText
from batchcli.formats.text.extents import Extent, Rereader
from batchcli.formats.text.records import Records
from batchcli.formats.text.rejects import held
from batchcli.formats.typed.reader import Placed, TypedReader

if TYPE_CHECKING:
    from batchcli.formats.text.stream_parser import StreamParser

_HEAD_RECORDS = 200


class JsonFile(TypedReader):
    def __init__(self, format: str, source: EncodedText, options: InputOptions, context: Context) -> None:
        super().__init__(source.origin.name, pa.schema([]), 0, options)
        # A key may first appear in the last record.
        self.names = None
        self.format = format
        self._source = source

    def _records(self, block_size: int, budget: Budget | None = None) -> Iterator[Records]:
        with self._source.open() as stream:
            if self.format == "json":
                yield from read_json_records(stream, self.name, block_size, budget)
            else:
                yield from read_records(stream, self.name, LINES, block_size, budget=budget)

    def scan(self, context: Context) -> None:
        scanner = JsonScanner(self.name, self._source.encoding)
        first = next(self._records(1 << 16, context.budget), None)
        head = scanner.scan(first.between(0, _HEAD_RECORDS)) if first and context.tuning.fast_paths else None
        self.scanner = replace(scanner, parser=JsonParser(head.shapes) if head else None)
        shapes = self.shapes = self._scan(context)
        rows = sum(it.rows for it in self._rereader.extents)
        if not shapes:
            raise InputError(f"{self.name}: the input is empty: no record in it has a key")
        if rows == 1 and self.format == "json" and not self.options.input_format:
            self._refuse_a_document(shapes)
        self.declare(pa.schema({key: shape.column_type for key, shape in shapes.items()}), rows)
        super().scan(context)
        self._add_notes(shapes)

    def _scan(self, context: Context) -> dict[str, Shape]:
        budget, key, extents = context.budget, os.urandom(8), list[Extent]()
        # Python's objects take several times the room of Arrow's arrays.
        size = min(context.tuning.chunk_size(1), budget.chunk_bytes // 2)
        shapes, rows, in_all = dict[str, Shape](), 0, None
        for block in context.map(self.scanner.scan, self._records(size, budget), lambda it: 2 * it.size):
            if block.rejected and self.options.rejects is None:
                raise block.rejected[0].error()
            self.rejected += (it.after(rows) for it in held(block.rejected, budget))
            for name, shape in block.shapes.items():
                shapes[name] = shapes[name] | shape if name in shapes else shape
            if block.extent.rows:
                in_all = (set(block.shapes) if in_all is None else in_all & set(block.shapes)) - block.absent
            rows += block.extent.rows
            budget.keep(
                (key, len(extents)), block, sum(it.get_total_buffer_size() for it in block.arrays.values())
            )
            extents.append(block.extent)
            context.advance(block.extent.size)
        self._absent = [name for name in shapes if name not in (in_all or ())]
        dialect = LINES if self.format == "jsonl" else None
        self._rereader = Rereader(
            self._source, dialect, None, extents, key, partial(self._records, size), self._again
        )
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
        """For a stream, whose later records may widen what the scan found."""
        self.shapes = shapes
        self.schema = pa.schema({name: shape.column_type for name, shape in shapes.items()})

    def _can_be_cast(self, block: JsonBlock) -> bool:
        return all(own.can_be_cast_to(self.shapes.get(name, own)) for name, own in block.shapes.items())

    def _refuse_a_document(self, shapes: dict[str, Shape]) -> None:
        """{"data": [{...}, ...]} and {"x": [1, 2], "y": [3, 4]} are tables, but not of one row."""
        if self._source.head(1 << 16).lstrip().startswith(b"["):
            return
        wraps_records = any(it.items and it.items.kinds & {dict, list} for it in shapes.values())
        if wraps_records or all(it.kinds & {dict, list} for it in shapes.values()):
            raise InputError(
                f"{self.name}: it is one JSON object with the keys {listed(shapes)}, not a list of records; "
                f"extract the records, or pass {flag('--input-format json')} to read it as one row"
            )

    def _add_notes(self, shapes: dict[str, Shape]) -> None:
        if self._source.encoding != UTF8 and not self.options.encoding:
            self.notes.append(Note.guess(f"reading the text as {self._source.encoding}", flag("--encoding")))
        if self._absent:
            self.notes.append(Note(f"some records lack {listed(self._absent)}; that is read as null"))
        for at, column in enumerate(self.columns):
            if column.type == JSON:
                note = (
                    f"{self.name}: no one type holds all values of column {quoted(column.name)}, so they stay JSON, "
                    f"which is text in all but JSON output; {flag('--types')} changes that"
                )
                self.columns[at] = replace(column, note=note)

    def stream_parser(self, columns: Sequence[Column], reporter: Reporter) -> "StreamParser":
        from batchcli.formats.json.stream import JsonStreamParser

        return JsonStreamParser(self, columns, reporter)

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return self._rereader.block_sizes(self.rows)

    def batches(self, positions: Sequence[int], span: range, context: Context) -> Iterator[Placed]:
        def load(found: tuple[int, Extent, Callable[[], JsonBlock]]) -> Placed:
            return found[0], self.as_batch(found[2](), positions)

        blocks = self._rereader.blocks(span, context.budget, self._can_be_cast)
        return context.map(load, blocks, lambda it: 2 * it[1].size)

    def as_batch(self, block: JsonBlock, positions: Sequence[int]) -> pa.RecordBatch:
        fields = [self.schema[at] for at in positions]
        arrays = [recast(block.arrays.get(it.name, pa.nulls(block.extent.rows)), it.type) for it in fields]
        return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))
