"""Counts the values that the output can't hold as they are, so that each change is reported."""

from collections import Counter
from enum import Enum

from batchcli.core.messages import counted, flag, listed
from batchcli.core.notes import Reporter


class Change(Enum):
    NON_FINITE = (
        "NaN or infinite value",
        f"written as null; {flag('--non-finite string')} or error changes that",
    )
    EMPTY_STRING = (
        "empty string",
        f"written as empty cells, like nulls; {flag('--format parquet')} or jsonl keeps them apart",
    )
    FORMULA = "formula-like cell", f"prefixed with ' by {flag('--escape-formulas')}"
    UNSEEN_CODE = "unseen value", "not among the fitted categories, so written as code -1"
    UNSEEN_ONE_HOT = "unseen value", "not among the fitted categories, so written as all zeros"
    MISSING_LABEL = "missing label", "written as null, which is NaN in an array"
    MISSING_NUMBER = "missing value", "written as NaN"


class Changes:
    def __init__(self) -> None:
        self._counts: Counter[tuple[Change, str]] = Counter()

    def count(self, change: Change, column: str, amount: int) -> None:
        if amount:
            self._counts[change, column] += amount

    def add(self, other: "Changes") -> None:
        self._counts.update(other._counts)

    def report(self, reporter: Reporter, said: "Changes | None" = None) -> None:
        """Leaves out what was `said` of an earlier pass."""
        known = said._counts if said else {}
        for change in Change:
            by_column = {
                column: n
                for (it, column), n in self._counts.items()
                if it is change and (it, column) not in known
            }
            if by_column:
                what, outcome = change.value
                reporter.note(
                    f"{counted(sum(by_column.values()), what)} in {listed(sorted(by_column))}: {outcome}"
                )
