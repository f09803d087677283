"""The Output options."""

from dataclasses import dataclass

from batchcli.core.errors import OptionError
from batchcli.core.messages import quoted
from batchcli.core.options import check_choice, check_range, check_text, items, settle_folder

DTYPES = (
    "float16",
    "float32",
    "float64",
    *(f"{it}{bits}" for it in ("int", "uint") for bits in (8, 16, 32, 64)),
)
ORIENTS = ("values", "records", "columns")
NON_FINITE = ("null", "string", "error")

_TEXT_CODECS = ("none", "gzip", "zstd", "bz2", "xz")
# The codecs of each shard format, its default first.
CODECS = {
    "csv": _TEXT_CODECS,
    "tsv": _TEXT_CODECS,
    "parquet": ("snappy", "none", "gzip", "zstd", "lz4", "brotli"),
    "jsonl": _TEXT_CODECS,
    "arrow": ("none", "zstd", "lz4"),
    "npz": ("none", "deflate"),
}
FORMATS = tuple(CODECS)
COMPRESSIONS = tuple(dict.fromkeys(codec for codecs in CODECS.values() for codec in codecs))


@dataclass(frozen=True)
class OutputOptions:
    """Where the batches go, and in what form."""

    output: str | None = None
    format: str | None = None
    compression: str | None = None
    batches_per_shard: int = 1
    orient: str = "values"
    index_column: str | None = None
    dtype: tuple[str, ...] = ()
    encode_labels: bool = False
    pad: tuple[str, ...] = ()
    non_finite: str = "null"
    escape_formulas: bool = False

    def __post_init__(self) -> None:
        check_text(self)
        check_choice("--format", self.format, FORMATS)
        check_choice("--compression", self.compression, COMPRESSIONS)
        check_choice("--orient", self.orient, ORIENTS)
        check_choice("--non-finite", self.non_finite, NON_FINITE)
        self.dtypes()
        check_range("--batches-per-shard", self.batches_per_shard, 1)
        if self.output in ("", "-"):
            raise OptionError("--output needs a folder; leave it out to stream JSON lines to stdout")
        settle_folder(self, "output")
        if self.index_column is not None and not (self.index_column and self.index_column.isprintable()):
            raise OptionError(f"--index-column needs a name, not {quoted(self.index_column)}")
        if self.output is None and self.format not in (None, "jsonl"):
            raise OptionError(f"--format {self.format} needs -o DIR: stdout carries only JSON lines")
        if self.output is not None and self.format is not None:
            check_choice(f"--compression for {self.format} shards", self.compression, CODECS[self.format])

    def dtypes(self) -> tuple[str | None, list[tuple[str, str]]]:
        """The type for all features, and those for single columns."""
        entries = [
            (column, name.strip().lower())
            for column, _, name in (it.rpartition("=") for it in items(self.dtype))
        ]
        for _, name in entries:
            check_choice("--dtype", name, DTYPES)
        general = [name for column, name in entries if not column]
        if len(general) > 1:
            raise OptionError("--dtype takes one type for all features, and COL=TYPE for single columns")
        return general[0] if general else None, [it for it in entries if it[0]]
