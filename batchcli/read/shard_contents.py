"""A shard's rows as they are stored, for counting and comparing them."""

import io
import lzma
import zipfile
import zlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchcli import text
from batchcli.errors import InputError
from batchcli.manifest import Manifest
from batchcli.read.arrow_types import recast, working_type
from batchcli.read.compression import decompressed
from batchcli.read.dialect import Dialect
from batchcli.read.records import read_records

# What the libraries raise on bytes that are not what they should be.
UNREADABLE = (
    *(OSError, ValueError, KeyError, EOFError, InputError),
    *(pa.ArrowException, lzma.LZMAError, zipfile.BadZipFile, zlib.error),
)
_DIALECTS = {"csv": Dialect(","), "tsv": Dialect("\t"), "jsonl": Dialect(quoting=False)}


@dataclass(frozen=True)
class ShardContents:
    heading: object  # whatever names and types the columns
    rows: pa.Array


def shard_contents(data: bytes, manifest: Manifest) -> ShardContents:
    format = manifest.options["format"]
    if format in _DIALECTS:
        plain = decompressed(data, manifest.options["compression"])
        blocks = read_records(io.BytesIO(plain), "the shard", _DIALECTS[format], len(plain) + 1)
        records = pa.concat_arrays([pa.array([], text.TEXT), *(it.text for it in blocks)]).view(
            pa.large_binary()
        )
        header_lines = int(format != "jsonl")
        return ShardContents(records[:header_lines].to_pylist(), records[header_lines:])
    if format == "npz":
        return _npz_contents(data)
    if format == "parquet":
        table = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read(use_threads=False)
    else:
        table = pa.ipc.open_file(pa.BufferReader(data)).read_all()
    batches = [it.to_struct_array() for it in table.to_batches()]
    working = working_type(pa.struct(table.schema))
    return ShardContents(
        table.schema, pa.concat_arrays([pa.nulls(0, working), *(recast(it, working) for it in batches)])
    )


def _npz_contents(data: bytes) -> ShardContents:
    with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as archive:
        arrays = {name: archive[name] for name in archive}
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
