"""What the files of all text formats share: a record for each row, and compression of the whole file."""

import io
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, nullcontext

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints, bounds_of, mask_of
from batchcli.core.chunk import Chunk
from batchcli.core.context import Context
from batchcli.core.notes import Changes
from batchcli.core.table import Table
from batchcli.core.tuning import Tuning
from batchcli.formats import FORMATS
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.shard import (
    AppendingWriter,
    CompressingWriter,
    FileWriter,
    ShardDecoder,
    ShardEncoder,
    StoredRows,
    check_rows,
)
from batchcli.formats.text.chunker import read_records
from batchcli.formats.text.records import LINES
from batchcli.formats.text.row_text import RowText
from batchcli.runtime.storage.compression import SUFFIXES, compress, decompress, open_decompressed
from batchcli.runtime.storage.files import Payload

# On this much UTF-8, every codec saves more than its own frame takes.
_SURE_TO_SHRINK_BYTES = 16 << 10
_HEADING_BYTES = 64 << 10


class TextEncoder(ShardEncoder):
    """Encodes each row as its record, with its line end. A subclass gives a `RowText`, or overrides `encode`."""

    header = b""

    def __init__(self, row_text: RowText | None, options: OutputOptions, tuning: Tuning) -> None:
        assert options.format and options.compression
        self._row_text = row_text
        self._codec = options.compression
        if row_text:
            self.may_refuse = row_text.may_refuse
        self.extension = FORMATS[options.format].extension + SUFFIXES.get(self._codec, "")
        self.segment_bytes = 0 if self._codec == "none" else tuning.text_segment_bytes

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        assert self._row_text
        return self._row_text.encode(chunk, row_ids, changes)

    def part(self, rows: list[pa.Array], row_ids: Ints) -> Payload:
        records = rows[0] if rows[0].type == text.TEXT else rows[0].cast(text.TEXT)
        return [text.bytes_of(records).data]

    def writer(self, context: Context | None = None) -> FileWriter:
        if self._codec == "none":
            return AppendingWriter(self.header)
        return CompressingWriter(self.header, self._codec, self.segment_bytes, context)

    def most_row_bytes(self, rows: list[pa.Array]) -> Ints:
        return text.view_lengths(rows[0]) if rows[0].type == text.VIEW else text.byte_lengths(rows[0])

    def most_overhead(self, cap: int) -> int:
        if self._codec == "none" or cap >= _SURE_TO_SHRINK_BYTES:
            return len(self.header)
        frame = len(compress(bytearray(b"x"), self._codec)) + 16
        # bzip2 always stores its code tables, even where they outweigh what they save.
        tables = min(cap // 2, 512) if self._codec == "bz2" else 0
        return len(self.header) + frame + tables


class VerbatimEncoder(TextEncoder):
    """For --verbatim: each record is written with the bytes that it has in the input."""

    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        super().__init__(None, options, context.tuning)

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        return [chunk.cells()[0].array.cast(text.VIEW)]


class TextShardDecoder(ShardDecoder):
    """Reads text shards back. The stored rows are one array, with the text of each record."""

    dialect = LINES
    header_lines = 0

    def read_heading(self, file: io.BufferedIOBase) -> object:
        with closing(self._read_records(file, _HEADING_BYTES)) as blocks:
            first = next(blocks, pa.array([], text.TEXT))
        return first[: self.header_lines].view(pa.large_binary()).to_pylist()

    def read_pieces(self, file: io.BufferedIOBase, piece_bytes: int) -> Iterator[StoredRows]:
        skipped = self.header_lines
        for block in self._read_records(file, piece_bytes):
            records = block[skipped:]
            skipped = 0
            text.check_utf8(records)
            yield [records]

    def read_small_shards(self, shards: Sequence[bytes], row_counts: Sequence[int]) -> list[StoredRows]:
        """Cut all the shards into records at once, so that each costs little."""
        codec = self.manifest.options["compression"]
        decompressed_shards = [decompress(data, codec, self.name) for data in shards]
        end_to_end = b"".join(decompressed_shards)
        blocks = read_records(io.BytesIO(end_to_end), self.name, self.dialect, len(end_to_end))
        records = text.combine([block.text for block in blocks] or [pa.array([], text.TEXT)])
        shard_bounds = bounds_of(np.array(row_counts) + self.header_lines)
        check_rows(len(records), shard_bounds[-1])
        check_rows(
            np.diff(text.offsets_of(records)[shard_bounds]).tolist(), list(map(len, decompressed_shards))
        )
        if self.header_lines and len(shards) > 1:
            records = records.filter(pa.array(~mask_of(shard_bounds, 0, len(records))))
        else:
            records = records[self.header_lines :]
        text.check_utf8(records)
        return [[records]]

    def _read_records(self, file: io.BufferedIOBase, block_bytes: int) -> Generator[pa.Array, None, None]:
        codec = self.manifest.options["compression"]
        with nullcontext(file) if codec == "none" else open_decompressed(file, codec, self.name) as stream:
            for block in read_records(stream, self.name, self.dialect, block_bytes):
                yield block.text
