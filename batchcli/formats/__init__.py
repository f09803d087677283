"""The file formats: how each is recognised, read, written, and read back from shards.

A format is a module of this package, and an entry in `FORMATS`. Other code asks a `Format` what it can do, and never
tests its name.
"""

import re
from collections.abc import Callable, Collection
from typing import Any, Literal

from batchcli.core.options import load_reference
from batchcli.core.record import record


@record
class Format:
    """What batchcli knows about a file format before it imports that format's code."""

    name: str  # as --input-format and --format take it

    # The format's code. Each is `module:name` within this package, and is imported only when it is used.
    reader: str | None = None  # makes a `Reader`
    file_run: str | None = None  # a `FileRun`, if small files that are alike can share a reader
    stream_parser: str | None = None  # a `StreamParser`, if --stream can follow the format line by line
    encoder: str | None = None  # a `ShardEncoder`, if the format can be written
    decoder: str | None = None  # a `ShardDecoder`, which reads back what the encoder wrote

    # How a file of this format is recognised.
    suffixes: tuple[str, ...] = ()  # the first is given to the files that batchcli names
    vague_suffix: str | None = (
        None  # a suffix that files of other formats have too, so it identifies no input
    )
    magic: bytes | None = None  # a regular expression for the file's first bytes
    matches_zip: Callable[[list[str], str], bool] | None = None  # given a zip archive's members and its path
    may_be_text: bool = False  # whether a file with its suffix but without its magic is read as text

    # The options that the format has a use for, among those that only some formats have a use for.
    heeds: Collection[str] = ()
    codecs: tuple[str, ...] = ()  # the choices of --compression, the default first

    # What matters when it is read.
    is_text: bool = False  # whether its reader gets an `EncodedText`. Any other gets an `Origin` to seek in
    delimiter: str = ""  # between the cells of delimited text
    is_table_folder: bool = False  # whether a table is a folder, whose log lists data files in another format
    joins_small_files: bool = False  # whether small files can be joined end to end and scanned as one
    is_sparse: bool = False  # whether a numbered column that a file never mentions is 0 in every row
    has_passages: bool = False  # whether a row may be a passage of a longer text, and knows its neighbours
    can_be_verbatim: bool = False  # whether a record makes sense alone, so that --verbatim can copy it

    # What matters when it is written.
    is_only_copied: bool = False  # whether a file can be written only from records of its own format
    has_json_records: bool = False  # whether each line is a JSON object, so no columns are fixed in advance
    is_one_text_column: bool = False  # whether a file holds one column of text and nothing else
    is_one_array: bool = False  # whether a file is written whole, and all its lists have one width
    is_token_file: bool = False  # whether a file holds the rows' token ids end to end, and nothing else
    companion_suffix: str | None = (
        None  # of a second file, such as an index, that is written beside each file
    )
    holds_bytes: bool = False  # whether the output has a row's files themselves, and not just their paths
    has_samples: bool = False  # whether a row is a WebDataset sample, whose label is always a code
    is_folder: bool = False  # whether the input or the output is a folder of files
    is_read_by_spark: bool = False  # Spark refuses timestamps in nanoseconds
    keeps_partition_columns: bool = False  # in its shards, since no reader takes them from folder names

    @property
    def is_line_by_line(self) -> bool:
        """Whether --stream can read the format as its lines arrive."""
        return self.stream_parser is not None

    @property
    def extension(self) -> str:
        """The suffix of the files that batchcli names."""
        return self.suffixes[0] if self.suffixes else self.vague_suffix or ""

    def load(self, role: Literal["reader", "file_run", "stream_parser", "encoder", "decoder"]) -> Any:
        """Import and return the class or function that one of these fields names."""
        return load_reference(__name__, getattr(self, role))


def _is_npz(members: list[str], path: str) -> bool:
    """Whether a zip archive is an npz file. A .zip with only one array in it is a compressed .npy."""
    least_count = 2 if path.endswith(".zip") else 1
    return len(members) >= least_count and all(member.endswith(".npy") for member in members)


def _is_workbook(members: list[str], path: str) -> bool:
    """Whether a zip archive is a workbook. Writers differ in the case, slashes and place of its main part."""
    names = [member.lower().replace("\\", "/") for member in members]
    is_office_file = "_rels/.rels" in names
    if is_office_file and path.lower().endswith((".xlsx", ".xlsm")):
        return True
    main_part = r"(?:.*/)?workbook\w*\.(?:xml|bin)" if is_office_file else r"xl/workbook\.\w+"
    return any(re.fullmatch(main_part, name) for name in names)


_TEXT_CODECS = ("none", "gzip", "zstd", "bz2", "xz")
_SHEET_OPTIONS = ("header", "names", "skip_rows", "comment")
_LINE_OPTIONS = ("encoding", "skip_rows", "comment")
_DELIMITED: dict[str, Any] = {
    "reader": "delimited.reader:DelimitedFile",
    "stream_parser": "delimited.stream:DelimitedStreamParser",
    "encoder": "delimited.shards:DelimitedEncoder",
    "decoder": "delimited.decoder:DelimitedDecoder",
    "heeds": (
        *_SHEET_OPTIONS,
        "delimiter",
        "quoting",
        "encoding",
        "index_column",
        "non_finite",
        "escape_formulas",
    ),
    "codecs": _TEXT_CODECS,
    "is_text": True,
}

_RUNNING_TEXT = "lines.passages:RunningText"
_TOKEN_FILE: dict[str, Any] = {"reader": "token_files:TokenFile", "codecs": ("none",), "is_token_file": True}

