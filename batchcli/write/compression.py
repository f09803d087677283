"""Compresses text shards. No codec here writes a time or a host into its output."""

import bz2
import lzma

import pyarrow as pa

from batchcli.write.layout import Payload

# The defaults of the gzip and zstd commands.
_LEVELS = {"gzip": 6, "zstd": 3}


def compressed(payload: Payload, codec: str) -> Payload:
    if codec == "none":
        return payload
    data = b"".join(payload)
    if codec in _LEVELS:
        return [pa.Codec(codec, _LEVELS[codec]).compress(data, asbytes=True)]
    return [bz2.compress(data) if codec == "bz2" else lzma.compress(data)]
