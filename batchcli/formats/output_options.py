"""The options that say where the batches go and in what form, and the parsers of their values."""

import re
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, Self

from batchcli.core.fitted import EarlierFit
from batchcli.core.messages import flag, flag_of
from batchcli.core.notes import Reporter
from batchcli.core.options import (
    COLUMNS,
    CUTTING,
    FEATURES,
    Options,
    Takes,
    check_choice,
    check_column_name,
    check_writable_place,
    option,
    refuse,
    split_commas,
)
from batchcli.core.record import record
from batchcli.formats import DEFAULT_FORMAT, DEFAULT_FORMAT_FOR_FILES, FORMATS
from batchcli.formats.file_names import STDOUT, fields_in, parse_ending

DTYPES = (
    *("float16", "float32", "float64"),
    *("int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64"),
)
STATISTICS = ("mean", "median", "mode")
FILL_RULES = (*STATISTICS, "previous")
SHARD_FORMATS = [name for name, format in FORMATS.items() if format.encoder]
_CODECS = {name: FORMATS[name].codecs for name in SHARD_FORMATS if FORMATS[name].decoder}
_RULE_CHOICES = {
    "scale": ("standard", "minmax", "series"),
    "categories": ("onehot", "codes", "calendar"),
    "dtype": DTYPES,
}
# A value of --fill may hold a comma, so an entry ends only at a comma that comes before COL= or a rule.
_BETWEEN_FILL_ENTRIES = f"(?i),(?=[^,]*=|(?:{'|'.join(FILL_RULES)})(?:,|$))"
# Some options have a use only in some outputs. Each format lists its own in `Format.heeds`.
_FOR_LINES = ("orient", "non_finite")
_FOR_SHARDS = ("compression", "batches_per_shard")


class ParsedRules(NamedTuple):
    """The parsed value of an option that takes RULE or COL=RULE."""

    general: str | None  # for all features
    named: tuple[tuple[str, str], ...]  # each column as it was typed, with its rule


def _collect_rules(name: str, entries: list[tuple[str, str]]) -> ParsedRules:
    """Separate the entry that names no column from the entries that name one."""
    general = [rule for column, rule in entries if not column]
    noun = "type" if name == "dtype" else "rule"
    refuse(
        len(general) > 1,
        f"{flag_of(name)} takes one {noun} for all features, and COL={noun.upper()} for single columns",
    )
    named = tuple((column, rule) for column, rule in entries if column)
    return ParsedRules(general[0] if general else None, named)


@lru_cache
def _parse_choice_rules(name: str, lists: tuple[str, ...]) -> ParsedRules:
    """Parse --scale, --categories or --dtype, whose rules come from a fixed list."""
    entries = []
    for entry in split_commas(lists):
        column, _, typed = entry.rpartition("=")
        rule = typed.strip().lower()
        check_choice(flag_of(name), rule, _RULE_CHOICES[name])
        entries.append((column, rule))
    return _collect_rules(name, entries)


@lru_cache
def _parse_fill_rules(name: str, lists: tuple[str, ...]) -> ParsedRules:
    """Parse --fill, whose rule is a statistic or any value."""
    entries = []
    for typed in lists:
        for entry in re.split(_BETWEEN_FILL_ENTRIES, typed):
            column, rule = entry.split("=", 1) if "=" in entry else ("", entry)
            refuse(
                not rule, f"{flag_of(name)} takes mean, median, mode, previous or a value that is not empty"
            )
            entries.append((column, rule.lower() if rule.lower() in FILL_RULES else rule))
    return _collect_rules(name, entries)


def check_file_pattern(name: str, pattern: str) -> None:
    refuse(not pattern, f"{flag_of(name)} needs a name, or - for stdout")
    check_writable_place(name, pattern)
    fields_in(pattern)


def check_folder_path(name: str, path: str) -> None:
    refuse(
        path in ("", STDOUT), f"{flag_of(name)} needs a folder; leave it out to print JSON lines to stdout"
    )
    check_writable_place(name, path)


def _check_manifest_path(name: str, path: str) -> None:
    refuse(path in ("", STDOUT), f"{flag_of(name)} needs a file")
    check_writable_place(name, path)