_ALL_FORMATS = [
    Format("csv", suffixes=(".csv",), delimiter=",", joins_small_files=True, **_DELIMITED),
    Format("tsv", suffixes=(".tsv", ".tab"), delimiter="\t", **_DELIMITED),
    Format(
        "parquet",
        reader="parquet:ParquetFile",
        file_run="small_parquet:SmallParquetFiles",
        encoder="parquet:ParquetEncoder",
        decoder="parquet:ParquetDecoder",
        suffixes=(".parquet", ".pq", ".parq"),
        magic=rb"PAR1[\x15\x19]",
        heeds=("index_column",),
        codecs=("snappy", "none", "gzip", "zstd", "lz4", "brotli"),
        holds_bytes=True,
        is_read_by_spark=True,
    ),
    Format(
        "jsonl",
        reader="json.reader:JsonFile",
        stream_parser="json.stream:JsonStreamParser",
        encoder="json.shards:JsonlEncoder",
        decoder="json.shards:JsonlDecoder",
        suffixes=(".jsonl", ".ndjson"),
        heeds=("encoding", "index_column", "non_finite"),
        codecs=_TEXT_CODECS,
        is_text=True,
        joins_small_files=True,
        can_be_verbatim=True,
        has_json_records=True,
    ),
    Format(
        "json",
        reader="json.reader:JsonFile",
        vague_suffix=".json",
        heeds=("encoding", "records"),
        is_text=True,
    ),
    Format(
        "lines",
        reader="lines.plain:PlainText",
        stream_parser="lines.plain:LinesStreamParser",
        encoder="lines.plain:LinesEncoder",
        decoder="lines.plain:LinesDecoder",
        vague_suffix=".txt",
        heeds=_LINE_OPTIONS,
        codecs=_TEXT_CODECS,
        is_text=True,
        can_be_verbatim=True,
        is_one_text_column=True,
        keeps_partition_columns=True,
    ),
    Format("passages", reader=_RUNNING_TEXT, heeds=("encoding",), is_text=True, has_passages=True),
    Format(
        "libsvm",
        reader="lines.libsvm:LibsvmFile",
        encoder="text.shards:VerbatimEncoder",
        suffixes=(".libsvm", ".svm", ".svmlight"),
        heeds=_LINE_OPTIONS,
        codecs=_TEXT_CODECS,
        is_text=True,
        is_sparse=True,
        can_be_verbatim=True,
        is_only_copied=True,
    ),
    Format("fasttext", reader="lines.fasttext:FastTextFile", heeds=_LINE_OPTIONS, is_text=True),
    Format("arff", reader="lines.arff:ArffFile", suffixes=(".arff",), heeds=_LINE_OPTIONS, is_text=True),
    Format(
        "arrow",
        reader="arrow:open_arrow",
        encoder="arrow:ArrowEncoder",
        decoder="arrow:ArrowDecoder",
        suffixes=(".arrow", ".feather", ".arrows", ".ipc"),
        magic=rb"ARROW1\0\0|FEA1\0|\xff\xff\xff\xff",
        heeds=("index_column",),
        codecs=("none", "zstd", "lz4"),
        holds_bytes=True,
    ),
    Format(
        "tar",
        reader="tar:TarFile",
        encoder="tar:TarEncoder",
        decoder="tar:TarDecoder",
        suffixes=(".tar",),
        magic=rb"(?s).{257}ustar[\0 ]",
        heeds=("index_column", "non_finite"),
        codecs=("none",),
        holds_bytes=True,
        has_samples=True,
        keeps_partition_columns=True,
    ),
    Format(
        "files",
        reader=_RUNNING_TEXT,
        encoder="copies:CopyEncoder",
        heeds=("index_column", "non_finite", "encoding", "delimiter", "link"),
        codecs=("none",),
        holds_bytes=True,
        is_folder=True,
    ),
    Format("orc", reader="orc:OrcFile", suffixes=(".orc",), magic=rb"(?s)ORC.{0,12}[\0\x08]"),
    Format("delta", is_table_folder=True),
    Format("npy", reader="npy:open_npy", suffixes=(".npy",), magic=rb"\x93NUMPY", heeds=("names",)),
    Format(
        "npz",
        reader="npz:open_npz",
        encoder="npz:NpzEncoder",
        decoder="npz:NpzDecoder",
        suffixes=(".npz",),
        matches_zip=_is_npz,
        heeds=("sheet",),
        codecs=("none", "deflate"),
        is_one_array=True,
        keeps_partition_columns=True,
    ),
    Format("bin", suffixes=(".bin",), encoder="token_files:BinEncoder", **_TOKEN_FILE),
    Format("megatron", encoder="token_files:MegatronEncoder", companion_suffix=".idx", **_TOKEN_FILE),
    Format("uint16", **_TOKEN_FILE),
    Format("uint32", **_TOKEN_FILE),
    Format(
        "xlsx",
        reader="excel:Workbook",
        suffixes=(".xlsx", ".xlsm", ".xls"),
        magic=rb"\xd0\xcf\x11\xe0",
        matches_zip=_is_workbook,
        may_be_text=True,
        heeds=(*_SHEET_OPTIONS, "sheet"),
    ),
]

FORMATS = {format.name: format for format in _ALL_FORMATS}
FORMAT_OF_SUFFIX = {suffix: format for format in _ALL_FORMATS for suffix in format.suffixes}
# For text that shows no other format, and for output where the input's format can't be written or the inputs differ.
DEFAULT_FORMAT = FORMATS["csv"]
# For the output of a folder of files, if no format is named.
DEFAULT_FORMAT_FOR_FILES = FORMATS["parquet"]
FOLDER_FORMAT = FORMATS["files"]
SPARSE_FORMAT = FORMATS["libsvm"]
