"""The table of --labels-file: how it is scanned, which columns it gives, and which label each row gets."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import prices, text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import working_type
from batchcli.core.canonical import canonical_text
from batchcli.core.chunk import Chunk
from batchcli.core.column import Column, positional_name
from batchcli.core.column_finder import ColumnFinder, KeyNames, find_column
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag, flag_of, listed, quoted
from batchcli.core.passes import each_chunk, read_values
from batchcli.formats.input_options import InputOptions
from batchcli.formats.reader import Note, Reader
from batchcli.formats.text.rejects import kept_row_ids
from batchcli.read.joined import Joined, Pairing
from batchcli.read.union import Union, common_type

# Scanning


def options_for_labels(options: InputOptions) -> InputOptions:
    """Return the options by which the labels file is read. Those that describe one particular file are left out."""
    return replace(
        options.by_name_only(),
        input_format=None,
        names=(),
        skip_rows=None,
        sheet=None,
        records=None,
        source_column=None,
        header=options.header if options.labels_header is None else options.labels_header,
    )


def scan_labels(
    labels: Union,
    reopen: Callable[[InputOptions], Union],
    features: Reader,
    options: InputOptions,
    context: Context,
) -> Union:
    """Scan the labels file, and return it. It is opened again if the features show that it has no header."""
    labels.scan(context)
    dialect = labels.readers[0].dialect()
    if dialect is None:
        return labels
    notes = []
    if dialect["header"]:
        if options.labels_header is not None or not _is_header_a_row(labels, features, options, context):
            return labels
        notes.append(Note.guess("the first line is a row of labels, not a header", flag("--labels-header")))
    headless = replace(options_for_labels(options), header=False)
    if options.on and _is_only_in(features, labels, options.on):
        headless = replace(headless, rename=(*headless.rename, f"{positional_name(0)}={options.on}"))
        notes.append(Note(f"it has no header, so its first column is taken for {quoted(options.on)}"))
    if notes:
        labels = reopen(headless)
        labels.scan(context)
        labels.readers[0].notes += notes
    return labels


def _is_header_a_row(labels: Union, features: Reader, options: InputOptions, context: Context) -> bool:
    """Whether the line that was taken for the labels' header is really their first row.

    A count that is one short is no proof: with a real header and a lost row, every label would move. So the header's
    words must also occur as values.
    """
    if options.on is not None:
        if not _is_only_in(features, labels, options.on):
            return False
        key = find_column(features.columns, flag("--on"), options.on)
        return _has_cell(features, key, labels.columns[0].name, context)
    lacks_a_row_in_each_file = _count_records(features) - _count_records(labels) == len(labels.readers)
    return lacks_a_row_in_each_file and all(
        _has_cell(labels, column, column.name, context) for column in labels.columns
    )


def _has_cell(table: Reader, column: Column, word: str, context: Context) -> bool:
    """Whether any cell of a column is spelled as `word`."""
    if pa.types.is_nested(column.type):
        return False

    def search_chunk(start: int, chunk: Chunk) -> bool:
        (cells,) = chunk.cells()
        return bool(pc.equal(cells.array.cast(text.TEXT), text.literal(word)).true_count)

    return any(each_chunk(table, [column], search_chunk, context))


def _count_records(table: Reader) -> int:
    """Return a table's rows together with its rejected records."""
    return table.rows + len(table.rejected)


def _is_only_in(table: Reader, other: Reader, name: str) -> bool:
    """Whether a name from an option finds a column in `table`, and none in `other`."""
    return _make_finder(table).has(name) and not _make_finder(other).has(name)


def _make_finder(*tables: Reader) -> ColumnFinder:
    return ColumnFinder([column.name for table in tables for column in table.columns])


# Choosing the columns


