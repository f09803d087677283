"""Delimited records that the kernel has checked and surveyed. They are not split into cells until they must be."""

from collections.abc import Collection, Mapping
from dataclasses import field, replace

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints, Mask
from batchcli.core.cell_kinds import BLANK, MISSING_WORDS, NO_KIND, Kind, Notation, classify
from batchcli.core.cell_stats import KINDS, Example, Profiler, TableStats
from batchcli.core.forced_types import Cleanup, read_as, scanned_type
from batchcli.core.record import record
from batchcli.formats.fast.buffers import as_array, as_texts
from batchcli.formats.text.records import Dialect, Records
from batchcli.formats.text.rejects import find_reserved_bytes
from batchcli.kernel.abi import KernelDialect
from batchcli.kernel.library import is_available
from batchcli.kernel.parse import Field, Type, parse_delimited
from batchcli.kernel.scan import Form, Tally, Words, find_records, is_utf8, survey

# The kinds of cell that are JSON numbers as they are written.
INTEGERS = Kind.INTEGER | Kind.NEGATIVE | Kind.INEXACT | Kind.UNSIGNED
FLOATS = Kind.FLOAT | Kind.CODE | Kind.INEXACT | Kind.LONG
# The kinds of cell that the kernel can parse as each type.
_FIT_FLOAT64 = BLANK | INTEGERS | FLOATS
_FIT_INT64 = BLANK | (INTEGERS & ~Kind.UNSIGNED)
_KERNEL_TYPES = {text.TEXT.id: Type.STRINGS, pa.int64().id: Type.INTEGERS, pa.float64().id: Type.FLOATS}

_KIND_OF_FORM = {
    Form.EMPTY: Kind.EMPTY,
    Form.NATURAL: Kind.INTEGER,
    Form.NEGATIVE: Kind.INTEGER | Kind.NEGATIVE,
    Form.ZEROS: Kind.INTEGER | Kind.ZEROS,
    Form.FLOAT: Kind.FLOAT,
    Form.LONG_FLOAT: Kind.FLOAT | Kind.LONG,
    Form.BOOLEAN: Kind.BOOLEAN,
    Form.MISSING: Kind.MISSING,
    Form.WORD: Kind.WORD,
    Form.OTHER: NO_KIND,  # `classify` decides
}
# The kernel numbers the forms of bare cells first, and then the same forms of padded cells.
_KINDS_BY_FORM_NUMBER = np.array(
    [
        NO_KIND if form is Form.OTHER else _KIND_OF_FORM[form] | padding
        for padding in (NO_KIND, Kind.PADDED)
        for form in Form
    ]
)
_KIND_BITS = np.array(KINDS)
_WORDS = Words(
    dict.fromkeys(["true", "false"], Form.BOOLEAN)
    | dict.fromkeys(MISSING_WORDS, Form.MISSING)
    | {sign + word: Form.OTHER for sign in ("", "+", "-") for word in ("inf", "infinity")}
)


@record
class Findings:
    """What the kernel's survey of a block found in each column. With this, the block need not be surveyed again."""

    kinds: Ints  # WORD for a column that was not surveyed
    is_altered: Mask  # whether quotes, padding or a cleanup make some cell's value differ from its bytes


@record
class DelimitedRows:
    """A block of records that are known to be well-formed rows."""

    records: Records
    dialect: KernelDialect
    findings: Findings
    types: Mapping[int, str] = field(default_factory=dict)  # from --types, by position; never "text"
    # The columns of `types` that had to be parsed to be checked.
    typed: Mapping[int, pa.Array] = field(default_factory=dict)

    @property
    def held_bytes(self) -> int:
        arrays = [self.records.text, *self.typed.values()]
        return int(sum(array.get_total_buffer_size() for array in arrays)) + 8 * len(self.records)

    def has_only(self, position: int, kinds: Kind) -> bool:
        """Whether every cell of a column is of one of these kinds."""
        return not int(self.findings.kinds[position]) & ~int(kinds)

    def _can_parse_as(self, position: int, type: pa.DataType) -> bool:
        if pa.types.is_float64(type):
            return self.has_only(position, _FIT_FLOAT64)
        return bool(pa.types.is_int64(type)) and self.has_only(position, _FIT_INT64)

    def apply_types(self, types: Mapping[int, str]) -> "DelimitedRows | None":
        """Return the rows with the types of --types, or None if some cell does not fit its type."""
        unsure = [
            position
            for position, type in types.items()
            if not self._can_parse_as(position, scanned_type(type))
        ]
        typed = {}
        for position, cells in self.parse(unsure).items():
            typed[position], is_misfit = read_as(cells, types[position], Notation(self.dialect.decimal))
            if is_misfit.any():
                return None
        return replace(self, types=types, typed=typed)

    def select(self, mask: Mask) -> "DelimitedRows":
        typed = {position: array.filter(text.from_numpy(mask)) for position, array in self.typed.items()}
        return replace(self, records=self.records.select(mask), typed=typed)

    def parse(self, positions: Collection[int]) -> dict[int, pa.Array]:
        """Return the columns at these positions: those of --types in their types, and the others as text."""
        arrays = {position: self.typed[position] for position in positions if position in self.typed}
        arrays |= self.numbers(
            {position: scanned_type(self.types[position]) for position in positions if position in self.types}
        )
        as_text = {position: text.TEXT for position in positions if position not in arrays}
        cells = self._parse_as(as_text)
        if len(cells) < len(as_text):
            # The records are known to be well-formed, so the kernel has no other reason to fail.
            raise MemoryError
        for position in self.types.keys() & cells.keys():
            cells[position], _ = read_as(
                cells[position], self.types[position], Notation(self.dialect.decimal)
            )
        return arrays | cells

    def numbers(self, types: Mapping[int, pa.DataType]) -> dict[int, pa.Array]:
        """Return those of these columns that the kernel can parse straight into the given numeric types."""
        return self._parse_as(
            {position: type for position, type in types.items() if self._can_parse_as(position, type)}
        )

    def _parse_as(self, types: Mapping[int, pa.DataType]) -> dict[int, pa.Array]:
        """Have the kernel parse the columns at these positions. Return nothing if it declines."""
        if not types:
            return {}
        fields = [Field(_KERNEL_TYPES[type.id], position) for position, type in types.items()]
        columns = parse_delimited(as_texts(self.records.text), self.dialect, fields, text.allocate)
        if columns is None:
            return {}
        return dict(zip(types, map(as_array, columns, types.values()), strict=True))


