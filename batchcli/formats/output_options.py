"""The Output options."""

from dataclasses import dataclass, replace
from typing import Self

from batchcli.core.errors import OptionError
from batchcli.core.messages import flag, quoted
from batchcli.core.notes import Reporter
from batchcli.core.options import Options, Takes, check_choice, items, option, settle_folder
from batchcli.formats import FORMATS

DTYPES = (
    "float16",
    "float32",
    "float64",
    *(f"{it}{bits}" for it in ("int", "uint") for bits in (8, 16, 32, 64)),
)


_SHARD_FORMATS = [name for name, it in FORMATS.items() if it.encoder]
_CODECS = {name: FORMATS[name].codecs for name in _SHARD_FORMATS}
# Of the options that only some outputs heed, those of the JSON lines. Each shard format lists its own.
_FOR_LINES, _FOR_SHARDS = ("orient", "non_finite"), ("compression", "batches_per_shard")


def _codecs_help() -> str:
    alike: dict[tuple[str, ...], list[str]] = {}
    for name, codecs in _CODECS.items():
        alike.setdefault(codecs, []).append(name)
    return " ".join(f"{', '.join(names)}: {', '.join(codecs)}." for codecs, names in alike.items())


@dataclass(frozen=True)
class OutputOptions(Options):
    """Where the batches go, and in what form."""

    heading = "Output options"

    output: str | None = option(
        "DIR",
        "Write numbered shards to this folder or URL. Default: JSON lines on stdout.",
        short="-o",
        is_path=True,
        is_recorded=False,
    )
    format: str | None = option(
        "NAME",
        f"Of the shards: {', '.join(_SHARD_FORMATS)}. Default: the input's, else csv.",
        short="-f",
        choices=_SHARD_FORMATS,
    )
    compression: str | None = option(
        "NAME",
        f"Of the shards, with the default first. {_codecs_help()}",
        choices=list(dict.fromkeys(it for codecs in _CODECS.values() for it in codecs)),
    )
    batches_per_shard: int = option("K", "Batches in one file. Default: 1.", 1, least=1)
    orient: str = option(
        "SHAPE",
        "Features in a JSON line: values (a list a row, the default), records (an object a row) or columns "
        "(a list a column).",
        "values",
        choices=("values", "records", "columns"),
    )
    index_column: str | None = option("NAME", "Add the source row number to shards, as their first column.")
    dtype: tuple[str, ...] = option(
        "TYPE",
        "Cast the numeric features: float32, int16, ... COL=TYPE casts one column, a label too.",
        (),
        takes=Takes.TYPE | Takes.MAPPING,
    )
    encode_labels: bool = option(
        None,
        "Replace labels by 0, 1, 2, ... in sorted order. The mapping goes to stderr and the manifest.",
        False,
        needs_all_rows=True,
    )
    pad: tuple[str, ...] = option(
        "VALUE",
        "Fill lists up to the batch's longest, and add their lengths. COL=VALUE is for one column.",
        (),
        takes=Takes.NUMBER | Takes.BOOLEAN | Takes.MAPPING,
    )
    non_finite: str = option(
        "RULE",
        "NaN and infinities in JSON: null (the default, counted on stderr), string or error.",
        "null",
        choices=("null", "string", "error"),
    )
    escape_formulas: bool = option(
        None, "In csv and tsv shards, put ' before text that a spreadsheet would run.", False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.dtypes()
        if self.output in ("", "-"):
            raise OptionError(
                f"{flag('--output')} needs a folder; leave it out to stream JSON lines to stdout"
            )
        settle_folder(self, "output")
        if self.index_column is not None and not (self.index_column and self.index_column.isprintable()):
            raise OptionError(f"{flag('--index-column')} needs a name, not {quoted(self.index_column)}")
        if self.output is None and self.format not in (None, "jsonl"):
            raise OptionError(
                f"{flag('--format', self.format)} needs {flag('-o DIR')}: stdout carries only JSON lines"
            )
        if self.output is not None and self.format is not None:
            check_choice(
                f"{flag('--compression')} for {self.format} shards",
                self.compression,
                FORMATS[self.format].codecs,
            )

    def dtypes(self) -> tuple[str | None, list[tuple[str, str]]]:
        """The type for all features, and those for single columns."""
        entries = [
            (column, name.strip().lower())
            for column, _, name in (it.rpartition("=") for it in items(self.dtype))
        ]
        for _, name in entries:
            check_choice(flag("--dtype"), name, DTYPES)
        general = [name for column, name in entries if not column]
        if len(general) > 1:
            raise OptionError(
                f"{flag('--dtype')} takes one type for all features, and COL=TYPE for single columns"
            )
        return general[0] if general else None, [it for it in entries if it[0]]

    def settled(self, input_format: str, reporter: Reporter) -> Self:
        """With the format and compression named, and the idle options back at their defaults."""
        optional = {*_FOR_LINES, *_FOR_SHARDS, *(it for own in FORMATS.values() for it in own.heeds)}
        names = [it for it in self.declared() if it in optional]
        if self.output is None:
            return self.without_idle(
                (it for it in names if it not in _FOR_LINES), f"without {flag('-o')}", reporter
            )
        format = FORMATS[self.format or (input_format if input_format in _SHARD_FORMATS else "csv")]
        named = replace(self, format=format.name, compression=self.compression or format.codecs[0])
        idle = (it for it in names if it not in (*_FOR_SHARDS, *format.heeds))
        return named.without_idle(idle, f"on {format.name} shards", reporter)
