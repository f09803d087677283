"""A quick guess at an input's column names, for completion. It reads only the head, and never fails."""

import csv
import importlib
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from batchcli.core.options import split_commas
from batchcli.formats.input_options import DELIMITER_NAMES

_HEAD_BYTES = 1 << 18
# The manifest's own module loads Arrow.
_MANIFEST_NAME = ".manifest.json"
_CODEC_OF_MAGIC = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}
# A split, an epoch and a rank may each be a folder below the manifest.
_DEEPEST_BELOW_MANIFEST = 3


def guess_column_names(path: str, options: Mapping[str, Any]) -> list[str]:
    """Return the names in a file or a shard folder, given the `options` typed so far. No pipe or URL is opened."""
    path = os.path.expanduser(path)
    try:
        if os.path.isdir(path):
            manifest = _find_manifest(path)
            names = _read_manifest_names(manifest) if manifest else []
        else:
            names = _read_file_names(path, options) if os.path.isfile(path) else []
    # Whatever is wrong with the input, a Tab is not the time to say so.
    except Exception:
        return []
    return [name for name in names if isinstance(name, str) and name.strip()]


def _find_manifest(folder: str) -> str | None:
    for depth in range(_DEEPEST_BELOW_MANIFEST + 1):
        path = os.path.join(folder, *[os.pardir] * depth, _MANIFEST_NAME)
        if os.path.isfile(path):
            return path
    return None


def _read_manifest_names(path: str) -> list[str]:
    """Read only the manifest's start. It has a line for each column before its shards, which may be very many."""
    with open(path, encoding="utf-8") as file:
        head = file.read(4 * _HEAD_BYTES)
    quoted_names = re.findall(r'^ +\{"name": ("(?:[^"\\]|\\.)*"), "type"', head, re.MULTILINE)
    return [json.loads(name) for name in quoted_names]


def _read_file_names(path: str, options: Mapping[str, Any]) -> list[str]:
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith((b"PAR1", b"ARROW1")):
        return _read_schema_names(path, is_parquet=head.startswith(b"PAR1"))
    if options.get("names"):
        return split_commas(options["names"])
    if codec := next((codec for magic, codec in _CODEC_OF_MAGIC.items() if head.startswith(magic)), None):
        with importlib.import_module(codec).open(path) as file:
            head = file.read(_HEAD_BYTES)
    return _parse_first_record(head, options)


def _parse_first_record(head: bytes, options: Mapping[str, Any]) -> list[str]:
    """Return the keys of the first JSON object, or the cells of the first row of delimited text."""
    encoding = options.get("encoding") or ("utf-16" if head[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8")
    lines = re.split("\r\n?|\n", head.decode(encoding, "replace").removeprefix("\ufeff"))
    lines = [
        line for line in lines[options.get("skip_rows") or 0 :] if line.strip() and not line.startswith("#")
    ]
    if re.match(r"\s*[\[{]", lines[0]):
        first_object, _ = json.JSONDecoder().raw_decode("\n".join(lines).lstrip("[ \t\n"))
        return list(first_object)
    is_binary = "\0" in lines[0] or "\ufffd" in lines[0]
    if is_binary or options.get("header") is False:
        return []
    delimiter = options.get("delimiter") or max(",\t;|", key=lines[0].count)
    rows = csv.reader(lines, delimiter=DELIMITER_NAMES.get(delimiter, delimiter), skipinitialspace=True)
    return [cell.strip() for cell in next(rows)]


def _read_schema_names(path: str, is_parquet: bool) -> list[str]:
    import pyarrow as pa

    with pa.OSFile(os.fsencode(path)) as file:
        if not is_parquet:
            return list(pa.ipc.open_file(file).schema.names)
        import pyarrow.parquet as pq

        return list(pq.ParquetFile(file).schema_arrow.names)
