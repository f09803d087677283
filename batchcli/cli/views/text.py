"""Shows the facts of a table or a shard folder on a terminal. Long lists are cut short, unlike in `--json`."""

import os
import shlex
from collections import Counter
from collections.abc import Callable, Sequence

from batchcli.cli.views.class_mix import average_slices, format_percent, show_class_mix
from batchcli.cli.views.screen import GAP, Screen, TextColumn, wrap_words
from batchcli.commands.inspect.facts import (
    ColumnFacts,
    EpochFacts,
    FolderFacts,
    InputFacts,
    LengthFacts,
    RankFacts,
    TableColumnFacts,
    TableFacts,
    TokenizedTableFacts,
)
from batchcli.commands.inspect.labels import Sample
from batchcli.core.fitted import Fitted
from batchcli.core.messages import counted
from batchcli.core.plan import SourceTotals
from batchcli.formats.file_names import STDOUT
from batchcli.shards.manifest import FileRecord

_MOST_INPUTS = 4
_MOST_LABELS = 4
_MOST_SPLITS = 12
_MOST_SOURCES = 12
_MOST_FILES = 12
_MOST_SIZES = 3
_MOST_COLUMNS = 30
_MOST_NAMES = 8
_MOST_TYPES = 5
_JSON_HAS_ALL = "; --json lists them all"
_TYPE_WORDS = {
    **dict.fromkeys(["string", "large_string", "string_view"], "text"),
    "double": "float64",
    "float": "float32",
    "halffloat": "float16",
    "null": "empty",
}
_FORMAT_WORDS = {"batches": "of JSON batches", "bytes": "of a command's output"}
_DELIMITER_WORDS = {",": "commas", "\t": "tabs", " ": "whitespace", "  ": "two or more spaces"}
# The settings of a dialect that are worth a mention.
_ODDITIES = {
    ("quoting", "none"): "no quoting",
    ("quoting", "backslash"): "backslash quoting",
    ("decimal", ","): "decimal commas",
    ("trim", True): "trimmed",
}


def show_table(screen: Screen, facts: TableFacts, sample: Sample) -> None:
    """Show what `inspect` found in a table: its inputs, columns, first rows, labels and token lengths."""
    rejected_remark = f", and {counted(facts.rejected_rows, 'bad record')}" if facts.rejected_rows else ""
    screen.add_heading(
        f"A table of {counted(facts.rows, 'row')} and {counted(len(facts.columns), 'column')}{rejected_remark}"
    )
    for input in facts.inputs[:_MOST_INPUTS]:
        rows_remark = f" ({counted(input.rows, 'row')})" if len(facts.inputs) > 1 else ""
        screen.add_fact("input", input.path + rows_remark)
        screen.add_fact("read as", _describe_reading(input))
    screen.add_omitted(len(facts.inputs) - _MOST_INPUTS, "input")
    _show_columns(screen, facts)
    if facts.first_rows:
        screen.add_heading("First rows")
        shown_column_count = screen.add_table(
            TextColumn(column.name, cells, width=20, align_right=_is_number(column))
            for column, *cells in zip(facts.columns, *facts.first_rows, strict=True)
        )
        screen.add_omitted(
            len(facts.columns) - shown_column_count, "column", "; --features picks those to see"
        )
    _show_labels(screen, facts, sample)
    if isinstance(facts, TokenizedTableFacts):
        _show_lengths(screen, facts.tokens)


def _show_lengths(screen: Screen, facts: LengthFacts) -> None:
    screen.add_heading(f"{counted(facts.tokens, 'token')} in {counted(facts.documents, 'document')}")
    screen.add_fact("tokeniser", facts.tokenizer)
    if facts.without_text:
        screen.add_fact("no text", counted(facts.without_text, "row"))
    names = {"0": "shortest", "50": "median", "100": "longest"}
    for percent, length in facts.percentiles.items():
        screen.add_fact(names.get(percent, f"{percent}% up to"), f"{length:,}")
    for cap, count in facts.over.items():
        screen.add_fact(f"over {int(cap):,}", f"{counted(count, 'document')}, {count / facts.documents:.1%}")


def _describe_reading(input: InputFacts) -> str:
    """Say how an input is read: its format, its compression and its dialect."""
    words = [input.format] if input.compression == "none" else [input.format, input.compression]
    if dialect := input.dialect:
        if delimiter := dialect["delimiter"]:
            words.append(str(dialect["encoding"]))
            words.append(f"separated by {_DELIMITER_WORDS.get(str(delimiter), repr(delimiter))}")
            words += [word for (setting, value), word in _ODDITIES.items() if dialect[setting] == value]
        skipped = dialect["skip_rows"]
        if isinstance(skipped, int) and skipped:
            words.append(f"{counted(skipped, 'line')} skipped")
        words.append("with a header" if dialect["header"] else "no header")
    return ", ".join(words)


