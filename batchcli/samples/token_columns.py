"""The columns that go with a list of tokens: which they are, and what their names mean to transformers and PyTorch."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints, bounds_of, positions_within
from batchcli.core.arrow_types import is_encoded, is_list, list_parts, numpy_type, with_items
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import flag, quoted
from batchcli.core.passes import row_ids_at
from batchcli.core.table import Table
from batchcli.formats.output_options import OutputOptions
from batchcli.plan.options import OrderOptions
from batchcli.plan.token_options import IGNORED_LABEL
from batchcli.transform.casts import cast_numbers

_LABELS = re.compile(r"(?:.*_)?labels?|label_ids", re.IGNORECASE)
# In these masks, 1 marks what the model should pass over.
_INVERTED_MASKS = re.compile(r"(?:.*_)?(?:special_tokens_mask|key_padding_mask)", re.IGNORECASE)
_PADDED_WITH_ZERO = re.compile(r"(?:.*_)?(?:masks?|token_type_ids|segment_ids|position_ids)", re.IGNORECASE)


def is_token_labels(column: Column) -> bool:
    """Whether a list column holds a numeric label for each token."""
    item = column.type.value_type
    return bool(_LABELS.fullmatch(column.name)) and (pa.types.is_integer(item) or pa.types.is_floating(item))


def conventional_padding(column: Column) -> pa.Array | None:
    """Return the one value that makes a model ignore the padding of this list column, if its name implies one."""
    item = column.type.value_type
    if is_token_labels(column):
        return ignored_label(column)
    if not (pa.types.is_integer(item) or pa.types.is_floating(item) or pa.types.is_boolean(item)):
        return None
    if _INVERTED_MASKS.fullmatch(column.name):
        return pa.array(np.ones(1, numpy_type(item)))
    if _PADDED_WITH_ZERO.fullmatch(column.name):
        return pa.array(np.zeros(1, numpy_type(item)))
    return None


def ignored_label(column: Column) -> pa.Array:
    """Return `IGNORED_LABEL` in the type of a list column's items."""
    item = column.type.value_type
    if pa.types.is_unsigned_integer(item):
        raise OptionError(
            f"column {quoted(column.name)} holds {item}, so it can't take {IGNORED_LABEL}, "
            "the label that a model ignores",
            f"pass {flag('--dtype', f'{column.name}=int64')}",
        )
    return pa.array(np.full(1, IGNORED_LABEL, numpy_type(item)))


def find_aligned_columns(table: Table, option: str, context: Context) -> set[str]:
    """Return the columns whose lists have the length of --length in every row. `option` is the flag that needs them."""
    aligned, _ = compare_lengths(table, option, context)
    return aligned


def compare_lengths(table: Table, option: str, context: Context) -> tuple[set[str], dict[str, str]]:
    """Return the list columns that are as long as --length in every row, and for each other one, a row that is not."""
    (key,) = table.keys["length"]
    if not (holds_lists(key.type) or pa.types.is_integer(key.type) or pa.types.is_floating(key.type)):
        raise OptionError(
            f"{option} works on lists of tokens, but {flag('--length')} names {quoted(key.name)}, which is {key.type}",
            f"{flag('--tokenizer')} makes tokens of text, and {flag('--types COL=json')} reads lists from text",
        )
    lists = [column for column in table.columns if holds_lists(column.type)]
    mismatches = _find_mismatches(table, key, lists, context)
    aligned = {column.name for column in lists if column.name not in mismatches}
    if not aligned:
        examples = [f": in {quoted(name)}, {example}" for name, example in mismatches.items()]
        raise OptionError(
            f"{option} finds no list column as long as {quoted(key.name)}{''.join(examples[:1])}"
        )
    return aligned, mismatches


