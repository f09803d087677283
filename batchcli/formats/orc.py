"""ORC, as Hive and Spark write it."""

from collections.abc import Iterator

import pyarrow as pa
from pyarrow import orc

from batchcli.core.errors import InputError
from batchcli.core.messages import reason
from batchcli.formats.typed.batched import BatchedReader


class OrcFile(BatchedReader):
    title, batch_word = "ORC", "stripes"

    def outline(self, source: pa.NativeFile) -> tuple[pa.Schema, int]:
        file = orc.ORCFile(source)
        return file.schema, file.nstripes

    def decode(self, source: pa.NativeFile, first: int) -> Iterator[pa.RecordBatch]:
        try:
            yield from map(orc.ORCFile(source).read_stripe, range(first, self.batch_count))
        except pa.ArrowInvalid as error:
            if "out of range" not in str(error):
                raise
            way_out = "Arrow reads ORC's times only from 1677 to 2262, so save the table as Parquet"
            raise InputError(f"{self.name}: {reason(error)}", way_out) from error
