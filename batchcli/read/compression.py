"""Decompresses inputs and shards."""

import bz2
import gzip
import lzma

import pyarrow as pa


def decompressed(data: bytes, codec: str) -> bytes:
    if codec == "zstd":
        plain: bytes = pa.CompressedInputStream(pa.BufferReader(data), codec).read()
        return plain
    return data if codec == "none" else {"gzip": gzip, "bz2": bz2, "xz": lzma}[codec].decompress(data)
