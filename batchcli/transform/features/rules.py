"""Which of --fill, --scale and --categories each column gets."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from batchcli.core import compute as pc
from batchcli.core import text
from batchcli.core.arrow_types import is_text
from batchcli.core.cell_kinds import Notation
from batchcli.core.column import Column
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import OptionError
from batchcli.core.forced_types import read_as
from batchcli.core.messages import flag, flag_of, listed, quoted
from batchcli.core.notes import Reporter
from batchcli.core.options import refuse
from batchcli.core.table import Table
from batchcli.formats.output_options import STATISTICS, OutputOptions
from batchcli.transform.features.steps import Value, as_filler, holds_numbers, value_type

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
class Rules:
    column: Column
    fill: Any = None  # one of STATISTICS, or "value"
    value: Value | None = None
    scale: Any = None
    categories: Any = None
    has_bare_categories: bool = False  # whether --categories chose the column by its type

    @property
    def name(self) -> str:
        return self.column.name


def rules_for(table: Table, options: OutputOptions, reporter: Reporter) -> list[Rules]:
    """For the columns that get any."""
    by_name = {it.name: it for it in table.columns}

    def chosen(option: str, suits: Callable[[Column, str, bool], bool]) -> tuple[dict[str, str], set[str]]:
        """Each column's rule, and the columns that were named."""
        (general, entries), finder = options.rules(option), ColumnFinder(list(by_name))
        named = {finder.one(flag_of(option), column): rule for column, rule in entries}
        for name, rule in named.items():
            if not suits(by_name[name], rule, True):
                raise OptionError(
                    f"{flag_of(option)}: column {quoted(name)} is {by_name[name].type}, "
                    f"so it can't take {quoted(rule)}",
                    f"{flag('--types')} reads a column as another type",
                )
        suited = {it: general for it in table.features if general and suits(by_name[it], general, False)}
        if general and not suited:
            reporter.note(f"{flag_of(option, general)} has no effect: it suits no feature")
        return suited | named, set(named)

    categories, coded = chosen("categories", _has_categories)
    scales, scaled = chosen("scale", lambda column, *_: holds_numbers(column.type))
    for name in coded & scaled:
        refuse(
            True,
            f"column {quoted(name)} is in both {flag('--scale')} and {flag('--categories')}; keep it in one",
        )
    categories = {name: it for name, it in categories.items() if name not in scaled}
    _check_bare_value(options.rules("fill")[0])
    fills, filled = chosen("fill", _can_fill)
    bare = [name for name in fills if name not in filled and fills[name] not in STATISTICS]
    if bare and (others := [it for it in table.features if it not in fills]):
        reporter.note(
            f"{flag('--fill')} takes {quoted(fills[bare[0]])} as a value for {listed(bare)}; "
            f"it does not suit {listed(others)}"
        )
    found = []
    for name, column in by_name.items():
        fill, value = fills.get(name), None
        if fill is not None and fill not in STATISTICS:
            fill, value = "value", _value(fill, column.type)
        elif fill and name not in filled and (name in categories or not holds_numbers(column.type)):
            fill = "mode"
        scale = None if name in categories else scales.get(name)
        if fill or scale or name in categories:
            is_bare = name in categories and name not in coded
            found.append(Rules(column, fill, value, scale, categories.get(name), is_bare))
    return found


def refuse_false_categories(table: Table, column: Column, context: Context) -> None:
    """Refuse a bare --categories for text that is mostly dates, or numbers with a stray word among them.

    Each number or date would get a category of its own. Text that is only whole numbers is taken for codes.
    """
    if column.is_forced or not is_text(column.type) or not table.rows:
        return
    head = table.source.chunks([column], range(min(table.rows, _SAMPLED_ROWS)), context)
    cells = text.combine([_given_cells(lazy.load().values()) for lazy in head])
    name = quoted(column.name)
    on_purpose = f"{flag('--categories', f'{column.name}=onehot')} asks for that"
    dates = text.matches(cells, _DATE)
    if 2 * np.count_nonzero(dates) > len(cells):
        raise OptionError(
            f"{flag('--categories')}: column {name} holds dates such as {quoted(cells[int(dates.argmax())])}, "
            "and each would become a category",
            f"{flag('--exclude', column.name)} leaves it out, and {on_purpose}",
        )
    if 2 * np.count_nonzero(text.matches(cells, _QUANTITY)) <= len(cells):
        return
    for stray in table.summarise([column], _find_stray_cell, context):
        if stray is not None:
            raise OptionError(
                f"{flag('--categories')}: column {name} is mostly numbers, but {quoted(stray)} makes it text, "
                "so each number would become a category",
                f"{flag('--na-values')} makes such a cell missing, {flag('--types')} reads amounts and "
                f"separators, and {on_purpose}",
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
    """A rule that is mistyped, or is another library's, would be written into every column of text."""
    if rule and rule not in STATISTICS:
        refuse(
            rule.lower() in _FOREIGN_RULES or difflib.get_close_matches(rule.lower(), STATISTICS, 1, 0.8),
            f"{flag('--fill')} has no rule {quoted(rule)}; it takes mean, median and mode, or that word as COL=VALUE",
        )


def _has_categories(column: Column, rule: str, is_named: bool) -> bool:
    type = value_type(column.type)
    if is_named:
        return not types.is_nested(type)
    is_categorical = types.is_dictionary(column.type) and not types.is_nested(type)
    return bool(is_text(type) or types.is_boolean(type) or is_categorical)


def _can_fill(column: Column, rule: str, is_named: bool) -> bool:
    type = value_type(column.type)
    if rule in STATISTICS:
        has_mode = is_text(type) or types.is_boolean(type) or types.is_date(type) or types.is_timestamp(type)
        return holds_numbers(type) or (has_mode and (rule == "mode" or not is_named))
    if is_text(type):
        # A bare 0 is meant for the numbers.
        return is_named or not isinstance(_value(rule, pa.float64()), float)
    return _value(rule, type) is not None


def _value(written: str, type: pa.DataType) -> Value | None:
    """A VALUE of --fill, as a manifest keeps it. None if it does not suit the type."""
    type, written = value_type(type), written.encode(errors="backslashreplace").decode()
    cell = pa.array([written], text.TEXT)
    if holds_numbers(type):
        for kind in ("float",) if types.is_floating(type) else ("int", "float"):
            number = read_as(cell, kind, Notation())[0][0].as_py()
            if number is not None and abs(number) < float("inf"):
                return number  # type: ignore[no-any-return]
        return written if types.is_null(type) else None
    if types.is_boolean(type):
        return {"true": True, "false": False}.get(written.lower())
    return None if as_filler(written, type) is None else written
