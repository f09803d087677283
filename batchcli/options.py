"""The four groups of options, with their defaults and rules. `--help` loads this, so no NumPy here."""

from collections.abc import Collection
from dataclasses import dataclass

from batchcli.errors import OptionError
from batchcli.report import quoted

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

    def __post_init__(self) -> None:
        if len(self.inputs) != 1:
            raise OptionError("give one input: a file, or - for standard input")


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
        _check_choice("--format", self.format, FORMATS)
        _check_choice("--compression", self.compression, COMPRESSIONS)
        _check_choice("--orient", self.orient, ORIENTS)
        _check_choice("--non-finite", self.non_finite, NON_FINITE)
        _check_range("--batches-per-shard", self.batches_per_shard, 1)
        if self.output in ("", "-"):
            raise OptionError("--output needs a folder; leave it out to stream JSON lines to stdout")
        if self.index_column == "":
            raise OptionError("--index-column needs a name")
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
