"""Counts the kinds of cell in each column of a text file, block by block, with an example of each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import SupportsInt

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.cell_kinds import SEPARATED, Kind, Notation, classify, kinds_forcing_text
from batchcli.core.messages import counted, flag, quoted
from batchcli.core.record import record

KINDS = tuple(Kind)
# With this many words, and more words than anything else, the head shows a column to be text.
_WORDS_THAT_PROVE_TEXT = 20


@record
class Example:
    """A cell and its place, to show in a message."""

    file: str
    line: int
    cell: str
    is_explained: bool = False  # by a note on its whole line

    @classmethod
    def of(cls, file: str, line: SupportsInt, cell: pa.Scalar) -> "Example":
        return cls(file, int(line), (cell.as_py() or "")[:100])


@record
class ColumnStats:
    """How many cells of each kind one column has."""

    cells: int
    counts: Counter[Kind]
    examples: dict[Kind, Example]  # the first of each kind

    @property
    def kinds(self) -> Kind:
        """All the kinds that occur."""
        return Kind(sum(map(int, self.examples)))

    def first(self, kinds: Kind) -> Example:
        """Return the earliest cell that has any of these kinds."""
        examples = [example for kind, example in self.examples.items() if kind & kinds]
        return min(examples, key=lambda example: (example.file, example.line))

    def __add__(self, later: "ColumnStats") -> "ColumnStats":
        return ColumnStats(
            self.cells + later.cells, self.counts + later.counts, later.examples | self.examples
        )

    @property
    def is_separated(self) -> bool:
        """Whether only commas or points in its numbers make the column text."""
        culprits = kinds_forcing_text(self.kinds)
        return bool(culprits) and not culprits & ~SEPARATED

    def why_text(self, name: str) -> str | None:
        """Return a note on why a column that looks like numbers or booleans is text, or None if it does not."""
        culprits = kinds_forcing_text(self.kinds)
        if not (self.counts and culprits):
            return None
        first = self.first(culprits)
        if first.is_explained:
            return None
        place = f"{first.file}, line {first.line}: {quoted(first.cell)} makes column {quoted(name)} text"
        if self.is_separated:
            return (
                f"{place}; {flag('--decimal')} names the decimal mark, "
                f"and {flag('--types COL=float')} reads thousands separators"
            )
        strays = sum(self.counts[kind] for kind in culprits)
        values = self.cells - self.counts[Kind.EMPTY] - self.counts[Kind.MISSING]
        if 0 < 3 * strays <= values and self.counts.keys() & {Kind.INTEGER, Kind.FLOAT, Kind.BOOLEAN}:
            return (
                f"{place} ({strays:,} of {counted(values, 'value')}); "
                f"{flag('--na-values')} or {flag('--types')} changes that"
            )
        return None


@dataclass
class TableStats:
    """The counts for all columns of some rows. They are kept in one array, which is fast for very wide tables."""

    counts: Ints  # a row for each column, with a count for each of KINDS
    rows: int = 0
    examples: dict[tuple[int, Kind], Example] = field(default_factory=dict)

    @classmethod
    def empty(cls, width: int) -> "TableStats":
        return cls(np.zeros((width, len(KINDS)), np.int64))

    def count(self, kind: Kind) -> Ints:
        """Return each column's count of one kind, as a view that can be assigned to."""
        return self.counts[:, KINDS.index(kind)]

    def add(self, later: "TableStats") -> None:
        """Add the counts and examples of later rows to these."""
        self.counts += later.counts
        self.rows += later.rows
        for key, example in later.examples.items():
            self.examples.setdefault(key, example)

    def stats(self) -> list[ColumnStats]:
        """Return the counts and examples of each column apart."""
        columns = []
        for counts in self.counts.tolist():
            by_kind = Counter({kind: count for kind, count in zip(KINDS, counts, strict=True) if count})
            columns.append(ColumnStats(self.rows, by_kind, {}))
        for (column, kind), example in self.examples.items():
            columns[column].examples[kind] = example
        return columns

    def likely_kinds(self) -> list[Kind]:
        """Return each column's commonest kind of value. WORD marks a column that is certain to be text."""
        candidates = (Kind.INTEGER, Kind.FLOAT, Kind.BOOLEAN)
        counts = np.stack([self.count(kind) for kind in candidates], axis=1)
        words = self.count(Kind.WORD)
        are_text = (words >= _WORDS_THAT_PROVE_TEXT) & (words > counts.sum(axis=1))
        likely = []
        for is_text, column_counts in zip(are_text, counts, strict=True):
            if is_text:
                likely.append(Kind.WORD)
            else:
                likely.append(candidates[column_counts.argmax()] if column_counts.any() else Kind.EMPTY)
        return likely


@record
class Profiler:
    """Classifies the cells of one file's blocks.

    It skips the columns that the file's first rows have shown to be text.
    """

    file: str
    notation: Notation
    head: TableStats
    groups: dict[Kind, Ints]  # the columns that still need a look, by their likely kind

    @classmethod
    def after(cls, head: TableStats, file: str, notation: Notation) -> "Profiler":
        """Make a profiler for the rows of a file whose first rows had these counts."""
        likely = np.array(head.likely_kinds())
        groups = {Kind(int(kind)): np.flatnonzero(likely == kind) for kind in set(likely) - {Kind.WORD}}
        return cls(file, notation, head, groups)

    def profile(self, columns: Sequence[pa.Array], lines: Ints) -> TableStats:
        """Count the kinds in a block, whose rows are on these lines, with examples of those that the head lacked."""
        stats = TableStats.empty(len(columns))
        stats.rows = len(lines)
        if not len(lines):
            return stats
        for likely_kinds, group in self.groups.items():
            # Many columns go in one array, since each call compiles its pattern anew.
            cells = text.combine([columns[column] for column in group])
            kinds = classify(cells, self.notation, likely_kinds).reshape(len(group), len(lines))
            kinds_present = Kind(int(np.bitwise_or.reduce(kinds, axis=None)))
            for kind in kinds_present:
                has_kind = kinds & np.uint32(kind) != 0
                counts = np.count_nonzero(has_kind, axis=1)
                stats.count(kind)[group] = counts
                is_new = (counts > 0) & (self.head.count(kind)[group] == 0)
                for place_in_group in np.flatnonzero(is_new):
                    column = int(group[place_in_group])
                    row = int(has_kind[place_in_group].argmax())
                    stats.examples[column, kind] = Example.of(self.file, lines[row], columns[column][row])
        return stats