def _is_number(column: ColumnFacts) -> bool:
    return column.type.startswith(("int", "uint", "double", "float", "halffloat", "decimal"))


def _name_type(column: ColumnFacts) -> str:
    return _TYPE_WORDS.get(column.type, column.type)


def _count_types(screen: Screen, columns: Sequence[ColumnFacts]) -> str:
    """Say how many columns there are of each of the commonest types."""
    commonest = Counter(map(_name_type, columns)).most_common(_MOST_TYPES)
    words = [f"{count:,} {screen.fit(type, 30)}" for type, count in commonest]
    if others := len(columns) - sum(count for _, count in commonest):
        words.append(counted(others, "other"))
    return ", ".join(words)


def _choose_columns(columns: Sequence[TableColumnFacts]) -> list[int]:
    """Return the positions of the columns to list: all, or of a wide table, the labels, the ends and the odd ones."""
    if len(columns) <= _MOST_COLUMNS:
        return list(range(len(columns)))
    reasons = {}
    for position, column in enumerate(columns):
        is_near_an_end = not 10 <= position < len(columns) - 2
        stands_out = bool(column.missing or column.missing_words) or column.type != columns[position - 1].type
        reasons[position] = (column.role == "label", is_near_an_end, stands_out)
    best = sorted(reasons, key=reasons.__getitem__, reverse=True)[:_MOST_COLUMNS]
    return sorted(position for position in best if any(reasons[position]))


def _show_columns(screen: Screen, facts: TableFacts) -> None:
    """Show a line for each column, with its type and missing values. An ellipsis stands for columns left out."""
    positions = _choose_columns(facts.columns)
    rows = []
    for previous, position in zip([-1, *positions], positions, strict=False):
        if position > previous + 1:
            rows.append([screen.ellipsis, "", "", "", "", ""])
        rows.append(_describe_column(facts.columns[position], facts.rows))
    names, types, missing, missing_shares, missing_words, roles = (
        [row[field] for row in rows] for field in range(6)
    )
    table = [
        TextColumn("name", names, width=28),
        TextColumn("type", types, width=22),
        TextColumn("missing", missing, align_right=True),
        TextColumn("", missing_shares, align_right=True),
    ]
    if any(missing_words):
        table.append(TextColumn("?, NA", missing_words, align_right=True))
    screen.add_heading(f"Columns: {_count_types(screen, facts.columns)}")
    screen.add_table([*table, TextColumn("", roles)])
    shown_positions = set(positions)
    omitted = [column for position, column in enumerate(facts.columns) if position not in shown_positions]
    if omitted:
        incomplete_count = sum(bool(column.missing) for column in omitted)
        screen.add_remark(
            f"and {len(omitted):,} more, {incomplete_count:,} of them with missing values{_JSON_HAS_ALL}"
        )


def _describe_column(column: TableColumnFacts, rows: int) -> list[str]:
    """Return a column's cells in the table of columns."""
    return [
        column.name,
        _name_type(column),
        f"{column.missing:,}",
        format_percent(column.missing, rows) if column.missing else "",
        f"{column.missing_words:,}" if column.missing_words else "",
        "label" if column.role == "label" else "",
    ]


def _show_labels(screen: Screen, facts: TableFacts | FolderFacts, sample: Sample) -> None:
    for label in facts.labels[:_MOST_LABELS]:
        show_class_mix(screen, label, sample)
    screen.add_omitted(len(facts.labels) - _MOST_LABELS, "label", _JSON_HAS_ALL)


def show_folder(screen: Screen, facts: FolderFacts, sample: Sample) -> None:
    screen.add_heading(
        f"{facts.path}: {counted(facts.rows, 'row')} in {counted(facts.batches, 'batch', 'batches')}"
    )
    _show_contents(screen, facts)
    if facts.batches:
        _show_batches(screen, facts)
    if facts.epochs:
        _show_coverage(screen, facts, sample)
    if facts.files:
        _show_files(screen, facts.files)
    if facts.splits:
        _show_splits(screen, facts)
    if facts.sources:
        _show_sources(screen, facts.sources)
    if facts.fitted:
        _show_fitted(screen, facts.fitted)
    _show_labels(screen, facts, sample)
    screen.add_heading("Made by")
    # The command is never cut short, since it is there to be copied.
    lines = wrap_words(_quote_command(facts.command, screen.can_show), screen.width - len(GAP + " \\"))
    screen.lines.append(f" \\\n{GAP}".join(lines))


