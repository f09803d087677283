"""A shard's rows as they are stored, for counting and comparing them."""

import io
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchcli.core import text
from batchcli.core.arrow_types import recast, working_type
from batchcli.core.errors import InputError
from batchcli.core.record import record
from batchcli.formats.npy import read_npz
from batchcli.formats.text.chunker import read_records
from batchcli.formats.text.dialect import LINES, Dialect
from batchcli.runtime.storage.compression import DAMAGE, decompressed
from batchcli.shards.manifest import Manifest

# What the libraries raise on bytes that are not what they should be.
UNREADABLE = (*DAMAGE, ValueError, KeyError, InputError, pa.ArrowException)
DIALECTS = {"csv": Dialect(","), "tsv": Dialect("\t"), "jsonl": LINES}


@record
class ShardContents:
    heading: object  # whatever names and types the columns
    rows: pa.Array


def shard_contents(data: bytes, manifest: Manifest) -> ShardContents:
    format = manifest.options["format"]
    if format in DIALECTS:
        plain = decompressed(data, manifest.options["compression"], "the shard")
        records = _records(plain, format, "the shard").view(pa.large_binary())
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


def shard_lines(contents: Sequence[bytes], rows: Sequence[int], manifest: Manifest, name: str) -> pa.Array:
    """The rows of text shards, which should have so many each. Small ones cost little, as all are cut at once."""
    format = manifest.options["format"]
    plain = [decompressed(it, manifest.options["compression"], name) for it in contents]
    records, header_lines = _records(b"".join(plain), format, name), int(format != "jsonl")
    firsts = np.cumsum([0, *(it + header_lines for it in rows)])
    starts = np.cumsum([0, *map(len, plain)])
    if firsts[-1] != len(records) or (text.offsets_of(records)[firsts] != starts).any():
        raise ValueError("they have other rows than it lists")
    if header_lines and len(contents) > 1:
        is_row = np.ones(len(records), np.bool_)
        is_row[firsts[:-1]] = False
        records = records.filter(pa.array(is_row))
    else:
        records = records[header_lines:]
    # As one value, which is checked far faster than many.
    data = text.bytes_of(records)
    text.from_offsets(data, np.array([0, len(data)], np.int64)).validate(full=True)
    return records


def _records(plain: bytes, format: str, name: str) -> pa.Array:
    blocks = read_records(io.BytesIO(plain), name, DIALECTS[format], len(plain))
    return text.combined([it.text for it in blocks] or [pa.array([], text.TEXT)])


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
