"""Files of plain text: one column, and one value on each line."""

from collections.abc import Sequence

import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import is_text, working_type
from batchcli.core.chunk import Chunk
from batchcli.core.context import Context
from batchcli.core.errors import OutputError
from batchcli.core.messages import flag, listed, quoted
from batchcli.core.notes import Changes
from batchcli.core.table import Table
from batchcli.formats.lines.reader import LineFile
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.text.records import CR, LF, Records
from batchcli.formats.text.shards import TextEncoder, TextShardDecoder


class LinesEncoder(TextEncoder):
    may_refuse = True

    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        super().__init__(None, options, context.tuning)
        (self._name, *others), type = table.layout.names(), table.layout.columns[0].type
        if others or not is_text(working_type(type)):
            found = listed(table.layout.names()) if others else f"{quoted(self._name)}, which is {type}"
            raise OutputError(
                f"lines of text hold one column of text, not {found}",
                f"pick one with {flag('--features')}, or use {flag('--format csv')}",
            )

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        (values,) = chunk.values()
        data = text.bytes_of(values)
        if values.null_count or (data == LF).any() or (data == CR).any():
            is_lost = ~text.matches(values, r"(?:[^\n]*[^\r\n])?")
            if is_lost.any():
                raise OutputError(
                    f"column {quoted(self._name)}, row {row_ids[is_lost.argmax()]}: a line of text can't hold a line "
                    f"break or a missing value; use {flag('--format jsonl')}"
                )
        return [text.concat(values, "\n").cast(text.VIEW)]


class LinesDecoder(TextShardDecoder):
    dialect = LineFile.record_dialect

    def values(self, stored: Sequence[pa.Array], positions: Sequence[int]) -> list[pa.Array]:
        return [Records(stored[0], text.byte_lengths(stored[0])).bare() for _ in positions]
