"""The fast path for tables of numbers: lines whose cells all have a plain form are never parsed.

One pattern checks a whole line. It is built from the forms that `classify` uses, and admits only kinds
that the file's head has shown, so a line that matches can't change any column's type.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchcli.core import text
from batchcli.core.arrays import Bytes, Ints, Mask
from batchcli.core.cells.kinds import PLAIN_FORMS, Kind
from batchcli.core.cells.stats import KINDS, TableStats
from batchcli.core.record import record
from batchcli.formats.delimited.parse import parse_cells
from batchcli.formats.text.dialect import Dialect
from batchcli.formats.text.records import Records, positions_of

# A longer pattern outgrows RE2's memory budget, and then matches far more slowly.
MOST_COLUMNS = 1000
_SHORT_CELL = 26


@record
class LineForm:
    kinds: Sequence[Kind]  # of each cell
    pattern: str
    quoted_pattern: str | None  # of such a line with every cell in quotes

    @classmethod
    def of(cls, head: TableStats, dialect: Dialect) -> "LineForm | None":
        kinds = head.likely_kinds()
        numbers = sum(kind in (Kind.INTEGER, Kind.FLOAT) for kind in kinds)
        if len(kinds) > MOST_COLUMNS or 2 * numbers <= len(kinds) or re.match(r"[\w.+-]", dialect.delimiter):
            return None
        delimiter = f"\\x{ord(dialect.delimiter):02x}"
        forms = PLAIN_FORMS | {Kind.EMPTY: "", Kind.WORD: f'[^{delimiter}"\\r\\n]*'}
        cells = [
            ("-?" if kind == Kind.INTEGER and negatives else "") + forms[kind]
            for kind, negatives in zip(kinds, head.count(Kind.NEGATIVE), strict=True)
        ]
        plain, quoted = (delimiter.join(f"{mark}{it}{mark}" for it in cells) + r"\r?\n" for mark in ("", '"'))
        return cls(kinds, plain, quoted if dialect.quoting else None)

    def matching(self, records: Records) -> tuple[Records, Mask]:
        """Which lines are plain. Where all cells are in quotes, the plain lines lose theirs."""
        first = records.raw(0) if len(records) else b""
        if not (self.quoted_pattern and first.count(b'"') == 2 * len(self.kinds)):
            return records, text.matches(records.text, self.pattern)
        is_plain = text.matches(records.text, self.quoted_pattern)
        plain = records.select(is_plain).text
        offsets = text.offsets_of(plain)
        offsets = offsets - offsets[0] - 2 * len(self.kinds) * np.arange(len(offsets))
        bare = text.from_offsets(text.bytes_of(plain).tobytes().translate(None, b'"'), offsets)
        lines = bare if is_plain.all() else pc.replace_with_mask(records.text, pa.array(is_plain), bare)
        return Records(lines, records.lines), is_plain

    def profile(self, lines: int) -> TableStats:
        """What a survey of so many matching lines would find."""
        found = TableStats.empty(len(self.kinds))
        found.rows = lines
        for column, kind in enumerate(self.kinds):
            found.counts[column, KINDS.index(kind)] = 0 if kind == Kind.WORD else lines
        return found


@record
class Lines:
    """Valid rows that have not been parsed, and which of them match the form."""

    records: Records
    dialect: Dialect
    form: LineForm
    is_plain: Mask

    def select(self, mask: Mask) -> "Lines":
        return Lines(self.records.select(mask), self.dialect, self.form, self.is_plain[mask])

    def holds_numerals(self, position: int, type: pa.DataType) -> bool:
        """Whether a column's plain cells are already what `TextDecoder.numerals` would make of them."""
        kind = self.form.kinds[position]
        return bool(
            pa.types.is_integer(type) if kind == Kind.INTEGER else kind == Kind.FLOAT and type == pa.float64()
        )

    def numbers(self, types: Mapping[int, pa.DataType]) -> dict[int, pa.Array]:
        """These columns' values, if all are plain numerals, which Arrow's parser can convert as it goes."""
        typed = {at: type for at, type in types.items() if self.holds_numerals(at, type)}
        if len(typed) < len(types) or len(typed) <= len(self.form.kinds) // 6 or not self.is_plain.all():
            return {}
        return dict(
            zip(typed, parse_cells(self.records, self.dialect, len(self.form.kinds), typed), strict=True)
        )

    def parse(self, positions: Collection[int], mask: Mask | None = None) -> dict[int, pa.Array]:
        """The cells at these positions, of all rows or of those in `mask`."""
        if mask is None and len(positions) <= len(self.form.kinds) // 6 and self.is_plain.any():
            # A key or a label is cut out of the plain lines more cheaply than they are parsed.
            plain, others = PlainText(self, self.dialect.delimiter), self.parse(positions, ~self.is_plain)
            whole = {
                at: text.interleave(self.is_plain, plain.run(at, at), text.filled(others[at], ""))
                for at in positions
            }
            return {at: _empty_as_null(cells) for at, cells in whole.items()}
        records = self.records if mask is None else self.records.select(mask)
        return dict(enumerate(parse_cells(records, self.dialect, len(self.form.kinds))))


def _empty_as_null(views: pa.Array) -> pa.Array:
    cells = views.cast(text.TEXT)
    return text.nulled(cells, text.lengths(cells) == 0)


class PlainText:
    """Cuts runs of cells out of the plain lines, without copying them."""

    def __init__(self, lines: Lines, separator: str) -> None:
        self._data, starts, stops = lines.records.layout()
        self._starts, self._stops = starts[lines.is_plain], stops[lines.is_plain]
        self._last_cell = len(lines.form.kinds) - 1
        self._delimiter, self._separator = ord(lines.dialect.delimiter), ord(separator)

    def run(self, first: int, last: int) -> pa.Array:
        """Cells `first` to `last` of each line, with the separator between them."""
        starts = self._starts if first == 0 else self._delimiter_after(first - 1) + 1
        stops = self._stops if last == self._last_cell else self._delimiter_after(last)
        return text.spans(self._data if first == last else self._separated, starts, stops)

    def cells(self, position: int) -> pa.Array:
        return _empty_as_null(self.run(position, position))

    def _delimiter_after(self, cell: int) -> Ints:
        # The first or last column is usually the label, and short. Finding all delimiters costs far more.
        if cell in (0, self._last_cell - 1):
            found, step = (self._starts.copy(), 1) if cell == 0 else (self._stops - 1, -1)
            for _ in range(_SHORT_CELL):
                pending = self._data.take(found) != self._delimiter
                if not pending.any():
                    return found
                found += step * pending
        return self._delimiters[self._first_delimiters + cell]

    @cached_property
    def _delimiters(self) -> Ints:
        return positions_of(self._delimiter, self._data)

    @cached_property
    def _first_delimiters(self) -> Ints:
        return np.searchsorted(self._delimiters, self._starts)

    @cached_property
    def _separated(self) -> Bytes:
        if self._separator == self._delimiter:
            return self._data
        data = self._data.copy()
        data[self._delimiters] = self._separator
        return data