def _quote_command(arguments: Sequence[str], can_show: Callable[[str], bool]) -> list[str]:
    """Quote the arguments for bash or zsh, and join each flag to its value, so that no line ends between them."""
    phrases: list[str] = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        word = _quote_argument(argument, can_show)
        if previous.startswith("--") and not argument.startswith("--"):
            phrases[-1] += f" {word}"
        else:
            phrases.append(word)
    return phrases


def _quote_argument(argument: str, can_show: Callable[[str], bool]) -> str:
    if not can_show(argument):
        escaped = [
            character if can_show(character) and character not in "'\\!" else _escape_bytes(character)
            for character in argument
        ]
        return f"$'{''.join(escaped)}'"
    word = shlex.quote(argument)
    # To zsh, a leading = names a program.
    return f"'{word}'" if word.startswith("=") else word


def _escape_bytes(character: str) -> str:
    """Return a character as a shell's escapes for its bytes."""
    try:
        encoded = os.fsencode(character)
    except UnicodeError:
        encoded = character.encode(errors="surrogatepass")
    return "".join(f"\\x{byte:02x}" for byte in encoded)


def _show_contents(screen: Screen, facts: FolderFacts) -> None:
    codec = "" if facts.compression == "none" else f" ({facts.compression})"
    format = _FORMAT_WORDS.get(facts.format, facts.format)
    screen.add_fact(facts.kind, f"{facts.shards:,} {format}{codec}, {_format_size(facts.bytes)}")
    names = ", ".join(screen.fit(column.name, 20) for column in facts.columns[:_MOST_NAMES])
    if len(facts.columns) > _MOST_NAMES:
        names += f" and {len(facts.columns) - _MOST_NAMES:,} more"
    screen.add_fact("columns", names)
    screen.add_fact("types", _count_types(screen, facts.columns))
    duplicates = f", less {counted(facts.duplicate_rows, 'duplicate')}" if facts.duplicate_rows else ""
    rejected = f", and {counted(facts.rejected_rows, 'bad record')} set aside" if facts.rejected_rows else ""
    screen.add_fact("source", counted(facts.source_rows, "row") + duplicates + rejected)


def _show_batches(screen: Screen, facts: FolderFacts) -> None:
    if facts.epochs:
        screen.add_fact("epochs", _describe_parts(facts.epochs, [epoch.epoch for epoch in facts.epochs]))
    if facts.ranks:
        screen.add_fact("ranks", _describe_parts(facts.ranks, [rank.rank for rank in facts.ranks]))
    screen.add_fact("batches", _describe_batch_sizes(facts))
    if tokens := facts.tokens:
        screen.add_fact(
            "tokens", f"{tokens.total:,}, which fill {tokens.fill:.2%} of {tokens.max_tokens:,} a batch"
        )


def _show_coverage(screen: Screen, facts: FolderFacts, sample: Sample) -> None:
    """Show how many source rows each epoch repeats or drops, and how well they are shuffled."""
    repeated = [epoch.repeated_rows for epoch in facts.epochs if epoch.repeated_rows is not None]
    dropped = [epoch.dropped_rows for epoch in facts.epochs if epoch.dropped_rows is not None]
    if repeated:
        each = " in each epoch" if len(facts.epochs) > 1 else ""
        screen.add_fact("repeated", _format_range(repeated, "row") + each)
        screen.add_fact("dropped", f"{_format_range(dropped, 'row')} of the source{each}")
    else:
        screen.add_fact("repeated", "unknown without row numbers, which split --index-column keeps")
    if sample.row_ids is not None:
        source_rows = max(facts.source_rows + facts.rejected_rows, 1)
        sparkline = screen.draw_sparkline(average_slices((sample.row_ids + 0.5) / source_rows))
        screen.add_fact("order", f"{sparkline} source row, start to end")


def _show_files(screen: Screen, files: Sequence[FileRecord]) -> None:
    shown = files[:_MOST_FILES]
    screen.lines.append("")
    screen.add_table(
        [
            TextColumn("file", ["stdout" if file.path == STDOUT else file.path for file in shown], width=44),
            TextColumn("rows", [f"{file.rows:,}" for file in shown], align_right=True),
            TextColumn("batches", [f"{file.batches:,}" for file in shown], align_right=True),
            TextColumn("size", [_format_size(file.bytes) for file in shown], align_right=True),
        ]
    )
    screen.add_omitted(len(files) - _MOST_FILES, "file", _JSON_HAS_ALL)


