"""Reads CSV and TSV shards back.

When shards are replayed, their cells keep their text, so that `1.10` stays `1.10`. Most cells already are
what a JSON line shows, or lack only quotes. The others are parsed as values first.
"""

from collections.abc import Sequence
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
from batchcli.formats import FORMATS
from batchcli.formats.delimited.scanner import parse_cells
from batchcli.formats.delimited.shards import may_be_formula, unescape_formulas
from batchcli.formats.fast.delimited_rows import RowScanner
from batchcli.formats.shard import ShardDescription, StoredRows
from batchcli.formats.text.from_text import from_cells
from batchcli.formats.text.records import Dialect, Records
from batchcli.formats.text.shards import TextShardDecoder

_NESTED_JSON = r"[\[{][^\x00-\x1f]*[\]}]"
_INTEGERS = Kind.INTEGER | Kind.NEGATIVE | Kind.INEXACT | Kind.UNSIGNED
# What else a column may hold if its cells keep the input's spelling. In any other, NaN is a value and not missing.
_INPUT_SPELLINGS = BLANK | Kind.LOOSE | Kind.PHONE
_INPUT_FLOAT_SPELLINGS = _INPUT_SPELLINGS | Kind.INFINITE | Kind.CODE


class DelimitedDecoder(TextShardDecoder):
    header_lines = 1

    def __init__(self, manifest: ShardDescription, name: str, tuning: Tuning) -> None:
        super().__init__(manifest, name, tuning)
        self.dialect = Dialect(FORMATS[manifest.options["format"]].delimiter, uses_kernel=tuning.fast_paths)
        self.has_escaped_formulas = bool(manifest.options.get("escape_formulas"))

    def values(self, stored: Sequence[pa.Array], positions: Sequence[int]) -> list[pa.Array]:
        cells = parse_cells(_as_records(stored[0]), self.dialect, len(self.schema))
        return [self.parse_column(cells[position], self.schema[position]) for position in positions]

    def cells(self, stored: StoredRows, positions: Sequence[int]) -> list[Cells]:
        cells = parse_cells(_as_records(stored[0]), self.dialect, len(self.schema))
        return [self._keep_spelling(cells[position], self.schema[position]) for position in positions]

    def _keep_spelling(self, cells: pa.Array, field: pa.Field) -> Cells:
        """Return a column's cells as text if they are numbers or booleans as an input spelled them, else as values."""
        has_numerals = _numeral_kinds(field.type)[0] or types.is_null(field.type)
        if has_numerals and field.name in self.manifest.as_typed:
            return Cells(cells, field.type, _decoder_of(cells))
        return Cells(self.parse_column(cells, field), field.type)

    def parse_column(self, cells: pa.Array, field: pa.Field) -> pa.Array:
        """Convert the cells of one column to the working form of its type."""
        type = working_type(field.type)
        if self.has_escaped_formulas and may_be_formula(type):
            cells = unescape_formulas(cells)
        if field.name in self.manifest.as_typed and not is_text(type):
            return _decoder_of(cells).values(cells, type)
        return from_cells(cells, type)

    def cells_for_json(self, stored: StoredRows, copies_json: bool) -> Chunk:
        return self._json_preparer.prepare(_as_records(stored[0]), copies_json)

    @cached_property
    def _json_preparer(self) -> "_JsonPreparer":
        return _JsonPreparer(self)


def _decoder_of(cells: pa.Array) -> TextDecoder:
    """Return the decoder for cells that have an input's spelling."""
    return TextDecoder(NO_KIND | int(np.bitwise_or.reduce(classify(cells, Notation()))), Notation())


def _as_records(lines: pa.Array) -> Records:
    """Return a shard's rows as records. Nothing here needs their line numbers."""
    return Records(lines, np.zeros(len(lines), np.int64))


