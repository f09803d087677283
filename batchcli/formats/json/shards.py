"""Writes JSON Lines, and reads such shards back.

Every record of a shard has the same keys in the same order, and no spaces, so the shard can be cut into cells
without being parsed. Records that are not like that go to Python's parser.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Bytes, Ints
from batchcli.core.arrow_types import JSON, is_number, is_text, working_type
from batchcli.core.cell_kinds import COPIED, is_missing_word
from batchcli.core.chunk import Cells, Chunk
from batchcli.core.context import Context
from batchcli.core.json_cells import JsonCells, json_strings
from batchcli.core.table import Table
from batchcli.formats.fast.row_text import create_row_text
from batchcli.formats.output_options import OutputOptions
from batchcli.formats.shard import StoredRows
from batchcli.formats.text.from_text import from_cells, from_json, parse_json
from batchcli.formats.text.records import BACKSLASH, QUOTE, find_byte, find_runs
from batchcli.formats.text.row_text import RowTemplate
from batchcli.formats.text.shards import TextEncoder, TextShardDecoder

# Setting this bit turns a square bracket into a brace.
_BRACE_BIT = 0x20


class JsonlEncoder(TextEncoder):
    def __init__(self, table: Table, options: OutputOptions, context: Context) -> None:
        names = table.layout.names()
        first_key, *other_keys = (f"{name}:" for name in json_strings(names))
        template = RowTemplate(range(len(names)), ["{" + first_key, *other_keys], end="}\n")
        row_text = create_row_text(names, [template], JsonCells(options.non_finite), ",", context.tuning)
        super().__init__(row_text, options, context.tuning)


class JsonlDecoder(TextShardDecoder):
    @property
    def _is_verbatim(self) -> bool:
        return bool(self.manifest.options.get("verbatim"))

    def values(self, stored: Sequence[pa.Array], positions: Sequence[int]) -> list[pa.Array]:
        (lines,) = stored
        names = [self.schema[position].name for position in positions]
        types = [working_type(self.schema[position].type) for position in positions]
        if self.tuning.fast_paths and not self._is_verbatim:
            columns = _cut_cells(lines, self.schema.names, positions)
            if columns:
                return list(map(_parse_cells, columns, types))
        records = list(map(parse_json, lines.to_pylist()))
        arrays = []
        for name, type in zip(names, types, strict=True):
            if self._is_verbatim:
                arrays.append(_convert_input_values([record.get(name) for record in records], type))
            else:
                arrays.append(from_json([record[name] for record in records], type))
        return arrays

    def cells_for_json(self, stored: StoredRows, copies_json: bool) -> Chunk:
        """Keep the cells' text where that is allowed, so that `1.10` stays `1.10`."""
        if copies_json and not self._is_verbatim:
            columns = _cut_cells(stored[0], self.schema.names, range(len(self.schema)))
            if columns is not None:
                return Chunk(len(stored[0]), [Cells(cells, JSON, COPIED) for cells in columns])
        return super().cells_for_json(stored, copies_json)


def _convert_input_values(values: list[Any], type: pa.DataType) -> pa.Array:
    """Convert the values of an input's own records, in which NA and the like stand for a missing number."""
    if is_number(type) or pa.types.is_decimal(type):
        values = [None if isinstance(value, str) and is_missing_word(value) else value for value in values]
    return from_json(values, type)


def _parse_cells(cells: pa.Array, type: pa.DataType) -> pa.Array:
    """Convert the JSON text of a column's cells to `type`. Only nested values and escapes need a JSON parser."""
    is_simple = (
        pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_boolean(type) or is_text(type)
    )
    if is_simple and not (text.bytes_of(cells) == BACKSLASH).any():
        is_null = text.as_mask(pc.equal(cells, text.literal("null")))
        return from_cells(text.set_null(pc.ascii_trim(cells, '"'), is_null), type)
    return from_json(parse_json(f"[{str(text.join_all(cells, ','), 'utf-8')}]"), type)


