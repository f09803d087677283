"""Decides which rules of --fill, --scale and --categories each column gets."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrow_types import is_list, is_text
from batchcli.core.cell_kinds import Notation
from batchcli.core.column import Column
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.forced_types import read_as
from batchcli.core.messages import flag, flag_of, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.core.table import Table
from batchcli.formats.output_options import FILL_RULES, STATISTICS, OutputOptions
from batchcli.transform.figures import Value, as_filler, holds_numbers, value_type

_FOREIGN_RULES = ("most_frequent", "constant", "average", "avg", "ffill", "bfill", "interpolate", "zero")
_SAMPLED_ROWS = 1000
_PLAIN_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
# A number, perhaps with separators or a unit. One with leading zeros is a code, and so is one with two points.
_QUANTITY = (
    r"[+-]?[$€£¥]?(?:(?:0|[1-9][0-9]*|[1-9][0-9]{0,2}(?:,[0-9]{3})+)(?:[.,][0-9]+)?|\.[0-9]+)"
    r"(?:[eE][+-]?[0-9]+)? ?[%€]?"
)
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    r"(?:[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}|[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{4}|[0-9]{1,2}/[0-9]{1,2}/[0-9]{2}"
    rf"|[0-9]{{1,2}}[- ]{_MONTH}[- ][0-9]{{2,4}}|{_MONTH} [0-9]{{1,2}},? [0-9]{{4}})(?:[T ][0-9]{{1,2}}:.*)?"
)


@dataclass(frozen=True)
class ColumnRules:
    """The rules that one column gets."""

    column: Column
    fill: Any = None  # one of FILL_RULES, or "value"
    value: Value | None = None  # to fill with
    scale: Any = None
    categories: Any = None
    has_bare_categories: bool = False  # whether --categories chose the column by its type

    @property
    def name(self) -> str:
        return self.column.name


def assign_rules(table: Table, options: OutputOptions, reporter: Reporter) -> list[ColumnRules]:
    """Return the rules of each column that gets any, in the table's order."""
    # In windows, a label's past is a feature. Its classes are no quantities, and --encode-labels codes them.
    class_labels = table.labels if options.encode_labels else ()
    without_classes = replace(table, features=[name for name in table.features if name not in class_labels])
    categories = _Assignment.of("categories", _has_categories, without_classes, options, reporter)
    scales = _Assignment.of("scale", _can_scale, without_classes, options, reporter)
    if in_both := sorted(categories.named & scales.named):
        raise OptionError(
            f"column {quoted(in_both[0])} is in both {flag('--scale')} and {flag('--categories')}; keep it in one"
        )
    _check_bare_value(options.rules("fill")[0])
    fills = _Assignment.of("fill", _can_fill, table, options, reporter)
    _note_partial_fill(fills, table.features, reporter)
    column_rules = []
    for column in table.columns:
        name = column.name
        # A column is coded or scaled, never both. An option that names the column wins, and otherwise coding does.
        coding = None if name in scales.named else categories.rules.get(name)
        scale = None if coding else scales.rules.get(name)
        fill = fills.rules.get(name)
        fill_value = None
        if fill is not None and fill not in FILL_RULES:
            fill_value = _parse_fill_value(fill, column.type)
            fill = "value"
        elif (
            fill in STATISTICS
            and name not in fills.named
            and (coding or name in class_labels or not holds_numbers(column.type))
        ):
            # A --fill that names no column reaches categories and text too, which have no mean or median.
            fill = "mode"
        if fill or scale or coding:
            has_bare_categories = bool(coding) and name not in categories.named
            column_rules.append(ColumnRules(column, fill, fill_value, scale, coding, has_bare_categories))
    return column_rules


@dataclass(frozen=True)
class _Assignment:
    """The rule that one option gives each column, and the columns that it names as COL=RULE."""

    rules: dict[str, str]
    named: set[str]

    @classmethod
    def of(
        cls,
        option: str,
        suits: Callable[[Column, str, bool], bool],
        table: Table,
        options: OutputOptions,
        reporter: Reporter,
    ) -> "_Assignment":
        """Give each column its rule of one option. A rule that names no column goes to every feature that it suits.

        `suits(column, rule, is_named)` says whether a column can take a rule.
        """
        by_name = {column.name: column for column in table.columns}
        finder = ColumnFinder(list(by_name))
        bare_rule, entries = options.rules(option)
        rule_by_name = {finder.one(flag_of(option), column): rule for column, rule in entries}
        for name, rule in rule_by_name.items():
            if not suits(by_name[name], rule, True):
                raise _unsuitable_rule(option, by_name[name], rule)
        by_default = {}
        if bare_rule:
            by_default = {
                name: bare_rule for name in table.features if suits(by_name[name], bare_rule, False)
            }
            if not by_default:
                reporter.note(f"{flag_of(option, bare_rule)} has no effect: it suits no feature")
        return cls(by_default | rule_by_name, set(rule_by_name))


def _unsuitable_rule(option: str, column: Column, rule: str) -> OptionError:
    if option == "fill" and _looks_like_a_rule(rule):
        return OptionError(_describe_unknown_rule(rule))
    return OptionError(
        f"{flag_of(option)}: column {quoted(column.name)} is {column.type}, so it can't take {quoted(rule)}",
        f"{flag('--types')} reads a column as another type",
    )


