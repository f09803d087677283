"""LIBSVM and SVMlight: `LABEL [qid:N] INDEX:VALUE ... [# comment]`.

A parsed block stays sparse, as four arrays: each row's labels, its query, its indices and its values. Each index
becomes a column only when rows are asked for. Where the lines are copied and no feature is used, none does,
and rows are compared by one column of text, `features`, which spells each row's pairs in a standard way.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, reduce
from itertools import chain, islice
from operator import or_
from typing import Self

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints, Mask
from batchcli.core.arrow_types import list_parts
from batchcli.core.cell_kinds import Notation
from batchcli.core.context import Context
from batchcli.core.errors import InputError
from batchcli.core.forced_types import read_as
from batchcli.core.messages import flag, quoted
from batchcli.core.passes import read_values
from batchcli.core.plan import Plan, Schedule
from batchcli.core.record import record
from batchcli.core.table import Table
from batchcli.formats.input_options import DenseNeed
from batchcli.formats.lines.reader import LineFile, ParsedLines, take_only_items, would_be_rounded
from batchcli.formats.lines.signs import LIBSVM_LABELS, LIBSVM_PAIR
from batchcli.formats.reader import MOST_COLUMNS, Note
from batchcli.formats.text.records import Records

_QUERY = "qid:[0-9]{1,18}"
# A row in which one space follows each word.
_ROW = f"(?:{LIBSVM_LABELS} )?(?:{_QUERY} )?(?:{LIBSVM_PAIR} )*"
# Index 0, the label and the query are columns too.
_LARGEST_COLUMN = MOST_COLUMNS - 3
_LARGEST_INDEX = 2**32 - 1


@record
class _Seen:
    """What the rows so far have shown about the columns. `a | b` is what the rows of both have shown."""

    first_index: int = 1
    last_index: int = 0
    has_queries: bool = False
    has_several_labels: bool = False
    has_float_labels: bool = False

    def __or__(self, other: "_Seen") -> "_Seen":
        return _Seen(
            min(self.first_index, other.first_index),
            max(self.last_index, other.last_index),
            self.has_queries or other.has_queries,
            self.has_several_labels or other.has_several_labels,
            self.has_float_labels or other.has_float_labels,
        )


class LibsvmFile(LineFile):
    _seen = _Seen()

    @cached_property
    def _dense_need(self) -> DenseNeed | None:
        return self.options.find_dense_need()

    @property
    def _is_only_copied(self) -> bool:
        return super()._is_only_copied and not self.options.compares_rows

    def block_bytes(self, context: Context) -> int:
        # Each word gets offsets of its own, several times over.
        return context.chunk_size(1) // 4 + 1

    def are_rows(self, records: Records) -> Mask:
        is_empty = pc.match_substring_regex(records.text.view(pa.large_binary()), "^[[:space:]]*(#|$)")
        return super().are_rows(records) & ~text.as_mask(is_empty)

    def parse_lines(self, lines: pa.Array) -> ParsedLines:
        """Parse lines such as `1 qid:7 3:0.5 9:2` into four arrays: each row's labels, query, indices and values."""
        errors: dict[int, str] = {}
        normalized_lines = _normalize_and_check(lines, errors)
        bounds, words = list_parts(pc.split_pattern(normalized_lines, " "))
        word_rows = np.repeat(np.arange(len(lines)), np.diff(bounds))
        is_query = text.as_mask(pc.starts_with(words, "qid:"))
        is_pair = text.as_mask(pc.match_substring(words, ":")) & ~is_query
        is_labels = ~is_pair & ~is_query & (text.byte_lengths(words) > 0)

        pair_rows = word_rows[is_pair]
        pairs = pc.split_pattern(words.filter(text.from_numpy(is_pair)), ":")
        indices = _parse_indices(pc.list_element(pairs, 0), pair_rows, errors)
        values = _parse_floats(pc.list_element(pairs, 1), pair_rows, errors)
        _check_repeated_indices(indices, pair_rows, errors)

        label_bounds, label_words = list_parts(
            pc.split_pattern(words.filter(text.from_numpy(is_labels)), ",")
        )
        label_rows = np.repeat(word_rows[is_labels], np.diff(label_bounds))
        labels = _parse_floats(label_words, label_rows, errors)
        query_words = words.filter(text.from_numpy(is_query))
        queries = pc.utf8_slice_codeunits(query_words, len("qid:")).cast(pa.int64())
        # If no feature is used, the pairs have been checked above, and only index 0 is still of interest.
        keeps_pair = (indices == 0) | bool(self._dense_need or self.options.compares_rows)
        arrays = [
            _group_by_row(labels, label_rows, len(lines)),
            take_only_items(_group_by_row(queries, word_rows[is_query], len(lines))),
            _group_by_row(text.from_numpy(indices[keeps_pair]), pair_rows[keeps_pair], len(lines)),
            _group_by_row(text.from_numpy(values.to_numpy()[keeps_pair]), pair_rows[keeps_pair], len(lines)),
        ]
        return ParsedLines(arrays, errors=errors)

    def observe(self, arrays: list[pa.Array]) -> None:
        """Record in `_seen` what these parsed rows show about the range of indices and the labels' type."""
        label_lists, queries, index_lists, _ = arrays
        label_bounds, label_items = list_parts(label_lists)
        labels = label_items.to_numpy()
        indices = list_parts(index_lists)[1].to_numpy()
        self._seen |= _Seen(
            first_index=int(indices.min(initial=1)),
            last_index=int(indices.max(initial=0)),
            has_queries=queries.null_count < len(queries),
            has_several_labels=bool(np.diff(label_bounds).max(initial=0) > 1),
            has_float_labels=not ((np.abs(labels) <= 2**53) & (labels == np.trunc(labels))).all(),
        )
        if self._dense_need and self._seen.last_index > _LARGEST_COLUMN:
            raise InputError(
                f"{self.name}: {self._dense_need.cause} needs a column for each feature, "
                f"but index {self._seen.last_index:,} is beyond the limit of {_LARGEST_COLUMN:,} for that",
                self._dense_need.way_out,
            )

    @classmethod
    def unify_columns(cls, readers: Sequence[Self], context: Context) -> None:
        """Give all the files the same columns. An index that one file never uses is 0 in it, and not missing."""
        cls._check_alike([reader for reader in readers if reader.rows])
        seen = reduce(or_, (reader._seen for reader in readers))
        for reader in readers:
            reader._seen = seen
        super().unify_columns(readers, context)

    @classmethod
    def _check_alike(cls, readers: Sequence[Self]) -> None:
        """Refuse to copy files with and without queries into one, and warn if only some files use index 0."""
        with_queries = [reader for reader in readers if reader._seen.has_queries]
        without_queries = [reader for reader in readers if not reader._seen.has_queries]
        if with_queries and without_queries and readers[0].options.is_verbatim:
            raise InputError(
                f"{with_queries[0].name} has qids and {without_queries[0].name} has none, "
                "so a reader of the joined lines would give rows the wrong qids",
                "give every line a qid, or split the files separately",
            )
        from_zero = [reader for reader in readers if reader._seen.first_index == 0]
        from_one = [reader for reader in readers if reader._seen.first_index > 0]
        if from_zero and from_one:
            message = (
                f"it uses index 0 and {from_one[0].name} never does, so their features may be numbered differently; "
                "each index is taken as it is written"
            )
            from_zero[0].notes.append(Note(message, is_warning=True))

    def make_schema(self) -> pa.Schema:
        seen = self._seen
        label_type = pa.float64() if seen.has_float_labels else pa.int64()
        types = {"label": pa.list_(label_type) if seen.has_several_labels else label_type}
        if seen.has_queries:
            types["qid"] = pa.int64()
        if self._dense_need:
            types |= dict.fromkeys(map(str, range(seen.first_index, seen.last_index + 1)), pa.float64())
        elif self.options.compares_rows:
            types["features"] = pa.string()
        return pa.schema(types)

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        if not self._dense_need:
            return super().block_sizes()
        return ((rows, rows * 8 * len(self.schema)) for rows, _ in super().block_sizes())

    def make_batches(
        self, arrays: list[pa.Array], positions: Sequence[int], context: Context
    ) -> Iterator[pa.RecordBatch]:
        """Turn the sparse rows that `parse_lines` gave into batches of the columns at `positions`."""
        labels, queries, index_lists, value_lists = arrays
        seen = self._seen
        label_and_query = [labels if seen.has_several_labels else take_only_items(labels)]
        if seen.has_queries:
            label_and_query.append(queries)
        if not self._dense_need:
            columns = [
                label_and_query[position]
                if position < len(label_and_query)
                else _spell_pairs(index_lists, value_lists)
                for position in positions
            ]
            yield pa.record_batch(columns, [""] * len(positions))
            return
        # Each wanted column has a row of a dense matrix. All the others share its last row, which is ignored.
        wanted_positions = np.unique(positions)
        matrix_row_of_column = np.full(len(self.schema), len(wanted_positions))
        matrix_row_of_column[wanted_positions] = np.arange(len(wanted_positions))
        batch_rows = max(1, self.step_bytes(len(positions), context) // (8 * len(positions)))
        for start in range(0, len(labels), batch_rows):
            rows = slice(start, start + batch_rows)
            bounds, indices = list_parts(index_lists[rows])
            _, values = list_parts(value_lists[rows])
            value_positions = indices.to_numpy() + (len(label_and_query) - seen.first_index)
            value_rows = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
            matrix = np.zeros((len(wanted_positions) + 1, len(bounds) - 1))
            matrix[matrix_row_of_column[value_positions], value_rows] = values.to_numpy()
            columns = [
                label_and_query[position][rows]
                if position < len(label_and_query)
                else text.from_numpy(matrix[matrix_row_of_column[position]])
                for position in positions
            ]
            yield pa.record_batch(columns, [""] * len(positions))


def watch_queries(table: Table, schedule: Schedule, context: Context) -> Schedule:
    """Return the same schedule, which warns if its first epoch moves the rows of a query apart.

    A stream is not watched, since it is planned a few rows at a time.
    """
    query_columns = [column for column in table.columns if column.name == "qid"]
    if not query_columns or schedule.is_stream:
        return schedule

    def watch(plans: list[Plan]) -> list[Plan]:
        orders = [rank.batches.rows for plan in plans for rank in plan.by_rank()]
        # Rows that keep the input's order are as close together as they were, and need no pass over the file.
        changed_orders = [rows for rows in orders if (np.diff(rows) < 0).any()]
        if changed_orders:
            (values,) = read_values(table.source, query_columns, context, "the qids")
            queries = values.fill_null(-1).to_numpy()
            if any(_are_scattered(queries[rows]) for rows in changed_orders):
                context.warn(
                    "the rows of a qid are not together in the output, as rankers such as XGBoost need them; "
                    f"{flag('--group qid')} with {flag('--sampler grouped')} keeps them together"
                )
        return plans

    return replace(schedule, plans=chain(map(watch, islice(schedule.plans, 1)), schedule.plans))


def _are_scattered(queries: Ints) -> bool:
    """Whether some query comes back after another has followed it."""
    run_count = np.count_nonzero(np.diff(queries)) + 1
    return bool(run_count > len(np.unique(queries)))


def _spell_pairs(index_lists: pa.Array, value_lists: pa.Array) -> pa.Array:
    """Return text such as `{3:0.5 9:2}` for each row, which is equal just where the rows' dense features are.

    The pairs are in the order of their indices, zeros are left out, and each value has its shortest spelling.
    """
    bounds, indices = list_parts(index_lists)
    _, values = list_parts(value_lists)
    rows = np.repeat(np.arange(len(index_lists)), np.diff(bounds))
    order = np.argsort(rows * (_LARGEST_INDEX + 1) + indices.to_numpy(), kind="stable")
    kept = order[values.to_numpy()[order] != 0]
    pairs = text.concat(indices.cast(text.TEXT), ":", values.cast(text.TEXT)).take(text.from_numpy(kept))
    pair_lists = _group_by_row(pairs, rows[kept], len(index_lists))
    return text.concat("{", pc.binary_join(pair_lists, text.literal(" ")), "}")


def _normalize_and_check(lines: pa.Array, errors: dict[int, str]) -> pa.Array:
    """Return the lines without comments, and with one space after each word.

    A line whose syntax is wrong comes back empty, and is added to `errors`.
    """
    bare = pc.ascii_trim_whitespace(pc.replace_substring_regex(lines, "#.*", ""))
    spaced = text.concat(pc.binary_join(pc.ascii_split_whitespace(bare), text.literal(" ")), " ")
    is_valid = text.matches(spaced, _ROW)
    for row in np.flatnonzero(~is_valid).tolist():
        errors[row] = _describe_bad_syntax(bare[row].as_py())
    for row in np.flatnonzero(is_valid & text.matches(lines, "[0-9]+:.*")).tolist():
        errors[row] = (
            f"{quoted(bare[row].as_py().split()[0])} stands where the label belongs: a label can't have a "
            "weight, and a row with no label must start with a space"
        )
    return text.fill_null(text.set_null(spaced, ~is_valid), "")


def _describe_bad_syntax(line: str) -> str:
    """Return a message that names the first word of a line that is not a label, a query or an INDEX:VALUE pair."""
    words = line.split()
    for optional in (LIBSVM_LABELS, _QUERY):
        if words and re.fullmatch(optional, words[0]):
            del words[0]
    bad_word = next((word for word in words if not re.fullmatch(LIBSVM_PAIR, word)), line)
    is_label = line.startswith(bad_word) and ":" not in bad_word
    return f"{quoted(bad_word)} is not {'a number, as a label must be' if is_label else 'INDEX:VALUE'}"


def _parse_indices(numerals: pa.Array, rows: Ints, errors: dict[int, str]) -> Ints:
    """Parse indices, each of which is in one of `rows`. A row with too large an index is added to `errors`."""
    indices = numerals.cast(pa.float64()).to_numpy()
    is_too_large = indices > _LARGEST_INDEX
    bad_rows, firsts = np.unique(rows[is_too_large], return_index=True)
    for row, position in zip(bad_rows.tolist(), np.flatnonzero(is_too_large)[firsts], strict=True):
        index = quoted(numerals[position].as_py())
        errors[row] = f"index {index} is beyond the limit of {_LARGEST_INDEX:,}"
    return np.where(is_too_large, 0, indices).astype(np.int64)


def _check_repeated_indices(indices: Ints, rows: Ints, errors: dict[int, str]) -> None:
    cells = rows * (_LARGEST_INDEX + 1) + indices
    if (np.diff(cells) > 0).all():
        return
    cells.sort()
    for cell in cells[1:][np.diff(cells) == 0].tolist():
        row, index = divmod(cell, _LARGEST_INDEX + 1)
        errors.setdefault(row, f"index {index} appears twice")


def _parse_floats(numerals: pa.Array, rows: Ints, errors: dict[int, str]) -> pa.Array:
    """Parse numbers, each of which is in one of `rows`. A row with one that a float can't hold is added to `errors`."""
    values = numerals.cast(pa.float64())
    sizes = np.abs(values.to_numpy())
    suspects = np.flatnonzero(np.isinf(sizes) | (sizes == 0))
    _, is_out_of_range = read_as(numerals.take(text.from_numpy(suspects)), "float", Notation())
    for position in suspects[is_out_of_range]:
        errors.setdefault(
            int(rows[position]), f"{quoted(numerals[position].as_py())} is beyond the range of a float"
        )
    for position in np.flatnonzero(would_be_rounded(numerals)):
        errors.setdefault(
            int(rows[position]), f"{quoted(numerals[position].as_py())} would be rounded as a float"
        )
    return values


def _group_by_row(items: pa.Array, rows: Ints, row_count: int) -> pa.Array:
    """Return a list of items for each row, given the row of each item, in ascending order."""
    bounds = np.searchsorted(rows, np.arange(row_count + 1))
    return pa.LargeListArray.from_arrays(text.from_numpy(bounds), items)
