"""Encodes rows after they are gathered, where a collation needs whole batches first."""

import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import recast, working_type
from batchcli.core.chunk import Cells, Chunk
from batchcli.core.encoded import Encoder, Rows
from batchcli.core.notes import Changes
from batchcli.core.record import record
from batchcli.core.table import Collation


@record
class Collating:
    """Without a collation, it is just its encoder."""

    encoder: Encoder
    collation: Collation | None

    @property
    def may_refuse(self) -> bool:
        return self.encoder.may_refuse

    def encode(self, chunk: Chunk, row_ids: Ints, changes: Changes) -> list[pa.Array]:
        if not self.collation:
            return self.encoder.encode(chunk, row_ids, changes)
        values = chunk.values()
        return [pa.StructArray.from_arrays(values, list(map(str, range(len(values)))))]

    @property
    def pads(self) -> bool:
        return self.collation is not None and bool(self.collation.layout.lengths)

    def finish(self, rows: Rows, bounds: Ints, changes: Changes) -> Rows:
        """What gathering would have given, had the rows been collated from the start. A joined row has its first id."""
        if not self.collation:
            return rows
        row_ids = rows.row_ids[bounds[:-1]] if self.collation.layout.joins_rows else rows.row_ids
        values = self.collation.apply(rows.arrays[0].flatten(), bounds)
        pairs = zip(values, self.collation.layout.columns, strict=True)
        cells = [Cells(recast(array, working_type(it.type)), it.type) for array, it in pairs]
        encoded = self.encoder.encode(Chunk(len(row_ids), cells), row_ids, changes)
        return Rows([it.cast(text.TEXT) if it.type == text.VIEW else it for it in encoded], row_ids)
