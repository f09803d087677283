"""LIBSVM and SVMlight: `LABEL [qid:N] INDEX:VALUE ... [# comment]`. Rows stay sparse until they are asked for."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Self

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.arrow_types import list_parts
from batchcli.core.cell_kinds import Notation
from batchcli.core.context import Context
from batchcli.core.forced_types import read_as
from batchcli.core.messages import quoted
from batchcli.core.record import record
from batchcli.formats.lines.reader import LineFile, Parsed, only_items, rounded
from batchcli.formats.lines.signs import LIBSVM_LABELS, LIBSVM_PAIR
from batchcli.formats.reader import MOST_COLUMNS

_QUERY = "qid:[0-9]{1,18}"
_ROW = f"(?:{LIBSVM_LABELS} )?(?:{_QUERY} )?(?:{LIBSVM_PAIR} )*"
# The label and the query are columns too.
_LARGEST_INDEX = MOST_COLUMNS - 3


@record
class _Seen:
    first_index: int = 1
    last_index: int = 0
    has_queries: bool = False
    has_several_labels: bool = False
    has_fractions: bool = False  # among the labels

    def __or__(self, other: "_Seen") -> "_Seen":
        most = _Seen(*map(max, vars(self).values(), vars(other).values()))
        return replace(most, first_index=min(self.first_index, other.first_index))


class LibsvmFile(LineFile):
    _seen = _Seen()

    def block_bytes(self, context: Context) -> int:
        # Each word gets offsets of its own, several times over.
        return context.chunk_size(1) // 4 + 1

    def parse(self, lines: pa.Array) -> Parsed:
        bare = pc.ascii_trim_whitespace(pc.replace_substring_regex(lines, "#.*", ""))
        # From here on, one space follows each word.
        spaced = text.concat(pc.binary_join(pc.ascii_split_whitespace(bare), text.literal(" ")), " ")
        is_row, is_sound = text.byte_lengths(bare) > 0, text.matches(spaced, _ROW)
        causes = {int(at): _cause(bare[at].as_py()) for at in np.flatnonzero(is_row & ~is_sound)}
        for at in np.flatnonzero(is_sound & text.matches(lines, "[0-9]+:.*")).tolist():
            causes[at] = (
                f"{quoted(bare[at].as_py().split()[0])} stands where the label belongs: a label can't have a "
                "weight, and a row with no label must start with a space"
            )
        spaced = text.fill_null(text.set_null(spaced, ~is_sound), "")

        bounds, words = list_parts(pc.split_pattern(spaced, " "))
        rows = np.repeat(np.arange(len(lines)), np.diff(bounds))
        is_query = text.as_mask(pc.starts_with(words, "qid:"))
        is_pair = text.as_mask(pc.match_substring(words, ":")) & ~is_query
        is_labels = ~is_pair & ~is_query & (text.byte_lengths(words) > 0)

        halves = pc.split_pattern(words.filter(text.from_numpy(is_pair)), ":")
        indices = pc.list_element(halves, 0).cast(pa.float64()).to_numpy()
        pair_rows = rows[is_pair]
        far_rows, firsts = np.unique(pair_rows[is_far := indices > _LARGEST_INDEX], return_index=True)
        for row, at in zip(far_rows.tolist(), np.flatnonzero(is_far)[firsts], strict=True):
            index = quoted(halves[at][0].as_py())
            causes[row] = f"index {index} is beyond the limit of {_LARGEST_INDEX:,}, since each gets a column"
        indices = np.where(is_far, 0, indices).astype(np.int64)
        values = _numbers(pc.list_element(halves, 1), pair_rows, causes)
        cells = pair_rows * MOST_COLUMNS + indices
        if (np.diff(cells) <= 0).any():
            cells.sort()
            for row, index in zip(*np.divmod(cells[1:][np.diff(cells) == 0], MOST_COLUMNS), strict=True):
                causes.setdefault(int(row), f"index {index} appears twice")

        label_bounds, labels = list_parts(pc.split_pattern(words.filter(text.from_numpy(is_labels)), ","))
        label_rows = np.repeat(rows[is_labels], np.diff(label_bounds))
        queries = pc.utf8_slice_codeunits(words.filter(text.from_numpy(is_query)), len("qid:")).cast(
            pa.int64()
        )
        arrays = [
            _by_row(_numbers(labels, label_rows, causes), label_rows, len(lines)),
            only_items(_by_row(queries, rows[is_query], len(lines))),
            _by_row(text.from_numpy(indices), pair_rows, len(lines)),
            _by_row(values, pair_rows, len(lines)),
        ]
        return Parsed(arrays, is_row, causes)

    def learn(self, arrays: list[pa.Array]) -> None:
        (bounds, labels), indices = list_parts(arrays[0]), list_parts(arrays[2])[1].to_numpy()
        labels = labels.to_numpy()
        self._seen |= _Seen(
            int(indices.min(initial=1)),
            int(indices.max(initial=0)),
            arrays[1].null_count < len(arrays[1]),
            bool(np.diff(bounds).max(initial=0) > 1),
            not ((np.abs(labels) <= 2**53) & (labels == np.trunc(labels))).all(),
        )

    @classmethod
    def settle(cls, readers: Sequence[Self], context: Context) -> None:
        """An index that one file never uses is 0 in it, not missing."""
        seen = reduce(or_, (it._seen for it in readers))
        for reader in readers:
            reader._seen = seen
        super().settle(readers, context)

    def fields(self) -> pa.Schema:
        seen = self._seen
        label = pa.float64() if seen.has_fractions else pa.int64()
        return pa.schema(
            {"label": pa.list_(label) if seen.has_several_labels else label}
            | ({"qid": pa.int64()} if seen.has_queries else {})
            | dict.fromkeys(map(str, range(seen.first_index, seen.last_index + 1)), pa.float64())
        )

    def block_sizes(self) -> Iterator[tuple[int, int]]:
        return ((rows, rows * 8 * len(self.schema)) for rows, _ in super().block_sizes())

    def as_batches(
        self, arrays: list[pa.Array], positions: Sequence[int], context: Context
    ) -> Iterator[pa.RecordBatch]:
        seen = self._seen
        labels = arrays[0] if seen.has_several_labels else only_items(arrays[0])
        leading = [labels, arrays[1]] if seen.has_queries else [labels]
        # Where each column is in the matrix. Those that are not wanted share its last row.
        wanted = np.unique(positions)
        slots = np.full(len(self.schema), len(wanted))
        slots[wanted] = np.arange(len(wanted))
        step = max(1, self.step_bytes(len(positions), context) // (8 * len(positions)))
        for start in range(0, len(labels), step):
            (bounds, indices), (_, values) = (list_parts(it[start : start + step]) for it in arrays[2:])
            matrix = np.zeros((len(wanted) + 1, len(bounds) - 1))
            places = slots[indices.to_numpy() + (len(leading) - seen.first_index)]
            matrix[places, np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))] = values.to_numpy()
            columns = [
                leading[at][start : start + step] if at < len(leading) else text.from_numpy(matrix[slots[at]])
                for at in positions
            ]
            yield pa.record_batch(columns, [""] * len(positions))


def _by_row(items: pa.Array, rows: Ints, count: int) -> pa.Array:
    return pa.LargeListArray.from_arrays(text.from_numpy(np.searchsorted(rows, np.arange(count + 1))), items)


def _numbers(words: pa.Array, rows: Ints, causes: dict[int, str]) -> pa.Array:
    values = words.cast(pa.float64())
    sizes = np.abs(values.to_numpy())
    suspects = np.flatnonzero(np.isinf(sizes) | (sizes == 0))
    for at in suspects[read_as(words.take(text.from_numpy(suspects)), "float", Notation())[1]]:
        causes.setdefault(int(rows[at]), f"{quoted(words[at].as_py())} is beyond the range of a float")
    for at in np.flatnonzero(rounded(words)):
        causes.setdefault(int(rows[at]), f"{quoted(words[at].as_py())} would be rounded as a float")
    return values


def _cause(line: str) -> str:
    words = line.split()
    for pattern in (LIBSVM_LABELS, _QUERY):
        words = words[1:] if words and re.fullmatch(pattern, words[0]) else words
    wrong = next((it for it in words if not re.fullmatch(LIBSVM_PAIR, it)), line)
    is_first = line.startswith(wrong) and ":" not in wrong
    return f"{quoted(wrong)} is not {'a number, as a label must be' if is_first else 'INDEX:VALUE'}"