def _show_splits(screen: Screen, facts: FolderFacts) -> None:
    splits = facts.splits[:_MOST_SPLITS]
    screen.lines.append("")
    screen.add_table(
        [
            TextColumn("split", [split.name for split in splits]),
            TextColumn("rows", [f"{split.rows:,}" for split in splits], align_right=True),
            TextColumn(
                "share", [format_percent(split.rows, facts.rows) for split in splits], align_right=True
            ),
            TextColumn("batches", [f"{split.batches:,}" for split in splits], align_right=True),
        ]
    )
    screen.add_omitted(len(facts.splits) - _MOST_SPLITS, "split")


def _show_sources(screen: Screen, sources: Sequence[SourceTotals]) -> None:
    """Show what each input of --mix was asked for, and what it gave."""
    shown = sources[:_MOST_SOURCES]
    total = sum(source.drawn for source in sources)
    figures = {
        "rows": [f"{source.rows:,}" for source in shown],
        "asked": [f"{source.share:.1%}" for source in shown],
        "drawn": [f"{source.drawn:,}" for source in shown],
        "share": [format_percent(source.drawn, total) for source in shown],
        "times over": [f"{source.drawn / (source.rows or 1):,.2f}" for source in shown],
    }
    columns = [TextColumn(heading, cells, align_right=True) for heading, cells in figures.items()]
    screen.add_heading("Mix, over all epochs")
    screen.add_table([TextColumn("input", [source.input for source in shown], width=30), *columns])
    screen.add_omitted(len(sources) - _MOST_SOURCES, "input", _JSON_HAS_ALL)


def _show_fitted(screen: Screen, fitted: Sequence[Fitted]) -> None:
    """Show the figures of --fill, --scale and --categories."""
    shown = fitted[:_MOST_COLUMNS]
    columns = [
        TextColumn("column", [figures.column for figures in shown], width=20),
        TextColumn("fill", list(map(_describe_fill, shown)), width=20),
        TextColumn("scale or categories", list(map(_describe_coding, shown)), width=34),
    ]
    screen.add_heading("Fitted figures")
    screen.add_table(column for column in columns if any(column.cells))
    screen.add_omitted(len(fitted) - _MOST_COLUMNS, "column", _JSON_HAS_ALL)


def _describe_fill(figures: Fitted) -> str:
    return f"{figures.fill_rule} {_format_value(figures.fill)}" if figures.fill_rule else ""


def _describe_coding(figures: Fitted) -> str:
    if figures.categories is not None:
        values = ", ".join(map(_format_value, figures.categories[:20]))
        return f"{figures.categories_rule} of {len(figures.categories):,}: {values}"
    if figures.scale_rule == "standard":
        return f"mean {figures.offset:.6g}, deviation {figures.divisor:.6g}"
    if figures.scale_rule == "minmax":
        return f"least {figures.offset:.6g}, range {figures.divisor:.6g}"
    return ""


def _format_value(value: object) -> str:
    if value is None:
        return "(missing)"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _format_range(counts: Sequence[int], noun: str, plural: str | None = None) -> str:
    """Return text such as "3 to 5 rows", or "5 rows" if the counts are all equal."""
    most = counted(max(counts), noun, plural)
    return f"{min(counts):,} to {most}" if min(counts) < max(counts) else most


def _describe_parts(parts: Sequence[EpochFacts | RankFacts], numbers: Sequence[int]) -> str:
    """Say which epochs or ranks there are, and how large each is."""
    if len(parts) == 1:
        return f"one, number {numbers[0]}"
    rows = _format_range([part.rows for part in parts], "row")
    batches = _format_range([part.batches for part in parts], "batch", "batches")
    return f"{min(numbers)} to {max(numbers)}, each with {rows} in {batches}"


def _describe_batch_sizes(facts: FolderFacts) -> str:
    tallies = facts.batch_sizes
    if not tallies:
        return f"of {facts.rows / facts.batches:,.1f} rows on average"
    if len(tallies) <= _MOST_SIZES:
        return ", ".join(f"{tally.batches:,} of {counted(tally.size, 'row')}" for tally in reversed(tallies))
    sizes = _format_range([tally.size for tally in tallies], "row")
    return f"of {sizes}, {facts.rows / facts.batches:,.1f} on average"


def _format_size(size: int) -> str:
    for unit, unit_size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= unit_size:
            return f"{size / unit_size:,.1f} {unit}"
    return counted(size, "byte")
