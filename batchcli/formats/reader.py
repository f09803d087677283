"""What a format must do to be read.

Its line in `FORMATS` names a class or function that makes a `Reader` from the format's name, the file, the Input
options and the context. The file is an `Origin`, or for a text format, an `EncodedText`.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, Self

import pyarrow as pa

from batchcli.core.arrays import Ints
from batchcli.core.budget import Budget
from batchcli.core.chunk import Chunk, LazyChunk
from batchcli.core.column import Column, unique_names
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.messages import counted, flag, quoted
from batchcli.core.notes import Reporter
from batchcli.core.record import record
from batchcli.formats.input_options import InputOptions
from batchcli.formats.text.rejects import Rejected

if TYPE_CHECKING:
    from batchcli.formats.text.arrivals import Arrivals

MOST_COLUMNS = 200_000
DEEPEST_NESTING = 64
_WIDE = 10_000


@record
class Note:
    message: str
    line: int | None = None
    is_warning: bool = False

    @classmethod
    def guess(cls, what: str, option: str) -> "Note":
        return cls(f"{what}; {option} changes that")


class BlankLines:
    """Counts, block by block, the blank lines that lie between a table's first row and its last.

    They are not rows, but they may have marked the borders of sentences or sequences.
    """

    def __init__(self) -> None:
        self.count = 0
        self.first_line = 0
        self._seen_count = 0  # also those that no row has followed yet
        self._has_rows = False

    def add(self, blank_lines: Ints, row_lines: Ints) -> None:
        """Take a block's line numbers. Of the rows, only the first and the last matter."""
        if not self._has_rows:
            if not len(row_lines):
                return
            blank_lines = blank_lines[blank_lines > row_lines[0]]
            self._has_rows = True
        if len(blank_lines) and not self.first_line:
            self.first_line = int(blank_lines[0])
        if len(row_lines):
            self.count = self._seen_count + int((blank_lines < row_lines[-1]).sum())
        self._seen_count += len(blank_lines)

    def notes(self) -> list[Note]:
        if not self.count:
            return []
        return [Note(f"skipping {counted(self.count, 'blank line')} between the rows", self.first_line)]


class Follower(Protocol):
    """What reads on, once a reader has scanned a stream's first rows."""

    @property
    def columns(self) -> list[Column]: ...

    def follow(self, arrivals: "Arrivals") -> Iterator[Chunk | Rejected]: ...


class Reader(ABC):
    """`names` is known once it is opened. The rest is known after `scan`."""

    format: str

    def __init__(self, name: str) -> None:
        self.name = name
        self.names: list[str] | None = None  # None where only the scan can tell
        self.is_scanned = False  # as it was opened
        self.encoding: str | None = None  # of a text file
        self.rows = 0
        self.columns: list[Column] = []
        self.stored_schema: pa.Schema | None = None  # of a typed file, with the metadata that describes it
        # Unnamed, empty columns at the right edge, as trailing separators make.
        self.fillers: set[str] = set()
        # The delimiter, and the decimal mark that was guessed with it.
        self.guessed_decimal: tuple[str, str] | None = None
        # For each entry of --rename that found a column: its OLD as it was typed, and that column's exact name.
        self.renamed: dict[str, str] = {}
        self.notes: list[Note] = []
        self.rejected: list[Rejected] = []

    def name_columns(self, written: Sequence[str], options: InputOptions) -> tuple[list[str], str | None]:
        """Their names after --rename, and a note if a repeated one had to change."""
        names, note = unique_names(written)
        changed = self.renamed_columns(names, options)
        names = [changed.get(it, it) for it in names]
        for name in (it for it, count in Counter(names).items() if count > 1) if changed else ():
            raise OptionError(f"{flag('--rename')}: {self.name} would have two columns named {quoted(name)}")
        return names, note

    def renamed_columns(self, names: Sequence[str], options: InputOptions) -> dict[str, str]:
        finder = ColumnFinder(names if options.rename else ())
        new_names = {old: new for old, new in options.renamings() if finder.has(old)}
        exact_names = {old: finder.one(flag("--rename"), old) for old in new_names}
        self.renamed = self.renamed | exact_names
        return {exact_names[old]: new for old, new in new_names.items()}

    @classmethod
    def settle(cls, readers: Sequence[Self], context: Context) -> None:
        """For a format whose files must agree on their columns, once all have been scanned."""
        return

    def dialect(self) -> dict[str, object] | None:
        """How delimited text was read, whether given or detected, by the names of the Input options."""
        return None

    @abstractmethod
    def scan(self, context: Context) -> None: ...

    @abstractmethod
    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        """The rows in `span` of these columns, as their types, which may be wider than this part's own."""

    @abstractmethod
    def block_sizes(self) -> Iterator[tuple[int, int]]:
        """The rows and rough bytes of each block that can be read without those before it."""

    def stream_parser(self, columns: Sequence[Column], reporter: Reporter) -> Follower:
        """For a format that `is_line_by_line`."""
        raise NotImplementedError

    @property
    def shares_its_scan(self) -> bool:
        """Whether it is large, and its scan makes tasks for a cluster. Any other is one task."""
        return False


def check_width(name: str, width: int) -> None:
    if width > MOST_COLUMNS:
        raise InputError(f"{name}: {width:,} columns are more than the limit of {MOST_COLUMNS:,}")


def hold_columns(name: str, width: int, budget: Budget, kept: int = 1800, at_work: int = 1000) -> None:
    """Before they take their room. A column takes `kept` bytes for each file, and `at_work` for each thread."""
    check_width(name, width)
    if width > _WIDE:
        # Each would cost a great deal, and Python's work on each column can't be shared among threads.
        budget.threads = min(budget.threads, 2)
    what, in_flight = f"{name}: its {width:,} columns", at_work * budget.threads
    budget.hold_columns(f"of {name}", width, kept, what, later=in_flight)
    budget.hold_columns("at work", width, in_flight, what)


def forced_types(names: Sequence[str], options: InputOptions) -> dict[str, str]:
    """What --types says of these columns. A column that is not among them may be in another file."""
    finder = ColumnFinder(names)
    return {
        finder.one(flag("--types"), wanted): type
        for wanted, type in options.column_types()
        if finder.has(wanted)
    }
