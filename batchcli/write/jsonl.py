"""JSONL shards: one record a line."""

import pyarrow as pa

from batchcli import text
from batchcli.options.output import OutputOptions
from batchcli.read.chunk import Chunk
from batchcli.read.compression import SUFFIXES
from batchcli.write.changes import Changes
from batchcli.write.compression import compressed
from batchcli.write.json_cells import JsonCells, json_strings
from batchcli.write.layout import Layout, Payload
from batchcli.write.row_text import Joined, RowText


class JsonlShards:
    def __init__(self, layout: Layout, options: OutputOptions) -> None:
        assert options.compression
        self._codec = options.compression
        self.extension = f".jsonl{SUFFIXES.get(self._codec, '')}"
        keys = [f"{name}:" for name in json_strings(layout.names())]
        self._text = RowText(layout.names(), [Joined(range(len(keys)), keys)], JsonCells(options.non_finite))

    def render(self, chunk: Chunk, numbers: text.Ints, changes: Changes) -> list[pa.Array]:
        return self._text.render(chunk, numbers, changes)

    def encode(self, rows: list[pa.Array], numbers: text.Ints) -> Payload:
        return compressed([b"{", text.join_all(rows[0], "}\n{"), b"}\n"], self._codec)
