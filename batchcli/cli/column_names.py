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
_CODECS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}


def column_names(path: str, options: Mapping[str, Any]) -> list[str]:
    """`options` are those typed so far. A pipe or a URL is never opened."""
    path = os.path.expanduser(path)
    try:
        if os.path.isdir(path) and (manifest := _manifest_of(path)):
            names = _in_manifest(manifest)
        else:
            names = _in_file(path, options) if os.path.isfile(path) else []
    # Whatever is wrong with the input, a Tab is not the time to say so.
    except Exception:
        return []
    return [it for it in names if isinstance(it, str) and it.strip()]


def _manifest_of(folder: str) -> str | None:
    """The folder may be a split, an epoch or a rank, up to three levels below the manifest."""
    places = (os.path.join(folder, *[os.pardir] * depth, _MANIFEST_NAME) for depth in range(4))
    return next(filter(os.path.isfile, places), None)


def _in_manifest(path: str) -> list[str]:
    """It has one column a line, before the shards, of which there may be very many."""
    with open(path, encoding="utf-8") as file:
        head = file.read(4 * _HEAD_BYTES)
    return [
        json.loads(it) for it in re.findall(r'^ +\{"name": ("(?:[^"\\]|\\.)*"), "type"', head, re.MULTILINE)
    ]


def _in_file(path: str, options: Mapping[str, Any]) -> list[str]:
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith((b"PAR1", b"ARROW1")):
        return _in_schema(path, is_parquet=head.startswith(b"PAR1"))
    if options.get("names"):
        return split_commas(options["names"])
    for codec in (it for magic, it in _CODECS.items() if head.startswith(magic)):
        with importlib.import_module(codec).open(path) as file:
            head = file.read(_HEAD_BYTES)
    encoding = options.get("encoding") or ("utf-16" if head[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8")
    lines = re.split("\r\n?|\n", head.decode(encoding, "replace").removeprefix("\ufeff"))
    lines = [it for it in lines[options.get("skip_rows") or 0 :] if it.strip() and not it.startswith("#")]
    if re.match(r"\s*[\[{]", lines[0]):
        return list(json.JSONDecoder().raw_decode("\n".join(lines).lstrip("[ \t\n"))[0])
    if options.get("header") is False or "\0" in lines[0] or "\ufffd" in lines[0]:
        return []
    delimiter = options.get("delimiter") or max(",\t;|", key=lines[0].count)
    cells = next(
        csv.reader(lines, delimiter=DELIMITER_NAMES.get(delimiter, delimiter), skipinitialspace=True)
    )
    return [it.strip() for it in cells]


def _in_schema(path: str, is_parquet: bool) -> list[str]:
    import pyarrow as pa

    with pa.OSFile(os.fsencode(path)) as file:
        if not is_parquet:
            return list(pa.ipc.open_file(file).schema.names)
        import pyarrow.parquet as pq

        return list(pq.ParquetFile(file).schema_arrow.names)
