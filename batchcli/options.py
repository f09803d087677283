"""The four groups of options, with their defaults and rules. `--help` loads this, so no NumPy here."""

import codecs
from collections.abc import Collection
from dataclasses import dataclass, fields

from batchcli.errors import OptionError
from batchcli.report import quoted

INPUT_FORMATS = ("csv", "tsv", "parquet", "jsonl", "json", "arrow", "npy", "npz", "xlsx")
QUOTINGS = ("standard", "none")
DECIMAL_MARKS = (".", ",")
# A space stands for any run of spaces and tabs.
DELIMITER_NAMES = {
    "tab": "\t",
    "\\t": "\t",
    "space": " ",
    "whitespace": " ",
    "comma": ",",
    "semicolon": ";",
    "pipe": "|",
}
COLUMN_TYPES = ("text", "int", "float", "bool", "date", "timestamp", "timestamptz")
_TYPE_ALIASES = {
    **dict.fromkeys(["str", "string"], "text"),
    **dict.fromkeys(["integer", "int64"], "int"),
    **dict.fromkeys(["float64", "double"], "float"),
    "boolean": "bool",
    "datetime": "timestamp",
}
SAMPLERS = ("sequential", "random")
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

_LARGEST_COUNT = 2**63 - 1


def _check_range(flag: str, value: int | None, least: int, most: int = _LARGEST_COUNT) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int):
        raise OptionError(f"{flag} must be a whole number, not {quoted(value)}")
    if value < least:
        raise OptionError(f"{flag} must be at least {least}, not {value}")
    if value > most:
        raise OptionError(f"{flag} must be at most {most}, not {value}")


def _check_text(options: object) -> None:
    """Options also come from manifests, where a name may have been replaced by anything."""
    for field in fields(options):  # type: ignore[arg-type]
        value = getattr(options, field.name)
        texts = (
            value
            if field.type == tuple[str, ...]
            else [value]
            if field.type == str | None and value is not None
            else ()
        )
        if not isinstance(texts, tuple | list) or not all(isinstance(it, str) for it in texts):
            raise OptionError(f"--{field.name.replace('_', '-')} takes text, not {quoted(value)}")


def _check_choice(flag: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise OptionError(f"{flag} must be one of {', '.join(choices)}, not {quoted(value)}")


@dataclass(frozen=True)
class InputOptions:
    """What to read, and which columns to use."""

    inputs: tuple[str, ...]
    label: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    labels_file: str | None = None
    on: str | None = None
    input_format: str | None = None
    delimiter: str | None = None
    encoding: str | None = None
    header: bool | None = None
    names: tuple[str, ...] = ()
    skip_rows: int | None = None
    quoting: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    types: tuple[str, ...] = ()
    na_values: tuple[str, ...] = ()
    trim: bool | None = None
    rejects: str | None = None

    def __post_init__(self) -> None:
        _check_text(self)
        if not self.inputs:
            raise OptionError("give an input: a file, a folder, a glob, or - for standard input")
        if [*self.inputs, self.labels_file].count("-") > 1:
            raise OptionError("standard input (-) can be read only once")
        if self.on is not None and self.labels_file is None:
            raise OptionError("--on needs --labels-file: it names the key by which the two are matched")
        if self.rejects in ("", "-"):
            raise OptionError("--rejects needs a file: stdout carries only batches")
        _check_choice("--input-format", self.input_format, INPUT_FORMATS)
        _check_choice("--quoting", self.quoting, QUOTINGS)
        _check_range("--skip-rows", self.skip_rows, 0)
        if self.decimal not in (None, *DECIMAL_MARKS):
            raise OptionError(f"--decimal must be '.' or ',', not {quoted(self.decimal)}")
        mark = self.delimiter_character
        if mark is not None and not (len(mark) == 1 and mark.isascii() and mark not in '"\r\n\0'):
            raise OptionError(f"--delimiter must be tab, space or one ASCII character, not {quoted(mark)}")
        try:
            b"\0\0\0\0".decode(self.encoding or "utf-8", "ignore")
            codecs.getincrementaldecoder(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise OptionError(f"--encoding: {quoted(self.encoding)} is not a known text encoding") from None
        self.column_types()

    @property
    def delimiter_character(self) -> str | None:
        if self.delimiter is None:
            return {"tsv": "\t"}.get(self.input_format or "")
        return DELIMITER_NAMES.get(self.delimiter.lower(), self.delimiter)

    def column_types(self) -> list[tuple[str, str]]:
        """Each column that `types` mentions, as it was typed, with one of COLUMN_TYPES."""
        pairs = []
        for entries in self.types:
            # A column's name may hold a comma.
            for entry in entries.split(",") if entries.count("=") > 1 else [entries]:
                column, equals, name = entry.rpartition("=")
                if not equals:
                    raise OptionError(f"--types takes COL=TYPE, not {quoted(entry)}")
                name = _TYPE_ALIASES.get(name.strip().lower(), name.strip().lower())
                _check_choice("a type in --types", name, COLUMN_TYPES)
                pairs.append((column, name))
        return pairs


def items(lists: tuple[str, ...]) -> list[str]:
    """The entries of a flag that is comma-separated or repeated."""
    return [item for entries in lists for item in entries.split(",")]


@dataclass(frozen=True)
class OrderOptions:
    """Which rows go into which batch."""

    batch_size: int = 32
    shuffle: bool = False
    seed: int | None = None
    drop_last: bool = False
    sampler: str | None = None
    epochs: int | None = None

    def __post_init__(self) -> None:
        _check_range("--batch-size", self.batch_size, 1)
        _check_range("--seed", self.seed, 0, 2**64 - 1)
        _check_range("--epochs", self.epochs, 1)
        _check_choice("--sampler", self.sampler, SAMPLERS)
        if self.shuffle and self.sampler == "sequential":
            raise OptionError("--shuffle conflicts with --sampler sequential; leave one out")

    @property
    def is_random(self) -> bool:
        return self.shuffle or self.sampler == "random"


@dataclass(frozen=True)
class OutputOptions:
    """Where the batches go, and in what form."""

    output: str | None = None
    format: str | None = None
    compression: str | None = None
    batches_per_shard: int = 1
    orient: str = "values"
    index_column: str | None = None
    non_finite: str = "null"
    escape_formulas: bool = False

    def __post_init__(self) -> None:
        _check_text(self)
        _check_choice("--format", self.format, FORMATS)
        _check_choice("--compression", self.compression, COMPRESSIONS)
        _check_choice("--orient", self.orient, ORIENTS)
        _check_choice("--non-finite", self.non_finite, NON_FINITE)
        _check_range("--batches-per-shard", self.batches_per_shard, 1)
        if self.output in ("", "-"):
            raise OptionError("--output needs a folder; leave it out to stream JSON lines to stdout")
        if self.index_column is not None and not (self.index_column and self.index_column.isprintable()):
            raise OptionError(f"--index-column needs a name, not {quoted(self.index_column)}")
        if self.output is None and self.format not in (None, "jsonl"):
            raise OptionError(f"--format {self.format} needs -o DIR: stdout carries only JSON lines")
        if self.output is not None and self.format is not None:
            _check_choice(f"--compression for {self.format} shards", self.compression, CODECS[self.format])


@dataclass(frozen=True)
class RunOptions:
    """How the work is done. Nothing here changes a byte of the output."""

    num_workers: int | None = None
    overwrite: bool = False
    dry_run: bool = False
    quiet: bool = False
    progress: bool | None = None

    def __post_init__(self) -> None:
        # As in PyTorch, 0 means that the main thread does the work.
        _check_range("--num-workers", self.num_workers, 0, 1024)
