"""How the library tells its caller what it is doing: notes, warnings and progress. It never prints."""

from collections import Counter
from collections.abc import Iterable
from enum import Enum

from batchcli.core.messages import counted, flag, listed

_WARNING = "warning: "
_EXAMPLES_SHOWN = 3


def is_warning(message: str) -> bool:
    """Whether a note is a warning, which --quiet does not hide."""
    return message.startswith(_WARNING)


class Reporter:
    """Receives notes and progress. This base class ignores them, and the command's subclass shows them on stderr."""

    def note(self, message: str) -> None:
        """Report that something was guessed, dropped, repeated or changed."""

    def note_once(self, message: str) -> None:
        """Give a note that several stages may arrive at. A run's `Context` passes it on only the first time."""
        self.note(message)

    def warn(self, message: str) -> None:
        """Report something that the user must see, even under --quiet."""
        self.note(_WARNING + message)

    def begin(self, stage: str, total: int | None, unit: str) -> None:
        """Report that a stage of `total` units of work starts, and that the previous stage is over."""

    def advance(self, amount: int) -> None:
        """Report that `amount` more units of the current stage are done."""

    def detail(self, text: str) -> None:
        """Set the text that is shown beside the progress of the current stage."""

    def relay(self, line: str) -> None:
        """Pass on a line that the user's command wrote to its stderr."""


class HeldNotes(Reporter):
    """A reporter that passes progress on, but collects the notes in `messages`."""

    def __init__(self, reporter: Reporter) -> None:
        self.messages: list[str] = []
        self._reporter = reporter

    def note(self, message: str) -> None:
        self.messages.append(message)

    def begin(self, stage: str, total: int | None, unit: str) -> None:
        self._reporter.begin(stage, total, unit)

    def advance(self, amount: int) -> None:
        self._reporter.advance(amount)


class WithoutProgress(Reporter):
    """A reporter that passes notes on, and ignores progress."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter

    def note(self, message: str) -> None:
        self._reporter.note(message)


class Change(Enum):
    """A way in which a value can be changed on its way out: what such a value is called, and what becomes of it."""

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
    MISSING_CLASS = (
        "missing label",
        f"written as null, which is NaN in an array; {flag('--unmatched drop')} leaves out rows without a label",
    )
    MISSING_NUMBER = "missing value", "written as NaN"


class Changes:
    """Counts, for each column, the values that the output could not hold as they were."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[Change, str]] = Counter()
        self._examples: dict[tuple[Change, str], list[str]] = {}

    def count(self, change: Change, column: str, amount: int) -> None:
        if amount:
            self._counts[change, column] += amount

    def add_examples(self, change: Change, column: str, values: Iterable[str]) -> None:
        """Keep a few of the changed values. They are the first in sorted order, whatever the order of the rows."""
        earlier_examples = self._examples.get((change, column), ())
        self._examples[change, column] = sorted({*earlier_examples, *values})[:_EXAMPLES_SHOWN]

    def add(self, other: "Changes") -> None:
        self._counts.update(other._counts)
        for (change, column), values in other._examples.items():
            self.add_examples(change, column, values)

    def report(self, reporter: Reporter, reported: "Changes | None" = None) -> None:
        """Give a note for each kind of change, leaving out the columns that were `reported` for it before."""
        reported_counts = reported._counts if reported else {}
        for change in Change:
            by_column = {
                column: count
                for (kind, column), count in self._counts.items()
                if kind is change and (kind, column) not in reported_counts
            }
            if by_column:
                noun, outcome = change.value
                columns = sorted(by_column)
                examples = [value for column in columns for value in self._examples.get((change, column), ())]
                such_as = f", such as {listed(examples[:_EXAMPLES_SHOWN])}" if examples else ""
                reporter.note(
                    f"{counted(sum(by_column.values()), noun)} in {listed(columns)}{such_as}: {outcome}"
                )
