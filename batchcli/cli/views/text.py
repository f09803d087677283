"""The facts as text for a terminal. Long lists are cut short here, and whole in `--json`."""

from collections import Counter
from collections.abc import Sequence

from batchcli.cli.views.class_mix import percent, show_mix, slice_means
from batchcli.cli.views.preparation import show_fitted, show_sources
from batchcli.cli.views.screen import GAP, Screen, Strip, filled
from batchcli.commands.inspect.command import shell_phrases
from batchcli.commands.inspect.facts import (
    ColumnFacts,
    EpochFacts,
    FolderFacts,
    InputFacts,
    RankFacts,
    TableColumnFacts,
    TableFacts,
)
from batchcli.commands.inspect.labels import Sample
from batchcli.core.messages import counted

_MOST_INPUTS, _MOST_LABELS, _MOST_SPLITS, _MOST_SIZES = 4, 4, 12, 3
_MOST_COLUMNS, _MOST_NAMES = 30, 8
_TYPE_WORDS = {
    **dict.fromkeys(["string", "large_string", "string_view"], "text"),
    "double": "float64",
    "float": "float32",
    "halffloat": "float16",
    "null": "empty",
}
_DELIMITER_WORDS = {",": "commas", "\t": "tabs", " ": "whitespace", "  ": "two or more spaces"}
_ODDITIES = {
    ("quoting", "none"): "no quoting",
    ("quoting", "backslash"): "backslash quoting",
    ("decimal", ","): "decimal commas",
    ("trim", True): "trimmed",
}


def show_table(screen: Screen, facts: TableFacts, sample: Sample) -> None:
    rejected = f", and {counted(facts.rejected_rows, 'bad record')}" if facts.rejected_rows else ""
    screen.heading(
        f"A table of {counted(facts.rows, 'row')} and {counted(len(facts.columns), 'column')}{rejected}"
    )
    for it in facts.inputs[:_MOST_INPUTS]:
        screen.fact("input", f"{it.path} ({counted(it.rows, 'row')})" if facts.inputs[1:] else it.path)
        screen.fact("read as", _reading(it))
    screen.others(len(facts.inputs) - _MOST_INPUTS, "input")
    _show_columns(screen, facts)
    if facts.first_rows:
        screen.heading("First rows")
        strips = (
            Strip(it.name, cells, most=20, right=_is_number(it))
            for it, *cells in zip(facts.columns, *facts.first_rows, strict=True)
        )
        screen.others(len(facts.columns) - screen.table(strips), "column", "; --features picks those to see")
    _show_labels(screen, facts, sample)


def _reading(facts: InputFacts) -> str:
    words = [facts.format] if facts.compression == "none" else [facts.format, facts.compression]
    if dialect := facts.dialect:
        if delimiter := dialect["delimiter"]:
            words.append(str(dialect["encoding"]))
            words.append(f"separated by {_DELIMITER_WORDS.get(str(delimiter), repr(delimiter))}")
            words += [word for (key, odd), word in _ODDITIES.items() if dialect[key] == odd]
        if isinstance(skipped := dialect["skip_rows"], int) and skipped:
            words.append(f"{counted(skipped, 'line')} skipped")
        words.append("with a header" if dialect["header"] else "no header")
    return ", ".join(words)


def _is_number(column: ColumnFacts) -> bool:
    return column.type.startswith(("int", "uint", "double", "float", "halffloat", "decimal"))


def _type(column: ColumnFacts) -> str:
    return _TYPE_WORDS.get(column.type, column.type)


def _type_counts(screen: Screen, columns: Sequence[ColumnFacts]) -> str:
    types = Counter(map(_type, columns))
    words = [f"{count:,} {screen.fitted(type, 30)}" for type, count in types.most_common(5)]
    others = len(columns) - sum(count for _, count in types.most_common(5))
    return ", ".join([*words, counted(others, "other")] if others else words)


def _show_columns(screen: Screen, facts: TableFacts) -> None:
    def interest(at: int) -> tuple[bool, bool, bool, int]:
        """Labels, the two ends, and then those that stand out from their neighbours."""
        column = facts.columns[at]
        is_odd = bool(column.missing or column.missing_words) or column.type != facts.columns[at - 1].type
        return column.role == "label", not 10 <= at < len(facts.columns) - 2, is_odd, -at

    positions = list(range(len(facts.columns)))
    if len(positions) > _MOST_COLUMNS:
        best = sorted(positions, key=interest, reverse=True)[:_MOST_COLUMNS]
        positions = sorted(at for at in best if any(interest(at)[:3]))
    rows: list[TableColumnFacts | None] = []
    for before, at in zip([-1, *positions], positions, strict=False):
        rows += [None, facts.columns[at]] if at > before + 1 else [facts.columns[at]]
    screen.heading(f"Columns: {_type_counts(screen, facts.columns)}")
    words = [f"{it.missing_words:,}" if it and it.missing_words else "" for it in rows]
    screen.table(
        [
            Strip("name", [it.name if it else screen.more for it in rows], most=28),
            Strip("type", [_type(it) if it else "" for it in rows], most=22),
            Strip("missing", [f"{it.missing:,}" if it else "" for it in rows], right=True),
            Strip(
                "", [percent(it.missing, facts.rows) if it and it.missing else "" for it in rows], right=True
            ),
            *([Strip("?, NA", words, right=True)] if any(words) else []),
            Strip("", ["label" if it and it.role == "label" else "" for it in rows]),
        ]
    )
    if hidden := len(facts.columns) - len(positions):
        lacking = sum(bool(it.missing) for it in facts.columns) - sum(bool(it and it.missing) for it in rows)
        screen.remark(f"and {hidden:,} more, {lacking:,} of them with missing values; --json lists them all")


