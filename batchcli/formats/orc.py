"""Reads ORC, as Hive and Spark write it."""

from collections.abc import Iterator

import pyarrow as pa
from pyarrow import orc

from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.messages import reason
from batchcli.formats.typed.reader import BatchedReader

# Spark stores the types that ORC lacks as counts of microseconds, and names them in this attribute.
_SPARK_TYPE = b"spark.sql.catalyst.type"


class OrcFile(BatchedReader):
    title = "ORC"
    batch_word = "stripes"

    def scan(self, context: Context) -> None:
        """Describe the columns. Timestamps and intervals that Spark stored as integers get their types back."""
        for stored_field in self.schema:
            spark_field = _restore_spark_type(stored_field)
            if spark_field != stored_field:
                # The base class gives a column the type in `logical_fields`, in place of the stored type.
                self.logical_fields[spark_field.name] = spark_field
        super().scan(context)

    def read_schema(self, source: pa.NativeFile) -> tuple[pa.Schema, int]:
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


def _restore_spark_type(field: pa.Field) -> pa.Field:
    """Return the field with the type that it had in Spark, at any depth."""
    type = field.type
    spark_type = (field.metadata or {}).get(_SPARK_TYPE, b"")
    if type == pa.int64() and spark_type == b"timestamp_ntz":
        return pa.field(field.name, pa.timestamp("us"))
    if type == pa.int64() and spark_type.startswith(b"interval "):
        return pa.field(field.name, pa.duration("us"))
    if pa.types.is_struct(type):
        return field.with_type(pa.struct(map(_restore_spark_type, type)))
    if pa.types.is_map(type):
        return field.with_type(
            pa.map_(_restore_spark_type(type.key_field), _restore_spark_type(type.item_field))
        )
    if pa.types.is_list(type):
        return field.with_type(pa.list_(_restore_spark_type(type.value_field)))
    return field
