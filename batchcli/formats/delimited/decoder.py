"""Reads CSV and TSV shards back. When they are replayed, their cells keep their text, so that `1.10` stays `1.10`.

Most cells already are what a JSON line shows, or lack only quotes. The others are read back as values.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core import text
from batchcli.core.arrow_types import JSON, is_json, is_text, working_type
from batchcli.core.cell_kinds import BLANK, COPIED, NO_KIND, Kind, Notation, TextDecoder, classify
from batchcli.core.cell_stats import KINDS, Profiler, TableStats
from batchcli.core.chunk import Cells, Chunk, Unparsed
from batchcli.core.tuning import Tuning
from batchcli.core.value_text import is_unquoted_in_json, unwrap_values
from batchcli.formats.delimited import DELIMITERS
from batchcli.formats.delimited.formulas import is_escapable, unescape
from batchcli.formats.delimited.parse import parse_cells
from batchcli.formats.fast.delimited_rows import RowScanner
from batchcli.formats.shard import Described, StoredRows
from batchcli.formats.text.dialect import Dialect
from batchcli.formats.text.from_text import from_cells
from batchcli.formats.text.records import Records
from batchcli.formats.text.shards import TextShardDecoder

_NESTED = r"[\[{][^\x00-\x1f]*[\]}]"
_WHOLE = Kind.INTEGER | Kind.NEGATIVE | Kind.INEXACT | Kind.UNSIGNED
# The cells that `TextDecoder.numerals` turns into JSON, for each sort of type, the commonest kind first.
_NUMERALS: dict[Callable[[pa.DataType], bool], tuple[Kind, Kind]] = {
    types.is_integer: (Kind.INTEGER, _WHOLE),
    types.is_floating: (Kind.FLOAT, _WHOLE | Kind.FLOAT),
    types.is_decimal: (Kind.FLOAT, _WHOLE | Kind.FLOAT | Kind.HUGE),
    types.is_boolean: (Kind.BOOLEAN, Kind.BOOLEAN),
}
# What else a text input may have held. In any other column, NaN is a value and not a missing one.
_TYPED = BLANK | Kind.LOOSE | Kind.PHONE
_TYPED_FLOATS = _TYPED | Kind.INFINITE | Kind.CODE


class DelimitedDecoder(TextShardDecoder):
    header_lines = 1

    def __init__(self, manifest: Described, name: str, tuning: Tuning) -> None:
        super().__init__(manifest, name, tuning)
        self.dialect = Dialect(DELIMITERS[manifest.options["format"]], uses_kernel=tuning.fast_paths)
        self.is_escaped = bool(manifest.options.get("escape_formulas"))

    def values(self, stored: Sequence[pa.Array], positions: Sequence[int]) -> list[pa.Array]:
        cells = parse_cells(
            Records(stored[0], np.zeros(len(stored[0]), np.int64)), self.dialect, len(self.schema)
        )
        return [self.cell_values(cells[at], self.schema[at]) for at in positions]

    def cell_values(self, cells: pa.Array, field: pa.Field) -> pa.Array:
        """One column in its working type."""
        type = working_type(field.type)
        if self.is_escaped and is_escapable(type):
            cells = unescape(cells)
        if field.name in self.manifest.as_typed and not is_text(type):
            kinds = NO_KIND | int(np.bitwise_or.reduce(classify(cells, Notation())))
            return TextDecoder(kinds, Notation()).values(cells, type)
        return from_cells(cells, type)

    def cells_for_json(self, stored: StoredRows, copies_json: bool) -> Chunk:
        return self._replay.chunk(stored[0], copies_json)

    @cached_property
    def _replay(self) -> "_Replay":
        return _Replay(self)


class _Replay:
    def __init__(self, shards: DelimitedDecoder) -> None:
        self._shards = shards
        as_typed = set(shards.manifest.as_typed)
        self._dialect, self._is_escaped = shards.dialect, shards.is_escaped
        self._types = [_written_type(it) for it in shards.schema.types]
        self._fitting: dict[int, Kind] = {}  # for each column of numerals, the kinds that it may hold
        groups: dict[Kind, list[int]] = {}
        for at, (name, type) in enumerate(zip(shards.schema.names, self._types, strict=True)):
            for likely, kinds in (it for has_type, it in _NUMERALS.items() if has_type(type)):
                typed = _TYPED_FLOATS if types.is_floating(type) else _TYPED
                self._fitting[at] = kinds | (typed if name in as_typed else Kind.EMPTY)
                groups.setdefault(likely, []).append(at)
        # With a head that has had every kind, no examples are kept.
        head = TableStats(np.ones((len(self._types), len(KINDS)), np.int64))
        self._profiler = Profiler("", Notation(), head, {kind: np.array(it) for kind, it in groups.items()})

    def chunk(self, lines: pa.Array, copies_json: bool) -> Chunk:
        records = Records(lines, np.zeros(len(lines), np.int64))
        width = len(self._types)
        raw, profile = RowScanner(self._dialect, width, self._profiler).scan(records) or (None, None)
        if profile is None:
            cells = dict(enumerate(parse_cells(records, self._dialect, width)))
            profile = self._profiler.profile(list(cells.values()), records.lines)
        kinds = (profile.counts > 0) @ np.array(KINDS)
        ready = [self._as_it_stands(at, Kind(it)) for at, it in enumerate(kinds.tolist())]
        if raw:
            cells = raw.parse([at for at, it in enumerate(ready) if it is None])
        columns = [
            self._converted(at, cells[at], copies_json)
            if it is None
            else it
            if raw
            else it.holding(cells[at])
            for at, it in enumerate(ready)
        ]
        return Chunk(len(records), columns, raw)

    def _as_it_stands(self, at: int, kinds: Kind) -> Unparsed | None:
        type = self._types[at]
        if at in self._fitting:
            return None if kinds & ~self._fitting[at] else Unparsed(at, type, TextDecoder(kinds, Notation()))
        return Unparsed(at, text.TEXT, None) if _is_quoted(type) and not self._is_escaped else None

    def _converted(self, at: int, cells: pa.Array, copies_json: bool) -> Cells:
        type, field = self._types[at], self._shards.schema[at]
        if _is_quoted(type):
            return Cells(unescape(cells) if is_escapable(type) else cells, text.TEXT)
        if types.is_nested(type) and copies_json and text.matches(cells.drop_null(), _NESTED).all():
            return Cells(cells, JSON, COPIED)
        return Cells(self._shards.cell_values(cells, field), field.type)


def _written_type(type: pa.DataType) -> pa.DataType:
    """The type whose text a column's cells have."""
    return JSON if is_json(type) else unwrap_values(pa.nulls(0, working_type(type))).type


def _is_quoted(type: pa.DataType) -> bool:
    return not (is_unquoted_in_json(type) or is_json(type) or types.is_nested(type))