def _show_labels(screen: Screen, facts: TableFacts | FolderFacts, sample: Sample) -> None:
    for label in facts.labels[:_MOST_LABELS]:
        show_mix(screen, label, sample)
    screen.others(len(facts.labels) - _MOST_LABELS, "label", "; --json lists them all")


def show_folder(screen: Screen, facts: FolderFacts, sample: Sample) -> None:
    batches = counted(facts.batches, "batch", "batches")
    screen.heading(f"{facts.path}: {counted(facts.rows, 'row')} in {batches}")
    codec = "" if facts.compression == "none" else f" ({facts.compression})"
    screen.fact("shards", f"{facts.shards:,} {facts.format}{codec}, {_size(facts.bytes)}")
    names = [screen.fitted(it.name, 20) for it in facts.columns[:_MOST_NAMES]]
    others = len(facts.columns[_MOST_NAMES:])
    screen.fact("columns", ", ".join(names) + (f" and {others:,} more" if others else ""))
    screen.fact("types", _type_counts(screen, facts.columns))
    rejected = f", and {counted(facts.rejected_rows, 'bad record')} set aside" if facts.rejected_rows else ""
    duplicates = f", less {counted(facts.duplicate_rows, 'duplicate')}" if facts.duplicate_rows else ""
    screen.fact("source", counted(facts.source_rows, "row") + duplicates + rejected)
    if facts.epochs:
        screen.fact("epochs", _shares(facts.epochs, [it.epoch for it in facts.epochs]))
        if facts.ranks:
            screen.fact("ranks", _shares(facts.ranks, [it.rank for it in facts.ranks]))
        screen.fact("batches", _batch_sizes(facts))
        if tokens := facts.tokens:
            screen.fact(
                "tokens", f"{tokens.total:,}, which fill {tokens.fill:.2%} of {tokens.max_tokens:,} a batch"
            )
        _show_coverage(screen, facts, sample)
    if splits := facts.splits[:_MOST_SPLITS]:
        screen.lines.append("")
        screen.table(
            [
                Strip("split", [it.name for it in splits]),
                Strip("rows", [f"{it.rows:,}" for it in splits], right=True),
                Strip("share", [percent(it.rows, facts.rows) for it in splits], right=True),
                Strip("batches", [f"{it.batches:,}" for it in splits], right=True),
            ]
        )
    screen.others(len(facts.splits) - _MOST_SPLITS, "split")
    show_sources(screen, facts.sources)
    show_fitted(screen, facts.fitted)
    _show_labels(screen, facts, sample)
    screen.heading("Made by")
    # Never cut short, since it is there to be copied.
    lines = filled(shell_phrases(facts.command, screen.can_show), screen.width - len(GAP + " \\"))
    screen.lines.append(f" \\\n{GAP}".join(lines))


def _show_coverage(screen: Screen, facts: FolderFacts, sample: Sample) -> None:
    repeated = [it.repeated_rows for it in facts.epochs if it.repeated_rows is not None]
    dropped = [it.dropped_rows for it in facts.epochs if it.dropped_rows is not None]
    if repeated:
        each = " in each epoch" if len(facts.epochs) > 1 else ""
        screen.fact("repeated", _between(repeated, "row") + each)
        screen.fact("dropped", f"{_between(dropped, 'row')} of the source{each}")
    else:
        screen.fact("repeated", "unknown without row numbers, which split --index-column keeps")
    if sample.row_ids is not None:
        last = max(facts.source_rows + facts.rejected_rows, 1)
        screen.fact(
            "order",
            screen.sparkline(slice_means((sample.row_ids + 0.5) / last)) + " source row, start to end",
        )


def _between(counts: Sequence[int], noun: str, plural: str | None = None) -> str:
    least, most = min(counts), max(counts)
    return (f"{least:,} to " if least < most else "") + counted(most, noun, plural)


def _shares(parts: Sequence[EpochFacts | RankFacts], numbers: Sequence[int]) -> str:
    rows = _between([it.rows for it in parts], "row")
    batches = _between([it.batches for it in parts], "batch", "batches")
    if len(parts) == 1:
        return f"one, number {numbers[0]}"
    return f"{min(numbers)} to {max(numbers)}, each with {rows} in {batches}"


def _batch_sizes(facts: FolderFacts) -> str:
    sizes = facts.batch_sizes
    if len(sizes) <= _MOST_SIZES:
        return ", ".join(f"{it.batches:,} of {counted(it.size, 'row')}" for it in reversed(sizes))
    return f"of {_between([it.size for it in sizes], 'row')}, {facts.rows / facts.batches:,.1f} on average"


def _size(count: int) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return counted(count, "byte")
