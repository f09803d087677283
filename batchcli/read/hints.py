"""Says why a column is text, where it looks like something else."""

import re

from batchcli.core.arrow_types import is_text
from batchcli.core.cells.amounts import SIGN_OF_AN_AMOUNT
from batchcli.core.cells.kinds import Kind, Notation
from batchcli.core.cells.overrides import read_as
from batchcli.core.column import Column
from batchcli.core.context import Context
from batchcli.core.messages import flag, quoted
from batchcli.core.passes import RowSource

_SAMPLE_ROWS = 200
# What a column's first word must hold for a closer look, and what the type would make of it.
_TYPES = {"json": (r"^\s*[\[{]", "lists or objects"), "amount": (SIGN_OF_AN_AMOUNT, "numbers")}


def why_text(column: Column, source: RowSource, context: Context) -> str | None:
    if not column.stats or column.is_forced or not is_text(column.type):
        return None
    first = column.stats.examples.get(Kind.WORD)
    for type, (sign, outcome) in _TYPES.items():
        if first and re.search(sign, first.cell) and _start_fits(column, type, source, context):
            entry = f"{column.name}={type}"
            return (
                f"{first.file}, line {first.line}: {quoted(first.cell)} makes column {quoted(column.name)} text; "
                f"{flag('--types', entry if column.name.isidentifier() else quoted(entry))} reads it as {outcome}"
            )
    return column.stats.why_text(column.name)


def _start_fits(column: Column, type: str, source: RowSource, context: Context) -> bool:
    chunks = source.chunks([column], range(min(source.rows, _SAMPLE_ROWS)), context)
    return not any(read_as(it.load().values()[0], type, Notation())[1].any() for it in chunks)
