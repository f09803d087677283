"""Decides between decimal points and decimal commas, from what the columns' cells look like."""

from collections.abc import Sequence

from batchcli.core.cell_kinds import Kind, kinds_forcing_text
from batchcli.core.cell_stats import ColumnStats
from batchcli.core.messages import flag, quoted


def wants_other_mark(columns: Sequence[ColumnStats], is_usual: bool, unopposed: bool = False) -> bool:
    """Whether some column of numbers surely uses the mark that the survey did not assume.

    Where that mark is not `is_usual`, most of the column must have it: a few cells such as 8,20 are lists.
    """
    if unopposed and _confirms_mark(columns):
        return False
    return any(
        _has_other_mark(it) and (is_usual or it.counts[Kind.FOREIGN] >= it.counts[Kind.INTEGER])
        for it in columns
    )


def _has_other_mark(column: ColumnStats) -> bool:
    is_numbers = column.is_separated or column.counts[Kind.FOREIGN] > 2 * column.counts[Kind.WORD] > 0
    return bool(column.kinds & Kind.FOREIGN) and is_numbers


def _confirms_mark(columns: Sequence[ColumnStats]) -> bool:
    return any(it.kinds & (Kind.FLOAT | Kind.GROUPED) and not it.kinds & Kind.WORD for it in columns)


def ambiguity(names: Sequence[str], columns: Sequence[ColumnStats]) -> dict[str, str]:
    """An error for each column of numbers such as 1,234, in a file that nowhere shows which they are."""
    if _confirms_mark(columns):
        return {}
    errors = {}
    for name, column in zip(names, columns, strict=True):
        if kinds_forcing_text(column.kinds) == Kind.TWO_WAYS:
            first = column.first(Kind.TWO_WAYS)
            errors[name] = (
                f"{first.file}, line {first.line}: the comma of {quoted(first.cell)} in column {quoted(name)} may be "
                f"a decimal mark or a thousands separator; pass {flag('--decimal ,')} or {flag('--decimal .')}"
            )
    return errors