class Labelled(Joined):
    """The scanned features and labels as one table. A row whose label was rejected is left out with it."""

    def __init__(
        self, features: Reader, labels: Union, options: InputOptions, keys: KeyNames, context: Context
    ) -> None:
        keys_in_labels_file = _find_keys_in_labels_file(features, labels, keys)
        weights = keys_in_labels_file.get(("weights", 0))
        label_columns = _choose_labels(features, labels, options, weights)
        self.label_names = list(label_columns)
        # Columns that serve only as keys are neither labels nor features.
        self.hidden = [
            column.name for column in keys_in_labels_file.values() if column.name not in label_columns
        ]
        label_columns |= {column.name: column for column in keys_in_labels_file.values()}
        self.key = None  # the column of --on, if it is hidden
        if options.on is not None and not options.keep_key:
            self.key = _find_join_key(features, options.on).name
            self.hidden.append(self.key)

        pairing = _pair_rows(features, labels, options, context)
        null_count = 0 if pairing.labelled is None else features.rows - len(pairing.labelled)
        self.columns = features.columns + [
            _describe_joined(column, name, null_count) for name, column in label_columns.items()
        ]
        decoded_names = _find_differently_spelled(labels, list(label_columns.values()), context)
        super().__init__(features, features.columns[0], labels, label_columns, pairing, decoded_names)
        if options.unmatched == "error" and self.rows < features.rows:
            left_out = counted(features.rows - self.rows, "row")
            context.note(f"{features.name}: leaving out {left_out} whose label was rejected")


def _find_keys_in_labels_file(
    features: Reader, labels: Reader, keys: KeyNames
) -> dict[tuple[str, int], Column]:
    """Return the key columns that only the labels file has, by their option and their position in its list."""
    finder = _make_finder(features, labels)
    return {
        (option, position): find_column(labels.columns, flag_of(option), name)
        for option, wanted in keys.items()
        for position, name in enumerate(finder.parts(wanted))
        if _is_only_in(labels, features, name)
    }


def _find_join_key(table: Reader, wanted: str) -> Column:
    return find_column(table.columns, f"{flag('--on')}, in {table.name}", wanted)


def _choose_labels(
    features: Reader, labels: Reader, options: InputOptions, weights: Column | None
) -> dict[str, Column]:
    """Return the columns of the labels file that become labels, by their names in the joined table."""
    names = [column.name for column in labels.columns]
    feature_names = {column.name for column in features.columns}
    non_label_names = set()
    if options.on is not None:
        non_label_names.add(_find_join_key(labels, options.on).name)
    if weights:
        non_label_names.add(weights.name)
    # Beside named columns, an unnamed first one in both files is the index that pandas wrote.
    if _has_named_columns(labels) and positional_name(0) in feature_names:
        non_label_names.add(positional_name(0))
    label_names = ColumnFinder(names).all(f"{flag('--label')}, in {labels.name}", options.label)
    label_names = label_names or [name for name in names if name not in non_label_names]
    if not label_names:
        raise OptionError(f"{flag('--labels-file')}: {labels.name} has no column but the key")

    label_columns = {}
    for name in label_names:
        position = names.index(name)
        # Unnamed columns go on counting where the features end.
        is_unnamed = name in feature_names and name == positional_name(position)
        joined_name = positional_name(len(feature_names) + position) if is_unnamed else name
        if joined_name in feature_names or joined_name in label_columns:
            raise OptionError(
                f"column {quoted(joined_name)} is in both {features.name} and {labels.name}; "
                f"match rows by it with {flag('--on')}, choose the labels with {flag('--label')}, "
                f"or rename the input's by its position, as in {flag('--rename 0=NAME')}"
            )
        label_columns[joined_name] = labels.columns[position]
    return label_columns


def _has_named_columns(table: Reader) -> bool:
    return not all(column.name.startswith("column_") for column in table.columns)


def _describe_joined(column: Column, name: str, null_count: int) -> Column:
    """Return a column of the labels file as the joined table has it: renamed, and with so many more nulls."""
    field = column.field.with_name(name)
    if not null_count:
        return replace(column, field=field)
    return replace(column.with_nulls(null_count), field=field.with_nullable(True))


def _find_differently_spelled(labels: Union, columns: Sequence[Column], context: Context) -> set[str]:
    """Return the columns whose text follows other rules in one labels file than in another, so it can't be mixed."""
    files = [reader for reader in labels.readers if reader.rows]
    if len(files) < 2:
        return set()
    first_rows = [next(file.chunks(columns, range(1), context)).load().columns for file in files]
    return {
        column.name
        for column, *cells_by_file in zip(columns, *first_rows, strict=True)
        if len({cells.decoder for cells in cells_by_file}) > 1
    }