@record
class RowScanner:
    """Has the kernel scan blocks of a delimited file. Each method returns None where the kernel declines."""

    dialect: Dialect
    width: int
    profiler: Profiler
    cleanup: Cleanup = field(default_factory=lambda: Cleanup(False, ()))

    def scan(self, block: Records) -> tuple[DelimitedRows, TableStats] | None:
        """Check a block's records, and count the kinds of cell in each column."""
        prepared = self._prepare(block)
        if prepared is None or not is_utf8(text.bytes_of(block.text)):
            return None
        records, dialect = prepared
        is_surveyed = np.zeros(self.width, np.bool_)
        for positions in self.profiler.groups.values():
            is_surveyed[positions] = True
        tally = survey(as_texts(records.text), dialect, is_surveyed, _WORDS)
        if tally is None:
            return None
        stats = self._to_stats(tally, records.lines)
        kinds = np.where(is_surveyed, (stats.counts > 0) @ _KIND_BITS, int(Kind.WORD))
        return DelimitedRows(records, dialect, Findings(kinds, tally.is_altered)), stats

    def restore(self, block: Records, findings: Findings) -> DelimitedRows | None:
        """Return the rows of a block that has been scanned before, with what that scan found."""
        prepared = self._prepare(block)
        return DelimitedRows(*prepared, findings) if prepared else None

    def _prepare(self, records: Records) -> tuple[Records, KernelDialect] | None:
        """Return records that the kernel will split exactly as the general path would, and its dialect for them."""
        dialect = self.dialect
        if not self._may_take(records):
            return None
        sentinels = self.cleanup.sentinels.items()
        kernel_dialect = KernelDialect(
            dialect.standard.delimiter,
            self.width,
            dialect.quoting,
            self.profiler.notation.decimal,
            dialect.padded,
            self.cleanup.trim,
            tuple((word.encode(errors="surrogatepass"), is_whole) for word, is_whole in sentinels),
        )
        if records.is_regular and not (dialect.aligned or dialect.delimiter == " "):
            return records, kernel_dialect
        records = records.tidy(dialect)
        found = find_records(text.bytes_of(records.text), kernel_dialect)
        offsets = text.offsets_of(records.text)
        kernel_finds_same_records = found is not None and np.array_equal(found[0], offsets - offsets[0])
        if not kernel_finds_same_records or records.are_blank(dialect).any():
            return None
        return records, kernel_dialect._replace(padded=False)

    def _may_take(self, records: Records) -> bool:
        """Whether there is a kernel, and the block has no fault, comment or anything else that it does not know."""
        dialect = self.dialect
        if not (dialect.uses_kernel and is_available() and len(records)) or records.faults:
            return False
        if any('"' in word for word in self.cleanup.sentinels):
            return False
        if len(records.drop_comments(dialect)) < len(records):
            return False
        return not (dialect.has_long_delimiter and find_reserved_bytes(records))

    def _to_stats(self, tally: Tally, lines: Ints) -> TableStats:
        """Turn the kernel's tally into what `Profiler.profile` would have found.

        The tally counts the forms that the kernel knows, and lists some cells: examples, and those of no known form.
        """
        profiler = self.profiler
        stats = TableStats(np.zeros((self.width, len(KINDS)), np.int64), len(lines))
        for form in np.flatnonzero(tally.counts.any(axis=0)):
            stats.counts += np.outer(tally.counts[:, form], _KINDS_BY_FORM_NUMBER[form] & _KIND_BITS != 0)
        cells = as_array(tally.cells, text.TEXT)
        kinds = _KINDS_BY_FORM_NUMBER[tally.forms]
        is_unknown = kinds == 0
        if is_unknown.any():
            kinds[is_unknown] = classify(
                cells.filter(text.from_numpy(is_unknown)), profiler.notation, Kind.FLOAT
            )
        for kind in NO_KIND | int(np.bitwise_or.reduce(kinds)):
            has_kind = kinds & int(kind) != 0
            stats.count(kind)[:] += np.bincount(tally.columns[has_kind & is_unknown], minlength=self.width)
            # A column needs an example only of a kind that the file's head did not have.
            example_candidates = np.flatnonzero(has_kind & (profiler.head.count(kind)[tally.columns] == 0))
            columns, first_of_column = np.unique(tally.columns[example_candidates], return_index=True)
            for column, cell in zip(
                columns.tolist(), example_candidates[first_of_column].tolist(), strict=True
            ):
                stats.examples[column, kind] = Example.of(profiler.file, lines[tally.rows[cell]], cells[cell])
        return stats