def _cut_cells(lines: pa.Array, names: Sequence[str], positions: Sequence[int]) -> list[pa.Array] | None:
    """Return the JSON text of the cells in the columns at `positions`, or None unless batchcli wrote the records."""
    data = text.bytes_of(lines)
    offsets = text.offsets_of(lines)
    if not len(lines) or np.count_nonzero(data < ord(" ")) != len(lines):
        return None
    cuts = _find_cuts(data, offsets - offsets[0], len(names))
    if cuts is None:
        return None
    bounds = np.append(cuts, len(data))
    if (bounds[1:] <= bounds[:-1]).any():
        return None
    pieces = text.from_offsets(data, bounds)
    pieces_per_record = cuts.shape[1]
    first_pieces = np.arange(len(lines)) * pieces_per_record
    keys = pieces.take(pa.array((first_pieces[:, None] + np.arange(0, pieces_per_record, 2)).ravel()))
    if not _have_keys(keys, names, len(lines)):
        return None
    # All the columns are taken in one call, which keeps wide tables fast.
    value_pieces = 2 * np.array(positions, np.int64)[:, None] + 1 + first_pieces
    cells = pieces.take(pa.array(value_pieces.ravel()))
    return [cells.slice(index * len(lines), len(lines)) for index in range(len(positions))]


def _find_cuts(data: Bytes, offsets: Ints, width: int) -> Ints | None:
    """Return a row for each record, with where each of its keys and values starts, and where its closing brace is.

    The punctuation counts with the keys, whose lengths are taken from the first record.
    """
    commas = _find_member_commas(data, len(offsets) - 1, width)
    quotes = _find_string_quotes(data[: offsets[1]])
    if commas is None or len(quotes) < 2 * width:
        return None
    cuts = np.empty((len(offsets) - 1, 2 * width + 1), np.int64)
    cuts[:, 0] = offsets[:-1]
    cuts[:, 2:-1:2] = commas.reshape(len(cuts), -1)
    cuts[:, -1] = offsets[1:] - len("}\n")
    key_starts = cuts[:, :-1:2]
    key_ends = quotes.take(np.searchsorted(quotes, key_starts[0]) + 1, mode="clip") + len('":')
    cuts[:, 1::2] = key_starts + (key_ends - key_starts[0])
    return cuts


def _find_string_quotes(data: Bytes) -> Ints:
    """Return the positions of the quotes that open or close a string."""
    is_quote = data == QUOTE
    starts, stops = find_runs(find_byte(BACKSLASH, data))
    is_quote[stops[(stops - starts) % 2 == 1]] = False
    return np.flatnonzero(is_quote)


def _find_member_commas(data: Bytes, record_count: int, width: int) -> Ints | None:
    """Return the positions of the commas between the records' own members, or None if their number is wrong."""
    commas = find_byte(ord(","), data)
    expected_count = record_count * (width - 1)
    if len(commas) > expected_count:
        # Some are within strings, or within nested values.
        quotes = _find_string_quotes(data)
        with_braces = data | _BRACE_BIT
        brackets = np.flatnonzero((with_braces == ord("{")) | (with_braces == ord("}")))
        commas = commas[np.searchsorted(quotes, commas) & 1 == 0]
        brackets = brackets[np.searchsorted(quotes, brackets) & 1 == 0]
        depths = np.append(0, np.cumsum(np.where(with_braces[brackets] == ord("{"), 1, -1)))
        commas = commas[depths[np.searchsorted(brackets, commas)] == 1]
    return commas if len(commas) == expected_count else None


def _have_keys(keys: pa.Array, names: Sequence[str], record_count: int) -> bool:
    """Whether all the records are the same apart from their values, and have these names as their keys."""
    skeletons = text.bytes_of(keys).reshape(record_count, -1)
    first_with_zeros = b"0".join(keys[: len(names) + 1].view(pa.large_binary()).to_pylist())
    try:
        return bool((skeletons == skeletons[0]).all()) and list(json.loads(first_with_zeros)) == list(names)
    except ValueError:
        return False
