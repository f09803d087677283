"""What shards of text share: a record for each row, and compression of the whole file."""

import io

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints, mask_of
from batchcli.core.chunk import Chunk
from batchcli.core.context import Context
from batchcli.core.notes import Changes
from batchcli.core.tuning import Tuning
from batchcli.formats import FORMATS
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.shard import FileWriter, ShardContents, ShardDecoder, ShardEncoder, Shards, check_rows
from batchcli.formats.text.chunker import read_records
from batchcli.formats.text.dialect import LINES
from batchcli.formats.text.row_text import RowText
from batchcli.formats.writers import Appending, Compressing
from batchcli.runtime.storage.compression import SUFFIXES, compressed, decompressed
from batchcli.runtime.storage.files import Payload

# Every codec shrinks so much UTF-8 by more than its own frame takes.
_SURE_TO_SHRINK_BYTES = 16 << 10


class TextEncoder(ShardEncoder):
    header = b""

    def __init__(self, rows: RowText | None, options: OutputOptions, tuning: Tuning) -> None:
        assert options.compression
        self._rows, self._codec = rows, options.compression
        if rows:
            self.may_refuse = rows.may_refuse
        # No format is known by .txt, since any text may be called so.
        self.extension = (FORMATS[options.format or ""].suffixes or ".txt").split()[0] + SUFFIXES.get(
            self._codec, ""
        )
        self.segment_bytes = 0 if self._codec == "none" else tuning.text_segment_bytes

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        assert self._rows
        return self._rows.encode(chunk, row_ids, changes)

    def most_row_bytes(self, rows: list[pa.Array]) -> Ints:
        return text.view_lengths(rows[0]) if rows[0].type == text.VIEW else text.byte_lengths(rows[0])

    def most_overhead(self, cap: int) -> int:
        if self._codec == "none" or cap >= _SURE_TO_SHRINK_BYTES:
            return len(self.header)
        frame = len(compressed(bytearray(b"x"), self._codec)) + 16
        # bzip2 always stores its code tables, even where they outweigh what they save.
        tables = min(cap // 2, 512) if self._codec == "bz2" else 0
        return len(self.header) + frame + tables

    def part(self, rows: list[pa.Array], row_ids: Ints) -> Payload:
        records = rows[0] if rows[0].type == text.TEXT else rows[0].cast(text.TEXT)
        return [text.bytes_of(records).data]

    def writer(self, context: Context | None = None) -> FileWriter:
        if self._codec == "none":
            return Appending(self.header)
        return Compressing(self.header, self._codec, self.segment_bytes, context)


class TextShardDecoder(ShardDecoder):
    """`stored` gives one array, of records."""

    dialect = LINES
    header_lines = 0

    def contents(self, data: bytes) -> ShardContents:
        records = self._records(self._plain(data)).view(pa.large_binary())
        return ShardContents(records[: self.header_lines].to_pylist(), records[self.header_lines :])

    def pieces(self, shards: Shards) -> list[list[pa.Array]]:
        return [self.values(self.stored(shards), range(len(self.schema)))]

    def stored(self, shards: Shards) -> list[pa.Array]:
        """Small shards cost little, as all are cut at once."""
        plain, counts = zip(*((self._plain(data), rows) for data, rows in shards), strict=True)
        records, firsts = (
            self._records(b"".join(plain)),
            np.cumsum([0, *(it + self.header_lines for it in counts)]),
        )
        check_rows(len(records), firsts[-1])
        check_rows(np.diff(text.offsets_of(records)[firsts]).tolist(), list(map(len, plain)))
        if self.header_lines and len(plain) > 1:
            records = records.filter(pa.array(~mask_of(firsts, 0, len(records))))
        else:
            records = records[self.header_lines :]
        text.check_utf8(records)
        return [records]

    def _plain(self, data: bytes) -> bytes:
        return decompressed(data, self.manifest.options["compression"], self.name)

    def _records(self, plain: bytes) -> pa.Array:
        blocks = read_records(io.BytesIO(plain), self.name, self.dialect, len(plain))
        return text.combine([it.text for it in blocks] or [pa.array([], text.TEXT)])
