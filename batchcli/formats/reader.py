"""What a format must do to be read.

The `reader` of a `Format` names a class or function that makes a `Reader` from four arguments: the format's name,
the file, the Input options and the context. The file is an `Origin`, or for a text format, an `EncodedText`.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Protocol, Self

import pyarrow as pa

from batchcli.core import prices
from batchcli.core.budget import Budget
from batchcli.core.chunk import Chunk, LazyChunk
from batchcli.core.column import Column, unique_names
from batchcli.core.column_finder import ColumnFinder
from batchcli.core.context import Context
from batchcli.core.errors import InputError, OptionError
from batchcli.core.forced_types import DATE_TYPES, spelled_date_type
from batchcli.core.messages import flag, quoted
from batchcli.core.notes import Reporter
from batchcli.core.record import record
from batchcli.formats import FORMATS
from batchcli.formats.input_options import InputOptions, Pairs
from batchcli.formats.text.chunker import Arrivals
from batchcli.formats.text.rejects import Rejected

MOST_COLUMNS = 200_000
DEEPEST_NESTING = 64
# A table with more columns than this gets at most two threads.
_WIDE_TABLE = 10_000


@record
class Note:
    """Something to tell the user about one input. The file's name is put before it when it is shown."""

    message: str
    line: int | None = None
    is_warning: bool = False

    @classmethod
    def guess(cls, what: str, option: str) -> "Note":
        """Return a note that says what was guessed, and which option overrules the guess."""
        return cls(f"{what}; {option} changes that")


class Follower(Protocol):
    """Reads a live stream, once a reader has scanned its first rows. See `StreamParser`."""

    @property
    def columns(self) -> list[Column]:
        """The columns of the chunk that was yielded last."""

    def follow(self, arrivals: Arrivals) -> Iterator[Chunk | Rejected]:
        """Yield the stream's rows and its bad records, in order, as they arrive."""


class Reader(ABC):
    """One input file. It is opened, then scanned once, and then its rows can be read any number of times.

    Opening sets `format`, and `names` where a header gives them. The scan sets the other attributes.
    """

    format: str

    def __init__(self, name: str) -> None:
        self.name = name
        self.names: list[str] | None = None  # None where only the scan can tell
        self.is_scanned = False  # whether the reader was scanned as it was opened
        self.file_count = 1  # more if small files share the reader, which is then named after the first
        self.encoding: str | None = None  # of a text file
        self.rows = 0
        self.columns: list[Column] = []
        self.stored_schema: pa.Schema | None = None  # of a typed file, with the metadata that describes it
        # The unnamed, empty columns at the right edge, which trailing separators make.
        self.fillers: set[str] = set()
        # The delimiter, and the decimal mark that was guessed for it.
        self.guessed_decimal: tuple[str, str] | None = None
        # For each entry of --rename that found a column: its OLD as it was typed, and that column's exact name.
        self.renamed: dict[str, str] = {}
        # Of a folder of files: its name, its files' total size, and their fingerprint.
        self.listings: list[tuple[str, int, str]] = []
        self.notes: list[Note] = []
        self.rejected: list[Rejected] = []

    @abstractmethod
    def scan(self, context: Context) -> None:
        """Check the whole file, count its rows, and find its columns' types."""

    @abstractmethod
    def chunks(self, columns: Sequence[Column], span: range, context: Context) -> Iterator[LazyChunk]:
        """Yield the rows in `span` of these columns, in the columns' types, which may be wider than the file's."""

    @abstractmethod
    def block_sizes(self) -> Iterator[tuple[int, int]]:
        """Yield the rows and the rough bytes of each block that can be read without the blocks before it."""

    @classmethod
    def unify_columns(cls, readers: Sequence[Self], context: Context) -> None:
        """Let the scanned files of this class agree on their columns, in a format where one file can't tell alone."""
        return

    def dialect(self) -> dict[str, object] | None:
        """Return how delimited text was read, whether given or detected, by the names of the Input options."""
        return None

    @property
    def shares_its_scan(self) -> bool:
        """Whether the file is so large that its scan makes several tasks for a cluster. Any other scan is one task."""
        return False

    def stream_parser(self, columns: Sequence[Column], reporter: Reporter) -> Follower:
        """Return a parser for the stream whose first rows this reader has scanned. See `Format.is_line_by_line`."""
        parser: Follower = FORMATS[self.format].load("stream_parser")(self, columns, reporter)
        return parser

    def name_columns(self, written: Sequence[str], options: InputOptions) -> tuple[list[str], str | None]:
        """Return distinct names for the columns, after --rename, and a note if a repeated name had to change."""
        names, note = unique_names(written)
        new_names = self.renamed_columns(names, options)
        if not new_names:
            return names, note
        names = [new_names.get(name, name) for name in names]
        repeated = [name for name, count in Counter(names).items() if count > 1]
        if repeated:
            raise OptionError(
                f"{flag('--rename')}: {self.name} would have two columns named {quoted(repeated[0])}"
            )
        return names, note

    def renamed_columns(self, names: Sequence[str], options: InputOptions) -> dict[str, str]:
        """Return the new name of each of these columns that --rename mentions, and record that in `renamed`."""
        finder = ColumnFinder(names if options.rename else ())
        new_names = {old: new for old, new in options.renamings() if finder.has(old)}
        exact_names = {old: finder.one(flag("--rename"), old) for old in new_names}
        self.renamed = self.renamed | exact_names
        return {exact_names[old]: new for old, new in new_names.items()}