# Matching the rows


def _pair_rows(features: Reader, labels: Reader, options: InputOptions, context: Context) -> Pairing:
    """Find each row's label. A row without one gets nulls under --unmatched null, and is otherwise left out."""
    if options.on is None:
        label_rows = _match_by_position(features, labels, context)
        _check_same_order(features, labels, label_rows, context)
    else:
        label_rows = _match_by_key(features, labels, options.on, options.unmatched, context)
    if label_rows is None or label_rows.min(initial=0) >= 0:
        return Pairing(label_rows=label_rows)
    matched = np.flatnonzero(label_rows >= 0)
    if options.unmatched == "null":
        return Pairing(label_rows=label_rows[matched], labelled=matched)
    return Pairing(feature_rows=matched, label_rows=label_rows[matched])


def _match_by_position(features: Reader, labels: Reader, context: Context) -> Ints | None:
    """Return each row's position in the labels, or -1 if its label was rejected. None means its own position."""
    count = _count_records(features)
    label_count = _count_records(labels)
    if count != label_count:
        if abs(count - label_count) == 1:
            hint = (
                "check that each has a header line, or neither; "
                f"{flag('--no-labels-header')} says the labels have none"
            )
        else:
            hint = f"match them by a key with {flag('--on')}"
        raise InputError(
            f"{features.name} has {counted(count, 'row')} but {labels.name} has {label_count:,}, "
            f"so labels can't be matched by position; {hint}"
        )
    if not (features.rejected or labels.rejected):
        return None
    context.budget.reserve(prices.matching_by_position(count))
    label_of_record = np.full(count, -1, np.int64)
    label_of_record[kept_row_ids(labels.rows, labels.rejected)] = np.arange(labels.rows)
    return label_of_record[kept_row_ids(features.rows, features.rejected)]


def _check_same_order(features: Reader, labels: Reader, matches: Ints | None, context: Context) -> None:
    """Refuse to match by position if a column of both files, such as an id, shows that their rows differ."""
    position_of = {column.name: position for position, column in enumerate(features.columns)}
    shared_columns = [column for column in labels.columns if column.name in position_of]
    if not (shared_columns and _has_named_columns(labels)):
        return
    feature_rows = np.arange(features.rows) if matches is None else np.flatnonzero(matches >= 0)
    label_rows = feature_rows if matches is None else matches[feature_rows]
    for column in shared_columns:
        position = position_of[column.name]
        in_features = _read_to_compare(features, features.columns[position], feature_rows, context)
        in_labels = _read_to_compare(labels, column, label_rows, context)
        differs = text.as_mask(pc.not_equal(in_features, in_labels))
        if not differs.any():
            continue
        first_difference = int(differs.argmax())
        row = kept_row_ids(features.rows, features.rejected)[feature_rows[first_difference]]
        label_value = quoted(in_labels[first_difference].as_py())
        feature_value = quoted(in_features[first_difference].as_py())
        raise InputError(
            f"{labels.name}, row {row}: column {quoted(column.name)} is {label_value}, but "
            f"{feature_value} in {features.name}, so the labels may be in another order",
            f"match them by it with {flag('--on', column.name)}, or if the two columns are unrelated, "
            f"pass {flag('--rename', f'{position}=NAME')}",
        )


def _read_to_compare(table: Reader, column: Column, rows: Ints, context: Context) -> pa.Array:
    """Return these rows of a column as text that is equal wherever the values are."""
    (values,) = read_values(
        table, [column], context, f"comparing column {quoted(column.name)} of the two files"
    )
    return canonical_text(values).take(rows)