def _check_fit_source(name: str, path: str) -> None:
    refuse(not path, f"{flag_of(name)} needs a folder or a manifest")


def _describe_codecs() -> str:
    """List each format's codecs for the help, with the formats that have the same ones together."""
    formats_with: dict[tuple[str, ...], list[str]] = {}
    for name, codecs in _CODECS.items():
        formats_with.setdefault(codecs, []).append(name)
    return " ".join(f"{', '.join(names)}: {', '.join(codecs)}." for codecs, names in formats_with.items())


@record
class OutputOptions(Options):
    """Where the batches go, and in what form."""

    heading = "Output"

    output_file: str | None = option(
        "PATH",
        "Write the rows to this file, in the format that its name says; - is stdout. With {split}, {batch}, "
        "{partition}, {epoch}, {rank} or {fold} in it, to one file for each. "
        "With a final /, copy the rows' files there.",
        short="-O",
        is_path=True,
        is_recorded=False,
        parse=check_file_pattern,
    )
    output: str | None = option(
        "DIR",
        "Write a folder of numbered shards, with a manifest. Without -O or -o, JSON lines go to stdout.",
        short="-o",
        is_path=True,
        is_recorded=False,
        parse=check_folder_path,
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
        f"With the default first. {_describe_codecs()}",
        choices=list(dict.fromkeys(codec for codecs in _CODECS.values() for codec in codecs)),
    )
    verbatim: bool = option(None, "Copy each record of JSON Lines, text or LIBSVM byte for byte.", False)
    link: bool = option(None, "With -O DIR/, make hard links to the files instead of copies.", False)
    manifest: str | None = option(
        "FILE",
        "Without -o, save the run's seed, options and checksums here.",
        is_path=True,
        is_recorded=False,
        parse=_check_manifest_path,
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
        "NAME",
        "Add the source row number to files, as their first column.",
        heading=COLUMNS,
        parse=check_column_name,
    )
    fill: tuple[str, ...] = option(
        "RULE",
        "Replace missing values by the training rows' mean, median or mode, by the previous value in --time, "
        "or by a VALUE. COL=RULE is for one column.",
        (),
        takes=Takes.NUMBER | Takes.BOOLEAN | Takes.MAPPING,
        heading=FEATURES,
        parse=_parse_fill_rules,
    )
    scale: tuple[str, ...] = option(
        "RULE",
        "Scale numbers by the training rows: standard, minmax, or series: standard within each --series. "
        "COL=RULE is for one column.",
        (),
        takes=Takes.MAPPING,
        heading=FEATURES,
        parse=_parse_choice_rules,
    )
    categories: tuple[str, ...] = option(
        "RULE",
        "Turn text and booleans into numbers: onehot or codes. COL=RULE is for any one column, "
        "and COL=calendar turns a date into month, day, weekday and hour.",
        (),
        takes=Takes.MAPPING,
        heading=FEATURES,
        parse=_parse_choice_rules,
    )
    fit_from: str | None = option(
        "MANIFEST",
        "Apply the figures, categories and label codes of an earlier run: its folder or its manifest.",
        is_path=True,
        heading=FEATURES,
        parse=_check_fit_source,
    )
    dtype: tuple[str, ...] = option(
        "TYPE",
        "Cast the numeric features: float32, int16, ... COL=TYPE casts one column, a label too.",
        (),
        takes=Takes.TYPE | Takes.MAPPING,
        heading=COLUMNS,
        parse=_parse_choice_rules,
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
        heading=COLUMNS,
    )
    pad: tuple[str, ...] = option(
        "VALUE",
        "Fill lists up to the batch's longest, and add their lengths. COL=VALUE is for one column. "
        "auto pads tokens as their model expects, and adds attention_mask.",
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
    is_dataset: bool = False  # whether the rows go to a TableDataset
    names_classes: bool = True  # whether coded labels are a ClassLabel. An older release's output has none

    def __post_init__(self) -> None:
        self._convert_file_urls("output", "output_file", "manifest")

    @property
    def file(self) -> str | None:
        """The path or pattern of --output-file, unless that is stdout."""
        return None if self.output_file == STDOUT else self.output_file

    @property
    def writes_lines(self) -> bool:
        """Whether stdout gets a JSON line for each batch, as it does when no output or format is named."""
        return not (self.output or self.output_file or self.verbatim or self.format)

    @property
    def is_one_array(self) -> bool:
        """Whether a file is one rectangular array, once the format has been resolved."""
        return self.format is not None and FORMATS[self.format].is_one_array

    @property
    def is_token_file(self) -> bool:
        """Whether the output holds only token ids. An input's format never makes it so."""
        format = FORMATS.get(self.choose_format() or "")
        return format is not None and format.is_token_file

    @property
    def holds_bytes(self) -> bool:
        """Whether the output gets a row's files themselves, once the format has been resolved."""
        return self.is_dataset or (self.format is not None and FORMATS[self.format].holds_bytes)

    @property
    def has_samples(self) -> bool:
        """Whether the output is a WebDataset shard, once the format has been resolved."""
        return self.format is not None and FORMATS[self.format].has_samples

    @property
    def is_only_copied(self) -> bool:
        """Whether the output's format implies --verbatim. An input's format never makes it so."""
        format = FORMATS.get(self.choose_format() or "")
        return format is not None and format.is_only_copied

    @property
    def copies_files(self) -> bool:
        """Whether the output is folders of the rows' own files. An input's format never makes it so."""
        format = FORMATS.get(self.choose_format() or "")
        return format is not None and format.is_folder

    @property
    def leaves_format_to_input(self) -> bool:
        """Whether the rows go to plain files or stdout, and neither --format nor a file's name says their format."""
        return not (self.output or self.writes_lines or self.choose_format())

    def choose_format(self, input_format: str | None = None) -> str | None:
        """Return the format that --format or the file's name says, else the input's. JSON batches have none."""
        named_format = parse_ending(self.file or "").format
        if self.format or named_format:
            return self.format or named_format
        if self.writes_lines or input_format is None:
            return None
        if FORMATS[input_format].is_folder or FORMATS[input_format].has_passages:
            return DEFAULT_FORMAT_FOR_FILES.name
        is_copied = self.verbatim and FORMATS[input_format].can_be_verbatim
        return input_format if is_copied or FORMATS[input_format].decoder else DEFAULT_FORMAT.name

    def dtypes(self) -> ParsedRules:
        return self.rules("dtype")

    def rules(self, name: str) -> ParsedRules:
        """Return the parsed value of --fill, --scale, --categories or --dtype."""
        parse = _parse_fill_rules if name == "fill" else _parse_choice_rules
        return parse(name, getattr(self, name))

    def has_rule(self, name: str, rule: str) -> bool:
        """Whether --fill, --scale or --categories gives this rule to any column."""
        general_rule, rules_by_column = self.rules(name)
        return rule == general_rule or any(rule == column_rule for _, column_rule in rules_by_column)

    def heeds(self, option: str) -> bool:
        """Whether this output has a use for an option that only some outputs have a use for."""
        if self.writes_lines:
            return option in _FOR_LINES
        for_files = _FOR_SHARDS if self.output else ("compression",)
        return option in for_files or option in FORMATS[self.format or ""].heeds

    def resolve(self, input_format: str, reporter: Reporter, keeps_index: bool = False) -> Self:
        """Return the options with the format and compression named, and the idle ones back at their defaults."""
        format = self.choose_format(input_format)
        if format is None:
            resolved = self
            where = f"without {flag('-o')}"
        else:
            named_codec = parse_ending(self.file or "").codec
            compression = self.compression or named_codec or FORMATS[format].codecs[0]
            resolved = replace(self, format=format, compression=compression)
            where = f"on {format} {'shards' if self.output else 'files'}"
        format_specific = {*_FOR_LINES, *_FOR_SHARDS}.union(
            *(any_format.heeds for any_format in FORMATS.values())
        )
        if keeps_index:
            format_specific.remove("index_column")
        without_effect = [
            option for option in self.declared() if option in format_specific and not resolved.heeds(option)
        ]
        return resolved.reset_idle(without_effect, where, reporter)
