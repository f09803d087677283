"""Tallies the kinds of cell in each column of a text file, block by block."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import SupportsInt

import numpy as np
import pyarrow as pa

from batchcli.core import text
from batchcli.core.arrays import Ints
from batchcli.core.cells.kinds import NO_KIND, SEPARATED, Kind, Notation, classify, obstacles
from batchcli.core.messages import counted, flag, quoted
from batchcli.core.record import record

KINDS = tuple(Kind)
# With this many words, and more words than anything else, the head shows a column to be text.
_WORDS_THAT_SETTLE = 20


@record
class Example:
    file: str
    line: int
    cell: str
    is_explained: bool = False  # by a note on its whole line

    @classmethod
    def of(cls, file: str, line: SupportsInt, cell: pa.Scalar) -> "Example":
        return cls(file, int(line), (cell.as_py() or "")[:100])


@record
class ColumnStats:
    """What one column's cells look like."""

    cells: int
    counts: Counter[Kind]
    examples: dict[Kind, Example]  # the first of each kind

    @property
    def kinds(self) -> Kind:
        return Kind(sum(map(int, self.examples)))

    def first(self, kinds: Kind) -> Example:
        examples = [example for kind, example in self.examples.items() if kind & kinds]
        return min(examples, key=lambda it: (it.file, it.line))

    def __add__(self, later: "ColumnStats") -> "ColumnStats":
        return ColumnStats(
            self.cells + later.cells, self.counts + later.counts, later.examples | self.examples
        )

    @property
    def is_separated(self) -> bool:
        """Whether only commas or points in its numbers make the column text."""
        culprits = obstacles(self.kinds)
        return bool(culprits) and not culprits & ~SEPARATED

    def why_text(self, name: str) -> str | None:
        """A note for a column that looks like numbers or booleans, but is text."""
        if not self.counts or not (culprits := obstacles(self.kinds)):
            return None
        if (first := self.first(culprits)).is_explained:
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
    """The evidence for all columns of some rows. Arrays keep the cost low for very wide tables."""

    counts: Ints  # a row for each column, with a count for each of KINDS
    rows: int = 0
    examples: dict[tuple[int, Kind], Example] = field(default_factory=dict)

    @classmethod
    def empty(cls, width: int) -> "TableStats":
        return cls(np.zeros((width, len(KINDS)), np.int64))

    def count(self, kind: Kind) -> Ints:
        return self.counts[:, KINDS.index(kind)]

    def add(self, later: "TableStats") -> None:
        self.counts += later.counts
        self.rows += later.rows
        for key, example in later.examples.items():
            self.examples.setdefault(key, example)

    def stats(self) -> list[ColumnStats]:
        columns = [
            ColumnStats(self.rows, Counter({kind: n for kind, n in zip(KINDS, row, strict=True) if n}), {})
            for row in self.counts.tolist()
        ]
        for (column, kind), example in self.examples.items():
            columns[column].examples[kind] = example
        return columns

    def likely_kinds(self) -> list[Kind]:
        """Each column's commonest kind of value. WORD marks a column that needs no further look."""
        candidates = (Kind.INTEGER, Kind.FLOAT, Kind.BOOLEAN)
        counts = np.stack([self.count(kind) for kind in candidates], axis=1)
        words = self.count(Kind.WORD)
        settled = (words >= _WORDS_THAT_SETTLE) & (words > counts.sum(axis=1))
        return [
            Kind.WORD if is_text else candidates[row.argmax()] if row.any() else Kind.EMPTY
            for is_text, row in zip(settled, counts, strict=True)
        ]


@record
class Profiler:
    """Surveys blocks of one file, skipping what its head has already shown."""

    file: str
    notation: Notation
    head: TableStats
    groups: dict[Kind, Ints]  # the columns that still need a look, by their likely kind

    @classmethod
    def after(cls, head: TableStats, file: str, notation: Notation) -> "Profiler":
        likely = np.array(head.likely_kinds())
        groups = {Kind(int(kind)): np.flatnonzero(likely == kind) for kind in set(likely) - {Kind.WORD}}
        return cls(file, notation, head, groups)

    def profile(self, columns: Sequence[pa.Array], lines: Ints) -> TableStats:
        found = TableStats.empty(len(columns))
        found.rows = len(lines)
        for likely, group in self.groups.items() if len(lines) else ():
            # Many columns in one array, since each call compiles its pattern anew.
            cells = text.combined([columns[column] for column in group])
            kinds = classify(cells, self.notation, likely).reshape(len(group), len(lines))
            for kind in NO_KIND | int(np.bitwise_or.reduce(kinds, axis=None)):
                present = kinds & np.uint32(kind) != 0
                found.count(kind)[group] = counts = np.count_nonzero(present, axis=1)
                for at in np.flatnonzero((counts > 0) & (self.head.count(kind)[group] == 0)):
                    row, column = int(present[at].argmax()), int(group[at])
                    found.examples[column, kind] = Example.of(self.file, lines[row], columns[column][row])
        return found
