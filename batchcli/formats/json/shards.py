"""JSONL shards: one record a line."""

import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.changes import Changes
from batchcli.core.chunk import Chunk
from batchcli.core.layout import Layout, Payload
from batchcli.core.values.json_cells import JsonCells, json_strings
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.text.row_text import Joined, RowText
from batchcli.runtime.storage.compression import SUFFIXES, compressed


class JsonlShards:
    def __init__(self, layout: Layout, options: OutputOptions) -> None:
        assert options.compression
        self._codec = options.compression
        self.extension = f".jsonl{SUFFIXES.get(self._codec, '')}"
        keys = [f"{name}:" for name in json_strings(layout.names())]
        self._text = RowText(layout.names(), [Joined(range(len(keys)), keys)], JsonCells(options.non_finite))

    def render(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        return self._text.render(chunk, row_ids, changes)

    def encode(self, rows: list[pa.Array], row_ids: Ints) -> Payload:
        return compressed([b"{", text.join_all(rows[0], "}\n{"), b"}\n"], self._codec)
