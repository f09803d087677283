"""Reads JSONL shards back, by cutting their records into cells.

We wrote them, so each has the same keys in the same order, and no spaces. Any others go to Python's parser.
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
from batchcli.formats.shard import StoredRows
from batchcli.formats.text.from_text import from_cells, from_json, parse_json
from batchcli.formats.text.records import QUOTE, positions_of, runs
from batchcli.formats.text.shards import TextShardDecoder

# Brackets differ from braces by this one bit.
_CURLY = 0x20


class JsonlDecoder(TextShardDecoder):
    @property
    def _is_verbatim(self) -> bool:
        return bool(self.manifest.options.get("verbatim"))

    def values(self, stored: Sequence[pa.Array], positions: Sequence[int]) -> list[pa.Array]:
        fields = [self.schema[at] for at in positions]
        if self._is_verbatim:
            records = list(map(parse_json, stored[0].to_pylist()))
            return [
                _as_read([it.get(field.name) for it in records], working_type(field.type)) for field in fields
            ]
        if self.tuning.fast_paths and (cells := _cut_cells(stored[0], self.schema.names, positions)):
            return [_values(it, working_type(field.type)) for it, field in zip(cells, fields, strict=True)]
        records = list(map(parse_json, stored[0].to_pylist()))
        return [from_json([it[field.name] for it in records], working_type(field.type)) for field in fields]

    def cells_for_json(self, stored: StoredRows, copies_json: bool) -> Chunk:
        """Keep the cells' text where that is allowed, so that `1.10` stays `1.10`."""
        if copies_json and not self._is_verbatim:
            columns = _cut_cells(stored[0], self.schema.names, range(len(self.schema)))
            if columns is not None:
                return Chunk(len(stored[0]), [Cells(cells, JSON, COPIED) for cells in columns])
        return super().cells_for_json(stored, copies_json)


def _as_read(values: list[Any], type: pa.DataType) -> pa.Array:
    """In an input's own records, NA and the like stand for a missing number."""
    if is_number(type) or pa.types.is_decimal(type):
        values = [None if isinstance(it, str) and is_missing_word(it) else it for it in values]
    return from_json(values, type)


def _values(cells: pa.Array, type: pa.DataType) -> pa.Array:
    is_bare = pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_boolean(type)
    if (is_bare or is_text(type)) and not (text.bytes_of(cells) == ord("\\")).any():
        bare = text.set_null(pc.ascii_trim(cells, '"'), text.as_mask(pc.equal(cells, text.literal("null"))))
        return from_cells(bare, type)
    return from_json(parse_json(f"[{str(text.join_all(cells, ','), 'utf-8')}]"), type)


def _cut_cells(lines: pa.Array, names: Sequence[str], positions: Sequence[int]) -> list[pa.Array] | None:
    """The JSON of each cell in the columns at `positions`. None if the records are not as we write them."""
    data, offsets = text.bytes_of(lines), text.offsets_of(lines)
    offsets = offsets - offsets[0]
    if not len(lines) or np.count_nonzero(data < ord(" ")) != len(lines):
        return None
    commas, quotes = _outer_commas(data, offsets, len(names)), _quotes(data[: offsets[1]])
    if commas is None or len(quotes) < 2 * len(names):
        return None
    # A record is a key and a value in turn, then its end. The punctuation counts with the keys.
    cuts = np.empty((len(lines), 2 * len(names) + 1), np.int64)
    cuts[:, 0], cuts[:, 2:-1:2], cuts[:, -1] = offsets[:-1], commas.reshape(len(lines), -1), offsets[1:] - 2
    key_ends = quotes.take(np.searchsorted(quotes, cuts[0, :-1:2]) + 1, mode="clip") + len('":')
    cuts[:, 1::2] = cuts[:, :-1:2] + (key_ends - cuts[0, :-1:2])
    bounds = np.append(cuts, len(data))
    if (bounds[1:] <= bounds[:-1]).any():
        return None
    pieces, firsts = text.from_offsets(data, bounds), np.arange(len(lines)) * cuts.shape[1]
    keys = pieces.take(pa.array((firsts[:, None] + np.arange(0, cuts.shape[1], 2)).ravel()))
    if not _has_keys(keys, names, len(lines)):
        return None
    # In one call, which keeps wide tables fast.
    cells = pieces.take(pa.array((2 * np.array(positions, np.int64)[:, None] + 1 + firsts).ravel()))
    return [cells.slice(nth * len(lines), len(lines)) for nth in range(len(positions))]


def _quotes(data: Bytes) -> Ints:
    """Those that open or close a string."""
    is_quote = data == QUOTE
    starts, stops = runs(positions_of(ord("\\"), data))
    is_quote[stops[(stops - starts) % 2 == 1]] = False
    return np.flatnonzero(is_quote)


def _outer_commas(data: Bytes, offsets: Ints, members: int) -> Ints | None:
    """Those between a record's own members, if there are as many as there should be."""
    commas, wanted = positions_of(ord(","), data), (len(offsets) - 1) * (members - 1)
    if len(commas) > wanted:
        quotes, curled = _quotes(data), data | _CURLY
        brackets = np.flatnonzero((curled == ord("{")) | (curled == ord("}")))
        commas, brackets = (it[np.searchsorted(quotes, it) & 1 == 0] for it in (commas, brackets))
        depths = np.append(0, np.cumsum(np.where(curled[brackets] == ord("{"), 1, -1)))
        commas = commas[depths[np.searchsorted(brackets, commas)] == 1]
    return commas if len(commas) == wanted else None


def _has_keys(keys: pa.Array, names: Sequence[str], count: int) -> bool:
    """Whether all records are the same but for their values, and have these names."""
    skeletons = text.bytes_of(keys).reshape(count, -1)
    first = b"0".join(keys[: len(names) + 1].view(pa.large_binary()).to_pylist())
    try:
        return bool((skeletons == skeletons[0]).all()) and list(json.loads(first)) == list(names)
    except ValueError:
        return False
