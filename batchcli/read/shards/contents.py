"""A shard's rows as they are stored, for counting and comparing them."""

import io
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchcli import text
from batchcli.errors import InputError
from batchcli.manifest import Manifest
from batchcli.read.arrow_types import recast, working_type
from batchcli.read.compression import DAMAGE, decompressed
from batchcli.read.delimited.chunker import read_records
from batchcli.read.delimited.dialect import LINES, Dialect
from batchcli.read.typed.numpy_files import read_npz

# What the libraries raise on bytes that are not what they should be.
UNREADABLE = (*DAMAGE, ValueError, KeyError, InputError, pa.ArrowException)
DIALECTS = {"csv": Dialect(","), "tsv": Dialect("\t"), "jsonl": LINES}


@dataclass(frozen=True)
class ShardContents:
    heading: object  # whatever names and types the columns
    rows: pa.Array


def shard_contents(data: bytes, manifest: Manifest) -> ShardContents:
    format = manifest.options["format"]
    if format in DIALECTS:
        plain = decompressed(data, manifest.options["compression"], "the shard")
        blocks = read_records(io.BytesIO(plain), "the shard", DIALECTS[format], len(plain) + 1)
        records = pa.concat_arrays([pa.array([], text.TEXT), *(it.text for it in blocks)]).view(
            pa.large_binary()
        )
        header_lines = int(format != "jsonl")
        return ShardContents(records[:header_lines].to_pylist(), records[header_lines:])
    if format == "npz":
        return _npz_contents(data)
    table = shard_table(data, format)
    batches = [it.to_struct_array() for it in table.to_batches()]
    working = working_type(pa.struct(table.schema))
    return ShardContents(
        table.schema, pa.concat_arrays([pa.nulls(0, working), *(recast(it, working) for it in batches)])
    )


def shard_table(data: bytes, format: str) -> pa.Table:
    if format == "parquet":
        return pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read(use_threads=False)
    table = pa.ipc.open_file(pa.BufferReader(data)).read_all()
    table.validate(full=True)
    return table


def _npz_contents(data: bytes) -> ShardContents:
    arrays = read_npz(io.BytesIO(data), "the shard")
    count = len(arrays["indices"])
    heading = arrays.pop("columns").tolist(), [(name, it.dtype, it.shape) for name, it in arrays.items()]
    raw = np.hstack(
        [
            np.ascontiguousarray(it).view(np.uint8).reshape(count, it.nbytes // max(count, 1))
            for it in arrays.values()
        ]
    )
    rows = text.from_offsets(raw.ravel(), np.arange(count + 1, dtype=np.int64) * raw.shape[1])
    return ShardContents(heading, rows.view(pa.large_binary()))