def _note_partial_fill(fills: _Assignment, features: Sequence[str], reporter: Reporter) -> None:
    """Say which features a bare VALUE fills, if it does not suit them all."""
    by_value = [
        name for name, rule in fills.rules.items() if name not in fills.named and rule not in FILL_RULES
    ]
    unfilled_names = [name for name in features if name not in fills.rules]
    if by_value and unfilled_names:
        reporter.note(
            f"{flag('--fill')} takes {quoted(fills.rules[by_value[0]])} as a value for {listed(by_value)}; "
            f"it does not suit {listed(unfilled_names)}"
        )


def refuse_false_categories(table: Table, column: Column, context: Context) -> None:
    """Refuse a bare --categories for text that is mostly dates, or numbers with a stray word among them.

    Each number or date would get a category of its own. Text that is only whole numbers is taken for codes.
    """
    if column.is_forced or not is_text(column.type) or not table.rows:
        return
    head = table.source.chunks([column], range(min(table.rows, _SAMPLED_ROWS)), context)
    cells = text.combine([_given_cells(lazy.load().values()) for lazy in head])
    name = quoted(column.name)
    one_hot_hint = f"{flag('--categories', f'{column.name}=onehot')} asks for that"
    is_date = text.matches(cells, _DATE)
    if 2 * np.count_nonzero(is_date) > len(cells):
        raise OptionError(
            f"{flag('--categories')}: column {name} holds dates such as {quoted(cells[int(is_date.argmax())])}, "
            "and each would become a category",
            f"{flag('--exclude', column.name)} leaves it out, "
            f"{flag('--categories', f'{column.name}=calendar')} gives its month, day and weekday, and {one_hot_hint}",
        )
    if 2 * np.count_nonzero(text.matches(cells, _QUANTITY)) <= len(cells):
        return
    for stray_cell in table.summarise([column], _find_stray_cell, context):
        if stray_cell is not None:
            raise OptionError(
                f"{flag('--categories')}: column {name} is mostly numbers, but {quoted(stray_cell)} makes it text, "
                "so each number would become a category",
                f"{flag('--na-values')} makes such a cell missing, {flag('--types')} reads amounts and "
                f"separators, and {one_hot_hint}",
            )


def _given_cells(arrays: list[pa.Array]) -> pa.Array:
    """Return the cells of the only array that are not missing, without the spaces around them."""
    cells = pc.utf8_trim_whitespace(arrays[0].drop_null())
    return cells.filter(text.from_numpy(~Notation().is_missing(cells)))


def _find_stray_cell(arrays: list[pa.Array]) -> str | None:
    """Return the first cell that is not a plain number."""
    cells = _given_cells(arrays)
    strays = cells.filter(text.from_numpy(~text.matches(cells, _PLAIN_NUMBER)))
    # A word says more than a number that only has a decimal comma.
    words = strays.filter(text.from_numpy(~text.matches(strays, _QUANTITY)))
    return next((cell.as_py() for cell in (words if len(words) else strays)), None)


def _check_bare_value(rule: str | None) -> None:
    """Refuse a mistyped rule, or another library's, which would otherwise be written into every column of text."""
    if rule and _looks_like_a_rule(rule):
        raise OptionError(_describe_unknown_rule(rule), f"to fill text with that word, write COL={rule}")


def _looks_like_a_rule(word: str) -> bool:
    if word in FILL_RULES:
        return False
    return word.lower() in _FOREIGN_RULES or bool(difflib.get_close_matches(word.lower(), FILL_RULES, 1, 0.8))


def _describe_unknown_rule(word: str) -> str:
    return f"{flag('--fill')} has no rule {quoted(word)}; the rules are mean, median, mode and previous"


def _can_scale(column: Column, rule: str, is_named: bool) -> bool:
    return holds_numbers(column.type)


def _has_categories(column: Column, rule: str, is_named: bool) -> bool:
    """Whether --categories applies to a column. Named, any values will do; bare, only text and the like."""
    type = value_type(column.type)
    if rule == "calendar":
        tests = (is_text, types.is_integer, types.is_date, types.is_timestamp, types.is_null)
        return any(fits(type) for fits in tests)
    if is_named:
        return not types.is_nested(type.value_type if is_list(type) and rule == "onehot" else type)
    is_categorical = types.is_dictionary(column.type) and not types.is_nested(type)
    return bool(is_text(type) or types.is_boolean(type) or is_categorical)


def _can_fill(column: Column, rule: str, is_named: bool) -> bool:
    """Whether a rule or a VALUE of --fill applies to a column. A bare mean or median gives text its mode."""
    type = value_type(column.type)
    if rule == "previous":
        return not (types.is_nested(type) or isinstance(type, pa.BaseExtensionType))
    if rule in STATISTICS:
        has_mode = is_text(type) or types.is_boolean(type) or types.is_date(type) or types.is_timestamp(type)
        return holds_numbers(type) or (has_mode and (rule == "mode" or not is_named))
    if is_text(type):
        # A bare 0 is meant for the numbers.
        return is_named or not isinstance(_parse_fill_value(rule, pa.float64()), float)
    return _parse_fill_value(rule, type) is not None


def _parse_fill_value(written: str, type: pa.DataType) -> Value | None:
    """Return a VALUE of --fill for a column of this type, as a manifest keeps it, or None if it does not suit."""
    type = value_type(type)
    written = written.encode(errors="backslashreplace").decode()
    if holds_numbers(type):
        for kind in ("float",) if types.is_floating(type) else ("int", "float"):
            numbers, _ = read_as(pa.array([written], text.TEXT), kind, Notation())
            number: float | None = numbers[0].as_py()
            if number is not None and abs(number) < float("inf"):
                return number
        return written if types.is_null(type) else None
    if types.is_boolean(type):
        return {"true": True, "false": False}.get(written.lower())
    return None if as_filler(written, type) is None else written
