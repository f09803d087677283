"""Reads JSON Lines, and a JSON array of records."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from batchcli.errors import InputError
from batchcli.executors import Workers
from batchcli.options.input import InputOptions
from batchcli.read.arrow_types import JSON, recast
from batchcli.read.chunk import chunk_bytes
from batchcli.read.delimited.chunker import read_records
from batchcli.read.delimited.dialect import LINES
from batchcli.read.delimited.records import Records
from batchcli.read.encodings import UTF8, EncodedText
from batchcli.read.json.array import read_json_records
from batchcli.read.json.blocks import JsonBlock, JsonScanner
from batchcli.read.json.shapes import Shape
from batchcli.read.part import Note
from batchcli.read.typed.columnar import ColumnarFile
from batchcli.report import Reporter, listed, quoted

HEAD_RECORDS = 200


class JsonFile(ColumnarFile):
    def __init__(self, source: EncodedText, format: str, options: InputOptions) -> None:
        super().__init__(source.origin.name, pa.schema([]), 0, options)
        # A key may first appear in the last record.
        self.names = None
        self.format = format
        self._source = source
        self._blocks: list[JsonBlock] = []

    def _records(self, block_size: int) -> Iterator[Records]:
        with self._source.open() as stream:
            if self.format == "json":
                yield from read_json_records(stream, self.name, block_size)
            else:
                yield from read_records(stream, self.name, LINES, block_size)

    def scan(self, workers: Workers, reporter: Reporter) -> None:
        scanner = JsonScanner(self.name, self._source.encoding)
        first = next(self._records(1 << 16), None)
        head = scanner.scan(first.between(0, HEAD_RECORDS)) if first and HEAD_RECORDS else None
        shapes = self._scan(replace(scanner, head=head if head and head.shapes else None), workers, reporter)
        if not all(
            own.can_be_cast_to(shapes[key]) for block in self._blocks for key, own in block.shapes.items()
        ):
            self._scan(replace(scanner, final=shapes), workers, reporter)
        rows = sum(block.rows for block in self._blocks)
        if not shapes:
            raise InputError(f"{self.name}: the input is empty: no record in it has a key")
        if rows == 1 and self.format == "json" and not self.options.input_format:
            self._refuse_a_document(shapes)
        self.declare(pa.schema({key: shape.column_type for key, shape in shapes.items()}), rows)
        super().scan(workers, reporter)
        self._add_notes(shapes)

    def _scan(self, scanner: JsonScanner, workers: Workers, reporter: Reporter) -> dict[str, Shape]:
        self._blocks, self.rejected = [], []
        shapes, rows = dict[str, Shape](), 0
        for block in workers.map(scanner.scan, self._records(chunk_bytes(1))):
            if block.rejected and self.options.rejects is None:
                raise block.rejected[0].error()
            self.rejected += (it.after(rows) for it in block.rejected)
            for key, shape in block.shapes.items():
                shapes[key] = shapes[key] | shape if key in shapes else shape
            rows += block.rows
            self._blocks.append(block)
            reporter.advance(block.size)
        return shapes

    def _refuse_a_document(self, shapes: dict[str, Shape]) -> None:
        """{"data": [{...}, ...]} and {"x": [1, 2], "y": [3, 4]} are tables, but not of one row."""
        if self._source.head(1 << 16).lstrip().startswith(b"["):
            return
        wraps_records = any(it.items and it.items.kinds & {dict, list} for it in shapes.values())
        if wraps_records or all(it.kinds & {dict, list} for it in shapes.values()):
            raise InputError(
                f"{self.name}: it is one JSON object with the keys {listed(shapes)}, not a list of records; "
                "extract the records, or pass --input-format json to read it as one row"
            )

    def _add_notes(self, shapes: dict[str, Shape]) -> None:
        if self._source.encoding != UTF8 and not self.options.encoding:
            self.notes.append(Note.guess(f"reading the text as {self._source.encoding}", "--encoding"))
        filled = [block for block in self._blocks if block.rows]
        if absent := [
            key for key in shapes if any(key in it.absent or key not in it.shapes for it in filled)
        ]:
            self.notes.append(Note(f"some records lack {listed(absent)}; that is read as null"))
        for at, column in enumerate(self.columns):
            if column.type == JSON:
                note = (
                    f"{self.name}: no one type holds all values of column {quoted(column.name)}, so they stay JSON, "
                    "which is text in all but JSON output; --types changes that"
                )
                self.columns[at] = replace(column, note=note)

    def batches(self, positions: Sequence[int]) -> Iterator[pa.RecordBatch]:
        fields = [self.schema[at] for at in positions]
        for block in self._blocks:
            arrays = [recast(block.arrays.get(it.name, pa.nulls(block.rows)), it.type) for it in fields]
            yield pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))
