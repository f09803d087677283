"""Delimited records that the kernel has checked and profiled. They are not split into cells until they must be."""

from collections.abc import Collection, Mapping
from dataclasses import field, replace

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints, Mask
from batchcli.core.cell_kinds import BLANK, MISSING_WORDS, NO_KIND, Kind, Notation, classify
from batchcli.core.cell_stats import KINDS, Example, Profiler, TableStats
from batchcli.core.forced_types import TYPES, Cleanup, read_as
from batchcli.core.record import record
from batchcli.formats.fast.buffers import as_array, as_texts
from batchcli.formats.text.dialect import Dialect
from batchcli.formats.text.records import Records
from batchcli.formats.text.validation import holding_stand_ins
from batchcli.kernel import abi
from batchcli.kernel.library import is_available
from batchcli.kernel.parse import Field, Type, parse_delimited
from batchcli.kernel.scan import Form, Tally, Words, find_records, is_utf8, survey

# The kinds of cell that have JSON's syntax as they stand.
INTEGERS = Kind.INTEGER | Kind.NEGATIVE | Kind.INEXACT | Kind.UNSIGNED
FLOATS = Kind.FLOAT | Kind.CODE | Kind.INEXACT | Kind.LONG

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
_FORM_KINDS = np.array(
    [_KIND_OF_FORM[it] and _KIND_OF_FORM[it] | mark for mark in (0, Kind.PADDED) for it in Form]
)
_BITS = np.array(KINDS)
_WORDS = Words(
    dict.fromkeys(["true", "false"], Form.BOOLEAN)
    | dict.fromkeys(MISSING_WORDS, Form.MISSING)
    | {sign + word: Form.OTHER for sign in ("", "+", "-") for word in ("inf", "infinity")}
)


@record
class Findings:
    """What a block's survey found in each column. With them, the block need not be surveyed again."""

    kinds: Ints  # WORD for a column that was passed over
    is_altered: Mask  # whether quotes, padding or a cleanup make some cell differ from its bytes


@record
class DelimitedRows:
    records: Records
    dialect: abi.Dialect
    findings: Findings
    types: Mapping[int, str] = field(default_factory=dict)  # from --types, by position; never text
    typed: Mapping[int, pa.Array] = field(
        default_factory=dict
    )  # those of them that had to be read to be checked

    @property
    def held_bytes(self) -> int:
        arrays = [self.records.text, *self.typed.values()]
        return int(sum(it.get_total_buffer_size() for it in arrays)) + 8 * len(self.records)

    def has_only(self, position: int, kinds: Kind) -> bool:
        return not int(self.findings.kinds[position]) & ~int(kinds)

    def holds_numerals(self, position: int, type: pa.DataType) -> bool:
        """Whether the kernel can read the column as this type."""
        if pa.types.is_float64(type):
            return self.has_only(position, _ANY_FLOATS)
        return bool(pa.types.is_int64(type)) and self.has_only(position, _SIGNED)

    def with_types(self, types: Mapping[int, str]) -> "DelimitedRows | None":
        """None if a cell does not fit."""
        unsure = [at for at, it in types.items() if not self.holds_numerals(at, TYPES[it])]
        typed = {}
        for at, cells in self.parse(unsure).items():
            typed[at], wrong = read_as(cells, types[at], Notation(self.dialect.decimal))
            if wrong.any():
                return None
        return replace(self, types=types, typed=typed)

    def select(self, mask: Mask) -> "DelimitedRows":
        typed = {at: it.filter(text.from_numpy(mask)) for at, it in self.typed.items()}
        return replace(self, records=self.records.select(mask), typed=typed)

    def parse(self, positions: Collection[int]) -> dict[int, pa.Array]:
        found = {at: self.typed[at] for at in positions if at in self.typed}
        found |= self.numbers({at: TYPES[self.types[at]] for at in positions if at in self.types})
        rest = {at: text.TEXT for at in positions if at not in found}
        cells = self._parsed(rest)
        if len(cells) < len(rest):
            # The records are known to be whole, so there is no other cause.
            raise MemoryError
        notation = Notation(self.dialect.decimal)
        return found | {
            at: read_as(it, self.types[at], notation)[0] if at in self.types else it
            for at, it in cells.items()
        }

    def numbers(self, types: Mapping[int, pa.DataType]) -> dict[int, pa.Array]:
        return self._parsed({at: it for at, it in types.items() if self.holds_numerals(at, it)})

    def _parsed(self, types: Mapping[int, pa.DataType]) -> dict[int, pa.Array]:
        fields = [Field(_PARSED_AS[it.id], at) for at, it in types.items()]
        parsed = fields and parse_delimited(as_texts(self.records.text), self.dialect, fields, text.allocate)
        return {at: as_array(it, types[at]) for at, it in zip(types, parsed or (), strict=False)}


