"""JSONL shards: one record a line."""

from batchcli.core.context import Context
from batchcli.core.json_cells import JsonCells, json_strings
from batchcli.core.table import Table
from batchcli.formats.fast.row_text import row_text
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.text.row_text import Joined
from batchcli.formats.text.shards import TextEncoder


class JsonlEncoder(TextEncoder):
    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        names = table.layout.names()
        first, *others = (f"{it}:" for it in json_strings(names))
        record = Joined(range(len(names)), ["{" + first, *others], "}\n")
        super().__init__(
            row_text(names, [record], JsonCells(options.non_finite), ",", context.tuning),
            options,
            context.tuning,
        )