def _match_by_key(features: Reader, labels: Reader, wanted: str, unmatched: str, context: Context) -> Ints:
    """Return the position in the labels of each row's key, or -1. `unmatched` is the rule of --unmatched."""
    feature_key = _find_join_key(features, wanted)
    label_key = _find_join_key(labels, wanted)
    type = common_type(working_type(feature_key.type), working_type(label_key.type))
    if type is not None and pa.types.is_nested(type):
        raise OptionError(
            f"{flag('--on')}: column {quoted(feature_key.name)} holds {type}, which can't be a key"
        )
    context.budget.reserve(prices.matching_by_key(max(features.rows, labels.rows)))
    feature_keys = _read_keys(features, feature_key, type, context)
    _check_keys(features, feature_key, feature_keys, may_be_null=unmatched != "error")
    label_keys = _read_keys(labels, label_key, type, context)
    _check_keys(labels, label_key, label_keys, may_be_null=False)

    matches = pc.index_in(feature_keys, label_keys)
    _report_unmatched(features, labels, feature_keys.filter(matches.is_null()), unmatched, context)
    if unused_count := labels.rows - (len(matches) - matches.null_count):
        unused = label_keys.filter(pc.invert(pc.is_in(label_keys, feature_keys)))
        context.note(
            f"{labels.name}: ignoring {counted(unused_count, 'key')} that {features.name} lacks, "
            f"such as {_list_keys(unused)}"
        )
    positions: Ints = matches.cast(pa.int64()).fill_null(-1).to_numpy()
    return positions


def _report_unmatched(
    features: Reader, labels: Reader, keys: pa.Array, unmatched: str, context: Context
) -> None:
    """Raise an error for these keys, which have no label, or give a note if --unmatched allows them."""
    if unmatched == "error" and len(keys) <= len(labels.rejected):
        # A key that appears in a rejected record of the labels is accounted for.
        rejected_words = {word for bad_record in labels.rejected for word in _split_words(bad_record.record)}
        is_unexplained = [not rejected_words.issuperset(_split_words(str(key))) for key in _to_python(keys)]
        keys = keys.filter(pa.array(is_unexplained, pa.bool_()))
    if not len(keys):
        return
    count = counted(len(keys), "key")
    problem = f"{labels.name} has no label for {count} of {features.name}, such as {_list_keys(keys)}"
    if unmatched == "error":
        raise InputError(
            problem,
            f"{flag('--unmatched drop')} leaves those rows out, and {flag('--unmatched null')} keeps them",
        )
    outcome = "are left out" if unmatched == "drop" else "get null labels"
    context.note(f"{problem}; those rows {outcome}")


def _read_keys(table: Reader, column: Column, type: pa.DataType | None, context: Context) -> pa.Array:
    """Read a key column in the `type` that both files' keys share. If they share none, read it as it is written."""
    wanted = column
    if type is None and column.stats is not None:
        wanted = replace(column, field=column.field.with_type(pa.string()))
    (keys,) = read_values(table, [wanted], context, f"{table.name}: the keys")
    plain_keys = getattr(keys, "storage", keys)
    plain_type = text.TEXT if type is None else getattr(type, "storage_type", type)
    try:
        return plain_keys.cast(plain_type)
    except pa.ArrowException as error:
        raise InputError(
            f"{table.name}: the keys in {quoted(column.name)} are {column.type}, "
            f"unlike the other file's; use {flag('--types')}"
        ) from error


def _check_keys(table: Reader, column: Column, keys: pa.Array, may_be_null: bool) -> None:
    """Refuse keys that are repeated, or that are missing."""
    if keys.null_count and not may_be_null:
        row = kept_row_ids(table.rows, table.rejected)[text.as_mask(keys.is_null()).argmax()]
        raise InputError(
            f"{table.name}, row {row}: the key {quoted(column.name)} is missing "
            f"({counted(keys.null_count, 'row')} in all)"
        )
    counts = pc.value_counts(keys.drop_null())
    if len(counts) < len(keys) - keys.null_count:
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
        raise InputError(
            f"{table.name}: column {quoted(column.name)} has {counted(len(repeated), 'duplicate key')}, "
            f"such as {_list_keys(repeated)}; {flag('--on')} needs each key once"
        )


def _list_keys(keys: pa.Array) -> str:
    """Return the first few keys, for a message."""
    return listed(_to_python(keys[:3]))


def _to_python(keys: pa.Array) -> list[object]:
    """Return keys as Python values. Times become text, since Python's own have no nanoseconds."""
    if pa.types.is_temporal(keys.type):
        keys = keys.cast(text.TEXT)
    return list(keys.to_pylist())


def _split_words(line: str) -> list[str]:
    return re.findall(r"\w+", line)
