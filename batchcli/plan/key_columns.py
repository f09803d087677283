"""Reads the columns that planning goes by, checks them, and turns them into classes, groups, weights or lengths."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import NoReturn

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import prices, text
from batchcli.core.arrays import Floats, Ints, Mask, link_pairs
from batchcli.core.arrow_types import is_bytes, is_list, is_text, is_vector, working_type
from batchcli.core.canonical import comparable_json
from batchcli.core.categories import note_lookalikes, refuse_merged_codes
from batchcli.core.cell_kinds import Notation
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.forced_types import read_as
from batchcli.core.messages import counted, flag, flag_of, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.core.passes import read_values, row_ids_at
from batchcli.core.plan import Partitions
from batchcli.core.table import Table
from batchcli.core.value_text import as_categories, scalar_text, unwrap_values
from batchcli.plan.keys import Categories, Keys, LabelSets
from batchcli.plan.options import OrderOptions

_LONGEST_ROW = 2**31 - 1

PartitionValues = tuple[str | None, ...]


class KeyColumn:
    """The values of a column that an option names, for the rows that take part."""

    def __init__(
        self, option: str, name: str, values: pa.Array, row_ids: Ints | None, reporter: Reporter
    ) -> None:
        self.name = name
        self.values = values
        self._flag = flag_of(option)
        self._row_ids = row_ids
        self._reporter = reporter

    @property
    def is_number(self) -> bool:
        type = self.values.type
        return bool(types.is_integer(type) or types.is_floating(type) or types.is_decimal(type))

    def to_classes(self, bins: int | None = None) -> Categories:
        """Return a class for each value, or for each of `bins` quantiles of a number. Missing values are one class."""
        classes, missing = self._encode(is_each_missing_apart=False)
        if bins and self.is_number and classes.count - bool(missing) > bins:
            classes = self._cut_into_quantiles(bins)
        if missing:
            self._note(
                f"{counted(missing, 'row with no class counts', 'rows with no class count')} as one more class"
            )
        rows = len(classes.codes)
        if rows >= 20 and 2 * classes.count > rows:
            hint = (
                f" {flag('--stratify-bins')} cuts a number into classes"
                if self.is_number and not bins
                else ""
            )
            self._note(f"it has {classes.count:,} classes in {rows:,} rows; is it a class column?{hint}")
        return classes

    def _cut_into_quantiles(self, bins: int) -> Categories:
        """Bin the numbers as pandas' qcut does: a value that equals a quantile is in the bin below it."""
        numbers = self.values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        is_missing = np.isnan(numbers)
        ranked = np.sort(numbers[~is_missing])
        tops = ranked[np.arange(1, bins + 1) * (len(ranked) - 1) // bins]
        bin_of_row = np.where(is_missing, bins, tops.searchsorted(numbers))
        return _renumber(bin_of_row, lambda bin: f"up to {tops[bin]:g}" if bin < bins else "(missing)")

    def to_label_sets(self) -> LabelSets:
        """Return each item of a row's list as one of its labels, or for another column, its value as its only one."""
        values = self.values
        rows = np.arange(len(values))
        if is_vector(values.type):
            rows = np.repeat(rows, pc.list_value_length(values).fill_null(0).to_numpy())
            values = unwrap_values(values.flatten())
        values = comparable_json(values) if types.is_nested(values.type) else as_categories(values)
        encoded = pc.dictionary_encode(values)
        names = encoded.dictionary
        note_lookalikes(self.name, names, self._reporter)
        count = max(len(names), 1)
        codes = encoded.indices.drop_null().to_numpy()
        rows, codes = np.divmod(np.unique(rows[text.as_mask(values.is_valid())] * count + codes), count)
        return LabelSets(
            rows, Categories(codes, len(names), lambda code: scalar_text(names[code : code + 1])[0].as_py())
        )

    def to_groups(self) -> Categories:
        """Return a group for each value. A row with a missing value is a group of its own."""
        groups, missing = self._encode(is_each_missing_apart=True)
        if missing:
            self._note(
                counted(
                    missing, "row with no group counts as a group", "rows with no group count as a group each"
                )
            )
        return groups

    def to_series(self) -> Categories:
        """Return a series for each value. A row must have one."""
        series, missing = self._encode(is_each_missing_apart=False)
        if missing:
            is_nested = types.is_nested(self.values.type)
            values = self.values if is_nested else as_categories(self.values)
            self.refuse_rows(text.as_mask(values.is_null()), "names no series")
        return series

    def _encode(self, is_each_missing_apart: bool) -> tuple[Categories, int]:
        """Number the distinct values in order of appearance. Also return how many rows have a missing value."""
        is_nested = types.is_nested(self.values.type)
        values = comparable_json(self.values) if is_nested else as_categories(self.values)
        encoded = pc.dictionary_encode(values, null_encoding="encode")
        codes = encoded.indices.to_numpy().astype(np.int64)
        names = encoded.dictionary
        note_lookalikes(self.name, names, self._reporter)
        name_of_code = np.arange(len(names))
        if is_each_missing_apart and values.null_count:
            codes, name_of_code = _separate_missing(codes, text.as_mask(values.is_null()))

        def name_of(code: int) -> object:
            return scalar_text(names.slice(name_of_code[code], 1))[0].as_py() or "(missing)"

        return Categories(codes, len(name_of_code), name_of), values.null_count

    def to_numbers(self, noun: str) -> Floats:
        """Return finite numbers, 0 or more. An error says that any other value can't be a `noun`."""
        values = self.values
        if is_text(values.type):
            values, is_wrong = read_as(values, "float", Notation())
            self.refuse_rows(is_wrong, f"is not a number, so it can't be a {noun}")
        elif not (self.is_number or types.is_boolean(values.type) or types.is_null(values.type)):
            self.refuse_type(noun)
        numbers: Floats = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        is_valid = np.isfinite(numbers) & (numbers >= 0)
        self.refuse_rows(~is_valid, f"can't be a {noun}, which must be a finite number, 0 or more")
        return numbers

    def to_lengths(self) -> Ints:
        numbers = self.to_numbers("length")
        is_wrong = (numbers % 1 != 0) | (numbers > _LONGEST_ROW)
        self.refuse_rows(is_wrong, "can't be a length, which must be a whole number below 2^31")
        return numbers.astype(np.int64)

    def refuse_type(self, noun: str) -> NoReturn:
        raise OptionError(
            f"{self._flag}: column {quoted(self.name)} is {self.values.type}, which can't be a {noun}"
        )

    def refuse_rows(self, is_wrong: Mask, why: str) -> None:
        """Raise an error that names the first wrong row, if there is one. `why` follows its value."""
        if not is_wrong.any():
            return
        row = int(is_wrong.argmax())
        value = self.values[row].as_py()
        row_id = row if self._row_ids is None else self._row_ids[row]
        shown = "a missing value" if value is None else quoted(value)
        raise InputError(f"{self._flag}: column {quoted(self.name)}, row {row_id}: {shown} {why}")

    def _note(self, message: str) -> None:
        self._reporter.note(f"column {quoted(self.name)}: {message}")


def _separate_missing(codes: Ints, is_missing: Mask) -> tuple[Ints, Ints]:
    """Give each missing row a code of its own, keeping the order of appearance. Also return each new code's old one."""
    is_first_of_code = codes > np.maximum.accumulate(np.append(-1, codes[:-1]))
    starts_code = is_missing | is_first_of_code
    old_codes = codes[starts_code]
    latest_code = np.cumsum(starts_code) - 1
    new_code_of_old = np.zeros(codes.max() + 1, np.int64)
    new_code_of_old[old_codes] = latest_code[starts_code]
    return np.where(is_missing, latest_code, new_code_of_old[codes]), old_codes


def _renumber(numbers: Ints, name_of: Callable[[int], object]) -> Categories:
    """Return a category for each distinct number, in order of appearance. `name_of` takes one of the numbers."""
    encoded = pc.dictionary_encode(text.from_numpy(numbers))
    distinct = encoded.dictionary.to_numpy()
    codes = encoded.indices.to_numpy().astype(np.int64)
    return Categories(codes, len(distinct), lambda code: name_of(int(distinct[code])))


def _cross_classes(first: Categories, second: Categories) -> Categories:
    """Return a class for each pair of classes that occurs."""
    # The names must not keep the codes alive.
    count = second.count
    first_name_of = first.name_of
    second_name_of = second.name_of
    pairs = first.codes * count + second.codes
    return _renumber(pairs, lambda pair: f"{first_name_of(pair // count)}, {second_name_of(pair % count)}")


def _join_label_sets(first: LabelSets, second: LabelSets) -> LabelSets:
    """Return the labels of two columns as one set for each row."""
    first_count = first.labels.count

    def name_of(code: int) -> object:
        return first.labels.name_of(code) if code < first_count else second.labels.name_of(code - first_count)

    rows = np.append(first.rows, second.rows)
    codes = np.append(first.labels.codes, second.labels.codes + first_count)
    order = np.argsort(rows, kind="stable")
    return LabelSets(rows[order], Categories(codes[order], first_count + second.labels.count, name_of))


def _link_groups(first: Categories, second: Categories) -> Categories:
    """Merge the groups of `first` that share a group of `second`, and so on along any chain."""
    lowest_in_second = np.full(second.count, first.count)
    np.minimum.at(lowest_in_second, second.codes, first.codes)
    roots = link_pairs(np.arange(first.count), lowest_in_second[second.codes], first.codes)
    return _renumber(roots[first.codes], first.name_of)


def add_groups(keys: Keys, numbers: Ints, name_of: Callable[[int], object]) -> Keys:
    """Return the keys with the rows that share a number in one group, merged with any groups that they have."""
    groups = _renumber(numbers, name_of)
    return replace(keys, groups=groups if keys.groups is None else _link_groups(keys.groups, groups))


def _value_type(column: Column) -> pa.DataType:
    """Return the type of a column's values, without any dictionary or extension type around them."""
    return unwrap_values(pa.nulls(0, working_type(column.type))).type


def _measure_lengths(column: Column, values: pa.Array) -> pa.Array:
    """Return the lengths of a --length column's texts or lists, with 0 for a missing one. Numbers stay as they are."""
    # Counting the characters of numbers that have a stray word among them would make any cap meaningless.
    if column.stats and not column.is_forced and column.stats.why_text(column.name):
        return values
    type = _value_type(column)
    if is_list(type) or types.is_fixed_size_list(type):
        return pc.list_value_length(values).fill_null(0)
    if is_text(type):
        return pc.utf8_length(values).fill_null(0)
    return pc.binary_length(values).fill_null(0) if is_bytes(type) else values


def row_lengths(values: pa.Array, column: Column, row_ids: Ints) -> Ints:
    """Return the checked lengths of some rows of a --length column."""
    lengths = _measure_lengths(column, unwrap_values(values))
    return KeyColumn("length", column.name, lengths, row_ids, Reporter()).to_lengths()


class KeyColumns:
    """The columns of --weights, --stratify, --group, --length, --time and --series, read in one pass over the table."""

    def __init__(self, table: Table, options: OrderOptions, context: Context) -> None:
        self._table = table
        self._bins = options.stratify_bins
        self._uses_classes = options.uses_classes
        self._stratifies_holdout = options.stratify is not None and bool(options.split_names)
        self._context = context
        self._columns = _list_key_columns(table, options)
        naming_options = ("group", "series") if self._bins else ("group", "series", "stratify")
        naming_columns = [column for option, column in self._columns if option in naming_options]
        refuse_merged_codes(table.source, naming_columns, context)
        self._arrays = _read_key_columns(table, self._columns, context) if self._columns else []

    def named_by(self, option: str, rows: Ints | None) -> list[KeyColumn]:
        """Return the columns that an option names, for these rows, or for all if `rows` is None."""
        columns = []
        for (column_option, column), values in zip(self._columns, self._arrays, strict=True):
            if column_option == option:
                selected = values if rows is None else text.take_rows(values, rows)
                columns.append(KeyColumn(option, column.name, selected, self._row_ids(rows), self._context))
        return columns

    def make_keys(self, rows: Ints | None) -> Keys:
        """Return the keys of these rows, or of all if `rows` is None."""
        class_columns = self.named_by("stratify", rows)
        has_label_sets = self._stratifies_holdout and any(
            is_vector(column.values.type) for column in class_columns
        )
        return Keys(
            self._table.rows if rows is None else len(rows),
            classes=None if has_label_sets and not self._uses_classes else self._make_classes(class_columns),
            label_sets=reduce(_join_label_sets, map(KeyColumn.to_label_sets, class_columns))
            if has_label_sets
            else None,
            groups=self._make_groups(self.named_by("group", rows)),
            weights=next((column.to_numbers("weight") for column in self.named_by("weights", rows)), None),
            lengths=next((column.to_lengths() for column in self.named_by("length", rows)), None),
            row_ids=self._row_ids(rows),
            series=self._make_series(self.named_by("series", rows)),
        )

    def _row_ids(self, rows: Ints | None) -> Ints | None:
        return self._table.row_ids if rows is None else row_ids_at(self._table.row_ids, rows)

    def _make_classes(self, columns: Sequence[KeyColumn]) -> Categories | None:
        if not columns:
            return None
        if self._bins and not any(column.is_number for column in columns):
            names = listed(column.name for column in columns)
            raise OptionError(f"{flag('--stratify-bins')} cuts numbers, and {names} holds none")
        return reduce(_cross_classes, (column.to_classes(self._bins) for column in columns))

    def _make_series(self, columns: Sequence[KeyColumn]) -> Categories | None:
        return reduce(_cross_classes, (column.to_series() for column in columns)) if columns else None

    def _make_groups(self, columns: Sequence[KeyColumn]) -> Categories | None:
        if not columns:
            return None
        groups = reduce(_link_groups, (column.to_groups() for column in columns))
        if len(columns) > 1 and groups.count:
            self._context.note(
                f"shared values of {listed(column.name for column in columns)} link the rows into "
                f"{counted(groups.count, 'group')}; the largest has {counted(int(groups.sizes.max()), 'row')}"
            )
        return groups


def _list_key_columns(table: Table, options: OrderOptions) -> list[tuple[str, Column]]:
    """Return the columns that planning goes by, each with the option that names it. Classes default to the label."""
    key_options = (*options.keys, "time", "series")
    columns = [
        (option, column)
        for option, option_columns in table.keys.items()
        if option in key_options
        for column in option_columns
    ]
    if options.uses_classes and options.stratify is None:
        if len(table.labels) != 1:
            user = flag("--max-per-class") if options.max_per_class else flag("--sampler", options.sampler)
            raise OptionError(
                f"{user} needs one class column: name it with {flag('--label')} or {flag('--stratify')}"
            )
        columns += [("stratify", column) for column in table.columns if column.name in table.labels]
    return columns


def _read_key_columns(
    table: Table, columns: Sequence[tuple[str, Column]], context: Context
) -> list[pa.Array]:
    """Return an array for each entry of `columns`. A column that two options name is read once."""
    distinct = {column.name: column for _, column in columns}

    def reduce_chunk(arrays: list[pa.Array]) -> list[pa.Array]:
        by_name = dict(zip(distinct, map(unwrap_values, arrays), strict=True))
        # The text of a --length column may be most of the table, so only its lengths are kept.
        return [
            _measure_lengths(column, by_name[column.name]) if option == "length" else by_name[column.name]
            for option, column in columns
        ]

    return read_values(
        table.source, list(distinct.values()), context, f"the key {listed(distinct)}", reduce_chunk
    )


def read_partitions(table: Table, context: Context) -> tuple[Partitions, Ints]:
    """Return the values of --partition-by in order of appearance, and each row's place among them.

    The values are those that the output will have, after any transform.
    """
    output_columns = {column.name: column.compared_by or column for column in table.columns}
    columns = {column.name: output_columns.get(column.name, column) for column in table.keys["partition_by"]}
    for column in columns.values():
        if types.is_nested(_value_type(column)):
            raise OptionError(
                f"{flag('--partition-by')} needs single values, but column {quoted(column.name)} holds {column.type}"
            )
    code_of: dict[PartitionValues, int] = {}
    codes = np.empty(table.rows, np.int64)
    start = 0
    characters = 0
    for distinct_values, places in table.summarise(list(columns.values()), _find_distinct, context):
        for values in distinct_values:
            if values not in code_of:
                code_of[values] = len(code_of)
                characters += sum(len(value) for value in values if value)
        distinct_codes = np.array([code_of[values] for values in distinct_values], np.int64)
        codes[start : start + len(places)] = distinct_codes[places]
        start += len(places)
        context.budget.reserve(prices.partition_names(len(code_of), characters))
    return Partitions(list(columns), list(code_of)), codes


def _find_distinct(arrays: list[pa.Array]) -> tuple[list[PartitionValues], Ints]:
    """Return a chunk's distinct rows as text, in order of appearance, and each row's place among them."""
    texts = [scalar_text(unwrap_values(array)) for array in arrays]
    places = np.zeros(len(texts[0]), np.int64)
    for column in texts:
        codes = pc.dictionary_encode(column, null_encoding="encode").indices.to_numpy()
        places = (
            pc.dictionary_encode(pa.array(places * len(places) + codes)).indices.to_numpy().astype(np.int64)
        )
    first_rows = pa.array(np.unique(places, return_index=True)[1])
    return list(zip(*(column.take(first_rows).to_pylist() for column in texts), strict=True)), places