def narrow_ids(table: Table, order: OrderOptions, output: OutputOptions, context: Context) -> Table:
    """Return the table with its ids in the type that a token file stores them in."""
    from batchcli.formats.token_files import choose_id_type

    vocabulary_size = order.tokenizer_files.vocabulary_size if order.tokenizer_files else None
    item = choose_id_type(table, output, vocabulary_size, context)
    (ids,) = table.columns
    if ids.type.value_type == item:
        return table
    narrowed = ids.then(pa.list_(item), partial(cast_numbers, item, ids.name), may_refuse=True)
    return replace(table, columns=[narrowed])


def copy_tokens(
    tokens: Column, name: str, item: pa.DataType, convert: Callable[[pa.Array], pa.Array]
) -> Column:
    """Return a new column whose lists are as long as those of `tokens`, with the items that `convert` makes of them."""
    made = tokens.then(
        pa.list_(item), lambda lists, row_ids: with_items(lists, convert(list_parts(lists)[1]))
    )
    return replace(made, field=made.field.with_name(name))


def _find_mismatches(table: Table, key: Column, lists: Sequence[Column], context: Context) -> dict[str, str]:
    """Describe, for each list column that has one, the first row in which it is not as long as the key."""
    other_lists = [column for column in lists if column.name != key.name]
    if not other_lists:
        return {}
    mismatches: dict[str, str] = {}
    start = 0
    for key_lengths, *other_lengths in table.summarise([key, *other_lists], _measure_columns, context):
        for column, lengths in zip(other_lists, other_lengths, strict=True):
            differing = np.flatnonzero(lengths != key_lengths)
            if len(differing) and column.name not in mismatches:
                first = differing[0]
                row = row_ids_at(table.row_ids, start + differing)[0]
                mismatches[column.name] = (
                    f"row {row} has {lengths[first]:,} items, not {key_lengths[first]:,.0f}"
                )
        start += len(key_lengths)
    return mismatches


def refuse_mismatches(key: Column, joined: Sequence[Column], table: Table, context: Context) -> Table:
    """Check later rows of a stream, whose first rows have decided which lists are joined."""
    for name, example in _find_mismatches(table, key, joined, context).items():
        raise InputError(
            f"{quoted(name)} was as long as {quoted(key.name)} in the stream's first rows, but {example}",
            f"{flag('--exclude')} leaves it out",
        )
    return table


def truncate_lists(table: Table, names: Collection[str], longest: int) -> Table:
    """Return the table with the lists of these columns cut to `longest` items."""

    def truncate(column: Column) -> Column:
        return column.then(list_of(column.type.value_type), partial(_cut_lists, longest))

    truncated = {column.name: truncate(column) for column in table.columns if column.name in names}
    return table.with_columns(truncated)


def _cut_lists(longest: int, lists: pa.Array, row_ids: Ints) -> pa.Array:
    """Return each list's first `longest` items."""
    lengths = list_lengths(lists)
    if lengths.max(initial=0) <= longest:
        return lists
    starts, items = list_parts(lists)
    kept_lengths = np.minimum(lengths, longest)
    places = np.repeat(starts[:-1], kept_lengths) + positions_within(kept_lengths)
    return pa.LargeListArray.from_arrays(
        text.from_numpy(bounds_of(kept_lengths)), items.take(text.from_numpy(places))
    )


def list_of(item: pa.DataType) -> pa.DataType:
    """Return the type of a list of these items, without any dictionary encoding."""
    return pa.list_(item.value_type if is_encoded(item) else item)


def holds_lists(type: pa.DataType) -> bool:
    return bool(is_list(type) or pa.types.is_fixed_size_list(type))


def _measure_columns(arrays: list[pa.Array]) -> list[Ints]:
    """Return the lengths of each array of lists, and the values of an array of numbers."""
    return [
        list_lengths(array) if holds_lists(array.type) else array.to_numpy(zero_copy_only=False)
        for array in arrays
    ]


def list_lengths(lists: pa.Array) -> Ints:
    """Return the length of each list. A missing list counts as an empty one."""
    lengths: Ints = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    return lengths