class _JsonPreparer:
    """Prepares the records of CSV shards to be written as JSON, parsing as few of their columns as it can."""

    def __init__(self, decoder: DelimitedDecoder) -> None:
        self._decoder = decoder
        self._types = [_written_type(type) for type in decoder.schema.types]
        # For each column of numbers or booleans, the kinds of cell that can be copied to JSON.
        self._copyable_kinds: dict[int, Kind] = {}
        names_in_input_spelling = set(decoder.manifest.as_typed)
        positions_by_likely_kind: dict[Kind, list[int]] = {}
        for position, (name, type) in enumerate(zip(decoder.schema.names, self._types, strict=True)):
            likely_kind, kinds = _numeral_kinds(type)
            if not kinds:
                continue
            if name in names_in_input_spelling:
                kinds |= _INPUT_FLOAT_SPELLINGS if types.is_floating(type) else _INPUT_SPELLINGS
            self._copyable_kinds[position] = kinds | Kind.EMPTY
            positions_by_likely_kind.setdefault(likely_kind, []).append(position)
        # With a head that has had every kind of cell, the profiler keeps no examples.
        head = TableStats(np.ones((len(self._types), len(KINDS)), np.int64))
        groups = {kind: np.array(positions) for kind, positions in positions_by_likely_kind.items()}
        self._profiler = Profiler("", Notation(), head, groups)

    def prepare(self, records: Records, copies_json: bool) -> Chunk:
        """Return the records as a chunk in which the columns that can be copied to JSON are left unparsed."""
        dialect = self._decoder.dialect
        width = len(self._types)
        if scanned := RowScanner(dialect, width, self._profiler).scan(records):
            raw, stats = scanned
            copyable_columns = self._find_copyable(stats)
            cells = raw.parse([position for position in range(width) if position not in copyable_columns])
        else:
            # The kernel has declined these records, so Arrow splits them.
            raw = None
            cells = dict(enumerate(parse_cells(records, dialect, width)))
            stats = self._profiler.profile(list(cells.values()), records.lines)
            copyable_columns = self._find_copyable(stats)
        columns: list[Cells | Unparsed] = []
        for position in range(width):
            if position not in copyable_columns:
                columns.append(self._convert(position, cells[position], copies_json))
            else:
                columns.append(
                    copyable_columns[position] if raw else copyable_columns[position].holding(cells[position])
                )
        return Chunk(len(records), columns, raw)

    def _find_copyable(self, stats: TableStats) -> dict[int, Unparsed]:
        """Return the columns whose cells can go to JSON without being parsed."""
        kinds_by_column = ((stats.counts > 0) @ np.array(KINDS)).tolist()
        columns = {}
        for position, (type, kinds) in enumerate(zip(self._types, map(Kind, kinds_by_column), strict=True)):
            if position in self._copyable_kinds:
                if not kinds & ~self._copyable_kinds[position]:
                    columns[position] = Unparsed(position, type, TextDecoder(kinds, Notation()))
            elif _is_json_string(type) and not self._decoder.has_escaped_formulas:
                columns[position] = Unparsed(position, text.TEXT, None)
        return columns

    def _convert(self, position: int, cells: pa.Array, copies_json: bool) -> Cells:
        type = self._types[position]
        if _is_json_string(type):
            return Cells(unescape_formulas(cells) if may_be_formula(type) else cells, text.TEXT)
        if types.is_nested(type) and copies_json and text.matches(cells.drop_null(), _NESTED_JSON).all():
            return Cells(cells, JSON, COPIED)
        field = self._decoder.schema[position]
        return Cells(self._decoder.parse_column(cells, field), field.type)


def _numeral_kinds(type: pa.DataType) -> tuple[Kind, Kind]:
    """Return the commonest kind of cell for a type, and all the kinds that `TextDecoder.numerals` can make JSON of."""
    if types.is_integer(type):
        return Kind.INTEGER, _INTEGERS
    if types.is_floating(type):
        return Kind.FLOAT, _INTEGERS | Kind.FLOAT
    if types.is_decimal(type):
        return Kind.FLOAT, _INTEGERS | Kind.FLOAT | Kind.HUGE
    if types.is_boolean(type):
        return Kind.BOOLEAN, Kind.BOOLEAN
    return NO_KIND, NO_KIND


def _written_type(type: pa.DataType) -> pa.DataType:
    """Return the type whose text a column's cells have, without any dictionary or extension around it."""
    return JSON if is_json(type) else unwrap_values(pa.nulls(0, working_type(type))).type


def _is_json_string(type: pa.DataType) -> bool:
    """Whether JSON shows the values of a type in quotes."""
    return not (is_unquoted_in_json(type) or is_json(type) or types.is_nested(type))
