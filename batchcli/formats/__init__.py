"""File formats: how each is recognised, read, written as shards and read back.

A format is a module of this package, and a line in `FORMATS`.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

from batchcli.core.options import load_reference
from batchcli.core.record import record


@record
class Format:
    name: str
    suffixes: str
    # Each is `module:name`. See `Reader`, `ShardEncoder` and `ShardDecoder`.
    reader: str
    encoder: str | None = None
    decoder: str | None = None
    codecs: tuple[str, ...] = ()  # of its shards, the default first
    heeds: Collection[str] = ()  # of the options that only some formats have a use for
    magic: bytes | None = None  # a pattern for its first bytes
    in_zip: Callable[[list[str], str], bool] | None = None  # knows a zip archive by its members and its path
    is_text: bool = False  # its reader gets decoded text, to be read in order. Others get a file to seek in
    is_line_by_line: bool = False  # so --stream can follow it
    is_one_array: bool = False  # a file is written whole, and all its lists have one width
    is_read_by_spark: bool = False  # which refuses timestamps in nanoseconds
    has_json_records: bool = False  # a line is a JSON object, so a file needs no columns fixed in advance
    keeps_partition_columns: bool = False  # in its shards, since no reader takes them from folder names
    is_sparse: bool = False  # a numbered column that a file never mentions is 0 in every row
    may_be_text: bool = False  # whatever its suffix says

    def load(self, role: str) -> Any:
        return load_reference(__name__, getattr(self, role))


_TEXT_CODECS = ("none", "gzip", "zstd", "bz2", "xz")
_SHEET = ("header", "names", "skip_rows", "comment")
_LINES = ("encoding", "skip_rows", "comment")
_DELIMITED: dict[str, Any] = {
    "reader": "delimited.reader:DelimitedFile",
    "encoder": "delimited.shards:DelimitedEncoder",
    "decoder": "delimited.decoder:DelimitedDecoder",
    "codecs": _TEXT_CODECS,
    "heeds": (*_SHEET, "delimiter", "quoting", "encoding", "index_column", "non_finite", "escape_formulas"),
    "is_text": True,
    "is_line_by_line": True,
}


def _is_npz(members: list[str], path: str) -> bool:
    """One array in a .zip is a compressed .npy."""
    return all(it.endswith(".npy") for it in members) and len(members) > int(path.endswith(".zip"))


def _is_workbook(members: list[str], path: str) -> bool:
    """Writers differ in the order of a workbook's members, and in the case, slashes and place of its main part."""
    names = [member.lower().replace("\\", "/") for member in members]
    is_office_file = "_rels/.rels" in names
    if is_office_file and path.lower().endswith((".xlsx", ".xlsm")):
        return True
    main_part = r"(?:.*/)?workbook\w*\.(?:xml|bin)" if is_office_file else r"xl/workbook\.\w+"
    return any(re.fullmatch(main_part, name) for name in names)


# fmt: off
FORMATS = {it.name: it for it in (
    Format("csv", ".csv", **_DELIMITED),
    Format("tsv", ".tsv .tab", **_DELIMITED),
    Format("parquet", ".parquet .pq .parq", "parquet:ParquetFile", "parquet:ParquetEncoder", "parquet:ParquetDecoder",
           ("snappy", "none", "gzip", "zstd", "lz4", "brotli"), ["index_column"], rb"PAR1[\x15\x19]",
           is_read_by_spark=True),
    Format("jsonl", ".jsonl .ndjson", "json.reader:JsonFile", "json.shards:JsonlEncoder", "json.decoder:JsonlDecoder",
           _TEXT_CODECS, ["encoding", "index_column", "non_finite"], is_text=True, is_line_by_line=True,
           has_json_records=True),
    # Its suffix says too little: folders hold other JSON than tables.
    Format("json", "", "json.reader:JsonFile", heeds=["encoding", "records"], is_text=True),
    Format("lines", "", "lines.plain:PlainText", "lines.shards:LinesEncoder", "lines.shards:LinesDecoder",
           _TEXT_CODECS, heeds=_LINES, is_text=True, is_line_by_line=True, keeps_partition_columns=True),
    Format("libsvm", ".libsvm .svm .svmlight", "lines.libsvm:LibsvmFile", heeds=_LINES, is_text=True,
           is_sparse=True),
    Format("fasttext", "", "lines.fasttext:FastTextFile", heeds=_LINES, is_text=True),
    Format("arff", ".arff", "lines.arff:ArffFile", heeds=_LINES, is_text=True),
    Format("arrow", ".arrow .feather .arrows .ipc", "arrow:open_arrow", "arrow:ArrowEncoder", "arrow:ArrowDecoder",
           ("none", "zstd", "lz4"), ["index_column"], rb"ARROW1\0\0|FEA1\0|\xff\xff\xff\xff"),
    Format("orc", ".orc", "orc:OrcFile", magic=rb"(?s)ORC.{0,12}[\0\x08]"),
    # A folder, whose log picks its Parquet files.
    Format("delta", "", ""),
    Format("npy", ".npy", "npy:open_npy", heeds=["names"], magic=rb"\x93NUMPY"),
    Format("npz", ".npz", "npz:open_npz", "npz:NpzEncoder", "npz:NpzDecoder", ("none", "deflate"), ["sheet"],
           in_zip=_is_npz, is_one_array=True, keeps_partition_columns=True),
    Format("xlsx", ".xlsx .xlsm .xls", "excel:Workbook", heeds=(*_SHEET, "sheet"), magic=rb"\xd0\xcf\x11\xe0",
           in_zip=_is_workbook, may_be_text=True),
)}
# fmt: on

FORMAT_OF_SUFFIX = {suffix: it for it in FORMATS.values() for suffix in it.suffixes.split()}