_ANY_FLOATS, _SIGNED = BLANK | INTEGERS | FLOATS, BLANK | INTEGERS & ~Kind.UNSIGNED
_PARSED_AS = {text.TEXT.id: Type.STRINGS, pa.int64().id: Type.INTEGERS, pa.float64().id: Type.FLOATS}


@record
class RowScanner:
    """Each method gives None where the kernel declines."""

    dialect: Dialect
    width: int
    profiler: Profiler
    cleanup: Cleanup = field(default_factory=lambda: Cleanup(False, ()))

    def again(self, raw: Records, findings: Findings) -> DelimitedRows | None:
        found = self._regular(raw)
        return DelimitedRows(*found, findings) if found else None

    def scan(self, raw: Records) -> tuple[DelimitedRows, TableStats] | None:
        if not (found := self._regular(raw)) or not is_utf8(text.bytes_of(raw.text)):
            return None
        (records, dialect), is_surveyed = found, np.zeros(self.width, np.bool_)
        for group in self.profiler.groups.values():
            is_surveyed[group] = True
        if not (tally := survey(as_texts(records.text), dialect, is_surveyed, _WORDS)):
            return None
        profile = self._profile(tally, records.lines)
        kinds = np.where(is_surveyed, (profile.counts > 0) @ _BITS, int(Kind.WORD))
        return DelimitedRows(records, dialect, Findings(kinds, tally.is_altered)), profile

    def _regular(self, records: Records) -> tuple[Records, abi.Dialect] | None:
        """Records that the kernel cuts as the general path would, and how it must cut them."""
        dialect, sentinels = self.dialect, self.cleanup.sentinels
        if not (dialect.uses_kernel and is_available() and len(records)) or records.faults:
            return None
        if any('"' in word for word in sentinels):
            return None
        if len(records.without_comments(dialect)) < len(records) or (
            dialect.is_long and holding_stand_ins(records)
        ):
            return None
        own = abi.Dialect(
            dialect.standard.delimiter,
            self.width,
            dialect.quoting,
            self.profiler.notation.decimal,
            dialect.padded,
            self.cleanup.trim,
            tuple((word.encode(errors="surrogatepass"), is_whole) for word, is_whole in sentinels.items()),
        )
        if records.is_regular and not (dialect.aligned or dialect.delimiter == " "):
            return records, own
        records = records.tidied(dialect)
        found, offsets = find_records(text.bytes_of(records.text), own), text.offsets_of(records.text)
        is_regular = (
            found and np.array_equal(found[0], offsets - offsets[0]) and not records.blank(dialect).any()
        )
        return (records, own._replace(padded=False)) if is_regular else None

    def _profile(self, tally: Tally, lines: Ints) -> TableStats:
        """What `Profiler.profile` would find."""
        profiler, cells, kinds = self.profiler, as_array(tally.cells, text.TEXT), _FORM_KINDS[tally.forms]
        found = TableStats(np.zeros((self.width, len(KINDS)), np.int64), len(lines))
        for form in np.flatnonzero(tally.counts.any(axis=0)):
            found.counts += np.outer(tally.counts[:, form], _FORM_KINDS[form] & _BITS != 0)
        if (is_other := kinds == 0).any():
            kinds[is_other] = classify(cells.filter(text.from_numpy(is_other)), profiler.notation, Kind.FLOAT)
        for kind in NO_KIND | int(np.bitwise_or.reduce(kinds)):
            has_kind = kinds & int(kind) != 0
            found.count(kind)[:] += np.bincount(tally.columns[has_kind & is_other], minlength=self.width)
            new = np.flatnonzero(has_kind & (profiler.head.count(kind)[tally.columns] == 0))
            columns, firsts = np.unique(tally.columns[new], return_index=True)
            for column, at in zip(columns.tolist(), new[firsts].tolist(), strict=True):
                found.examples[column, kind] = Example.of(profiler.file, lines[tally.rows[at]], cells[at])
        return found
