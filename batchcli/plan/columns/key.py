"""One key column, as classes, groups, weights or lengths."""

from collections.abc import Callable
from typing import NoReturn

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrays import Floats, Ints, Mask
from batchcli.core.arrow_types import is_bytes, is_list, is_text, working_type
from batchcli.core.canonical import comparable_json
from batchcli.core.categories import note_lookalikes
from batchcli.core.cell_kinds import Notation
from batchcli.core.column import Column
from batchcli.core.errors import InputError, OptionError
from batchcli.core.forced_types import read_as
from batchcli.core.messages import counted, flag, flag_of, quoted
from batchcli.core.notes import Reporter
from batchcli.core.value_text import as_categories, scalar_text, unwrap_values
from batchcli.plan.columns.combined import numbered
from batchcli.plan.keys import Categories

_LONGEST_ROW = 2**31 - 1


def row_lengths(values: pa.Array, column: Column, row_ids: Ints) -> Ints:
    """For some rows of a --length column."""
    measure, values = measure_of(column), unwrap_values(values)
    return Key(
        "length", column.name, measure(values).fill_null(0) if measure else values, row_ids, Reporter()
    ).lengths()


def measure_of(column: Column) -> Callable[[pa.Array], pa.Array] | None:
    """For a column of text or lists. A missing one has length 0."""
    # Counting the characters of numbers with a stray word among them would void any cap.
    if column.stats and not column.is_forced and column.stats.why_text(column.name):
        return None
    type = unwrap_values(pa.nulls(0, working_type(column.type))).type
    if is_list(type) or types.is_fixed_size_list(type):
        return lambda lists: pc.list_value_length(lists)
    if is_text(type) or is_bytes(type):
        return lambda values: (pc.utf8_length if is_text(type) else pc.binary_length)(values)
    return None


class Key:
    def __init__(
        self, role: str, name: str, values: pa.Array, row_ids: Ints | None, reporter: Reporter
    ) -> None:
        self._option, self.name, self.values = flag_of(role), name, values
        self._row_ids, self._reporter = row_ids, reporter

    @property
    def is_number(self) -> bool:
        type = self.values.type
        return bool(types.is_integer(type) or types.is_floating(type) or types.is_decimal(type))

    def classes(self, bins: int | None = None) -> Categories:
        classes, missing = self._categories(missing_apart=False)
        if bins and self.is_number and classes.count - bool(missing) > bins:
            classes = self._binned(bins)
        if missing:
            self._note(f"{counted(missing, 'row')} with no class count as one more class")
        if len(classes.codes) >= 20 and 2 * classes.count > len(classes.codes):
            self._note(
                f"it has {classes.count:,} classes in {len(classes.codes):,} rows; is it a class column?"
                + (
                    f" {flag('--stratify-bins')} cuts a number into classes"
                    if self.is_number and not bins
                    else ""
                )
            )
        return classes

    def _binned(self, bins: int) -> Categories:
        """As pandas' qcut: a value that equals a quantile is in the bin below it."""
        numbers = self.values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        is_missing = np.isnan(numbers)
        ranked = np.sort(numbers[~is_missing])
        tops = ranked[np.arange(1, bins + 1) * (len(ranked) - 1) // bins]
        places = np.where(is_missing, bins, tops.searchsorted(numbers))
        return numbered(places, lambda at: f"up to {tops[at]:g}" if at < bins else "(missing)")

    def groups(self) -> Categories:
        groups, missing = self._categories(missing_apart=True)
        if missing:
            self._note(f"{counted(missing, 'row')} with no group count as a group each")
        return groups

    def _categories(self, missing_apart: bool) -> tuple[Categories, int]:
        is_nested = types.is_nested(self.values.type)
        values = comparable_json(self.values) if is_nested else as_categories(self.values)
        encoded = pc.dictionary_encode(values, null_encoding="encode")
        codes, names = encoded.indices.to_numpy().astype(np.int64), encoded.dictionary
        note_lookalikes(self.name, names, self._reporter)
        name_codes = np.arange(len(names))
        if missing_apart and values.null_count:
            is_first = text.as_mask(values.is_null())
            is_new = is_first | (codes > np.maximum.accumulate(np.append(-1, codes[:-1])))
            name_codes, numbering = codes[is_new], np.cumsum(is_new) - 1
            renumbered = np.zeros(len(names), np.int64)
            renumbered[name_codes] = numbering[is_new]
            codes = np.where(is_first, numbering, renumbered[codes])

        def name_of(code: int) -> object:
            return scalar_text(names[name_codes[code] :][:1])[0].as_py() or "(missing)"

        return Categories(codes, len(name_codes), name_of), values.null_count

    def numbers(self, noun: str) -> Floats:
        values = self.values
        if is_text(values.type):
            values, wrong = read_as(values, "float", Notation())
            self.refuse(wrong, f"is not a number, so it can't be a {noun}")
        elif not (self.is_number or types.is_boolean(values.type) or types.is_null(values.type)):
            self.refuse_type(noun)
        numbers: Floats = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        self.refuse(
            ~(np.isfinite(numbers) & (numbers >= 0)),
            f"can't be a {noun}, which must be a finite number, 0 or more",
        )
        return numbers

    def lengths(self) -> Ints:
        numbers = self.numbers("length")
        self.refuse(
            (numbers % 1 != 0) | (numbers > _LONGEST_ROW),
            "can't be a length, which must be a whole number below 2^31",
        )
        return numbers.astype(np.int64)

    def refuse_type(self, noun: str) -> NoReturn:
        raise OptionError(
            f"{self._option}: column {quoted(self.name)} is {self.values.type}, which can't be a {noun}"
        )

    def refuse(self, wrong: Mask, why: str) -> None:
        if wrong.any():
            at = int(wrong.argmax())
            value = self.values[at].as_py()
            number = at if self._row_ids is None else self._row_ids[at]
            shown = "a missing value" if value is None else quoted(value)
            raise InputError(f"{self._option}: column {quoted(self.name)}, row {number}: {shown} {why}")

    def _note(self, message: str) -> None:
        self._reporter.note(f"column {quoted(self.name)}: {message}")