class FileRun(Protocol):
    """A reader for consecutive small files that are alike.

    It is made from an open reader, the origins of the files after that one, and the context. It takes as many of
    them as it can.
    """

    file_count: int
    notes: list[Note]
    is_scanned: bool

    def scan(self, context: Context) -> None: ...

    def part(self, start: int, stop: int) -> Reader:
        """Return a reader for the files at these positions, which shares all that the scan has found."""


def check_width(name: str, width: int) -> None:
    if width > MOST_COLUMNS:
        raise InputError(f"{name}: {width:,} columns are more than the limit of {MOST_COLUMNS:,}")


def reserve_columns(name: str, width: int, budget: Budget, kept: int = 1800, at_work: int = 1000) -> None:
    """Reserve memory for a file's columns: for each column, `kept` bytes for the file and `at_work` for each thread."""
    check_width(name, width)
    if width > _WIDE_TABLE:
        # Each thread would take much memory, and Python's work on each column can't be shared among threads.
        budget.threads = min(budget.threads, 2)
    what = f"{name}: its {width:,} columns"
    in_flight = at_work * budget.threads
    budget.reserve(prices.wide_table(f"of {name}", width, kept, what, later_column_bytes=in_flight))
    budget.reserve(prices.wide_table("at work", width, in_flight, what))


def named_types(names: Sequence[str], options: InputOptions) -> dict[str, str]:
    """Return the type that --types gives to each of these columns. Its other columns may be in another file."""
    return _find_entries(names, flag("--types"), options.column_types())


def date_formats(names: Sequence[str], options: InputOptions) -> dict[str, str]:
    """Return the format that --date-format gives to each of these columns, should it be read as dates."""
    general, named = options.date_formats()
    return (dict.fromkeys(names, general) if general else {}) | _find_entries(
        names, flag("--date-format"), named
    )


def _find_entries(names: Sequence[str], option: str, entries: Pairs) -> dict[str, str]:
    finder = ColumnFinder(names if entries else ())
    return {finder.one(option, wanted): value for wanted, value in entries if finder.has(wanted)}


def forced_types(names: Sequence[str], options: InputOptions) -> dict[str, str]:
    """Return the types of --types as `read_as` takes them, in which a type of date has its spelling."""
    formats = date_formats(names, options)
    return {
        name: spelled_date_type(type, formats.get(name, "")) if type in DATE_TYPES else type
        for name, type in named_types(names, options).items()
    }
