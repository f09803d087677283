"""Decides between decimal points and decimal commas, from what the columns' cells look like."""

from collections.abc import Sequence

from batchcli.read.cells.kinds import Kind, obstacles
from batchcli.read.cells.survey import Evidence
from batchcli.report import quoted


def wants_other_mark(columns: Sequence[Evidence], unopposed: bool = False) -> bool:
    """Whether some column of numbers surely uses the mark that the survey did not assume."""
    if unopposed and _confirms_mark(columns):
        return False
    return any(column.kinds & Kind.FOREIGN and _is_mostly_numbers(column) for column in columns)


def _is_mostly_numbers(column: Evidence) -> bool:
    return column.is_separated or column.counts[Kind.FOREIGN] > 2 * column.counts[Kind.WORD] > 0


def _confirms_mark(columns: Sequence[Evidence]) -> bool:
    return any(it.kinds & (Kind.FLOAT | Kind.GROUPED) and not it.kinds & Kind.WORD for it in columns)


def ambiguity(names: Sequence[str], columns: Sequence[Evidence]) -> dict[str, str]:
    """An error for each column of numbers such as 1,234, in a file that nowhere shows which they are."""
    if _confirms_mark(columns):
        return {}
    errors = {}
    for name, column in zip(names, columns, strict=True):
        if obstacles(column.kinds) == Kind.TWO_WAYS:
            first = column.first(Kind.TWO_WAYS)
            errors[name] = (
                f"{first.file}, line {first.line}: the comma of {quoted(first.cell)} in column {quoted(name)} may be "
                "a decimal mark or a thousands separator; pass --decimal , or --decimal ."
            )
    return errors
