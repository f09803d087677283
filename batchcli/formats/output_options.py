"""The Output options."""

import re
from dataclasses import dataclass, replace
from typing import Self

from batchcli.core.errors import OptionError
from batchcli.core.fitted import EarlierFit
from batchcli.core.messages import flag, flag_of, quoted
from batchcli.core.notes import Reporter
from batchcli.core.options import (
    COLUMNS,
    CUTTING,
    FEATURES,
    Options,
    Takes,
    check_choice,
    items,
    option,
    refuse,
    refuse_in_a_stream,
    settle_place,
)
from batchcli.formats import FORMATS
from batchcli.formats.file_names import STDOUT, fields_in, named_by

DTYPES = (
    "float16",
    "float32",
    "float64",
    *(f"{it}{bits}" for it in ("int", "uint") for bits in (8, 16, 32, 64)),
)
STATISTICS = ("mean", "median", "mode")
_FITTING_RULES = {"fill": (), "scale": ("standard", "minmax"), "categories": ("onehot", "codes")}
SHARD_FORMATS = [name for name, it in FORMATS.items() if it.encoder]
_CODECS = {name: FORMATS[name].codecs for name in SHARD_FORMATS}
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

    heading = "Output"

    output_file: str | None = option(
        "PATH",
        "Write the rows to this file, in the format that its name says; - is stdout. With {split}, {batch}, "
        "{partition}, {epoch} or {rank} in it, to one file for each.",
        short="-O",
        is_path=True,
        is_recorded=False,
    )
    output: str | None = option(
        "DIR",
        "Write a folder of numbered shards, with a manifest. Without -O or -o, JSON lines go to stdout.",
        short="-o",
        is_path=True,
        is_recorded=False,
    )
    format: str | None = option(
        "NAME",
        f"{', '.join(SHARD_FORMATS)}. Default: by the name, else the input's, else csv. Alone, it puts the rows "
        "on stdout.",
        short="-f",
        choices=SHARD_FORMATS,
    )
    compression: str | None = option(
        "NAME",
        f"With the default first. {_codecs_help()}",
        choices=list(dict.fromkeys(it for codecs in _CODECS.values() for it in codecs)),
    )
    verbatim: bool = option(None, "Copy each record of JSON Lines or plain text byte for byte.", False)
    manifest: str | None = option(
        "FILE",
        "Without -o, save the run's seed, options and checksums here.",
        is_path=True,
        is_recorded=False,
        needs_all_rows=True,
    )
    batches_per_shard: int = option("K", "With -o, batches in one file. Default: 1.", 1, least=1)
    orient: str = option(
        "SHAPE",
        "Features in a JSON line: values (a list a row, the default), records (an object a row) or columns "
        "(a list a column).",
        "values",
        choices=("values", "records", "columns"),
    )
    index_column: str | None = option(
        "NAME", "Add the source row number to files, as their first column.", heading=COLUMNS
    )
    fill: tuple[str, ...] = option(
        "RULE",
        "Replace missing values by the training rows' mean, median or mode, or by a VALUE. "
        "COL=RULE is for one column.",
        (),
        takes=Takes.NUMBER | Takes.BOOLEAN | Takes.MAPPING,
        heading=FEATURES,
    )
    scale: tuple[str, ...] = option(
        "RULE",
        "Scale numbers by the training rows: standard or minmax. COL=RULE is for one column.",
        (),
        takes=Takes.MAPPING,
        needs_all_rows=True,
        heading=FEATURES,
    )
    categories: tuple[str, ...] = option(
        "RULE",
        "Turn text and booleans into numbers: onehot or codes. COL=RULE is for any one column.",
        (),
        takes=Takes.MAPPING,
        needs_all_rows=True,
        heading=FEATURES,
    )
    fit_from: str | None = option(
        "MANIFEST",
        "Apply the figures, categories and label codes of an earlier run: its folder or its manifest.",
        is_path=True,
        heading=FEATURES,
    )
    dtype: tuple[str, ...] = option(
        "TYPE",
        "Cast the numeric features: float32, int16, ... COL=TYPE casts one column, a label too.",
        (),
        takes=Takes.TYPE | Takes.MAPPING,
        heading=COLUMNS,
    )
    time_unit: str | None = option(
        "UNIT",
        "Store timestamps in us (microseconds, as Spark needs), ms or ns. One that would change is an error.",
        choices=("ms", "us", "ns"),
        heading=COLUMNS,
    )
    encode_labels: bool = option(
        None,
        "Replace labels by 0, 1, 2, ... in sorted order. The mapping goes to stderr and the manifest.",
        False,
        needs_all_rows=True,
        heading=COLUMNS,
    )
    pad: tuple[str, ...] = option(
        "VALUE",
        "Fill lists up to the batch's longest, and add their lengths. COL=VALUE is for one column.",
        (),
        takes=Takes.NUMBER | Takes.BOOLEAN | Takes.MAPPING,
        heading=COLUMNS,
    )
    concat: bool = option(
        None,
        "Make each batch one row: lists as long as --length are joined, and seq_lengths is added.",
        False,
        heading=CUTTING,
    )
    position_ids: bool = option(
        None, "With --concat, add positions that restart with each source row.", False, heading=CUTTING
    )
    non_finite: str = option(
        "RULE",
        "NaN and infinities in JSON: null (the default, counted on stderr), string or error.",
        "null",
        choices=("null", "string", "error"),
    )
    escape_formulas: bool = option(
        None, "In csv and tsv files, put ' before text that a spreadsheet would run.", False
    )

    earlier_fit: EarlierFit | None = None  # what `fit_from` names, once it has been read

    def __post_init__(self) -> None:
        super().__post_init__()
        self.dtypes()
        for name in filter(self.is_given, _FITTING_RULES):
            self.rules(name)
            refuse(
                self.fit_from,
                f"{flag('--fit-from')} takes the earlier run's figures, so leave out {flag_of(name)}",
            )
        refuse(self.fit_from == "", f"{flag('--fit-from')} needs a folder or a manifest")
        refuse(self.position_ids and not self.concat, f"{flag('--position-ids')} needs {flag('--concat')}")
        if self.output in ("", "-"):
            raise OptionError(
                f"{flag('--output')} needs a folder; leave it out to stream JSON lines to stdout"
            )
        for name in ("output", "output_file", "manifest"):
            settle_place(self, name)
        if self.index_column is not None and not (self.index_column and self.index_column.isprintable()):
            raise OptionError(f"{flag('--index-column')} needs a name, not {quoted(self.index_column)}")
        refuse(self.output_file == "", f"{flag('--output-file')} needs a name, or - for stdout")
        refuse(self.manifest in ("", STDOUT), f"{flag('--manifest')} needs a file")
        if self.output is not None:
            refuse(self.output_file, f"{flag('-o')} writes a folder and {flag('-O')} plain files; use one")
            refuse(
                self.manifest,
                f"the folder of {flag('-o')} has its own manifest, so leave out {flag('--manifest')}",
            )
        fields_in(self.file or "")
        self.check_format()

    def check_format(self) -> None:
        if not self.writes_lines:
            self._written_as(None)

    @property
    def file(self) -> str | None:
        return None if self.output_file == STDOUT else self.output_file

    @property
    def writes_lines(self) -> bool:
        """Whether stdout gets a JSON line for each batch, as it does when no output or format is named."""
        return not (self.output or self.output_file or self.verbatim or self.format)

    def _written_as(self, input_format: str | None) -> tuple[str | None, str | None]:
        """The format and the compression, as far as they are known."""
        suffix, named, codec = named_by(self.file or "")
        if suffix and not (named or self.format):
            raise OptionError(
                f"{flag('--output-file')}: batchcli writes no {quoted(suffix)} files; "
                f"use .csv, .tsv, .jsonl, .txt, .parquet, .arrow or .npz, or pass {flag('--format')}"
            )
        default = input_format and (input_format if input_format in SHARD_FORMATS else "csv")
        if (format := self.format or named or default) is None:
            return None, None
        refuse(
            codec and (self.compression not in (None, codec) or not FORMATS[format].is_text),
            f"{flag('--output-file')}: its name says {codec}, which does not fit {self.compression or format}",
        )
        check_choice(f"{flag('--compression')} for {format} shards", self.compression, FORMATS[format].codecs)
        refuse(
            self.concat and format == "lines",
            f"lines of text can't hold the lists of {flag('--concat')}; use {flag('--format parquet')} or jsonl",
        )
        refuse(
            self.concat and FORMATS[format].is_one_array and not self.pad,
            f"the packs of {flag('--concat')} differ in length, and an array has one width; pass {flag('--pad VALUE')}",
        )
        refuse(
            format == "npz" and not (self.output or self.file),
            f"an npz file can't be written in pieces; name one with {flag('-O')}, or a folder with {flag('-o DIR')}",
        )
        return format, self.compression or codec or FORMATS[format].codecs[0]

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

    def rules(self, name: str) -> tuple[str | None, list[tuple[str, str]]]:
        """Of --fill, --scale or --categories: the rule for all features, and those for single columns."""
        if choices := _FITTING_RULES[name]:
            entries = [
                (column, it.strip().lower())
                for column, _, it in (it.rpartition("=") for it in items(getattr(self, name)))
            ]
            for _, rule in entries:
                check_choice(flag_of(name), rule, choices)
        else:
            # A value may hold a comma.
            between = f"(?i),(?=[^,]*=|(?:{'|'.join(STATISTICS)})(?:,|$))"
            parts = (it for entry in self.fill for it in re.split(between, entry))
            pairs = ((it.partition("=")[::2] if "=" in it else ("", it)) for it in parts)
            entries = [(column, it.lower() if it.lower() in STATISTICS else it) for column, it in pairs]
            refuse(
                not all(it for _, it in entries),
                f"{flag('--fill')} takes mean, median, mode or a value that is not empty",
            )
        general = [rule for column, rule in entries if not column]
        refuse(
            general[1:], f"{flag_of(name)} takes one rule for all features, and COL=RULE for single columns"
        )
        return general[0] if general else None, [it for it in entries if it[0]]

    def check_streamable(self) -> None:
        super().check_streamable()
        general, named = self.rules("fill")
        for rule in (it for it in (general, *(rule for _, rule in named)) if it in STATISTICS):
            refuse_in_a_stream(True, flag("--fill", rule))

    @property
    def is_one_array(self) -> bool:
        """Whether a file is one rectangular array, once the format has been resolved."""
        return self.format is not None and FORMATS[self.format].is_one_array

    def heeds(self, option: str) -> bool:
        """Whether the output has a use for one of the options that only some outputs have a use for."""
        if self.writes_lines:
            return option in _FOR_LINES
        for_files = _FOR_SHARDS if self.output else ("compression",)
        return option in for_files or option in FORMATS[self.format or ""].heeds

    def settled(self, input_format: str, reporter: Reporter, keeps_index: bool = False) -> Self:
        """Return the options with the format and compression named, and the idle ones back at their defaults."""
        if self.writes_lines:
            named = self
            where = f"without {flag('-o')}"
        else:
            name, compression = self._written_as(input_format)
            refuse(
                self.verbatim and not (input_format == name and name in ("jsonl", "lines")),
                f"{flag('--verbatim')} copies JSON Lines or plain text to their own format, "
                f"not {input_format} to {name}",
            )
            named = replace(self, format=name, compression=compression)
            where = f"on {name} {'shards' if self.output else 'files'}"
        optional = {
            *_FOR_LINES,
            *_FOR_SHARDS,
            *(option for format in FORMATS.values() for option in format.heeds),
        }
        if keeps_index:
            optional.remove("index_column")
        idle = [option for option in self.declared() if option in optional and not named.heeds(option)]
        return named.without_idle(idle, where, reporter)
